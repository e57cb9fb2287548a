"""From a decoded frame to the RGB pixels that a player displays: size, crop, orientation, colour and tone mapping."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.frames import ShortSides

# From version 17, PyAV's scaler reads a frame's colour matrix and range itself, and starts threads unless told not to.
_SCALER_READS_TAGS = int(av.__version__.partition(".")[0]) >= 17
_SCALER_OPTIONS: dict[str, Any] = {"threads": 1} if _SCALER_READS_TAGS else {}
_FULL_RANGE = 2
# Transfer functions, matrices and primaries are identified by their code points in ITU-T H.273.
_PQ, _HLG = 16, 18
_BT2020_MATRIX = 9
_MATRIX_NAMES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M"}
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), _BT2020_MATRIX: (0.2627, 0.0593)}  # Of red and blue, for each matrix.
_BT601_LUMA_WEIGHTS = (0.299, 0.114)
_WIDE_GAMUTS = {  # The chromaticities of red, green and blue.
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_BT709_GAMUT = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_D65_WHITE = (0.3127, 0.3290)
_DISPLAY_GAMMA = 2.4  # BT.1886
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # BT.2408
_KNEE = 0.5  # Tone mapping compresses light above this fraction of reference white.
_LUT_SIZE = 4096


def require_size_limits(
    path: str, width: int, height: int, pixel_aspect: float = 1.0, side: int = limits.FRAME_SIDE
) -> None:
    """Refuses frames that are too large or too elongated. A size of 0 means that it is not known yet."""
    display_width = width * pixel_aspect
    if max(width, display_width) * height > side**2:
        limit = f"{side} x {side}"
    elif width and height and max(display_width / height, height / display_width) > limits.ASPECT:
        limit = f"{limits.ASPECT}:1"
    else:
        return
    reason = f"its frames of {display_width:.0f} x {height} pixels are past the limit of {limit}"
    raise MediaError(path, reason, MediaErrorKind.TOO_LARGE)


def display_size(width: int, height: int, pixel_aspect: float, short_side: int | None) -> tuple[int, int]:
    """(width, height) with square pixels, downscaled (never upscaled) to `short_side`."""
    # Encoders round sizes and record the remainder as a pixel aspect ratio. Resampling for so little only blurs.
    display_width = width * pixel_aspect if abs(pixel_aspect - 1) > 0.01 else width
    scale = min(1.0, short_side / min(display_width, height)) if short_side else 1.0
    return max(1, round(display_width * scale)), max(1, round(height * scale))


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def fits(self, width: int, height: int) -> bool:
        return 0 <= self.left < self.left + self.width <= width and 0 <= self.top < self.top + self.height <= height


class Orientation(NamedTuple):
    """One of the eight rotations and reflections of a frame: an optional transpose, and then optional flips."""

    transpose: bool = False
    vertical_flip: bool = False
    horizontal_flip: bool = False

    @classmethod
    def of_frame(cls, frame: Any) -> Orientation:
        """From FFmpeg's display matrix, which maps (x, y) to (ax + cy, bx + dy), to the nearest right angle."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(True, b < 0, c < 0)
        return cls(False, d < 0, a < 0)

    @classmethod
    def of_exif(cls, value: object) -> Orientation:
        return cls(value in (5, 6, 7, 8), value in (3, 4, 7, 8), value in (2, 3, 6, 7))

    @property
    def is_mirrored(self) -> bool:
        """Each of the three steps is a reflection, and two reflections make a rotation."""
        return self.transpose ^ self.vertical_flip ^ self.horizontal_flip

    def apply(self, frame: np.ndarray) -> np.ndarray:
        """(H, W, 3) as stored -> (H, W, 3) or (W, H, 3) as displayed."""
        if self.transpose:
            frame = frame.swapaxes(0, 1)
        return frame[:: -1 if self.vertical_flip else 1, :: -1 if self.horizontal_flip else 1]


class FrameConverter:
    """Converts a stream's frames to RGB. All get the layout of the first, even if the stream changes its size."""

    def __init__(self, stream: Any, first: Any, crop: Crop) -> None:
        self.crop = crop
        self.orientation = Orientation.of_frame(first)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._size = first.width, first.height
        self._transfer = int(stream.codec_context.color_trc)
        self._primaries = int(stream.codec_context.color_primaries)
        is_wide_gamut = self._primaries in _WIDE_GAMUTS or first.colorspace == _BT2020_MATRIX
        self._needs_tone_mapping = is_wide_gamut or self._transfer in (_PQ, _HLG)
        self._has_alpha = first.format.has_palette or any(part.is_alpha for part in first.format.components)

    @property
    def only_rotates(self) -> bool:
        """Whether it neither crops, mirrors nor tone maps."""
        return self.crop == (0, 0, *self._size) and not self.orientation.is_mirrored and not self._needs_tone_mapping

    def __call__(self, frame: Any, sides: ShortSides) -> list[np.ndarray]:
        """uint8 (H, W, 3) for each short side."""
        return [self.orientation.apply(self._resize_and_crop(frame, side)) for side in sides]

    def _resize_and_crop(self, frame: Any, side: int | None) -> np.ndarray:
        crop = self.crop
        width, height = display_size(crop.width, crop.height, self.pixel_aspect, side)
        # The scaler cannot crop, so the whole frame is scaled by the factor that its visible part needs.
        full_width = round(self._size[0] * width / crop.width)
        full_height = round(self._size[1] * height / crop.height)
        left = min(round(crop.left * width / crop.width), full_width - width)
        top = min(round(crop.top * height / crop.height), full_height - height)
        scaler = _scaler(side, frame.format.name, frame.colorspace, frame.color_range)
        if self._needs_tone_mapping:
            # FFmpeg's own tone mapping is missing from PyAV 12, and takes seconds to set up in later versions.
            pixels = _tone_map(_coded_rgb(scaler, frame, full_width, full_height), self._transfer, self._primaries)
        else:
            pixel_format = "rgba" if self._has_alpha else "rgb24"
            pixels = scaler.reformat(frame, full_width, full_height, pixel_format, **_rgb_options(frame)).to_ndarray()
            if self._has_alpha:
                pixels = composite_on_white(pixels)
        return pixels[top : top + height, left : left + width]


