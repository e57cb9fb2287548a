"""From a decoded frame to the pixels that a player shows: cropped, in proportion, upright, and in sRGB."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from freezeframe.media import colour
from freezeframe.media.geometry import Crop, Orientation, Sides, display_size

_FULL_RANGE = 2
# From version 17, PyAV's scaler reads a frame's matrix and range, and starts threads. Earlier ones must be told those.
_READS_TAGS = int(av.__version__.partition(".")[0]) >= 17
_MATRIX_NAMES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M"}


class Display:
    """How to show a stream's frames. All are laid out as the first is, even if the stream changes its size."""

    def __init__(self, stream: Any, first: Any, crop: Crop) -> None:
        self.crop = crop
        self.orientation = _orientation(first)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._size = first.width, first.height
        self._transfer = int(stream.codec_context.color_trc)
        self._primaries = int(stream.codec_context.color_primaries)
        self._maps_colours = (
            self._transfer in (colour.PQ, colour.HLG)
            or self._primaries in colour.WIDE_PRIMARIES
            or first.colorspace == colour.BT2020_MATRIX
        )
        self._has_alpha = first.format.has_palette or any(part.is_alpha for part in first.format.components)

    @property
    def only_rotates(self) -> bool:
        """Whether a decoder that knows of nothing but rotation would show the same."""
        return self.crop == (0, 0, *self._size) and not self.orientation.is_mirrored and not self._maps_colours

    def __call__(self, frame: Any, sides: Sides) -> list[np.ndarray]:
        """uint8 (H, W, 3) for each short side."""
        return [self.orientation.apply(self._scaled(frame, side)) for side in sides]

    def _scaled(self, frame: Any, side: int | None) -> np.ndarray:
        crop = self.crop
        width, height = display_size(crop.width, crop.height, self.pixel_aspect, side)
        # The scaler cannot crop, so the whole frame is scaled as its visible part must be.
        whole_width = round(self._size[0] * width / crop.width)
        whole_height = round(self._size[1] * height / crop.height)
        left = min(round(crop.left * width / crop.width), whole_width - width)
        top = min(round(crop.top * height / crop.height), whole_height - height)
        scaler = _scaler(side, frame.format.name, frame.colorspace, frame.color_range)
        pixels = self._rgb(scaler, frame, whole_width, whole_height)
        return pixels[top : top + height, left : left + width]

    def _rgb(self, scaler: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
        if self._maps_colours:
            # FFmpeg's own tone mapping is missing from PyAV 12, and takes seconds to set up in later versions.
            return colour.to_standard_range(_signal(scaler, frame, width, height), self._transfer, self._primaries)
        layout = "rgba" if self._has_alpha else "rgb24"
        pixels = scaler.reformat(frame, width, height, layout, **_conversion(frame)).to_ndarray()
        return colour.over_white(pixels) if self._has_alpha else pixels


@lru_cache(maxsize=32)
def _scaler(side: int | None, pixel_format: str, matrix: int, colour_range: int) -> VideoReformatter:
    """Setting one up costs as much as scaling a small frame, so clips of one kind share it.

    PyAV 12's keeps the matrix and range that it was last given, which is why those tell kinds apart.
    """
    return VideoReformatter()


def _orientation(frame: Any) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation() if matrix is None else Orientation.of_display_matrix(np.frombuffer(bytes(matrix), np.int32))


def _conversion(frame: Any) -> dict[str, Any]:
    if _READS_TAGS:
        return {"threads": 1}
    if frame.format.is_rgb:
        return {}
    return {
        "src_colorspace": _MATRIX_NAMES.get(frame.colorspace, "ITU601"),
        "dst_colorspace": "ITU601",  # Only a difference between the two makes it heed the first.
        "src_color_range": "JPEG" if frame.color_range == _FULL_RANGE else "MPEG",
    }


def _signal(scaler: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
    """float32 (H, W, 3): red, green and blue as they were coded, from 0 to 1."""
    options = {"threads": 1} if _READS_TAGS else {}
    if frame.format.is_rgb:
        return scaler.reformat(frame, width, height, "rgb48le", **options).to_ndarray() / np.float32(65535)
    scaled: Any = scaler.reformat(frame, width, height, "yuv444p16le", **options)
    planes = [np.frombuffer(plane, "<u2").reshape(height, -1)[:, :width] for plane in scaled.planes]
    # PyAV 12 narrows the range of the formats whose very name says that it is full.
    narrowed = not _READS_TAGS and frame.format.name.startswith("yuvj")
    full_range = frame.color_range == _FULL_RANGE and not narrowed
    return colour.yuv_to_rgb(np.stack(planes, axis=-1), frame.colorspace, full_range)
