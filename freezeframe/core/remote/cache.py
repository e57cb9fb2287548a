"""The cache of what was fetched: files on the local disk, of a bounded size in all, that all processes share.

An entry is filled in place under an exclusive lock, and is whole once it has the size that its name states. One in
use has a shared lock, which keeps it from being evicted. Locks end with their process, so a kill needs no repair.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, Iterator

from freezeframe.core.errors import StorageError
from freezeframe.core.host import number_in_environment
from freezeframe.core.paths import cache_folder

_DEFAULT_GB = 20.0
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)(\.\w+)?")
_DISK_BLOCK = 4096
_SHARE_KEPT = 0.85  # Eviction lists the whole folder, so it makes room for many entries.
_SECONDS_BETWEEN_TOUCHES = 300  # A decoder opens a file again whenever its times change.
_SECONDS_BETWEEN_LOOKS = 0.002


def limit() -> int:
    """In bytes."""
    return int(number_in_environment("FREEZEFRAME_CACHE_GB", _DEFAULT_GB) * 1e9)


def fits(sizes: Iterable[int]) -> bool:
    """Whether objects of those sizes could stay here together, beside others."""
    return sum(sizes) <= limit() / 2


def name_for(key: str) -> str:
    """32 hexadecimal digits."""
    return hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=16).hexdigest()


def path_of(key: str, size: int, suffix: str = "") -> Path:
    suffix = suffix if re.fullmatch(r"\.\w{1,9}", suffix) else ""  # Readers tell pictures and shards by it.
    return cache_folder().absolute() / "objects" / f"{name_for(key)}-{size}{suffix}"


def is_whole(entry: Path) -> bool:
    try:
        return entry.stat().st_size == _size_in(entry.name)
    except OSError:
        return False


@contextmanager
def held(entry: Path, fetch: Callable[[], Iterable[bytes]]) -> Iterator[Path]:
    """Keeps an entry of `path_of` within the block. If it is not there, one of all who ask calls `fetch`."""
    while True:
        with _open(entry) as file, _unlocking(file):
            fcntl.flock(file, fcntl.LOCK_SH)
            status = os.fstat(file.fileno())
            if status.st_nlink and status.st_size == _size_in(entry.name):
                if time.time() - status.st_mtime > _SECONDS_BETWEEN_TOUCHES:
                    with _writing(entry.parent):
                        os.utime(entry)
                yield entry
                return
            # Waiting for this lock could mean waiting until another user of the finished entry has done with it.
            if status.st_nlink and _try_lock(file) and _fill(entry, file, fetch):
                fcntl.flock(file, fcntl.LOCK_SH)
                if os.fstat(file.fileno()).st_nlink:
                    yield entry
                    return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextmanager
def turn(name: str, wait: bool = True) -> Iterator[bool]:
    """Keeps this machine's other threads and processes from the same work. False if one is at it, without `wait`."""
    with _open(cache_folder() / "turns" / name) as file, _unlocking(file):
        if wait:
            fcntl.flock(file, fcntl.LOCK_EX)
        yield wait or _try_lock(file)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _unlocking(file: BinaryIO) -> Iterator[None]:
    """Closing the file would not do, since a worker that was forked meanwhile has it open too."""
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """A full disk must not pass for a missing clip, as an OSError would."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write in the cache {folder}: {error.strerror}. Set FREEZEFRAME_CACHE to another folder, "
            "or lower FREEZEFRAME_CACHE_GB."
        ) from None


def _open(path: Path) -> BinaryIO:
    with _writing(path.parent):
        if not path.parent.is_dir():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # It holds what only this user may have access to.
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)


def _fill(entry: Path, file: BinaryIO, fetch: Callable[[], Iterable[bytes]]) -> bool:
    """False if the entry was evicted, or filled by another, between the two locks."""
    status, size = os.fstat(file.fileno()), _size_in(entry.name)
    if not status.st_nlink or status.st_size == size:
        return False
    try:
        _make_room(entry.parent, size)
        with _writing(entry.parent):
            file.truncate(0)
        for data in fetch():
            with _writing(entry.parent):
                written = 0
                while written < len(data):  # A buffer would fail once more as it closed, with a plain OSError.
                    written += file.write(memoryview(data)[written:])
    except BaseException:
        entry.unlink(missing_ok=True)
        raise
    return True


def _size_in(name: str) -> int:
    return int(name[33:].partition(".")[0])


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _make_room(folder: Path, size: int) -> None:
    """For an entry whose file exists already. A running total spares listing the folder for each."""
    with _open(folder / ".total") as counter, _unlocking(counter), _writing(folder):
        fcntl.flock(counter, fcntl.LOCK_EX)
        before = os.pread(counter.fileno(), 8, 0)
        total = int.from_bytes(before, "little") + _on_disk(size)
        if total > limit() or not before:
            total = _evict(folder)
        os.pwrite(counter.fileno(), total.to_bytes(8, "little"), 0)


def _evict(folder: Path) -> int:
    """Removes the least recently used entries that nobody holds. Returns the size of the rest."""
    entries = []
    with os.scandir(folder) as found:
        for one in found:
            if _ENTRY.fullmatch(one.name):
                with suppress(FileNotFoundError):
                    entries.append((one.stat().st_mtime_ns, one.name))
    total, goal = sum(_on_disk(_size_in(name)) for _, name in entries), _SHARE_KEPT * limit()
    for _, name in sorted(entries):
        if total <= goal:
            break
        with suppress(FileNotFoundError), (folder / name).open("rb") as file, _unlocking(file):
            if _try_lock(file):
                (folder / name).unlink()
                total -= _on_disk(_size_in(name))
    return total
