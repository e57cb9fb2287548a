"""The files of an index: what a hit says of each, and whether it still holds what was indexed."""

from __future__ import annotations

import datetime
import hashlib
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Callable

from freezeframe.core.errors import DataError, MediaError, MediaErrorKind
from freezeframe.core.fingerprints import (
    content_digest,
    content_fingerprint,
    file_state,
    inode_of,
    modified_of,
    size_and_time_in,
    size_of,
)
from freezeframe.core.paths import unescape_name
from freezeframe.search.manifest import WINDOWS
from freezeframe.storage import shards
from freezeframe.storage.listing import ListedFile, Listing


class UnknownFileError(DataError):
    """No file of the index has that id."""


class IndexedFiles:
    """The files of an index, numbered in the order of `keys`. An index of format version 1 has no `listing`."""

    def __init__(self, index: Path, library: Path, keys: list[str], listing: Listing | None, moved: bool) -> None:
        """`moved` says that `library` is not where the files were indexed."""
        self.library, self.keys, self._moved = library, keys, moved
        if listing is None:
            row_ids = (row_id for shard in shards.shards_in(index / WINDOWS) for row_id in shards.read_ids(shard))
            listing = {row_id.key: _listed_file_from(row_id) for row_id in row_ids}
        self._listed = [listing[key] for key in keys]

    def path(self, number: int) -> Path:
        return self.library / unescape_name(self.keys[number])

    def id_of(self, number: int) -> str:
        """A hash of the name alone, so that a shared link still works after indexing again."""
        return hashlib.sha256(self.keys[number].encode()).hexdigest()[:16]

    def version(self, number: int) -> str:
        """A hash that changes with the file's content."""
        listed = self._listed[number]
        return (listed.best_hash or hashlib.sha256(listed.state.encode()).hexdigest())[:16]

    def date(self, number: int) -> datetime.date | None:
        """The recording date from its metadata, or else the date of its earliest known mtime."""
        listed = self._listed[number]
        if listed.recorded:
            return datetime.date.fromisoformat(listed.recorded)
        return datetime.date.fromtimestamp(listed.modified / 1e9) if listed.state else None

    def number_of(self, file_id: str) -> int:
        """A version serves as an id too, and follows the content through renames."""
        if file_id not in self._numbers:
            raise UnknownFileError(f"No file of the index has the id {file_id!r:.40}. Take it from a hit.")
        return self._numbers[file_id]

    def has_changed(self, number: int) -> bool:
        """Whether a file is there, with other content. One that cannot be opened is left for the decoder to report."""
        path, listed = str(self.path(number)), self._listed[number]
        state = file_state(path)
        if state in ("", listed.state):
            return False
        if not listed.fingerprint:  # Version 1 has none, and copying may reset mtimes, so only the size is compared.
            return listed.state != "" and size_of(state) != size_of(listed.state)
        if _cached_hash(content_fingerprint, path, state) not in (listed.fingerprint, ""):
            # Without a listing there is only the hash that its rows have, which may be either.
            return listed.state != "" or _cached_hash(content_digest, path, state) != listed.best_hash
        # A search of a copied library must not wait for whole files to be read.
        looks_the_same = self._moved or size_and_time_in(state) == listed.size_and_time
        is_copy = looks_the_same and inode_of(state) != inode_of(listed.state)
        if is_copy or listed.best_hash == listed.fingerprint:
            return False
        return _cached_hash(content_digest, path, state) not in (listed.best_hash, "")

    def require_as_indexed(self, number: int, version: str | None = None) -> None:
        """Raises MediaError unless the file has the content that was indexed, and has any `version` given."""
        path = str(self.path(number))
        if version and version != self.version(number):
            raise MediaError(path, "it has changed since this search; search again", MediaErrorKind.MISSING)
        if not file_state(path):
            reason = "it has been moved or deleted since it was indexed, or its drive is not connected"
            raise MediaError(path, reason, MediaErrorKind.MISSING)
        if self.has_changed(number):
            reason = "it has changed since it was indexed; run `freezeframe index` again"
            raise MediaError(path, reason, MediaErrorKind.MISSING)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = range(len(self.keys))[::-1]  # Of copies, the first has the version.
        return {name_of(number): number for name_of in (self.version, self.id_of) for number in numbers}


def _listed_file_from(row_id: shards.RowId) -> ListedFile:
    """Rebuilds a file's listing entry from the id of its rows."""
    digest = row_id.digest
    return ListedFile(digest, "", modified_of(digest)) if row_id.is_version_1 else ListedFile("", digest)


@lru_cache(maxsize=4096)
def _cached_hash(hash_of: Callable[[str], str], path: str, state: str) -> str:
    """`state` is only part of the cache key, so that a changed file is read again."""
    return hash_of(path)
