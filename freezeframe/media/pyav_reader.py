"""The default reader: a video's frames as a player shows them, and its audio, decoded with PyAV."""

from __future__ import annotations

import bisect
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any, Iterator, NamedTuple, Sequence

import av
import numpy as np

from freezeframe.core.archives import status_of
from freezeframe.media import containers, packets
from freezeframe.media.display import FrameConverter, require_size_limits
from freezeframe.media.frames import ShortSides
from freezeframe.media.packets import PacketIndex, Recording, ScannedPackets, TimedPackets, TimestampError
from freezeframe.media.streams import StreamFacts

MAX_BUFFERED_BYTES = 8 << 20  # A file up to this size is demuxed whole. A larger one is read by seeking.
MONO_SAMPLE_RATE = 16_000
STEREO_SAMPLE_RATE = 48_000
_NEGLIGIBLE_START_SECONDS = 0.25  # B-frames often delay the first PTS by up to this much.
_MAX_INTERLEAVE_SECONDS = 2.0  # A file stores audio at most this far from the frames that it goes with.
_MAX_DRIFT_SECONDS = 0.05  # Timestamps are rounded, so a smaller gap between audio frames is ignored.
_TOLERATED_AUDIO_PACKETS = 8  # So many damaged packets are skipped, or a quarter of all if that is more.
_SILENCE_AMPLITUDE = 1e-4  # Lossy codecs leave a trace of noise in what was silence.


class _AudioFormat(NamedTuple):
    sample_format: str
    dtype: type
    layout: str
    channels: int
    rate: int


_STEREO = _AudioFormat("s16", np.int16, "stereo", 2, STEREO_SAMPLE_RATE)
_MONO = _AudioFormat("flt", np.float32, "mono", 1, MONO_SAMPLE_RATE)


