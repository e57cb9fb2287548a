"""The folder that `embed` writes, on a disk or in a bucket. Readers of Parquet pass over its names with `_` or `.`."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Collection, Iterator, Sequence

import pyarrow as pa

from freezeframe.core.errors import MediaError, MediaErrorKind, StorageError, reported_as
from freezeframe.core.files import write_json
from freezeframe.core.parallel import map_over_files
from freezeframe.core.records import read_record
from freezeframe.core.remote import objects
from freezeframe.core.remote.paths import as_path
from freezeframe.storage.parquet import open_parquet, parquet_writer

FORMAT_VERSION = 3
MANIFEST = "_embeddings.json"
_PART = re.compile(r"embeddings-([0-9a-f]{24})\.parquet")
_SKIPPED = re.compile(r"_skipped-([0-9a-f]{24})\.json")


@dataclass
class Manifest:
    model: str
    signature: dict[str, Any]  # All that the vectors depend on, beside their items.
    part_size: int
    complete: bool = False  # Whether a job has ended, and could list all its data.
    lost: list[dict[str, str]] = field(default_factory=list)  # Each shard that it could not, and why.


class EmbeddingFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read_manifest(self) -> Manifest | None:
        """None for a new or empty folder. It refuses any other that is not ours."""
        if (self.path / MANIFEST).is_file():
            return read_record(self.path / MANIFEST, FORMAT_VERSION, Manifest)
        if self.path.is_file() or any(self.path.glob("[!.]*")):
            raise StorageError(f"{self.path} holds files that `embed` did not write. Choose another folder.")
        return None

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(manifest)})

    def parts(self) -> set[str]:
        return self._names_like(_PART)

    def damaged(self, names: Collection[str]) -> set[str]:
        """Those that a copy has cut short, for example."""
        are_whole = map_over_files(_has_footer, [str(self._part(name)) for name in names], "checking")
        return {name for name, is_whole in zip(names, are_whole) if not is_whole}

    def skipped(self) -> dict[str, list[MediaError]]:
        """By part, the items that it lacks."""
        names = sorted(self._names_like(_SKIPPED))
        return dict(zip(names, map_over_files(_read_skipped, [str(self._skipped(name)) for name in names], "reading")))

    def _names_like(self, pattern: re.Pattern[str]) -> set[str]:
        objects.forget_about(str(self.path))  # Other processes write here too.
        return {found[1] for path in self.path.glob("*") if (found := pattern.fullmatch(path.name))}

    def write_part(self, name: str, rows: pa.Table, errors: Sequence[MediaError]) -> None:
        """The list of what it lacks is there whenever it is."""
        if errors:
            listed = [{"path": error.path, "reason": error.reason, "kind": error.kind.value} for error in errors]
            write_json(self._skipped(name), listed)
        with parquet_writer(self._part(name), rows.schema, write_page_checksum=True) as file:
            file.write_table(rows)

    def forget_skipped(self, names: Collection[str]) -> None:
        for name in names:
            self._skipped(name).unlink(missing_ok=True)

    def remove_parts(self, names: Collection[str]) -> None:
        for name in names:
            self._part(name).unlink(missing_ok=True)

    def keys_in(self, names: Collection[str]) -> Iterator[pa.ChunkedArray]:
        """The first column of each of those parts."""
        return map_over_files(_read_keys, [str(self._part(name)) for name in names], "reading")

    def _part(self, name: str) -> Path:
        return self.path / f"embeddings-{name}.parquet"

    def _skipped(self, name: str) -> Path:
        return self.path / f"_skipped-{name}.json"


def _read_skipped(path: str) -> list[MediaError]:
    with reported_as(
        StorageError, f"{path} is damaged; delete it and its part", OSError, ValueError, KeyError, TypeError
    ):
        listed = json.loads(as_path(path).read_text(encoding="utf-8"))
        return [MediaError(one["path"], one["reason"], MediaErrorKind(one["kind"])) for one in listed]


def _has_footer(path: str) -> bool:
    with suppress(OSError, pa.ArrowException), open_parquet(as_path(path)):
        return True
    return False


def _read_keys(path: str) -> pa.ChunkedArray:
    errors = reported_as(StorageError, f"{path} is damaged; delete it", OSError, pa.ArrowException)
    with errors, open_parquet(as_path(path)) as file:
        return file.read(file.schema_arrow.names[:1]).column(0)
