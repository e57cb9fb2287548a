"""Feature extractors: their base class and registry, and those that ship, for frames, vision, text and audio."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, ClassVar, Literal, Mapping, NamedTuple, Sequence, Type, TypeVar

import numpy as np
import torch
from pydantic import Field

from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.settings import MachineSettings
from freezeframe.backends.torch_backend import TorchBackend, TorchEncoder
from freezeframe.batch import concatenate, map_tensors
from freezeframe.core.errors import ConfigError
from freezeframe.core.plugins import Registry, validate_options
from freezeframe.core.settings import Settings
from freezeframe.datasets.catalogue import FrameSource
from freezeframe.datasets.inputs import read_clip
from freezeframe.datasets.transforms import EvalTransform
from freezeframe.inference.inputs import InputPlanner, eval_transform
from freezeframe.inference.settings import EmbedSettings
from freezeframe.media.frames import encode_jpeg, is_picture, uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.models.architecture import DEFAULT_FRAMES, AudioConfig
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import Model
from freezeframe.models.settings import ModelSettings, SpeechSettings
from freezeframe.models.speech import SpeechModel, find_speech_model, mean_over_time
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
            raise ConfigError("Features come from a whole model. Set model.init, to SigLIP for one.")
        return build_model(self.settings)

    @cached_property
    def planner(self) -> InputPlanner:
        return InputPlanner(self.model, self.backend.capabilities)

    @property
    def batch_size(self) -> int:
        """The clips that extractors get at once."""
        return self.backend.embedding_batch_size(self.embedding.batch_size, self.settings.num_frames or DEFAULT_FRAMES)

    @cached_property
    def encoder(self) -> TorchEncoder:
        return self.backend.encoder(self.model.network, self.batch_size, self.embedding.precision)


class Extractor(ABC):
    """Makes a row for each video, or for each caption. Its values are arrays, lists of bytes or plain scalars."""

    config_type: ClassVar[type[Settings]] = Settings
    subject: ClassVar[Literal["video", "caption"]] = "video"

    def __init__(self, config: Any, context: Context) -> None:
        self.config = config
        self.context = context

    @property
    @abstractmethod
    def width(self) -> int:
        """The length of the last axis of its main output."""

    def signature(self) -> dict[str, Any]:
        """All that its rows depend on, as JSON. A store with another is refused."""
        return self.config.model_dump(mode="json")

    def loader(self) -> Callable[[Any], Any]:
        """The function that a worker applies to a `Clip` or a caption. It may raise MediaError to reject one."""
        return _unchanged

    @abstractmethod
    def extract(self, items: Sequence[Any]) -> list[Row]:
        """A row for each output of `loader`. A row must not depend on the other items."""

    def __call__(self, given: Any) -> Any:
        """The row of one path or caption, or a list of rows for a list of them."""
        if isinstance(given, (str, os.PathLike)):
            return self([given])[0]
        files = self.context.files
        load = self.loader()
        items = [load(Clip(os.fspath(one), files, files) if self.subject == "video" else one) for one in given]
        return self.extract(items) if items else []


def _unchanged(item: Any) -> Any:
    return item


Kind = TypeVar("Kind", bound=Type[Extractor])

extractors: Registry[type[Extractor]] = Registry("extractor", "freezeframe.extractors")


def register_extractor(name: str) -> Callable[[Kind], Kind]:
    """Registers a subclass of `Extractor`. Its rows go in a store's folder of that name."""
    if not name.isidentifier():
        raise ConfigError(f"An extractor's name may hold only letters, digits and underscores, not {name!r}.")
    return lambda kind: extractors.register(name, kind, object)


def extractor_options(name: str, options: Mapping[str, Any] | None) -> Any:
    return validate_options(extractors[name].config_type, options, name)


def make_extractor(name: str, options: Mapping[str, Any] | None = None, model: str | None = None) -> Extractor:
    """An extractor to call on paths or captions. `vision` and `text` need a `model`."""
    return extractors[name](extractor_options(name, options), Context(settings=ModelSettings(init=model)))


class FramesOptions(Settings):
    count: int = Field(12, gt=0, le=4096)
    """Evenly spaced frames of each clip. An odd multiple of `eval.frames` includes those that a file is scored on."""
    short_side: int = Field(256, ge=8, le=4096)
    """Larger frames shrink to this."""
    quality: int = Field(90, ge=1, le=100)
    """The JPEG quality."""


def _jpegs(config: FramesOptions, clip: Clip) -> Row:
    positions = uniform_positions(1 if is_picture(clip.path) else config.count)[0].tolist()
    frames = clip.frames.read(clip.path, positions, config.short_side)
    return {"jpeg": [encode_jpeg(frame, config.quality) for frame in frames]}


@register_extractor("frames")
class FramesExtractor(Extractor):
    config_type = FramesOptions

    @property
    def width(self) -> int:
        """The largest length of a frame's short side."""
        return self.config.short_side

    def loader(self) -> Callable[[Clip], Row]:
        return partial(_jpegs, self.config)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        return list(items)


