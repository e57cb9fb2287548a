"""Which moments of a clip to look at, as shares of its duration from 0 up to 1."""

from __future__ import annotations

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


def shown_at(times: Sequence[float], positions: Sequence[float], last_length: float = 0) -> list[int]:
    """The index of the frame on show at each position, given each frame's start time in order."""
    gaps = np.diff(times)
    usual = float(np.median(gaps)) if len(gaps) else 1.0
    wanted = moments(times[0], times[-1] + (last_length or usual), positions, usual)
    return (np.searchsorted(times, wanted, side="right") - 1).tolist()
