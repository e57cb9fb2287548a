"""Finding the frames of an ordinary video by their timestamps, and decoding only what they depend on.

Headers lie about frame counts and durations, so every time here comes from a packet.
Times are in the stream's own ticks.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections import Counter, deque
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import av
import numpy as np

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.containers import ContainerFamily
from freezeframe.media.frames import FrameTimes, moments
from freezeframe.media.geometry import require_usual_size

# FFmpeg renders text files as video, and follows lists to other files.
_NOT_VIDEO = ("tty", "hls", "concat", "dash", "bin", "xbin", "adf", "idf")
# FFmpeg decodes a little just to open a file, and a stream may change its size midway. It counts some padding.
_BOUNDED = {"max_pixels": str((limits.FRAME_SIDE + 64) ** 2)}
_PACKETS_SAMPLED = 500


@contextmanager
def media_errors(path: str) -> Iterator[None]:
    """FFmpeg's errors inside the block become MediaError."""
    try:
        yield
    except av.FFmpegError as error:
        # A drive may go away in the middle of a file. FFmpeg has the same codes for some damage, though.
        gone = isinstance(error, OSError) and not Path(path).exists()
        kind = MediaErrorKind.MISSING if gone else MediaErrorKind.CORRUPT
        raise MediaError(path, f"the file cannot be decoded ({error.strerror})", kind) from None


def open_container(path: str, family: ContainerFamily) -> Any:
    """`family` is what `inspect_file` found."""
    # The prefix and the list keep FFmpeg from reading a name, or a file's content, as an address.
    container = av.open(
        f"file:{Path(path).absolute()}",
        # Given options, PyAV 12 crashes on a stream that turns up later, as FLV's do.
        options=dict(_BOUNDED) if family.lists_its_streams else {},
        container_options={"protocol_whitelist": "file"},
        metadata_errors="ignore",
    )
    if container.format.name in _NOT_VIDEO:
        container.close()
        raise MediaError(path, "it is a text file or a playlist, not a video")
    return container


def main_video_stream(path: str, family: ContainerFamily, container: Any) -> Any:
    """The first video stream that moves, made ready to decode. Covers and stills count only if nothing does."""
    streams = [one for one in container.streams.video if not (container.streams.audio and _is_cover_art(one))]
    if not streams:
        raise MediaError(path, "it has audio only, no video" if container.streams.audio else "it has no video")
    if len(streams) > 1:
        counts = _first_packet_counts(path, family)
        # A slide show of chapter pictures has a few frames, but far fewer than the video.
        most = max(counts[one.index] for one in streams)
        streams = [one for one in streams if counts[one.index] == most or counts[one.index] > max(1, most / 10)]
    stream = streams[0]
    decoder = stream.codec_context
    if decoder is None:
        raise MediaError(path, "there is no decoder for its codec")
    require_usual_size(path, decoder.width, decoder.height, float(stream.sample_aspect_ratio or 1))
    decoder.options = dict(_BOUNDED)
    # Clips are decoded side by side, so threads within one would only contend.
    decoder.thread_count = 1
    return stream


def _is_cover_art(stream: Any) -> bool:
    return not stream.average_rate and getattr(stream.codec_context, "name", "") in ("mjpeg", "png", "bmp")


def _first_packet_counts(path: str, family: ContainerFamily) -> Counter[int]:
    """By stream. PyAV 12 does not tell which streams are marked as covers, and many stills are not marked."""
    with open_container(path, family) as container:
        packets = islice(container.demux(list(container.streams.video)), _PACKETS_SAMPLED)
        return Counter(packet.stream.index for packet in packets if packet.size)


