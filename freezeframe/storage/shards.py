"""A table as a folder of Parquet shards, with random access to its rows by key.

Each row is a row group of its own, because a row group is the smallest unit that Parquet can read. A shard's keys and
digests are repeated in its footer, so opening a table reads no rows.
"""

from __future__ import annotations

import bisect
import json
import os
import re
import time
from collections import OrderedDict, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.parallel import map_in_threads
from freezeframe.core.remote import cache
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.requests import IN_FLIGHT
from freezeframe.core.remote.urls import is_url
from freezeframe.storage.parquet import (
    Row,
    from_cell,
    open_parquet,
    parquet_in,
    parquet_writer,
    read_parquet,
    to_column,
)

# A shard is buffered until one of these limits is reached, so they bound both memory and what a kill can lose.
SHARD_ROWS = 512
_SHARD_BYTES = 32 << 20
_SHARD_SECONDS = 60.0
_MAX_OPEN_FILES = 64
_FOOTER_KEY = b"freezeframe.index"
# Spark and Arrow also write `part-*.parquet`, and such a file must not be taken for a damaged shard.
_SHARD_NAME = re.compile(r"part-[0-9a-f]{16}-[0-9a-f]{8}\.parquet")
_SET_ASIDE = "_damaged-"  # Readers of Parquet folders pass over names that start with an underscore.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, pa.ArrowException)


class DamagedShardError(StorageError):
    """Its arguments are the path and the cause, so that it can be pickled out of a worker."""

    def __str__(self) -> str:
        return "{} is damaged ({}). Delete it, and run the command that made it again.".format(*self.args)


def shards_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("part-*") if _SHARD_NAME.fullmatch(path.name))


def set_aside(shard: Path) -> Path:
    """Takes a shard out of its table. It may hold the only copy of some rows, and may yet be mended."""
    return shard.rename(shard.with_name(_SET_ASIDE + shard.name))


def remove_set_aside(folder: Path) -> None:
    for path in folder.glob(f"{_SET_ASIDE}*"):
        if _SHARD_NAME.fullmatch(path.name[len(_SET_ASIDE) :]):
            path.unlink()


def clear_table(folder: Path) -> None:
    """Removes its shards, and no other file."""
    remove_set_aside(folder)
    for path in shards_in(folder):
        path.unlink()


class RowId(NamedTuple):
    """The key that a row is looked up by, and the content that it was computed from."""

    key: str  # It is empty for replaced rows, whose file now has other content.
    # Of a file's content, in the column `stamp`. It is empty for a caption, and for a clip without a file.
    digest: str

    @property
    def is_replaced(self) -> bool:
        return bool(self.digest) and not self.key

    @property
    def is_version_1(self) -> bool:
        """Format version 1 had the file's `size:mtime` in place of its digest."""
        return ":" in self.digest


def read_ids(path: Path) -> list[RowId]:
    """The id of each row of a shard, from its footer."""
    try:
        with open_parquet(path) as file:
            keys, digests = json.loads(file.metadata.metadata[_FOOTER_KEY])
    except _UNREADABLE as error:
        raise DamagedShardError(path, first_line(error)) from None
    return list(map(RowId, keys, digests))


def read_shard(path: Path) -> tuple[pa.Table, list[RowId]]:
    """All its rows, and the id of each."""
    try:
        table = read_parquet(path).replace_schema_metadata()
        return table, list(map(RowId, table["key"].to_pylist(), table["stamp"].to_pylist()))
    except _UNREADABLE as error:
        raise DamagedShardError(path, first_line(error)) from None


def change_ids(path: Path, changes: Mapping[RowId, RowId | None], by_row: bool) -> None:
    """Rewrites a shard with new ids for some rows; None drops them."""
    table, row_ids = read_shard(path)
    kept = [(row, new) for row, row_id in enumerate(row_ids) if (new := changes.get(row_id, row_id)) is not None]
    if kept:
        _write(path, _take_with_ids(table, kept), by_row)
    else:
        path.unlink()


def copy_rows(source: Path, pairs: Sequence[tuple[RowId, RowId]], folder: Path, by_row: bool) -> None:
    """Copies rows from the shard `source` to new shards in `folder`. Each pair is (old id, new id)."""
    table, row_ids = read_shard(source)
    rows_of = defaultdict(list)
    for row, row_id in enumerate(row_ids):
        rows_of[row_id].append(row)
    if any(old not in rows_of for old, _ in pairs):
        raise DamagedShardError(source, "it changed while it was being read")
    for start in range(0, len(pairs), SHARD_ROWS):
        rows = [(row, new) for old, new in pairs[start : start + SHARD_ROWS] for row in rows_of[old]]
        _write(_new_shard_path(folder), _take_with_ids(table, rows), by_row)


def _take_with_ids(table: pa.Table, rows: Sequence[tuple[int, RowId]]) -> pa.Table:
    table = table.take([row for row, _ in rows])
    table = table.set_column(0, "key", pa.array([row_id.key for _, row_id in rows]))
    return table.set_column(1, "stamp", pa.array([row_id.digest for _, row_id in rows]))


