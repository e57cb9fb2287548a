"""The ways in which datasets mark their splits: a column, lists of ids, or the names of files and folders."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import Callable, Collection, Sequence

import pyarrow.compute as pc

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.remote.paths import user_path
from freezeframe.core.text import read_text
from freezeframe.datasets.catalogue import strings, texts_of
from freezeframe.datasets.locating import video_id
from freezeframe.datasets.settings import Split
from freezeframe.datasets.tables.cells import Table, rows_where

IdOf = Callable[[str], str]  # From a video's name in a table or a list to what identifies it.
SPLIT_NAMES: dict[Split, Sequence[str]] = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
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


def split_in_name(relative_path: str) -> Split | None:
    """By Hugging Face's convention, such as `train/a.mp4` or `data/test-00000-of-00002.parquet`."""
    words = re.findall("[a-z]+", relative_path.lower())
    return next((split for word in words for split, names in SPLIT_NAMES.items() if word in names), None)


def split_folders(root: Path) -> list[Path]:
    """Those in `root` or in its `data` folder that are named for a split."""
    names = [spelling for own in SPLIT_NAMES.values() for name in own for spelling in (name, name.title())]
    return [folder for parent in (root, root / "data") for name in names if (folder := parent / name).is_dir()]


def parts_of_split(path: str, parts: Sequence[Path], split: Split) -> tuple[str, list[Path]]:
    """The catalogue's name, and those files of the dataset at `path` that belong to the split, by their names."""
    root = user_path(path)
    splits = [split_in_name(str(part.relative_to(root))) if root.is_dir() else None for part in parts]
    name = f"{path} ({split})" if any(splits) else path
    return name, [part for part, own in zip(parts, splits) if (own or "train") == split]


def rows_in_list(table: Table, path: Path, split: Split) -> tuple[Table, set[str]]:
    """The rows of the split's list, and the ids in that list that have none."""
    # Lists name videos by their ids, or with their folders where those tell two apart.
    id_of = video_id if len(ids_in(table)) == len(ids_in(table, _id_with_folders)) else _id_with_folders
    lists, ids = read_split_lists(path.parent, id_of), ids_in(table, id_of) - {""}
    unlisted = sorted(ids.difference(*lists.values()))
    if unlisted and len(unlisted) == len(ids):
        raise DataError(
            f"The split lists beside {path} name none of its videos, such as {some_of(unlisted)}. "
            "Correct them, or set data.kind=table to read it as one split."
        )
    if unlisted:
        warn_once(f"{path}: {len(unlisted):,} video(s) are in no split list, and so unused: {some_of(unlisted)}.")
    listed = lists.get(split, set())
    table = rows_with_ids(table, listed, id_of)
    if split != "test":
        table = without_test_videos(table, lists.get("test", set()), str(path), id_of)
    return table, listed - ids


def _id_with_folders(name: str) -> str:
    return (PurePosixPath(name.replace("\\", "/")).parent / video_id(name)).as_posix() if name else ""


def read_split_lists(folder: Path, id_of: IdOf = video_id) -> dict[Split, set[str]]:
    """The video ids in `train_list.txt`, `val_list.txt` and `test_list.txt`, for each of those that is there."""
    lists = {}
    for split, names in SPLIT_NAMES.items():
        for path in (path for name in names if (path := folder / f"{name}_list.txt").is_file()):
            lists[split] = {id_of(line.strip()) for line in read_text(path).splitlines()} - {""}
    return lists


def ids_in(table: Table, id_of: IdOf = video_id) -> set[str]:
    return set(map(id_of, texts_of(pc.unique(table["video"]))))


def rows_with_ids(table: Table, ids: Collection[str], id_of: IdOf = video_id) -> Table:
    names = [name for name in texts_of(pc.unique(table["video"])) if id_of(name) in ids]
    return rows_where(table, pc.is_in(table["video"], value_set=strings(names)))


def without_test_videos(table: Table, test_ids: set[str], name: str, id_of: IdOf = video_id) -> Table:
    """For a training or validation split."""
    ids = ids_in(table, id_of)
    leaked = ids & test_ids
    if not leaked:
        return table
    warn_once(f"{name}: leaving out {len(leaked)} video(s) that are also in the test split: {some_of(sorted(leaked))}.")
    return rows_with_ids(table, ids - leaked, id_of)
