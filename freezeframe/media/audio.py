"""A file's sound: as speech models take it, and as it goes with a stretch of the video."""

from __future__ import annotations

import bisect
from contextlib import closing, suppress
from itertools import chain
from typing import Any, Iterator

import av
import numpy as np

from freezeframe.media.containers import inspect_file
from freezeframe.media.packets import media_errors, open_container
from freezeframe.media.pyav_reader import Video

RATE, STEREO_RATE = 16_000, 48_000
_SECONDS_INTERLEAVED = 2.0  # A file holds sound this far at most from the frames that it goes with.
_SECONDS_OF_DRIFT = 0.05  # Timestamps are rounded, so sound follows on without a gap unless they differ by more.
_ALWAYS_FORGIVEN = 8  # Damaged packets.
_SILENT_BELOW = 1e-4  # Codecs leave a trace of noise in what was silence.


def read_audio(path: str, seconds: float) -> np.ndarray:
    """float32 (n,): the first `seconds` in mono at 16 kHz. It is empty for a file that is silent, or has no sound."""
    parts, wanted, count = [np.empty(0, np.float32)], round(seconds * RATE), 0
    with media_errors(path), closing(open_container(path, inspect_file(path))) as container:
        if not container.streams.audio:
            return parts[0]
        resampler = av.AudioResampler("flt", "mono", RATE)
        for frame in chain((frame for _, frame in _decoded(container)), [None]):
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray()[0])
                count += resampled.samples
            if count >= wanted:
                break
    sound = np.nan_to_num(np.concatenate(parts)[:wanted])
    return sound if np.abs(sound).max(initial=0) >= _SILENT_BELOW else parts[0]


def read_stereo(video: Video, start: float, seconds: float) -> np.ndarray | None:
    """int16 (n, 2) at 48 kHz, from `start` seconds after the first frame; None if the file has no audio stream."""
    recordings = video.recordings
    first_bytes = [recording.first_byte for recording in recordings[1:]]
    with media_errors(video.path), closing(open_container(video.path, video.family)) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            return None
        if start > _SECONDS_INTERLEAVED:
            with suppress(av.FFmpegError):  # Reading from the start is only slower.
                video.seek_in(container, start - _SECONDS_INTERLEAVED)
        sound = np.zeros((round(seconds * STEREO_RATE), 2), np.int16)
        resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}
        byte, place = 0, -round(start * STEREO_RATE)
        for packet, frame in _decoded(container):
            byte = packet.pos or byte
            if frame.pts is not None:
                offset = recordings[bisect.bisect_right(first_bytes, byte)].clock_offset
                stated = round((float(frame.pts * packet.time_base) - offset - start) * STEREO_RATE)
                place = stated if abs(stated - place) > _SECONDS_OF_DRIFT * STEREO_RATE else place
            if place >= len(sound):
                break
            kind = (frame.format.name, frame.layout.name, frame.sample_rate)  # Broadcasts change it midway.
            if kind not in resamplers:
                resamplers[kind] = av.AudioResampler("s16", "stereo", STEREO_RATE)
            frame.pts = None
            for resampled in resamplers[kind].resample(frame):
                samples = resampled.to_ndarray().reshape(-1, 2)
                within = samples[max(0, -place) : max(0, len(sound) - place)]
                sound[max(0, place) : max(0, place) + len(within)] = within
                place += len(samples)
    return sound


def _decoded(container: Any) -> Iterator[tuple[Any, Any]]:
    """The first audio stream's frames, each with its packet. Like a player, it passes over a few damaged ones."""
    damaged = 0
    for number, packet in enumerate(container.demux(audio=0)):
        try:
            yield from ((packet, frame) for frame in packet.decode())
        except av.FFmpegError:
            damaged += 1
            if damaged > max(_ALWAYS_FORGIVEN, number / 4):
                raise
