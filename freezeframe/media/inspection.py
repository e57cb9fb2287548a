"""Faults that show without a decoder, and that a decoder would misname or miss."""

from __future__ import annotations

import os
import stat
from functools import lru_cache
from itertools import islice
from pathlib import Path

from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.media.containers import ContainerFamily, changes_video_stream, declared_size
from freezeframe.media.geometry import require_usual_size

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
