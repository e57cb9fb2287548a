"""A store as a dataset: its frames replace a decoder's, and its precomputed features a backbone's."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import MediaError, StorageError, first_line
from freezeframe.core.paths import escape_name, expand
from freezeframe.datasets.catalogue import Catalogue, Size, strings
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.media.frames import decode_jpegs, segments_of
from freezeframe.media.reading import Reader
from freezeframe.store.manifest import SPLITS, Manifest, is_store, read_splits
from freezeframe.store.parquet import Row, read_parquet, row_bytes
from freezeframe.store.shards import ShardReader

CAPTIONS = "captions.parquet"
# Features are so small that finding one takes longer than training on it, so they are cached.
_CACHE_BYTES = 128 << 20


def read_captions(folder: Path) -> pa.Table:
    try:
        table = read_parquet(folder / CAPTIONS)
        table.select(["video", "caption"]).validate(full=True)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise StorageError(f"{folder / CAPTIONS} is missing or damaged ({first_line(error)}).") from None
    return table


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        if not self.manifest.complete:
            raise StorageError(f"The store {folder} was not finished. Run `freezeframe preprocess` again.")
        self.signatures = self.manifest.signatures
        self._tables = {name: ShardReader(folder / name) for name in self.signatures}
        self._animations = set(self.manifest.animations)
        self._cache: dict[tuple[str, str, str], Row] = {}
        self._cached_bytes = 0

    def catalogue(self) -> Catalogue:
        """The videos and captions of the data that last filled the store."""
        return self._catalogue_of(read_captions(self.folder))

    def training_sets(self) -> dict[int, Catalogue]:
        """The same by their place in `data.train`, if that listed several sets."""
        table = read_captions(self.folder)
        if "data_set" not in table.column_names:
            return {}
        numbers = pc.unique(table["data_set"]).to_pylist()
        return {number: self._catalogue_of(table.filter(pc.equal(table["data_set"], number))) for number in numbers}

    def _catalogue_of(self, table: pa.Table) -> Catalogue:
        manifest: Any = self.manifest
        catalogue = Catalogue.from_rows(f"{manifest.data} (stored)", table["video"], table["caption"], self)
        standard_size = Size(*manifest.standard_size) if manifest.standard_size else None
        negatives = strings(table["negative"]) if "negative" in table.column_names else None
        return replace(catalogue.with_queries(manifest.queries), standard_size=standard_size, negatives=negatives)

    def row(self, table: str, key: str, columns: Sequence[str]) -> Row:
        """Raises MediaError for what was rejected when the store was filled."""
        if (reason := self.manifest.rejected.get(table, {}).get(escape_name(key))) is not None:
            raise MediaError(key, reason)
        row = self._tables[table].read(escape_name(key), columns)
        if row is None:
            raise StorageError(f"{self.folder / table} has no row for {key!r}. Run `freezeframe preprocess` again.")
        return row

    def _cached(self, table: str, key: str, column: str) -> Any:
        row = self._cache.get((table, key, column))
        if row is None:
            row = {column: np.array(self.row(table, key, [column])[column])}
            if self._cached_bytes < _CACHE_BYTES:
                self._cache[table, key, column] = row
                self._cached_bytes += row_bytes(row)
        return row[column]

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """The stored frames nearest to `positions`. A store of features has none, and reads the file itself."""
        if "frames" not in self._tables:
            return self._files.read(path, positions, short_side)
        jpegs = self.row("frames", path, ["jpeg"])["jpeg"]
        return decode_jpegs([jpegs[number] for number in segments_of(positions, len(jpegs))], short_side)

    def video_features(self, column: str, path: str, positions: Sequence[float]) -> np.ndarray:
        """`vectors` (len(positions), E), or `patches` (len(positions), N, D)."""
        vectors = self._cached("vision", path, column)
        return vectors[segments_of(positions, len(vectors))]

    def text_features(self, column: str, caption: str) -> np.ndarray:
        """`vector` (E,), or `tokens` (L, D)."""
        return self._cached("text", caption, column)

    def audio_features(self, path: str) -> tuple[np.ndarray, bool]:
        """The mean of a clip's audio features (A,), and whether it has any."""
        return self._cached("audio", path, "mean"), bool(self._cached("audio", path, "present"))

    def is_animation(self, path: str) -> bool:
        return escape_name(path) in self._animations

    def verify(self, path: str) -> None:
        for table in self._tables.keys() & {"frames", "vision", "audio"}:
            self.row(table, path, [])

    @cached_property
    def _files(self) -> Reader:
        return Reader()


def store_of(catalogue: Catalogue, video: int) -> Store:
    store = catalogue.source(video)
    assert isinstance(store, Store), "callers check what a catalogue's stores hold first"
    return store


def _holds_stores(folder: Path) -> bool:
    return is_store(folder) or (folder / SPLITS).is_file()


@register_dataset("store", detect=_holds_stores, options=[])
def open_store(source: Source, split: Split) -> Catalogue | None:
    """What `freezeframe preprocess` wrote: one store, or a folder of `train`, `val` and `test` stores."""
    root = expand(source.path)
    folder = root if is_store(root) and split == "train" else root / split
    if folder != root and split not in read_splits(root):
        return None
    return Store(folder).catalogue()
