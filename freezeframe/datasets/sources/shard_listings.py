"""The listing of a tar shard: a row for each caption, made in one pass over its headers, and then cached."""

from __future__ import annotations

import json
import os
import random
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Callable, Iterator, NamedTuple, Sequence, Union

import pyarrow as pa

from freezeframe.core.archives import view_of
from freezeframe.core.errors import MediaError, MediaErrorKind, StorageError
from freezeframe.core.fingerprints import file_state, fingerprint_text, size_of
from freezeframe.core.parallel import map_in_threads, map_over_files
from freezeframe.core.paths import cache_folder, escape_name
from freezeframe.core.probes import BLOCK_BYTES, UNKNOWN, probe_open
from freezeframe.core.remote import cache
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.requests import IN_FLIGHT
from freezeframe.core.remote.urls import is_url
from freezeframe.core.states import quick_state
from freezeframe.core.suffixes import MEDIA_SUFFIXES
from freezeframe.core.tars import Entry, Member, read_at, read_entries, sampled_checksum, size_of_open
from freezeframe.datasets.catalogue import NO_CAPTION, strings
from freezeframe.datasets.sources.samples import Clip, Fields, Samples
from freezeframe.media.containers import inspect_content
from freezeframe.storage.parquet import read_parquet, write_parquet

_VERSION = 5  # Raise it when the cached listing of a shard changes.
TEXT_COLUMNS = ("video", "caption", "group", "source")
_BYTES_BETWEEN_CLIPS = 7 << 10
_WHOLE_SHARDS_AT_ONCE = 8
_UNREADABLE = (OSError, KeyError, pa.ArrowException)

ListShards = Callable[[Sequence[Path], Fields], Iterator[Union[pa.Table, OSError]]]


class Listed(NamedTuple):
    """A clip's path, and what `Looks` holds of it."""

    path: str
    probe: int = UNKNOWN
    is_no_video: bool = False


def listing_of(samples: Samples, describe: Callable[[Clip], Listed], faults: Sequence[str]) -> pa.Table:
    """Its metadata says what the shard loses."""
    clips = samples.clips()
    rows = [
        (own, text, clip) for own, clip in zip(map(describe, clips), clips) for text in clip.captions or [NO_CAPTION]
    ]
    columns = {
        "video": strings([escape_name(listed.path) for listed, _, _ in rows]),
        "caption": strings([text for _, text, _ in rows]),
        "group": strings([clip.group for _, _, clip in rows]),
        "source": strings([clip.source for _, _, clip in rows]),
        "probe": pa.array([listed.probe for listed, _, _ in rows], pa.uint64()),
        "is_no_video": pa.array([listed.is_no_video for listed, _, _ in rows], pa.bool_()),
    }
    summary = {"faults": [*faults, *samples.faults()], "has_groups": samples.has_groups}
    return pa.table(columns, metadata={"summary": json.dumps(summary)})


def each_listing(
    list_one: Callable[[Path], pa.Table | None], shards: Sequence[Path], threads: int = 1
) -> Iterator[pa.Table | OSError]:
    """In order. More threads help only while they wait for a store."""

    def listing_or_error(shard: Path) -> pa.Table | OSError:
        try:
            return list_one(shard)
        except OSError as error:
            return error

    return map_in_threads(listing_or_error, shards, "listing shards", threads)


def list_shards(shards: Sequence[Path], fields: Fields) -> Iterator[pa.Table | OSError]:
    if not any(map(is_url, shards)):
        return each_listing(_Listings(fields).of, shards)
    states = map_over_files(file_state, list(map(str, shards)), "finding shards")
    fetches_whole = cache.fits(size_of(state) or 0 for state in states)
    shared = os.environ.get("FREEZEFRAME_LISTINGS")
    listings = _Listings(fields, fetches_whole, user_path(shared) if shared else None)
    # Each process takes them in an order of its own and skips what another is at, so that they divide the work.
    order = random.SystemRandom().sample(list(shards), len(shards))
    list(each_listing(listings.make_unless_taken, order, _WHOLE_SHARDS_AT_ONCE if fetches_whole else IN_FLIGHT))
    return each_listing(listings.of, shards)


