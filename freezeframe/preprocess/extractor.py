"""The base class of extractors, and their registry."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, Callable, ClassVar, Literal, Mapping, NamedTuple, Sequence, Type, TypeVar

from pydantic import ValidationError

from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.settings import MachineSettings
from freezeframe.backends.torch_backend import TorchBackend, TorchEncoder
from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.plugins import load_plugins
from freezeframe.core.settings import Settings
from freezeframe.datasets.catalogue import FrameSource
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.signatures import Signatures
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import Model
from freezeframe.models.settings import ModelSettings
from freezeframe.store.parquet import Row


class Clip(NamedTuple):
    """A video or picture, with the means to read it."""

    path: str
    frames: FrameSource
    files: Reader


@dataclass
class Context:
    """What extractors share. The model is built only if one of them asks for it."""

    machine: MachineSettings = field(default_factory=MachineSettings)
    settings: ModelSettings = field(default_factory=ModelSettings)
    embedding: EmbedSettings = field(default_factory=EmbedSettings)
    files: Reader = field(default_factory=Reader)

    @cached_property
    def backend(self) -> TorchBackend:
        return choose_torch(self.machine)

    @cached_property
    def model(self) -> Model:
        if not self.settings.init:
            raise ConfigError("Vectors come from a whole model. Set model.init, to SigLIP for one.")
        return build_model(self.settings)

    @cached_property
    def signatures(self) -> Signatures:
        return Signatures(self.model)

    @cached_property
    def encoder(self) -> TorchEncoder:
        return self.backend.encoder(self.model.network, self.embedding.batch_size, self.embedding.precision)


class Extractor(ABC):
    """Makes a row for each video, or for each caption. Its values are arrays, lists of bytes or plain scalars."""

    config_type: ClassVar[type[Settings]] = Settings
    subject: ClassVar[Literal["video", "caption"]] = "video"

    def __init__(self, config: Any, context: Context) -> None:
        self.config, self.context = config, context

    @property
    @abstractmethod
    def width(self) -> int:
        """The length of the last axis of its main output."""

    def signature(self) -> dict[str, Any]:
        """All that its rows depend on, as JSON. A store with another is refused."""
        return self.config.model_dump(mode="json")

    def loader(self) -> Callable[[Any], Any]:
        """What a worker process does to a `Clip` or a caption. It may raise MediaError to reject one."""
        return _unchanged

    @abstractmethod
    def extract(self, items: Sequence[Any]) -> list[Row]:
        """A row for each thing that `loader` gave. It must not depend on the others."""

    def __call__(self, given: Any) -> Any:
        """The row of one path or caption, or a list of rows for a list of them."""
        if isinstance(given, (str, os.PathLike)):
            return self([given])[0]
        files, load = self.context.files, self.loader()
        items = [load(Clip(os.fspath(one), files, files) if self.subject == "video" else one) for one in given]
        return self.extract(items) if items else []


def _unchanged(item: Any) -> Any:
    return item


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
