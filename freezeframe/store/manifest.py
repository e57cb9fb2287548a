"""`store.json`: what made each of a store's tables, and whether filling it came to an end."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from freezeframe.core.files import write_json
from freezeframe.core.versions import read_record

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
