"""Opening and writing Parquet files, and converting a row's values to and from Arrow."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Dict, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freezeframe.core.files import replacing
from freezeframe.core.paths import native_path
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.urls import is_url

Row = Dict[str, Any]  # Its values are NumPy arrays, lists of bytes, or plain scalars.


def open_parquet(path: Path) -> pq.ParquetFile:
    """Page checksums, if the file has any, are verified as it is read."""
    if is_url(path):
        return parquet_in(Object.at(str(path)).open_windows())
    with native_path(path) as name:
        return parquet_in(name)


def parquet_in(source: str | BinaryIO, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, page_checksum_verification=True)


def read_parquet(path: Path) -> pa.Table:
    with open_parquet(path) as file:
        return file.read(use_threads=False)


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """Writes atomically: the file appears at `path` only once it is complete."""
    with replacing(path) as draft, native_path(draft) as name, pq.ParquetWriter(name, schema, **options) as writer:
        yield writer


def write_parquet(path: Path, table: pa.Table) -> None:
    with parquet_writer(path, table.schema, write_page_checksum=True) as writer:
        writer.write_table(table)


def to_column(values: Sequence[Any]) -> pa.Array:
    """One value from each row -> a column. Arrays may differ in shape, and become one level of lists per axis."""
    if not isinstance(values[0], np.ndarray):
        return pa.array(values, pa.list_(pa.binary()) if isinstance(values[0], list) else None)
    column = pa.array(np.concatenate([value.ravel() for value in values]))
    for axis in reversed(range(values[0].ndim)):
        lengths = [np.full(int(np.prod(value.shape[:axis])), value.shape[axis]) for value in values]
        column = pa.ListArray.from_arrays(np.cumsum(np.concatenate([[0], *lengths])).astype(np.int32), column)
    return column


def from_cell(column: pa.ChunkedArray) -> Any:
    """The inverse of `to_column`, for a column of one row. Bytes are returned as zero-copy Arrow buffers."""
    array = column.chunk(0)
    if not pa.types.is_list(array.type):
        return array[0].as_py()
    shape = []
    while pa.types.is_list(array.type):
        shape.append(len(array[0]) if len(array) else 0)
        array = array.flatten()
    if pa.types.is_binary(array.type):
        return [item.as_buffer() for item in array]
    return array.to_numpy(zero_copy_only=False).reshape(shape)
