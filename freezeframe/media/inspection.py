"""Faults that show without a decoder, and that a decoder would misname or miss."""

from __future__ import annotations

import os
import stat
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.geometry import require_usual_size

# Some muxers are a few bytes out about their own size.
_WHOLE_ENOUGH = 0.98
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_MOST_LISTED = 100_000
_PLAYLISTS = (b"#extm3u", b"ffconcat", b"v=0", b"[playlist]")


def inspect_file(path: str) -> None:
    """Raises MediaError for a file that is absent, empty, cut short or not media at all."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise MediaError(path, "it is a folder or a device, not a file")
        if status.st_size == 0:
            raise MediaError(path, "the file is empty")
        with Path(path).open("rb") as file:
            head = file.read(64)
            declared = _declared_size(file, head, status.st_size)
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
    if head.startswith(b"GIF8"):  # FFmpeg would refuse it too, but not say why.
        require_usual_size(path, int.from_bytes(head[6:8], "little"), int.from_bytes(head[8:10], "little"))
    if status.st_size < declared * _WHOLE_ENOUGH:
        raise MediaError(path, f"the file is cut short: {status.st_size:,} of {declared:,} bytes")


def _declared_size(file: BinaryIO, head: bytes, size: int) -> int:
    """The length that the container's own structure claims, or 0 if it makes no claim.

    Half a file decodes happily up to the cut, and would pass for a shorter clip.
    """
    if head[4:8] in _MP4_BOXES:
        return _mp4_size(file, size)
    if head[:4] == b"RIFF":
        length = int.from_bytes(head[4:8], "little")
        return 0 if length == 0xFFFFFFFF else length + 8
    segment = head.find(b"\x18\x53\x80\x67")
    if head[:4] == b"\x1a\x45\xdf\xa3" and 0 <= segment <= len(head) - 12 and head[segment + 4]:
        # A Matroska length spends its leading zero bits on saying how many bytes it has.
        start = segment + 4
        count = 9 - head[start].bit_length()
        unknown = (1 << 7 * count) - 1
        length = int.from_bytes(head[start : start + count], "big") & unknown
        return 0 if length == unknown else start + count + length
    return 0


def _mp4_size(file: BinaryIO, size: int) -> int:
    end = 0
    while end + 8 <= size:
        file.seek(end, os.SEEK_SET)
        header = file.read(16)
        length = int.from_bytes(header[:4], "big")
        if length == 1:
            length = int.from_bytes(header[8:], "big")
        # Cameras append trailers that are no boxes; only the media's own length counts.
        if length < 8 or (end + length > size and header[4:8] not in (b"mdat", b"moov")):
            break
        end += length
    return end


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
