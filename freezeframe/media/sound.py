"""A file's sound, as speech models take it."""

from __future__ import annotations

from itertools import chain

import av
import numpy as np

from freezeframe.media.pyav_reader import open_container

RATE = 16_000
_SILENT_BELOW = 1e-4  # Codecs leave a trace of noise in what was silence.


def read_sound(path: str, seconds: float) -> np.ndarray:
    """float32 (n,): the first `seconds` in mono at 16 kHz. It is empty for a file that is silent, or has no sound."""
    parts, wanted, count = [np.empty(0, np.float32)], round(seconds * RATE), 0
    with open_container(path) as container:
        if not container.streams.audio:
            return parts[0]
        resampler = av.AudioResampler("flt", "mono", RATE)
        for frame in chain(container.decode(audio=0), [None]):
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray()[0])
                count += resampled.samples
            if count >= wanted:
                break
    sound = np.nan_to_num(np.concatenate(parts)[:wanted])
    return sound if np.abs(sound).max(initial=0) >= _SILENT_BELOW else parts[0]
