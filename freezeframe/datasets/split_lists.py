"""The ways in which datasets mark their splits: a column, lists of ids, or the names of files and folders."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.serialization import read_text
from freezeframe.datasets.catalogue import strings, texts_of
from freezeframe.datasets.locating import video_id
from freezeframe.datasets.settings import Split
from freezeframe.datasets.tables import Table

SPLIT_NAMES: dict[Split, Sequence[str]] = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing"),
}


def rows_of_split(table: Table, split: Split, where: object) -> Table:
    labels = pc.utf8_lower(table["split"])
    labelled = pc.unique(labels.filter(pc.not_equal(table["video"], ""))).to_pylist()
    unknown = sorted(set(labelled).difference(*SPLIT_NAMES.values()))
    if unknown:
        raise DataError(
            f"{where}: the split column has {some_of(map(repr, unknown))}. "
            "Use train, val and test, or rename the column."
        )
    return rows_where(table, pc.is_in(labels, value_set=strings(SPLIT_NAMES[split])))


def rows_where(table: Table, keep: pa.Array) -> Table:
    return {role: column.filter(keep) for role, column in table.items()}


def split_in_name(relative_path: str) -> Split | None:
    """By Hugging Face's convention, such as `train/a.mp4` or `data/test-00000-of-00002.parquet`."""
    words = re.findall("[a-z]+", relative_path.lower())
    return next((split for word in words for split, names in SPLIT_NAMES.items() if word in names), None)


def read_split_lists(folder: Path) -> dict[Split, set[str]]:
    """The video ids in `train_list.txt`, `val_list.txt` and `test_list.txt`, for each of those that is there."""
    lists = {}
    for split, names in SPLIT_NAMES.items():
        for path in filter(Path.is_file, (folder / f"{name}_list.txt" for name in names)):
            lists[split] = {video_id(line.strip()) for line in read_text(path).splitlines()} - {""}
    return lists


def ids_in(table: Table) -> set[str]:
    return set(map(video_id, texts_of(pc.unique(table["video"]))))


def has_id_in(table: Table, ids: Collection[str]) -> pa.Array:
    """(rows,) bool"""
    names = [name for name in texts_of(pc.unique(table["video"])) if video_id(name) in ids]
    return pc.is_in(table["video"], value_set=strings(names))


def without_test_videos(table: Table, test_ids: set[str], name: str) -> Table:
    """For a training or validation split."""
    leaked = ids_in(table) & test_ids
    if not leaked:
        return table
    warn_once(f"{name}: leaving out {len(leaked)} video(s) that are also in the test split: {some_of(sorted(leaked))}.")
    return rows_where(table, pc.invert(has_id_in(table, leaked)))
