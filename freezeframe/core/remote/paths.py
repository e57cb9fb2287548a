"""A URL as a `Path`, so that the code which finds a dataset's files is the same for a bucket as for a disk."""

from __future__ import annotations

import io
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any, Iterator

from freezeframe.core.paths import expand, not_local_error
from freezeframe.core.remote import objects, urls
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.requests import DeniedError

_SCHEME = re.compile(r"^(\w[\w+]+:)/+")


class RemotePath(PosixPath):
    """It can be read and listed. Whatever would take it for a local path raises, through `__fspath__`."""

    def __str__(self) -> str:
        return _SCHEME.sub(r"\1//", super().__str__())  # pathlib has made the two slashes one.

    def __fspath__(self) -> str:
        raise not_local_error(str(self))

    def absolute(self) -> Any:
        return self

    def resolve(self, strict: bool = False) -> Any:
        return RemotePath(urls.normalized(str(self)))

    def stat(self, **options: Any) -> Any:
        return SimpleNamespace(st_size=objects.status(str(self)).size)

    def _status(self) -> objects.Status | None:
        try:
            return objects.status(str(self))
        except OSError:
            return None
        except DeniedError:  # Who may not list a bucket is not told what it lacks, and most names here are guesses.
            if urls.was_named(str(self)):
                raise
            return None

    def exists(self, **options: Any) -> bool:
        return self.is_dir() or self.is_file()

    def is_file(self, **options: Any) -> bool:
        status = self._status()
        return status is not None and not status.is_folder

    def is_dir(self, **options: Any) -> bool:
        if urls.is_web(str(self)):  # The server cannot be asked.
            return len(self.parts) == 2 or not self.suffix
        status = self._status()
        return status is not None and status.is_folder

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Any:
        return (self / name for name in objects.listing(str(self)))

    def glob(self, pattern: Any, **options: Any) -> Any:
        """It has no `**`."""
        first, _, rest = pattern.partition("/")
        found = [self / name for name in objects.listing(str(self)) if fnmatchcase(name, first)]
        return (path for folder in found for path in folder.glob(rest)) if rest else iter(found)

    def open(
        self, mode: str = "r", buffering: int = -1, encoding: Any = None, errors: Any = None, newline: Any = None
    ) -> Any:
        if mode not in ("r", "rb"):
            raise not_local_error(str(self))
        file = Object.at(str(self)).open_blocks()
        return file if mode == "rb" else io.TextIOWrapper(file, encoding, errors, newline)

    def unlink(self, missing_ok: bool = True) -> None:
        objects.delete(str(self))


def as_path(path: str | Path) -> Path:
    """From the text of a path or a URL that a catalogue or an index holds."""
    return RemotePath(str(path)) if urls.is_url(path) else Path(path)


def user_path(typed: str | Path) -> Path:
    """`expand`, for what may also be a URL. It allows that URL, and the folder around a file, to be requested.

    So it takes only what the user has typed. `as_path` is for all else.
    """
    text = os.path.expandvars(str(typed))
    if text.startswith("file://"):
        return expand(text[len("file://") :])
    if not urls.is_url(text):
        return expand(typed)
    urls.require_no_secret(text)
    path = RemotePath(urls.normalized(text))
    urls.allow([str(path)])
    if len(path.parts) > 2 and path.suffix and not path.is_dir():
        urls.allow([str(path.parent)])
    return path


def walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk`, in a bucket too."""
    return objects.walk(str(top)) if isinstance(top, RemotePath) else os.walk(top)


def entries_in(folder: str) -> Iterator[tuple[str, bool]]:
    """The name of each, and whether it is a folder. Raises OSError for a local folder that cannot be listed."""
    if urls.is_url(folder):
        yield from ((name, status.is_folder) for name, status in objects.listing(folder).items())
        return
    with os.scandir(folder) as entries:
        yield from ((entry.name, entry.is_dir()) for entry in entries)
