"""An index's vectors as one array that opens at once. It is a cache of the Parquet shards, made again from them."""

from __future__ import annotations

import hashlib
import json
import math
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

WINDOW = np.dtype([("file", "<i4"), ("start", "<f8"), ("end", "<f8"), ("popularity", "<f4")])


@dataclass
class Lookup:
    files: list[str]  # Paths under the library.
    windows: np.ndarray  # (N,) of WINDOW. A file's are consecutive, and in order of time.
    vectors: np.ndarray  # (N, E)
    faiss: Any = None
    features: np.ndarray | None = None  # float16 (N, parts * E), for the reranker, if they were kept.

    def __post_init__(self) -> None:
        hubs = self.windows["popularity"]
        self._offsets = hubs - hubs.mean() if len(hubs) else hubs  # Centred, so that scores still read as cosines.

    def rows_of(self, file: int) -> slice:
        return slice(*self._first_rows[file : file + 2])

    def duration_of(self, file: int) -> float:
        return float(self.windows["end"][self._first_rows[file + 1] - 1])

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.searchsorted(self.windows["file"], np.arange(len(self.files) + 1))

    def top(
        self, query: np.ndarray, count: int, rescored: bool, files: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best `count` windows for a unit vector (E,), best first, and their scores.

        `files` (F,) is true for those whose windows may be chosen. FAISS's proposals might all lie in other files, so
        it is then left aside.
        """
        if files is not None:
            rows = np.flatnonzero(files[self.windows["file"]])
            few = len(rows) < len(self.windows) // 8  # Taking the vectors out copies them.
            scores = self.vectors[rows] @ query if few else (self.vectors @ query)[rows]
        elif self.faiss is not None:  # It only proposes. The scores, and so the order, come from the real vectors.
            rows = faiss_candidates(self.faiss, query, 4 * count)
            scores = self.vectors[rows] @ query
        else:
            rows = None
            scores = self.vectors @ query
        if rescored:
            scores -= self._offsets if rows is None else self._offsets[rows]
        best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
        best = best[np.lexsort((best, -scores[best]))]
        return best if rows is None else rows[best], scores[best]


def _source(index: Path) -> list[str]:
    return [f"{path.name} {stamp_of(path)}" for path in shards_in(index / WINDOWS)]


def _presence(listing: Listing | None) -> str | None:
    """Changes when a file comes, goes or is edited."""
    if listing is None:
        return None
    present = [(key, file.fingerprint) for key, file in listing.items() if file.state]
    return hashlib.sha256(json.dumps(present).encode()).hexdigest()


def _is_current(label: Label, listing: Listing | None) -> bool:
    """Whether those windows are of a file that is there now. Version 1 kept no others."""
    if listing is None:
        return True
    file = listing.get(label.key)
    if file is None or not file.state:
        return False
    # A file that cannot be opened just now is taken to be as it was.
    return label.stamp in (file.fingerprint, file.size_and_time) or not file.fingerprint


def _parts(index: Path, listing: Listing | None, files: dict[str, int]) -> Iterator[list[np.ndarray]]:
    """Each shard's current windows, vectors and any features. It numbers their `files` as it goes."""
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
        yield [windows, *(_values(column).reshape(len(table), -1) for column in columns)]


def _values(column: pa.Array) -> np.ndarray:
    return _values(column.flatten()) if pa.types.is_list(column.type) else column.to_numpy(zero_copy_only=False)


def _current(index: Path, listing: Listing | None) -> dict[str, Any] | None:
    try:
        about = json.loads((index / LOOKUP / "about.json").read_text())
        whole = is_sealed(about) and all(
            (index / LOOKUP / name).stat().st_size == size for name, size in about["sizes"].items()
        )
        current = about["source"] == _source(index) and about.get("presence") == _presence(listing)
        return about if whole and current else None
    except (OSError, ValueError, KeyError):
        return None


def _mapped(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    vectors = np.memmap(folder / "vectors.bin", "<f4", "r").reshape(count, -1)
    return np.fromfile(folder / "windows.bin", WINDOW), np.asarray(vectors)


def refresh(index: Path, with_faiss: bool) -> int:
    """Brings the cache up to date, a shard at a time, and says how many windows there are."""
    listing = read_listing(index)
    about = _current(index, listing)
    if about is not None and ("vectors.faiss" in about["sizes"]) == with_faiss:
        return about["count"]
    files: dict[str, int] = {}
    count = 0
    with replacing(index / LOOKUP) as draft:
        draft.mkdir()
        for arrays in _parts(index, listing, files):
            for name, array in zip(("windows", "vectors", "features"), arrays):
                with (draft / f"{name}.bin").open("ab") as file:
                    file.write(array.data)
            count += len(arrays[0])
        if with_faiss and count:
            save_faiss(build_faiss(_mapped(draft, count)[1]), draft / "vectors.faiss")
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        about = {
            "source": _source(index),
            "presence": _presence(listing),
            "count": count,
            "sizes": sizes,
            "files": list(files),
        }
        (draft / "about.json").write_text(json.dumps(sealed(about)))
    return count


def load(index: Path, listing: Listing | None, exact: bool) -> Lookup:
    about, folder = _current(index, listing), index / LOOKUP
    if about is not None and about["count"]:
        faiss = None if exact or "vectors.faiss" not in about["sizes"] else load_faiss(folder / "vectors.faiss")
        kept = "features.bin" in about["sizes"]
        features = np.memmap(folder / "features.bin", "<f2", "r").reshape(about["count"], -1) if kept else None
        return Lookup(about["files"], *_mapped(folder, about["count"]), faiss, features)
    files: dict[str, int] = {}
    parts = list(_parts(index, listing, files))
    if not parts:
        return Lookup([], np.empty(0, WINDOW), np.empty((0, 0), np.float32))
    logger.warning(
        f"reading {index} from its Parquet files, which is slow. Run `freezeframe index` again to mend its cache."
    )
    windows, vectors, *rest = (np.concatenate(column) for column in zip(*parts))
    return Lookup(list(files), windows, vectors, None, *rest)


_SAMPLES_A_LIST, _PROBED, _ADDED_AT_ONCE = 40, 24, 1 << 16


def _faiss() -> Any:
    require("faiss", "An index with FAISS (unless you pass --exact)", "faiss-cpu")
    return import_module("faiss")


def build_faiss(vectors: np.ndarray) -> Any:
    faiss, (count, width) = _faiss(), vectors.shape
    lists = max(1, min(math.isqrt(count), count // _SAMPLES_A_LIST))
    index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1  # Or it would remark on a tiny library.
    index.train(vectors[np.sort(np.random.default_rng(0).permutation(count)[: max(lists * _SAMPLES_A_LIST, 10_000)])])
    for start in range(0, count, _ADDED_AT_ONCE):
        index.add(np.array(vectors[start : start + _ADDED_AT_ONCE]))
    index.nprobe = min(lists, _PROBED)
    return index


def faiss_candidates(index: Any, query: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, in the order in which they lie."""
    rows = index.search(query[None], count)[1][0]
    return np.sort(rows[rows >= 0])


def save_faiss(index: Any, path: Path) -> None:
    try:
        with native_path(path) as name:
            _faiss().write_index(index, name)
    except RuntimeError as error:  # It wraps the system's errors, a full disk among them.
        raise StorageError(f"Cannot write {path}: {first_line(error)}") from None


def load_faiss(path: Path) -> Any:
    try:
        with native_path(path) as name:
            return _faiss().read_index(name)
    except RuntimeError as error:
        raise StorageError(f"{path} is damaged ({first_line(error)}). Delete its folder, and index again.") from None
