"""The cached copy of a Parquet file that holds videos: a tar shard of those, and a table of its other columns.

Parquet compresses whole pages of rows together, so one video cannot be read in place. No path that is handed out
names the copy, which is made again whenever it is gone or the file's content has changed.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import tarfile
import threading
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, ContextManager, Mapping, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import StorageError, first_line
from freezeframe.core.files import locked, remove_drafts, replacing, write_json
from freezeframe.core.parquet_pages import BUFFER_BYTES, read_cells
from freezeframe.core.paths import cache_folder, escape_name, native_path
from freezeframe.core.remote import cache
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.paths import as_path
from freezeframe.core.remote.urls import is_url
from freezeframe.core.states import quick_state
from freezeframe.core.suffixes import MEDIA_SUFFIXES
from freezeframe.core.tars import Member

_VERSION = 2  # Raise it when a copy's layout changes.
_RECORD = "source.json"
_HASH_BYTES = 12  # In hex, it must fit a tar header's field for the owner.
_PICTURE_COLUMNS = ("image", "jpg")

_thread_lock = threading.Lock()  # The cache folder's own lock is between processes only.
_known: dict[tuple[str, str], tuple[str, str]] = {}  # (file, column) -> the file's state, and its copy's shard.


def _reset_lock() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


class Copy(NamedTuple):
    source: str
    state: str  # Of the source, when it was last seen to have this content.
    content: str  # A hash of all of the source.
    faults: list[str]  # A clause for each row group that is damaged.
    column: str

    @property
    def folder(self) -> Path:
        return _folder(self.source, self.column)

    @property
    def videos(self) -> Path:
        """It is named for the content, so that a reader of an earlier copy never gets a later one's bytes."""
        return self.folder / f"{self.content}.tar"

    @property
    def rows(self) -> Path:
        """The other columns, beside a `video` column of paths."""
        return self.folder / f"{Path(self.source).stem}.parquet"


def _root() -> Path:
    return cache_folder().resolve() / "parquet"


def _folder(source: str, column: str) -> Path:
    return _root() / hashlib.sha256(json.dumps([_VERSION, source, column]).encode()).hexdigest()[:16]


def _read_record(folder: Path) -> Copy | None:
    with suppress(OSError, ValueError, TypeError):
        return Copy(**json.loads((folder / _RECORD).read_text()))
    return None


def _whole_copy(source: str, column: str) -> Copy | None:
    copy = _read_record(_folder(source, column))
    return copy if copy and copy.videos.is_file() and copy.rows.is_file() else None


def unpacked(source: str, column: str) -> Copy:
    """Raises OSError if the file, given by an absolute path, cannot be read or is not Parquet with such a column."""
    state = quick_state(source)
    copy = _whole_copy(source, column)
    if copy and copy.state == state:
        return copy
    with _as_local(source) as local, _thread_lock, locked(_root()):
        remove_drafts(_root())
        copy = _whole_copy(source, column)  # Another process may have made it meanwhile.
        if copy and copy.state == state:
            return copy
        content = _hash_of(local)
        if copy and copy.content == content:  # The file was only touched.
            remove_drafts(copy.folder)
            write_json(copy.folder / _RECORD, copy._replace(state=state)._asdict())
            return copy._replace(state=state)
        _discard(_folder(source, column))  # First, so that the cache never needs room for two.
        copy = Copy(source, state, content, [], column)
        with _open(local, column) as file, replacing(copy.folder) as draft:
            _unpack(local, file, copy, draft)
        return copy


def _as_local(source: str) -> ContextManager[Path]:
    return Object.at(source).copy() if is_url(source) else nullcontext(Path(source))


def unpacked_videos(source: str, column: str, state: str) -> str:
    """The shard of `unpacked`. It asks the disk less, for as long as the file's `state` stays."""
    known_state, shard = _known.get((source, column), ("", ""))
    if known_state != state or not Path(shard).is_file():
        shard = str(unpacked(str(as_path(source).absolute()), column).videos)
        _known[source, column] = state, shard
    return shard


def remove_stale_copies() -> None:
    """Those of files that are gone or have another size, and the drafts of killed processes."""
    stale = [path.parent for path in _root().glob(f"[!.]*/{_RECORD}") if _is_stale(path.parent)]
    if not stale and not any(_root().glob(".*.partial")):
        return
    # If another process is at work there, or nothing can be written, this can wait for the next time.
    with suppress(StorageError, OSError), _thread_lock, locked(_root(), taken=StorageError()):
        remove_drafts(_root())
        for folder in filter(_is_stale, stale):
            _discard(folder)


def make_room_for(sizes: Mapping[str, int]) -> None:
    """For the copies of objects of these sizes, by URL. Those of other objects go as far as the cache's limit asks."""
    room = cache.limit() - sum(sizes.values())
    if room < 0:
        raise StorageError(
            f"The videos in Parquet files cannot be read by ranges, so {min(sizes)} and the files beside it need "
            f"{sum(sizes.values()) / 1e9:.3g} GB of the cache. Raise FREEZEFRAME_CACHE_GB, or pack them in tar shards."
        )
    with _thread_lock, locked(_root()):
        records = sorted(_root().glob(f"[!.]*/{_RECORD}"), key=lambda record: -record.stat().st_mtime)
        for copy in filter(None, (_read_record(record.parent) for record in records)):
            if is_url(copy.source) and copy.source not in sizes:
                room -= int(copy.state.partition(":")[0])
                if room < 0:
                    _discard(copy.folder)


