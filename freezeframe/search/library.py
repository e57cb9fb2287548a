"""The videos and pictures under a folder."""

from __future__ import annotations

import os
from pathlib import Path

from freezeframe.core.console import warn, warn_once
from freezeframe.core.errors import DataError
from freezeframe.core.files import expand, stamp_of
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.media.suffixes import MEDIA_SUFFIXES

_UNREADABLE = (".heic", ".heif", ".avif", ".dng", ".cr2", ".nef", ".arw")


def find_library(name: str) -> Path:
    if name in ("shapes", "montage") and not Path(name).exists():  # The generated test clips.
        return Path(open_first(Source(path=name), ["test"])[0].path(0)).parent
    if not expand(name).is_dir():
        raise DataError(f"{name} is not a folder. Name the folder that holds the videos.")
    return expand(name).resolve()


def scan(root: Path) -> dict[str, str]:
    """Each file's stamp, by its path under `root`. Hidden files, and links to folders, are passed over."""

    def refuse(error: OSError) -> None:  # Its files would look deleted.
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.")

    found = {}
    for folder, inner, names in os.walk(root, onerror=refuse):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        for link in filter(Path.is_symlink, (Path(folder, name) for name in inner)):
            warn(f"leaving out {link}, which is a link to a folder. Link to its files instead.")
        for name in sorted(names):
            if name.lower().endswith(_UNREADABLE):
                warn_once(f"leaving out {Path(name).suffix.lower()} files, which cannot be read. Convert them to JPEG.")
            if name.lower().endswith(MEDIA_SUFFIXES) and not name.startswith("."):
                path = Path(folder, name)
                key = path.relative_to(root).as_posix()
                if key.encode(errors="replace").decode() == key:
                    found[key] = stamp_of(path)
                else:
                    warn(f"leaving out {path}: its name is not valid Unicode.")
    if not found:
        # An unmounted disk looks like this, and must not empty the index.
        raise DataError(f"{root} holds no videos or pictures.")
    return found
