"""An index's vectors as one array that opens at once. It is a cache of the Parquet shards, made again from them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freezeframe.core.console import warn
from freezeframe.core.errors import first_line
from freezeframe.core.files import replacing, stamp_of
from freezeframe.core.versions import is_sealed, sealed
from freezeframe.search import approximate
from freezeframe.search.manifest import WINDOWS
from freezeframe.store.shards import DamagedShardError, shards_in

_FOLDER = "lookup"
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

    def top(self, query: np.ndarray, count: int, rescored: bool) -> tuple[np.ndarray, np.ndarray]:
        """The best `count` windows for a unit vector (E,), best first, and their scores."""
        # FAISS only proposes. The scores, and so the order, come from the real vectors.
        rows: Any = slice(None) if self.faiss is None else approximate.candidates(self.faiss, query, 4 * count)
        scores = self.vectors[rows] @ query - (self._offsets[rows] if rescored else 0)
        best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
        best = best[np.lexsort((best, -scores[best]))]
        return best if self.faiss is None else rows[best], scores[best]


def _source(index: Path) -> list[str]:
    return [f"{path.name} {stamp_of(path)}" for path in shards_in(index / WINDOWS)]


def _parts(index: Path, files: dict[str, int]) -> Iterator[list[np.ndarray]]:
    """Each shard's windows, vectors and any features. It numbers their `files` as it goes."""
    for path in shards_in(index / WINDOWS):
        try:
            table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise DamagedShardError(path, first_line(error)) from None
        windows = np.empty(len(table), WINDOW)
        windows["file"] = [files.setdefault(key, len(files)) for key in table["key"].to_pylist()]
        for name in ("start", "end", "popularity"):
            windows[name] = table[name].to_numpy()
        columns = (table[name].combine_chunks() for name in ("embedding", "features") if name in table.column_names)
        yield [windows, *(_values(column).reshape(len(table), -1) for column in columns)]


def _values(column: pa.Array) -> np.ndarray:
    return _values(column.flatten()) if pa.types.is_list(column.type) else column.to_numpy(zero_copy_only=False)


def _current(index: Path) -> dict[str, Any] | None:
    try:
        about = json.loads((index / _FOLDER / "about.json").read_text())
        whole = is_sealed(about) and all(
            (index / _FOLDER / name).stat().st_size == size for name, size in about["sizes"].items()
        )
        return about if whole and about["source"] == _source(index) else None
    except (OSError, ValueError, KeyError):
        return None


def _mapped(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    vectors = np.memmap(folder / "vectors.bin", "<f4", "r").reshape(count, -1)
    return np.fromfile(folder / "windows.bin", WINDOW), np.asarray(vectors)


def refresh(index: Path, with_faiss: bool) -> int:
    """Brings the cache up to date, a shard at a time, and says how many windows there are."""
    about = _current(index)
    if about is not None and ("vectors.faiss" in about["sizes"]) == with_faiss:
        return about["count"]
    files: dict[str, int] = {}
    count = 0
    with replacing(index / _FOLDER) as draft:
        draft.mkdir()
        for arrays in _parts(index, files):
            for name, array in zip(("windows", "vectors", "features"), arrays):
                with (draft / f"{name}.bin").open("ab") as file:
                    file.write(array.data)
            count += len(arrays[0])
        if with_faiss and count:
            approximate.save(approximate.build(_mapped(draft, count)[1]), draft / "vectors.faiss")
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        about = {"source": _source(index), "count": count, "sizes": sizes, "files": list(files)}
        (draft / "about.json").write_text(json.dumps(sealed(about)))
    return count


def load(index: Path, exact: bool) -> Lookup:
    about, folder = _current(index), index / _FOLDER
    if about is not None and about["count"]:
        faiss = None if exact or "vectors.faiss" not in about["sizes"] else approximate.load(folder / "vectors.faiss")
        kept = "features.bin" in about["sizes"]
        features = np.memmap(folder / "features.bin", "<f2", "r").reshape(about["count"], -1) if kept else None
        return Lookup(about["files"], *_mapped(folder, about["count"]), faiss, features)
    files: dict[str, int] = {}
    parts = list(_parts(index, files))
    if not parts:
        return Lookup([], np.empty(0, WINDOW), np.empty((0, 0), np.float32))
    warn(f"reading {index} from its Parquet files, which is slow. Run `freezeframe index` again to mend its cache.")
    windows, vectors, *rest = (np.concatenate(column) for column in zip(*parts))
    return Lookup(list(files), windows, vectors, None, *rest)
