"""What the standard benchmarks share: finding their annotation files and videos, split lists, and protocols."""

from __future__ import annotations

import glob
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.clips import ClipRef
from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.paths import unescape_name
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue, LostPart, Queries, Size, collect_strings, factorize, texts_of
from freezeframe.datasets.locating import locate_by_id, video_id
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_at, complete_rows, left_out, option_folder
from freezeframe.datasets.split_lists import ids_in, read_split_lists, rows_with_ids, split_in_name, without_test_videos
from freezeframe.datasets.tables import from_records
from freezeframe.datasets.tables.cells import Table, rows_where
from freezeframe.datasets.tables.columns import Column

_ANNOTATION_FOLDERS = ("annotations", "annotation", "anno", "anno_downstream", "captions")
_SIGNATURE_BYTES = 4096
_ROLES = ("video", "caption", "start", "end", "query", "group")
# A video's name and a caption or a list of them; then perhaps a start and an end, the id of its query and its group.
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
        return [path for path in paths if path.is_file() and path.name[0] != "." and _starts_with(path, self.signature)]

    def renamed(self, file: Path, split: Split) -> Layout:
        """The same format under the name of `file`, which holds `split` unless it says itself which rows are whose."""
        has_lists = self.needs_lists and bool(read_split_lists(file.parent))
        holds_all = has_lists or (not self.needs_lists and len(set(self.files.values())) < len(self.files))
        files = dict.fromkeys(self.files if holds_all else [split], glob.escape(file.name))
        return self._replace(files=files, signature=b"", needs_lists=has_lists)


