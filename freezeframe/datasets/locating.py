"""From the names in annotations to files on disk."""

from __future__ import annotations

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Callable, Collection, Iterable, Iterator, Sequence

import pyarrow as pa

from freezeframe.core.archives import Member
from freezeframe.core.clips import ClipRef
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.datasets.catalogue import collect_strings, texts_of
from freezeframe.media.frames import MEDIA_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES

# ruff: noqa: PTH111, PTH112, PTH118, PTH208 - over millions of names, os.path is much faster than pathlib.


def video_id(name: str) -> str:
    """A name without its folders and video extensions, of which a converted file may have two."""
    name = name.replace("\\", "/").rpartition("/")[2]
    while name.lower().endswith((*VIDEO_SUFFIXES, ".")):
        name = name.rpartition(".")[0]
    return name


def locate_by_id(names: pa.Array, root: Path, spellings: Callable[[str], Iterable[str]]) -> pa.Array:
    """An absolute path for each name: any video or folder of frames under `root` with one of its id's `spellings`.

    Benchmarks' videos come in every arrangement of folders, and are often converted to another format.
    """
    ids = {name: list(spellings(video_id(name))) for name in set(texts_of(names))}
    wanted = {spelling for own in ids.values() for spelling in own}
    found: dict[str, list[str]] = {}
    root = root.resolve()
    for path in _walk(str(root), wanted, set()):
        found.setdefault(video_id(path), []).append(path)
    paths = {}
    for name, own in ids.items():
        candidates = next((found[spelling] for spelling in own if spelling in found), [f"{root}/{name}"])
        paths[name] = escape_name(min(candidates, key=partial(_distance, name)))
    if copies := next((own for own in sorted(found.values()) if len(set(map(os.path.dirname, own))) > 1), None):
        first, second = sorted(set(map(os.path.dirname, copies)))[:2]
        warn_once(f"both {first} and {second} hold {video_id(copies[0])}. Set data.videos to choose one.")
    return collect_strings(paths[name] for name in texts_of(names))


def _distance(name: str, path: str) -> tuple[bool, bool, bool, str]:
    """Files come before folders of frames, and first the annotated name, then that with another extension added."""
    return os.path.isdir(path), not path.endswith(f"/{name}"), not path.rpartition(".")[0].endswith(f"/{name}"), path


def _walk(folder: str, wanted: Collection[str], seen: set[str]) -> Iterator[str]:
    """The files and folders of frames that have a wanted id. It follows links, each once."""
    seen.add(os.path.realpath(folder))
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            is_wanted = video_id(entry.name) in wanted
            if not entry.is_dir():
                if is_wanted:
                    yield entry.path
            elif is_wanted and any(name.lower().endswith(PICTURE_SUFFIXES) for name in os.listdir(entry.path)):
                yield entry.path
            elif not entry.name.startswith(".") and os.path.realpath(entry.path) not in seen:
                yield from _walk(entry.path, wanted, seen)


def locate(names: pa.Array, folders: Sequence[Path]) -> pa.Array:
    """An absolute path for each name, which may lack its extension or be written for Windows.

    A name that matches nothing gets its path in the first folder, and is reported when it is read.
    """
    finder = _FileFinder([str(folder.resolve()) for folder in folders])
    return collect_strings(escape_name(finder.find(unescape_name(name))) for name in texts_of(names))


def _nfc(name: str) -> str:
    """Normalises Unicode, because macOS writes é as two characters and most other systems as one."""
    return unicodedata.normalize("NFC", name)


def _as_on_disk(folder: str) -> str:
    """The folder's path with each name composed or decomposed as it is on the disk."""
    if folder.isascii() or os.path.lexists(folder):
        return folder
    parent, name = os.path.split(folder)
    parent = _as_on_disk(parent)
    with suppress(OSError, ValueError):
        name = next((other for other in os.listdir(parent) if _nfc(other) == _nfc(name)), name)
    return os.path.join(parent, name)


class _FileFinder:
    """Lists each folder once; asking about every file would take minutes on a network drive."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._folder_of = lru_cache(maxsize=None)(self._only_folder)
        self._on_disk = lru_cache(maxsize=None)(_as_on_disk)
        self._search = lru_cache(maxsize=1 << 16)(self._search_listings)

    def find(self, name: str) -> str:
        if name.startswith("/") and Member.of(name):
            return name
        # A whole file name that only one folder could hold needs no listing, and that is most names.
        parent, slash, file = name.rpartition("/")
        plain = file.isascii() and file.lower().endswith(MEDIA_SUFFIXES) and "\\" not in name
        if plain and (folder := self._folder_of(parent + slash)):
            return folder + file
        clip = ClipRef.from_key(name)
        return clip._replace(path=self._search(clip.path)).key

    def _only_folder(self, parent: str) -> str | None:
        """The absolute path of a name's folder, or None if several roots have such a folder."""
        candidates = [_as_on_disk(os.path.normpath(Path(root, os.path.expanduser(parent)))) for root in self._roots]
        present = {folder for folder in candidates if os.path.isdir(folder)} or {candidates[0]}
        return present.pop().rstrip(os.sep) + os.sep if len(present) == 1 else None

    def _search_listings(self, name: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(name.replace("\\", "/")), name])
        candidates = [os.path.normpath(os.path.join(root, one)) for root in self._roots for one in spellings]
        for path in candidates:
            folder, file = os.path.split(path)
            folder = self._on_disk(folder)
            listing = self._listing(folder)
            same_stem = listing.get(_nfc(file.rpartition(".")[0] or file), [])
            if file in same_stem:
                return os.path.join(folder, file)
            for other in same_stem:
                if _nfc(other) == _nfc(file):
                    return f"{folder}{os.sep}{other}"
            for suffixes in (VIDEO_SUFFIXES, PICTURE_SUFFIXES):
                found = [other for other in listing.get(_nfc(file), []) if other.lower().endswith(suffixes)]
                if len(found) > 1:
                    raise DataError(f"'{name}' could be {' or '.join(sorted(found))}. Give its extension.")
                if found:
                    return f"{folder}{os.sep}{found[0]}"
        return next(filter(os.path.isdir, candidates), candidates[0])  # It may be a folder of frames.

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """File names by their stem."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        stem = entry.name.rpartition(".")[0] or entry.name
                        listing.setdefault(_nfc(stem), []).append(entry.name)
        return self._listings[folder]
