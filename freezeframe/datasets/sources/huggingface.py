"""Datasets as the Hugging Face hub holds them: a `videofolder`, or Parquet files with the videos' bytes."""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import pyarrow as pa

from freezeframe.core.archives import Member
from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import DataError, first_line
from freezeframe.core.files import locked, replacing
from freezeframe.core.fingerprints import fingerprint_text, stamp_of
from freezeframe.core.paths import cache_folder, escape_name, expand
from freezeframe.datasets.catalogue import Catalogue, strings, texts_of
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_of, read_captions
from freezeframe.datasets.split_lists import parts_of_split, rows_of_split, split_folders, split_in_name
from freezeframe.media.frames import MEDIA_SUFFIXES
from freezeframe.store.parquet import open_parquet, write_parquet

_ROWS_AT_ONCE = 16
_OPTIONS = ["video_column", "caption_column", "encoding"]


def _metadata_in(folder: Path) -> list[Path]:
    return [path for suffix in ("csv", "jsonl", "parquet") if (path := folder / f"metadata.{suffix}").is_file()][:1]


def _metadata_files(root: Path) -> list[Path]:
    """One in the folder of each split, or one above them all. Without such folders, it is a plain caption table."""
    folders = split_folders(root)
    return [path for folder in folders for path in _metadata_in(folder)] or (_metadata_in(root) if folders else [])


@register_dataset("videofolder", lambda folder: bool(_metadata_files(folder)), _OPTIONS)
def open_videofolder(source: Source, split: Split) -> Catalogue | None:
    root = expand(source.path)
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


def _parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    folders = [path, path / "data", *split_folders(path)]
    return [file for folder in folders for file in sorted(folder.glob("[!.]*.parquet"))]


def _bytes_column(schema: pa.Schema, wanted: str | None = None) -> str | None:
    """The column of bytes, or of the hub's `{bytes, path}`. Of several, the one whose name says video."""

    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    names = [field.name for field in schema if holds_bytes(field.type)]
    usual = [wanted] if wanted else ["video", "video_bytes", "video_data", "mp4", "clip", "bytes", "image", "jpg"]
    return next((name for name in usual if name in names), None)


def _holds_bytes(path: Path) -> bool:
    for file in _parquet_files(path)[:3]:
        with suppress(OSError, pa.ArrowException):
            if file.suffix == ".parquet" and _bytes_column(open_parquet(file).schema_arrow):
                return True
    return False


@register_dataset("parquet", _holds_bytes, _OPTIONS[:2], detect_file=_holds_bytes)
def open_parquet_with_bytes(source: Source, split: Split) -> Catalogue | None:
    name, files = parts_of_split(source.path, _parquet_files(expand(source.path)), split)
    splits_by_column = name == source.path  # No file is named for a split.
    parts = []
    for file in _parquet_files(expand(source.path)) if splits_by_column else files:
        try:
            table = read_captions(
                _unpacked(file, source.video_column), source.model_copy(update={"video_column": None})
            )
        except (OSError, pa.ArrowException) as error:
            logger.warning(f"leaving out {file}, which is damaged ({first_line(error)}).")
            continue
        if splits_by_column and "split" in table:
            table, name = rows_of_split(table, split, file), f"{source.path} ({split})"
        elif file not in files:
            continue
        if len(table["video"]):
            parts.append(catalogue_of(str(file), table, [file.parent]))
    return _joined(name, parts)


def _unpacked(file: Path, video_column: str | None) -> Path:
    """A caption table in the cache, beside a tar shard of the file's videos.

    Parquet compresses whole pages of rows together, so one video cannot be read in place.
    """
    key = fingerprint_text([json.dumps([str(file.resolve()), stamp_of(file), video_column])])
    folder = cache_folder().resolve() / "parquet" / key
    if not folder.is_dir():
        with locked(folder.parent):
            if not folder.is_dir():
                with replacing(folder) as draft:
                    _unpack(file, video_column, draft, folder)
    return folder / file.name


def _unpack(file: Path, video_column: str | None, draft: Path, folder: Path) -> None:
    source = open_parquet(file)
    column = _bytes_column(source.schema_arrow, video_column)
    if column is None:
        raise DataError(f"{file} has no column of videos' bytes. Set data.video_column to its name.")
    draft.mkdir()
    batches: list[pa.Table] = []
    written: dict[bytes, str] = {}  # A video comes again with each of its captions, and must stay one video.
    with tarfile.open(draft / "videos.tar", "w") as shard, ProgressBar("unpacking", source.metadata.num_rows) as bar:
        for batch in source.iter_batches(_ROWS_AT_ONCE):
            first = len(batches) * _ROWS_AT_ONCE
            suffix = ".jpg" if column in ("image", "jpg") else ".mp4"
            names = [f"{file.stem}-{first + row}{suffix}" for row in range(len(batch))]
            cells = batch[column].to_pylist()
            videos = [_add_video(shard, folder / "videos.tar", written, *pair) for pair in zip(cells, names)]
            others = {name: batch[name] for name in batch.schema.names if name not in (column, "video")}
            batches.append(pa.table({"video": strings(videos), **others}))
            bar.advance(len(batch))
    write_parquet(draft / file.name, pa.concat_tables(batches))


def _add_video(shard: Any, final_path: Path, written: dict[bytes, str], cell: Any, name: str) -> str:
    """Returns the path that it will have. A row with no bytes names a file of its own."""
    content, path = (cell["bytes"], cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
    if not content:
        return path
    digest = hashlib.blake2b(content, digest_size=16).digest()
    if digest in written:
        return written[digest]
    info = tarfile.TarInfo(Path(path).name if path.lower().endswith(MEDIA_SUFFIXES) else name)
    info.size = len(content)
    shard.addfile(info, io.BytesIO(content))
    shard.members.clear()
    padded_size = -(-info.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
    written[digest] = escape_name(Member(str(final_path), shard.offset - padded_size, info.size, info.name).path)
    return written[digest]
