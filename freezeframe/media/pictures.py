"""Still and animated pictures, read with Pillow and shown as a viewer shows them."""

from __future__ import annotations

import io
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, first_line
from freezeframe.media.containers import inspect_file
from freezeframe.media.frames import FrameTimes
from freezeframe.media.geometry import Orientation, Sides, display_size, over_white, require_usual_size

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF")
_JPEGS = ("JPEG", "MPO")
_JPEG_END = b"\xff\xd9"
_EXIF_ORIENTATION = 0x0112
# Many animations state no time for their frames, or next to none. Browsers show each of those for 100 ms.
_SHORTEST_FRAME_MS, _USUAL_FRAME_MS = 10, 100
_UNDECODABLE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)


def read_picture(path: str, short_side: int | None) -> np.ndarray:
    """uint8 (H, W, 3)."""
    inspect_file(path)
    with _picture_errors(path):
        try:
            return _read(path, path, short_side)
        except OSError:
            picture = _read_unterminated_jpeg(path, short_side)
            if picture is None:
                raise
            return picture


class Animation:
    """An animated WebP, PNG or AVIF, which is read as a video is."""

    def __init__(self, path: str) -> None:
        inspect_file(path)
        self.path = path
        milliseconds = []
        with _picture_errors(path), _open(path, path) as image:
            # A PNG may begin with a still for viewers that cannot animate it.
            self._first = int(bool(image.info.get("default_image")))
            for number in range(self._first, getattr(image, "n_frames", 1)):
                image.seek(number)
                image.load()
                stated = image.info.get("duration") or 0
                milliseconds.append(stated if stated > _SHORTEST_FRAME_MS else _USUAL_FRAME_MS)
        lengths = np.array(milliseconds) / 1000
        self._times = FrameTimes(np.cumsum(lengths) - lengths, lengths[-1])
        self.seconds = self._times.duration
        self.frame_rate = 1 / float(np.median(lengths))

    def close(self) -> None:
        """It holds no file open."""

    def frames(self, positions: Sequence[float], sides: Sides) -> Iterator[list[np.ndarray]]:
        """At each of the rising shares of the duration, the frame on show: uint8 (H, W, 3) for each short side."""
        with _picture_errors(self.path), _open(self.path, self.path) as image:
            for number in self._times.shown_at(positions):
                image.seek(self._first + number)
                yield [_as_shown(image, side) for side in sides]


def exif_of(path: str) -> Any:
    with _picture_errors(path), _open(path, path) as image:
        return image.getexif()


@contextmanager
def _picture_errors(path: str) -> Iterator[None]:
    try:
        yield
    except _UNDECODABLE as error:
        inspect_file(path)  # It may have gone meanwhile, which is another kind of error.
        raise MediaError(path, f"the picture cannot be decoded ({first_line(error)})") from None


@lru_cache(maxsize=None)
def _formats() -> list[str]:
    import pillow_heif
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # This is the decoder's own process, and our limit takes the place of Pillow's.
    Image.init()
    pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
    if "AVIF" not in Image.OPEN and hasattr(pillow_heif, "register_avif_opener"):  # Pillow has had its own since 11.2.
        pillow_heif.register_avif_opener()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _open(path: str, source: str | io.BytesIO) -> Iterator[Image]:
    from PIL import Image

    with Image.open(source, formats=_formats()) as image:
        require_usual_size(path, *image.size, side=limits.JPEG_SIDE if image.format in _JPEGS else limits.FRAME_SIDE)
        yield image


def _read(path: str, source: str | io.BytesIO, short_side: int | None) -> np.ndarray:
    with _open(path, source) as image:
        if short_side:
            image.draft("RGB", (short_side, short_side))
        return _as_shown(image, short_side)


def _read_unterminated_jpeg(path: str, short_side: int | None) -> np.ndarray | None:
    """Some cameras leave out the end marker. Such a file is whole if nothing that follows it changes a pixel."""
    data = Path(path).read_bytes()
    if not data.startswith(b"\xff\xd8"):
        return None
    ended, padded = (_read(path, io.BytesIO(data + gap + _JPEG_END), short_side) for gap in (b"", b"\xa5" * 64))
    return ended if np.array_equal(ended, padded) else None


def _as_shown(image: Image, short_side: int | None) -> np.ndarray:
    from PIL import Image

    image.load()
    orientation = _orientation(image)
    profile = image.info.get("icc_profile")
    picture = _eight_bits(image)
    if picture.has_transparency_data:
        picture = Image.fromarray(over_white(np.asarray(picture.convert("RGBA"))))
    elif picture.mode not in ("L", "CMYK"):  # Those have profiles of their own kind.
        picture = picture.convert("RGB")
    size = display_size(picture.width, picture.height, 1.0, short_side)
    picture = picture.resize(size, Image.Resampling.BILINEAR)
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, picture.mode)) is not None:
        picture = transform.apply(picture)
    return orientation.apply(np.asarray(picture.convert("RGB")))


def _orientation(image: Image) -> Orientation:
    with suppress(Exception):  # Damaged EXIF data raises nearly anything, and the pixels are none the worse.
        return Orientation.of_exif(image.getexif().get(_EXIF_ORIENTATION))
    return Orientation()


def _eight_bits(image: Image) -> Image:
    """Pillow's own conversion clips, which leaves 16-bit pictures white and floating-point ones black."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in ("I", "F"):
        return image
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    # Such a file does not say what white is. Filters leave a little overshoot.
    white = next((usual for usual in (1, 255, 65535) if usual / 16 < values.max() <= 1.1 * usual), values.max())
    white = 1 if values.max() <= 1 else white
    return Image.fromarray((255 * values / white).clip(0, 255).round().astype(np.uint8))


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """None if the profile is sRGB's, is damaged, or is not for pictures of that mode. Viewers then ignore it."""
    from PIL import ImageCms

    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
