"""Random access to a video's frames: finding them among its packets, and decoding only what they depend on.

Headers often misstate frame counts and durations, so all times come from the packets' presentation timestamps (PTS)
and decoding timestamps (DTS). `BufferedPackets` reads short files and `SeekedPackets` long ones. `ScannedPackets` is
the fallback for a file with unreliable timestamps or damaged packets.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from array import array
from collections import deque
from contextlib import suppress
from itertools import chain, count, groupby, islice
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import av
import numpy as np

from freezeframe.core.errors import MediaError
from freezeframe.media.frames import FrameTimes, times_at

# These formats allow timestamp discontinuities, as where two recordings were concatenated.
_DISCONTINUOUS_FORMATS = ("mpegts", "mpeg")
_MAX_FRAME_SECONDS = 10  # As in FFmpeg's own tools, a longer step is a discontinuity and not a long frame.
_REORDER_DEPTH = 32  # B-frame reordering never moves a frame further than this.
# These decoders can skip non-reference frames. HEVC's cannot, since a higher temporal layer may refer to them.
_SKIPPING_CODECS = ("h264", "mpeg2video", "mpeg4")
_MIN_SEEK_SECONDS = 2  # Frames that are closer together are located without a seek between them.
# Where a long MPEG stream's DTS is sampled, as fractions of its size. The first few detect a short first recording.
_DTS_PROBES = (*(2.0**-power for power in range(14, 6, -1)), *(step / 64 for step in range(1, 64)))
_MAX_CONCEALED_FRACTION = 0.2  # The last good frame replaces undecodable ones for at most this much of a video.
_MAX_PACKETS_TO_RESYNC = 256  # After a seek, one of the first so many packets must be recognised.
_IDR_NAL_TYPE = 5
# What a scan records for each packet. Times are in ticks of the stream's time base, and unknown values are NaN.
_FIELDS = ("pts", "dts", "duration", "offset", "size", "is_keyframe", "is_idr", "is_discard")
_PACKET = np.dtype([(name, np.float64) for name in _FIELDS])


class TimestampError(Exception):
    """The timestamps do not identify the frames, or a frame is not where they say, so the file must be scanned."""


def demux(container: Any, stream: Any) -> Iterator[Any]:
    with suppress(IndexError):  # PyAV raises this at the end of a file in which a stream appeared after the header.
        yield from (packet for packet in container.demux(stream) if packet.size)


def _visible(packets: Iterable[Any]) -> Iterator[Any]:
    """Leaves out the packets that are decoded but not presented, such as those that an edit list trims."""
    return (packet for packet in packets if not packet.is_discard)


def _presentation_times(packets: Iterable[Any]) -> list[tuple[int, int]]:
    """(PTS, duration) of each packet, in presentation order."""
    frames = [(packet.pts, packet.duration or 0) for packet in packets]
    distinct = {pts for pts, _ in frames}
    if not frames or None in distinct or len(distinct) < len(frames):
        raise TimestampError
    return sorted(frames)


class TimedPackets(ABC):
    """A stream whose PTS runs continuously from `first_pts` for `duration`, both in ticks of its time base."""

    first_pts: int
    duration: float

    def __init__(self, container: Any, stream: Any) -> None:
        if container.format.name == "avi" and stream.codec_context.has_b_frames:
            raise TimestampError  # AVI stores only the decoding order, so reordered frames get the wrong PTS.
        self._container = container
        self._stream = stream
        self._ticks_per_second = 1 / float(stream.time_base)

    @property
    def seconds(self) -> float:
        return float(self.duration * self._stream.time_base)

    @abstractmethod
    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        """(keyframe's PTS, frame's PTS) for the frame displayed at each of the ascending positions."""

    @abstractmethod
    def from_keyframe(self, pts: float) -> Iterator[Any]:
        """The packets from a keyframe at or before `pts` onwards."""

    def keyframes_before(self, positions: Sequence[float]) -> list[float]:
        """For each of the ascending positions, that of the keyframe from which its frame is decoded."""
        return [(keyframe_pts - self.first_pts) / self.duration for keyframe_pts, _ in self.locate(positions)]

    def frames_at(self, positions: Sequence[float]) -> Iterator[Any]:
        """A decoded frame for each of the ascending positions."""
        for keyframe_pts, group in groupby(self.locate(positions), key=lambda pair: pair[0]):
            wanted = [pts for _, pts in group]
            decoded = self._decode(self.from_keyframe(keyframe_pts), set(wanted))
            for pts, repeats in groupby(wanted):
                frame = next(decoded, None)
                if frame is None or frame.pts != pts:
                    raise TimestampError
                yield from (frame for _ in repeats)

    def _decode(self, packets: Iterable[Any], wanted: set[int]) -> Iterator[Any]:
        """The frames whose PTS is `wanted`, from packets that start at a keyframe."""
        decoder = self._stream.codec_context
        decoder.flush_buffers()
        can_skip = decoder.name in _SKIPPING_CODECS
        pending = set(wanted)
        for packet in packets:
            if can_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from (frame for frame in decoder.decode(packet) if frame.pts in wanted)
            pending.discard(packet.pts)
            if not pending:
                break
        yield from (frame for frame in decoder.decode(None) if frame.pts in wanted)


class BufferedPackets(TimedPackets):
    """All packets of a short file, demuxed into memory. This is exact in any container, since it never seeks."""

    def __init__(self, container: Any, stream: Any) -> None:
        super().__init__(container, stream)
        self._packets = list(demux(container, stream))
        frames = _presentation_times(_visible(self._packets))
        if container.format.name in _DISCONTINUOUS_FORMATS:
            steps = np.diff([packet.dts for packet in self._packets if packet.dts is not None])
            if ((steps < 0) | (steps > _MAX_FRAME_SECONDS * self._ticks_per_second)).any():
                raise TimestampError
        self._times = FrameTimes([pts for pts, _ in frames], last_duration=frames[-1][1])
        self.first_pts = frames[0][0]
        self.duration = self._times.duration
        self._keyframes = sorted(
            (packet.pts, index)
            for index, packet in enumerate(self._packets)
            if packet.is_keyframe and packet.pts is not None
        )

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        wanted = self._times.starts[self._times.indices_at(positions)].tolist()
        return [(self._keyframe_before(pts)[0], pts) for pts in wanted]

    def from_keyframe(self, pts: float) -> Iterator[Any]:
        _, first = self._keyframe_before(pts)
        return (self._packets[index] for index in range(first, len(self._packets)))

    def _keyframe_before(self, pts: float) -> tuple[int, int]:
        """(PTS, packet index) of the last keyframe at or before `pts`."""
        earlier = bisect.bisect_right(self._keyframes, (pts, len(self._packets)))
        if earlier == 0:
            raise TimestampError
        return self._keyframes[earlier - 1]


class SeekedPackets(TimedPackets):
    """The packets of a long file, reached by seeking, so that time and memory do not grow with its length."""

    def __init__(self, container: Any, stream: Any) -> None:
        super().__init__(container, stream)
        head = islice(_visible(demux(container, stream)), _REORDER_DEPTH)
        self.first_pts = _presentation_times(head)[0][0]
        if container.format.name in _DISCONTINUOUS_FORMATS:
            self._require_continuous_dts()
        declared = stream.duration or (container.duration or 0) / av.time_base * self._ticks_per_second
        tail = _presentation_times(deque(_visible(self.from_keyframe(self.first_pts + declared)), _REORDER_DEPTH + 1))
        last_pts, last_duration = tail[-1]
        self._frame_duration = last_pts - tail[-2][0] if len(tail) > 1 else last_duration
        self.duration = last_pts + (last_duration or self._frame_duration) - self.first_pts

    def _require_continuous_dts(self) -> None:
        """Samples the DTS across the file, and checks that it grows roughly in proportion to the byte offset."""
        second = self._ticks_per_second
        samples = [(0, self.first_pts - second)]  # The DTS starts a little before the first PTS.
        for fraction in _DTS_PROBES:
            offset = int(fraction * self._container.size)
            self._container.seek(offset, unsupported_byte_offset=True)
            dts = next((packet.dts for packet in demux(self._container, self._stream) if packet.dts is not None), None)
            if dts is not None:
                samples.append((offset, dts))
        # The stream's duration is reliable here, because FFmpeg reads the last timestamps as it opens the file.
        samples.append((self._container.size, self.first_pts + (self._stream.duration or 0) + second))
        sizes, steps = np.diff(samples, axis=0).T
        expected = np.median(steps / np.maximum(sizes, 1)) * sizes
        if ((steps < 0) | (steps > 2 * expected + _MAX_FRAME_SECONDS * second)).any():
            raise TimestampError

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        times = times_at(positions, self.first_pts, self.first_pts + self.duration, self._frame_duration)
        seeks = np.flatnonzero(np.diff(times) > _MIN_SEEK_SECONDS * self._ticks_per_second) + 1
        return [pair for group in np.split(times, seeks) for pair in self._locate_in_one_pass(group.tolist())]

    def from_keyframe(self, pts: float) -> Iterator[Any]:
        # In a container without an index (MPEG-TS), a seek may overshoot, so it is repeated further and further back.
        backoff = 0.0
        while True:
            self._container.seek(int(pts - backoff), stream=self._stream, backward=True)
            packets = demux(self._container, self._stream)
            keyframe = next((packet for packet in packets if packet.is_keyframe), None)
            if keyframe is not None and keyframe.pts is not None and keyframe.pts <= pts:
                return chain([keyframe], packets)
            if pts - backoff < self.first_pts - self._ticks_per_second:
                raise TimestampError
            backoff = max(4 * backoff, self._ticks_per_second)

    def _locate_in_one_pass(self, times: list[float]) -> Iterator[tuple[int, int]]:
        packets_past_end = 0
        keyframes, frames = [], []
        for packet in self.from_keyframe(times[0]):
            if packet.pts is None:
                raise TimestampError
            if packet.pts > times[-1]:
                packets_past_end += 1
                if packets_past_end > _REORDER_DEPTH:
                    break
                continue
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:
                frames.append(packet.pts)
        keyframes.sort()
        frames.sort()
        for time in times:
            if not keyframes or not frames or time < max(keyframes[0], frames[0]):
                raise TimestampError
            yield keyframes[bisect.bisect_right(keyframes, time) - 1], frames[bisect.bisect_right(frames, time) - 1]


class Recording(NamedTuple):
    """A part of a file without a timestamp discontinuity."""

    first_byte: int
    pts_offset: float  # Subtracting these seconds from its timestamps gives times from the video's first frame.


class PacketIndex:
    """P packets in decoding order and their F frames in presentation order, from one pass that only demuxes."""

    def __init__(self, path: str, container: Any, stream: Any) -> None:
        packets = _scan(container, stream)
        visible = packets["is_discard"] == 0
        if not visible.any():
            raise MediaError(path, "it has no frames")
        has_b_frames = bool(stream.codec_context.has_b_frames)
        # AVI stores no PTS for reordered frames, and in an MPEG program stream FFmpeg guesses most. Frames are then
        # identified by counting the decoder's output.
        pts_is_guessed = container.format.name == "mpeg" or (container.format.name == "avi" and has_b_frames)
        self.counts_frames = pts_is_guessed or bool(np.isnan(packets["pts"][visible]).any())
        self.offsets, self.sizes = packets["offset"], packets["size"]
        self.dts = np.where(np.isnan(packets["dts"]), packets["pts"], packets["dts"])
        self.keyframes = np.union1d([0], np.flatnonzero(packets["is_keyframe"]))  # The packet that starts each GOP.
        self.frames_before = np.cumsum(visible) - visible
        self.recordings: list[Recording] = []
        self.times, self.packet_of_frame = self._build_timeline(packets, container.format.name, stream)
        self.frame_of_packet = np.full(len(packets), -1)
        self.frame_of_packet[self.packet_of_frame] = np.arange(len(self.packet_of_frame))
        self._is_closed_gop = (packets["is_idr"] == 1) | (not has_b_frames)
        self._by_offset = np.argsort(self.offsets, kind="stable")
        self._sorted_offsets = self.offsets[self._by_offset]

    def _build_timeline(self, packets: np.ndarray, format_name: str, stream: Any) -> tuple[FrameTimes, np.ndarray]:
        """Lays the recordings end to end. Returns the frames' times in seconds, and their packet indices (F,)."""
        tick = float(stream.time_base)
        durations = packets["duration"] * tick
        typical = float(np.median(durations)) or 1 / frame_rate(stream)
        dts = _fill_missing(self.dts * tick, typical)
        first_frames = self.frames_before[_discontinuities(dts, format_name)]
        starts, order = [], []
        end = 0.0
        for indices in np.split(np.flatnonzero(packets["is_discard"] == 0), first_frames):
            if len(indices) == 0:
                continue
            first = indices[0]
            if not self.counts_frames:
                indices = indices[np.argsort(packets["pts"][indices], kind="stable")]
                times = packets["pts"][indices] * tick
            elif format_name == "mpeg":  # The guessed PTS may be a few frames off, but the durations are right.
                times = np.cumsum(np.where(durations[indices] > 0, durations[indices], typical))
            else:
                times = np.sort(dts[indices])
            first_pts = packets["pts"][indices[0]] * tick
            pts_offset = (dts[first] if np.isnan(first_pts) else first_pts) - end
            self.recordings.append(Recording(int(np.nan_to_num(self.offsets[first])), float(pts_offset)))
            starts.append(times - times[0] + end)
            order.append(indices)
            end += FrameTimes(times, durations[indices[-1]] or (typical if len(indices) == 1 else 0)).duration
        return FrameTimes(np.concatenate(starts), end - starts[-1][-1]), np.concatenate(order)

    def gop_for(self, frame: int) -> int:
        """The group of pictures (GOP) from which to decode a frame, as an index into `keyframes`."""
        gop = int(np.searchsorted(self.keyframes, self.packet_of_frame[frame], side="right")) - 1
        keyframe = self.keyframes[gop]
        # An open GOP has leading frames, which follow its keyframe in the file but are presented before it. They depend
        # on the previous GOP, and losing them would shift the count of all later frames.
        is_open = not self._is_closed_gop[keyframe] if self.counts_frames else self.frame_of_packet[keyframe] > frame
        return max(0, gop - 1) if is_open else gop

    def index_of(self, packet: Any) -> int | None:
        """Identifies a packet by its byte offset and size; None if that fails."""
        if packet.pos is None:
            return None
        rank = min(int(np.searchsorted(self._sorted_offsets, packet.pos)), len(self.offsets) - 1)
        index = int(self._by_offset[rank])
        return index if (self.offsets[index], self.sizes[index]) == (packet.pos, packet.size) else None


