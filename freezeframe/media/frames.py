"""What readers and their callers share: file types, frame sampling, and frames as JPEG.

A position is a time in a video, given as a fraction of its duration from 0 to 1.
"""

from __future__ import annotations

import io
import os
import statistics
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np

from freezeframe.core.archives import Member, open_file, status_of
from freezeframe.core.suffixes import MAYBE_ANIMATED_SUFFIXES, MEDIA_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES  # noqa: F401

_WEBP_ANIMATION_FLAG = 2
_JPEG_DOWNSCALES = (1, 2, 4, 8)

ShortSides = Sequence[Optional[int]]  # Short sides in pixels to downscale a frame to. None keeps its full size.


class Shortcuts(NamedTuple):
    """Ways of decoding less, for training. The frames are then not exactly those that a player shows."""

    keyframe_seconds: float | None = None  # Frames are taken at most this long after a keyframe.
    skip_loop_filter: bool = False


def has_picture_suffix(path: str) -> bool:
    return path.lower().endswith(PICTURE_SUFFIXES)


def holds_frames(path: str) -> bool:
    """Whether it is a folder of frames, or a shard's sample of them."""
    member = Member.of(path)
    return bool(member.frames) if member else os.path.isdir(path)  # noqa: PTH112 - it never raises.


def is_picture(path: str) -> bool:
    """Whether it is a still image. An animated image counts as a video."""
    return has_picture_suffix(path) and not is_animation(path)


def is_animation(path: str) -> bool:
    """By its header. Pillow would run a native decoder on all of a WebP or AVIF file, outside a decoder process."""
    if not path.lower().endswith(MAYBE_ANIMATED_SUFFIXES):
        return False
    try:
        if not status_of(path).is_regular:
            return False
        with open_file(path) as file:
            head = file.read(21)
            if head[8:16] == b"WEBPVP8X":
                return len(head) == 21 and bool(head[20] & _WEBP_ANIMATION_FLAG)
            if not head.startswith(b"\x89PNG"):
                return head[4:12] == b"ftypavis"
            file.seek(8)  # An animated PNG has an acTL chunk before its first IDAT chunk.
            while len(chunk := file.read(8)) == 8 and chunk[4:] not in (b"acTL", b"IDAT"):
                file.seek(int.from_bytes(chunk[:4], "big") + 4, 1)
            return chunk[4:] == b"acTL"
    except (OSError, ValueError):  # Decoding the file will report the cause.
        return False


def random_positions(frames: int, rng: np.random.Generator) -> np.ndarray:
    """(frames,): a random position in each of `frames` equal segments."""
    return (np.arange(frames) + rng.random(frames)) / frames


def uniform_positions(frames: int, offsets: int = 1) -> np.ndarray:
    """(offsets, frames): evenly spaced positions in each of `frames` equal segments. One offset is the middle."""
    within = (np.arange(offsets) + 0.5) / offsets
    return (np.arange(frames) + within[:, None]) / frames


def segments_of(positions: Sequence[float], count: int) -> np.ndarray:
    """(len(positions),): which of `count` equal segments each position lies in."""
    return np.minimum((np.asarray(positions) * count).astype(int), count - 1)


def times_at(positions: Sequence[float], start: float, end: float, frame_duration: float) -> np.ndarray:
    """(len(positions),): the times of positions between `start` and `end`, in the unit of those."""
    # Matroska rounds timestamps to milliseconds. The small offset puts a time on the boundary between two frames into
    # the later one, whatever the container.
    return start + np.asarray(positions) * (end - start) + frame_duration / 25


class FrameTimes:
    """The ascending start times (F,) of a video's frames, in any unit."""

    def __init__(self, starts: Sequence[float] | np.ndarray, last_duration: float = 0) -> None:
        self.starts = np.asarray(starts)
        self._median_step = float(statistics.median(np.diff(self.starts).tolist())) if len(self.starts) > 1 else 1.0
        self.duration = float(self.starts[-1] + (last_duration or self._median_step) - self.starts[0])

    def indices_at(self, positions: Sequence[float]) -> list[int]:
        """The index of the frame displayed at each position."""
        times = times_at(positions, self.starts[0], self.starts[0] + self.duration, self._median_step)
        return (np.searchsorted(self.starts, times, side="right") - 1).tolist()


def encode_jpeg(frame: np.ndarray, quality: int, smallest: bool = True) -> bytes:
    """From uint8 (H, W, 3). The `smallest` file has the same pixels, and takes twice as long to make."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=quality, optimize=smallest)
    return file.getvalue()


def decode_jpegs(jpegs: Sequence[Any], short_side: int | None = None) -> np.ndarray:
    """uint8 (len(jpegs), H, W, 3), from JPEGs of one size, downscaled by a power of two to at least `short_side`."""
    import simplejpeg  # Unlike Pillow, it decodes straight into an array.

    jpegs = [memoryview(jpeg).cast("B") for jpeg in jpegs]  # Arrow's buffers are of signed bytes.
    height, width, *_ = simplejpeg.decode_jpeg_header(jpegs[0])
    factor = max(one for one in _JPEG_DOWNSCALES if one == 1 or (short_side and one * short_side <= min(height, width)))
    size = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
    height, width, *_ = simplejpeg.decode_jpeg_header(jpegs[0], **size)
    frames = np.empty((len(jpegs), height, width, 3), np.uint8)
    for jpeg, frame in zip(jpegs, frames):
        simplejpeg.decode_jpeg(jpeg, buffer=frame, **size)
    return frames
