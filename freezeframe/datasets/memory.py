"""Decoding a small data set once, for models so fast that the decoder would set their pace."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from freezeframe.datasets.catalogue import FrameSource
from freezeframe.media.frames import segments_of, uniform_positions

_MOST_BYTES = 1 << 30


class FramesInMemory:
    """Answers from `count` evenly spaced frames of each clip, and keeps them while there is room."""

    def __init__(self, files: FrameSource, count: int) -> None:
        self._files, self._positions = files, uniform_positions(count)[0]
        self._kept: dict[tuple[str, int | None], np.ndarray] = {}
        self._bytes = 0

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        chosen = segments_of(positions, len(self._positions))
        frames = self._kept.get((path, short_side))
        if frames is None:
            if self._bytes >= _MOST_BYTES:
                # The same frames as if they were kept, so that a run does not depend on what fitted.
                return self._files.read(path, self._positions[chosen].tolist(), short_side)
            frames = self._kept[path, short_side] = self._files.read(path, self._positions.tolist(), short_side)
            self._bytes += frames.nbytes
        return frames[chosen]
