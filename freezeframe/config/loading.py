"""From a file or a recipe's name, and `key=value` overrides, to checked settings."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Union

from pydantic import BaseModel, ValidationError

from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.compat.configs import is_foreign, translate
from freezeframe.config.run_config import RunConfig, warn_unread
from freezeframe.config.yaml_parser import parse_yaml, require_modest
from freezeframe.core import limits
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, DataError, did_you_mean
from freezeframe.core.paths import expand
from freezeframe.core.serialization import json_values, read_text
from freezeframe.training.run_folder import is_run_config

ConfigLike = Union[str, "os.PathLike[str]", Mapping[str, Any], None]
Overrides = Union[Iterable[str], Mapping[str, Any]]

# A new value for one of these replaces the old one whole: one data set's options must not pass to another.
_REPLACED = ("train", "val", "test")


def load_config(config: ConfigLike = None, overrides: Overrides = (), command: str | None = None) -> RunConfig:
    """Later wins: defaults, what the config `extends`, the config, the overrides.

    Overrides that `command` does not read get a warning.
    """
    if config is None or isinstance(config, Mapping):
        require_modest(config, "The config")
        values = _with_parents(dict(config or {}), Path(), ())
    else:
        path = _find(os.fspath(config), Path())
        values = {"output": str(path.parent) if is_run_config(path) else f"runs/{path.stem}", **_read(path, ())}
    pairs = list(_pairs(overrides))
    for key, value in pairs:
        require_modest(value, f"{key:.80}", key.count("."))
        _assign(values, key, value)
    try:
        checked = RunConfig.model_validate(values)
    except ValidationError as error:
        raise ConfigError(explain(error)) from None
    # A recipe's own towers give way to `model.init`, but someone who types both expects both to count.
    for key, _ in pairs:
        if checked.model.init and f"{key}.".startswith(("model.video.", "model.text.", "model.embed_dim.")):
            raise ConfigError(f"{key} has no effect, because the whole model comes from {checked.model.init}.")
    if command is not None:
        warn_unread(command, checked, pairs)
    return checked


def _find(name: str, beside: Path, itself: Path | None = None) -> Path:
    path = beside / expand(name)
    for candidate in (path, path / "config.yaml"):
        if os.path.isfile(candidate) and candidate.resolve() != itself:  # noqa: PTH113 - Path's raises for a long name.
            return candidate
    if name in recipes():
        return recipes()[name]
    if os.sep in name:
        raise ConfigError(f"There is no config file or run folder at {path}.")
    raise ConfigError(f"{name} is neither a config file nor a recipe. {did_you_mean(name, recipes())}")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise ConfigError(f"{path} extends itself, through {children[-1]}.")
    if len(children) > limits.CONFIG_DEPTH:
        raise ConfigError(f"{children[0]} extends a chain of more than {limits.CONFIG_DEPTH} configs.")
    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than {limits.CONFIG_BYTES >> 20} MiB, so it is not a config.")
        text = read_text(path)
        values = _parse_json(text, path) if path.suffix.lower() == ".json" else parse_yaml(text, str(path))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except DataError as error:
        raise ConfigError(str(error)) from None
    require_modest(values, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as `key: value`, such as `extends: frozen-b32`.")
    if is_foreign(values):
        return _translated(values, path)
    return _with_parents(values, path.parent, (*children, path.resolve()))


def _parse_json(text: str, path: Path) -> Any:
    values = json_values(text, path)
    if len(values) > 1:
        raise ConfigError(f"{path} holds {len(values)} JSON values, and a config is one.")
    return next(iter(values), None)


def _translated(theirs: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        values, notes = translate(theirs)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    logger.info("\n  ".join([f"Reading {path} as a config of Frozen in Time:", *notes]))
    return values


def _with_parents(values: dict[str, Any], beside: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    parent = values.pop("extends", None)
    if parent is None:
        return _merged({}, values)
    if not isinstance(parent, (str, os.PathLike)):
        raise ConfigError("`extends` takes one file or recipe name.")
    return _merged(_read(_find(os.fspath(parent), beside, chain[-1] if chain else None), chain), values)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if value is None and not section and _is_section(key):
            continue  # A heading whose lines are all commented out.
        if isinstance(value, Mapping):
            inherits = isinstance(merged.get(key), dict) and not (section == "data" and key in _REPLACED)
            value = _merged(merged[key] if inherits else {}, value, key)
        merged[key] = value
    return merged


def _is_section(key: str) -> bool:
    field = RunConfig.model_fields.get(key)
    return field is not None and hasattr(field.default, "model_dump")


def _pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from overrides.items()
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise ConfigError(f"'{override}' is not a setting. Write key=value, such as train.epochs=3.")
        # Only lists, mappings and null are YAML, so that a path may hold `#` or `: `.
        structured = text.startswith(("[", "{")) and text.endswith(("]", "}"))
        yield key, parse_yaml(text, key) if structured or text in ("null", "") else text


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    holder = values
    for depth, section in enumerate(sections):
        inner = holder.get(section)
        if sections[:depth] == ["data"] and section in _REPLACED:
            inner = inner[0] if isinstance(inner, list) and len(inner) == 1 else inner
            if isinstance(inner, list):
                raise ConfigError(f"{key}: data.{section} lists several sets. Give the whole list again.")
            inner = {"path": inner} if isinstance(inner, (str, os.PathLike)) else inner
        holder[section] = holder = dict(inner) if isinstance(inner, dict) else {}
    holder.update(
        _merged(holder, {last: value}, sections[-1] if sections else "") if value is not None else {last: None}
    )


def recipes() -> dict[str, Path]:
    # A wheel carries them beside this file; a checkout has them in `configs/`.
    here = Path(__file__).parent
    folder = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def explain(error: ValidationError) -> str:
    return "\n".join(dict.fromkeys(_sentence(finding) for finding in error.errors()[:10]))


def _sentence(finding: Any) -> str:
    # A location also names the members of unions that were tried.
    place = [str(part) for part in finding["loc"] if isinstance(part, str) and part.isidentifier() and part != "str"]
    if finding["type"] == "unknown_key":
        return _unknown(place, finding["ctx"]["key"], finding["ctx"]["known"])
    message = finding["msg"].replace("Value error, ", "").replace("Input should", "it should")
    if finding["type"] == "model_type":
        message = "it should be a section of `key: value` settings"
    given = "" if isinstance(finding["input"], dict) else f" is {finding['input']!r:.80}, but"
    if finding["type"] == "value_error" or not given:
        return f"{'.'.join(place)}{': ' if place else ''}{message.rstrip('.')}."
    return f"{'.'.join(place)}{given} {message[0].lower()}{message[1:]}."


def _unknown(place: list[str], key: str, known: list[str]) -> str:
    full, known = ".".join([*place, key]), known if place else [*known, "extends"]
    if "." in key:
        return (
            f"Unknown setting '{full}'. In a file, nest it: `{': {'.join(key.split('.'))}: ...{'}' * key.count('.')}`."
        )
    elsewhere = [name for name in _keys(RunConfig(ipu=IpuSettings()), "") if name.rpartition(".")[2] == key]
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.6 if not elsewhere else 0.9)
    options = [".".join([*place, name]) for name in close] or elsewhere
    hint = f"Did you mean {' or '.join(map(repr, options))}?" if options else did_you_mean(key, known)
    return f"Unknown setting '{full}'. {hint}"


def _keys(section: BaseModel, prefix: str) -> Iterator[str]:
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"
