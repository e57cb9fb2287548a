"""A store as a dataset: its frames replace a decoder's, and its precomputed features a backbone's."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError, MediaError, StorageError, reported_as, some_of
from freezeframe.core.paths import escape_name
from freezeframe.core.probes import UNKNOWN
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.catalogue import Catalogue, is_in, strings, without_times
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.media.frames import decode_jpegs, segments_of
from freezeframe.media.reading import Reader
from freezeframe.storage.listing import Listing, read_listing
from freezeframe.storage.manifest import SPLITS, Manifest, is_store, read_splits
from freezeframe.storage.parquet import Row, open_parquet, read_parquet
from freezeframe.storage.shards import open_table, shards_in

CAPTIONS = "captions.parquet"
# Features are so small that finding one takes longer than training on it, so they are cached.
_CACHE_BYTES = 128 << 20


def read_captions(folder: Path) -> pa.Table:
    with reported_as(StorageError, f"{folder / CAPTIONS} is missing or damaged", OSError, KeyError, pa.ArrowException):
        table = read_parquet(folder / CAPTIONS)
        table.select(["video", "caption"]).validate(full=True)
    return table


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_remote = is_url(folder)
        self.manifest = Manifest.read(folder)
        if not self.manifest.complete:
            raise StorageError(f"The store {folder} was not finished. Run `freezeframe preprocess` again.")
        self.signatures = self.manifest.signatures
        self._tables = {name: open_table(folder / name) for name in self.signatures}
        self._animations = set(self.manifest.animations)
        self._cache: dict[tuple[str, str, str], np.ndarray] = {}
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
        catalogue = catalogue.with_optional(dict(zip(table.column_names, table.columns)))
        return catalogue.restored(manifest.queries, manifest.standard_size, manifest.lost)

    def row(self, table: str, key: str, columns: Sequence[str]) -> Row:
        """Raises MediaError for what was rejected when the store was filled."""
        if (reason := self.manifest.rejected.get(table, {}).get(escape_name(key))) is not None:
            raise MediaError(key, reason)
        row = self._tables[table].read(escape_name(key), columns)
        if row is None:
            raise StorageError(f"{self.folder / table} has no row for {key!r}. Run `freezeframe preprocess` again.")
        return row

    def require_rows(self, table: str, column: str, catalogue: Catalogue) -> bool:
        """Checks that the column covers the catalogue. Returns whether its keys are captions, and not clips."""
        if table not in self._tables:
            raise DataError(f"The store {self.folder} has no table '{table}'. It has: {', '.join(self._tables)}.")
        rejected = strings(list(self.manifest.rejected.get(table, {})))
        keys = pa.concat_arrays([self._tables[table].keys, rejected])
        is_by_caption = bool(is_in(catalogue.captions, keys).any())
        wanted = catalogue.captions if is_by_caption else catalogue.paths
        if len(absent := wanted.filter(~is_in(wanted, keys))):
            raise DataError(f"{self.folder / table} has no row for {some_of(absent, 3)}. Fill it from this data.")
        for shard in shards_in(self.folder / table)[:1]:
            with open_parquet(shard) as file:
                columns = file.schema_arrow.names[2:]  # They follow the key and its file's hash.
            if column not in columns:
                raise DataError(f"{self.folder / table} has no column '{column}'. It has: {', '.join(columns)}.")
        return is_by_caption

    def cell(self, table: str, key: str, column: str) -> np.ndarray:
        value = self._cache.get((table, key, column))
        if value is None:
            value = np.array(self.row(table, key, [column])[column])
            if self._cached_bytes < _CACHE_BYTES:
                self._cache[table, key, column] = value
                self._cached_bytes += value.nbytes
        return value

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """The stored frames nearest to `positions`. A store of features has none, and reads the file itself."""
        if "frames" not in self._tables:
            return Reader().read(path, positions, short_side)
        jpegs = self.row("frames", path, ["jpeg"])["jpeg"]
        return decode_jpegs([jpegs[number] for number in segments_of(positions, len(jpegs))], short_side)

    def fetch_frames(self, path: str) -> None:
        """Brings what `read` will need into the cache."""
        if self.is_remote and "frames" in self._tables:
            self.row("frames", path, ["jpeg"])

    def fingerprint(self, path: str) -> str:
        """Of the content that a clip's rows came from; empty if that is not recorded."""
        listed = self._listing.get(escape_name(path))
        return listed.fingerprint if listed else ""

    def probes(self, files: pa.Array) -> np.ndarray:
        """uint64 (len(files),): those of the files that filled it. Versions 1 and 2 recorded none."""
        table = read_captions(self.folder)
        if "probe" not in table.column_names:
            return np.full(len(files), UNKNOWN, np.uint64)
        rows = pc.index_in(files, value_set=without_times(strings(table["video"])))
        return table["probe"].take(rows).fill_null(UNKNOWN).to_numpy()

    @cached_property
    def _listing(self) -> Listing:
        return read_listing(self.folder) or {}

    def is_animation(self, path: str) -> bool:
        return escape_name(path) in self._animations

    def verify(self, path: str) -> None:
        for table in self._tables.keys() & {"frames", "vision", "audio"}:
            self.row(table, path, [])


def store_of(catalogue: Catalogue, video: int) -> Store:
    store = catalogue.source(video)
    assert isinstance(store, Store), "callers check what a catalogue's stores hold first"
    return store


def holds_stores(folder: Path) -> bool:
    return is_store(folder) or (folder / SPLITS).is_file()


@register_dataset("store", detect=holds_stores, options=[])
def open_store(source: Source, split: Split) -> Catalogue | None:
    """What `freezeframe preprocess` wrote: one store, or a folder of `train`, `val` and `test` stores."""
    root = user_path(source.path)
    # One store is all of a piece, and answers to its folder's name only if that split is asked for.
    is_this_store = is_store(root) and (split == "train" or root.name == split == source.split)
    if is_this_store or split in read_splits(root):
        return Store(root if is_this_store else root / split).catalogue()
    if split == source.split == "val":
        raise DataError(
            f"{source.path} has no store of a validation set. A run's hold-out lies among its training clips, and "
            "the run's splits.parquet lists it: give that as the data."
        )
    return None
