"""Shot boundary detection: the first frame after each hard cut. Fades and dissolves are not found.

Frames that were decoded anyway show where the picture has changed, and only there is every frame looked at.
"""

from __future__ import annotations

import math

import numpy as np
from PIL import Image

from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader

_THUMBNAIL_SIDE = 16
_DECODED_SIDE = 32
_LEAST_CHANGE = 12.0  # Between two thumbnails: the mean absolute difference, in levels of 255.
# Motion changes a frame about as much as its neighbours, and a cut far more. A flash changes two frames in a row.
_LEAST_RATIO = 1.5
_NEIGHBOURS = 3  # On either side. Animation may show each drawing three times.
_LONGEST_GAP_SECONDS = 8.0  # Windows that have fewer frames are too coarse for a cut to matter.
_HIGHEST_RATE = 60
_FRAMES_PER_READ = 1024


def find_cuts(reader: Reader, path: str, duration: float, positions: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """In seconds, those between some of a video's `frames`, uint8 (F, H, W, 3), at ascending `positions` (F,)."""
    times = positions * duration
    has_changed = (_changes(_thumbnails(frames)) >= _LEAST_CHANGE) & (np.diff(times) <= _LONGEST_GAP_SECONDS)
    facts = reader.stream_facts(path) if has_changed.any() else None
    if facts is None or not facts.rate:
        return np.empty(0)
    rate = float(facts.rate) / math.ceil(facts.rate / _HIGHEST_RATE)
    at = (times * rate).astype(int)
    suspects = np.concatenate([np.arange(at[gap], at[gap + 1]) + 1 for gap in np.flatnonzero(has_changed)])
    numbers = np.unique(suspects[:, None] + np.arange(-_NEIGHBOURS - 1, _NEIGHBOURS + 1))
    numbers = numbers[(numbers >= 0) & (numbers + 0.5 < duration * rate)]
    if len(numbers) < 2:
        return np.empty(0)
    changes = _changes(_read_thumbnails(reader, path, (numbers + 0.5) / rate / duration))
    is_cut = _stands_out(changes) & np.isin(numbers[1:], suspects)
    return numbers[1:][is_cut] / rate


def cuts_in_video(reader: Reader, path: str, duration: float) -> np.ndarray:
    """For a caller that has decoded none of its frames. It begins with one a second."""
    positions = uniform_positions(math.ceil(duration))[0]
    return find_cuts(reader, path, duration, positions, _read_thumbnails(reader, path, positions))


def _read_thumbnails(reader: Reader, path: str, positions: np.ndarray) -> np.ndarray:
    reads = np.array_split(positions, math.ceil(len(positions) / _FRAMES_PER_READ))
    return np.concatenate([_thumbnails(reader.read(path, own.tolist(), _DECODED_SIDE)) for own in reads])


def _thumbnails(frames: np.ndarray) -> np.ndarray:
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    return np.stack([np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX)) for frame in frames])


def _changes(thumbnails: np.ndarray) -> np.ndarray:
    """(F - 1,): from each to the next."""
    return np.abs(np.diff(thumbnails.astype(np.int16), axis=0)).mean(axis=(1, 2, 3))


def _stands_out(changes: np.ndarray) -> np.ndarray:
    around = np.lib.stride_tricks.sliding_window_view(np.pad(changes, _NEIGHBOURS), 2 * _NEIGHBOURS + 1)
    largest_neighbour = np.delete(around, _NEIGHBOURS, axis=1).max(axis=1)
    return changes >= np.maximum(_LEAST_CHANGE, _LEAST_RATIO * largest_neighbour)