class VisionOptions(Settings):
    count: int | None = Field(None, gt=0, le=4096)
    """Evenly spaced frames of each clip. Default: those that it is scored on."""
    patches: bool = False
    """Also keep the last block's output for each patch, in float16."""


class TextOptions(Settings):
    tokens: bool = False
    """Also keep the last block's output for each token, in float16."""


def _transformed_frames(transform: EvalTransform, count: int, clip: Clip) -> np.ndarray:
    positions = uniform_positions(1 if is_picture(clip.path) else count)[0].tolist()
    return transform(read_clip(clip.frames, clip.path, positions, transform.decode_side)).numpy()


class _BackboneExtractor(Extractor):
    @property
    def width(self) -> int:
        return self.context.model.architecture.embed_dim


@register_extractor("vision")
class VisionExtractor(_BackboneExtractor):
    config_type = VisionOptions

    @property
    def _count(self) -> int:
        embedding = self.context.embedding
        frames = max(embedding.frames) if isinstance(embedding.frames, list) else embedding.frames
        return self.config.count or self._frames(frames) * embedding.offsets

    def _frames(self, wanted: int | None) -> int:
        model = self.context.model
        own = model.architecture.video.frames
        return own if model.network.video.has_fixed_frames else wanted or own

    def signature(self) -> dict[str, Any]:
        shared = {"count": self._count, "width": self.width, "precision": self.context.encoder.precision}
        return {**super().signature(), **self.context.planner.vision_signature, **shared}

    def loader(self) -> Callable[[Clip], np.ndarray]:
        self.signature()  # This refuses a backbone that is not per-frame.
        return partial(_transformed_frames, eval_transform(self.context.model), self._count)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        backbone = self.context.model.network.video
        encode = partial(self.context.encoder.run, backbone.features)
        if backbone.mixes_frames or backbone.is_external:  # An external model's frames differ in size between clips.
            each_clip = [encode(torch.from_numpy(clip)[None], self.config.patches) for clip in items]
            features = concatenate([map_tensors(lambda tensor: tensor.transpose(0, 1), one) for one in each_clip])
        else:
            features = encode(torch.from_numpy(np.concatenate(items))[:, None], self.config.patches)
        lengths = [len(item) for item in items]
        rows: list[Row] = [{"vectors": vectors.numpy()} for vectors in features.pooled[:, 0].float().split(lengths)]
        if features.tokens is not None:
            for row, patches in zip(rows, features.tokens[:, 0].half().split(lengths)):
                row["patches"] = patches.numpy()
        return rows


@register_extractor("text")
class TextExtractor(_BackboneExtractor):
    config_type = TextOptions
    subject = "caption"

    def signature(self) -> dict[str, Any]:
        return {
            **super().signature(),
            **self.context.planner.text_signature,
            "precision": self.context.encoder.precision,
        }

    def extract(self, items: Sequence[Any]) -> list[Row]:
        model = self.context.model
        text = model.tokenizer.encode_batch(items)
        features = self.context.encoder.run(model.network.text.features, text, self.config.tokens)
        rows: list[Row] = [{"vector": vector.float().numpy()} for vector in features.pooled]
        if features.tokens is not None:
            for row, tokens, length in zip(rows, features.tokens, text.attention_mask.sum(dim=1)):
                row["tokens"] = tokens[:length].half().numpy()
        return rows


def _waveform(seconds: float, clip: Clip) -> np.ndarray:
    return clip.files.read_audio(clip.path, seconds)


@register_extractor("audio")
class AudioExtractor(Extractor):
    """`features` (frames, width), their `mean`, and whether any are `present`. A silent clip has none."""

    config_type = SpeechSettings

    @cached_property
    def _config_and_files(self) -> tuple[AudioConfig, list[Path]]:
        return find_speech_model(self.config)

    @cached_property
    def _model(self) -> SpeechModel:
        return SpeechModel(*self._config_and_files).to(self.context.backend.device.torch_device)

    @property
    def width(self) -> int:
        return self._config_and_files[0].width

    def signature(self) -> dict[str, Any]:
        return self._config_and_files[0].model_dump()

    def loader(self) -> Callable[[Clip], np.ndarray]:
        return partial(_waveform, self._config_and_files[0].max_seconds)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        """From float32 (n,) samples at 16 kHz."""
        each = [self._model(torch.from_numpy(waveform)) for waveform in items]
        return [{"features": one.numpy(), "mean": mean_over_time(one).numpy(), "present": len(one) > 0} for one in each]


class ModelAudioExtractor(AudioExtractor):
    """The features that `model.init` was trained on, from the speech model that its folder holds."""

    @cached_property
    def _config_and_files(self) -> tuple[AudioConfig, list[Path]]:
        model = self.context.model
        assert model.architecture.audio is not None
        return model.architecture.audio, list(model.speech_files)
