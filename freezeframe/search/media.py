"""Rendering search hits: saved clips, and the server's thumbnails and transcoded previews."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import AsyncIterator, Awaitable, Callable

from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import replacing
from freezeframe.core.host import cores
from freezeframe.media.frames import MEDIA_SUFFIXES, encode_jpeg
from freezeframe.media.reading import Reader

_MAX_STEM_CHARACTERS = 50  # A character takes up to four bytes, and a file name may have 255.
_CACHED_THUMBNAILS = 1024
_CACHED_TRANSCODES = 32
_POLL_SECONDS = 0.05
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class Segment:
    """A segment of an indexed file, in seconds from its first frame. For a picture, both times are 0."""

    path: Path
    version: str
    start: float
    end: float

    @classmethod
    def of(cls, path: Path, version: str, duration: float, start: float, end: float) -> Segment:
        if duration == 0:
            return cls(path, version, 0, 0)
        if not 0 <= start < min(end, duration):
            raise ConfigError(f"{start:g} s to {end:g} s is not a segment of {path.name}, which lasts {duration:g} s.")
        if min(end, duration) - start > limits.CLIP_SECONDS:
            raise ConfigError(f"A clip may last {limits.CLIP_SECONDS:,} s, not {min(end, duration) - start:,.0f}.")
        return cls(path, version, start, min(end, duration))

    @property
    def is_picture(self) -> bool:
        return self.end == 0

    @property
    def file_name(self) -> str:
        """It includes the content's version and the times, so that saving to a folder replaces only the same clip."""
        stem = f"{self.path.stem[:_MAX_STEM_CHARACTERS]}_{self.version[:8]}"
        return f"{stem}{self.path.suffix}" if self.is_picture else f"{stem}_{self.start:g}-{self.end:g}s.mp4"


def save(segment: Segment, out: Path) -> Path:
    """`out` is a file if it has the extension of a video or a picture, and otherwise a folder."""
    target = out / segment.file_name
    if out.suffix.lower() in MEDIA_SUFFIXES and not out.is_dir():
        if out.suffix.lower() != target.suffix.lower():
            raise StorageError(f"This hit is saved as a {target.suffix} file, so it cannot be called {out.name}.")
        if os.path.lexists(out):
            raise StorageError(f"{out} exists, and the clip would replace it. Choose another path.")
        target = out
    with replacing(target) as draft:
        if segment.is_picture:
            shutil.copyfile(segment.path, draft)
        else:
            draft.touch()
            Reader().transcode(str(segment.path), segment.start, segment.end, draft)
    return target


@dataclass
class Transcode:
    """An MP4 that is being written, or has been. It is cancelled when its last waiting client disconnects."""

    path: Path
    job: Future[None]
    clients: int = 0
    cancelled: bool = False

    @property
    def is_usable(self) -> bool:
        return not (self.cancelled or (self.job.done() and self.job.exception()))

    def cancel(self) -> None:
        self.cancelled = True
        self.job.cancel()
        self.path.unlink(missing_ok=True)  # The decoder stops when its output file is gone.

    async def wait(self, complete: bool, is_disconnected: Callable[[], Awaitable[bool]]) -> None:
        """Waits for the `complete` file, or else for its first bytes. It raises any error of the decoder."""
        self.clients += 1
        try:
            while not (self.job.done() or self.cancelled or (not complete and self.path.stat().st_size)):
                if await is_disconnected():
                    if self.clients == 1:
                        self.cancel()
                    return
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.clients -= 1
        if self.job.done() and not self.cancelled:
            self.job.result()

    async def stream(self) -> AsyncIterator[bytes]:
        """Its bytes, as they are written."""
        self.clients += 1
        try:
            with self.path.open("rb") as file:
                while True:
                    was_done = self.job.done()
                    if block := file.read(_BLOCK_BYTES):
                        yield block
                    elif was_done:
                        return
                    else:
                        await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.clients -= 1
            if self.clients == 0 and not self.job.done():
                self.cancel()


class MediaPool:
    """Runs the server's decoding. Each thread uses one decoder process at a time. Call it from the event loop."""

    def __init__(self) -> None:
        self._reader = Reader()
        self._thumbnail_pool = ThreadPoolExecutor(min(max(2, cores()), 4))
        self._probe_pool = ThreadPoolExecutor(1)  # A click on a hit must not wait behind a page of thumbnails.
        self._preview_pool = ThreadPoolExecutor(2)
        self._clip_pool = ThreadPoolExecutor(1)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._transcodes: dict[tuple[Segment, bool], Transcode] = {}  # The least recently used comes first.
        self._cached_thumbnail = lru_cache(maxsize=_CACHED_THUMBNAILS)(self._thumbnail)

    def close(self) -> None:
        for transcode in self._transcodes.values():
            transcode.cancel()
        self._reader.close()
        for pool in (self._thumbnail_pool, self._probe_pool, self._preview_pool, self._clip_pool):
            pool.shutdown()
        if self._scratch is not None:
            self._scratch.cleanup()

    async def thumbnail(self, path: Path, version: str, position: float, side: int) -> bytes:
        job = self._thumbnail_pool.submit(self._cached_thumbnail, path, version, position, side)
        return await asyncio.wrap_future(job)

    def _thumbnail(self, path: Path, version: str, position: float, side: int) -> bytes:
        """`version` is only part of the cache key, so that other content under the same path is read again."""
        return encode_jpeg(self._reader.read(str(path), [position], side)[0], quality=85)

    async def has_plain_timeline(self, path: Path) -> bool:
        return await asyncio.wrap_future(self._probe_pool.submit(self._reader.has_plain_timeline, str(path)))

    def transcode(self, segment: Segment, preview: bool) -> Transcode:
        """Reuses one that is finished or running, or else starts one."""
        transcode = self._transcodes.pop((segment, preview), None)
        if transcode is None or not transcode.is_usable:
            if transcode is not None:
                transcode.cancel()
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="freezeframe-")
            path = Path(self._scratch.name, f"{os.urandom(8).hex()}.mp4")
            path.touch()
            pool = self._preview_pool if preview else self._clip_pool
            job = pool.submit(self._reader.transcode, str(segment.path), segment.start, segment.end, path, preview)
            transcode = Transcode(path, job)
        self._transcodes[segment, preview] = transcode
        for key in list(self._transcodes)[:-_CACHED_TRANSCODES]:
            if not self._transcodes[key].clients:
                self._transcodes.pop(key).cancel()
        return transcode
