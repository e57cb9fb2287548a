"""Knowing a file by its content, at a cost that does not grow with its size."""

from __future__ import annotations

import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Sequence

from freezeframe.core.console import Bar

# Stores, indexes and runs keep fingerprints, so these must not change.
_BLOCKS, _BLOCK_BYTES = 32, 128 << 10
_THREADS, _IN_FLIGHT = 8, 1024


def content_fingerprint(path: str | os.PathLike[str]) -> str:
    """A hash of the file's size and of 4 MiB of it, spread evenly from its first byte to its last.

    A smaller file is hashed whole. The result is empty if the file cannot be read.
    """
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            return ""
        digest = hashlib.blake2b(f"{status.st_size}\0".encode(), digest_size=16)
        with Path(path).open("rb") as file:
            if status.st_size <= _BLOCKS * _BLOCK_BYTES:
                digest.update(file.read())
            else:
                for block in range(_BLOCKS):
                    file.seek(block * (status.st_size - _BLOCK_BYTES) // (_BLOCKS - 1))
                    digest.update(file.read(_BLOCK_BYTES))
    except (OSError, ValueError):
        return ""
    return digest.hexdigest()


def content_fingerprints(paths: Sequence[str]) -> list[str]:
    """Of many files, several at a time, because a network drive answers each one slowly."""
    found: list[str] = []
    with ThreadPoolExecutor(_THREADS) as pool, Bar("fingerprinting files", len(paths)) as bar:
        for start in range(0, len(paths), _IN_FLIGHT):
            for fingerprint in pool.map(content_fingerprint, paths[start : start + _IN_FLIGHT]):
                found.append(fingerprint)
                bar.advance()
    return found
