"""Refusing, before the work, a result that would have nowhere to go or would destroy something."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Iterable

from freezeframe.core.errors import StorageError


def require_writable(target: Path, is_earlier_result: Callable[[Path], bool], reserved: Iterable[Path] = ()) -> None:
    """A file that exists is replaced only if it is empty, or is an earlier result of the same kind.

    That goes by what it holds, because an input can be reached in too many ways to tell by a command's arguments.
    `reserved` are the files and folders that the command itself is about to write.
    """
    path = target.absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not (path.exists() or os.access(folder, os.W_OK)):
        raise StorageError(f"Cannot write a file at {target}. Choose another path.")
    real = Path(os.path.realpath(path))
    for own in map(Path, map(os.path.realpath, reserved)):
        if own in (real, *real.parents) or real in own.parents:
            raise StorageError(f"{target} is part of this command's other output. Choose another path.")
    if path.is_file() and path.stat().st_size and not is_earlier_result(path):
        raise StorageError(
            f"{target} is an input or some other file, not an earlier result, and writing would replace it. "
            "Choose another path, or delete it first."
        )
