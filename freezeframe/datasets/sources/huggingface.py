"""Datasets as the Hugging Face hub holds them: a `videofolder`, or Parquet files with the videos' bytes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError, first_line
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.core.unpacking import Copy, byte_columns, make_room_for, remove_stale_copies, unpacked
from freezeframe.datasets.catalogue import Catalogue, LostPart, strings, texts_of
from freezeframe.datasets.parts import parts_at, unreadable, with_lost
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.samples import captions_in_text, source_of_clip
from freezeframe.datasets.sources.table import catalogue_of, read_captions
from freezeframe.datasets.split_lists import parts_of_split, rows_of_split, split_folders, split_in_name
from freezeframe.datasets.tables.cells import Table, rows_where
from freezeframe.storage.parquet import open_parquet

_OPTIONS = ["video_column", "caption_column", "group_column", "time_columns", "time_unit", "fps"]
_VIDEO_COLUMNS = ("video", "video_bytes", "video_data", "mp4", "clip", "bytes", "image", "jpg")
_VIDEO2DATASET_COLUMNS = {"key", "status", "txt"}
_FILES_PROBED = 3


def _metadata_in(folder: Path) -> list[Path]:
    return [path for suffix in ("csv", "jsonl", "parquet") if (path := folder / f"metadata.{suffix}").is_file()][:1]


def _metadata_files(root: Path) -> list[Path]:
    """One in the folder of each split, or one above them all. Without such folders, it is a plain caption table."""
    folders = split_folders(root)
    return [path for folder in folders for path in _metadata_in(folder)] or (_metadata_in(root) if folders else [])


@register_dataset("videofolder", lambda folder: bool(_metadata_files(folder)), [*_OPTIONS, "encoding"])
def open_videofolder(source: Source, split: Split) -> Catalogue | None:
    root = user_path(source.path)
    parts = []
    for path in _metadata_files(root) or _metadata_in(root):
        table = read_captions(path, source)
        if "split" not in table:
            folders = ((path.parent / name).parent.as_posix()[len(str(root)) :] for name in texts_of(table["video"]))
            table = {**table, "split": strings([split_in_name(folder) or "train" for folder in folders])}
        table = rows_of_split(table, split, path)
        if len(table["video"]):
            parts.append(catalogue_of(str(path), table, [path.parent]))
    return _joined(f"{source.path} ({split})", parts)


def _joined(name: str, parts: Sequence[Catalogue]) -> Catalogue | None:
    return replace(Catalogue.join(parts), name=name) if parts else None


def _schema_of(file: Path) -> pa.Schema:
    with open_parquet(file) as opened:
        return opened.schema_arrow


def _bytes_column(schema: pa.Schema, wanted: str | None = None) -> str | None:
    """Of several, the one whose name says video."""
    names = byte_columns(schema)
    return next((name for name in ([wanted] if wanted else _VIDEO_COLUMNS) if name in names), None)


def _readable_schemas(path: Path) -> Iterator[pa.Schema]:
    for file in parts_at(path, ".parquet"):
        with suppress(OSError, pa.ArrowException):
            if file.suffix == ".parquet":
                yield _schema_of(file)


def _holds_bytes(path: Path) -> bool:
    return any(map(_bytes_column, islice(_readable_schemas(path), _FILES_PROBED)))


@register_dataset("parquet", _holds_bytes, _OPTIONS, detect_file=_holds_bytes)
def open_parquet_with_bytes(source: Source, split: Split) -> Catalogue | None:
    remove_stale_copies()
    all_files = parts_at(user_path(source.path), ".parquet")
    name, files = parts_of_split(source.path, all_files, split)
    splits_by_column = name == source.path  # No file is named for a split.
    if remote := [file for file in all_files if is_url(file) and file.is_file()]:
        make_room_for({str(file): file.stat().st_size for file in remote})
    parts, lost = [], []
    for file in all_files if splits_by_column else files:
        copy = _copy_of(file.parent.resolve() / file.name, source.video_column)
        if isinstance(copy, LostPart):
            lost.append(copy)
            continue
        lost += [LostPart(copy.source, fault) for fault in copy.faults]
        table = _read_rows(copy, source)
        if splits_by_column and "split" in table:
            table, name = rows_of_split(table, split, file), f"{source.path} ({split})"
        elif not files:
            continue
        if len(table["video"]):
            parts.append(catalogue_of(str(file), table, [file.parent]))
    if not parts and not (lost and files):
        return None
    # Under a split column, what is lost may have been of any split, and so counts against each.
    return with_lost(_joined(name, parts) or Catalogue.from_rows(name, [], []), lost)


def _copy_of(file: Path, video_column: str | None) -> Copy | LostPart:
    try:
        column = _bytes_column(_schema_of(file), video_column)
        if column is None:
            raise DataError(f"{file} has no column of videos' bytes. Set data.video_column to its name.")
        return unpacked(str(file), column)
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError)):
            return unreadable(file, error)
        return LostPart(str(file), f"it is cut short or damaged ({first_line(error).rstrip('.')})")


def _read_rows(copy: Copy, source: Source) -> Table:
    source = source.model_copy(update={"video_column": None})
    try:
        if _VIDEO2DATASET_COLUMNS.issubset(_schema_of(copy.rows).names):
            return _read_video2dataset(copy.rows, source)
        return read_captions(copy.rows, source)
    except DataError as error:
        raise DataError(str(error).replace(str(copy.rows), copy.source)) from None


def _read_video2dataset(rows: Path, source: Source) -> Table:
    """Its output format `parquet`. Its times say where a clip was cut from, and a failed download has no bytes."""
    source = source.model_copy(update={"caption_column": source.caption_column or "txt", "time_columns": []})
    table = read_captions(rows, source)
    table = rows_where(table, pc.not_equal(table["video"], ""))
    with open_parquet(rows) as file:
        keys = file.read(["video", "key"])
        has_subtitles = "caption" not in file.schema_arrow.names
    if source.caption_column == "txt":
        captions = [captions_in_text(text, has_subtitles) or [""] for text in texts_of(table["caption"])]
        row_of_caption = [row for row, own in enumerate(captions) for _ in own]
        table = {role: column.take(pa.array(row_of_caption, pa.int64())) for role, column in table.items()}
        table["caption"] = strings([caption for own in captions for caption in own])
    if "group" not in table:
        sources = strings([source_of_clip(str(key)) for key in keys["key"].to_pylist()])
        table["group"] = sources.take(pc.index_in(table["video"], strings(keys["video"])))
    return table
