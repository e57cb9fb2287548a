"""Writing files safely: atomically, under a lock, and never over something else."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

from freezeframe.core.console import logger
from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.remote import objects
from freezeframe.core.remote.urls import is_url


@contextmanager
def replacing(target: Path, own: Sequence[str] = ("*",)) -> Iterator[Path]:
    """An atomic write. Yields a temporary path, and then moves the file or folder made there to `target`.

    `own` are the patterns of what a folder of this kind holds. Anything else in the old one moves to the new one.
    """
    if is_url(target):  # It must be a file.
        with tempfile.TemporaryDirectory(prefix="freezeframe-") as folder:
            yield Path(folder, target.name)
            objects.upload(Path(folder, target.name), str(target))
        return
    temporary = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        _fsync(temporary)
        if temporary.is_dir() and target.exists():
            # A rename cannot replace a folder, so the old one moves aside. After a crash here, `settled` finds it.
            _retire_backup(target, own)
            target.rename(_backup_of(target))
        temporary.replace(target)
        _retire_backup(target, own)
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror or first_line(error)}.") from error
    finally:
        _remove(temporary)


def _retire_backup(target: Path, own: Sequence[str]) -> None:
    backup = _backup_of(target)
    remove_own(backup, own)
    _move_entries(backup, target)


def _move_entries(folder: Path, target: Path) -> None:
    """Moves all that `target` has no namesake of, and removes the folder if that empties it."""
    for path in list(folder.glob("*")):
        if not os.path.lexists(target / path.name):
            path.rename(target / path.name)
        elif path.is_dir() and not path.is_symlink():
            _move_entries(path, target / path.name)
    with suppress(OSError):
        folder.rmdir()


def remove_own(folder: Path, own: Sequence[str]) -> None:
    """Removes what matches the patterns, in their order, and then any folder that this has emptied."""
    if folder.is_symlink():  # What it points to is somebody else's.
        folder.unlink()
        return
    for pattern in own:
        for path in list(folder.glob(pattern)):
            _remove(path)
    for emptied in {(folder / pattern).parent for pattern in own if "/" in pattern}:
        with suppress(OSError):
            emptied.rmdir()
    with suppress(OSError):
        folder.rmdir()


def settled(folder: Path) -> Path:
    """`folder`, or its last whole version if a crash came in the middle of replacing it."""
    if folder.name and not folder.exists() and _backup_of(folder).exists():
        return _backup_of(folder)
    return folder


def remove_drafts(folder: Path) -> None:
    """Removes the temporary files of killed processes. No other process may be writing in the folder."""
    for temporary in folder.glob(".*.partial"):
        if re.fullmatch(r"\..+\.\d+\.partial", temporary.name):  # Other programs use that suffix too.
            _remove(temporary)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        # File names that are not UTF-8 reach reports as surrogates.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def _backup_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _fsync(path: Path) -> None:
    # Without this, a power cut can leave the new name on empty files.
    files = path.rglob("*") if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def locked(folder: Path, taken: Exception | None = None) -> Iterator[None]:
    """Creates and locks the folder. If another process has the lock, raises `taken` if given, and otherwise waits."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
    with lock:
        try:
            # Unlike flock, this is not inherited by workers, which outlive a killed process for a moment.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other error means that there are no locks.
                if taken is not None:
                    raise taken from None
                logger.info(f"Waiting for another process to finish with {folder}.")
                fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def is_locked(folder: Path) -> bool:
    """Whether another process has locked the folder."""
    try:
        with (folder / ".lock").open("r+") as lock:
            # F_TEST does not take the lock, so this check cannot make the folder look locked to others.
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def require_writable(target: Path, is_earlier_result: Callable[[Path], bool], reserved: Iterable[Path] = ()) -> None:
    """Refuses a target that cannot be written, or that exists and is neither empty nor an earlier result.

    The file's content decides, because a command reads many inputs that are not among its arguments.
    `reserved` are the files and folders that the command itself is about to write.
    """
    path = target.absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not (path.exists() or os.access(folder, os.W_OK)):
        raise StorageError(f"Cannot write a file at {target}. Choose another path.")
    real = Path(os.path.realpath(path))
    for output in (path for path in reserved if not is_url(path)):
        output = Path(os.path.realpath(output))
        if output in (real, *real.parents) or real in output.parents:
            raise StorageError(f"{target} is part of this command's other output. Choose another path.")
    if path.is_file() and path.stat().st_size and not is_earlier_result(path):
        raise StorageError(
            f"{target} is an input or some other file, not an earlier result, and writing would replace it. "
            "Choose another path, or delete it first."
        )
