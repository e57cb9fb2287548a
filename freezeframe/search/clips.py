"""Saving a hit as a clip of its own."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import replacing
from freezeframe.media.reading import Reader
from freezeframe.media.suffixes import MEDIA_SUFFIXES
from freezeframe.search.indexed_files import IndexedFiles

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
