"""Opening and writing Parquet files, whatever their paths look like."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from freezeframe.core.files import replacing
from freezeframe.core.names import native_path


def open_parquet(path: Path) -> pq.ParquetFile:
    """A file whose pages are compared with their checksums, if they have any, as they are read."""
    with native_path(path) as name:
        return pq.ParquetFile(name, pre_buffer=False, page_checksum_verification=True)


def read_parquet(path: Path) -> pa.Table:
    with open_parquet(path) as file:
        return file.read(use_threads=False)


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """The file takes its place only once it is whole."""
    with replacing(path) as draft, native_path(draft) as name, pq.ParquetWriter(name, schema, **options) as writer:
        yield writer


def write_parquet(path: Path, table: pa.Table) -> None:
    with parquet_writer(path, table.schema, write_page_checksum=True) as writer:
        writer.write_table(table)
