"""Files inside tar shards, which are read in place. Their paths say where: `00003.tar@1536+80211/clip.mp4`."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_MEMBER = re.compile(r"(.+\.tar)@(\d+)\+(\d+)/(.+)", re.DOTALL | re.IGNORECASE)


class Member(NamedTuple):
    shard: str
    offset: int  # Of its first byte in the shard.
    size: int
    name: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Member | None:
        """None for an ordinary file."""
        text = os.fspath(path)
        match = _MEMBER.fullmatch(text) if "@" in text else None
        return cls(match[1], int(match[2]), int(match[3]), match[4]) if match else None

    @property
    def path(self) -> str:
        return f"{self.shard}@{self.offset}+{self.size}/{self.name}"


class FileStatus(NamedTuple):
    """A member has its own size, and its shard's status otherwise."""

    size: int
    on_disk: os.stat_result


def status_of(path: str | os.PathLike[str]) -> FileStatus:
    """The size of a member is what its shard really holds of it, which is less if that was cut short."""
    member = Member.of(path)
    if member is None:
        status = Path(path).stat()
        return FileStatus(status.st_size, status)
    status = Path(member.shard).stat()
    return FileStatus(max(0, min(member.size, status.st_size - member.offset)), status)


def open_file(path: str | os.PathLike[str]) -> BinaryIO:
    """Opens a file or a member for reading."""
    member = Member.of(path)
    if member is None:
        return Path(path).open("rb")
    return io.BufferedReader(_MemberFile(Path(member.shard).open("rb"), member))


class _MemberFile(io.RawIOBase):
    def __init__(self, shard: BinaryIO, member: Member) -> None:
        self._shard = shard
        self._member = member
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._member.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._member.size - self._position))
        data = os.pread(self._shard.fileno(), count, self._member.offset + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._shard.close()
        super().close()
