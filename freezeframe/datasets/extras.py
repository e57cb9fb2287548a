"""What a loss asks for beside embeddings: other columns of the caption table, and rows of stores."""

from __future__ import annotations

import math
import zlib
from typing import Any, Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.batch import EXTRA, GivenColumn, Needs, StoreColumn, TableColumn
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import changed_files
from freezeframe.datasets.store import Store, store_of
from freezeframe.storage.manifest import is_store

# By kind: the pattern of a value, and its name in errors. Nine digits fit in an int32, which is an IPU's widest.
_VALUES = {
    float: (r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", "a number"),
    int: (r"[+-]?\d{1,9}([.,]0)?", "a whole number of at most nine digits"),
    bool: (r"true|yes|1|false|no|0", "true, false, yes, no, 1 or 0"),
}
_MAYBE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


class Extras:
    """The values for each row of a catalogue. Making it checks all rows, and reads no clip."""

    def __init__(
        self, needs: Needs, catalogue: Catalogue, to_fill: Collection[str] = (), given: Mapping[str, Any] = {}
    ) -> None:
        """`to_fill` names the tables of a store that the run has yet to fill. It leaves those out.

        `given` has the values of each `GivenColumn`, by row.
        """
        self._needs = needs
        self._values: dict[str, np.ndarray | _StoredRows] = {}
        for name, need in needs.items():
            if isinstance(need, TableColumn):
                self._values[name] = _parse(catalogue, name, need)
            elif isinstance(need, GivenColumn):
                self._values[name] = given[name]
            elif need.store or not to_fill:
                self._values[name] = _StoredRows(catalogue, need)
            elif need.table not in to_fill:
                raise DataError(f"The loss needs '{need.table}', and preprocess.extractors has {some_of(to_fill)}.")

    def load(self, row: int) -> dict[str, np.ndarray]:
        """By their keys in a flat batch. It raises MediaError for a clip that a store rejected."""
        return {EXTRA + name: np.asarray(values[row], self._needs[name].dtype) for name, values in self._values.items()}

    def blank(self) -> dict[str, np.ndarray]:
        return {EXTRA + name: np.zeros(need.shape, need.dtype) for name, need in self._needs.items()}

    def checksums(self) -> Mapping[str, int]:
        """By name. One changes with a column's values, or with the model and settings behind a store's."""
        return {
            name: zlib.crc32(values.tobytes() if isinstance(values, np.ndarray) else values.signature.encode())
            for name, values in self._values.items()
        }


def _parse(catalogue: Catalogue, name: str, need: TableColumn) -> np.ndarray:
    """(C, *need.shape)."""
    is_filled = ~_matches(catalogue.columns[name], "")
    rows, cells = np.flatnonzero(is_filled), catalogue.columns[name].filter(is_filled)

    def refuse(is_bad: np.ndarray, problem: str, rows: np.ndarray) -> None:
        if is_bad.any():
            row = int(rows[is_bad.argmax()])
            cell, clip = catalogue.columns[name][row].as_py(), catalogue.path(catalogue.video_of_caption[row])
            raise DataError(f"{catalogue.name}: the '{name}' of {clip} is {cell[:80]!r}. {problem}.")

    if need.empty is None:
        refuse(~is_filled, "Fill it in, or give the loss's TableColumn a value for `empty`", np.arange(len(is_filled)))
    values = np.full((len(is_filled), *need.shape), need.empty or 0, need.dtype)
    if need.kind is str:  # In sorted order, the codes do not depend on that of the rows or of the training sets.
        cells = pc.utf8_normalize(cells, "NFKD")  # Programs differ in how they spell an accent.
        texts = pc.unique(cells)
        values[is_filled] = pc.index_in(cells, value_set=texts.take(pc.sort_indices(texts))).to_numpy()
        return values
    if need.shape:
        size = math.prod(need.shape)
        bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, r"""[][()"']""", ""))
        # NumPy prints an array without commas.
        lists = pc.split_pattern_regex(bare, r"\s*,\s*" if _matches(bare, ".*,.*").any() else r"\s+")
        refuse(pc.list_value_length(lists).to_numpy() != size, f"The loss needs a list of {size}", rows)
        rows, cells = rows.repeat(size), pc.list_flatten(lists)
    pattern, wanted = _VALUES[need.kind]
    refuse(~_matches(cells, pattern), f"The loss needs {wanted}", rows)
    if need.kind is bool:
        values[is_filled] = _matches(cells, "true|yes|1").reshape(-1, *need.shape)
        return values
    has_comma, is_ambiguous = _matches(cells, ".*,.*"), _matches(cells, _MAYBE_THOUSANDS)
    commas_are_decimal = (has_comma & ~is_ambiguous).any() and not _matches(cells, r".*\..*").any()
    if has_comma.any() and not commas_are_decimal:
        refuse(is_ambiguous, "That may mark thousands or decimals. Write the column with decimal points only", rows)
    numbers = pc.replace_substring(pc.utf8_ltrim(cells, "+"), ",", ".").cast(pa.float64()).to_numpy()
    refuse(np.abs(numbers) > np.finfo(np.float32).max, "That is too large for float32", rows)
    values[is_filled] = numbers.reshape(-1, *need.shape)
    return values


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"(?is)^({pattern})$").to_numpy(zero_copy_only=False)


class _StoredRows:
    """A store's column, by a catalogue's rows."""

    def __init__(self, catalogue: Catalogue, need: StoreColumn) -> None:
        self._need = need
        self._catalogue = catalogue if need.store is None else reading_from_store(need.store, catalogue)
        stores = [source for source in self._catalogue.sources if isinstance(source, Store)]
        if len(stores) < len(self._catalogue.sources):
            raise DataError(f"The loss needs a store's '{need.table}', and {catalogue.name} is none. Set data.store.")
        for number, store in enumerate(stores):
            own = self._catalogue.select(self._catalogue.source_of_video == number)
            self._is_by_caption = store.require_rows(need.table, need.column, own)
        self.signature = repr(sorted({repr(store.signatures[need.table]) for store in stores}))

    def __getitem__(self, row: int) -> np.ndarray:
        catalogue, need = self._catalogue, self._need
        video = catalogue.video_of_caption[row]
        key = catalogue.caption(row) if self._is_by_caption else catalogue.path(video)
        value = store_of(catalogue, video).cell(need.table, key, need.column)
        if value.shape != tuple(need.shape) or value.dtype.kind not in "biuf":
            raise DataError(
                f"The loss needs {need.table}.{need.column} as numbers of shape {tuple(need.shape)}, "
                f"and the store has {value.dtype} of shape {value.shape} for {key!r:.200}."
            )
        return value.astype(need.dtype)


def reading_from_store(folder: str, catalogue: Catalogue) -> Catalogue:
    """Nothing brings another store up to date, so it may describe files that have been replaced since."""
    path = user_path(folder)
    store = Store(path if is_store(path) else path / "train")
    if len(changed := changed_files(catalogue, store.probes(catalogue.files[0]))):
        raise DataError(f"{store.folder} was filled from other content of {some_of(changed, 3)}. Fill it again.")
    return catalogue.reading_from(store)
