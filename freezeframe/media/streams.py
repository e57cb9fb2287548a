"""Opening a file with PyAV, and choosing the video stream that a player would show."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Iterator

import av

from freezeframe.core import limits
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.containers import ContainerFamily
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