def _new_shard_path(folder: Path) -> Path:
    return folder / f"part-{time.time_ns():016x}-{os.urandom(4).hex()}.parquet"


def _write(path: Path, table: pa.Table, by_row: bool) -> None:
    footer = json.dumps([table["key"].to_pylist(), table["stamp"].to_pylist()])
    # JPEGs and floats hardly compress, and the checksums keep a damaged row from being misread.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with parquet_writer(path, table.schema, store_schema=False, **options) as file:
        file.write_table(table, row_group_size=1 if by_row else len(table))
        file.add_key_value_metadata({_FOOTER_KEY: footer})


class ShardWriter:
    """Adds shards to a table. Any number of writers may share a folder."""

    def __init__(self, folder: Path, by_row: bool = True) -> None:
        """`by_row` gives each row its own row group. A table that is only ever read whole does not need that."""
        self._folder, self._by_row = folder, by_row
        self._max_rows = SHARD_ROWS if by_row else 16 * SHARD_ROWS
        self._start_shard()

    def _start_shard(self) -> None:
        self._rows: list[Row] = []
        self._bytes = 0
        self._deadline = time.monotonic() + _SHARD_SECONDS

    def add(self, key: str, digest: str, *rows: Row) -> None:
        """Rows of one key go into one shard, so that a kill leaves all of them or none."""
        self._rows += [{"key": key, "stamp": digest, **row} for row in rows]
        for value in (value for row in rows for value in row.values()):
            self._bytes += sum(map(len, value)) if isinstance(value, list) else getattr(value, "nbytes", 8)
        if len(self._rows) >= self._max_rows or self._bytes >= _SHARD_BYTES or time.monotonic() > self._deadline:
            self.close()

    def close(self) -> None:
        """Flushes the buffered rows to a shard. More may be added afterwards."""
        rows = self._rows
        self._start_shard()
        if rows:
            table = pa.table({name: to_column([row[name] for row in rows]) for name in rows[0]})
            _write(_new_shard_path(self._folder), table, self._by_row)


def _keys_in(shard: Path) -> pa.Array:
    return pa.array([row_id.key for row_id in read_ids(shard)], pa.large_string())


def open_table(folder: Path) -> ShardReader:
    return RemoteShardReader(folder) if is_url(folder) else ShardReader(folder)


class ShardReader:
    """Reads rows by key. The keys are in Arrow and NumPy arrays, so forked workers share their memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = shards_in(folder)
        parts = list(self._keys_by_shard())
        self.keys = pa.concat_arrays([pa.array([], pa.large_string()), *parts])
        self._starts = np.cumsum([0, *map(len, parts)])
        self._order = pc.sort_indices(self.keys).to_numpy()
        self._open_files: OrderedDict[int, pq.ParquetFile] = OrderedDict()

    def _keys_by_shard(self) -> Iterator[pa.Array]:
        return map(_keys_in, self._paths)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open_files": OrderedDict()}

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rank: int) -> str:
        """The keys in ascending order. Arrow sorts by UTF-8 bytes and Python by code points, which is the same."""
        return self.keys[int(self._order[rank])].as_py()

    def read(self, key: str, columns: Sequence[str]) -> Row | None:
        """None if there is no such row."""
        rank = bisect.bisect_left(self, key)
        if rank == len(self) or self[rank] != key:
            return None
        index = int(self._order[rank])
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        try:
            group = self._file(shard).read_row_group(index - int(self._starts[shard]), ["key", *columns], False)
            row = {name: from_cell(group[name]) for name in ("key", *columns)}
        except (*_UNREADABLE, IndexError) as error:
            raise DamagedShardError(self._paths[shard], first_line(error)) from None
        if row.pop("key") != key:
            raise StorageError(f"{self._paths[shard]} changed while it was being read. Run the command again.")
        return row

    def _file(self, shard: int) -> pq.ParquetFile:
        if shard not in self._open_files:
            if len(self._open_files) >= _MAX_OPEN_FILES:
                self._open_files.popitem(last=False)[1].close()
            self._open_files[shard] = open_parquet(self._paths[shard])
        self._open_files.move_to_end(shard)
        return self._open_files[shard]


class RemoteShardReader(ShardReader):
    """Several threads may read at once. A table that fits the cache is fetched by shards, and any other by rows."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._objects = [Object.at(str(path)) for path in self._paths]
        self._fetches_whole = cache.fits(shard.status.size for shard in self._objects)

    def _keys_by_shard(self) -> Iterator[pa.Array]:
        return map_in_threads(_keys_in, self._paths, "opening shards", IN_FLIGHT)

    def _file(self, shard: int) -> pq.ParquetFile:
        remote = self._objects[shard]
        return parquet_in(remote.open_copy() if self._fetches_whole else remote.open_windows(), _footer_of(remote))


@lru_cache(maxsize=_MAX_OPEN_FILES)
def _footer_of(shard: Object) -> pq.FileMetaData:
    return parquet_in(shard.open_windows()).metadata
