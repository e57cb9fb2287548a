"""The state of a whole file or object, which changes with its content, and opening either."""

from __future__ import annotations

import os
import stat
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from freezeframe.core.remote import objects
from freezeframe.core.remote.files import Fetch, Object, open_fetching
from freezeframe.core.remote.urls import is_url
from freezeframe.core.tars import Entry, add_samples

_STATE_SAMPLES = 8


class FileStatus(NamedTuple):
    """A member has its own size, and its shard's status otherwise."""

    size: int
    # `size:mtime:ctime:inode`, which changes whenever the file is edited or replaced. An object has a checksum of its
    # version for an inode.
    state: str
    is_regular: bool  # Not so a folder, a device or a pipe, whose opening would wait for ever.
    is_folder: bool


class Relay(NamedTuple):
    """How a decoder reads the one object that its parent has given it."""

    status: objects.Status
    fetch: Fetch


relays: dict[str, Relay] = {}  # By URL. It is empty except in a decoder.


def whole_status(path: str) -> FileStatus:
    if not is_url(path):
        found = os.stat(path)  # noqa: PTH116 - making a Path takes longer than this call.
        state = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"
        return FileStatus(found.st_size, state, stat.S_ISREG(found.st_mode), stat.S_ISDIR(found.st_mode))
    size, version, modified, is_folder = relays[path].status if path in relays else objects.status(path)
    return FileStatus(size, f"{size}:{modified * 10**9}:0:{zlib.crc32(version.encode())}", not is_folder, is_folder)


def open_whole_file(path: str) -> BinaryIO:
    if path in relays:
        return open_fetching(path, relays[path].status.size, relays[path].fetch)
    return Object.at(path).open_windows() if is_url(path) else Path(path).open("rb")


def quick_state(path: str | Path) -> str:
    """A file's state, and a sample of its bytes for file systems that keep no time of change. An object's version."""
    if is_url(path):
        found = objects.status(str(path))
        return f"{found.size}:{found.version}"
    with Path(path).open("rb") as file:
        status = whole_status(str(path))
        return f"{status.state}:{add_samples(file, Entry('', 0, status.size), _STATE_SAMPLES, 0)}"
