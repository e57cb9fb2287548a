"""FAISS, for large indexes: inverted lists of 8-bit vectors, trained on the index's own."""

from __future__ import annotations

import math
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.names import native_path
from freezeframe.core.optional import require

_SAMPLES_A_LIST, _PROBED, _ADDED_AT_ONCE = 40, 24, 1 << 16


def _faiss() -> Any:
    require("faiss", "An index with FAISS (unless you pass --exact)", "faiss-cpu")
    return import_module("faiss")


def build(vectors: np.ndarray) -> Any:
    faiss, (count, width) = _faiss(), vectors.shape
    lists = max(1, min(math.isqrt(count), count // _SAMPLES_A_LIST))
    index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1  # Or it would remark on a tiny library.
    index.train(vectors[np.sort(np.random.default_rng(0).permutation(count)[: max(lists * _SAMPLES_A_LIST, 10_000)])])
    for start in range(0, count, _ADDED_AT_ONCE):
        index.add(np.array(vectors[start : start + _ADDED_AT_ONCE]))
    index.nprobe = min(lists, _PROBED)
    return index


def candidates(index: Any, query: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, in the order in which they lie."""
    rows = index.search(query[None], count)[1][0]
    return np.sort(rows[rows >= 0])


def save(index: Any, path: Path) -> None:
    try:
        with native_path(path) as name:
            _faiss().write_index(index, name)
    except RuntimeError as error:  # It wraps the system's errors, a full disk among them.
        raise StorageError(f"Cannot write {path}: {first_line(error)}") from None


def load(path: Path) -> Any:
    try:
        with native_path(path) as name:
            return _faiss().read_index(name)
    except RuntimeError as error:
        raise StorageError(f"{path} is damaged ({first_line(error)}). Delete its folder, and index again.") from None
