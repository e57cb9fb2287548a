"""An index's windows as flat arrays: a memory-mapped cache of its Parquet shards, with any FAISS index."""

from __future__ import annotations

import hashlib
import json
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import pyarrow as pa

from freezeframe.core.console import logger
from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.files import remove_drafts, replacing, write_text
from freezeframe.core.fingerprints import size_and_time_of
from freezeframe.core.paths import native_path
from freezeframe.core.plugins import require
from freezeframe.core.records import matches_checksum, with_checksum
from freezeframe.search.manifest import LOOKUP, WINDOWS
from freezeframe.storage.listing import Listing
from freezeframe.storage.shards import RowId, read_shard, shards_in

# `popularity` is the stored name of a window's hubness, which QB-Norm subtracts from its scores.
WINDOW = np.dtype([("file", "<i4"), ("start", "<f8"), ("end", "<f8"), ("popularity", "<f4")])
CUT = np.dtype([("file", "<i4"), ("time", "<f8")])
_ARRAYS = ("windows.bin", "vectors.bin", "cuts.bin", "features.bin")
_FAISS = "vectors.faiss"
_TRAINING_VECTORS_PER_LIST = 40
_NPROBE = 24
_ADD_BATCH_SIZE = 1 << 16


@dataclass
class Lookup:
    files: list[str]  # Paths under the library.
    windows: np.ndarray  # (N,) of WINDOW. A file's are consecutive, and in order of time.
    vectors: np.ndarray  # (N, E)
    ann_index: Any = None
    features: np.ndarray | None = None  # float16 (N, tokens * E), for the reranker, if they were stored.
    cuts: np.ndarray = field(default_factory=lambda: np.empty(0, CUT))  # File by file.

    @cached_property
    def hubness(self) -> np.ndarray:
        """(N,), contiguous."""
        return self.windows["popularity"].copy()

    def row_at(self, file: int, time: float) -> int:
        """The window of a file whose middle is nearest to that time."""
        rows = self.rows_of(file)
        own = self.windows[rows]
        return int(rows.start + np.abs((own["start"] + own["end"]) / 2 - time).argmin())

    def rows_of(self, file: int) -> slice:
        return slice(*self.first_rows[file : file + 2])

    def cuts_of(self, file: int) -> np.ndarray:
        return np.unique(self.cuts["time"][slice(*self._first_cuts[file : file + 2])])

    @cached_property
    def _first_cuts(self) -> np.ndarray:
        return np.searchsorted(self.cuts["file"], np.arange(len(self.files) + 1))

    def duration_of(self, file: int) -> float:
        return float(self.windows["end"][self.first_rows[file + 1] - 1])

    @cached_property
    def first_rows(self) -> np.ndarray:
        """(F + 1,): where each file's windows begin, and the last one's end."""
        return np.searchsorted(self.windows["file"], np.arange(len(self.files) + 1))


def refresh(index: Path, listing: Listing, with_faiss: bool) -> int:
    """Rebuilds the cache if it is stale, a shard at a time, and returns the number of windows."""
    cache_key = _cache_key(index, listing)
    about = _read_about(index, cache_key)
    if about is not None and (_FAISS in about["sizes"]) == with_faiss:
        return about["count"]
    files: dict[str, int] = {}
    count = 0
    folder = index / LOOKUP
    # Files are replaced one by one, since the folder may hold others. Without about.json, none of them is read.
    for name in ("about.json", *_ARRAYS, _FAISS):
        (folder / name).unlink(missing_ok=True)
    remove_drafts(folder)
    drafts: dict[str, Path] = {}
    with ExitStack() as stack:
        for arrays in _read_shards(index, listing, files):
            for name, array in zip(_ARRAYS, arrays):
                if name not in drafts:
                    drafts[name] = stack.enter_context(replacing(folder / name))
                with drafts[name].open("ab") as file:
                    file.write(array.data)
            count += len(arrays[0])
        if with_faiss and count:
            drafts[_FAISS] = stack.enter_context(replacing(folder / _FAISS))
            _save_faiss(build_faiss(_map(drafts["vectors.bin"], "<f4", count)), drafts[_FAISS])
    sizes = {name: (folder / name).stat().st_size for name in drafts}
    about = {**cache_key, "count": count, "sizes": sizes, "files": list(files)}
    write_text(folder / "about.json", json.dumps(with_checksum(about)))
    return count


def load(index: Path, listing: Listing | None, exact: bool) -> Lookup:
    """Opens the cache, or reads the shards if it is stale. `exact` ignores any FAISS index."""
    about = _read_about(index, _cache_key(index, listing))
    if about is not None and about["count"]:
        folder = index / LOOKUP
        windows = np.fromfile(folder / "windows.bin", WINDOW)
        lookup = Lookup(about["files"], windows, _map(folder / "vectors.bin", "<f4", about["count"]))
        if _FAISS in about["sizes"] and not exact:
            lookup.ann_index = _load_faiss(folder / _FAISS)
        if "cuts.bin" in about["sizes"]:
            lookup.cuts = np.fromfile(folder / "cuts.bin", CUT)
        if "features.bin" in about["sizes"]:
            lookup.features = _map(folder / "features.bin", "<f2", about["count"])
        return lookup
    files: dict[str, int] = {}
    shards = list(_read_shards(index, listing, files))
    if not shards:
        return Lookup([], np.empty(0, WINDOW), np.empty((0, 0), np.float32))
    logger.warning(f"reading {index} from its Parquet files, which is slow. Run `freezeframe index` to fix its cache.")
    windows, vectors, cuts, *features = (np.concatenate(column) for column in zip(*shards))
    return Lookup(list(files), windows, vectors, None, features[0] if features else None, cuts)


