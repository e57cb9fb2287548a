"""The size, crop, orientation and colours at which a frame is meant to be seen."""

from __future__ import annotations

from functools import lru_cache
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


# Code points of ITU-T H.273, as FFmpeg gives them.
PQ, HLG = 16, 18
BT2020_MATRIX = 9
# The weights of red and blue in luma, by matrix.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), BT2020_MATRIX: (0.2627, 0.0593)}
_BT601_WEIGHTS = (0.299, 0.114)
# The chromaticities of red, green and blue, by primaries: BT.2020 and Display P3.
WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_BT709_PRIMARIES = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_D65 = (0.3127, 0.3290)

_GAMMA = 2.4  # Of the screen, after BT.1886.
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # After BT.2408.
_KNEE = 0.5  # Light above this share of reference white is compressed.
_LEVELS = 4096


def yuv_to_rgb(planes: np.ndarray, matrix: int, full_range: bool) -> np.ndarray:
    """uint16 (H, W, 3) of Y, Cb and Cr -> float32 (H, W, 3), about 0 to 1."""
    red, blue = _LUMA_WEIGHTS.get(matrix, _BT601_WEIGHTS)
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.stack([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    zero, span = ([0, 128, 128], [256] * 3) if full_range else ([16, 128, 128], [219, 224, 224])
    signal = (planes - 256 * np.array(zero, np.float32)) / (256 * np.array(span, np.float32))
    return signal @ np.linalg.inv(to_yuv).T.astype(np.float32)


def to_standard_range(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Tone maps float32 RGB (H, W, 3) to uint8 with BT.709's primaries. No frame depends on another."""
    light = _light_table(transfer)[(signal.clip(0, 1) * (_LEVELS - 1) + 0.5).astype(np.uint16)]
    if transfer == HLG:  # It records the scene's light, which a display shows with a gamma of 1.2 on luminance.
        red, blue = _LUMA_WEIGHTS[BT2020_MATRIX]
        light *= (light @ np.array([red, 1 - red - blue, blue], np.float32))[..., None] ** 0.2
        light *= _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
    if primaries in WIDE_PRIMARIES:
        light = np.maximum(light @ _gamut_matrix(primaries).T, 0)
    if transfer in (PQ, HLG):
        # One gain for all three channels keeps hue and saturation, and the brightest channel never clips.
        brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
        over = (brightest - _KNEE) / (1 - _KNEE)
        light *= ((_KNEE + (1 - _KNEE) * over / (1 + over)) / brightest)[..., None]
    return (255 * np.minimum(light, 1) ** (1 / _GAMMA) + 0.5).astype(np.uint8)


def over_white(rgba: np.ndarray) -> np.ndarray:
    """uint8 (H, W, 4) -> (H, W, 3), as on a page. What lies under transparent pixels is arbitrary, and often black."""
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() == 255:
        return colours
    return (255 - ((255 - colours).astype(np.uint16) * alpha + 127) // 255).astype(np.uint8)


@lru_cache(maxsize=None)
def _light_table(transfer: int) -> np.ndarray:
    """(_LEVELS,): linear light for each level of the signal. For PQ and SDR, 1 is reference white (BT.2100)."""
    signal = np.linspace(0, 1, _LEVELS)
    if transfer == PQ:
        root = signal ** (32 / 2523)
        nits = 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = nits / _REFERENCE_WHITE_NITS
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = signal**_GAMMA
    return light.astype(np.float32)


@lru_cache(maxsize=None)
def _gamut_matrix(primaries: int) -> np.ndarray:
    """(3, 3): from linear light in those primaries to BT.709's."""
    return np.linalg.solve(_to_xyz(_BT709_PRIMARIES), _to_xyz(WIDE_PRIMARIES[primaries])).astype(np.float32)


def _to_xyz(chromaticities: tuple[tuple[float, float], ...]) -> np.ndarray:
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*chromaticities, _D65))
    unscaled = np.stack(columns, axis=1)
    return unscaled * np.linalg.solve(unscaled, white)
