"""The default reader: decodes only what the wanted frames depend on."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.geometry import Sides, display_size, require_usual_size, upright
from freezeframe.media.packets import HeldPackets, SoughtPackets, UntimedError, demux, is_idr
from freezeframe.media.sampling import shown_at

HELD_BYTES = 8 << 20
# These decoders can leave out frames that no other frame refers to. HEVC's cannot safely: its
# "non-reference" frames may still serve a higher temporal layer.
_CAN_SKIP = ("h264", "mpeg2video", "mpeg4")
# FFmpeg renders text files as video, and follows lists to other files.
_NOT_VIDEO = ("tty", "hls", "concat", "dash", "bin", "xbin", "adf", "idf")
_BT709, _FULL_RANGE = 1, 2
_MOST_B_FRAMES = 16
# FFmpeg decodes a little just to open a file, and a stream may change its size midway. It counts some padding.
_BOUNDED = {"max_pixels": str((limits.FRAME_SIDE + 64) ** 2)}


def read_video(path: str, positions: Sequence[float], sides: Sides) -> list[np.ndarray]:
    """For each short side, upright uint8 (len(positions), H, W, 3): the frames on show at those shares of the
    duration."""
    try:
        with open_video(path) as (container, stream):
            frames = _by_time(path, container, stream, positions, sides)
    except UntimedError:
        frames = _by_count(path, positions, sides)
    return [np.stack(size) for size in zip(*frames)]


def read_duration(path: str) -> float:
    """The seconds that positions are shares of."""
    with suppress(UntimedError, MediaError), open_video(path) as (container, stream):
        return float(_packets(path, container, stream).ticks * stream.time_base)
    with open_video(path) as (container, stream):
        rate = float(stream.average_rate or stream.guessed_rate or 25)
    return count_frames(path) / rate


def _packets(path: str, container: Any, stream: Any) -> HeldPackets | SoughtPackets:
    return (HeldPackets if Path(path).stat().st_size <= HELD_BYTES else SoughtPackets)(container, stream)


def count_frames(path: str) -> int:
    """From the packets, without decoding; at least one."""
    with open_video(path) as (container, stream):
        return max(1, sum(not packet.is_discard for packet in demux(container, stream)))


def _lists_its_streams(path: str) -> bool:
    """MP4, Matroska and GIF do. Given options, PyAV 12 crashes on a stream that turns up later, as FLV's do."""
    with suppress(OSError), Path(path).open("rb") as file:
        head = file.read(8)
        return head[4:] == b"ftyp" or head.startswith((b"\x1aE\xdf\xa3", b"GIF8"))
    return False


@contextmanager
def open_container(path: str) -> Iterator[Any]:
    """FFmpeg's errors inside the block become MediaError."""
    try:
        # The prefix and the list keep FFmpeg from reading a name, or a file's content, as an address.
        with av.open(
            f"file:{Path(path).absolute()}",
            options=dict(_BOUNDED) if _lists_its_streams(path) else {},
            container_options={"protocol_whitelist": "file"},
            metadata_errors="ignore",
        ) as container:
            if container.format.name in _NOT_VIDEO:
                raise MediaError(path, "it is a text file or a playlist, not a video")
            yield container
    except av.FFmpegError as error:
        # A drive may go away in the middle of a file, which says nothing about the file.
        kind = MediaErrorKind.MISSING if isinstance(error, OSError) else MediaErrorKind.CORRUPT
        raise MediaError(path, f"the file cannot be decoded ({error.strerror})", kind) from None


@contextmanager
def open_video(path: str) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    with open_container(path) as container:
        stream = _video_stream(path, container)
        size = stream.codec_context.width, stream.codec_context.height
        require_usual_size(path, *size, float(stream.sample_aspect_ratio or 1))
        stream.codec_context.options = dict(_BOUNDED)
        # Clips are decoded side by side, so threads within one would only contend.
        stream.codec_context.thread_count = 1
        yield container, stream


def orientation(stream: Any, frame: Any) -> float:
    """Degrees anticlockwise. PyAV 12 has them on the stream, later versions on the frame."""
    if hasattr(frame, "rotation"):
        return frame.rotation
    return getattr(stream, "side_data", {}).get("DISPLAYMATRIX", 0)


def _video_stream(path: str, container: Any) -> Any:
    streams = [s for s in container.streams.video if not (container.streams.audio and _is_cover_art(s))]
    if not streams:
        raise MediaError(path, "it has audio only, no video" if container.streams.audio else "it has no video")
    if streams[0].codec_context is None:
        raise MediaError(path, "there is no decoder for its codec")
    return streams[0]


def _is_cover_art(stream: Any) -> bool:
    return not stream.average_rate and getattr(stream.codec_context, "name", "") in ("mjpeg", "png", "bmp")


