"""A video stream's compressed packets, from the key frame before any moment onwards.

Headers lie about frame counts and durations, so every time here comes from a packet.
Times are in the stream's own ticks.
"""

from __future__ import annotations

import bisect
from itertools import chain, islice
from typing import Any, Iterable, Iterator, Sequence

from freezeframe.media.sampling import moments, shown_at, span_of

# Reordering never moves a frame further than this.
_REORDER_DEPTH = 32
_IDR_UNIT = 5


class UntimedError(Exception):
    """The packets' times do not say which frame is which; frames must be counted instead."""


def demux(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def is_idr(stream: Any, packet: Any) -> bool:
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


def _shown(packets: Iterable[Any]) -> list[tuple[int, int]]:
    """(time, length) of each frame that a player would show, in order."""
    frames = [(packet.pts, packet.duration or 0) for packet in packets if not packet.is_discard]
    times = {time for time, _ in frames}
    if not frames or None in times or len(times) < len(frames):
        raise UntimedError
    return sorted(frames)


class HeldPackets:
    """All packets of a short file, held in memory: exact in any container, and no seeking to go wrong."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._packets = list(demux(container, stream))
        self._frames = _shown(self._packets)
        times = [time for time, _ in self._frames]
        self.ticks = span_of(times, self._frames[-1][1])
        self._keys = sorted(
            (packet.pts, number)
            for number, packet in enumerate(self._packets)
            if packet.is_keyframe and packet.pts is not None
        )

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        """(key frame's time, frame's time) for the frame on show at each position."""
        times = [time for time, _ in self._frames]
        chosen = [times[index] for index in shown_at(times, positions, self._frames[-1][1])]
        return [(self._key(time)[0], time) for time in chosen]

    def starting_at(self, time: float) -> Iterator[Any]:
        return islice(self._packets, self._key(time)[1], None)

    def _key(self, time: float) -> tuple[int, int]:
        count = bisect.bisect_right(self._keys, (time, len(self._packets)))
        if count == 0:
            raise UntimedError
        return self._keys[count - 1]


class SoughtPackets:
    """The packets of a long file, found by seeking: time and memory do not grow with its length."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self._second = 1 / float(stream.time_base)
        visible = (packet for packet in demux(container, stream) if not packet.is_discard)
        self._start = _shown(islice(visible, _REORDER_DEPTH))[0][0]
        claimed = stream.duration or (container.duration or 0) / 1e6 * self._second
        tail: list[Any] = []
        for packet in self.starting_at(self._start + claimed):
            if not packet.is_discard:
                tail = [*tail[-_REORDER_DEPTH:], packet]
        frames = _shown(tail)
        self._frame_length = frames[-1][0] - frames[-2][0] if len(frames) > 1 else frames[-1][1]
        self._end = frames[-1][0] + (frames[-1][1] or self._frame_length)
        self.ticks = self._end - self._start

    def locate(self, positions: Sequence[float]) -> list[tuple[int, int]]:
        """(key frame's time, frame's time) for the frame on show at each position."""
        return [self._at(time) for time in moments(self._start, self._end, positions, self._frame_length)]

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
            if time - back < self._start - self._second:
                raise UntimedError
            back = 4 * back or self._second

    def _at(self, time: float) -> tuple[int, int]:
        key = frame = None
        beyond = 0
        for packet in self.starting_at(time):
            if packet.pts is None:
                raise UntimedError
            if packet.pts > time:
                beyond += 1
                if beyond > _REORDER_DEPTH:
                    break
                continue
            if packet.is_keyframe:
                key = packet.pts
            if not packet.is_discard and (frame is None or packet.pts > frame):
                frame = packet.pts
        if key is None or frame is None:
            raise UntimedError
        return key, frame
