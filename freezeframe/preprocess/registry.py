"""Extractors by name."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable, Mapping, Type, TypeVar

from pydantic import ValidationError

from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.plugins import load_plugins
from freezeframe.models.settings import ModelSettings
from freezeframe.preprocess.extractor import Context, Extractor

Kind = TypeVar("Kind", bound=Type[Extractor])

_kinds: dict[str, type[Extractor]] = {}


def register_extractor(name: str) -> Callable[[Kind], Kind]:
    """Registers a subclass of `Extractor`. Its rows go in a store's folder of that name."""
    if not name.isidentifier():
        raise ConfigError(f"An extractor's name may hold only letters, digits and underscores, not {name!r}.")

    def register(kind: Kind) -> Kind:
        _kinds[name] = kind
        return kind

    return register


def extractor_kind(name: str) -> type[Extractor]:
    import_module("freezeframe.preprocess.extractors")
    if name not in _kinds:
        load_plugins("freezeframe.extractors")
    if name not in _kinds:
        raise ConfigError(f"there is no extractor '{name}'. {did_you_mean(name, _kinds)}")
    return _kinds[name]


def checked_config(name: str, options: Mapping[str, Any] | None) -> Any:
    config_type = extractor_kind(name).config_type
    try:
        return config_type.model_validate(options or {})
    except ValidationError as error:
        finding = error.errors()[0]
        if finding["type"] == "unknown_key":
            key = finding["ctx"]["key"]
            raise ConfigError(f"{name} has no setting '{key}'. {did_you_mean(key, config_type.model_fields)}") from None
        raise ConfigError(f"{'.'.join([name, *map(str, finding['loc'])])}: {finding['msg']}") from None


def make_extractor(name: str, options: Mapping[str, Any] | None = None, model: str | None = None) -> Extractor:
    """An extractor to call on paths or captions. `vision` and `text` need a `model`."""
    return extractor_kind(name)(checked_config(name, options), Context(settings=ModelSettings(init=model)))
