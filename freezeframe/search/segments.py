"""A segment of an indexed file, and saving it as a clip."""

from __future__ import annotations

import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from freezeframe.core import limits
from freezeframe.core.archives import Member, open_file
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import replacing
from freezeframe.core.remote.urls import is_url
from freezeframe.media.frames import MEDIA_SUFFIXES
from freezeframe.media.reading import Reader

_MAX_STEM_CHARACTERS = 50  # A character takes up to four bytes, and a file name may have 255.


@dataclass(frozen=True)
class Segment:
    """A segment of an indexed file, in seconds from its first frame. For a picture, both times are 0."""

    path: Path
    version: str
    start: float
    end: float

    def cut(self, start: float, end: float) -> Segment:
        """The part between two times of the file. An `end` that lies beyond this segment is brought forward."""
        if self.is_picture:
            return self
        if not self.start <= start < min(end, self.end):
            raise ConfigError(
                f"{start:g} s to {end:g} s is not a segment of {self.path.name}, which lasts {self.end:g} s."
            )
        return Segment(self.path, self.version, start, min(end, self.end))

    def require_transcodable(self) -> None:
        if self.end - self.start > limits.CLIP_SECONDS:
            raise ConfigError(f"A clip may last {limits.CLIP_SECONDS:,} s, not {self.end - self.start:,.0f}.")

    @property
    def is_picture(self) -> bool:
        return self.end == 0

    @property
    def is_local_file(self) -> bool:
        """Not so a shard's member or an object."""
        return not is_url(self.path) and Member.of(self.path) is None

    @property
    def file_name(self) -> str:
        """It includes the content's version and the times, so that other clips get other names."""
        stem = f"{self.path.stem[:_MAX_STEM_CHARACTERS]}_{self.version[:8]}"
        return f"{stem}{self.path.suffix}" if self.is_picture else f"{stem}_{self.start:g}-{self.end:g}s.mp4"

    def save(self, out: Path) -> Path:
        """`out` is a file if it has the extension of a video or a picture, and otherwise a folder.

        No file is replaced. In a folder, the clip gets a number if its name is taken by anything but the same clip.
        """
        self.require_transcodable()
        usual = out / self.file_name
        if out.suffix.lower() in MEDIA_SUFFIXES and not out.is_dir():
            if out.suffix.lower() != usual.suffix.lower():
                raise StorageError(f"This hit is saved as a {usual.suffix} file, so it cannot be called {out.name}.")
            if os.path.lexists(out):
                raise StorageError(f"{out} exists, and the clip would replace it. Choose another path.")
            return self._write(out)
        target, taken = usual, []
        while os.path.lexists(target):
            taken.append(target)
            target = out / f"{usual.stem}_{len(taken) + 1}{usual.suffix}"
        self._write(target)
        for earlier in taken:
            if earlier.is_file() and filecmp.cmp(earlier, target, shallow=False):
                target.unlink()
                return earlier
        return target

    def _write(self, target: Path) -> Path:
        with replacing(target) as draft:
            if self.is_picture:
                with open_file(self.path) as picture:
                    draft.write_bytes(picture.read())
            else:
                draft.touch()
                Reader().transcode(str(self.path), self.start, self.end, draft)
        return target
