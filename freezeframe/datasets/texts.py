"""Millions of strings in Arrow, which forked workers share: as Python's, each worker would copy them."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError

CHUNK = 4096


def strings(values: Any) -> pa.Array:
    """A list or any Arrow column as one array."""
    if isinstance(values, pa.ChunkedArray):
        values = values.cast(pa.large_string()).combine_chunks()
    if isinstance(values, pa.Array):
        return values.cast(pa.large_string())
    try:
        return pa.array(values, pa.large_string())
    except UnicodeEncodeError as error:
        row = list(values).index(error.object) + 1
        raise DataError(f"Row {row}, {error.object!r:.200}, is not valid Unicode; mend the text.") from None


def texts_of(column: pa.Array) -> Iterator[str]:
    for start in range(0, len(column), CHUNK):
        yield from column[start : start + CHUNK].to_numpy(zero_copy_only=False)


def file_names(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, "^.*/", "")


class TextBuffer:
    """An array that grows in place. Joining chunks at the end would need its memory twice."""

    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), bytearray(8)

    def extend(self, chunk: pa.Array) -> None:
        _, offsets, data = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
        self._offsets += (bounds[1:] - bounds[0] + len(self._data)).tobytes()
        self._data += memoryview(data)[bounds[0] : bounds[-1]]

    def finish(self) -> pa.Array:
        buffers = pa.py_buffer(self._offsets), pa.py_buffer(self._data)
        return pa.LargeStringArray.from_buffers(len(self._offsets) // 8 - 1, *buffers)


def collected(texts: Iterable[str]) -> pa.Array:
    buffer, remaining = TextBuffer(), iter(texts)
    while chunk := list(islice(remaining, CHUNK)):
        buffer.extend(strings(chunk))
    return buffer.finish()


def numbered(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts, in order of appearance, and each row's number among them."""
    hashes = np.sort(np.fromiter(map(hash, texts_of(column)), np.int64, len(column)))
    if (hashes[1:] != hashes[:-1]).all():  # Arrow's dictionary would take three times the column's memory.
        return column, np.arange(len(column))
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
