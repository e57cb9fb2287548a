"""The headers of a tar file: which members it holds, where their bytes lie, and where it is damaged.

A `Member` is such a place, written as a path.
"""

from __future__ import annotations

import os
import re
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple, Sequence
from urllib.parse import quote, unquote

_BLOCK = tarfile.BLOCKSIZE
_END_BYTES = 2 * _BLOCK  # An archive ends in two blocks of zeros, and more zeros fill its last record.
_MAX_PADDING_BYTES = 3 * tarfile.RECORDSIZE + _END_BYTES  # `tar -A` leaves the padding of both archives.
_MAX_RECORD_BYTES = 4 << 20  # What `tar -b` makes, where it is not the default.
_MAX_HEADER_BLOCKS = 12  # A long name takes an extended header, whose text precedes the usual one.
_SAMPLE_BYTES = 4096
_DETAILS = r"(?:;frames=(?P<frames>[^;/]+);count=(?P<count>\d{1,9}))?(?:;hash=(?P<hash>\w+))?"
_PLACE = r"@(?P<offset>\d{1,18})\+(?P<size>\d{1,18})(?:;column=(?P<column>[^;/]+))?"
_MEMBER = re.compile(rf"(?P<shard>.+){_PLACE}{_DETAILS}/(?P<name>.+)", re.DOTALL)


class Member(NamedTuple):
    """A file of a tar shard, a sample of numbered frames in one, or a cell of a Parquet file."""

    shard: str
    offset: int  # Of its first byte in the shard, or in a Parquet file's unpacked copy. For frames, of their header.
    size: int
    name: str
    hash: str = ""  # Of its content, since a repacked shard may give its name to another clip of its size.
    column: str = ""  # That of a Parquet file.
    frames: str = ""  # What follows `name` in the names of its frames, with `*` for the number.
    frame_count: int = 0

    @classmethod
    def of(cls, path: str | Path) -> Member | None:
        """None for an ordinary file."""
        text = str(path)
        match = _MEMBER.fullmatch(text) if "@" in text else None
        if match is None or not (match["column"] or match["shard"].lower().endswith(".tar")):
            return None
        column, frames = (unquote(match[name] or "", errors="surrogateescape") for name in ("column", "frames"))
        place = (match["shard"], int(match["offset"]), int(match["size"]), match["name"])
        return cls(*place, match["hash"] or "", column, frames, int(match["count"] or 0))

    @property
    def path(self) -> str:
        details = {"column": self.column, "frames": self.frames, "count": self.frame_count, "hash": self.hash}
        given = (f";{key}={quote(os.fsencode(str(value)), safe='*')}" for key, value in details.items() if value)
        return f"{self.shard}@{self.offset}+{self.size}{''.join(given)}/{self.name}"


class Entry(NamedTuple):
    """A regular file in a tar file."""

    name: str
    offset: int  # Of its first byte.
    size: int
    header: int = 0  # Where its first header starts.
    owner: str = ""

    @classmethod
    def of(cls, info: tarfile.TarInfo) -> Entry:
        return cls(info.name, info.offset_data, info.size, info.offset, info.uname)


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


def size_of_open(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def read_entries(file: BinaryIO, start: int = 0, faults: list[str] | None = None) -> Iterator[Entry]:
    """Reads only headers, from the byte `start`. Past a damaged one, it finds the next that is good.

    `faults` gets a clause for each stretch that is damaged or missing.
    """
    end = start  # Of the last member.
    file.seek(start)
    with suppress(tarfile.TarError, ValueError):
        archive: Any = tarfile.TarFile(fileobj=file, ignore_zeros=True)
        while (info := archive.next()) is not None:
            archive.members.clear()  # It would otherwise keep every header.
            if faults is not None and info.offset > end and not _is_padding(file, end, info.offset):
                faults.append(f"it is damaged from byte {end:,} to {info.offset:,}")
            end = archive.offset
            if info.isfile():
                yield Entry.of(info)
    size = size_of_open(file)
    if faults is not None and not _is_padding(file, end, size):
        faults.append(f"it is cut short or damaged from byte {min(end, size):,} on" if end else "it is not a tar file")


def _is_padding(file: BinaryIO, start: int, end: int) -> bool:
    """Whether an archive ends there. A longer stretch of zeros is a part that a download never filled."""
    length = end - start
    record = 1 << (length - _END_BYTES).bit_length()
    fills_record = record <= _MAX_RECORD_BYTES and end % record == 0
    if length < _BLOCK or not (length <= _MAX_PADDING_BYTES or fills_record):
        return False
    return read_at(file, start, length) == bytes(length)


def entries_at(file: BinaryIO, offset: int) -> Iterator[Entry]:
    """The member whose bytes start at `offset`: as its own header has it, and then as any extended one does."""
    for header in range(offset - _BLOCK, max(-1, offset - _BLOCK * _MAX_HEADER_BLOCKS), -_BLOCK):
        file.seek(header)
        with suppress(tarfile.TarError, ValueError):
            info = tarfile.TarFile(fileobj=file).next()
            if info is not None and info.isfile() and info.offset_data == offset:
                yield Entry.of(info)


def sampled_checksum(file: BinaryIO, entries: Sequence[Entry]) -> str:
    """Of the start, the middle and the end of the first, the middle and the last entry; empty if any is cut short.

    Runs and stores keep it in their paths, so it must not change.
    """
    if max(entry.offset + entry.size for entry in entries) > size_of_open(file):
        return ""
    value = 0
    for index in sorted({0, len(entries) // 2, len(entries) - 1}):
        value = add_samples(file, entries[index], 3, value)
    return f"{value:08x}"


def add_samples(file: BinaryIO, entry: Entry, count: int, crc: int) -> int:
    length = min(entry.size, _SAMPLE_BYTES)
    for start in sorted({sample * (entry.size - length) // (count - 1) for sample in range(count)}):
        crc = zlib.crc32(read_at(file, entry.offset + start, length), crc)
    return crc
