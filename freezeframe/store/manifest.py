"""What a store records beside its shards: `store.json`, and the files that it has seen in `files.parquet`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Dict, Mapping, NamedTuple, Sequence

import pyarrow as pa

from freezeframe.core.files import write_json
from freezeframe.core.fingerprints import content_fingerprints, file_state, modified_of, stamp_in
from freezeframe.core.serialization import read_record
from freezeframe.store.parquet import read_parquet, write_parquet

FORMAT_VERSION = 2
NAME, SPLITS = "store.json", "stores.json"


@dataclass
class Manifest:
    data: str = ""  # The name of the data set.
    complete: bool = False
    signatures: dict[str, dict[str, Any]] = field(default_factory=dict)  # By table: all that its values depend on.
    rejected: dict[str, dict[str, str]] = field(default_factory=dict)  # By table: the reason for each missing key.
    animations: list[str] = field(default_factory=list)  # Keys that end as pictures do, but move.

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        return read_record(folder / NAME, FORMAT_VERSION, cls, since_version_2=["animations"])

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format_version": FORMAT_VERSION, **asdict(self)})


@dataclass
class _Splits:
    splits: list[str]


def is_store(folder: Path) -> bool:
    return (folder / NAME).is_file()


def write_splits(root: Path, splits: Sequence[str]) -> None:
    """Says which of a folder's stores belong to the data that last filled it. Others are left over from before."""
    write_json(root / SPLITS, {"format_version": FORMAT_VERSION, "splits": splits})


def read_splits(root: Path) -> list[str]:
    return read_record(root / SPLITS, FORMAT_VERSION, _Splits).splits if (root / SPLITS).is_file() else []


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Where a stored signature is not as wanted, in words; empty if nowhere."""
    return "; ".join(
        f"{key} {stored.get(key)}, not {value}" for key, value in wanted.items() if stored.get(key) != value
    )


LISTING = "files.parquet"


class ListedFile(NamedTuple):
    state: str  # As `file_state` gives it. It is empty while the file is away.
    fingerprint: str  # Empty if the file cannot be read.
    modified: int = 0  # The earliest time of change that its content was seen with, in nanoseconds.
    recorded: str | None = None  # For an index: the date in its metadata, or empty; None until that has been read.

    @property
    def size_and_time(self) -> str:
        """All that version 1 knew a file by."""
        return stamp_in(self.state)

    @property
    def identity_on_disk(self) -> tuple[str, str]:
        """Its size, time and inode, which a renamed file keeps and a copy does not."""
        return self.size_and_time, self.state.rpartition(":")[2]


Listing = Dict[str, ListedFile]


def read_listing(folder: Path) -> Listing | None:
    """None if there is none that can be read. The files themselves can give another."""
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


def survey(paths: Mapping[str, str], before: Listing, forget: bool = False) -> Listing:
    """The files at `paths`, by key, and unless it is to `forget` them, those of `before` that are away.

    Only files whose state has changed are read.
    """
    states = {key: state for key, path in paths.items() if (state := file_state(path))}
    known = {key: file.state for key, file in before.items() if file.fingerprint}
    changed = [key for key, state in states.items() if known.get(key) != state]
    fingerprints = dict(zip(changed, content_fingerprints([paths[key] for key in changed])))
    # Dates belong to the content, so a copy that lost its times keeps them.
    earliest = {file.fingerprint: file for file in sorted(before.values(), key=lambda file: -file.modified)}
    listing = {}
    for key, state in states.items():
        if key not in fingerprints:
            listing[key] = before[key]
            continue
        file = ListedFile(state, fingerprints[key], modified_of(state))
        seen = earliest.get(file.fingerprint, file) if file.fingerprint else file
        listing[key] = file._replace(modified=min(file.modified, seen.modified), recorded=seen.recorded)
    if not forget:
        renamed = {listing[key].identity_on_disk for key in changed}
        for key, file in before.items():
            if key not in listing and file.identity_on_disk not in renamed:
                listing[key] = file._replace(state="")
    return listing
