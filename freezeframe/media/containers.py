"""What a file's own structure says, without a decoder: its crop, and faults that a decoder would miss."""

from __future__ import annotations

import os
import stat
import struct
from enum import Enum
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, Callable, Iterator, NamedTuple

from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.geometry import Crop, require_usual_size

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_VISUAL_SAMPLE_ENTRY_BYTES = 78  # Its fixed fields, which come before the boxes that it holds.
_SEGMENT, _TRACKS, _TRACK_ENTRY, _VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_PIXEL_CROP = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # Left, top, right and bottom.
_TS_SYNC, _TS_PACKET_BYTES, _TS_PACKETS_SAMPLED, _TS_FEWEST_FRAMES = 0x47, 188, 4096, 4
_MOST_SIBLINGS, _SHORT_HEADER_BYTES = 64, 1 << 16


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
        in_packets = _TS_SYNC in head[:1] + head[4:5]  # Camcorders put four bytes before each packet.
        return signatures.get(head[:4], cls.TRANSPORT_STREAM if in_packets else cls.OTHER)

    @property
    def lists_its_streams(self) -> bool:
        """Whether the header names every stream, so that none can turn up later."""
        return self in (self.MP4, self.MATROSKA, self.GIF)


class _Element(NamedTuple):
    """An MP4 box or a Matroska element, with the range of the bytes that it holds."""

    name: bytes
    start: int
    end: int


_Children = Callable[[BinaryIO, int, int], Iterator[_Element]]


def declared_size(file: BinaryIO, family: ContainerFamily, size: int) -> int:
    """The length that the container's own structure claims, or 0 if it makes no claim.

    Half a file decodes happily up to the cut, and would pass for a shorter clip.
    """
    if family is ContainerFamily.MP4:
        # Cameras append trailers that are no boxes; only the media's own length counts.
        boxes = _boxes(file, 0, size)
        return max((box.end for box in boxes if box.end <= size or box.name in (b"mdat", b"moov")), default=0)
    if family is ContainerFamily.MATROSKA:
        return next((segment.end for segment in _find(file, _elements, _Element(b"", 0, size), _SEGMENT)), 0)
    if family is ContainerFamily.RIFF:
        file.seek(4)
        length = int.from_bytes(file.read(4), "little")
        return 0 if length == 0xFFFFFFFF else length + 8
    return 0


def changes_video_stream(file: BinaryIO, size: int) -> bool:
    """Whether a transport stream ends with other video streams than it began with. PyAV would show only the first."""
    file.seek(0)
    prefix = 0 if file.read(1)[0] == _TS_SYNC else 4
    stride = prefix + _TS_PACKET_BYTES
    tail = max(_TS_PACKETS_SAMPLED, size // stride - _TS_PACKETS_SAMPLED)
    ids = _video_stream_ids(file, prefix, stride) + _video_stream_ids(file, prefix + tail * stride, stride)
    # A broadcast interleaves the streams of several programmes, and a cover has hardly any frames.
    runs = [len(list(run)) for _, run in groupby(ids)]
    return len(runs) == len(set(ids)) > 1 and min(runs[0], runs[-1]) >= _TS_FEWEST_FRAMES


def _video_stream_ids(file: BinaryIO, start: int, stride: int) -> list[int]:
    """The stream (PID) of each packet, among some from `start`, in which a frame of video begins."""
    file.seek(start)
    data = file.read(_TS_PACKETS_SAMPLED * stride)
    found = []
    for at in range(0, len(data) - _TS_PACKET_BYTES + 1, stride):
        if data[at] == _TS_SYNC and data[at + 1] & 0x40:  # Its payload starts here.
            payload = at + 4 + (1 + data[at + 4] if data[at + 3] & 0x20 else 0)
            if b"\0\0\1\xe0" <= data[payload : payload + 4] <= b"\0\0\1\xef":
                found.append((data[at + 1] & 0x1F) << 8 | data[at + 2])
    return found


def stated_crop(path: str, family: ContainerFamily, track: int, width: int, height: int) -> Crop:
    """The part of a decoded frame that the container tells players to show.

    `track` is the track's id in MP4, and its place among the video tracks in Matroska.
    """
    whole = Crop(0, 0, width, height)
    if family not in (ContainerFamily.MP4, ContainerFamily.MATROSKA):
        return whole
    with Path(path).open("rb") as file:
        root = _Element(b"", 0, os.fstat(file.fileno()).st_size)
        read = _clean_aperture if family is ContainerFamily.MP4 else _pixel_crop
        crop = read(file, root, track, width, height)
    # Players ignore a crop that does not lie within the frame.
    return crop if crop is not None and crop.fits(width, height) else whole


def _clean_aperture(file: BinaryIO, root: _Element, track_id: int, width: int, height: int) -> Crop | None:
    movie = next(_find(file, _boxes, root, b"moov"), None)
    if movie is None:
        return None
    # Few files have one, and searching a short header's bytes is faster than walking its boxes.
    if movie.end - movie.start <= _SHORT_HEADER_BYTES and b"clap" not in _read(file, movie, _SHORT_HEADER_BYTES):
        return None
    for track in _find(file, _boxes, movie, b"trak"):
        header = next((_read(file, box, 24) for box in _find(file, _boxes, track, b"tkhd")), b"")
        own_id = header[20:24] if header.startswith(b"\1") else header[12:16]
        if int.from_bytes(own_id, "big") != track_id:
            continue
        for descriptions in _find(file, _boxes, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for entry in islice(_boxes(file, descriptions.start + 8, descriptions.end), 1):
                inner = entry._replace(start=entry.start + _VISUAL_SAMPLE_ENTRY_BYTES)
                for box in _find(file, _boxes, inner, b"clap"):
                    return _centred(_read(file, box, 32), width, height)
    return None


def _centred(clap: bytes, width: int, height: int) -> Crop | None:
    """From four fractions: the aperture's width and height, and how far its centre is from the frame's."""
    numbers = struct.unpack(">IIIIiIiI", clap.ljust(32, b"\0"))
    if 0 in numbers[1::2]:
        return None
    wide, tall, right, down = (numerator / denominator for numerator, denominator in zip(numbers[::2], numbers[1::2]))
    return Crop(int((width - wide) / 2 + right), int((height - tall) / 2 + down), round(wide), round(tall))


def _pixel_crop(file: BinaryIO, root: _Element, place: int, width: int, height: int) -> Crop | None:
    for segment in _find(file, _elements, root, _SEGMENT):
        # A live recording does not state its length.
        for tracks in _find(file, _elements, segment._replace(end=root.end), _TRACKS):
            for video in islice(_find(file, _elements, tracks, _TRACK_ENTRY, _VIDEO), place, None):
                values = {one.name: _read(file, one, 8) for one in _elements(file, video.start, video.end)}
                left, top, right, bottom = (int.from_bytes(values.get(name, b""), "big") for name in _PIXEL_CROP)
                return Crop(left, top, width - left - right, height - top - bottom)
    return None


def _find(file: BinaryIO, children: _Children, parent: _Element, name: bytes, *deeper: bytes) -> Iterator[_Element]:
    """The elements at that path of names below `parent`."""
    for child in islice(children(file, parent.start, parent.end), _MOST_SIBLINGS):
        if child.name == name and deeper:
            yield from _find(file, children, child, *deeper)
        elif child.name == name:
            yield child


def _read(file: BinaryIO, element: _Element, most: int) -> bytes:
    file.seek(element.start)
    return file.read(max(0, min(most, element.end - element.start)))


def _boxes(file: BinaryIO, start: int, end: int) -> Iterator[_Element]:
    while start + 8 <= end:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4], "big")
        header_bytes = 8
        if length == 1:
            length = int.from_bytes(header[8:], "big")
            header_bytes = 16
        if length < header_bytes:
            return
        yield _Element(header[4:8], start + header_bytes, start + length)
        start += length


