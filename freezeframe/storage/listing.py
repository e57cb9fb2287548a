"""`files.parquet`: the files that a store or an index was made from, with the state and the hashes of each."""

from __future__ import annotations

from pathlib import Path
from typing import Dict, Mapping, NamedTuple

import pyarrow as pa

from freezeframe.core.clips import clip_hashes, clip_states
from freezeframe.core.fingerprints import inode_of, modified_of, size_and_time_in
from freezeframe.storage.parquet import read_parquet, write_parquet

LISTING = "files.parquet"


class ListedFile(NamedTuple):
    """A row of `files.parquet`. A file is "away" if it was seen before but is deleted or unmounted now."""

    state: str  # From `file_state`. It is empty while the file is away.
    fingerprint: str  # From `content_fingerprint`. It is empty if the file cannot be read.
    modified: int = 0  # The earliest mtime that this content has been seen with, in nanoseconds.
    recorded: str | None = None  # The recording date, or empty if it has none. It is None until an index reads it.
    digest: str = ""  # From `content_digest`: that of its rows. In format version 2 they had its `fingerprint`.
    edited: bool = False  # Whether it was written to after version 2 listed it, in a way that kept its fingerprint.

    @property
    def best_hash(self) -> str:
        return self.digest or self.fingerprint

    @property
    def size_and_time(self) -> str:
        """Its size and mtime, by which format version 1 identified a file."""
        return size_and_time_in(self.state)

    @property
    def identity_on_disk(self) -> tuple[str, str]:
        """Its size, mtime and inode, which a renamed file keeps and a copy does not."""
        return self.size_and_time, inode_of(self.state)


Listing = Dict[str, ListedFile]
_COLUMN_TYPES = {"modified": pa.int64(), "edited": pa.bool_()}  # The others hold text.


def read_listing(folder: Path) -> Listing | None:
    """None if it is missing or damaged. That is no error, because `update_listing` can rebuild it."""
    try:
        table = read_parquet(folder / LISTING)
        fields = ListedFile._fields if "digest" in table.column_names else ListedFile._fields[:4]
        keys, *columns = (table[name].to_pylist() for name in ("key", *fields))
    except (OSError, KeyError, pa.ArrowException):
        return None
    return dict(zip(keys, map(ListedFile, *columns)))


def write_listing(folder: Path, listing: Listing) -> None:
    columns = {name: [file[place] for file in listing.values()] for place, name in enumerate(ListedFile._fields)}
    schema = pa.schema([(name, _COLUMN_TYPES.get(name, pa.large_string())) for name in ("key", *columns)])
    write_parquet(folder / LISTING, pa.table({"key": list(listing), **columns}, schema=schema))


def update_listing(paths: Mapping[str, str], before: Listing, forget: bool = False, moved: bool = False) -> Listing:
    """Lists the files at `paths`, by key. Only those whose state differs from `before` are read again.

    Files of `before` that no longer exist stay listed as away, unless they were renamed or `forget` is set.
    `moved` says that the keys now stand for files in another place.
    """
    states = {key: state for key, state in zip(paths, clip_states(list(paths.values()))) if state}
    known = {key: file.state for key, file in before.items() if file.digest}
    changed = [key for key, state in states.items() if known.get(key) != state]
    clips = [paths[key] for key in changed]
    hashes = dict(zip(changed, clip_hashes(clips)))
    # Dates are looked up by content, so that a copy whose mtime was reset keeps them.
    fingerprints = {fingerprint for fingerprint, _ in hashes.values()}
    alike = (file for file in before.values() if file.fingerprint in fingerprints)
    earliest = {file.fingerprint: file for file in sorted(alike, key=lambda file: -file.modified)}
    listing = {}
    for key, state in states.items():
        if key not in hashes:
            listing[key] = before[key]
            continue
        fingerprint, digest = hashes[key] if all(hashes[key]) else ("", "")
        file = ListedFile(state, fingerprint, modified_of(state), digest=digest)
        if fingerprint and (seen := earliest.get(fingerprint)):
            file = file._replace(modified=min(file.modified, seen.modified), recorded=seen.recorded)
        if fingerprint != digest and key in before and before[key].fingerprint == fingerprint:
            old = before[key]
            was_written = not (old.digest or moved) and old.size_and_time not in ("", file.size_and_time)
            file = file._replace(edited=old.edited or was_written)
        listing[key] = file
    if not forget:
        rename_targets = {listing[key].identity_on_disk for key in changed}
        for key, file in before.items():
            if key not in listing and file.identity_on_disk not in rename_targets:
                listing[key] = file._replace(state="")
    return listing
