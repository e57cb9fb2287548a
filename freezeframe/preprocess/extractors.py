"""The extractors that ship: JPEG frames, a frozen model's features, and audio features."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import torch
from pydantic import Field

from freezeframe.core.settings import Settings
from freezeframe.datasets.transforms import EvalTransform
from freezeframe.inference.viewer import view_of
from freezeframe.media.frames import encode_jpeg, is_picture, uniform_positions
from freezeframe.models.architecture import SoundSpec
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.models.settings import SpeechSettings
from freezeframe.models.speech import SpeechModel, find_speech_model, pooled
from freezeframe.preprocess.extractor import Clip, Extractor, register_extractor
from freezeframe.store.parquet import Row


class FramesConfig(Settings):
    count: int = Field(12, gt=0, le=4096)
    """Evenly spaced frames of each clip. An odd multiple of `eval.frames` includes those that a file is scored on."""
    short_side: int = Field(256, ge=8, le=4096)
    """Larger frames shrink to this."""
    quality: int = Field(90, ge=1, le=100)
    """JPEG's."""


def _jpegs(config: FramesConfig, clip: Clip) -> Row:
    positions = uniform_positions(1 if is_picture(clip.path) else config.count)[0].tolist()
    frames = clip.frames.read(clip.path, positions, config.short_side)
    return {"jpeg": [encode_jpeg(frame, config.quality) for frame in frames]}


@register_extractor("frames")
class Frames(Extractor):
    config_type = FramesConfig

    @property
    def width(self) -> int:
        """Of a frame's short side, at most."""
        return self.config.short_side

    def loader(self) -> Callable[[Clip], Row]:
        return partial(_jpegs, self.config)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        return list(items)


class VisionConfig(Settings):
    count: int | None = Field(None, gt=0, le=4096)
    """Evenly spaced frames of each clip. Default: those that it is scored on."""
    patches: bool = False
    """Also keep the last block's output for each patch, in float16."""


class TextConfig(Settings):
    tokens: bool = False
    """Also keep the last block's output for each token, in float16."""


def _viewed(view: EvalTransform, count: int, clip: Clip) -> np.ndarray:
    positions = uniform_positions(1 if is_picture(clip.path) else count)[0].tolist()
    frames = torch.from_numpy(clip.frames.read(clip.path, positions, view.decode_side))
    return view(frames.permute(0, 3, 1, 2)).numpy()


class _OfModel(Extractor):
    @property
    def width(self) -> int:
        return self.context.model.architecture.embed_dim


@register_extractor("vision")
class Vision(_OfModel):
    config_type = VisionConfig

    @property
    def _count(self) -> int:
        embedding = self.context.embedding
        frames = max(embedding.frames) if isinstance(embedding.frames, list) else embedding.frames
        return self.config.count or (frames or self.context.model.architecture.video.frames) * embedding.offsets

    def signature(self) -> dict[str, Any]:
        shared = {"count": self._count, "width": self.width, "precision": self.context.encoder.precision}
        return {**super().signature(), **self.context.signatures.vision, **shared}

    def loader(self) -> Callable[[Clip], np.ndarray]:
        self.signature()  # Refuses a tower that has no such vectors.
        return partial(_viewed, view_of(self.context.model), self._count)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        tower, encoder = self.context.model.network.video, self.context.encoder
        assert isinstance(tower, FrameWiseTower)
        frames = torch.from_numpy(np.concatenate(items))[:, None]
        vectors, patches = encoder.run(partial(tower.features, every_token=self.config.patches), frames)
        columns = {
            "vectors": vectors[:, 0].float(),
            **({"patches": patches[:, 0].half()} if self.config.patches else {}),
        }
        parts = [column.split([len(item) for item in items]) for column in columns.values()]
        return [{name: part.numpy() for name, part in zip(columns, row)} for row in zip(*parts)]


@register_extractor("text")
class Text(_OfModel):
    config_type, subject = TextConfig, "caption"

    def signature(self) -> dict[str, Any]:
        return {**super().signature(), **self.context.signatures.text, "precision": self.context.encoder.precision}

    def extract(self, items: Sequence[Any]) -> list[Row]:
        model = self.context.model
        tokens, mask = model.tokenizer.pad([model.tokenizer.encode(caption) for caption in items])
        features = partial(model.network.text.features, every_token=self.config.tokens)
        vectors, states = self.context.encoder.run(features, tokens, mask)
        rows: list[Row] = [{"vector": vector.float().numpy()} for vector in vectors]
        if self.config.tokens:
            for row, state, length in zip(rows, states, mask.sum(dim=1)):
                row["tokens"] = state[:length].half().numpy()
        return rows


def _sound(seconds: float, clip: Clip) -> np.ndarray:
    return clip.files.read_audio(clip.path, seconds)


@register_extractor("audio")
class Audio(Extractor):
    """`features` (frames, width), their `mean`, and whether any are `present`. A silent clip has none."""

    config_type = SpeechSettings

    @cached_property
    def _found(self) -> tuple[SoundSpec, list[Path]]:
        return find_speech_model(self.config)

    @cached_property
    def _model(self) -> SpeechModel:
        return SpeechModel(*self._found).to(self.context.backend.device)

    @property
    def width(self) -> int:
        return self._found[0].width

    def signature(self) -> dict[str, Any]:
        return self._found[0].model_dump()

    def loader(self) -> Callable[[Clip], np.ndarray]:
        return partial(_sound, self._found[0].max_seconds)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        """From float32 (n,) samples at 16 kHz."""
        with torch.no_grad():
            found = [self._model(torch.from_numpy(sound).to(self.context.backend.device)).cpu() for sound in items]
        return [{"features": one.numpy(), "mean": pooled(one).numpy(), "present": len(one) > 0} for one in found]


class ModelAudio(Audio):
    """The features that `model.init` was trained on, from the speech model that its folder holds."""

    @cached_property
    def _found(self) -> tuple[SoundSpec, list[Path]]:
        model = self.context.model
        assert model.architecture.sound is not None
        return model.architecture.sound, list(model.speech_files)
