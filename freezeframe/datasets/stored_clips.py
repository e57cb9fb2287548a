"""Samples that take some of their parts from a store's vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from freezeframe.datasets.clips import Batch, EvalClips, TrainingClips
from freezeframe.datasets.sampler import Draw
from freezeframe.datasets.stored import store_of


class StoredParts(NamedTuple):
    """Which vectors of a catalogue's stores a model can use."""

    video: bool = False
    text: bool = False
    sound: bool = False


@dataclass(eq=False)
class StoredClips(TrainingClips):
    """`video` may be float (B, T, E) and `tokens` float (B, E). Audio adds `sound` (B, A) and `heard` (B,)."""

    parts: StoredParts = StoredParts()  # noqa: RUF009 - it is immutable.

    def _clip(self, video: int, positions: Any, rng: np.random.Generator, caption: str) -> Tensor:
        if not self.parts.video:
            return super()._clip(video, positions, rng, caption)
        return torch.from_numpy(store_of(self.catalogue, video).frame_vectors(self.catalogue.path(video), positions))

    def _labelled(self, draw: Draw, video: int, clip: Tensor, caption: str) -> dict[str, Any]:
        if video < 0:
            raise self.unreadable_error()
        sample, store = super()._labelled(draw, video, clip, caption), store_of(self.catalogue, video)
        if self.parts.text:
            sample["caption"] = store.caption_vector(caption)
        if self.parts.sound:
            sample["sound"], sample["heard"] = store.sound(self.catalogue.path(video))
        return sample

    def collate(self, samples: list[dict[str, Any]]) -> Batch:
        batch = super().collate(samples)
        if self.parts.text:
            batch["tokens"] = batch.pop("caption")
        return batch


class StoredEvalClips(EvalClips):
    """`video` is float (offsets, T, E)."""

    def _clip(self, video: int, positions: Any) -> Tensor:
        return torch.from_numpy(store_of(self.catalogue, video).frame_vectors(self.catalogue.path(video), positions))

    def _blank(self, video: int, frames: int) -> Tensor:
        return torch.zeros(frames, store_of(self.catalogue, video).signatures["vision"]["width"])
