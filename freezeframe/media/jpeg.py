"""Frames as JPEG, for stores, reports and thumbnails."""

from __future__ import annotations

import io
from typing import Any, Sequence

import numpy as np


def encode_jpeg(frame: np.ndarray, quality: int) -> bytes:
    """From uint8 (H, W, 3)."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=quality, optimize=True)
    return file.getvalue()


def decode_jpegs(jpegs: Sequence[Any], short_side: int | None = None) -> np.ndarray:
    """uint8 (len(jpegs), H, W, 3), from buffers of one size. They halve as often as keeps them above `short_side`."""
    from PIL import Image

    frames = []
    for jpeg in jpegs:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as picture:
            if short_side:
                picture.draft("RGB", (short_side, short_side))
            frames.append(np.asarray(picture))
    return np.stack(frames)
