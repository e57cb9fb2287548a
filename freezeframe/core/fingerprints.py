"""Checksums and fingerprints: whether a file, or anything made from it, has changed."""

from __future__ import annotations

import hashlib
import os
import zlib
from pathlib import Path
from typing import BinaryIO, Iterable, Sequence

from freezeframe.core.archives import open_file, status_of
from freezeframe.core.parallel import map_over_files
from freezeframe.core.remote.clips import local_clip
from freezeframe.core.remote.urls import is_url

# Stores, indexes and runs keep fingerprints, so these must not change.
_BLOCKS = 32
_BLOCK_BYTES = 128 << 10

_READ_BYTES = 4 << 20


def content_fingerprint(path: str | Path) -> str:
    """A hash of the file's size and of 4 MiB of it, spread evenly from its first byte to its last.

    A smaller file is hashed whole. The result is empty if the file cannot be read.
    """
    return _hash_content(path, sampled=True)


def content_digest(path: str | Path) -> str:
    """A hash of every byte, so it also shows an edit that keeps a large file's size. A small file's is its fingerprint.

    The result is empty if the file cannot be read.
    """
    return _hash_content(path, sampled=False)


def _hash_content(path: str | Path, sampled: bool) -> str:
    try:
        if is_url(path):
            with local_clip(str(path)) as local:  # Whatever is hashed is about to be decoded too.
                if isinstance(local, str):
                    return _hash_content(local, sampled)
                with local.open_windows() if sampled else local.open_blocks() as file:
                    return _hash_open(file, local.status.size, sampled)
        status = status_of(path)
        if status.is_folder:
            return _hash_folder(Path(path), sampled)
        if not status.is_regular:
            return ""
        with open_file(path) as file:
            return _hash_open(file, status.size, sampled)
    except (OSError, ValueError):
        return ""


def _hash_open(file: BinaryIO, size: int, sampled: bool) -> str:
    digest = hashlib.blake2b(f"{size}\0".encode(), digest_size=16)
    if sampled and size > _BLOCKS * _BLOCK_BYTES:
        for block in range(_BLOCKS):
            file.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    else:
        while data := file.read(_READ_BYTES):
            digest.update(data)
    return digest.hexdigest()


def _hash_folder(folder: Path, sampled: bool) -> str:
    """Of a folder of frames: every file's name and size, and the content of all, or if `sampled` of a few."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    parts = [f"{path.name}\0{path.stat().st_size}" for path in files]
    step = len(files) // _BLOCKS + 1 if sampled else 1
    parts += [_hash_content(path, sampled) for path in files[::step]]
    return hashlib.blake2b(os.fsencode("\0".join(parts)), digest_size=16).hexdigest()


def content_fingerprints(paths: Sequence[str]) -> list[str]:
    return list(map_over_files(content_fingerprint, paths, "fingerprinting files"))


def content_digests(paths: Sequence[str]) -> list[str]:
    return list(map_over_files(content_digest, paths, "hashing files"))


def file_state(path: str | Path) -> str:
    """`size:mtime:ctime:inode`, which changes whenever a file is edited or replaced; empty if it does not exist."""
    try:
        return status_of(path).state
    except (OSError, ValueError):
        return ""


def size_and_time_of(path: str | Path) -> str:
    """`size:mtime`. Unlike a file's state, this survives `cp -p` and `rsync -a`."""
    return size_and_time_in(file_state(path))


def size_and_time_in(state: str) -> str:
    return ":".join(state.split(":")[:2])


def size_of(state: str) -> int | None:
    """The size in bytes, from a file's state or its `size:mtime`."""
    return int(state.partition(":")[0]) if state else None


def modified_of(state: str) -> int:
    """The modification time in nanoseconds, from the state or the `size:mtime` of a file that exists."""
    return int(state.split(":")[1])


def inode_of(state: str) -> str:
    return state.rpartition(":")[2]


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            value = zlib.crc32(block, value)
    return value


def fingerprint_text(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
