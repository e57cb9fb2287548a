"""Feature extractors: their base class and registry, and those that ship, for frames, vision, text and audio."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Callable, ClassVar, Literal, Mapping, NamedTuple, Sequence, Type, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.runtime import Runtime
from freezeframe.backends.settings import MachineSettings
from freezeframe.batch import Processed, VideoProcessor, concatenate, map_tensors
from freezeframe.core.errors import ConfigError
from freezeframe.core.plugins import Registry, validate_options
from freezeframe.core.settings import Settings
from freezeframe.datasets.catalogue import FrameSource
from freezeframe.datasets.inputs import read_clip
from freezeframe.datasets.loader import unchanged
from freezeframe.datasets.transforms import EvalTransform
from freezeframe.inference.commits import Commits
from freezeframe.inference.inputs import batches_of, eval_transform
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.spec import EmbeddingSpec, resolve
from freezeframe.media.frames import encode_jpeg, is_picture, uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.models.architecture import DEFAULT_FRAMES, AudioConfig
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.settings import ModelSettings, SpeechSettings
from freezeframe.models.speech import SpeechModel, find_speech_model, mean_over_time
from freezeframe.storage.parquet import Row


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
    commits: Commits = field(default_factory=Commits)
    built: ModelBundle | None = None  # The model of `settings`, if the caller has it already.

    @cached_property
    def backend(self) -> Backend:
        return choose_torch(self.machine)

    @cached_property
    def model(self) -> ModelBundle:
        if not self.settings.init:
            raise ConfigError("Features come from a whole model. Set model.init, to SigLIP for one.")
        settings = self.settings.pinned(self.commits.pin)  # A store records the commits that were asked for.
        return self.built or build_model(settings)

    @property
    def _frames(self) -> int:
        return self.settings.num_frames or DEFAULT_FRAMES

    @property
    def batch_size(self) -> int:
        """The clips that extractors get at once."""
        return self.backend.embedding_batch_size(self.embedding.batch_size, self._frames)

    @cached_property
    def _resolved(self) -> tuple[EmbeddingSpec, Runtime]:
        return resolve(self.model, self.backend, self.embedding, self._frames)

    @property
    def spec(self) -> EmbeddingSpec:
        return self._resolved[0]

    @property
    def runtime(self) -> Runtime:
        return self._resolved[1]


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
        return unchanged

    def collator(self) -> Callable[[list[Any]], Any]:
        """The function that a worker applies to a batch of what `loader` gave, for `extract`."""
        return unchanged

    @abstractmethod
    def extract(self, items: Any) -> list[Row]:
        """A row for each output of `loader`. A row must not depend on the other items."""

    def __call__(self, given: Any) -> Any:
        """The row of one path or caption, or a list of rows for a list of them."""
        if isinstance(given, (str, os.PathLike)):
            return self([given])[0]
        files = self.context.files
        load = self.loader()
        items = [load(Clip(os.fspath(one), files, files) if self.subject == "video" else one) for one in given]
        return self.extract(self.collator()(items)) if items else []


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
    focus: bool = False
    """Also keep each frame's vector of the region that changes. A model with `model.focus` always does."""


class TextOptions(Settings):
    tokens: bool = False
    """Also keep the last block's output for each token, in float16."""


def _transformed_frames(transform: EvalTransform, count: int, clip: Clip) -> np.ndarray:
    positions = uniform_positions(1 if is_picture(clip.path) else count)[0].tolist()
    return transform(read_clip(clip.frames, clip.path, positions, transform.decode_side)).numpy()


class _ClipBatches(NamedTuple):
    inputs: list[Tensor | Processed]
    frames: list[int]  # Of each clip.


def _clip_batches(processor: VideoProcessor | None, mixes_frames: bool, items: list[np.ndarray]) -> _ClipBatches:
    """Pictures and clips may be mixed. A backbone that sees each frame alone gets each as a clip."""
    clips = [torch.from_numpy(item) for item in items]
    if not mixes_frames:
        clips = [frame for clip in clips for frame in clip.split(1)]
    inputs = [batch for _, same in groupby(clips, len) for batch in batches_of(processor, list(same), len(clips))]
    return _ClipBatches(inputs, [len(item) for item in items])


class _BackboneExtractor(Extractor):
    @property
    def width(self) -> int:
        return self.context.model.architecture.embed_dim


@register_extractor("vision")
class VisionExtractor(_BackboneExtractor):
    config_type = VisionOptions

    def __init__(self, config: VisionOptions, context: Context) -> None:
        if config.focus and not context.settings.focus:
            context = replace(context, settings=context.settings.model_copy(update={"focus": True}), built=None)
        super().__init__(config, context)

    @property
    def _count(self) -> int:
        embedding, model = self.context.embedding, self.context.model
        frames = max(embedding.frames) if isinstance(embedding.frames, list) else embedding.frames
        if frames is None or model.network.video.has_fixed_frames:
            frames = model.architecture.video.frames
        return self.config.count or frames * embedding.offsets

    def signature(self) -> dict[str, Any]:
        shape = {"count": self._count, "width": self.width}
        # Stores of format versions 1 and 2 do not have that key.
        focus = {"focus": True} if self.context.model.network.video.focuses else {}
        return {"patches": self.config.patches, **self.context.spec.for_store("vision"), **shape, **focus}

    def loader(self) -> Callable[[Clip], np.ndarray]:
        self.signature()  # This refuses a backbone that is not per-frame.
        return partial(_transformed_frames, eval_transform(self.context.model), self._count)

    def collator(self) -> Callable[[list[Any]], _ClipBatches]:
        backbone = self.context.model.network.video
        return partial(_clip_batches, backbone.processor, backbone.mixes_frames)

    def extract(self, items: _ClipBatches) -> list[Row]:
        batches = [self.context.runtime.video_features(batch, self.config.patches) for batch in items.inputs]
        each_frame = concatenate([map_tensors(lambda tensor: tensor.flatten(0, 1).cpu(), batch) for batch in batches])
        rows: list[Row] = [{"vectors": vectors.numpy()} for vectors in each_frame.pooled.float().split(items.frames)]
        if each_frame.tokens is not None:
            for row, patches in zip(rows, each_frame.tokens.half().split(items.frames)):
                row["patches"] = patches.numpy()
        if each_frame.focused is not None:
            for row, focused in zip(rows, each_frame.focused.float().split(items.frames)):
                row["focused"] = focused.numpy()
        return rows


@register_extractor("text")
class TextExtractor(_BackboneExtractor):
    config_type = TextOptions
    subject = "caption"

    def signature(self) -> dict[str, Any]:
        return {**super().signature(), **self.context.spec.for_store("text")}

    def extract(self, items: Sequence[Any]) -> list[Row]:
        model = self.context.model
        text = model.tokenizer.encode_batch(items)
        features = map_tensors(torch.Tensor.cpu, self.context.runtime.text_features(text, self.config.tokens))
        rows: list[Row] = [{"vector": vector.float().numpy()} for vector in features.pooled]
        if features.tokens is not None and features.mask is not None:
            for row, tokens, length in zip(rows, features.tokens, features.mask.sum(dim=1)):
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
        return find_speech_model(self.config.model_copy(update={"model": self.context.commits.pin(self.config.model)}))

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