def composite_on_white(rgba: np.ndarray) -> np.ndarray:
    """uint8 (H, W, 4) -> (H, W, 3). Dropping alpha instead would reveal arbitrary colours, often black."""
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() == 255:
        return colours
    return (255 - ((255 - colours).astype(np.uint16) * alpha + 127) // 255).astype(np.uint8)


@lru_cache(maxsize=32)
def _scaler(side: int | None, pixel_format: str, matrix: int, colour_range: int) -> VideoReformatter:
    """Setting one up costs as much as scaling a small frame, so clips of the same format share it.

    The arguments are only the cache key. It includes the matrix and range because PyAV 12 remembers the last ones.
    """
    return VideoReformatter()


def _rgb_options(frame: Any) -> dict[str, Any]:
    if _SCALER_READS_TAGS or frame.format.is_rgb:
        return _SCALER_OPTIONS
    return {
        "src_colorspace": _MATRIX_NAMES.get(frame.colorspace, "ITU601"),
        "dst_colorspace": "ITU601",  # PyAV 12 ignores the source's matrix unless the destination's differs.
        "src_color_range": "JPEG" if frame.color_range == _FULL_RANGE else "MPEG",
    }


def _coded_rgb(scaler: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
    """float32 (H, W, 3), from about 0 to 1: RGB that still has the stream's transfer function and primaries."""
    if frame.format.is_rgb:
        return scaler.reformat(frame, width, height, "rgb48le", **_SCALER_OPTIONS).to_ndarray() / np.float32(65535)
    scaled: Any = scaler.reformat(frame, width, height, "yuv444p16le", **_SCALER_OPTIONS)
    yuv = np.stack([np.frombuffer(plane, "<u2").reshape(height, -1)[:, :width] for plane in scaled.planes], axis=-1)
    # PyAV 12 converts the full-range yuvj formats to limited range as it scales.
    was_narrowed = not _SCALER_READS_TAGS and frame.format.name.startswith("yuvj")
    is_full_range = frame.color_range == _FULL_RANGE and not was_narrowed
    zero = np.array([0 if is_full_range else 16, 128, 128], np.float32)
    span = np.array([256, 256, 256] if is_full_range else [219, 224, 224], np.float32)
    red, blue = _LUMA_WEIGHTS.get(frame.colorspace, _BT601_LUMA_WEIGHTS)
    luma = np.array([red, 1 - red - blue, blue])
    rgb_to_yuv = np.stack([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    return ((yuv - 256 * zero) / (256 * span)) @ np.linalg.inv(rgb_to_yuv).T.astype(np.float32)


def _tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """float32 RGB (H, W, 3) -> uint8 SDR with BT.709's primaries. The curve is fixed, so frames are independent."""
    light = _linear_light_lut(transfer)[(signal.clip(0, 1) * (_LUT_SIZE - 1) + 0.5).astype(np.uint16)]
    if transfer == _HLG:  # HLG codes scene light, to which a display applies a gamma of 1.2 on luminance.
        red, blue = _LUMA_WEIGHTS[_BT2020_MATRIX]
        light *= (light @ np.array([red, 1 - red - blue, blue], np.float32))[..., None] ** 0.2
        light *= _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
    if primaries in _WIDE_GAMUTS:
        light = np.maximum(light @ _gamut_matrix(primaries).T, 0)
    if transfer in (_PQ, _HLG):
        # One gain for all three channels keeps hue and saturation, and the brightest channel never clips.
        brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
        excess = (brightest - _KNEE) / (1 - _KNEE)
        light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / brightest)[..., None]
    return (255 * np.minimum(light, 1) ** (1 / _DISPLAY_GAMMA) + 0.5).astype(np.uint8)


@lru_cache(maxsize=None)
def _linear_light_lut(transfer: int) -> np.ndarray:
    """(_LUT_SIZE,): linear light for each signal level, after BT.2100. For PQ and SDR, 1 is reference white."""
    signal = np.linspace(0, 1, _LUT_SIZE)
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / _REFERENCE_WHITE_NITS
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = signal**_DISPLAY_GAMMA
    return light.astype(np.float32)


@lru_cache(maxsize=None)
def _gamut_matrix(primaries: int) -> np.ndarray:
    """(3, 3): from linear RGB in those primaries to linear RGB in BT.709's."""
    return np.linalg.solve(_rgb_to_xyz(_BT709_GAMUT), _rgb_to_xyz(_WIDE_GAMUTS[primaries])).astype(np.float32)


def _rgb_to_xyz(gamut: tuple[tuple[float, float], ...]) -> np.ndarray:
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*gamut, _D65_WHITE))
    unscaled = np.stack(columns, axis=1)
    return unscaled * np.linalg.solve(unscaled, white)
