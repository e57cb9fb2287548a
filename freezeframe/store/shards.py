"""A table as a folder of Parquet shards, in which any row can be read by its key.

Each row is a row group of its own, because a row group is the least that Parquet can read. A shard's keys and stamps
are repeated in its footer, so opening a table reads no rows.
"""

from __future__ import annotations

import json
import os
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.files import replacing
from freezeframe.store.cells import Row, from_cell, size_of, to_column

# A shard is held in memory until it is written, so these bound both memory and what a kill can lose.
SHARD_ROWS, _SHARD_BYTES, _SHARD_SECONDS = 512, 32 << 20, 60.0
_OPEN_FILES = 64
_INDEX = b"freezeframe.index"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, pa.ArrowException)


class DamagedShardError(StorageError):
    """Its arguments are the path and the cause, so that it can be pickled out of a worker."""

    def __str__(self) -> str:
        return "{} is damaged ({}). Delete it, and run the command that made it again.".format(*self.args)


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.parquet"))


def read_index(path: Path) -> tuple[list[str], list[str]]:
    """A shard's keys and stamps. A stamp changes whenever what the row was made from does."""
    try:
        keys, stamps = json.loads(pq.read_metadata(path).metadata[_INDEX])
    except _UNREADABLE as error:
        raise DamagedShardError(path, first_line(error)) from None
    return keys, stamps


def _write(path: Path, table: pa.Table, by_row: bool) -> None:
    index = json.dumps([table["key"].to_pylist(), table["stamp"].to_pylist()])
    # Frames and floats hardly compress, and the checksums keep a damaged row from being misread.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with replacing(path) as draft, pq.ParquetWriter(draft, table.schema, store_schema=False, **options) as file:
        file.write_table(table, row_group_size=1 if by_row else len(table))
        file.add_key_value_metadata({_INDEX: index})


def rekey(path: Path, changes: Mapping[str, str | None]) -> None:
    """Rewrites a shard with new keys for some rows; None drops them."""
    before = read_index(path)[0]
    keys = pa.array([changes.get(key, key) for key in before], pa.string())
    if keys.null_count == len(keys):
        path.unlink()
    elif keys.to_pylist() != before:
        try:
            table = pq.read_table(path, page_checksum_verification=True)
        except _UNREADABLE as error:
            raise DamagedShardError(path, first_line(error)) from None
        _write(
            path, table.set_column(0, "key", keys).filter(keys.is_valid()), pq.read_metadata(path).num_row_groups > 1
        )


class ShardWriter:
    """Adds shards to a table. Any number of writers may share a folder."""

    def __init__(self, folder: Path, by_row: bool = True) -> None:
        """A table that is only ever read whole need not be written `by_row`."""
        self._folder, self._by_row = folder, by_row
        self._rows: list[Row] = []
        self._bytes, self._since = 0, time.monotonic()

    def add(self, key: str, stamp: str, *rows: Row) -> None:
        """Rows of one key go into one shard, so that a kill leaves all of them or none."""
        self._rows += [{"key": key, "stamp": stamp, **row} for row in rows]
        self._bytes += sum(map(size_of, rows))
        late = time.monotonic() - self._since > _SHARD_SECONDS
        if len(self._rows) >= SHARD_ROWS * (1 if self._by_row else 16) or self._bytes >= _SHARD_BYTES or late:
            self.close()

    def close(self) -> None:
        """Writes what is held."""
        rows, self._rows, self._bytes, self._since = self._rows, [], 0, time.monotonic()
        if rows:
            table = pa.table({name: to_column([row[name] for row in rows]) for name in rows[0]})
            _write(self._folder / f"part-{time.time_ns():016x}-{os.urandom(4).hex()}.parquet", table, self._by_row)


class ShardReader:
    """Rows by key. The index is in Arrow and NumPy, so forked workers share it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._paths = folder, shards_in(folder)
        parts = [pa.array(read_index(path)[0], pa.large_string()) for path in self._paths]
        self.keys = pa.concat_arrays([pa.array([], pa.large_string()), *parts])
        self._starts = np.cumsum([0, *map(len, parts)])
        self._order = pc.sort_indices(self.keys).to_numpy()
        self._open: OrderedDict[int, pq.ParquetFile] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": OrderedDict()}

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, key: str, columns: Sequence[str]) -> Row | None:
        """None if there is no such row."""
        number = self._find(key)
        if number is None:
            return None
        shard = int(np.searchsorted(self._starts, number, side="right")) - 1
        try:
            group = self._file(shard).read_row_group(number - int(self._starts[shard]), ["key", *columns], False)
            row = {name: from_cell(group[name]) for name in ("key", *columns)}
        except (*_UNREADABLE, IndexError) as error:
            raise DamagedShardError(self._paths[shard], first_line(error)) from None
        if row.pop("key") != key:
            raise StorageError(f"{self._paths[shard]} changed while it was being read. Run the command again.")
        return row

    def _find(self, key: str) -> int | None:
        low, high = 0, len(self)
        while low < high:  # Code points sort as UTF-8's bytes do.
            middle = (low + high) // 2
            number = int(self._order[middle])
            found = self.keys[number].as_py()
            if found == key:
                return number
            low, high = (middle + 1, high) if found < key else (low, middle)
        return None

    def _file(self, shard: int) -> pq.ParquetFile:
        if shard not in self._open:
            if len(self._open) >= _OPEN_FILES:
                self._open.popitem(last=False)[1].close()
            self._open[shard] = pq.ParquetFile(self._paths[shard], pre_buffer=False, page_checksum_verification=True)
        self._open.move_to_end(shard)
        return self._open[shard]


def stamps_in(folder: Path, on_damage: Callable[[Path], None]) -> Iterator[tuple[str, str]]:
    for path in shards_in(folder):
        try:
            yield from zip(*read_index(path))
        except DamagedShardError:
            on_damage(path)
