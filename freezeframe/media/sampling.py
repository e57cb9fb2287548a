"""Which moments of a clip to look at, as shares of its duration from 0 up to 1."""

from __future__ import annotations

import statistics
from typing import Sequence

import numpy as np


def random_positions(frames: int, rng: np.random.Generator) -> np.ndarray:
    """(frames,): one random moment in each of `frames` equal segments."""
    return (np.arange(frames) + rng.random(frames)) / frames


def even_positions(frames: int, offsets: int = 1) -> np.ndarray:
    """(offsets, frames): evenly spaced moments in each segment; with one offset, its middle."""
    within = (np.arange(offsets) + 0.5) / offsets
    return (np.arange(frames) + within[:, None]) / frames


def segments_of(positions: Sequence[float], count: int) -> np.ndarray:
    """Which of `count` equal segments each position lies in."""
    return np.minimum((np.asarray(positions) * count).astype(int), count - 1)


def moments(start: float, end: float, positions: Sequence[float], frame_length: float) -> np.ndarray:
    """Times between `start` and `end`, in the unit of the arguments."""
    # Matroska rounds times to milliseconds. The nudge keeps a moment that falls on the boundary of
    # two frames in the later one, whatever the container.
    return start + np.asarray(positions) * (end - start) + frame_length / 25


class FrameTimes:
    """When each of a video's frames starts, in order and in any unit."""

    def __init__(self, starts: Sequence[float] | np.ndarray, last_length: float = 0) -> None:
        self.starts = np.asarray(starts)
        self._usual_length = float(statistics.median(np.diff(self.starts).tolist())) if len(self.starts) > 1 else 1.0
        self.duration = float(self.starts[-1] + (last_length or self._usual_length) - self.starts[0])

    def shown_at(self, positions: Sequence[float]) -> list[int]:
        """The index of the frame on show at each position."""
        wanted = moments(self.starts[0], self.starts[0] + self.duration, positions, self._usual_length)
        return (np.searchsorted(self.starts, wanted, side="right") - 1).tolist()