def _starts_with(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return bool(re.search(pattern, file.read(_SIGNATURE_BYTES)))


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
    source_pattern: str | None = None  # Matches a clip's id, with that of the video that it was cut from as group 1.
    annotated_seconds: float | None = None  # If only so much of each video's start was annotated, and is scored.
    hallmark: bytes | None = None  # A pattern at the start of a JSON file that tells it under any name.

    def register(self, name: str) -> None:
        options = ["videos", "metadata"]
        if any(layout.cut for layout in self.layouts):
            options.append("cut")
        if self.annotated_seconds:
            options.append("time_columns")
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
        if self._has_standard_name(file):
            return True
        is_json = file.suffix == ".json" and file.is_file()
        return is_json and self.hallmark is not None and _starts_with(file, self.hallmark)

    def _has_standard_name(self, file: Path) -> bool:
        if re.fullmatch(r"(train|val|test)_list\.txt", file.name):
            return any(self._files_in(file.parent))
        could_be = any(file.match(pattern) for layout in self.layouts for pattern in layout.files.values())
        return could_be and file in self._files_in(file.parent)

    def open(self, source: Source, split: Split) -> Catalogue | None:
        path = user_path(source.path)
        root = path if path.is_dir() else path.parent
        is_renamed = path.is_file() and not self._has_standard_name(path)
        folder = root if is_renamed else self._folder_in(option_folder(source, "metadata") or root)
        if folder is None or not path.exists():
            raise DataError(f"{path} holds no annotations of {self.title}. Set data.metadata to their folder.")
        if path.is_file() and root.name in (*_ANNOTATION_FOLDERS, *self.own_folders):
            root = root.parent
        layouts = [self._renamed(path, source.split)] if is_renamed else self._layouts(source, path, split)
        layout = next((layout for layout in layouts if layout.find(folder, split)), None)
        table = self._read(layout, folder, split) if layout else None
        if layout is None or table is None:
            return None

        name = " ".join(filter(None, [self.title, path.name if is_renamed else layout.cut, f"({split})"]))
        uncaptioned = (
            read_split_lists(folder).get(split, set()) - ids_in(table) if layout.needs_lists or not is_renamed else ()
        )
        lost = left_out(name, "listed video(s) have no caption", sorted(uncaptioned))
        if split != "test" and (not is_renamed or split_in_name(path.name)):
            table = without_test_videos(table, self._test_ids(folder), name)
        queries = source.queries or self.queries
        catalogue = self._catalogue(name, table, option_folder(source, "videos") or root, queries, lost)
        if source.time_columns:
            raise DataError(f"{self.title} takes only data.time_columns=[], for whole videos.")
        if self.annotated_seconds and source.time_columns is None:
            catalogue = _first_seconds(catalogue, self.annotated_seconds)
        elif self.annotated_seconds:
            return replace(catalogue, name=f"{name}, whole videos")
        is_standard = split == "test" and queries == self.queries
        return replace(catalogue, standard_size=(layout.test_size or self.test_size) if is_standard else None)

    def _catalogue(
        self, name: str, table: Table, videos: Path, queries: Queries, lost: tuple[LostPart, ...]
    ) -> Catalogue:
        if queries != "moment" and not self.has_segments:
            table = {role: table[role] for role in ("video", "caption")}
        table, incomplete = complete_rows(name, table)
        table, backwards = _without_empty_segments(table, name)
        if self.source_pattern:
            cuts = (re.match(self.source_pattern, video_id(video)) for video in texts_of(table["video"]))
            table = {**table, "group": collect_strings(cut[1] if cut else "" for cut in cuts)}
        keys = locate_by_id(table["video"], videos, self.spellings)
        catalogue = catalogue_at(name, table, keys, lost + incomplete + backwards)
        if queries == "moment" and catalogue.has_segments:
            # Each row is a query of its own, unless the annotations give several windows for one.
            ids = factorize(table["query"])[1] if "query" in table else None
            catalogue = replace(catalogue, queries="moment", query_of_caption=ids)
        return catalogue.with_queries(queries)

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

    def _renamed(self, file: Path, split: Split | None) -> Layout:
        """The first layout that can read a file of another name. That name gives its split, as far as it says."""
        if split is None:
            split = split_in_name(file.name) or "train"
            if split == "val" and not any("val" in layout.files for layout in self.layouts):
                split = "test"  # It is what papers score.
        for layout in sorted(self.layouts, key=lambda one: not one.files["test"].endswith(file.suffix)):
            with suppress(DataError):
                if self._rows(layout, file, "test") or self._rows(layout, file, "train"):
                    return layout.renamed(file, split)
        raise DataError(f"{file} is in none of the formats of {self.title}. data.kind=table reads it as a plain table.")

    def _rows(self, layout: Layout, file: Path, split: Split) -> list[Row]:
        try:
            return list(layout.read(file, split))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DataError(
                f"{file} is not in the format of {self.title} ({error!r:.200}). "
                "data.kind=table reads a file as a plain table."
            ) from None

    def _read(self, layout: Layout, folder: Path, split: Split) -> Table | None:
        files = layout.find(folder, split)
        rows = [row for file in files for row in self._rows(layout, file, split)]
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
        if layout.needs_lists or (split in lists and layout in self.layouts):
            table = rows_with_ids(table, lists.get(split, ()))
        return table if len(table["video"]) else None

    def _test_ids(self, folder: Path) -> set[str]:
        """By every layout that is there."""
        tables = [self._read(layout, folder, "test") for layout in self.layouts if layout.find(folder, "test")]
        return set().union(*(ids_in(table) for table in tables if table is not None))


def _first_seconds(catalogue: Catalogue, seconds: float) -> Catalogue:
    """Each video up to that time. A shorter one is read whole."""
    paths = catalogue.paths.to_pylist()
    if frames := next((path for path in map(unescape_name, paths) if Path(path).is_dir()), None):
        raise DataError(
            f"Only the first {seconds:g} s of {catalogue.name} are scored, and the folder of frames {frames} has no "
            "times. Give videos, or keep only those frames and set data.time_columns=[]."
        )
    return replace(catalogue, paths=collect_strings(ClipRef(path, 0, seconds).key for path in paths))


def _without_empty_segments(table: Table, name: str) -> tuple[Table, tuple[LostPart, ...]]:
    """Published annotations have a few rows that end before they start."""
    if "start" not in table:
        return table, ()
    try:
        start, end = (pc.cast(table[role], pa.float64()).to_numpy() for role in ("start", "end"))
    except pa.ArrowInvalid as error:
        raise DataError(f"{name} has a time that is not a number: {error}.") from None
    keep = end.round(3) > start.round(3)
    videos = table["video"].take(np.flatnonzero(~keep)).to_pylist()
    return rows_where(table, pa.array(keep)), left_out(name, "row(s) do not end after they start", videos)
