"""Encoding video files: generated frames, and a segment of a video with its audio."""

from __future__ import annotations

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from freezeframe.media.audio import STEREO_RATE, read_stereo
from freezeframe.media.pictures import Animation
from freezeframe.media.pyav_reader import Video


def write_video(path: Path, frames: np.ndarray, rate: int) -> None:
    """Writes uint8 (T, H, W, 3), with even H and W, as H.264 in MP4, which browsers play."""
    with av.open(f"file:{path.absolute()}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "16", "preset": "ultrafast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


_FASTEST_RATE = 60
_PREVIEW_SIDE, _PREVIEW_RATE = 480, 30
_BT709_TAGS = "colorprim=bt709:transfer=bt709:colormatrix=smpte170m"  # The matrix is the one that PyAV converts by.
# A preview can be played while it is written: it comes in fragments of half a second, each sent on at once.
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}


def write_clip(video: Video | Animation, start: float, end: float, out: str, preview: bool) -> None:
    """Encodes from `start` to `end`, in seconds from the first frame. Deleting `out` meanwhile calls the work off.

    Copying packets would be faster, but could start only at a key frame.
    """
    rate = Fraction(min(max(video.frame_rate, 1), _PREVIEW_RATE if preview else _FASTEST_RATE)).limit_denominator(1001)
    times = start + np.arange(max(1, round((min(end, video.seconds) - start) * rate))) / float(rate)
    frames = video.frames((times / video.seconds).tolist(), [_PREVIEW_SIDE if preview else None])
    sound = read_stereo(video, start, float(len(times) / rate)) if isinstance(video, Video) else None
    quality = (
        {"crf": "23", "preset": "ultrafast", "tune": "zerolatency"} if preview else {"crf": "18", "preset": "fast"}
    )
    with av.open(f"file:{out}", "w", format="mp4", options=dict(_FRAGMENTED) if preview else {}) as container:
        pictures: Any = container.add_stream("libx264", rate=rate, options={**quality, "x264-params": _BT709_TAGS})
        pictures.pix_fmt = "yuv420p"
        audio: Any = None if sound is None else container.add_stream("aac", rate=STEREO_RATE)
        for number, (pixels,) in enumerate(frames):
            if not os.path.lexists(out):
                return
            even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                pictures.height, pictures.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
            frame.pts, frame.time_base = number, 1 / rate
            container.mux(pictures.encode(frame))
            if sound is not None:
                first, last = (round(count / rate * STEREO_RATE) for count in (number, number + 1))
                container.mux(audio.encode(_audio_frame(sound[first:last], first)))
        container.mux(pictures.encode(None))
        if sound is not None:
            container.mux(audio.encode(None))


def _audio_frame(samples: np.ndarray, first: int) -> av.AudioFrame:
    """From int16 (n, 2), which begin `first` samples into the clip."""
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="stereo")
    frame.sample_rate, frame.time_base, frame.pts = STEREO_RATE, Fraction(1, STEREO_RATE), first
    return frame