class _Listings(NamedTuple):
    fields: Fields
    fetches_whole: bool = False  # If remote shards will fit the cache, one stream is faster, and serves every epoch.
    shared: Path | None = None  # Where other hosts keep theirs too.

    def of(self, shard: Path) -> pa.Table:
        """A new listing replaces the old one."""
        state = quick_state(shard)
        if (table := _read(self._cached(shard), state)) is not None:
            return table
        if not is_url(shard):
            return self._list(shard, state)
        with cache.turn(self._cached(shard).name):
            table = _read(self._cached(shard), state)
            return self._list(shard, state) if table is None else table

    def make_unless_taken(self, shard: Path) -> None:
        state = quick_state(shard)
        with cache.turn(self._cached(shard).name, wait=False) as is_ours:
            if is_ours and _read(self._cached(shard), state) is None:
                self._list(shard, state)

    def _cached(self, shard: Path) -> Path:
        key = fingerprint_text([json.dumps([_VERSION, str(shard), self.fields])])
        return cache_folder() / "shards" / f"{key}.parquet"

    def _list(self, shard: Path, state: str) -> pa.Table:
        cached = self._cached(shard)
        table = _read(self.shared / cached.name, state) if self.shared else None
        if table is None:
            with self._open(shard) as file:
                table = _scan(shard, file, self.fields)
            table = table.replace_schema_metadata({**table.schema.metadata, b"state": state})
            if self.shared:
                write_parquet(self.shared / cached.name, table)
        with suppress(StorageError):  # Without a cache, opening is only slower.
            write_parquet(cached, table)
        return table

    def _open(self, shard: Path) -> BinaryIO:
        if not is_url(shard):
            return shard.open("rb")
        remote = Object.at(str(shard))
        return remote.open_copy() if self.fetches_whole else remote.open_windows(keep=False)


def _read(path: Path, state: str) -> pa.Table | None:
    with suppress(*_UNREADABLE):
        table = read_parquet(path)
        if table.schema.metadata[b"state"].decode() == state:
            return table
    return None


class _Look(NamedTuple):
    checksum: str
    probe: int
    is_no_video: bool


def _scan(shard: Path, file: BinaryIO, fields: Fields) -> pa.Table:
    """Reads every header and caption, and a few kilobytes of each clip while it is there."""
    samples = Samples(shard, fields)
    faults: list[str] = []
    looks: dict[Entry, _Look] = {}
    size = size_of_open(file)
    for entry in read_entries(file, faults=faults):
        samples.add(entry, partial(_read_whole, file, entry, size))
        if entry.name.lower().endswith(MEDIA_SUFFIXES):
            # One request then brings its end, its caption and the start of the next clip, and one more its middle.
            read_at(file, entry.offset + max(0, entry.size - BLOCK_BYTES), 2 * BLOCK_BYTES + _BYTES_BETWEEN_CLIPS)
            looks[entry] = _look_at(file, [entry])

    def describe(clip: Clip) -> Listed:
        first = clip.entries[0]
        look = _look_at(file, clip.entries) if clip.frames else looks[first]
        member = Member(str(shard), first.offset, first.size, first.name, look.checksum)
        if clip.frames:
            start, length = min(entry.header for entry in clip.entries), sum(entry.size for entry in clip.entries)
            member = Member(
                str(shard), start, length, clip.sample, look.checksum, "", f".{clip.frames}", len(clip.entries)
            )
        return Listed(member.path, look.probe, look.is_no_video)

    return listing_of(samples, describe, faults)


def _read_whole(file: BinaryIO, entry: Entry, shard_size: int) -> bytes:
    """Empty if the shard ends within it, because half a caption would pass for a whole one."""
    return read_at(file, entry.offset, entry.size) if entry.offset + entry.size <= shard_size else b""


def _look_at(shard: BinaryIO, entries: Sequence[Entry]) -> _Look:
    size = sum(entry.size for entry in entries)
    if not size or max(entry.offset + entry.size for entry in entries) > size_of_open(shard):
        return _Look(sampled_checksum(shard, entries), UNKNOWN, True)
    with view_of(shard, entries) as file:
        probe = probe_open(file, size)  # It comes first, since its blocks cover most of what the others read.
        is_no_video = False
        try:
            inspect_content("", file, size)
        except MediaError as error:
            is_no_video = error.kind is MediaErrorKind.CORRUPT
    return _Look(sampled_checksum(shard, entries), probe, is_no_video)
