"""The size and orientation at which a frame is meant to be seen."""

from __future__ import annotations

from typing import Optional, Sequence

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


def upright(frames: np.ndarray, degrees: float) -> np.ndarray:
    """Turns (..., H, W, 3) anticlockwise by the nearest multiple of 90 degrees."""
    return np.rot90(frames, round(degrees / 90) % 4, axes=(-3, -2))
