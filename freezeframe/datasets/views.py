"""Each clip as several models or settings would see it, from one decode."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np
from torch.utils.data import Dataset, default_collate

from freezeframe.core.errors import MediaError
from freezeframe.datasets.clips import Batch, EvalClips
from freezeframe.media.reading import Reader


class _OneDecode:
    """Decodes at once all that will be asked of a file. Each size is scaled from the decoded frame, as it would be
    if asked for alone."""

    def __init__(self, files: Reader, askers: Sequence[EvalClips]) -> None:
        self._files, self._positions = files, np.unique(np.concatenate([clips.positions for clips in askers]))
        self._sides = sorted({clips.view.decode_side for clips in askers})
        self._path: str | None = None
        self._held: list[np.ndarray] | MediaError = []

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        if path != self._path:
            try:
                self._held = self._files.read_sizes(path, self._positions.tolist(), self._sides)
            except MediaError as error:
                self._held = error
            self._path = path
        if isinstance(self._held, MediaError):
            raise self._held
        return self._held[self._sides.index(short_side or 0)][np.searchsorted(self._positions, positions)]


@dataclass(eq=False)
class Views(Dataset):
    """The samples of several `EvalClips` as one. A clip that any cannot read has a `fault` for all."""

    each: list[EvalClips]
    files: Reader

    def __post_init__(self) -> None:
        if len(self.each) > 1:
            shared = _OneDecode(self.files, self.each)
            self.each = [replace(clips, files=shared) for clips in self.each]

    def __len__(self) -> int:
        return len(self.each[0])

    def __getitem__(self, video: int) -> dict[str, Any]:
        samples = [clips[video] for clips in self.each]
        fault = max((sample.pop("fault") for sample in samples), key=lambda reason: int(reason[0]))
        views = {f"{number}/{name}": value for number, sample in enumerate(samples) for name, value in sample.items()}
        return {**views, "row": np.int32(video), "fault": fault}

    def collate(self, samples: list[dict[str, Any]]) -> Batch:
        return default_collate(samples)

    @staticmethod
    def part(batch: Batch, number: int) -> list[Any]:
        """One view's `video`, and its `patches` if it has any."""
        return [batch[key] for key in (f"{number}/video", f"{number}/patches") if key in batch]
