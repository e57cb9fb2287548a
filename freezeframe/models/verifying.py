"""Checking a model's files against their hashes. A large one that has passed is not read again until it changes."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Callable

from freezeframe.core.errors import StorageError
from freezeframe.core.files import write_text
from freezeframe.core.fingerprints import file_state, fingerprint_text, size_of
from freezeframe.core.paths import cache_folder, escape_name

_WORTH_REMEMBERING_BYTES = 16 << 20


def is_intact(path: Path, expected: object, hash_of: Callable[[Path], object]) -> bool:
    state = file_state(path)
    if (size_of(state) or 0) < _WORTH_REMEMBERING_BYTES:
        return path.is_file() and hash_of(path) == expected
    record = cache_folder() / "verified" / fingerprint_text([escape_name(str(path.absolute()))])
    passed = f"{state} {expected}"
    with suppress(OSError):
        if record.read_text(errors="replace") == passed:
            return True
    if hash_of(path) != expected:
        return False
    with suppress(StorageError):  # Without a cache of our own, it is only checked again.
        write_text(record, passed)
    return True
