"""Still pictures, read with Pillow because it honours a camera's EXIF orientation."""

from __future__ import annotations

import io
from typing import Any, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, first_line
from freezeframe.media.geometry import display_size, require_usual_size

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
_JPEGS = ("JPEG", "MPO")


def is_picture(path: str) -> bool:
    return path.lower().endswith(PICTURE_SUFFIXES)


def read_picture(path: str, short_side: int | None) -> np.ndarray:
    """Upright uint8 (H, W, 3)."""
    from PIL import Image, ImageOps

    Image.MAX_IMAGE_PIXELS = None  # This is the decoder's own process, and our limit takes the place of Pillow's.
    try:
        with Image.open(path, formats=_FORMATS) as file:
            require_usual_size(path, *file.size, side=limits.JPEG_SIDE if file.format in _JPEGS else limits.FRAME_SIDE)
            if short_side:
                file.draft("RGB", (short_side, short_side))
            ImageOps.exif_transpose(file, in_place=True)
            picture: Image.Image = file
            if picture.mode.startswith("I;16"):
                # Pillow's own conversion clips 16-bit values, which leaves a white picture.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = picture.convert("RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise MediaError(path, f"the picture cannot be decoded ({first_line(error)})") from None
    size = display_size(picture.width, picture.height, 1.0, short_side)
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))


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