class _Converter:
    """Turns a clip's decoded frames into small upright arrays, one for each side, laid out as the first frame is."""

    def __init__(self, path: str, stream: Any, sides: Sides) -> None:
        self._path, self._stream, self._sides = path, stream, sides
        self._scalers: list[tuple[VideoReformatter, tuple[int, int]]] = []

    def __call__(self, frame: Any) -> list[np.ndarray]:
        if not self._scalers:
            aspect, self._degrees = float(self._stream.sample_aspect_ratio or 1), orientation(self._stream, frame)
            require_usual_size(self._path, frame.width, frame.height, aspect)  # A header may be silent, or wrong.
            sizes = (display_size(frame.width, frame.height, aspect, side) for side in self._sides)
            self._scalers = [(VideoReformatter(), size) for size in sizes]
        scaled = (scaler.reformat(frame, *size, "rgb24", **_conversion(frame)) for scaler, size in self._scalers)
        return [upright(rgb.to_ndarray(), self._degrees) for rgb in scaled]


def _conversion(frame: Any) -> dict[str, Any]:
    if hasattr(frame, "rotation"):
        return {"threads": 1} if "threads" in (VideoReformatter.reformat.__doc__ or "") else {}
    # PyAV 12 would take every frame for BT.601, and shift the colours of HD video.
    if frame.colorspace != _BT709:
        return {}
    full = int(frame.color_range == _FULL_RANGE)
    return {
        "src_colorspace": "ITU709",
        "dst_colorspace": "ITU601",
        "src_color_range": full,
        "dst_color_range": 1,
    }


def _by_time(path: str, container: Any, stream: Any, positions: Sequence[float], sides: Sides) -> list[Any]:
    if container.format.name == "avi" and stream.codec_context.has_b_frames:
        # AVI stores the order of decoding only, so reordered frames carry others' times.
        raise UntimedError
    convert = _Converter(path, stream, sides)
    found = {}
    try:
        packets = _packets(path, container, stream)
        located = packets.locate(positions)
        for key, group in groupby(sorted(set(located)), key=lambda pair: pair[0]):
            wanted = {time for _, time in group}
            for frame in _decode_wanted(stream.codec_context, packets.starting_at(key), wanted):
                found[frame.pts] = convert(frame)
    except av.FFmpegError:
        # Seeking can fail, or land on a false key frame, in a file that plays from its start.
        raise UntimedError from None
    if any(time not in found for _, time in located):
        raise UntimedError
    return [found[time] for _, time in located]


def _decode_wanted(decoder: Any, packets: Iterable[Any], wanted: set[int]) -> Iterator[Any]:
    """The frames at the `wanted` times, from packets that start at a key frame."""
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
    decoder.flush_buffers()


def _unneeded(starts: list[int], chosen: list[int]) -> list[range]:
    """The packets that no chosen frame depends on: after the last one in each stretch, and whatever it reorders."""
    stretches = (range(*pair) for pair in zip(starts, starts[1:]))
    return [
        range(max([n + _MOST_B_FRAMES + 1 for n in chosen if n in one], default=one.start), one.stop)
        for one in stretches
    ]


def _counted(container: Any, stream: Any, unneeded: list[range]) -> Iterator[tuple[int, Any]]:
    """Each decoded frame, with how many the file has up to and including it."""
    decoder, count = stream.codec_context, 0
    gaps, packets = {gap.start: gap for gap in unneeded if gap}, enumerate(chain(demux(container, stream), [None]))
    skip_to = 0
    for number, packet in packets:
        if number < skip_to:
            continue
        for frame in decoder.decode(None if number in gaps else packet):
            count += 1
            yield count, frame
        if number in gaps:
            decoder.flush_buffers()
            count = skip_to = gaps[number].stop


def _by_count(path: str, positions: Sequence[float], sides: Sides) -> list[Any]:
    """Decodes in order, and gives the nth frame that comes out the nth time in the file."""
    with open_video(path) as (container, stream):
        stamps: list[Any] = []
        starts: list[int] = []
        for packet in (p for p in demux(container, stream) if not p.is_discard):
            if container.format.name == "avi" and is_idr(stream, packet):
                starts.append(len(stamps))
            stamps.append(packet.pts if packet.pts is not None else packet.dts)
    timed = None not in stamps and len(set(stamps)) == len(stamps)
    times = sorted(stamps) if timed else list(range(len(stamps)))
    while times:
        chosen = shown_at(times, positions)
        with open_video(path) as (container, stream):
            convert, found, count = _Converter(path, stream, sides), {}, 0
            for count, frame in _counted(container, stream, _unneeded(starts, chosen)):
                if count - 1 in chosen:
                    found[count - 1] = convert(frame)
                if count > max(chosen):
                    break
        if found.keys() == set(chosen):
            return [found[index] for index in chosen]
        if starts:  # A stretch had fewer frames than packets, so no stretch may be passed over.
            starts = []
            continue
        # Some packets held no frame: sample again from those that exist.
        times = times[:count]
    raise MediaError(path, "it has no frames")
