"""The library, which is the folder that an index covers: listing and filtering its files, and saving clips of them."""

from __future__ import annotations

import calendar
import datetime
import hashlib
import math
import numbers
import os
import re
import shutil
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Union

import numpy as np

from freezeframe.core import limits
from freezeframe.core.console import logger
from freezeframe.core.errors import (
    ConfigError,
    DataError,
    MediaError,
    MediaErrorKind,
    StorageError,
    did_you_mean,
    some_of,
)
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import content_fingerprint, file_state, modified_of, size_of
from freezeframe.core.paths import escape_name, expand, unescape_name
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.media.frames import MEDIA_SUFFIXES
from freezeframe.media.reading import Reader
from freezeframe.search.manifest import WINDOWS
from freezeframe.store import shards
from freezeframe.store.manifest import ListedFile, Listing

# Where NAS boxes and operating systems keep thumbnails, snapshots and deleted files, in lower case.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "__macosx", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "network trash folder"),
}
# Nobody expects these to be indexed, so they are skipped without a warning.
_NOT_MEDIA = {
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".yaml", ".xml", ".html", ".pdf"),
    *(".srt", ".vtt", ".ass", ".sub", ".nfo", ".xmp", ".aae", ".db", ".ini", ".log", ".moi", ".ifo", ".bup"),
    *(".mp3", ".wav", ".flac", ".m4a", ".aac", ".bin", ".safetensors", ".py", ".zip"),
}
_MAX_STEM_CHARACTERS = 50  # A character takes up to four bytes, and a file name may have 255.

Day = Union[str, datetime.date]


@dataclass(frozen=True)
class Scan:
    paths: dict[str, str]  # By key, which is the path under the library.
    unlistable: tuple[str, ...]  # The keys of folders that could not be listed, each ending in a slash.


def find_library(name: str) -> Path:
    if name in ("shapes", "montage") and not Path(name).exists():  # The generated test clips.
        return Path(open_first(Source(path=name), ["test"])[0].path(0)).parent
    if not expand(name).is_dir():
        raise DataError(f"{name} is not a folder. Name the folder that holds the videos.")
    return expand(name).resolve()


def scan(root: Path) -> Scan:
    """Hidden files, system folders and links to folders are skipped."""
    paths: dict[str, str] = {}
    unlistable: list[str] = []
    unknown: Counter[str] = Counter()

    def key_of(path: str | Path) -> str:
        return escape_name(Path(path).relative_to(root).as_posix())

    def skip_unlistable(error: OSError) -> None:
        if Path(error.filename) == root:
            raise DataError(f"Cannot list {root}: {error.strerror}.")
        logger.warning(f"leaving out {error.filename}, which cannot be listed: {error.strerror}.")
        unlistable.append(f"{key_of(error.filename)}/")

    for folder, subfolders, names in os.walk(root, onerror=skip_unlistable):
        visible = (name for name in subfolders if not name.startswith("."))
        subfolders[:] = sorted(name for name in visible if name.lower() not in _SYSTEM_FOLDERS)
        for link in filter(os.path.islink, (Path(folder, name) for name in subfolders)):
            logger.warning(f"leaving out {link}, which is a link to a folder. Link to its files instead.")
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.name.lower().endswith(MEDIA_SUFFIXES):
                paths[key_of(path)] = str(path)
            elif path.suffix.lower() not in _NOT_MEDIA:
                unknown[path.suffix.lower()] += 1
    if unknown:
        extensions = some_of((f"{count:,} {suffix}" for suffix, count in unknown.most_common()), 12)
        logger.warning(f"leaving out files whose extension is not a supported video or picture format: {extensions}.")
    if not any(map(os.path.exists, paths.values())):
        # An unmounted drive looks like this, and must not empty the index.
        raise DataError(f"{root} holds no videos or pictures.")
    return Scan(paths, tuple(unlistable))


@dataclass(frozen=True)
class Filters:
    folder: str | None = None
    first_day: datetime.date | None = None
    last_day: datetime.date | None = None
    min_score: float = -math.inf

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str] | None, since: Day | None, until: Day | None, min_score: float | None
    ) -> Filters:
        """Validates a user's values. An empty folder or date means no filter, as in a web form."""
        if folder is not None and not isinstance(folder, (str, os.PathLike)):
            raise ConfigError(f"folder must be one path, not {folder!r:.80}.")
        if min_score is not None and not (isinstance(min_score, numbers.Real) and math.isfinite(min_score)):
            raise ConfigError(f"The minimum score must be a number, not {min_score!r:.80}.")
        first = _period(since, "since")[0] if since else None
        last = _period(until, "until")[1] if until else None
        if first and last and first > last:
            raise ConfigError(f"since ({first}) is after until ({last}), so nothing could match.")
        return cls(os.fspath(folder) if folder else None, first, last, -math.inf if min_score is None else min_score)


