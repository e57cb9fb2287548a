"""Container formats: checking a file before FFmpeg sees it, opening it safely, and reading its declared crop."""

from __future__ import annotations

import os
import struct
from collections import Counter
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, NamedTuple

import av

from freezeframe.core import limits
from freezeframe.core.archives import Member, StaleMemberError, locate, open_file, status_of
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.core.fingerprints import file_state
from freezeframe.core.remote.urls import is_url
from freezeframe.core.tars import read_at
from freezeframe.media.display import Crop, require_size_limits

_MIN_COMPLETE_FRACTION = 0.98  # Some muxers misstate the file's size by a few bytes.
_PLAYLIST_SIGNATURES = (b"#extm3u", b"ffconcat", b"v=0", b"[playlist]")
_REFUSED_DEMUXERS = ("tty", "hls", "concat", "dash", "bin", "xbin", "adf", "idf")  # They render text, or follow lists.
# FFmpeg decodes a little just to open a file, and a stream may grow midway. The 64 allows for FFmpeg's padding.
_DECODER_LIMITS = {"max_pixels": str((limits.FRAME_SIDE + 64) ** 2)}
_PACKETS_SAMPLED = 500  # To tell the main video stream from stills.
_MAX_NAMES_LISTED = 100_000  # To suggest a similar name for a missing file.
_MAX_SIBLINGS = 64  # Boxes or elements that are examined under one parent.

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_MP4_SHORT_MOOV_BYTES = 1 << 16
_MP4_SAMPLE_ENTRY_BYTES = 78  # The fixed fields of a visual sample entry, which precede its boxes.
_MKV_SEGMENT, _MKV_TRACKS, _MKV_TRACK_ENTRY, _MKV_VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_MKV_PIXEL_CROP = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # Left, top, right and bottom.
_MKV_ADDITION_MAPPING, _MKV_ADDITION_TYPE, _MKV_ADDITION_DATA = b"\x41\xe4", b"\x41\xe7", b"\x41\xed"
_DOLBY_VISION_RECORDS = (b"dvcC", b"dvvC", b"dvwC")
_DOLBY_VISION_OWN_COLOURS = (5, 10, 20)  # The profiles whose base layer may be in Dolby's own colour space.
_TS_SYNC_BYTE = 0x47
_TS_PACKET_BYTES = 188
_TS_PACKETS_SAMPLED = 4096
_TS_MIN_FRAMES = 4  # A stream with fewer frames is cover art.


class ContainerFamily(Enum):
    MP4 = "mp4"
    MATROSKA = "matroska"
    RIFF = "riff"
    GIF = "gif"
    TRANSPORT_STREAM = "ts"
    OTHER = "other"

    @classmethod
    def of(cls, head: bytes) -> ContainerFamily:
        if head[4:8] in _MP4_FIRST_BOXES:
            return cls.MP4
        signatures = {b"\x1a\x45\xdf\xa3": cls.MATROSKA, b"RIFF": cls.RIFF, b"GIF8": cls.GIF}
        has_sync_byte = _TS_SYNC_BYTE in head[:1] + head[4:5]  # M2TS puts four bytes before each packet.
        return signatures.get(head[:4], cls.TRANSPORT_STREAM if has_sync_byte else cls.OTHER)


class _Element(NamedTuple):
    """An MP4 box or a Matroska element, with the byte range of its payload."""

    name: bytes
    start: int
    end: int


_Parser = Callable[[BinaryIO, int, int], Iterator[_Element]]


def inspect_file(path: str) -> ContainerFamily:
    """Raises MediaError for a file that is missing, empty, truncated or not media at all."""
    try:
        size, _, is_regular, _ = status_of(path)
        member = Member.of(path)
        if member and (held := locate(member).bytes_held()) < member.size:
            raise MediaError(path, f"its shard is cut short, and holds {held:,} of its {member.size:,} bytes")
        if not is_regular:
            raise MediaError(path, "it is a folder or a device, not a file")
        if size == 0:
            raise MediaError(path, "the file is empty")
        with open_file(path) as file:
            return inspect_content(path, file, size)
    except (OSError, ValueError) as error:
        raise missing_error(path, error) from None


def inspect_content(path: str, file: BinaryIO, size: int) -> ContainerFamily:
    """`inspect_file`, for a file that is open already and is not empty."""
    head = read_at(file, 0, 64)
    family = ContainerFamily.of(head)
    declared = _declared_size(file, family, size)
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<", b'{"')):
        raise MediaError(path, "it holds a web page or other text, not video; a download may have failed")
    if text.startswith(_PLAYLIST_SIGNATURES):
        raise MediaError(path, "it is a playlist, not a video")
    if family is ContainerFamily.GIF:  # FFmpeg would refuse a huge GIF too, but would not say why.
        require_size_limits(path, int.from_bytes(head[6:8], "little"), int.from_bytes(head[8:10], "little"))
    if size < declared * _MIN_COMPLETE_FRACTION:  # It would decode, and pass for a shorter clip.
        raise MediaError(path, f"the file is cut short: {size:,} of {declared:,} bytes")
    if family is ContainerFamily.TRANSPORT_STREAM and _changes_video_pid(file, size):
        raise MediaError(path, "it joins recordings with different stream ids (PIDs); use them as separate files")
    return family


