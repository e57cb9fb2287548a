"""From the names in a table to files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

import pyarrow as pa

from freezeframe.core.errors import DataError
from freezeframe.core.files import expand
from freezeframe.datasets.catalogue import strings
from freezeframe.datasets.settings import Source
from freezeframe.media.pictures import PICTURE_SUFFIXES

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".wmv", ".3gp", ".ogv", ".mxf"),
)


def option_folder(source: Source, option: str) -> Path | None:
    """The folder that `videos` or `metadata` names, if set."""
    value = getattr(source, option)
    if value is not None and not expand(value).is_dir():
        raise DataError(f"The {option} folder {value} does not exist.")
    return None if value is None else expand(value)


def locate(names: pa.Array, folders: Sequence[Path]) -> pa.Array:
    """An absolute path for each name, which may lack its extension or be written for Windows.

    A name that matches nothing gets its path in the first folder, and is reported when it is read.
    """
    encoded = names.dictionary_encode()
    finder = _Finder([str(folder.resolve()) for folder in folders])
    return strings([finder.find(name) for name in encoded.dictionary.to_pylist()]).take(encoded.indices)


class _Finder:
    """Lists each folder once; asking about every file would take minutes on a network drive."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, name: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(name.replace("\\", "/")), name])  # noqa: PTH111
        tried = [os.path.normpath(os.path.join(root, one)) for root in self._roots for one in spellings]  # noqa: PTH118
        for path in tried:
            folder, file = os.path.split(path)
            listing = self._listing(folder)
            if file in listing.get(file.rpartition(".")[0] or file, []):
                return path
            for suffixes in (VIDEO_SUFFIXES, PICTURE_SUFFIXES):
                found = [other for other in listing.get(file, []) if other.lower().endswith(suffixes)]
                if len(found) > 1:
                    raise DataError(f"'{name}' could be {' or '.join(sorted(found))}. Give its extension.")
                if found:
                    return f"{folder}{os.sep}{found[0]}"
        return tried[0]

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """File names by their stem."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if not entry.is_dir():
                            stem = entry.name.rpartition(".")[0] or entry.name
                            listing.setdefault(stem, []).append(entry.name)
            except (OSError, ValueError):
                pass
        return self._listings[folder]
