"""Between a row's values and Arrow. An array becomes nested lists, which pandas and DuckDB read as they are."""

from __future__ import annotations

from typing import Any, Dict, Sequence

import numpy as np
import pyarrow as pa

# Values are NumPy arrays, lists of bytes, or plain scalars.
Row = Dict[str, Any]


def size_of(row: Row) -> int:
    """Roughly, in bytes."""
    return sum(sum(map(len, v)) if isinstance(v, list) else getattr(v, "nbytes", 8) for v in row.values())


def to_column(values: Sequence[Any]) -> pa.Array:
    if not isinstance(values[0], np.ndarray):
        return pa.array(values, pa.list_(pa.binary()) if isinstance(values[0], list) else None)
    column = pa.array(np.concatenate([value.ravel() for value in values]))
    for axis in reversed(range(values[0].ndim)):
        lengths = [np.full(int(np.prod(value.shape[:axis])), value.shape[axis]) for value in values]
        column = pa.ListArray.from_arrays(np.cumsum(np.concatenate([[0], *lengths])).astype(np.int32), column)
    return column


def from_cell(column: pa.ChunkedArray) -> Any:
    """The value of a column of one row. Bytes come as Arrow buffers, uncopied."""
    array, shape = column.chunk(0), []
    if not pa.types.is_list(array.type):
        return array[0].as_py()
    while pa.types.is_list(array.type):
        shape.append(len(array[0]) if len(array) else 0)
        array = array.flatten()
    if pa.types.is_binary(array.type):
        return [item.as_buffer() for item in array]
    return array.to_numpy(zero_copy_only=False).reshape(shape)