def missing_error(path: str, error: Exception) -> MediaError:
    """For a file that cannot be opened."""
    if isinstance(error, StaleMemberError):
        reason = str(error)
    elif not isinstance(error, (FileNotFoundError, NotADirectoryError)):
        reason = f"the file cannot be opened ({getattr(error, 'strerror', None) or error})"
    elif member := Member.of(path):
        reason = f"its {'Parquet file' if member.column else 'shard'} does not exist"
    else:
        reason = f"the file does not exist{'' if is_url(path) else _similar_name(Path(path))}"
    return MediaError(path, reason, MediaErrorKind.MISSING)


@contextmanager
def media_errors(path: str) -> Iterator[None]:
    """Turns FFmpeg's errors inside the block into MediaError."""
    try:
        yield
    except av.FFmpegError as error:
        # FFmpeg reports some damage with the same codes as a drive that was unmounted during the read.
        is_gone = isinstance(error, OSError) and not file_state(path)
        kind = MediaErrorKind.MISSING if is_gone else MediaErrorKind.CORRUPT
        raise MediaError(path, f"the file cannot be decoded ({error.strerror})", kind) from None


def open_container(path: str, family: ContainerFamily) -> Any:
    """`family` is what `inspect_file` returned."""
    # Given options, PyAV 12 crashes on a stream that appears after the header, as FLV's do.
    header_lists_streams = family in (ContainerFamily.MP4, ContainerFamily.MATROSKA, ContainerFamily.GIF)
    # With the whitelist, the protocol keeps FFmpeg from taking any name for a URL.
    url: Any = f"file:{Path(path).absolute()}"
    protocols = "file"
    if is_url(path):
        url, protocols = open_file(path), "none"
    elif member := Member.of(path):
        tar, (entry, *_) = locate(member)
        byte_range = f"start,{entry.offset},end,{entry.offset + entry.size}"
        url, protocols = f"subfile,,{byte_range},,:file:{Path(tar).absolute()}", "subfile,file"
    container = av.open(
        url,
        options=dict(_DECODER_LIMITS) if header_lists_streams else {},
        container_options={"protocol_whitelist": protocols},
        metadata_errors="ignore",
    )
    if container.format.name in _REFUSED_DEMUXERS:
        container.close()
        raise MediaError(path, "it is a text file or a playlist, not a video")
    return container


@contextmanager
def opened(path: str, family: ContainerFamily) -> Iterator[Any]:
    with media_errors(path), open_container(path, family) as container:
        yield container


def main_video_stream(path: str, family: ContainerFamily, container: Any) -> Any:
    """The first stream of moving video, ready to decode. Cover art and stills count only if there is no other."""
    streams = [stream for stream in container.streams.video if not (container.streams.audio and _is_cover_art(stream))]
    if not streams:
        raise MediaError(path, "it has audio only, no video" if container.streams.audio else "it has no video")
    if len(streams) > 1:
        # Many stills are not flagged as such, and PyAV 12 hides the flag, but they have far fewer packets than video.
        with open_container(path, family) as probe:
            sample = islice(probe.demux(list(probe.streams.video)), _PACKETS_SAMPLED)
            counts = Counter(packet.stream.index for packet in sample if packet.size)
        most = max(counts[stream.index] for stream in streams)
        streams = [one for one in streams if counts[one.index] == most or counts[one.index] > max(1, most / 10)]
    stream = streams[0]
    decoder = stream.codec_context
    if decoder is None:
        raise MediaError(path, "there is no decoder for its codec")
    require_size_limits(path, decoder.width, decoder.height, float(stream.sample_aspect_ratio or 1))
    decoder.options = dict(_DECODER_LIMITS)
    decoder.thread_count = 1  # Clips are decoded in parallel, so threads within one would only contend.
    return stream


def declared_crop(path: str, family: ContainerFamily, stream: Any, width: int, height: int) -> Crop:
    """The part of a decoded frame that the container tells players to show."""
    crops: list[Crop | None] = []
    if family is ContainerFamily.MP4:
        crops = [_parse_clap(clap, width, height) for clap in _mp4_sample_boxes(path, stream, b"clap")]
    elif family is ContainerFamily.MATROSKA:
        crops = [_parse_pixel_crop(video, width, height) for video in _matroska_track(path, stream, _MKV_VIDEO)]
    # Players ignore a crop that does not lie within the frame.
    return next((crop for crop in crops if crop and crop.fits(width, height)), Crop(0, 0, width, height))


