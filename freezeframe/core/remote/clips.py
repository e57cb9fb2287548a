"""A remote clip for a decoder, which has no network: a local copy, or for a long video, blocks through its parent.

So a decoder's deadline is for decoding alone, and no fault of a store can reach it and pass for a damaged file.
"""

from __future__ import annotations

import tarfile
from contextlib import ExitStack, contextmanager, suppress
from typing import Iterator

from freezeframe.core.archives import StaleMemberError, locate
from freezeframe.core.errors import FreezeframeError
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.requests import ChangedError
from freezeframe.core.tars import Member

_MOST_BYTES_COPIED = 32 << 20  # A longer video is read by seeking, and a segment needs only a part of it.
_USUAL_HEADER_BYTES = 3 * tarfile.BLOCKSIZE  # With the extended header that WebDataset's writer adds.
_BYTES_AMONG_FRAMES = 8 << 10  # For a caption and a JSON file that lie between a sample's frames.


@contextmanager
def local_clip(path: str) -> Iterator[str | Object]:
    """The path of a local file or member with the same bytes, valid within the block; or else a long video's object.

    Raises OSError if there is no such clip.
    """
    with ExitStack() as stack:
        try:
            found = stack.enter_context(_local_clip(path))
        except ChangedError:  # Its status has been forgotten, so this reads the new version.
            found = stack.enter_context(_local_clip(path))
        yield found


@contextmanager
def _local_clip(path: str) -> Iterator[str | Object]:
    member = Member.of(path)
    if member is not None and member.column:
        tar, (entry,) = locate(member)
        yield Member(tar, entry.offset, entry.size, entry.name).path
        return
    whole = Object.at(member.shard if member else path)
    if whole.status.is_folder:
        raise IsADirectoryError(0, "a folder of frames is read only from a disk or in a shard", path)
    if member is not None:
        with _local_member(whole, member) as local:
            yield local.path
    elif whole.status.size > _MOST_BYTES_COPIED:
        yield whole
    else:
        with whole.copy() as copy:
            yield str(copy)


@contextmanager
def _local_member(shard: Object, member: Member) -> Iterator[Member]:
    """One request fetches it with its headers, which makes a small shard of its own."""
    start, end = (0, shard.status.size) if shard.is_cached else _likely_range(member)
    with shard.copy(start, end) as copy:
        local = member._replace(shard=str(copy), offset=member.offset - start)
        if (end >= shard.status.size and start == 0) or _is_held(local):
            yield local
            return
    entries = locate(member).entries  # The shard has been repacked, or has unusual headers.
    start = min(entry.header for entry in entries)
    with shard.copy(start, max(entry.offset + entry.size for entry in entries)) as copy:
        yield member._replace(shard=str(copy), offset=0 if member.frames else entries[0].offset - start)


def _likely_range(member: Member) -> tuple[int, int]:
    end = member.offset + member.size
    if not member.frames:
        return max(0, member.offset - _USUAL_HEADER_BYTES), end
    return member.offset, end + member.frame_count * (_USUAL_HEADER_BYTES + tarfile.BLOCKSIZE) + _BYTES_AMONG_FRAMES


def _is_held(local: Member) -> bool:
    try:
        return locate(local).bytes_held() == local.size
    except StaleMemberError:
        return False


def fetch_ahead(path: str) -> None:
    """Brings a clip into the cache, or the ends of a long video, where its header is. Reading it reports any fault."""
    with suppress(OSError, FreezeframeError), local_clip(path) as found:
        if isinstance(found, Object):
            found.block_at(0)
            found.block_at(found.status.size - 1)
