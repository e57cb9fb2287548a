"""The reader of the original Frozen in Time, for those who want its very pixels."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import decord
import numpy as np

from freezeframe.core.errors import MediaError
from freezeframe.media.geometry import display_size
from freezeframe.media.pyav_reader import open_video, orientation
from freezeframe.media.sampling import shown_at


def read_video(path: str, positions: Sequence[float], short_side: int | None) -> np.ndarray:
    """Upright uint8 (len(positions), H, W, 3)."""
    # decord turns frames upright but tells neither the size nor the pixels' shape before decoding.
    # PyAV also refuses playlists, which decord would follow.
    with open_video(path) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None:
            raise MediaError(path, "it has no frames")
        aspect = float(stream.sample_aspect_ratio or 1)
        width, height = display_size(first.width, first.height, aspect, short_side)
        if round(orientation(stream, first) / 90) % 2:
            width, height = height, width
    try:
        video = decord.VideoReader(str(Path(path).absolute()), width=width, height=height, num_threads=1)
        times = np.sort(video.get_frame_timestamp(range(len(video)))[:, 0])
        if not np.all(np.diff(times) > 0):
            times = np.arange(len(video))
        return video.get_batch(shown_at(times.tolist(), positions)).asnumpy()
    except (decord.DECORDError, RuntimeError, IndexError):
        raise MediaError(path, "decord cannot decode it; try data.reader=pyav") from None