def _elements(file: BinaryIO, start: int, end: int) -> Iterator[_Element]:
    """One of unknown length is given as empty, and is the last."""
    while start < end:
        file.seek(start)
        header = file.read(12).ljust(12, b"\0")
        # An id and a length each spend their leading zero bits on saying how many bytes they have.
        name_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[name_bytes].bit_length()
        if name_bytes > 4 or length_bytes > 8:
            return
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[name_bytes : name_bytes + length_bytes], "big") & unknown
        start += name_bytes + length_bytes
        if length == unknown:
            yield _Element(header[:name_bytes], start, start)
            return
        yield _Element(header[:name_bytes], start, start + length)
        start += length


# Some muxers are a few bytes out about their own size.
_WHOLE_ENOUGH = 0.98
_MOST_LISTED = 100_000
_PLAYLISTS = (b"#extm3u", b"ffconcat", b"v=0", b"[playlist]")


def inspect_file(path: str) -> ContainerFamily:
    """Raises MediaError for a file that is absent, empty, cut short or not media at all."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise MediaError(path, "it is a folder or a device, not a file")
        if status.st_size == 0:
            raise MediaError(path, "the file is empty")
        with Path(path).open("rb") as file:
            head = file.read(64)
            family = ContainerFamily.of(head)
            declared = declared_size(file, family, status.st_size)
            mixed = family is ContainerFamily.TRANSPORT_STREAM and changes_video_stream(file, status.st_size)
    except (FileNotFoundError, NotADirectoryError):
        raise MediaError(path, f"the file does not exist{_near_match(Path(path))}", MediaErrorKind.MISSING) from None
    except (OSError, ValueError) as error:
        reason = f"the file cannot be opened ({getattr(error, 'strerror', error)})"
        raise MediaError(path, reason, MediaErrorKind.MISSING) from None
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<", b'{"')):
        raise MediaError(path, "it holds a web page or other text, not video; a download may have failed")
    if text.startswith(_PLAYLISTS):
        raise MediaError(path, "it is a playlist, not a video")
    if family is ContainerFamily.GIF:  # FFmpeg would refuse it too, but not say why.
        require_usual_size(path, int.from_bytes(head[6:8], "little"), int.from_bytes(head[8:10], "little"))
    if status.st_size < declared * _WHOLE_ENOUGH:
        raise MediaError(path, f"the file is cut short: {status.st_size:,} of {declared:,} bytes")
    if mixed:
        raise MediaError(path, "it joins recordings with different stream ids (PIDs); use them as separate files")
    return family


def _near_match(path: Path) -> str:
    """Spreadsheets strip an id's zeros, and some file systems ignore letter case."""
    found = _loose_names(path.parent).get(_loose(path.name), path.name)
    return f", but {found} does" if found != path.name and os.path.lexists(path.with_name(found)) else ""


def _loose(name: str) -> str:
    return (name.rpartition(".")[0] or name).casefold().lstrip("0")


@lru_cache(maxsize=2)
def _loose_names(folder: Path) -> dict[str, str]:
    try:
        with os.scandir(folder) as entries:
            return {_loose(entry.name): entry.name for entry in islice(entries, _MOST_LISTED)}
    except OSError:
        return {}