def _is_stale(folder: Path) -> bool:
    copy = _read_record(folder)
    if copy is not None and is_url(copy.source):  # This command may have no business with its store.
        return False
    try:
        return copy is not None and not copy.state.startswith(f"{Path(copy.source).stat().st_size}:")
    except OSError as error:
        return isinstance(error, (FileNotFoundError, NotADirectoryError))


def _discard(folder: Path) -> None:
    """As a draft, it is still removed if this process is killed halfway."""
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}.partial"))
        remove_drafts(folder.parent)


def _hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BUFFER_BYTES):
            digest.update(block)
    return digest.hexdigest()[:32]


def _open(path: Path, column: str) -> pq.ParquetFile:
    """With a buffer, Arrow reads a page at a time, and not all of a row group."""
    try:
        with native_path(path) as name:
            file = pq.ParquetFile(name, pre_buffer=False, buffer_size=BUFFER_BYTES, page_checksum_verification=True)
    except pa.ArrowException as error:
        raise OSError(f"it is not a readable Parquet file: {first_line(error)}") from None
    if column not in byte_columns(file.schema_arrow):
        raise OSError(f"it has no column '{column}' of bytes")
    return file


def byte_columns(schema: pa.Schema) -> list[str]:
    """The columns of bytes, or of the hub's `{bytes, path}`."""
    kinds = {field.name: field.type for field in schema}
    return [name for name, kind in kinds.items() if _is_binary(kind) or _has_field(kind, "bytes")]


def _is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index(name) >= 0


def _holds_binary(kind: pa.DataType) -> bool:
    return _is_binary(kind) or any(_holds_binary(kind.field(index).type) for index in range(kind.num_fields))


def _unpack(local: Path, file: pq.ParquetFile, copy: Copy, draft: Path) -> None:
    """A damaged row group loses its rows from the damage on, and is added to the copy's faults."""
    schema = file.schema_arrow
    kind = schema.field(copy.column).type
    leaf = copy.column if _is_binary(kind) else f"{copy.column}.bytes"
    names = [f"{copy.column}.path"] if _has_field(kind, "path") else []
    # Other bytes, such as audio, are no captions, and would fill the memory.
    others = [field.name for field in schema if field.name != "video" and not _holds_binary(field.type)]
    draft.mkdir()
    tables = []
    first = 0
    with tarfile.open(draft / copy.videos.name, "w") as tar, ProgressBar("unpacking", file.metadata.num_rows) as bar:
        add = partial(_add_video, tar, copy, {})
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            videos: list[str] = []
            try:
                table = file.read_row_group(group, [*others, *names], use_threads=False)
                paths = [(cell or {}).get("path") for cell in table[copy.column].to_pylist()] if names else [""] * count
                for path, content in zip(paths, read_cells(local, file, group, leaf, draft)):
                    # A row with no bytes names a file of its own.
                    videos.append(add(content, path or "", first + len(videos)) if content else path or "")
                    bar.advance()
                reason = "its pages hold too few"
            except (OSError, ValueError, pa.ArrowException) as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", None):  # The file is not to blame.
                    raise
                reason = first_line(error).rstrip(".")
            if len(videos) < count:
                copy.faults.append(f"rows {first + len(videos) + 1:,} to {first + count:,} are damaged ({reason})")
            if videos:
                columns = {name: table[name][: len(videos)] for name in others}
                tables.append(pa.table({"video": pa.array(videos, pa.large_string()), **columns}))
            first += count
    empty = pa.schema([("video", pa.large_string()), *map(schema.field, others)]).empty_table()
    with native_path(draft / copy.rows.name) as name:
        pq.write_table(pa.concat_tables(tables) if tables else empty, name, write_page_checksum=True)
    write_json(draft / _RECORD, copy._asdict())


def _add_video(tar: Any, copy: Copy, added: dict[str, str], content: bytes, path: str, row: int) -> str:
    """Returns its path. `added` has those by hash: a video comes again with each caption, and must stay one video."""
    digest = hashlib.blake2b(content, digest_size=_HASH_BYTES).hexdigest()
    if digest not in added:
        # A run knows its data by these names, so they must not change.
        numbered = f"{Path(copy.source).stem}-{row}{'.jpg' if copy.column in _PICTURE_COLUMNS else '.mp4'}"
        info = tarfile.TarInfo(Path(path).name if path.lower().endswith(MEDIA_SUFFIXES) else numbered)
        info.size, info.uname = len(content), digest
        tar.addfile(info, io.BytesIO(content))
        tar.members.clear()
        offset = tar.offset - -(-info.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
        added[digest] = escape_name(Member(copy.source, offset, info.size, info.name, digest, copy.column).path)
    return added[digest]
