"""Samples that take some of their parts from a store's vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from freezeframe.core.errors import MediaError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import Batch, EvalClips, TrainingClips
from freezeframe.datasets.sampler import SampleKey
from freezeframe.datasets.store import store_of


class StoredParts(NamedTuple):
    """Which vectors of a catalogue's stores a model can use."""

    video: bool = False
    text: bool = False
    sound: bool = False
    patches: tuple[int, ...] = ()  # The shape of a frame's, if a reranker takes them with `video`.
    words: bool = False  # Whether a reranker takes each token's with `text`.


def padded(rows: Sequence[np.ndarray]) -> Tensor:
    """(B, longest, ...), with zeros after the shorter."""
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)


def _stored_clip(catalogue: Catalogue, parts: StoredParts, video: int, positions: Any) -> Batch:
    store, path = store_of(catalogue, video), catalogue.path(video)
    columns = {"video": "vectors", **({"patches": "patches"} if parts.patches else {})}
    return {name: torch.from_numpy(store.of_frames(column, path, positions)) for name, column in columns.items()}


@dataclass(eq=False)
class StoredClips(TrainingClips):
    """`video` may be float (B, T, E), with `patches` (B, T, N, D); and `tokens` float (B, E), with `words` (B, L, D).

    Audio adds `sound` (B, A) and `heard` (B,). Where waveforms are mixed, the first `samples` (B,) of `waveform` (B, n)
    are still to be heard, in place of a row's `sound`.
    """

    parts: StoredParts = StoredParts()  # noqa: RUF009 - it is immutable.
    read_audio: Callable[[str], np.ndarray] | None = None

    def _clip(self, video: int, positions: Any, rng: np.random.Generator, caption: str) -> Batch:
        if not self.parts.video:
            return super()._clip(video, positions, rng, caption)
        return _stored_clip(self.catalogue, self.parts, video, positions)

    def _labelled(self, draw: SampleKey, video: int, clip: Batch, caption: str) -> dict[str, Any]:
        if video < 0:
            raise self.unreadable_error()
        sample, store = super()._labelled(draw, video, clip, caption), store_of(self.catalogue, video)
        if self.parts.text:
            sample["caption"] = store.of_caption("vector", caption)
        if self.parts.words:
            sample["words"] = store.of_caption("tokens", caption)
        if self.parts.sound:
            sample["sound"], sample["heard"] = store.sound(self.catalogue.path(video))
        if self.read_audio is not None:
            sample["waveform"] = self._waveform(self.catalogue.path(video)) if sample["heard"] else None
        return sample

    def _waveform(self, path: str) -> np.ndarray:
        assert self.read_audio is not None
        waveform = self.read_audio(path)
        if len(waveform) == 0:
            raise MediaError(path, "it has lost the sound that it was stored with")
        return waveform

    def _stacked(self, samples: list[dict[str, Any]]) -> Batch:
        for sample in samples if self.read_audio is not None else []:
            sample["samples"] = len(sample["waveform"])
        names: list[str] = [name for name in ("words", "waveform") if name in samples[0]]
        ragged = {name: padded([sample.pop(name) for sample in samples]) for name in names}
        batch = {**super()._stacked(samples), **ragged}
        if self.parts.text:
            batch["tokens"] = batch.pop("caption")
        return batch


@dataclass(eq=False)
class StoredEvalClips(EvalClips):
    """`video` is float (offsets, T, E), and may have `patches` (offsets, T, N, D)."""

    parts: StoredParts = StoredParts()  # noqa: RUF009

    def _clip(self, video: int, positions: Any) -> Batch:
        return _stored_clip(self.catalogue, self.parts, video, positions)

    def _blank(self, video: int, frames: int) -> Batch:
        blank = {"video": torch.zeros(frames, store_of(self.catalogue, video).signatures["vision"]["width"])}
        if self.parts.patches:
            blank["patches"] = torch.zeros(frames, *self.parts.patches, dtype=torch.float16)
        return blank
