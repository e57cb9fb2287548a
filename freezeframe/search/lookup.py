"""From a query to moments: nearest neighbour search, exact or with FAISS, and temporal non-maximum suppression.

The search runs over a memory-mapped cache of an index's Parquet shards.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter, defaultdict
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
from freezeframe.search.manifest import LOOKUP, WINDOWS
from freezeframe.store.manifest import Listing, read_listing
from freezeframe.store.shards import Label, read_shard, shards_in

# `popularity` is the stored name of a window's hubness, which QB-Norm subtracts from its scores.
WINDOW = np.dtype([("file", "<i4"), ("start", "<f8"), ("end", "<f8"), ("popularity", "<f4")])
_TRAINING_VECTORS_PER_LIST = 40
_NPROBE = 24
_ADD_BATCH_SIZE = 1 << 16
# A window extends a moment if its score is this close to the peak, as a fraction of the peak's lead over the lowest.
_SCORE_TOLERANCE = 0.15
_MAX_MOMENT_WINDOWS = 8  # A moment is at most this many windows long.
MAX_MOMENTS_PER_FILE = 3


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


@dataclass
class Moment:
    file: int
    start: float
    end: float
    score: float
    best: float  # The middle of its best window.
    extent: tuple[float, float]  # Its start and end together with the windows that it suppresses.


def temporal_nms(windows: np.ndarray, scores: np.ndarray) -> list[Moment]:
    """Greedy NMS over windows (N,) of `WINDOW` and their descending scores (N,). Moments come best first.

    A window that touches a moment's extent is suppressed, and extends the moment if it scores nearly as well.
    """
    moments: list[Moment] = []
    # Each file's timeline is divided into cells of one window's length. A cell lists the ranks of the moments that
    # reach into it, so a window is compared only with its neighbours, however many moments its file has.
    cells: dict[tuple[int, int], set[int]] = defaultdict(set)
    cell_lengths: dict[int, float] = {}
    lowest = float(scores[-1]) if len(scores) else 0.0
    for (file, start, end, _), score in zip(windows.tolist(), scores.tolist()):
        length = cell_lengths.setdefault(file, end - start or 1.0)  # A picture's only window has no length.
        touched = [cells[file, cell] for cell in range(int(start // length), int(end // length) + 1)]
        nearby = sorted(set().union(*touched))
        rank = next((n for n in nearby if start <= moments[n].extent[1] and end >= moments[n].extent[0]), len(moments))
        for cell in touched:
            cell.add(rank)
        if rank == len(moments):
            moments.append(Moment(file, start, end, score, round((start + end) / 2, 3), (start, end)))
            continue
        moment = moments[rank]
        moment.extent = (min(start, moment.extent[0]), max(end, moment.extent[1]))
        scores_well = moment.score - score <= _SCORE_TOLERANCE * (moment.score - lowest)
        is_contiguous = start <= moment.end and end >= moment.start
        overlaps_another = any(n != rank and end > moments[n].start and start < moments[n].end for n in nearby)
        fits = max(end, moment.end) - min(start, moment.start) <= _MAX_MOMENT_WINDOWS * (end - start)
        if scores_well and is_contiguous and fits and not overlaps_another:
            moment.start, moment.end = min(start, moment.start), max(end, moment.end)
    return moments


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
