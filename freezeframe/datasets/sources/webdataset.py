"""WebDataset's tar shards, and video2dataset's folders."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError, some_of
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.requests import IN_FLIGHT
from freezeframe.core.remote.urls import is_url
from freezeframe.core.states import open_whole_file
from freezeframe.core.tars import Entry, read_entries
from freezeframe.datasets.catalogue import Catalogue, Looks, LostPart, join_chunks
from freezeframe.datasets.parts import COMPRESSED_SUFFIXES, expected_parts, parts_at, unreadable, with_lost
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.samples import NO_CAPTION, Clip, Fields, Samples, pairs_caption
from freezeframe.datasets.sources.shard_listings import (
    TEXT_COLUMNS,
    Listed,
    ListShards,
    each_listing,
    list_shards,
    listing_of,
)
from freezeframe.datasets.split_lists import parts_of_split
from freezeframe.storage.parquet import open_parquet

_OPTIONS = ["video_column", "caption_column", "group_column"]
# To tell shards from an archive of videos. A sample's caption may follow many frames.
_SHARDS_PROBED = 3
_MEMBERS_PROBED = 5000


def _catalogue(name: str, source: Source, split: Split, shards: Sequence[Path], list_shards: ListShards) -> Catalogue:
    fields = Fields(source.video_column, source.caption_column, source.group_column, source.needs_captions)
    chunks: dict[str, list[pa.Array]] = {column: [] for column in TEXT_COLUMNS}
    probes, are_no_videos = [np.empty(0, np.uint64)], [np.empty(0, bool)]
    lost = []
    has_groups = False
    for shard, table in zip(shards, list_shards(shards, fields)):
        if isinstance(table, OSError):
            lost.append(unreadable(shard, table))
            continue
        summary = json.loads(table.schema.metadata[b"summary"])
        lost += [LostPart(str(shard), fault) for fault in summary["faults"]]
        has_groups |= summary["has_groups"]
        for column in TEXT_COLUMNS:
            chunks[column] += table[column].chunks
        probes.append(table["probe"].to_numpy())
        are_no_videos.append(table["is_no_video"].to_numpy())
    videos, captions, groups, sources = (join_chunks(chunks[column]) for column in TEXT_COLUMNS)
    if fields.group and len(videos) and not has_groups:
        raise DataError(f"No sample of {name} has the key '{fields.group}' (data.group_column) in its JSON.")
    looks = Looks(videos, np.concatenate(probes), np.concatenate(are_no_videos))
    catalogue = replace(Catalogue.from_rows(name, videos, captions), groups=_groups(groups, sources), looks=(looks,))
    if not lost or len(catalogue) or not all(f" have {NO_CAPTION}: " in part.reason for part in lost):
        return with_lost(catalogue, lost)
    if split == "test":  # Its captions may be withheld, which must not keep a run from training.
        return replace(catalogue, lost=tuple(lost))
    fix = "Set data.caption_column to the key of their JSON that holds the caption."
    raise DataError(f"{lost[0].path}: {lost[0].reason}. {fix}")


def _groups(groups: pa.Array, sources: pa.Array) -> pa.Array | None:
    """Several of video2dataset's keys may have one address. One address for all of them tells nothing."""
    has_source = pc.not_equal(sources, "")
    if pc.count_distinct(sources.filter(has_source)).as_py() > 1:
        groups = pc.if_else(has_source, sources, groups)
    return groups if pc.any(pc.not_equal(groups, "")).as_py() else None


def _is_shard(path: Path) -> bool:
    if path.name.endswith(COMPRESSED_SUFFIXES):
        raise DataError(f"{path} is compressed, so it cannot be read in place. Decompress it to a .tar file.")
    return path.suffix == ".tar" and any(part.is_file() for part in parts_at(path, ".tar"))


def _first_names(shard: Path) -> list[str]:
    """Those of its members up to the first caption, or else of many. It is empty if the shard cannot be read."""
    names: list[str] = []
    with suppress(OSError), open_whole_file(str(shard)) as file:
        entries = read_entries(file)
        while len(names) < _MEMBERS_PROBED and not pairs_caption(names):
            more = [entry.name for entry in islice(entries, len(names) + 2)]
            if not more:
                break
            names += more
    return names


def _holds_shards(folder: Path) -> bool:
    """An archive of videos beside its caption table is no WebDataset, so a shard must hold a caption."""
    readable = filter(None, map(_first_names, parts_at(folder, ".tar")))
    return any(map(pairs_caption, islice(readable, _SHARDS_PROBED)))


@register_dataset("webdataset", _holds_shards, _OPTIONS, detect_file=_is_shard)
def open_webdataset(source: Source, split: Split) -> Catalogue | None:
    name, shards = parts_of_split(source.path, parts_at(user_path(source.path), ".tar"), split)
    real_folders = {folder: folder.resolve() for folder in {shard.parent for shard in shards}}
    shards = [real_folders[shard.parent] / shard.name for shard in shards]
    return _catalogue(name, source, split, shards, list_shards) if shards else None


def _numbered_folders(root: Path) -> list[Path]:
    return [path for path in sorted(root.glob("[0-9]" * 5 + "*")) if path.name.isdigit() and path.is_dir()]


def _is_video2dataset(root: Path) -> bool:
    files = (path for folder in _numbered_folders(root)[:3] for path in folder.glob("[0-9]*"))
    return any(path.suffix == ".txt" and path.with_suffix(".json").exists() for path in files) or (
        any(root.glob("[0-9]*_stats.json")) and bool(_numbered_folders(root))
    )


def _list_folders(folders: Sequence[Path], fields: Fields) -> Iterator[pa.Table | OSError]:
    return each_listing(partial(_list_folder, fields=fields), folders, IN_FLIGHT if any(map(is_url, folders)) else 1)


def _list_folder(folder: Path, fields: Fields) -> pa.Table:
    folder.stat()  # A bucket lists a folder that is gone as an empty one.
    samples = Samples(folder, fields)
    paths = sorted(folder.iterdir())
    for path in paths:
        size = 0
        with suppress(OSError):  # Reading it will say why.
            size = path.stat().st_size if path.suffix.lower() in (".txt", ".json") else 0
        samples.add(Entry(path.name, 0, size), path.read_bytes)
    faults = []
    if gone := sorted(set(_downloaded_keys(folder)).difference(path.name.partition(".")[0] for path in paths)):
        faults.append(f"{len(gone):,} sample(s) that {folder.name}.parquet lists are gone: {some_of(gone)}")
    return listing_of(samples, lambda clip: Listed(_file_path(folder, clip)), faults)


def _downloaded_keys(folder: Path) -> Iterator[str]:
    """By the table that video2dataset writes beside each shard."""
    with suppress(OSError, KeyError, pa.ArrowException), open_parquet(folder.with_suffix(".parquet")) as file:
        table = file.read(["key", "status"])
        yield from map(str, table["key"].filter(pc.equal(table["status"], "success")).to_pylist())


def _file_path(folder: Path, clip: Clip) -> str:
    if clip.frames:
        raise DataError(f"{folder}: {clip.sample} has numbered frames. Pack them in a tar shard, or in a folder each.")
    return str(folder / clip.entries[0].name)


@register_dataset("video2dataset", _is_video2dataset, _OPTIONS)
def open_video2dataset(source: Source, split: Split) -> Catalogue | None:
    """Its output format `files`: a numbered folder for each shard."""
    if split != "train":
        return None
    root = user_path(source.path).resolve()
    folders = expected_parts(root, _numbered_folders(root), "")
    return _catalogue(source.path, source, split, folders, _list_folders)