# The clock of an MPEG stream may jump, as it does where two recordings were joined. FFmpeg's own tools take a step
# forward of more than this for a jump too, and not for a long frame.
JUMPING_FORMATS = ("mpegts", "mpeg")
LONGEST_FRAME_SECONDS = 10
# Reordering never moves a frame further than this.
_REORDER_DEPTH = 32
# These decoders can leave out frames that no other frame refers to. HEVC's cannot safely: its
# "non-reference" frames may still serve a higher temporal layer.
_CAN_SKIP = ("h264", "mpeg2video", "mpeg4")
_SECONDS_READ_THROUGH = 2  # Moments that lie closer together than this are found without seeking between them.
# Where a long MPEG stream's clock is read, as shares of its bytes. The first few show a short first recording.
_PROBES = (*(2.0**-power for power in range(14, 6, -1)), *(step / 64 for step in range(1, 64)))


class UntimedError(Exception):
    """The timestamps do not say which frame is which, or a frame is not where they say. The file must be scanned."""


def demux(container: Any, stream: Any) -> Iterator[Any]:
    with suppress(IndexError):  # At the end of a file, PyAV trips over any stream that turned up after its start.
        yield from (packet for packet in container.demux(stream) if packet.size)


def _shown(packets: Iterable[Any]) -> list[tuple[int, int]]:
    """(time, length) of each frame that a player would show, in order."""
    frames = [(packet.pts, packet.duration or 0) for packet in packets if not packet.is_discard]
    times = {time for time, _ in frames}
    if not frames or None in times or len(times) < len(frames):
        raise UntimedError
    return sorted(frames)


class TimedPackets(ABC):
    """A stream whose clock runs steadily from `first_tick`, for `ticks`."""

    first_tick: int
    ticks: float

    def __init__(self, container: Any, stream: Any) -> None:
        if container.format.name == "avi" and stream.codec_context.has_b_frames:
            # AVI stores the order of decoding only, so reordered frames carry others' times.
            raise UntimedError
        self._container, self._stream = container, stream
        self._second = 1 / float(stream.time_base)
        self._may_jump = container.format.name in JUMPING_FORMATS

    @property
    def seconds(self) -> float:
        return float(self.ticks * self._stream.time_base)

    @abstractmethod
    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        """(key frame's time, frame's time) for the frame on show at each of the rising positions."""

    @abstractmethod
    def starting_at(self, time: float) -> Iterator[Any]:
        """The packets from the key frame before that time onwards."""

    def frames_at(self, positions: Sequence[float]) -> Iterator[Any]:
        """A decoded frame for each of the rising positions."""
        for key, group in groupby(self.locate(positions), key=lambda pair: pair[0]):
            times = [time for _, time in group]
            decoded = self._decode(self.starting_at(key), set(times))
            for time, repeats in groupby(times):
                frame = next(decoded, None)
                if frame is None or frame.pts != time:
                    raise UntimedError
                yield from (frame for _ in repeats)

    def _decode(self, packets: Iterable[Any], wanted: set[int]) -> Iterator[Any]:
        """The frames at the `wanted` times, from packets that start at a key frame."""
        decoder = self._stream.codec_context
        decoder.flush_buffers()
        can_skip = decoder.name in _CAN_SKIP
        waiting = set(wanted)
        for packet in packets:
            if can_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from (frame for frame in decoder.decode(packet) if frame.pts in wanted)
            waiting.discard(packet.pts)
            if not waiting:
                break
        yield from (frame for frame in decoder.decode(None) if frame.pts in wanted)


class HeldPackets(TimedPackets):
    """All packets of a short file, held in memory: exact in any container, and no seeking to go wrong."""

    def __init__(self, container: Any, stream: Any) -> None:
        super().__init__(container, stream)
        self._packets = list(demux(container, stream))
        frames = _shown(self._packets)
        if self._may_jump:
            steps = np.diff([packet.dts for packet in self._packets if packet.dts is not None])
            if ((steps < 0) | (steps > LONGEST_FRAME_SECONDS * self._second)).any():
                raise UntimedError
        self._times = FrameTimes([time for time, _ in frames], frames[-1][1])
        self.first_tick, self.ticks = frames[0][0], self._times.duration
        self._keys = sorted(
            (packet.pts, number)
            for number, packet in enumerate(self._packets)
            if packet.is_keyframe and packet.pts is not None
        )

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        chosen = self._times.starts[self._times.shown_at(positions)].tolist()
        return [(self._key(time)[0], time) for time in chosen]

    def starting_at(self, time: float) -> Iterator[Any]:
        return map(self._packets.__getitem__, range(self._key(time)[1], len(self._packets)))

    def _key(self, time: float) -> tuple[int, int]:
        count = bisect.bisect_right(self._keys, (time, len(self._packets)))
        if count == 0:
            raise UntimedError
        return self._keys[count - 1]