def require_known_colours(path: str, family: ContainerFamily, stream: Any) -> None:
    """Refuses Dolby Vision that has no HDR10, HLG or SDR picture under it, which would decode as green and purple."""
    records = []
    if family is ContainerFamily.MP4:
        records = list(_mp4_sample_boxes(path, stream, *_DOLBY_VISION_RECORDS))
    elif family is ContainerFamily.MATROSKA:
        for mapping in _matroska_track(path, stream, _MKV_ADDITION_MAPPING):
            if mapping.get(_MKV_ADDITION_TYPE, b"")[-4:] in _DOLBY_VISION_RECORDS:
                records.append(mapping.get(_MKV_ADDITION_DATA, b""))
    for record in (record.ljust(5, b"\0") for record in records):
        profile, compatibility = record[2] >> 1, record[4] >> 4
        if profile in _DOLBY_VISION_OWN_COLOURS and compatibility == 0:
            reason = f"it is Dolby Vision profile {profile}, whose colours cannot be read; convert it to HDR10 or SDR"
            raise MediaError(path, reason)


def _is_cover_art(stream: Any) -> bool:
    return not stream.average_rate and getattr(stream.codec_context, "name", "") in ("mjpeg", "png", "bmp")


def _similar_name(path: Path) -> str:
    """A hint for a missing file. Spreadsheets strip an id's leading zeros, and some file systems ignore letter case."""
    found = _names_by_stem(path.parent).get(_normalized_stem(path.name), path.name)
    return f", but {found} does" if found != path.name and os.path.lexists(path.with_name(found)) else ""


def _normalized_stem(name: str) -> str:
    return (name.rpartition(".")[0] or name).casefold().lstrip("0")


@lru_cache(maxsize=2)
def _names_by_stem(folder: Path) -> dict[str, str]:
    try:
        with os.scandir(folder) as entries:
            return {_normalized_stem(entry.name): entry.name for entry in islice(entries, _MAX_NAMES_LISTED)}
    except OSError:
        return {}


def _declared_size(file: BinaryIO, family: ContainerFamily, size: int) -> int:
    """The size in bytes that the container declares, or 0 if it declares none."""
    if family is ContainerFamily.MP4:
        # Cameras append trailers that are not boxes, so only the media's boxes count if they overrun the file.
        boxes = _boxes(file, 0, size)
        return max((box.end for box in boxes if box.end <= size or box.name in (b"mdat", b"moov")), default=0)
    if family is ContainerFamily.MATROSKA:
        return next((segment.end for segment in _find(file, _elements, _Element(b"", 0, size), _MKV_SEGMENT)), 0)
    if family is ContainerFamily.RIFF:
        file.seek(4)
        length = int.from_bytes(file.read(4), "little")
        return 0 if length == 0xFFFFFFFF else length + 8
    return 0


