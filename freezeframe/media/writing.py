"""Encoding MP4 files: from generated frames, or by transcoding a segment of a video with its audio."""

from __future__ import annotations

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from freezeframe.media.pictures import Animation
from freezeframe.media.pyav_reader import STEREO_SAMPLE_RATE, Video

_MAX_FPS = 60
_MAX_PREVIEW_FPS = 30
_PREVIEW_SHORT_SIDE = 480
_COLOUR_TAGS = {"x264-params": "colorprim=bt709:transfer=bt709:colormatrix=smpte170m"}  # PyAV converts by this matrix.
_CLIP_OPTIONS = {"crf": "18", "preset": "fast", **_COLOUR_TAGS}
_PREVIEW_OPTIONS = {"crf": "23", "preset": "ultrafast", "tune": "zerolatency", **_COLOUR_TAGS}
# A preview is a fragmented MP4, flushed every half second, so that it can play while it is being written.
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}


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


def transcode_clip(video: Video | Animation, start: float, end: float, out: str, preview: bool) -> None:
    """Transcodes from `start` to `end`, in seconds from the first frame. Deleting `out` meanwhile cancels it.

    A stream copy would be faster, but could start only at a keyframe.
    """
    fps = Fraction(min(max(video.frame_rate, 1), _MAX_PREVIEW_FPS if preview else _MAX_FPS)).limit_denominator(1001)
    times = start + np.arange(max(1, round((min(end, video.seconds) - start) * fps))) / float(fps)
    frames = video.frames((times / video.seconds).tolist(), [_PREVIEW_SHORT_SIDE if preview else None])
    audio = video.read_stereo(start, float(len(times) / fps)) if isinstance(video, Video) else None
    with av.open(f"file:{out}", "w", format="mp4", options=dict(_FRAGMENTED) if preview else {}) as container:
        options = dict(_PREVIEW_OPTIONS if preview else _CLIP_OPTIONS)
        video_stream: Any = container.add_stream("libx264", rate=fps, options=options)
        video_stream.pix_fmt = "yuv420p"
        audio_stream: Any = None if audio is None else container.add_stream("aac", rate=STEREO_SAMPLE_RATE)
        for index, (pixels,) in enumerate(frames):
            if not os.path.lexists(out):
                return
            even_sized = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
            if index == 0:
                video_stream.height, video_stream.width = even_sized.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even_sized), format="rgb24")
            frame.pts, frame.time_base = index, 1 / fps
            container.mux(video_stream.encode(frame))
            if audio is not None:
                first = round(index / fps * STEREO_SAMPLE_RATE)
                last = round((index + 1) / fps * STEREO_SAMPLE_RATE)
                container.mux(audio_stream.encode(_audio_frame(audio[first:last], first)))
        container.mux(video_stream.encode(None))
        if audio is not None:
            container.mux(audio_stream.encode(None))


def _audio_frame(samples: np.ndarray, first: int) -> av.AudioFrame:
    """From int16 (n, 2), which begin `first` samples into the clip."""
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="stereo")
    frame.sample_rate = STEREO_SAMPLE_RATE
    frame.pts, frame.time_base = first, Fraction(1, STEREO_SAMPLE_RATE)
    return frame
