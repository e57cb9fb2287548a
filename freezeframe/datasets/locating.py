"""From the names in annotations to files on disk."""

from __future__ import annotations

import os
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.archives import Member
from freezeframe.core.clips import ClipRef, parse_time
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.fingerprints import content_fingerprint, file_state
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.core.remote import urls
from freezeframe.core.remote.paths import as_path, entries_in
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.catalogue import collect_strings, strings, texts_of
from freezeframe.datasets.tables.cells import Table
from freezeframe.media.frames import MEDIA_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES

# ruff: noqa: PTH111, PTH112, PTH118, PTH120 - over millions of names, os.path is much faster than pathlib.

# A clip that was cut from a longer video: that video's id, a start and an end, as in `id_000010_000020`.
CUT_CLIP = r"^(.+)_(\d+(?:\.\d+)?)_(\d+(?:\.\d+)?)$"
_HAS_SUFFIX = "(?i)(" + "|".join(map(re.escape, MEDIA_SUFFIXES)) + ")(#t=.*)?$"
# A table may lie in a home folder, so the search for its videos ends this many folders down, as at `train/dancing`.
_SEARCH_DEPTH = 3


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
    # One video may be annotated under several extensions. The first name stands for them all.
    first_names: dict[str, str] = {}
    for name in texts_of(pc.unique(names)):
        first_names.setdefault(video_id(name), name)
    wanted = {spelling for video in first_names for spelling in spellings(video)}
    found: dict[str, list[str]] = {}
    root = root.resolve()
    for path in _walk(str(root), wanted.__contains__, set()):
        found.setdefault(video_id(path), []).append(path)
    paths = {}
    for video, name in first_names.items():
        candidates = next((found[spelling] for spelling in spellings(video) if spelling in found), [f"{root}/{name}"])
        paths[video] = escape_name(_choose(name, candidates))
    return collect_strings(paths[video_id(name)] for name in texts_of(names))


def _choose(name: str, paths: Sequence[str]) -> str:
    """The best of a video's copies. If those in two folders differ, only the user knows which to score."""
    if "/" in name:
        paths = [path for path in paths if path.endswith(f"/{name}")] or paths
    best, *others = sorted(paths, key=partial(_distance, name))
    by_folder = {os.path.dirname(path): path for path in reversed(others) if _is_folder(path) == _is_folder(best)}
    for folder, other in by_folder.items():
        if folder != os.path.dirname(best) and content_fingerprint(other) != content_fingerprint(best):
            raise DataError(f"{best} and {other} differ, and either could be '{name}'. Set data.videos to one folder.")
    return best


def _distance(name: str, path: str) -> tuple[bool, bool, bool, str]:
    """Files come before folders of frames, and first the annotated name, then that with another extension added."""
    return _is_folder(path), not path.endswith(f"/{name}"), not path.rpartition(".")[0].endswith(f"/{name}"), path


def _walk(folder: str, wanted: Callable[[str], bool], seen: set[str], depth: int = 100) -> Iterator[str]:
    """The files and folders of frames that have a wanted id. It follows links, each once."""
    seen.add(_real(folder))
    with suppress(OSError):
        for name, is_folder in entries_in(folder):
            path, is_wanted = os.path.join(folder, name), wanted(video_id(name))
            if not is_folder:
                if is_wanted:
                    yield path
            elif is_wanted and any(frame.lower().endswith(PICTURE_SUFFIXES) for frame, _ in entries_in(path)):
                yield path
            elif depth and not name.startswith(".") and _real(path) not in seen:
                yield from _walk(path, wanted, seen, depth - 1)


def _real(folder: str) -> str:
    return folder if is_url(folder) else os.path.realpath(folder)


def _is_folder(path: str) -> bool:
    return as_path(path).is_dir() if is_url(path) else os.path.isdir(path)


def _joined(root: str, name: str) -> str:
    """Without `.` and `..`. A name may be a whole path or URL itself."""
    path = name if is_url(name) else os.path.join(root, name)
    return urls.normalized(path) if is_url(path) else os.path.normpath(path)


def require_allowed(where: str, names: pa.Array, folders: Sequence[Path] = ()) -> None:
    """A table may be anybody's. So it cannot have a URL fetched, nor a remote one a local file read, on its own say."""
    remote_folder = next((str(folder) for folder in folders if is_url(folder)), "")
    may_lead_away = f"{urls.URL}|^[/~]|\\.\\.|[?%]" if remote_folder else urls.URL
    for name in texts_of(names.filter(pc.match_substring_regex(names, may_lead_away))):
        path = _joined(remote_folder, os.path.expanduser(name.replace("\\", "/")))
        if not is_url(path):
            raise DataError(f"{where} is remote, and names the local file {name}. Set data.videos to its folder.")
        try:
            urls.require_no_secret(path)
        except ConfigError as error:
            raise DataError(f"{where}: {error}") from None
        if not urls.is_allowed(path):
            raise DataError(
                f"{where} names {path}, and only what you name is fetched. If you trust it, set "
                f"data.allow_urls={urls.root_of(path)}, or a list of such buckets, hosts or folders."
            )


