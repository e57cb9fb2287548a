"""Objects as files that can be read and sought in, and local copies of objects and of their ranges."""

from __future__ import annotations

import io
import os
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Callable, ContextManager, Iterator, NamedTuple, Tuple

from freezeframe.core.remote import cache, objects
from freezeframe.core.remote.objects import Status

# From a position and the number of bytes wanted there, to some bytes that include that position, and their start.
Fetch = Callable[[int, int], Tuple[int, bytes]]

_WINDOW_BYTES = 2 << 10  # It holds a tar member's headers.
_BLOCK_BYTES = 1 << 20
_REQUEST_BYTES = 4 << 20  # A longer range takes several requests, so that a fault repeats little and memory is bounded.


class Object(NamedTuple):
    """One version of an object."""

    url: str
    status: Status

    @classmethod
    def at(cls, url: str) -> Object:
        return cls(url, objects.status(url))

    def copy(self, start: int = 0, end: int | None = None) -> ContextManager[Path]:
        """A local file of those bytes, by default all, which stays in the cache for as long as the block lasts."""
        end = self.status.size if end is None else min(end, self.status.size)
        return cache.held(self._entry(start, end), partial(self.pieces, start, end))

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        for first in range(start, end, _REQUEST_BYTES):
            yield objects.read(self.url, self.status, first, min(first + _REQUEST_BYTES, end))

    def _entry(self, start: int, end: int) -> Path:
        key = f"{self.url}\0{self.status.version}\0{start}"
        return cache.path_of(key, max(0, end - start), PurePosixPath(self.url).suffix)

    @property
    def is_cached(self) -> bool:
        return cache.is_whole(self._entry(0, self.status.size))

    def open_copy(self) -> BinaryIO:
        """For an object that is worth having whole."""
        with self.copy() as path:
            return path.open("rb")

    def open_blocks(self) -> BinaryIO:
        """For reading much of it."""
        return self._open(self.block_at)

    def open_windows(self, keep: bool = True) -> BinaryIO:
        """For reading a little here and there. Without `keep`, that does not enter the cache."""
        return self._open(partial(self._window_at, keep))

    def _open(self, fetch: Fetch) -> BinaryIO:
        return self.open_copy() if self.is_cached else open_fetching(self.url, self.status.size, fetch)

    def block_at(self, position: int, wanted: int = 1) -> tuple[int, bytes]:
        start = position - position % _BLOCK_BYTES
        with self.copy(start, start + _BLOCK_BYTES) as path:
            return start, path.read_bytes()

    def _window_at(self, keep: bool, position: int, wanted: int) -> tuple[int, bytes]:
        end = min(position + max(wanted, _WINDOW_BYTES), self.status.size)
        if not keep:
            return position, b"".join(self.pieces(position, end))
        with self.copy(position, end) as path:
            return position, path.read_bytes()


def open_fetching(url: str, size: int, fetch: Fetch) -> Any:
    return _FetchingFile(url.rpartition("/")[2], size, fetch)


class _FetchingFile(io.BufferedIOBase):
    """It keeps its last few fetches, since a parser often goes back to a header."""

    _FETCHES_KEPT = 6

    def __init__(self, name: str, size: int, fetch: Fetch) -> None:
        self.name = name
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._fetched: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < end:
            start, data = self._covering(self._position, end - self._position)
            parts.append(data[self._position - start : end - start])
            self._position += len(parts[-1])
        return b"".join(parts)

    read1 = read

    def _covering(self, position: int, wanted: int) -> tuple[int, bytes]:
        for start, data in self._fetched:
            if start <= position < start + len(data):
                return start, data
        self._fetched = [self._fetch(position, wanted), *self._fetched[: self._FETCHES_KEPT - 1]]
        return self._fetched[0]
