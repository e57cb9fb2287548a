"""A hit as media: saved clips, and the server's thumbnails and previews."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from collections import OrderedDict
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
from freezeframe.search.library import IndexedFiles

_LONGEST_STEM = 50  # In characters, of up to four bytes each; a name may have 255 bytes.


@dataclass(frozen=True)
class Stretch:
    """A part of an indexed file, in seconds from its first frame. A picture's is all of it."""

    path: Path
    version: str
    start: float
    end: float

    @classmethod
    def of(cls, files: IndexedFiles, number: int, duration: float, start: float, end: float) -> Stretch:
        path = files.path(number)
        if duration == 0:
            return cls(path, files.version(number), 0, 0)
        if not 0 <= start < min(end, duration):
            raise ConfigError(f"{start:g} s to {end:g} s is no stretch of {path.name}, which lasts {duration:g} s.")
        if min(end, duration) - start > limits.CLIP_SECONDS:
            raise ConfigError(f"A clip may last {limits.CLIP_SECONDS:,} s, not {min(end, duration) - start:,.0f}.")
        return cls(path, files.version(number), start, min(end, duration))

    @property
    def is_picture(self) -> bool:
        return self.end == 0

    @property
    def file_name(self) -> str:
        """It differs for any other content or times, so saving again in one folder replaces only the same clip."""
        stem = f"{self.path.stem[:_LONGEST_STEM]}_{self.version[:8]}"
        return f"{stem}{self.path.suffix}" if self.is_picture else f"{stem}_{self.start:g}-{self.end:g}s.mp4"


def save(stretch: Stretch, out: Path, reader: Reader) -> Path:
    """`out` is a file if it ends as a video or a picture does, and otherwise a folder."""
    target = out / stretch.file_name
    if out.suffix.lower() in MEDIA_SUFFIXES and not out.is_dir():
        if out.suffix.lower() != target.suffix.lower():
            raise StorageError(f"This hit is saved as a {target.suffix} file, so it cannot be called {out.name}.")
        if os.path.lexists(out):
            raise StorageError(f"{out} exists, and the clip would replace it. Choose another path.")
        target = out
    with replacing(target) as draft:
        if stretch.is_picture:
            shutil.copyfile(stretch.path, draft)
        else:
            draft.touch()
            reader.write_clip(str(stretch.path), stretch.start, stretch.end, draft)
    return target


_MOST_FOR_THUMBNAILS, _FOR_PREVIEWS, _FOR_CLIPS = 4, 2, 1
_KEPT_THUMBNAILS, _KEPT_CLIPS = 1024, 32
_POLL_SECONDS, _BLOCK_BYTES = 0.05, 1 << 18


@dataclass
class Encoding:
    """An MP4 that is being written, or has been. It is called off when the last client that waits for it leaves."""

    path: Path
    job: Future[None]
    clients: int = 0
    abandoned: bool = False

    @property
    def is_usable(self) -> bool:
        return not (self.abandoned or (self.job.done() and self.job.exception()))

    def abandon(self) -> None:
        self.abandoned = True
        self.job.cancel()
        self.path.unlink(missing_ok=True)  # The decoder stops when it sees that.

    async def wait(self, whole: bool, client_left: Callable[[], Awaitable[bool]]) -> None:
        """Until it is finished or, unless it must be `whole`, has begun. It raises what the decoder raised."""
        self.clients += 1
        try:
            while not (self.job.done() or self.abandoned or (not whole and self.path.stat().st_size)):
                if await client_left():
                    if self.clients == 1:
                        self.abandon()
                    return
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.clients -= 1
        if self.job.done() and not self.abandoned:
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
                self.abandon()


class MediaPool:
    """Each thread of its pools uses one decoder process at a time. Call its methods from the event loop."""

    def __init__(self) -> None:
        self._reader = Reader()
        self._thumbnails = ThreadPoolExecutor(min(max(2, cores()), _MOST_FOR_THUMBNAILS))
        self._questions = ThreadPoolExecutor(1)  # A click must not wait behind a page of thumbnails.
        self._previews = ThreadPoolExecutor(_FOR_PREVIEWS)
        self._clips = ThreadPoolExecutor(_FOR_CLIPS)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._encodings: OrderedDict[tuple[Stretch, bool], Encoding] = OrderedDict()
        self._cached_thumbnail = lru_cache(maxsize=_KEPT_THUMBNAILS)(self._thumbnail)

    def close(self) -> None:
        for encoding in self._encodings.values():
            encoding.abandon()
        self._reader.close()
        for pool in (self._thumbnails, self._questions, self._previews, self._clips):
            pool.shutdown()
        if self._scratch is not None:
            self._scratch.cleanup()

    async def thumbnail(self, path: Path, version: str, position: float, side: int) -> bytes:
        return await asyncio.wrap_future(self._thumbnails.submit(self._cached_thumbnail, path, version, position, side))

    def _thumbnail(self, path: Path, version: str, position: float, side: int) -> bytes:
        """`version` is there so that other content under the same path is read again."""
        return encode_jpeg(self._reader.read(str(path), [position], side)[0], 85)

    async def is_plain(self, path: Path) -> bool:
        return await asyncio.wrap_future(self._questions.submit(self._reader.is_plain, str(path)))

    def encoding(self, stretch: Stretch, preview: bool) -> Encoding:
        """One that is finished or under way, or else a new one."""
        encoding = self._encodings.pop((stretch, preview), None)
        if encoding is None or not encoding.is_usable:
            if encoding is not None:
                encoding.abandon()
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="freezeframe-")
            path = Path(self._scratch.name, f"{os.urandom(8).hex()}.mp4")
            path.touch()
            arguments = (str(stretch.path), stretch.start, stretch.end, path, preview)
            encoding = Encoding(
                path, (self._previews if preview else self._clips).submit(self._reader.write_clip, *arguments)
            )
        self._encodings[stretch, preview] = encoding
        for key in list(self._encodings)[:-_KEPT_CLIPS]:
            if not self._encodings[key].clients:
                self._encodings.pop(key).abandon()
        return encoding
