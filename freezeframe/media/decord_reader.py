"""The reader of the original Frozen in Time, for those who want its very pixels."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import decord
import numpy as np

from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.core.paths import native_path
from freezeframe.media.frames import FrameTimes
from freezeframe.media.geometry import display_size
from freezeframe.media.pyav_reader import Video


def shows_rightly(video: Video) -> bool:
    """decord knows nothing of covers, jumping clocks, mirrors, crops and HDR."""
    return video.has_one_timeline and video.display.only_rotates


def read_video(video: Video, positions: Sequence[float], short_side: int | None) -> np.ndarray:
    """Upright uint8 (len(positions), H, W, 3)."""
    # decord turns frames upright but tells neither the size nor the pixels' shape before decoding.
    # PyAV also refuses playlists, which decord would follow.
    display = video.display
    width, height = display_size(display.crop.width, display.crop.height, display.pixel_aspect, short_side)
    if display.orientation.transposed:
        width, height = height, width
    try:
        with native_path(Path(video.path)) as name:
            reader = decord.VideoReader(name, width=width, height=height, num_threads=1)
        times = np.sort(reader.get_frame_timestamp(range(len(reader)))[:, 0])
        if not np.all(np.diff(times) > 0):
            times = np.arange(len(reader))
        return reader.get_batch(FrameTimes(times.tolist()).shown_at(positions)).asnumpy()
    except (decord.DECORDError, RuntimeError, IndexError):
        # PyAV has just read a frame of it, so the file must not be remembered as corrupt.
        raise MediaError(video.path, "decord cannot decode it; try data.reader=pyav", MediaErrorKind.CRASHED) from None