def _cache_key(index: Path, listing: Listing | None) -> dict[str, Any]:
    """It changes when a shard does, and when a file of the library appears, disappears or is edited."""
    presence = None
    if listing is not None:
        present = [(key, file.best_hash) for key, file in listing.items() if file.state]
        presence = hashlib.sha256(json.dumps(present).encode()).hexdigest()
    source = [f"{path.name} {size_and_time_of(path)}" for path in shards_in(index / WINDOWS)]
    return {"source": source, "presence": presence}


def _read_about(index: Path, cache_key: dict[str, Any]) -> dict[str, Any] | None:
    """The cache's metadata; None if the cache is missing, damaged or stale."""
    folder = index / LOOKUP
    with suppress(OSError, ValueError, KeyError):
        about = json.loads((folder / "about.json").read_text())
        is_current = matches_checksum(about) and all(about.get(name) == value for name, value in cache_key.items())
        if is_current and all((folder / name).stat().st_size == size for name, size in about["sizes"].items()):
            return about
    return None


def _map(path: Path, dtype: str, rows: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r").reshape(rows, -1))


def _is_current(row_id: RowId, listing: Listing | None) -> bool:
    """Whether those windows are of a file that is present. Version 1 has no listing, and kept no others."""
    if listing is None:
        return not row_id.is_replaced
    file = listing.get(row_id.key)
    if file is None or not file.state:
        return False
    # A file that cannot be opened at the moment has no fingerprint, and is assumed to be unchanged.
    return row_id.digest in (file.best_hash, file.fingerprint, file.size_and_time) or not file.fingerprint


def _read_shards(index: Path, listing: Listing | None, files: dict[str, int]) -> Iterator[list[np.ndarray]]:
    """Each shard's current windows (n,), vectors (n, E), cuts and any features. It numbers their files in `files`."""
    for path in shards_in(index / WINDOWS):
        table, row_ids = read_shard(path)
        distinct = set(row_ids)
        current = {row_id for row_id in distinct if row_id.key not in files and _is_current(row_id, listing)}
        if not current:
            continue
        if current != distinct:
            table = table.filter(pa.array([row_id in current for row_id in row_ids]))
        windows = np.empty(len(table), WINDOW)
        windows["file"] = [files.setdefault(row_id.key, len(files)) for row_id in row_ids if row_id in current]
        for name in ("start", "end", "popularity"):
            windows[name] = table[name].to_numpy()
        columns = (table[name].combine_chunks() for name in ("embedding", "features") if name in table.column_names)
        vectors, *features = (_flatten(column).reshape(len(table), -1) for column in columns)
        yield [windows, vectors, _cuts_in(table, windows["file"]), *features]


def _cuts_in(table: pa.Table, file_of_window: np.ndarray) -> np.ndarray:
    if "cuts" not in table.column_names:  # Format versions 1 and 2 have none.
        return np.empty(0, CUT)
    column = table["cuts"].combine_chunks()
    files = np.repeat(file_of_window, column.value_lengths().to_numpy())
    return np.rec.fromarrays([files, _flatten(column)], CUT)


def _flatten(column: pa.Array) -> np.ndarray:
    return _flatten(column.flatten()) if pa.types.is_list(column.type) else column.to_numpy(zero_copy_only=False)


def _faiss() -> Any:
    require("faiss", "An index with FAISS (unless you pass --exact)", "faiss-cpu")
    return import_module("faiss")


def build_faiss(vectors: np.ndarray) -> Any:
    """An inverted file (IVF) index with 8-bit scalar quantisation, from L2-normalised vectors (N, E)."""
    faiss = _faiss()
    count, dim = vectors.shape
    nlist = max(1, min(math.isqrt(count), count // _TRAINING_VECTORS_PER_LIST))
    index = faiss.index_factory(dim, f"IVF{nlist},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1  # Otherwise FAISS prints a warning for a tiny library.
    sample = np.random.default_rng(0).permutation(count)[: max(nlist * _TRAINING_VECTORS_PER_LIST, 10_000)]
    index.train(vectors[np.sort(sample)])
    for start in range(0, count, _ADD_BATCH_SIZE):
        index.add(np.array(vectors[start : start + _ADD_BATCH_SIZE]))
    index.nprobe = min(nlist, _NPROBE)
    return index


def _save_faiss(index: Any, path: Path) -> None:
    try:
        with native_path(path) as name:
            _faiss().write_index(index, name)
    except RuntimeError as error:  # FAISS raises this for errors of the system too, such as a full disk.
        raise StorageError(f"Cannot write {path}: {first_line(error)}") from None


def _load_faiss(path: Path) -> Any:
    try:
        with native_path(path) as name:
            return _faiss().read_index(name)
    except RuntimeError as error:
        raise StorageError(f"{path} is damaged ({first_line(error)}). Delete it, and index again.") from None
