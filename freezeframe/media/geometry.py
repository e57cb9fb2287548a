"""The size, crop and orientation at which a frame is meant to be seen."""

from __future__ import annotations

from typing import NamedTuple, Optional, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, MediaErrorKind

# Short sides to shrink to; None keeps a frame whole.
Sides = Sequence[Optional[int]]


def require_usual_size(
    path: str, width: int, height: int, pixel_aspect: float = 1.0, side: int = limits.FRAME_SIDE
) -> None:
    """From a header, before anything is decoded. A size of 0 is one that is not known yet."""
    wide = width * pixel_aspect
    if max(width, wide) * height > side**2:
        limit = f"{side} x {side}"
    elif width and height and max(wide / height, height / wide) > limits.ASPECT:
        limit = f"{limits.ASPECT}:1"
    else:
        return
    reason = f"its frames of {wide:.0f} x {height} pixels are past the limit of {limit}"
    raise MediaError(path, reason, MediaErrorKind.TOO_LARGE)


def display_size(width: int, height: int, pixel_aspect: float, short_side: int | None) -> tuple[int, int]:
    """(width, height) with square pixels, shrunk (never grown) to `short_side`."""
    # Encoders round sizes and record the remainder as an aspect; resampling for that only blurs.
    wide = width * pixel_aspect if abs(pixel_aspect - 1) > 0.01 else width
    scale = min(1.0, short_side / min(wide, height)) if short_side else 1.0
    return max(1, round(wide * scale)), max(1, round(height * scale))


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def fits(self, width: int, height: int) -> bool:
        return 0 <= self.left < self.left + self.width <= width and 0 <= self.top < self.top + self.height <= height


class Orientation(NamedTuple):
    """One of the eight ways to turn and mirror a frame: transpose it or not, and then reverse its rows or columns."""

    transposed: bool = False
    reverses_rows: bool = False
    reverses_columns: bool = False

    @classmethod
    def of_display_matrix(cls, matrix: np.ndarray) -> Orientation:
        """From FFmpeg's nine numbers, which send (x, y) to (ax + cy, bx + dy). Other angles go to the nearest."""
        a, b, _, c, d = matrix[:5].tolist()
        if abs(b) > abs(a):
            return cls(True, b < 0, c < 0)
        return cls(False, d < 0, a < 0)

    @classmethod
    def of_exif(cls, value: object) -> Orientation:
        return cls(value in (5, 6, 7, 8), value in (3, 4, 7, 8), value in (2, 3, 6, 7))

    @property
    def is_mirrored(self) -> bool:
        return sum(self) % 2 == 1

    def apply(self, frame: np.ndarray) -> np.ndarray:
        """(H, W, 3) as it is stored -> as it is meant to be seen."""
        if self.transposed:
            frame = frame.swapaxes(0, 1)
        return frame[:: -1 if self.reverses_rows else 1, :: -1 if self.reverses_columns else 1]
