"""From a query to the best windows: nearest neighbour search, exact or with FAISS.

The search runs over a memory-mapped cache of an index's Parquet shards.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import pyarrow as pa

from freezeframe.core.console import logger
from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import stamp_of
from freezeframe.core.paths import native_path
from freezeframe.core.plugins import require
from freezeframe.core.serialization import is_sealed, sealed
from freezeframe.inference.moments import Moment, Timeline, temporal_nms
from freezeframe.search.manifest import LOOKUP, WINDOWS
from freezeframe.store.manifest import Listing, read_listing
from freezeframe.store.shards import Label, read_shard, shards_in

# `popularity` is the stored name of a window's hubness, which QB-Norm subtracts from its scores.
WINDOW = np.dtype([("file", "<i4"), ("start", "<f8"), ("end", "<f8"), ("popularity", "<f4")])
_TRAINING_VECTORS_PER_LIST = 40
_NPROBE = 24
_ADD_BATCH_SIZE = 1 << 16
MAX_MOMENTS_PER_FILE = 3
_MIN_WINDOWS_FOR_OWN_BACKGROUND = 32
_BACKGROUND_SAMPLE = 256


@dataclass
class Lookup:
    files: list[str]  # Paths under the library.
    windows: np.ndarray  # (N,) of WINDOW. A file's are consecutive, and in order of time.
    vectors: np.ndarray  # (N, E)
    ann_index: Any = None
    features: np.ndarray | None = None  # float16 (N, tokens * E), for the reranker, if they were stored.

    def __post_init__(self) -> None:
        hubness = self.windows["popularity"]
        # It is centred so that scores after QB-Norm stay in the range of cosine similarities.
        self._hubness = hubness - hubness.mean() if len(hubness) else hubness

    def rows_of(self, file: int) -> slice:
        return slice(*self._first_rows[file : file + 2])

    def duration_of(self, file: int) -> float:
        return float(self.windows["end"][self._first_rows[file + 1] - 1])

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.searchsorted(self.windows["file"], np.arange(len(self.files) + 1))

    def top(
        self, query: np.ndarray, count: int, qb_norm: bool, files: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows and scores, best first, of the top `count` windows for an L2-normalised query (E,).

        `qb_norm` applies QB-Norm. `files`, bool (F,), limits the search to some files. FAISS is then not used, since
        its candidates might all be in other files.
        """
        if files is not None:
            rows = np.flatnonzero(files[self.windows["file"]])
            # Gathering the vectors copies them, which is faster than scoring them all only if they are few.
            are_few = len(rows) < len(self.windows) // 8
            scores = self.vectors[rows] @ query if are_few else (self.vectors @ query)[rows]
        elif self.ann_index is not None:
            # FAISS only proposes candidates. Their scores, and so their order, come from the exact vectors.
            candidates = self.ann_index.search(query[None], 4 * count)[1][0]
            rows = np.sort(candidates[candidates >= 0])
            scores = self.vectors[rows] @ query
        else:
            rows = None
            scores = self.vectors @ query
        if qb_norm:
            scores -= self._hubness if rows is None else self._hubness[rows]
        best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
        best = best[np.lexsort((best, -scores[best]))]
        return best if rows is None else rows[best], scores[best]

    def moments(self, query: np.ndarray, qb_norm: bool, rows: np.ndarray, scores: np.ndarray) -> list[Moment]:
        """The moments around those windows, which come best first."""

        def scores_of(own: slice) -> np.ndarray:
            return self.vectors[own] @ query - (self._hubness[own] if qb_norm else 0)

        sample = slice(None, None, len(self.windows) // _BACKGROUND_SAMPLE + 1)
        in_library = float(np.median(scores_of(sample)))

        def timeline_of(file: int) -> Timeline:
            own = self.rows_of(file)
            windows, own_scores = self.windows[own], scores_of(own)
            # A short file may be one scene throughout, and then has no background of its own.
            background = float(np.median(own_scores)) if len(windows) >= _MIN_WINDOWS_FOR_OWN_BACKGROUND else in_library
            return Timeline(windows["start"], windows["end"], own_scores, background)

        files = self.windows["file"][rows]
        peaks = zip(files.tolist(), (rows - self._first_rows[files]).tolist(), scores.tolist())
        return temporal_nms(peaks, timeline_of)


def refresh(index: Path, with_faiss: bool) -> int:
    """Rebuilds the cache if it is stale, a shard at a time, and returns the number of windows."""
    listing = read_listing(index)
    cache_key = _cache_key(index, listing)
    about = _read_about(index, cache_key)
    if about is not None and ("vectors.faiss" in about["sizes"]) == with_faiss:
        return about["count"]
    files: dict[str, int] = {}
    count = 0
    with replacing(index / LOOKUP) as draft:
        draft.mkdir()
        for arrays in _read_shards(index, listing, files):
            for name, array in zip(("windows", "vectors", "features"), arrays):
                with (draft / f"{name}.bin").open("ab") as file:
                    file.write(array.data)
            count += len(arrays[0])
        if with_faiss and count:
            _save_faiss(build_faiss(_map(draft / "vectors.bin", "<f4", count)), draft / "vectors.faiss")
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        about = {**cache_key, "count": count, "sizes": sizes, "files": list(files)}
        (draft / "about.json").write_text(json.dumps(sealed(about)))
    return count


def load(index: Path, listing: Listing | None, exact: bool) -> Lookup:
    """Opens the cache, or reads the shards if it is stale. `exact` ignores any FAISS index."""
    about = _read_about(index, _cache_key(index, listing))
    if about is not None and about["count"]:
        folder = index / LOOKUP
        windows = np.fromfile(folder / "windows.bin", WINDOW)
        lookup = Lookup(about["files"], windows, _map(folder / "vectors.bin", "<f4", about["count"]))
        if "vectors.faiss" in about["sizes"] and not exact:
            lookup.ann_index = _load_faiss(folder / "vectors.faiss")
        if "features.bin" in about["sizes"]:
            lookup.features = _map(folder / "features.bin", "<f2", about["count"])
        return lookup
    files: dict[str, int] = {}
    shards = list(_read_shards(index, listing, files))
    if not shards:
        return Lookup([], np.empty(0, WINDOW), np.empty((0, 0), np.float32))
    logger.warning(f"reading {index} from its Parquet files, which is slow. Run `freezeframe index` to fix its cache.")
    windows, vectors, *features = (np.concatenate(column) for column in zip(*shards))
    return Lookup(list(files), windows, vectors, None, *features)


def _cache_key(index: Path, listing: Listing | None) -> dict[str, Any]:
    """It changes when a shard does, and when a file of the library appears, disappears or is edited."""
    presence = None
    if listing is not None:
        present = [(key, file.fingerprint) for key, file in listing.items() if file.state]
        presence = hashlib.sha256(json.dumps(present).encode()).hexdigest()
    return {"source": [f"{path.name} {stamp_of(path)}" for path in shards_in(index / WINDOWS)], "presence": presence}


def _read_about(index: Path, cache_key: dict[str, Any]) -> dict[str, Any] | None:
    """The cache's metadata; None if the cache is missing, damaged or stale."""
    folder = index / LOOKUP
    with suppress(OSError, ValueError, KeyError):
        about = json.loads((folder / "about.json").read_text())
        is_current = is_sealed(about) and all(about.get(name) == value for name, value in cache_key.items())
        if is_current and all((folder / name).stat().st_size == size for name, size in about["sizes"].items()):
            return about
    return None


def _map(path: Path, dtype: str, rows: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r").reshape(rows, -1))


def _is_current(label: Label, listing: Listing | None) -> bool:
    """Whether those windows are of a file that is present. Version 1 has no listing, and kept no others."""
    if listing is None:
        return True
    file = listing.get(label.key)
    if file is None or not file.state:
        return False
    # A file that cannot be opened at the moment has no fingerprint, and is assumed to be unchanged.
    return label.stamp in (file.fingerprint, file.size_and_time) or not file.fingerprint


def _read_shards(index: Path, listing: Listing | None, files: dict[str, int]) -> Iterator[list[np.ndarray]]:
    """Each shard's current windows (n,), vectors (n, E) and any features. It adds their files' numbers to `files`."""
    for path in shards_in(index / WINDOWS):
        table, labels = read_shard(path)
        current = {label for label in set(labels) if label.key not in files and _is_current(label, listing)}
        if not current:
            continue
        table = table.filter(pa.array([label in current for label in labels]))
        windows = np.empty(len(table), WINDOW)
        windows["file"] = [files.setdefault(key, len(files)) for key in table["key"].to_pylist()]
        for name in ("start", "end", "popularity"):
            windows[name] = table[name].to_numpy()
        columns = (table[name].combine_chunks() for name in ("embedding", "features") if name in table.column_names)
        yield [windows, *(_flatten(column).reshape(len(table), -1) for column in columns)]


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
        raise StorageError(f"{path} is damaged ({first_line(error)}). Delete its folder, and index again.") from None


def top_moments(moments: list[Moment], count: int) -> tuple[list[Moment], int]:
    """The best `count` moments, with MAX_MOMENTS_PER_FILE from each file unless places would stay empty.

    It also returns how many of them are within that quota.
    """
    per_file: Counter[int] = Counter()
    within_quota, over_quota = [], []
    for moment in moments:
        per_file[moment.file] += 1
        if per_file[moment.file] <= MAX_MOMENTS_PER_FILE:
            within_quota.append(moment)
        else:
            over_quota.append(moment)
    chosen = [*within_quota, *over_quota][:count]
    return sorted(chosen, key=lambda moment: -moment.score), min(len(within_quota), count)