class Video:
    """A video file. It keeps what it learns about the packets, so that a long one can be read piece by piece."""

    def __init__(self, path: str, skip_loop_filter: bool = False) -> None:
        self.path = path
        self._skip_loop_filter = skip_loop_filter
        self._family = containers.inspect_file(path)
        self._container: Any = None
        self._stream: Any = None
        self._packets: TimedPackets | ScannedPackets | None = None
        self._index: PacketIndex | None = None  # Only a file that had to be scanned has one.
        self._converter: FrameConverter | None = None

    def close(self) -> None:
        """Closes the file. A later read opens it again."""
        if self._container is not None:
            self._container.close()
        self._container = self._stream = self._packets = self._converter = None

    @property
    def seconds(self) -> float:
        """The duration, of which positions are fractions."""
        return self._open().seconds

    @property
    def frame_rate(self) -> float:
        self._open()
        return packets.frame_rate(self._stream)

    @property
    def recordings(self) -> list[Recording]:
        """How the file's timestamps map to times from its first frame."""
        source = self._open()
        if isinstance(source, TimedPackets):
            return [Recording(0, float(source.first_pts * self._stream.time_base))]
        assert self._index is not None
        return self._index.recordings

    @property
    def has_one_timeline(self) -> bool:
        """Whether it has a single video stream, without timestamp discontinuities."""
        return len(self.recordings) == 1 and len(self._container.streams.video) == 1

    @property
    def has_plain_timeline(self) -> bool:
        """Whether all players show the same frame at the same time. They disagree when the first PTS is late."""
        starts = (self.recordings[0].pts_offset, (self._container.start_time or 0) / av.time_base)
        return self.has_one_timeline and max(map(abs, starts)) <= _NEGLIGIBLE_START_SECONDS

    @property
    def facts(self) -> StreamFacts:
        seconds, rate = self.seconds, Fraction(self.frame_rate).limit_denominator(1001)
        streams, decoder = self._container.streams, self._stream.codec_context
        timecodes = (
            one.metadata.get("timecode") or one.metadata.get("TIMECODE") for one in (*streams, self._container)
        )
        sound = getattr(streams.audio[0].codec_context, "codec", None) if streams.audio else None
        codec = sound.name.replace("mp3float", "mp3") if sound else ""
        timecode = next(filter(None, timecodes), "")
        return StreamFacts(seconds, rate, decoder.width, decoder.height, timecode, codec, self.has_plain_timeline)

    @property
    def converter(self) -> FrameConverter:
        if self._converter is None:
            next(self.frames([0.0], []))  # Decoding the first frame sets it up.
        assert self._converter is not None
        return self._converter

    def frames(self, positions: Sequence[float], sides: ShortSides) -> Iterator[list[np.ndarray]]:
        """For each of the ascending positions, the frame displayed there: uint8 (H, W, 3) for each short side."""
        previous = None
        with containers.media_errors(self.path):
            for frame in self._decode(positions):
                if self._converter is None:
                    self._converter = self._make_converter(frame)
                if frame is not previous:
                    pixels = self._converter(frame, sides)
                    previous = frame
                yield pixels

    def near_keyframes(self, positions: Sequence[float], seconds: float, earliest: float) -> list[float]:
        """Moves each position back to within `seconds` of its keyframe, and returns them in ascending order.

        Positions that were spread evenly are spread evenly over those seconds. One whose keyframe lies before
        `earliest`, where its segment starts, stays where it is.
        """
        ascending = np.sort(positions)
        with containers.media_errors(self.path):
            try:
                keyframes = self._open().keyframes_before(ascending.tolist())
            except (TimestampError, av.FFmpegError):
                keyframes = self._scan().keyframes_before(ascending.tolist())
        starts = np.clip(keyframes, 0, ascending)
        offsets = (ascending - starts) % (seconds / self.seconds) if seconds else 0
        return np.sort(np.where(starts < earliest, ascending, starts + offsets)).tolist()

    def read_stereo(self, start: float, seconds: float) -> np.ndarray | None:
        """int16 (n, 2) at 48 kHz, from `start` seconds after the first frame; None if the file has no audio stream."""
        return self._read_audio(start, seconds, _STEREO)

    def read_mono(self, start: float, seconds: float) -> np.ndarray:
        """As `read_audio`, but from `start` seconds after the first frame."""
        audio = self._read_audio(start, seconds, _MONO)
        return _unless_silent(np.empty(0, np.float32) if audio is None else audio[:, 0])

    def _read_audio(self, start: float, seconds: float, wanted: _AudioFormat) -> np.ndarray | None:
        """(n, channels)"""
        recordings = self.recordings
        first_bytes = [recording.first_byte for recording in recordings[1:]]
        with containers.opened(self.path, self._family) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                return None
            if start > _MAX_INTERLEAVE_SECONDS:
                with suppress(av.FFmpegError):  # Without the seek, reading is slower but still correct.
                    self._seek(container, start - _MAX_INTERLEAVE_SECONDS)
            audio: np.ndarray = np.zeros((round(seconds * wanted.rate), wanted.channels), wanted.dtype)
            resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}
            byte_offset = 0
            cursor = -round(start * wanted.rate)  # Where the next samples go in `audio`.
            for packet, frame in _decode_audio(container):
                byte_offset = packet.pos or byte_offset
                if frame.pts is not None:
                    pts_offset = recordings[bisect.bisect_right(first_bytes, byte_offset)].pts_offset
                    by_pts = round((float(frame.pts * packet.time_base) - pts_offset - start) * wanted.rate)
                    if abs(by_pts - cursor) > _MAX_DRIFT_SECONDS * wanted.rate:
                        cursor = by_pts
                if cursor >= len(audio):
                    break
                audio_format = (frame.format.name, frame.layout.name, frame.sample_rate)  # A broadcast may change it.
                if audio_format not in resamplers:
                    resamplers[audio_format] = av.AudioResampler(wanted.sample_format, wanted.layout, wanted.rate)
                frame.pts = None
                for resampled in resamplers[audio_format].resample(frame):
                    samples = resampled.to_ndarray().reshape(-1, wanted.channels)
                    within = samples[max(0, -cursor) : max(0, len(audio) - cursor)]
                    audio[max(0, cursor) : max(0, cursor) + len(within)] = within
                    cursor += len(samples)
        return audio

    def _seek(self, container: Any, seconds: float) -> None:
        """Seeks another container of this file to that time, or to an earlier one."""
        if self._index is None or len(self.recordings) == 1:
            container.seek(int((seconds + self.recordings[0].pts_offset) * av.time_base), backward=True)
            return
        # Several recordings may have the same timestamp, so only a byte offset is unambiguous.
        earlier = self._index.packet_of_frame[self._index.times.starts <= seconds]
        container.seek(int(np.nan_to_num(self._index.offsets[earlier]).max(initial=0)), unsupported_byte_offset=True)

    def _decode(self, positions: Sequence[float]) -> Iterator[Any]:
        done = 0
        source = self._open()
        if isinstance(source, TimedPackets):
            # Seeking can fail, or land on a false keyframe, in a file that plays well from its start.
            with suppress(TimestampError, av.FFmpegError):
                for frame in source.frames_at(positions):
                    yield frame
                    done += 1
                return
            source = self._scan()
        yield from source.frames_at(positions[done:])

    def _open(self) -> TimedPackets | ScannedPackets:
        with containers.media_errors(self.path):
            if self._packets is None and self._index is None:
                container, stream = self._reopen()
                is_short = status_of(self.path).size <= MAX_BUFFERED_BYTES
                strategy = packets.BufferedPackets if is_short else packets.SeekedPackets
                with suppress(TimestampError, av.FFmpegError):
                    self._packets = strategy(container, stream)
            return self._packets or self._scan()

    def _scan(self) -> ScannedPackets:
        if self._index is None:
            self._index = PacketIndex(self.path, *self._reopen())
        self._packets = ScannedPackets(self.path, self._index, self._reopen)
        return self._packets

    def _reopen(self) -> tuple[Any, Any]:
        if self._container is not None:
            self._container.close()
        self._container = containers.open_container(self.path, self._family)
        self._stream = containers.main_video_stream(self.path, self._family, self._container)
        if self._skip_loop_filter:
            decoder = self._stream.codec_context
            decoder.options = {**decoder.options, "skip_loop_filter": "all"}
        return self._container, self._stream

    def _make_converter(self, frame: Any) -> FrameConverter:
        # The header's size was checked on opening, but it may have been missing or wrong.
        require_size_limits(self.path, frame.width, frame.height, float(self._stream.sample_aspect_ratio or 1))
        if frame.format.components[0].bits > 8:  # Dolby Vision has 10, so most files are spared the look.
            containers.require_known_colours(self.path, self._family, self._stream)
        crop = containers.declared_crop(self.path, self._family, self._stream, frame.width, frame.height)
        require_size_limits(self.path, crop.width, crop.height)
        return FrameConverter(self._stream, frame, crop)


