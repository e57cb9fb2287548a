"""The files behind an index's windows: where each is, when it was recorded, and whether it is still as indexed."""

from __future__ import annotations

import datetime
import hashlib
import unicodedata
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from freezeframe.core.content import content_fingerprint
from freezeframe.core.errors import ConfigError, DataError, MediaError, MediaErrorKind, did_you_mean
from freezeframe.core.files import expand, file_state, modified_of, size_of
from freezeframe.core.names import unescape_name
from freezeframe.search.filters import Filters
from freezeframe.search.manifest import WINDOWS
from freezeframe.store import shards
from freezeframe.store.listing import ListedFile, Listing


class UnknownFileError(DataError):
    """No file of the index has that id."""


class IndexedFiles:
    """Files are numbered as `keys` has them. An index of version 1 has no `listing`."""

    def __init__(self, index: Path, library: Path, keys: list[str], listing: Listing | None) -> None:
        self.library, self._keys = library, keys
        if listing is None:
            labels = (label for shard in shards.shards_in(index / WINDOWS) for label in shards.read_labels(shard))
            listing = {label.key: _as_labelled(label) for label in labels}
        self._listed = [listing[key] for key in keys]

    def name(self, number: int) -> str:
        """Its path under the library."""
        return unescape_name(self._keys[number])

    def path(self, number: int) -> Path:
        return self.library / self.name(number)

    def id_of(self, number: int) -> str:
        """It depends on the name alone, so that a shared link outlives new indexing."""
        return hashlib.sha256(self._keys[number].encode()).hexdigest()[:16]

    def version(self, number: int) -> str:
        """It changes with the content."""
        listed = self._listed[number]
        return (listed.fingerprint or hashlib.sha256(listed.state.encode()).hexdigest())[:16]

    def date(self, number: int) -> datetime.date | None:
        """The day of its recording if its metadata has that, or else of its last change."""
        listed = self._listed[number]
        if listed.recorded:
            return datetime.date.fromisoformat(listed.recorded)
        return datetime.date.fromtimestamp(listed.modified / 1e9) if listed.state else None

    def number_of(self, file_id: str) -> int:
        if file_id not in self._numbers:
            raise UnknownFileError(f"No file of the index has the id {file_id!r:.40}. Take it from a hit.")
        return self._numbers[file_id]

    def has_indexed_size(self, number: int) -> bool:
        """A check that reads nothing."""
        return size_of(file_state(self.path(number))) == size_of(self._listed[number].state)

    def require_as_indexed(self, number: int, version: str | None = None) -> None:
        """Raises MediaError unless the file has the content that was indexed, and that a hit of `version` was of."""
        path, listed = str(self.path(number)), self._listed[number]
        if version and version != self.version(number):
            raise MediaError(path, "it has changed since this search; search again", MediaErrorKind.MISSING)
        state = file_state(path)
        if not state:
            reason = "it has been moved or deleted since it was indexed, or its drive is not connected"
            raise MediaError(path, reason, MediaErrorKind.MISSING)
        if listed.fingerprint:  # One that cannot be opened is named as that by whoever reads it.
            same = state == listed.state or _fingerprint(path, state) in (listed.fingerprint, "")
        else:  # Version 1 can go only by the size, because a library that was copied may have lost its times.
            same = self.has_indexed_size(number)
        if not same:
            reason = "it has changed since it was indexed; run `freezeframe index` again"
            raise MediaError(path, reason, MediaErrorKind.MISSING)

    def matching(self, filters: Filters) -> np.ndarray | None:
        """(F,) bool; None if the filters ask nothing of files."""
        if not (filters.folder or filters.first_day or filters.last_day):
            return None
        chosen = np.ones(len(self._keys), bool)
        if filters.folder:
            chosen &= self._under(filters.folder)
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

    def _under(self, folder: str) -> np.ndarray:
        """`folder` is relative to the library, or is any path that leads into it."""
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
            f"No indexed file is in the folder {folder!r:.200}, or all of them were away at the last indexing.  {hint}"
        )

    @cached_property
    def _folder_of_file(self) -> tuple[list[str], np.ndarray]:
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


def _as_labelled(label: shards.Label) -> ListedFile:
    """What a row's stamp tells of its file."""
    return ListedFile(label.stamp, "", modified_of(label.stamp)) if label.is_version_1 else ListedFile("", label.stamp)


@lru_cache(maxsize=4096)
def _fingerprint(path: str, state: str) -> str:
    """`state` is there so that a changed file is read again."""
    return content_fingerprint(path)
