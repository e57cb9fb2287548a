"""One writer for a folder."""

from __future__ import annotations

import errno
import fcntl
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from freezeframe.core.console import say
from freezeframe.core.errors import StorageError


@contextmanager
def locked(folder: Path, taken: Exception | None = None) -> Iterator[None]:
    """Makes the folder and holds it. If another process has it, raises `taken`, or without that, waits."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
    with lock:
        try:
            # Unlike flock, this is not inherited by workers, which outlive a killed process for a moment.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Else the file system has no locks.
                if taken is not None:
                    raise taken from None
                say(f"Waiting for another process to finish with {folder}.")
                fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def is_locked(folder: Path) -> bool:
    """Whether another process holds the folder."""
    try:
        with (folder / ".lock").open("r+") as lock:
            # A test that takes nothing, and so cannot be mistaken for a holder.
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
