"""Probes: hashes of a few kilobytes of a file, which are cheap enough to take of every clip before a run starts.

Files with different probes differ. Those with one probe are all but surely equal, which `content_digest` can confirm.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO, Iterable, Sequence

import numpy as np

from freezeframe.core.archives import Member, open_file, status_of
from freezeframe.core.errors import MediaError, StorageError
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import content_fingerprint, file_state
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import cache_folder
from freezeframe.core.tars import read_at

UNKNOWN = 0  # The probe of a file that is empty or cannot be read.
# Runs and stores keep probes, and hold-outs are drawn by them, so these must not change.
_BLOCKS = 3
BLOCK_BYTES = 8 << 10

_FILES_A_TASK = 64
_WORTH_CACHING = 10_000


def probe_file(path: str) -> int:
    """64 bits, from the file's size and from blocks at its start, its middle and its end."""
    try:
        status = status_of(path)
        if not status.is_regular:
            fingerprint = content_fingerprint(path)
            return hash_of(fingerprint.encode()) if fingerprint else UNKNOWN
        with open_file(path) as file:
            return probe_open(file, status.size)
    except (OSError, ValueError, MediaError):
        return UNKNOWN


def probe_open(file: BinaryIO, size: int) -> int:
    starts = (block * max(0, size - BLOCK_BYTES) // (_BLOCKS - 1) for block in range(_BLOCKS))
    blocks = [read_at(file, start, BLOCK_BYTES) for start in starts]
    return hash_of(b"%d\0%b" % (size, b"".join(blocks))) if size else UNKNOWN


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def probe_files(paths: Sequence[str]) -> np.ndarray:
    """uint64 (len(paths),). Those of a large collection are cached until any of its files changes."""
    if len(paths) < _WORTH_CACHING:
        return _probe_all(paths)
    cached = cache_folder() / "probes" / f"{digest_of_texts(paths)}.npz"
    shard_state = lru_cache(maxsize=None)(file_state)

    def state_of(path: str) -> str:
        member = Member.of(path)
        return shard_state(member.shard) if member else file_state(path)

    states = digest_of_texts(map_over_files(state_of, paths, "listing files", _FILES_A_TASK))
    with suppress(Exception), np.load(cached) as saved:  # A damaged archive raises nearly anything.
        if saved["states"] == states:
            return saved["probes"]
    probes = _probe_all(paths)
    with suppress(StorageError), replacing(cached) as draft, draft.open("wb") as file:
        np.savez(file, states=states, probes=probes)
    return probes


def _probe_all(paths: Sequence[str]) -> np.ndarray:
    return np.fromiter(map_over_files(probe_file, paths, "looking for copies", _FILES_A_TASK), np.uint64)


def digest_of_texts(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for text in texts:
        digest.update(os.fsencode(text) + b"\0")
    return digest.hexdigest()