def _changes_video_pid(file: BinaryIO, size: int) -> bool:
    """Whether a transport stream ends with another video stream than it began with. PyAV would show only the first."""
    file.seek(0)
    prefix = 0 if file.read(1)[0] == _TS_SYNC_BYTE else 4
    stride = prefix + _TS_PACKET_BYTES
    tail = max(_TS_PACKETS_SAMPLED, size // stride - _TS_PACKETS_SAMPLED)
    pids = [*_video_pids(file, prefix, stride), *_video_pids(file, prefix + tail * stride, stride)]
    # A broadcast interleaves the PIDs of its programmes, whereas concatenated recordings give one run of each.
    runs = [len(list(run)) for _, run in groupby(pids)]
    return len(runs) == len(set(pids)) > 1 and min(runs[0], runs[-1]) >= _TS_MIN_FRAMES


def _video_pids(file: BinaryIO, start: int, stride: int) -> Iterator[int]:
    """The PID of each packet that begins a video frame, in a sample of packets from the byte `start`."""
    file.seek(start)
    data = file.read(_TS_PACKETS_SAMPLED * stride)
    for at in range(0, len(data) - _TS_PACKET_BYTES + 1, stride):
        if data[at] == _TS_SYNC_BYTE and data[at + 1] & 0x40:  # This bit marks the start of a PES packet.
            adaptation_bytes = 1 + data[at + 4] if data[at + 3] & 0x20 else 0
            payload = at + 4 + adaptation_bytes
            if b"\0\0\1\xe0" <= data[payload : payload + 4] <= b"\0\0\1\xef":  # These are the start codes of video.
                yield (data[at + 1] & 0x1F) << 8 | data[at + 2]


def _mp4_sample_boxes(path: str, stream: Any, *names: bytes) -> Iterator[bytes]:
    """The start of each box of those names in the stream's sample entry."""
    with open_file(path) as file:
        movie = next(_find(file, _boxes, _Element(b"", 0, file.seek(0, os.SEEK_END)), b"moov"), None)
        if movie is None:
            return
        # Few files have such a box, and searching a short header's bytes is faster than walking its boxes.
        if movie.end - movie.start <= _MP4_SHORT_MOOV_BYTES:
            content = _read(file, movie, _MP4_SHORT_MOOV_BYTES)
            if not any(name in content for name in names):
                return
        for track in _find(file, _boxes, movie, b"trak"):
            header = next((_read(file, box, 24) for box in _find(file, _boxes, track, b"tkhd")), b"")
            track_id = header[20:24] if header.startswith(b"\1") else header[12:16]  # Version 1 has 64-bit times.
            if int.from_bytes(track_id, "big") != stream.id:
                continue
            for descriptions in _find(file, _boxes, track, b"mdia", b"minf", b"stbl", b"stsd"):
                for entry in islice(_boxes(file, descriptions.start + 8, descriptions.end), 1):
                    children = entry._replace(start=entry.start + _MP4_SAMPLE_ENTRY_BYTES)
                    yield from (_read(file, box, 32) for name in names for box in _find(file, _boxes, children, name))


def _parse_clap(clap: bytes, width: int, height: int) -> Crop | None:
    """The box holds four fractions: the aperture's width and height, and its centre's offsets from the frame's."""
    numbers = struct.unpack(">IIIIiIiI", clap.ljust(32, b"\0"))
    numerators, denominators = numbers[::2], numbers[1::2]
    if 0 in denominators:
        return None
    w, h, dx, dy = (numerator / denominator for numerator, denominator in zip(numerators, denominators))
    return Crop(int((width - w) / 2 + dx), int((height - h) / 2 + dy), round(w), round(h))


def _matroska_track(path: str, stream: Any, name: bytes) -> Iterator[dict[bytes, bytes]]:
    """For each element of that name in the stream's track, the first bytes of its children."""
    earlier_tracks = sum(other.index < stream.index for other in stream.container.streams.video)
    with open_file(path) as file:
        root = _Element(b"", 0, file.seek(0, os.SEEK_END))
        for segment in _find(file, _elements, root, _MKV_SEGMENT):
            # A live recording does not declare its segment's length, so the search runs to the end of the file.
            entries = _find(file, _elements, segment._replace(end=root.end), _MKV_TRACKS, _MKV_TRACK_ENTRY)
            tracks = (entry for entry in entries if any(_find(file, _elements, entry, _MKV_VIDEO)))
            for track in islice(tracks, earlier_tracks, earlier_tracks + 1):
                for element in _find(file, _elements, track, name):
                    yield {child.name: _read(file, child, 8) for child in _elements(file, element.start, element.end)}


def _parse_pixel_crop(video: dict[bytes, bytes], width: int, height: int) -> Crop:
    left, top, right, bottom = (int.from_bytes(video.get(name, b""), "big") for name in _MKV_PIXEL_CROP)
    return Crop(left, top, width - left - right, height - top - bottom)


def _find(file: BinaryIO, parse: _Parser, parent: _Element, name: bytes, *deeper: bytes) -> Iterator[_Element]:
    """The elements at that path of names below `parent`."""
    for child in islice(parse(file, parent.start, parent.end), _MAX_SIBLINGS):
        if child.name == name and deeper:
            yield from _find(file, parse, child, *deeper)
        elif child.name == name:
            yield child


def _read(file: BinaryIO, element: _Element, max_bytes: int) -> bytes:
    file.seek(element.start)
    return file.read(max(0, min(max_bytes, element.end - element.start)))


def _boxes(file: BinaryIO, start: int, end: int) -> Iterator[_Element]:
    """The MP4 boxes in a range of bytes."""
    while start + 8 <= end:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4], "big")
        header_bytes = 8
        if length == 1:  # A 64-bit length follows the name.
            length = int.from_bytes(header[8:], "big")
            header_bytes = 16
        if length < header_bytes:
            return
        yield _Element(header[4:8], start + header_bytes, start + length)
        start += length


def _elements(file: BinaryIO, start: int, end: int) -> Iterator[_Element]:
    """The Matroska (EBML) elements in a range of bytes. One of unknown length is returned as empty, and is the last."""
    while start < end:
        file.seek(start)
        header = file.read(12).ljust(12, b"\0")
        # The id and the length are variable-size integers, whose leading zero bits count their extra bytes.
        name_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[name_bytes].bit_length()
        if name_bytes > 4 or length_bytes > 8:
            return
        all_ones = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes], "big") & all_ones
        start += name_bytes + length_bytes
        if length == all_ones:  # This value stands for an unknown length.
            yield _Element(header[:name_bytes], start, start)
            return
        yield _Element(header[:name_bytes], start, start + length)
        start += length
