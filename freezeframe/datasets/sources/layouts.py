"""What the standard benchmarks share: finding their annotation files and videos, split lists, and protocols."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, did_you_mean, some_of
from freezeframe.core.paths import expand
from freezeframe.datasets.catalogue import Catalogue, Queries, Size, factorize
from freezeframe.datasets.locating import locate_by_id
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_at, complete_rows, option_folder
from freezeframe.datasets.split_lists import has_id_in, ids_in, read_split_lists, rows_where, without_test_videos
from freezeframe.datasets.tables import Column, Table, from_records

_ANNOTATION_FOLDERS = ("annotations", "annotation", "anno", "anno_downstream", "captions")
_SIGNATURE_BYTES = 4096
_ROLES = ("video", "caption", "start", "end", "query")
# A video's name and a caption or a list of them; then perhaps a start and an end; then perhaps the id of its query.
Row = Sequence[Any]


class Layout(NamedTuple):
    """One way in which a benchmark's annotations are distributed."""

    files: Mapping[Split, str]  # A glob for the files of each split. Splits that share a glob need split lists.
    read: Callable[[Path, Split], Iterable[Row]]
    signature: bytes = b""  # A pattern that the start of a file must match, where its name says too little.
    needs_lists: bool = False
    cut: str = ""  # Its name for `data.cut`, where layouts differ in their test split.
    test_size: Size | None = None  # If not the benchmark's.

    def find(self, folder: Path, split: Split) -> list[Path]:
        paths = sorted(folder.glob(self.files[split])) if split in self.files else []
        return [path for path in paths if path.is_file() and not path.name.startswith(".") and self.is_signed(path)]

    def is_signed(self, path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.search(self.signature, file.read(_SIGNATURE_BYTES)))


