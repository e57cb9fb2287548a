"""Reading a video whose timestamps cannot be taken as they are, or that has damaged packets.

One pass over the packets, without decoding, gives each frame a place on a steady clock. Any frame is then reached from
the key frame before it, so reading a whole video in pieces takes time in proportion to its length.
"""

from __future__ import annotations

from array import array
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import av
import numpy as np

from freezeframe.core.errors import MediaError
from freezeframe.media.frames import FrameTimes
from freezeframe.media.packets import JUMPING_FORMATS, LONGEST_FRAME_SECONDS, demux

_IDR_UNIT = 5
# A player shows the last good frame in place of one that it cannot decode. That may last for this share of a video.
_LONGEST_GAP = 0.2
_PACKETS_TO_FIND_A_PLACE = 256


class Recording(NamedTuple):
    """A stretch of a file over which the clock runs steadily."""

    first_byte: int
    clock_offset: float  # Seconds to take off its timestamps, for times from the video's first frame.


# What a scan notes of each packet. Times are in ticks, and what FFmpeg does not know is NaN.
_FIELDS = ("pts", "dts", "length", "offset", "size", "is_key", "is_idr", "is_hidden")
_PACKET = np.dtype([(name, np.float64) for name in _FIELDS])


class PacketTable:
    """P packets in the order of decoding, and the F frames that they show, in the order of showing."""

    def __init__(self, path: str, container: Any, stream: Any) -> None:
        packets = _scan(container, stream)
        shown = packets["is_hidden"] == 0
        if not shown.any():
            raise MediaError(path, "it has no frames")
        reorders = bool(stream.codec_context.has_b_frames)
        # Without a true time for each packet, the nth frame that the decoder gives is the nth that is shown. AVI
        # stores none for reordered frames, and a program stream leaves FFmpeg to guess most.
        guessed = container.format.name == "mpeg" or (container.format.name == "avi" and reorders)
        self.counts_frames = guessed or bool(np.isnan(packets["pts"][shown]).any())
        self.offsets, self.sizes = packets["offset"], packets["size"]
        self.stamps = np.where(np.isnan(packets["dts"]), packets["pts"], packets["dts"])
        self.keys = np.union1d([0], np.flatnonzero(packets["is_key"]))
        self.starts_afresh = (packets["is_idr"] == 1) | (not reorders)
        self.frames_before = np.cumsum(shown) - shown
        self.recordings: list[Recording] = []
        self.times, self.packet_of_frame = self._timeline(packets, container.format.name, stream)
        self.frame_of_packet = np.full(len(packets), -1)
        self.frame_of_packet[self.packet_of_frame] = np.arange(len(self.packet_of_frame))
        self._by_offset = np.argsort(self.offsets, kind="stable")
        self._sorted_offsets = self.offsets[self._by_offset]

    def _timeline(self, packets: np.ndarray, format_name: str, stream: Any) -> tuple[FrameTimes, np.ndarray]:
        """Lays the recordings end to end. Gives the frames' times in seconds from the first, and their packets (F,)."""
        tick = float(stream.time_base)
        lengths = packets["length"] * tick
        usual = float(np.median(lengths)) or 1 / float(stream.average_rate or stream.guessed_rate or 25)
        decoded = _filled(self.stamps * tick, usual)
        joins = _clock_jumps(decoded, format_name in JUMPING_FORMATS)
        starts, order, end = [], [], 0.0
        for numbers in np.split(np.flatnonzero(packets["is_hidden"] == 0), self.frames_before[joins]):
            if len(numbers) == 0:
                continue
            first = numbers[0]
            if not self.counts_frames:
                numbers = numbers[np.argsort(packets["pts"][numbers], kind="stable")]
                times = packets["pts"][numbers] * tick
            elif format_name == "mpeg":  # The guessed times may be a few frames out, but the lengths are right.
                times = np.cumsum(np.where(lengths[numbers] > 0, lengths[numbers], usual))
            else:
                times = np.sort(decoded[numbers])
            clock = packets["pts"][numbers[0]] * tick
            offset = (decoded[first] if np.isnan(clock) else clock) - end
            self.recordings.append(Recording(int(np.nan_to_num(self.offsets[first])), float(offset)))
            starts.append(times - times[0] + end)
            order.append(numbers)
            end += FrameTimes(times, lengths[numbers[-1]] or (usual if len(numbers) == 1 else 0)).duration
        return FrameTimes(np.concatenate(starts), end - starts[-1][-1]), np.concatenate(order)

    def key_before(self, frame: int) -> int:
        """The number among `keys` of the key frame from which to decode that frame."""
        key = int(np.searchsorted(self.keys, self.packet_of_frame[frame], side="right")) - 1
        packet = self.keys[key]
        # In an open group of pictures, some frames follow a key frame in the file but are shown before it. They need
        # the group before, and where frames are counted, they shift all that come after.
        is_open = not self.starts_afresh[packet] if self.counts_frames else self.frame_of_packet[packet] > frame
        return max(0, key - 1) if is_open else key

    def number_of(self, packet: Any) -> int | None:
        """Which packet this is, if it tells its place in the file."""
        if packet.pos is None:
            return None
        place = min(int(np.searchsorted(self._sorted_offsets, packet.pos)), len(self.offsets) - 1)
        number = int(self._by_offset[place])
        return number if (self.offsets[number], self.sizes[number]) == (packet.pos, packet.size) else None