class SoughtPackets(TimedPackets):
    """The packets of a long file, found by seeking: time and memory do not grow with its length."""

    def __init__(self, container: Any, stream: Any) -> None:
        super().__init__(container, stream)
        visible = (packet for packet in demux(container, stream) if not packet.is_discard)
        self.first_tick = _shown(islice(visible, _REORDER_DEPTH))[0][0]
        if self._may_jump:
            self._require_steady_clock()
        claimed = stream.duration or (container.duration or 0) / 1e6 * self._second
        tail = (packet for packet in self.starting_at(self.first_tick + claimed) if not packet.is_discard)
        frames = _shown(deque(tail, _REORDER_DEPTH + 1))
        self._frame_length = frames[-1][0] - frames[-2][0] if len(frames) > 1 else frames[-1][1]
        self.ticks = frames[-1][0] + (frames[-1][1] or self._frame_length) - self.first_tick

    def _require_steady_clock(self) -> None:
        """Reads the clock here and there. It must keep pace with the bytes."""
        readings = [(0, self.first_tick - self._second)]  # Decoding runs a little ahead of showing.
        for share in _PROBES:
            offset = int(share * self._container.size)
            self._container.seek(offset, unsupported_byte_offset=True)
            clock = (packet.dts for packet in demux(self._container, self._stream) if packet.dts is not None)
            readings += [(offset, time) for time in islice(clock, 1)]
        # FFmpeg read the last timestamps as it opened the file.
        readings.append((self._container.size, self.first_tick + (self._stream.duration or 0) + self._second))
        sizes, steps = np.diff(readings, axis=0).T
        usual = np.median(steps / np.maximum(sizes, 1)) * sizes
        if ((steps < 0) | (steps > 2 * usual + LONGEST_FRAME_SECONDS * self._second)).any():
            raise UntimedError

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        times = moments(self.first_tick, self.first_tick + self.ticks, positions, self._frame_length)
        apart = np.flatnonzero(np.diff(times) > _SECONDS_READ_THROUGH * self._second) + 1
        return [pair for close in np.split(times, apart) for pair in self._locate_in_one_pass(close.tolist())]

    def starting_at(self, time: float) -> Iterator[Any]:
        # Containers without an index (MPEG-TS) land anywhere near the time, so back off until a
        # key frame lies ahead that is early enough.
        back = 0.0
        while True:
            self._container.seek(int(time - back), stream=self._stream, backward=True)
            packets = demux(self._container, self._stream)
            key = next((packet for packet in packets if packet.is_keyframe), None)
            if key is not None and key.pts is not None and key.pts <= time:
                return chain([key], packets)
            if time - back < self.first_tick - self._second:
                raise UntimedError
            back = 4 * back or self._second

    def _locate_in_one_pass(self, times: list[float]) -> Iterator[tuple[int, int]]:
        keys, frames, beyond = [], [], 0
        for packet in self.starting_at(times[0]):
            if packet.pts is None:
                raise UntimedError
            if packet.pts > times[-1]:
                beyond += 1
                if beyond > _REORDER_DEPTH:
                    break
                continue
            if packet.is_keyframe:
                keys.append(packet.pts)
            if not packet.is_discard:
                frames.append(packet.pts)
        keys.sort()
        frames.sort()
        for time in times:
            key, frame = bisect.bisect_right(keys, time), bisect.bisect_right(frames, time)
            if key == 0 or frame == 0:
                raise UntimedError
            yield keys[key - 1], frames[frame - 1]