@dataclass(frozen=True)
class Benchmark:
    """Its `test` split is the one that papers report, whatever its authors called it. It never selects a model."""

    title: str
    layouts: Sequence[Layout]  # For each split, the first that is there is read.
    test_size: Size
    queries: Queries = "caption"
    has_segments: bool = False  # Whether its clips are segments. Otherwise, times serve only `data.queries=moment`.
    own_folders: Sequence[str] = ()  # Further folders that may hold its annotations.
    spellings: Callable[[str], Iterable[str]] = lambda video: [video]  # The ids under which a video may be saved.

    def register(self, name: str) -> None:
        options = ["videos", "metadata", *(["cut"] if any(layout.cut for layout in self.layouts) else [])]
        register_dataset(name, lambda folder: bool(self._folder_in(folder)), options, self._owns)(self.open)

    def _folder_in(self, root: Path) -> Path | None:
        """The folder of its annotations."""
        folders = (
            root / name for name in (".", "data", *_ANNOTATION_FOLDERS, *self.own_folders) if (root / name).is_dir()
        )
        return next((folder for folder in folders if any(self._files_in(folder))), None)

    def _files_in(self, folder: Path) -> Iterable[Path]:
        return (path for layout in self.layouts for split in layout.files for path in layout.find(folder, split))

    def _owns(self, file: Path) -> bool:
        could_be = any(file.match(glob) for layout in self.layouts for glob in layout.files.values())
        if could_be or re.fullmatch(r"(train|val|test)_list\.txt", file.name):
            files = list(self._files_in(file.parent))
            return file in files if could_be else bool(files)
        for layout in self.layouts:
            if layout.signature and file.suffix == ".json" and file.is_file() and layout.is_signed(file):
                names = " or ".join(dict.fromkeys(layout.files.values()))
                if names.endswith(".json"):
                    warn_once(f"{file} looks like {self.title}, but is read as a plain table unless named {names}.")
        return False

    def open(self, source: Source, split: Split) -> Catalogue | None:
        path = expand(source.path)
        root = path if path.is_dir() else path.parent
        folder = self._folder_in(option_folder(source, "metadata") or root)
        if folder is None:
            raise DataError(f"{root} holds no annotations of {self.title}. Set data.metadata to their folder.")
        if path.is_file() and root.name in (*_ANNOTATION_FOLDERS, *self.own_folders):
            root = root.parent
        layouts = self._layouts(source, path, split)
        layout = next((layout for layout in layouts if layout.find(folder, split)), None)
        table = self._read(layout, folder, split) if layout else None
        if layout is None or table is None:
            return None

        name = " ".join(filter(None, [self.title, layout.cut, f"({split})"]))
        if split != "test":
            table = without_test_videos(table, self._test_ids(folder), name)
        queries = source.queries or self.queries
        if queries == "moment" or self.has_segments:
            table = _without_empty_segments(complete_rows(name, table), name)
        else:
            table = complete_rows(name, {role: table[role] for role in ("video", "caption")})
        keys = locate_by_id(table["video"], option_folder(source, "videos") or root, self.spellings)
        catalogue = catalogue_at(name, table, keys)
        if queries == "moment" and catalogue.has_segments:
            # Each row is a query of its own, unless the annotations give several windows for one.
            ids = factorize(table["query"])[1] if "query" in table else None
            catalogue = replace(catalogue, queries="moment", query_of_caption=ids)
        is_standard = split == "test" and queries == self.queries
        size = (layout.test_size or self.test_size) if is_standard else None
        return replace(catalogue.with_queries(queries), standard_size=size)

    def _layouts(self, source: Source, path: Path, split: Split) -> Sequence[Layout]:
        """Those that `data.cut` allows. A path that names one file allows only that file's splits."""
        cuts = [layout.cut for layout in self.layouts if layout.cut]
        if source.cut and cuts and source.cut not in cuts:
            raise DataError(f"{self.title} has no cut '{source.cut}'. {did_you_mean(source.cut, cuts)}")
        layouts = self.layouts
        if source.cut and cuts and split == "test":
            layouts = [layout for layout in layouts if layout.cut == source.cut]
        if path.is_dir() or path.name == f"{split}_list.txt":
            return layouts
        return [layout for layout in layouts if path in layout.find(path.parent, split)]

    def _read(self, layout: Layout, folder: Path, split: Split) -> Table | None:
        files = layout.find(folder, split)
        rows: list[Row] = []
        for file in files:
            try:
                rows += layout.read(file, split)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise DataError(
                    f"{file} is not in the format of {self.title} ({error!r:.200}). "
                    "data.kind=table reads a file as a plain table."
                ) from None
        if not rows:
            return None
        columns = [Column.called(role) for role in _ROLES[: len(rows[0])]]
        table = from_records([dict(zip(_ROLES, row)) for row in rows], columns, files[0])
        lists = read_split_lists(folder)
        if layout.needs_lists and not lists:
            raise DataError(
                f"{self.title} needs train_list.txt, val_list.txt or test_list.txt in {folder}, or all its videos "
                "would count as one split. data.kind=table reads a file so."
            )
        if layout.needs_lists or split in lists:
            table = rows_where(table, has_id_in(table, lists.get(split, ())))
            if len(table["video"]) and (lacking := sorted(lists[split] - ids_in(table))):
                warn_once(f"{len(lacking):,} video(s) of {folder}'s {split} list have no captions: {some_of(lacking)}.")
        return table if len(table["video"]) else None

    def _test_ids(self, folder: Path) -> set[str]:
        """By every layout that is there."""
        tables = [self._read(layout, folder, "test") for layout in self.layouts if layout.find(folder, "test")]
        return set().union(*(ids_in(table) for table in tables if table is not None))


def _without_empty_segments(table: Table, name: str) -> Table:
    """Published annotations have a few rows that end before they start."""
    if "start" not in table:
        return table
    try:
        start, end = (pc.cast(table[role], pa.float64()).to_numpy() for role in ("start", "end"))
    except pa.ArrowInvalid as error:
        raise DataError(f"{name} has a time that is not a number: {error}.") from None
    keep = end.round(3) > start.round(3)
    if not keep.all():
        videos = table["video"].take(np.flatnonzero(~keep)).to_pylist()
        warn_once(f"{name}: leaving out {len(videos)} row(s) that do not end after they start: {some_of(videos)}.")
    return rows_where(table, pa.array(keep))