def locate_rows(table: Table, folders: Sequence[Path]) -> tuple[Table, pa.Array]:
    """The table, and the path of each row's file. Ids that `locate` does not find are looked for in subfolders.

    There, a segment may have been cut to a file of its own. Its row then loses its times, and has the id as its group.
    """
    keys = locate(table["video"], folders)
    is_bare = pc.invert(pc.match_substring_regex(keys, _HAS_SUFFIX))
    bare = zip(texts_of(table["video"].filter(is_bare)), texts_of(keys.filter(is_bare)))
    unfound = {name for name, key in set(bare) if not file_state(unescape_name(key))}
    if not unfound:
        return table, keys
    # If most names are where they should be, the rest are missing, and a file of that name elsewhere is another video.
    by_id = 2 * len(unfound) > len(pc.unique(table["video"]))
    if not by_id and "end" not in table:
        return table, keys
    found = _files_of(unfound, folders)
    empty = repeat("")
    starts, ends, groups = (texts_of(table[role]) if role in table else empty for role in ("start", "end", "group"))
    rows = []
    for name, key, start, end, group in zip(texts_of(table["video"]), texts_of(keys), starts, ends, groups):
        if name in unfound and end and (cut := found.get(_segment(name, start, end))):
            key, start, end, group = escape_name(_choose(name, cut)), "", "", group or name
        elif name in unfound and by_id and name in found:
            key = escape_name(_choose(name, found[name]))
        rows.append((key, start, end, group))
    columns = dict(zip(("key", "start", "end", "group"), map(strings, zip(*rows))))
    keys = columns.pop("key")
    any_was_cut = "end" in table and not columns["end"].equals(table["end"])
    return ({**table, **columns} if any_was_cut else table), keys


def _files_of(ids: set[str], folders: Sequence[Path]) -> dict[str, list[str]]:
    """The files of those videos by their ids, and the clips cut from them by their `_segment`."""

    def key_of(stem: str) -> str | None:
        if stem in ids:
            return stem
        cut = re.match(CUT_CLIP, stem)
        return _segment(*cut.groups()) if cut and cut[1] in ids else None

    found: dict[str, list[str]] = {}
    seen: set[str] = set()
    for folder in (str(folder.resolve()) for folder in folders):
        if folder not in seen:
            for path in _walk(folder, lambda stem: bool(key_of(stem)), seen, _SEARCH_DEPTH):
                found.setdefault(key_of(video_id(path)) or "", []).append(path)
    return found


def _segment(video: str, start: str, end: str) -> str:
    """One spelling for all ways to write its times. It is empty if they are none, which is reported later."""
    try:
        return ClipRef(video, parse_time(start) or 0.0, parse_time(end)).key
    except DataError:
        return ""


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
    if folder.isascii() or (_is_folder(folder) if is_url(folder) else os.path.lexists(folder)):
        return folder
    parent, name = os.path.split(folder)
    parent = _as_on_disk(parent)
    with suppress(OSError, ValueError):
        name = next((other for other, _ in entries_in(parent) if _nfc(other) == _nfc(name)), name)
    return os.path.join(parent, name)


class _FileFinder:
    """Lists each folder once; asking about every file would take minutes on a network drive."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots
        self._listing = lru_cache(maxsize=None)(_names_by_stem)
        self._folder_of = lru_cache(maxsize=None)(self._only_folder)
        self._on_disk = lru_cache(maxsize=None)(_as_on_disk)
        self._search = lru_cache(maxsize=1 << 16)(self._search_listings)

    def find(self, name: str) -> str:
        if (name.startswith("/") or is_url(name)) and Member.of(name):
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
        candidates = [_as_on_disk(_joined(root, os.path.expanduser(parent))) for root in self._roots]
        present = set(filter(_is_folder, candidates)) if len(set(candidates)) > 1 else set()
        present = present or {candidates[0]}
        return present.pop().rstrip(os.sep) + os.sep if len(present) == 1 else None

    def _search_listings(self, name: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(name.replace("\\", "/")), name])
        candidates = [_joined(root, one) for root in self._roots for one in spellings]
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
        return next(filter(_is_folder, candidates), candidates[0])  # It may be a folder of frames.


def _names_by_stem(folder: str) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for name in (name for name, is_folder in entries_in(folder) if not is_folder):
            names.setdefault(_nfc(name.rpartition(".")[0] or name), []).append(name)
    return names
