"""A store's metadata: its manifest (`store.json`), its splits (`stores.json`) and its listing (`files.parquet`)."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Dict, Mapping, NamedTuple, Sequence

import pyarrow as pa

from freezeframe.core.clips import clip_fingerprints, clip_state
from freezeframe.core.files import write_json
from freezeframe.core.fingerprints import modified_of, stamp_in
from freezeframe.core.serialization import read_record
from freezeframe.store.parquet import read_parquet, write_parquet

FORMAT_VERSION = 2
NAME = "store.json"
SPLITS = "stores.json"
LISTING = "files.parquet"


@dataclass
class Manifest:
    data: str = ""  # The name of the data set.
    complete: bool = False
    signatures: dict[str, dict[str, Any]] = field(default_factory=dict)  # By table: the settings that made it.
    rejected: dict[str, dict[str, str]] = field(default_factory=dict)  # By table: the reason for each missing key.
    animations: list[str] = field(default_factory=list)  # Keys with a picture's extension that are animated.
    queries: str = "caption"  # The protocol of its data, as `data.queries` names it.
    standard_size: list[int] | None = None  # That of the benchmark's split that it holds.

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        return read_record(
            folder / NAME, FORMAT_VERSION, cls, since_version_2=["animations", "queries", "standard_size"]
        )

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass
class _Splits:
    splits: list[str]


def is_store(folder: Path) -> bool:
    return (folder / NAME).is_file()


def write_splits(root: Path, splits: Sequence[str]) -> None:
    """Records the splits of the data that was last preprocessed into `root`. Any other store there is stale."""
    write_json(root / SPLITS, {"format_version": FORMAT_VERSION, "splits": splits})


def read_splits(root: Path) -> list[str]:
    return read_record(root / SPLITS, FORMAT_VERSION, _Splits).splits if (root / SPLITS).is_file() else []


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Describes, for a message, how a stored signature differs from the wanted one; empty if it does not."""
    return "; ".join(
        f"{key} {stored.get(key)}, not {value}" for key, value in wanted.items() if stored.get(key) != value
    )


class ListedFile(NamedTuple):
    """A row of `files.parquet`. A file is "away" if it was seen before but is deleted or unmounted now."""

    state: str  # From `file_state`. It is empty while the file is away.
    fingerprint: str  # Empty if the file cannot be read.
    modified: int = 0  # The earliest mtime that this content has been seen with, in nanoseconds.
    recorded: str | None = None  # The recording date, or empty if it has none. It is None until an index reads it.

    @property
    def size_and_time(self) -> str:
        """Its size and mtime, by which format version 1 identified a file."""
        return stamp_in(self.state)

    @property
    def identity_on_disk(self) -> tuple[str, str]:
        """Its size, mtime and inode, which a renamed file keeps and a copy does not."""
        return self.size_and_time, self.state.rpartition(":")[2]


Listing = Dict[str, ListedFile]


def read_listing(folder: Path) -> Listing | None:
    """None if it is missing or damaged. That is no error, because `update_listing` can rebuild it."""
    try:
        table = read_parquet(folder / LISTING)
        keys, *columns = (table[name].to_pylist() for name in ("key", *ListedFile._fields))
    except (OSError, KeyError, pa.ArrowException):
        return None
    return dict(zip(keys, map(ListedFile, *columns)))


def write_listing(folder: Path, listing: Listing) -> None:
    columns = {name: [getattr(file, name) for file in listing.values()] for name in ListedFile._fields}
    schema = pa.schema([(name, pa.int64() if name == "modified" else pa.large_string()) for name in ("key", *columns)])
    write_parquet(folder / LISTING, pa.table({"key": list(listing), **columns}, schema=schema))


def update_listing(paths: Mapping[str, str], before: Listing, forget: bool = False) -> Listing:
    """Lists the files at `paths`, by key. Only those whose state differs from `before` are fingerprinted again.

    Files of `before` that no longer exist stay listed as away, unless they were renamed or `forget` is set.
    """
    states = {key: state for key, path in paths.items() if (state := clip_state(path))}
    known = {key: file.state for key, file in before.items() if file.fingerprint}
    changed = [key for key, state in states.items() if known.get(key) != state]
    fingerprints = dict(zip(changed, clip_fingerprints([paths[key] for key in changed])))
    # Dates are looked up by content, so that a copy whose mtime was reset keeps them.
    earliest = {file.fingerprint: file for file in sorted(before.values(), key=lambda file: -file.modified)}
    listing = {}
    for key, state in states.items():
        if key not in fingerprints:
            listing[key] = before[key]
            continue
        file = ListedFile(state, fingerprints[key], modified_of(state))
        if file.fingerprint and (seen := earliest.get(file.fingerprint)):
            file = file._replace(modified=min(file.modified, seen.modified), recorded=seen.recorded)
        listing[key] = file
    if not forget:
        rename_targets = {listing[key].identity_on_disk for key in changed}
        for key, file in before.items():
            if key not in listing and file.identity_on_disk not in rename_targets:
                listing[key] = file._replace(state="")
    return listing
