"""Checksums and fingerprints: whether a file, or anything made from it, has changed."""

from __future__ import annotations

import hashlib
import os
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Iterable, Sequence

from freezeframe.core.archives import open_file, status_of
from freezeframe.core.console import ProgressBar
from freezeframe.core.host import map_ahead

# Stores, indexes and runs keep fingerprints, so these must not change.
_BLOCKS = 32
_BLOCK_BYTES = 128 << 10

_THREADS = 8
_IN_FLIGHT = 1024


def content_fingerprint(path: str | os.PathLike[str]) -> str:
    """A hash of the file's size and of 4 MiB of it, spread evenly from its first byte to its last.

    A smaller file is hashed whole. The result is empty if the file cannot be read.
    """
    try:
        status = status_of(path)
        if stat.S_ISDIR(status.on_disk.st_mode):
            return _folder_fingerprint(Path(path))
        if not stat.S_ISREG(status.on_disk.st_mode):  # Opening a pipe would wait for ever.
            return ""
        digest = hashlib.blake2b(f"{status.size}\0".encode(), digest_size=16)
        with open_file(path) as file:
            if status.size <= _BLOCKS * _BLOCK_BYTES:
                digest.update(file.read())
            else:
                for block in range(_BLOCKS):
                    file.seek(block * (status.size - _BLOCK_BYTES) // (_BLOCKS - 1))
                    digest.update(file.read(_BLOCK_BYTES))
    except (OSError, ValueError):
        return ""
    return digest.hexdigest()


def _folder_fingerprint(folder: Path) -> str:
    """Of a folder of frames: every file's name and size, and the content of a few."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    parts = [f"{path.name}\0{path.stat().st_size}" for path in files]
    parts += map(content_fingerprint, files[:: len(files) // _BLOCKS + 1])
    return hashlib.blake2b(os.fsencode("\0".join(parts)), digest_size=16).hexdigest()


def content_fingerprints(paths: Sequence[str]) -> list[str]:
    """Fingerprints files in parallel, because a network drive answers each one slowly."""
    found: list[str] = []
    with ThreadPoolExecutor(_THREADS) as pool, ProgressBar("fingerprinting files", len(paths)) as bar:
        for fingerprint in map_ahead(pool, content_fingerprint, paths, _IN_FLIGHT):
            found.append(fingerprint)
            bar.advance()
    return found


def file_state(path: str | os.PathLike[str]) -> str:
    """`size:mtime:ctime:inode`, which changes whenever a file is edited or replaced; empty if it does not exist."""
    try:
        size, status = status_of(path)
    except (OSError, ValueError):
        return ""
    return f"{size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def stamp_of(path: str | os.PathLike[str]) -> str:
    """A file's stamp, `size:mtime`. Unlike its state, this survives `cp -p` and `rsync -a`."""
    return stamp_in(file_state(path))


def stamp_in(state: str) -> str:
    """The part of a file's state that is its stamp."""
    return ":".join(state.split(":")[:2])


def size_of(state: str) -> int | None:
    """The size in bytes, from a file's state or stamp."""
    return int(state.partition(":")[0]) if state else None


def modified_of(state: str) -> int:
    """The modification time in nanoseconds, from the state or stamp of a file that exists."""
    return int(state.split(":")[1])


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def fingerprint_files(paths: Iterable[Path]) -> str:
    return fingerprint_text(f"{checksum(path)}\n" for path in paths)


def fingerprint_text(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