class _Decoded(NamedTuple):
    number: int  # In presentation order.
    frame: Any


class _Cursor:
    """The frame that a player would be showing, and the one after it."""

    def __init__(self, frames: Iterator[_Decoded]) -> None:
        self._frames = frames
        self.current: _Decoded | None = None
        self.upcoming = next(frames, None)

    def advance_to(self, number: int) -> None:
        while self.upcoming is not None and self.upcoming.number <= number:
            self.current = self.upcoming
            self.upcoming = next(self._frames, None)


class ScannedPackets:
    """Finds frames through a `PacketIndex`. `reopen` returns the container and its stream, at their start."""

    def __init__(self, path: str, index: PacketIndex, reopen: Callable[[], tuple[Any, Any]]) -> None:
        self._path, self._index, self._reopen = path, index, reopen
        self._container, self._stream = reopen()
        self._at_start = True
        self._last_packet = -1  # The index of the packet that the decoder was given last.
        self.seconds = index.times.duration

    def keyframes_before(self, positions: Sequence[float]) -> list[float]:
        """For each position, that of the keyframe from which its frame is decoded."""
        index = self._index
        packets = index.keyframes[[index.gop_for(frame) for frame in index.times.indices_at(positions)]]
        return (index.times.starts[index.frame_of_packet[packets].clip(min=0)] / self.seconds).tolist()

    def frames_at(self, positions: Sequence[float]) -> Iterator[Any]:
        """A decoded frame for each of the ascending positions. A nearby frame replaces one that is damaged."""
        index = self._index
        max_gap = max(2, _MAX_CONCEALED_FRACTION * len(index.packet_of_frame))
        cursor = None
        for wanted in index.times.indices_at(positions):
            gop = index.gop_for(wanted)
            if cursor is None or index.keyframes[gop] > self._last_packet:
                cursor = _Cursor(self._decode_from(gop))
            cursor.advance_to(wanted)
            backoff = 1
            while cursor.current is None and gop > 0 and wanted - index.frames_before[index.keyframes[gop]] <= max_gap:
                gop = max(0, gop - backoff)  # The keyframe is damaged, or was wrongly flagged as one.
                backoff *= 2
                cursor = _Cursor(self._decode_from(gop))
                cursor.advance_to(wanted)
            nearby = [one for one in (cursor.current, cursor.upcoming) if one and abs(one.number - wanted) <= max_gap]
            if not nearby:
                seconds = index.times.starts[wanted]
                raise MediaError(self._path, f"the file cannot be decoded (it is damaged around {seconds:.1f} s)")
            yield nearby[0].frame

    def _decode_from(self, gop: int) -> Iterator[_Decoded]:
        index = self._index
        number = -1
        for frame in self._decode_packets(int(index.keyframes[gop])):
            number += 1
            if index.counts_frames:
                # The count restarts in each GOP, so that a lost frame shifts none beyond its own GOP.
                while gop < len(index.keyframes) and (frame.pts or 0) >= index.keyframes[gop]:
                    number = int(index.frames_before[index.keyframes[gop]])
                    gop += 1
            elif frame.pts is not None:
                number = int(index.frame_of_packet[frame.pts])
            yield _Decoded(number, frame)

    def _decode_packets(self, first: int) -> Iterator[Any]:
        """Frames whose `pts` is replaced by the index of their packet. Damaged packets are skipped."""
        packets = islice(self._packets_from(first), len(self._index.sizes) - first)
        decoder = self._stream.codec_context
        decoder.flush_buffers()
        for self._last_packet, packet in enumerate(chain(packets, [None]), first):  # None drains the decoder.
            if packet is not None:
                packet.pts = self._last_packet
            with suppress(av.FFmpegError):
                yield from decoder.decode(packet)

    def _packets_from(self, first: int) -> Iterator[Any]:
        """A seek is inexact, so the packets after it are identified, and it is repeated further back if it overshot."""
        for attempt in count():
            target = first - (4**attempt - 1)
            if target <= 0:
                break
            self._at_start = False
            with suppress(av.FFmpegError):
                self._seek(target)
                packets = demux(self._container, self._stream)
                for packet in islice(packets, _MAX_PACKETS_TO_RESYNC):
                    landed = self._index.index_of(packet)
                    if landed is None:
                        continue
                    if landed > first:
                        break
                    return islice(chain([packet], packets), first - landed, None)
        if not self._at_start:
            self._container, self._stream = self._reopen()
        self._at_start = False
        return islice(demux(self._container, self._stream), first, None)

    def _seek(self, packet: int) -> None:
        offset, dts = self._index.offsets[packet], self._index.dts[packet]
        if self._container.format.name not in _DISCONTINUOUS_FORMATS and not np.isnan(dts):
            self._container.seek(int(dts), stream=self._stream, backward=True)
        elif not np.isnan(offset):
            self._container.seek(int(offset), unsupported_byte_offset=True)


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _scan(container: Any, stream: Any) -> np.ndarray:
    """(P,) of _PACKET."""
    values = array("d")
    for packet in demux(container, stream):
        fields = (packet.pts, packet.dts, packet.duration or 0, packet.pos, packet.size)
        values.extend(np.nan if value is None else value for value in fields)
        values.extend((packet.is_keyframe, _is_idr(stream, packet), packet.is_discard))
    return np.array(values).view(_PACKET)