class ScannedPackets:
    """Finds frames by a `PacketTable`. `reopen` gives the container and its stream afresh, at their start."""

    def __init__(self, path: str, table: PacketTable, reopen: Callable[[], tuple[Any, Any]]) -> None:
        self._path, self._table, self._reopen = path, table, reopen
        self._container, self._stream = reopen()
        self._at_start = True
        self._last_packet = -1  # The latest that the decoder was given.
        self.seconds = table.times.duration

    def frames_at(self, positions: Sequence[float]) -> Iterator[Any]:
        """A decoded frame for each of the rising positions."""
        table = self._table
        longest_gap = max(2, _LONGEST_GAP * len(table.packet_of_frame))
        cursor = None
        for wanted in table.times.shown_at(positions):
            key = table.key_before(wanted)
            if cursor is None or table.keys[key] > self._last_packet:
                cursor = _Cursor(self._decode_from(key))
            cursor.advance_to(wanted)
            back = 1
            while cursor.shown is None and key > 0 and wanted - table.frames_before[table.keys[key]] <= longest_gap:
                key = max(0, key - back)  # That key frame is damaged, or is none.
                back *= 2
                cursor = _Cursor(self._decode_from(key))
                cursor.advance_to(wanted)
            near = [one for one in (cursor.shown, cursor.upcoming) if one and abs(one.number - wanted) <= longest_gap]
            if not near:
                seconds = table.times.starts[wanted]
                raise MediaError(self._path, f"the file cannot be decoded (it is damaged around {seconds:.1f} s)")
            yield near[0].frame

    def _decode_from(self, key: int) -> Iterator[_Decoded]:
        table = self._table
        next_key, number = key, -1
        for frame in self._decode_packets(int(table.keys[key])):
            packet = frame.pts
            number += 1
            if packet is not None and not table.counts_frames:
                number = int(table.frame_of_packet[packet])
            # Counting starts anew in each group of pictures, so that a lost frame shifts no others beyond it.
            while table.counts_frames and next_key < len(table.keys) and (packet or 0) >= table.keys[next_key]:
                number = int(table.frames_before[table.keys[next_key]])
                next_key += 1
            yield _Decoded(number, frame)

    def _decode_packets(self, first: int) -> Iterator[Any]:
        """Frames whose `pts` is the number of their packet. Damaged packets are passed over."""
        packets = islice(self._packets_from(first), len(self._table.sizes) - first)
        decoder = self._stream.codec_context
        decoder.flush_buffers()
        for self._last_packet, packet in enumerate(chain(packets, [None]), first):
            if packet is not None:
                packet.pts = self._last_packet
            with suppress(av.FFmpegError):
                yield from decoder.decode(packet)

    def _packets_from(self, first: int) -> Iterator[Any]:
        """A seek lands only near its target. The packets that follow tell where, and it is repeated further back."""
        for attempt in count():
            target = first - (4**attempt - 1)
            if target <= 0:
                break
            self._at_start = False
            with suppress(av.FFmpegError):
                self._seek(target)
                packets = demux(self._container, self._stream)
                for packet in islice(packets, _PACKETS_TO_FIND_A_PLACE):
                    number = self._table.number_of(packet)
                    if number is not None and number <= first:
                        return islice(chain([packet], packets), first - number, None)
                    if number is not None:
                        break
        if not self._at_start:
            self._container, self._stream = self._reopen()
        self._at_start = False
        return islice(demux(self._container, self._stream), first, None)

    def _seek(self, packet: int) -> None:
        offset, stamp = self._table.offsets[packet], self._table.stamps[packet]
        if self._container.format.name in JUMPING_FORMATS or np.isnan(stamp):
            if not np.isnan(offset):
                self._container.seek(int(offset), unsupported_byte_offset=True)
        else:
            self._container.seek(int(stamp), stream=self._stream, backward=True)


