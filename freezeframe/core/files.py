"""Writing files and folders so that a crash leaves the old version or the new, never half of one."""

from __future__ import annotations

import json
import os
import re
import shutil
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from freezeframe.core.errors import ConfigError, StorageError, first_line

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")


def expand(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` and environment variables filled in."""
    literal = Path(path)
    if "\0" in str(literal):
        raise ConfigError(f"{str(literal)!r} is not a path: it holds a null character.")

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if not os.environ.get(name):
            raise ConfigError(f"{literal} uses the environment variable {name}, which is not set.")
        return os.environ[name]

    # What exists is left as it is: a file may well be called `$ale.mp4`.
    home = literal if os.path.lexists(literal) else Path(os.path.expanduser(literal))  # noqa: PTH111 - Path's may raise.
    there = next(filter(os.path.lexists, [home, *home.parents]), Path())
    rest = _VARIABLE.sub(value_of, str(home.relative_to(there)))
    return there / rest.lstrip("/") if there.parts else Path(os.path.expanduser(rest))  # noqa: PTH111


def cache_folder() -> Path:
    """Where files that can be made again are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freezeframe"
    return expand(os.environ.get("FREEZEFRAME_CACHE") or default)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a temporary path; the file or folder made there then takes `target`'s place."""
    draft = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        _sync(draft)
        if draft.is_dir() and target.exists():
            # A rename cannot replace a folder. `settled` covers a crash between these two.
            _remove(_previous(target))
            target.rename(_previous(target))
        draft.replace(target)
        _remove(_previous(target))
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror or first_line(error)}.") from error
    finally:
        _remove(draft)


def settled(folder: Path) -> Path:
    """`folder`, or its last whole version if a crash came in the middle of replacing it."""
    if folder.name and not folder.exists() and _previous(folder).exists():
        return _previous(folder)
    return folder


def remove_drafts(folder: Path) -> None:
    """Clears what killed writers left behind. The caller must be the folder's only writer."""
    for draft in folder.glob(".*.partial"):
        _remove(draft)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def file_state(path: str | os.PathLike[str]) -> str:
    """Changes when a file does, and when another of the same size and time takes its name; empty if there is none."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def stamp_of(path: str | os.PathLike[str]) -> str:
    """The size and the time of change alone, which a careful copy keeps."""
    return stamp_in(file_state(path))


def stamp_in(state: str) -> str:
    """The part of a file's state that is its stamp."""
    return ":".join(state.split(":")[:2])


def size_of(state: str) -> int | None:
    """From a file's state or stamp."""
    return int(state.partition(":")[0]) if state else None


def modified_of(state: str) -> int:
    """Its time of change in nanoseconds, from the state or stamp of a file that exists."""
    return int(state.split(":")[1])


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        # File names that are not UTF-8 reach reports as surrogates.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def _previous(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _sync(path: Path) -> None:
    # Without this, a power cut can leave the new name on empty files.
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()