def _period(value: Day, name: str) -> tuple[datetime.date, datetime.date]:
    """The first and last day of a year, a month or a day."""
    if isinstance(value, datetime.date):
        day = datetime.date(value.year, value.month, value.day)
        return day, day
    if match := re.fullmatch(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?", str(value).strip()):
        year, month, day_of_month = match.groups()
        with suppress(ValueError):
            first = datetime.date(int(year), int(month or 1), int(day_of_month or 1))
            if month is None:
                return first, first.replace(month=12, day=31)
            if day_of_month is None:
                return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
            return first, first
    raise ConfigError(f"{name} is {value!r:.40}, which is not a date. Write 2024, 2024-06 or 2024-06-30.")


class UnknownFileError(DataError):
    """No file of the index has that id."""


@dataclass(frozen=True)
class Segment:
    """A segment of an indexed file, in seconds from its first frame. For a picture, both times are 0."""

    path: Path
    version: str
    start: float
    end: float

    def cut(self, start: float, end: float) -> Segment:
        """The part between two times of the file. An `end` that lies beyond this segment is brought forward."""
        if self.is_picture:
            return self
        if not self.start <= start < min(end, self.end):
            raise ConfigError(
                f"{start:g} s to {end:g} s is not a segment of {self.path.name}, which lasts {self.end:g} s."
            )
        end = min(end, self.end)
        if end - start > limits.CLIP_SECONDS:
            raise ConfigError(f"A clip may last {limits.CLIP_SECONDS:,} s, not {end - start:,.0f}.")
        return Segment(self.path, self.version, start, end)

    @property
    def is_picture(self) -> bool:
        return self.end == 0

    @property
    def file_name(self) -> str:
        """It includes the content's version and the times, so that saving to a folder replaces only the same clip."""
        stem = f"{self.path.stem[:_MAX_STEM_CHARACTERS]}_{self.version[:8]}"
        return f"{stem}{self.path.suffix}" if self.is_picture else f"{stem}_{self.start:g}-{self.end:g}s.mp4"

    def save(self, out: Path) -> Path:
        """`out` is a file if it has the extension of a video or a picture, and otherwise a folder."""
        target = out / self.file_name
        if out.suffix.lower() in MEDIA_SUFFIXES and not out.is_dir():
            if out.suffix.lower() != target.suffix.lower():
                raise StorageError(f"This hit is saved as a {target.suffix} file, so it cannot be called {out.name}.")
            if os.path.lexists(out):
                raise StorageError(f"{out} exists, and the clip would replace it. Choose another path.")
            target = out
        with replacing(target) as draft:
            if self.is_picture:
                shutil.copyfile(self.path, draft)
            else:
                draft.touch()
                Reader().transcode(str(self.path), self.start, self.end, draft)
        return target


class IndexedFiles:
    """The files of an index, numbered in the order of `keys`. An index of format version 1 has no `listing`."""

    def __init__(self, index: Path, library: Path, keys: list[str], listing: Listing | None) -> None:
        self.library, self._keys = library, keys
        if listing is None:
            labels = (label for shard in shards.shards_in(index / WINDOWS) for label in shards.read_labels(shard))
            listing = {label.key: _listed_file_from(label) for label in labels}
        self._listed = [listing[key] for key in keys]

    def path(self, number: int) -> Path:
        return self.library / unescape_name(self._keys[number])

    def id_of(self, number: int) -> str:
        """A hash of the name alone, so that a shared link still works after indexing again."""
        return hashlib.sha256(self._keys[number].encode()).hexdigest()[:16]

    def version(self, number: int) -> str:
        """A hash that changes with the file's content."""
        listed = self._listed[number]
        return (listed.fingerprint or hashlib.sha256(listed.state.encode()).hexdigest())[:16]

    def date(self, number: int) -> datetime.date | None:
        """The recording date from its metadata, or else the date of its earliest known mtime."""
        listed = self._listed[number]
        if listed.recorded:
            return datetime.date.fromisoformat(listed.recorded)
        return datetime.date.fromtimestamp(listed.modified / 1e9) if listed.state else None

    def number_of(self, file_id: str) -> int:
        if file_id not in self._numbers:
            raise UnknownFileError(f"No file of the index has the id {file_id!r:.40}. Take it from a hit.")
        return self._numbers[file_id]

    def has_indexed_size(self, number: int) -> bool:
        """A cheap check for changes, which does not open the file."""
        return size_of(file_state(self.path(number))) == size_of(self._listed[number].state)

    def require_as_indexed(self, number: int, version: str | None = None) -> None:
        """Raises MediaError unless the file has the content that was indexed, and has any `version` given."""
        path = str(self.path(number))
        listed = self._listed[number]
        if version and version != self.version(number):
            raise MediaError(path, "it has changed since this search; search again", MediaErrorKind.MISSING)
        state = file_state(path)
        if not state:
            reason = "it has been moved or deleted since it was indexed, or its drive is not connected"
            raise MediaError(path, reason, MediaErrorKind.MISSING)
        if listed.fingerprint:  # A file that cannot be opened passes here, so that the decoder reports the cause.
            same = state == listed.state or _fingerprint(path, state) in (listed.fingerprint, "")
        else:  # Version 1 has no fingerprint, and copying a library may reset mtimes, so only the size is compared.
            same = self.has_indexed_size(number)
        if not same:
            reason = "it has changed since it was indexed; run `freezeframe index` again"
            raise MediaError(path, reason, MediaErrorKind.MISSING)

    def matching(self, filters: Filters) -> np.ndarray | None:
        """bool (F,): the files that pass the filters; None if there is no filter by folder or date."""
        if not (filters.folder or filters.first_day or filters.last_day):
            return None
        chosen = self._in_folder(filters.folder) if filters.folder else np.ones(len(self._keys), bool)
        if filters.first_day:
            chosen &= self._days >= np.datetime64(filters.first_day)
        if filters.last_day:
            chosen &= self._days <= np.datetime64(filters.last_day)
        return chosen

    @cached_property
    def folders(self) -> list[str]:
        """Every folder below the library that holds an indexed file, at any depth."""
        direct = set(self._folder_of_file[0])
        return sorted({str(one) for folder in direct for one in (Path(folder), *Path(folder).parents)} - {"."})

    def _in_folder(self, folder: str) -> np.ndarray:
        """bool (F,): the files at any depth in `folder`, which is relative to the library or is any path into it."""
        spellings = [Path(folder.replace("\\", "/")).as_posix()]
        for library in (self.library, self.library.resolve()):
            for path in (expand(folder).absolute(), expand(folder).resolve()):
                if library in (path, *path.parents):
                    spellings.append(path.relative_to(library).as_posix())
        folders, folder_of_file = self._folder_of_file
        for spelling in spellings:
            prefix = "" if spelling == "." else f"{unicodedata.normalize('NFC', spelling)}/"
            chosen = np.array([f"{one}/".startswith(prefix) for one in folders])
            if chosen.any():
                return chosen[folder_of_file]
        hint = did_you_mean(folder, self.folders[:50]) if self.folders else "The library has no folders."
        raise ConfigError(
            f"No indexed file is in the folder {folder!r:.200}, or all of them were away at the last indexing. {hint}"
        )

    @cached_property
    def _folder_of_file(self) -> tuple[list[str], np.ndarray]:
        """The distinct folders, and (F,) indices into them."""
        numbers: dict[str, int] = {}
        folders = (unicodedata.normalize("NFC", unescape_name(key).rpartition("/")[0]) for key in self._keys)
        folder_of_file = np.array([numbers.setdefault(folder, len(numbers)) for folder in folders])
        return list(numbers), folder_of_file

    @cached_property
    def _days(self) -> np.ndarray:
        return np.array([self.date(number) for number in range(len(self._keys))], "datetime64[D]")

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {self.id_of(number): number for number in range(len(self._keys))}


def _listed_file_from(label: shards.Label) -> ListedFile:
    """Rebuilds a file's listing entry from the stamp of its rows."""
    return ListedFile(label.stamp, "", modified_of(label.stamp)) if label.is_version_1 else ListedFile("", label.stamp)


@lru_cache(maxsize=4096)
def _fingerprint(path: str, state: str) -> str:
    """`state` is only part of the cache key, so that a changed file is read again."""
    return content_fingerprint(path)
