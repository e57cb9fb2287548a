"""From the names in a table to files."""

from __future__ import annotations

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Sequence

import pyarrow as pa

from freezeframe.core.errors import DataError
from freezeframe.core.files import expand
from freezeframe.core.names import escape_name, unescape_name
from freezeframe.datasets.settings import Source
from freezeframe.datasets.texts import collected, texts_of
from freezeframe.media.suffixes import MEDIA_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES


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
    finder = _Finder([str(folder.resolve()) for folder in folders])
    return collected(escape_name(finder.find(unescape_name(name))) for name in texts_of(names))


def _composed(name: str) -> str:
    """A Mac writes é as two characters, and most else as one."""
    return unicodedata.normalize("NFC", name)


def _as_on_disk(folder: str) -> str:
    """The folder's path with each name composed or decomposed as it is on the disk."""
    if folder.isascii() or os.path.lexists(folder):
        return folder
    parent, name = os.path.split(folder)
    parent = _as_on_disk(parent)
    with suppress(OSError, ValueError):
        name = next((other for other in os.listdir(parent) if _composed(other) == _composed(name)), name)  # noqa: PTH208
    return os.path.join(parent, name)  # noqa: PTH118


class _Finder:
    """Lists each folder once; asking about every file would take minutes on a network drive."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._folder_of = lru_cache(maxsize=None)(self._only_folder)
        self._on_disk = lru_cache(maxsize=None)(_as_on_disk)
        self._search = lru_cache(maxsize=1 << 16)(self._search_listings)

    def find(self, name: str) -> str:
        # A whole file name that only one folder could hold needs no listing, and that is most names.
        start, slash, file = name.rpartition("/")
        plain = file.isascii() and file.lower().endswith(MEDIA_SUFFIXES) and "\\" not in name
        if plain and (folder := self._folder_of(start + slash)):
            return folder + file
        return self._search(name)

    def _only_folder(self, start: str) -> str | None:
        tried = [_as_on_disk(os.path.normpath(Path(root, os.path.expanduser(start)))) for root in self._roots]  # noqa: PTH111
        present = {folder for folder in tried if os.path.isdir(folder)} or {tried[0]}  # noqa: PTH112
        return present.pop().rstrip(os.sep) + os.sep if len(present) == 1 else None

    def _search_listings(self, name: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(name.replace("\\", "/")), name])  # noqa: PTH111
        tried = [os.path.normpath(os.path.join(root, one)) for root in self._roots for one in spellings]  # noqa: PTH118
        for path in tried:
            folder, file = os.path.split(path)
            folder = self._on_disk(folder)
            listing = self._listing(folder)
            namesakes = listing.get(_composed(file.rpartition(".")[0] or file), [])
            if file in namesakes:
                return os.path.join(folder, file)  # noqa: PTH118
            for other in namesakes:
                if _composed(other) == _composed(file):
                    return f"{folder}{os.sep}{other}"
            for suffixes in (VIDEO_SUFFIXES, PICTURE_SUFFIXES):
                found = [other for other in listing.get(_composed(file), []) if other.lower().endswith(suffixes)]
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
                            listing.setdefault(_composed(stem), []).append(entry.name)
            except (OSError, ValueError):
                pass
        return self._listings[folder]