def _fill_missing(times: np.ndarray, step: float) -> np.ndarray:
    """(P,) -> (P,), in which each NaN becomes the previous time plus `step`."""
    known = np.flatnonzero(~np.isnan(times))
    indices = np.arange(len(times))
    if len(known) == 0:
        return indices * step
    nearest = known[np.maximum(np.searchsorted(known, indices, side="right") - 1, 0)]
    return times[nearest] + (indices - nearest) * step


def _discontinuities(dts: np.ndarray, format_name: str) -> np.ndarray:
    """The indices of the packets at which another recording begins, from each packet's DTS (P,) in seconds."""
    steps = np.diff(dts)
    if format_name in _DISCONTINUOUS_FORMATS:
        return np.flatnonzero((steps < 0) | (steps > _MAX_FRAME_SECONDS)) + 1
    # Other containers may show a frame for any time, and may step back a little since reordered frames lack a DTS.
    return np.flatnonzero(steps < -1) + 1


def _is_idr(stream: Any, packet: Any) -> bool:
    """Whether it is an H.264 IDR frame. Frames may be reordered across other keyframes, but never across these."""
    if not packet.is_keyframe or stream.codec_context.name != "h264":
        return False
    data = bytes(packet)
    header = stream.codec_context.extradata or b""
    if not header.startswith(b"\x01"):  # In Annex B format, a start code precedes each NAL unit.
        return any(unit and unit[0] & 31 == _IDR_NAL_TYPE for unit in data.split(b"\0\0\1")[1:])
    prefix = (header[4] & 3) + 1  # In AVCC format, its length does, in this many bytes.
    start = 0
    while start + prefix < len(data) and data[start + prefix] & 31 != _IDR_NAL_TYPE:
        start += prefix + int.from_bytes(data[start : start + prefix], "big")
    return start + prefix < len(data)
