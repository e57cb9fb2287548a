"""The size and orientation at which a frame is meant to be seen."""

from __future__ import annotations

from typing import Optional, Sequence

import numpy as np

# Short sides to shrink to; None keeps a frame whole.
Sides = Sequence[Optional[int]]


def display_size(width: int, height: int, pixel_aspect: float, short_side: int | None) -> tuple[int, int]:
    """(width, height) with square pixels, shrunk (never grown) to `short_side`."""
    # Encoders round sizes and record the remainder as an aspect; resampling for that only blurs.
    wide = width * pixel_aspect if abs(pixel_aspect - 1) > 0.01 else width
    scale = min(1.0, short_side / min(wide, height)) if short_side else 1.0
    return max(1, round(wide * scale)), max(1, round(height * scale))


def upright(frames: np.ndarray, degrees: float) -> np.ndarray:
    """Turns (..., H, W, 3) anticlockwise by the nearest multiple of 90 degrees."""
    return np.rot90(frames, round(degrees / 90) % 4, axes=(-3, -2))