def count_frames(path: str) -> int:
    """Counts packets without decoding them. The result is at least one."""
    family = containers.inspect_file(path)
    with containers.opened(path, family) as container:
        stream = containers.main_video_stream(path, family, container)
        return max(1, sum(not packet.is_discard for packet in packets.demux(container, stream)))


def read_audio(path: str, seconds: float) -> np.ndarray:
    """float32 (n,): the first `seconds` in mono at 16 kHz. It is empty for a file that is silent or has no audio."""
    empty = np.empty(0, np.float32)
    parts = [empty]
    wanted = round(seconds * MONO_SAMPLE_RATE)
    count = 0
    with containers.opened(path, containers.inspect_file(path)) as container:
        if not container.streams.audio:
            return empty
        resampler = av.AudioResampler("flt", "mono", MONO_SAMPLE_RATE)
        for frame in chain((frame for _, frame in _decode_audio(container)), [None]):  # None drains the resampler.
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray()[0])
                count += resampled.samples
            if count >= wanted:
                break
    return _unless_silent(np.concatenate(parts)[:wanted])


def _unless_silent(audio: np.ndarray) -> np.ndarray:
    audio = np.nan_to_num(audio)
    return audio if np.abs(audio).max(initial=0) >= _SILENCE_AMPLITUDE else audio[:0]


def _decode_audio(container: Any) -> Iterator[tuple[Any, Any]]:
    """(packet, frame) for each frame of the first audio stream. Like a player, it skips a few damaged packets."""
    damaged = 0
    for index, packet in enumerate(container.demux(audio=0)):
        try:
            yield from ((packet, frame) for frame in packet.decode())
        except av.FFmpegError:
            damaged += 1
            if damaged > max(_TOLERATED_AUDIO_PACKETS, index / 4):
                raise
