"""Clips inside tar shards and Parquet files. Their paths say where: `00003.tar@1536+80211;hash=5f0e81c2/clip.mp4`.

An offset is only where to look first. The header and the bytes there are checked, so a shard may be repacked.
"""

from __future__ import annotations

import bisect
import io
import os
import posixpath
import shutil
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, BinaryIO, Iterable, Iterator, NamedTuple, Sequence

from freezeframe.core.states import FileStatus, open_whole_file, whole_status
from freezeframe.core.tars import Entry, Member, entries_at, read_at, read_entries, sampled_checksum

_REMEMBERED_MEMBERS = 256  # Reading a clip opens it several times.
_REMEMBERED_SHARDS = 64
_BUFFER_BYTES = 8 << 10  # A newer Python would read far more than a look at a header needs.


class StaleMemberError(OSError):
    """The shard has changed since the member's path was written down, and the member cannot be found in it."""


class Location(NamedTuple):
    """Where a member's bytes lie now."""

    tar: str
    entries: tuple[Entry, ...]  # One, or its frames in their order.

    def paths(self) -> list[str]:
        """Of each entry, as a member of its own."""
        return [Member(self.tar, entry.offset, entry.size, entry.name).path for entry in self.entries]

    def bytes_held(self) -> int:
        """Fewer than the member's size, if its shard was cut short."""
        shard_size = status_of(self.tar).size
        return sum(max(0, min(entry.size, shard_size - entry.offset)) for entry in self.entries)


def locate(member: Member) -> Location:
    """Raises OSError if its shard cannot be read, or no longer holds it."""
    state = status_of(member.shard).state
    tar = member.shard
    if member.column:
        from freezeframe.core.unpacking import unpacked_videos  # Only Parquet needs Arrow, which is slow to import.

        tar = unpacked_videos(member.shard, member.column, state)
    return Location(tar, _find(member, tar, state))


@lru_cache(maxsize=_REMEMBERED_MEMBERS)
def _find(member: Member, tar: str, state: str) -> tuple[Entry, ...]:
    """`state` is in the cache key, so that a shard that changes is checked again."""
    with open_whole_file(tar) as file:
        if member.frames:
            nearby = islice(_named(member, read_entries(file, member.offset)), member.frame_count)
            in_place = _candidates(member, nearby)
        else:
            in_place = _candidates(member, _named(member, entries_at(file, member.offset)))
        for entries in in_place:
            if _has_content(member, file, entries):
                return entries
        named = list(_candidates(member, _named(member, _entries_like(member, tar, state))))
        found = [entries for entries in named if _has_content(member, file, entries)]
    if len(found) == 1 or (found and member.hash):
        return found[0]
    if found:
        raise StaleMemberError(f"its shard has been repacked, and holds {len(found)} members of this name and size")
    if member.column:
        raise StaleMemberError("its Parquet file has changed, and no longer holds this video")
    raise StaleMemberError(f"its shard has changed, and {'has other content' if named else 'has nothing'} by this name")


def _entries_like(member: Member, tar: str, state: str) -> list[Entry]:
    by_key = _entries_by_key(tar, bool(member.column), state)
    return by_key.get(member.hash if member.column else _key(member.name), [])


@lru_cache(maxsize=_REMEMBERED_SHARDS)
def _entries_by_key(tar: str, by_hash: bool, state: str) -> dict[str, list[Entry]]:
    by_key: dict[str, list[Entry]] = {}
    with open_whole_file(tar) as file:
        for entry in read_entries(file):
            by_key.setdefault(entry.owner if by_hash else _key(entry.name), []).append(entry)
    return by_key


def _key(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def _plain(name: str) -> str:
    """`tar cf shard.tar .` puts `./` before each name, which paths lose on their way here."""
    return posixpath.normpath(name).lstrip("/")


def _frame_number(member: Member, entry: Entry) -> int | None:
    before, _, after = member.frames.rpartition("*")
    name, start = _plain(entry.name), _plain(member.name) + before
    number = name[len(start) : len(name) - len(after)]
    return int(number) if name.startswith(start) and name.endswith(after) and number.isdecimal() else None


def _named(member: Member, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Those that go by the member's name. The copy of a Parquet file has each video's hash as its owner."""
    if member.column:
        return (entry for entry in entries if entry.owner == member.hash)
    if member.frames:
        return (entry for entry in entries if _frame_number(member, entry) is not None)
    return (entry for entry in entries if _plain(entry.name) == _plain(member.name))


def _candidates(member: Member, named: Iterable[Entry]) -> Iterator[tuple[Entry, ...]]:
    """Each entry by itself, or the frames of each sample. Another sample begins where a number comes again."""
    if not member.frames:
        yield from ((entry,) for entry in named)
        return
    samples: list[dict[Any, Entry]] = []
    for entry in named:
        number = _frame_number(member, entry)
        if not samples or number in samples[-1]:
            samples.append({})
        samples[-1][number] = entry
    yield from (tuple(frames[number] for number in sorted(frames)) for frames in samples)


def _has_content(member: Member, file: BinaryIO, entries: Sequence[Entry]) -> bool:
    if sum(entry.size for entry in entries) != member.size:
        return False
    if member.column or not member.hash:  # Format versions 1 and 2 wrote paths without one.
        return True
    return sampled_checksum(file, entries) in (member.hash, "")  # What is cut short is refused for that.


def status_of(path: str | Path) -> FileStatus:
    """The size of a member is what its shard really holds of it, which is less if that was cut short."""
    member = Member.of(path)
    status = whole_status(member.shard if member else str(path))
    if member is None:
        return status
    is_whole = member.column or member.offset + member.size <= status.size
    size = member.size if is_whole else locate(member).bytes_held()
    return status._replace(size=size, state=f"{size}:{status.state.partition(':')[2]}")


def open_file(path: str | Path) -> BinaryIO:
    """Opens a file, an object or a member for reading. A sample of frames reads as one frame after another."""
    member = Member.of(path)
    if member is None:
        return open_whole_file(str(path))
    tar, entries = locate(member)
    return io.BufferedReader(_MemberFile(open_whole_file(tar), entries, closes_shard=True), _BUFFER_BYTES)


def view_of(shard: BinaryIO, entries: Sequence[Entry]) -> BinaryIO:
    """Their bytes as one file, which reads no more of the open shard than it is asked for."""
    return io.BufferedReader(_MemberFile(shard, entries, closes_shard=False), buffer_size=1)


def copy_out(path: str, target: Path) -> Path:
    """Copies a clip to `target` under its own suffix, or a sample's frames into a folder there. Returns that path."""
    member = Member.of(path)
    if member is not None and member.frames:
        target.mkdir()
        for number, frame in enumerate(locate(member).paths()):
            copy_out(frame, target / f"{number:06d}")
        return target
    target = target.with_suffix(Path(path).suffix)
    with open_file(path) as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return target


class _MemberFile(io.RawIOBase):
    def __init__(self, shard: BinaryIO, entries: Sequence[Entry], closes_shard: bool) -> None:
        self._shard, self._entries, self._closes_shard = shard, entries, closes_shard
        self._ends = list(accumulate(entry.size for entry in entries))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._ends[-1]}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        index = bisect.bisect_right(self._ends, self._position)
        if index == len(self._entries):
            return 0
        entry, left = self._entries[index], self._ends[index] - self._position
        data = read_at(self._shard, entry.offset + entry.size - left, min(len(buffer), left))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._closes_shard:
            self._shard.close()
        super().close()