class _Decoded(NamedTuple):
    number: int
    frame: Any


class _Cursor:
    """The frame that a player would be showing, and the one after it."""

    def __init__(self, frames: Iterator[_Decoded]) -> None:
        self._frames = frames
        self.shown: _Decoded | None = None
        self.upcoming = next(frames, None)

    def advance_to(self, number: int) -> None:
        while self.upcoming is not None and self.upcoming.number <= number:
            self.shown, self.upcoming = self.upcoming, next(self._frames, None)


def _scan(container: Any, stream: Any) -> np.ndarray:
    """(P,) of _PACKET."""
    values = array("d")
    for packet in demux(container, stream):
        known = (packet.pts, packet.dts, packet.duration or 0, packet.pos, packet.size)
        values.extend(np.nan if value is None else value for value in known)
        values.extend((packet.is_keyframe, _is_idr(stream, packet), packet.is_discard))
    return np.array(values).view(_PACKET)


def _filled(times: np.ndarray, usual: float) -> np.ndarray:
    """(P,) seconds, with each unknown one a `usual` step on from the one before."""
    known = np.flatnonzero(~np.isnan(times))
    numbers = np.arange(len(times))
    if len(known) == 0:
        return numbers * usual
    nearest = known[np.maximum(np.searchsorted(known, numbers, side="right") - 1, 0)]
    return times[nearest] + (numbers - nearest) * usual


def _clock_jumps(decoded: np.ndarray, may_jump: bool) -> np.ndarray:
    """The packets at which another recording begins, from each packet's time of decoding (P,) in seconds."""
    steps = np.diff(decoded)
    if may_jump:
        return np.flatnonzero((steps < 0) | (steps > LONGEST_FRAME_SECONDS)) + 1
    # Other containers may hold a frame for any time, and give reordered frames no times of decoding.
    return np.flatnonzero(steps < -1) + 1


def _is_idr(stream: Any, packet: Any) -> bool:
    """Whether an H.264 packet starts afresh: no frame is reordered across it, as it may be across other key frames."""
    if not packet.is_keyframe or stream.codec_context.name != "h264":
        return False
    data, header = bytes(packet), stream.codec_context.extradata or b""
    if not header.startswith(b"\x01"):  # Units follow start codes.
        return any(unit and unit[0] & 31 == _IDR_UNIT for unit in data.split(b"\0\0\1")[1:])
    width, start = (header[4] & 3) + 1, 0  # Units follow their lengths.
    while start + width < len(data) and data[start + width] & 31 != _IDR_UNIT:
        start += width + int.from_bytes(data[start : start + width], "big")
    return start + width < len(data)
