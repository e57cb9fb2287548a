"""Caches of evenly spaced frames, in memory or on disk, from which a run of several epochs draws its samples.

A cache that has no room reads the frames that it would have held, so a run never depends on what fitted.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
import shutil
import zlib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from freezeframe.core.console import logger
from freezeframe.core.errors import MediaError, StorageError
from freezeframe.core.paths import cache_folder
from freezeframe.core.remote import cache
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.media.frames import decode_jpegs, encode_jpeg, segments_of, uniform_positions

_MEMORY_BYTES = 1 << 30
_JPEG_QUALITY = 90
_SAMPLED_CLIPS = 8
_SPARE_DISK_BYTES = 2e9  # The run's checkpoints may need the same disk.
_ENTRY_ROW = np.dtype([("start", "<u4"), ("size", "<u4"), ("checksum", "<u4")])
# A file that grows by a byte for each block that is written. Appending needs no lock between the writers.
_TALLY, _DISK_BLOCK = ".tally", 4096
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")


def automatic_count(frames: int) -> int:
    """How many to cache for samples of so many `frames`: at least two to choose from for each."""
    return max(8, 2 * frames)


class MemoryFrames:
    """For `data.memory_frames`. Each loader worker has its own."""

    def __init__(self, files: FrameSource, count: int) -> None:
        self._files = files
        self._positions = uniform_positions(count)[0]
        self._cached: dict[tuple[str, int | None], np.ndarray] = {}
        self._bytes = 0

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        chosen = segments_of(positions, len(self._positions))
        if (path, short_side) not in self._cached:
            if self._bytes >= _MEMORY_BYTES:
                return self._files.read(path, self._positions[chosen].tolist(), short_side)
            self._cached[path, short_side] = self._files.read(path, self._positions.tolist(), short_side)
            self._bytes += self._cached[path, short_side].nbytes
        return self._cached[path, short_side][chosen]


class DiskFrames:
    """For `data.cached_frames`. Whichever worker or process draws a clip first decodes it for all.

    A clip's entry is a file: an `_ENTRY_ROW` for each frame, and then their JPEGs.
    """

    def __init__(self, files: FrameSource, count: int, folder: Path | None) -> None:
        self._files = files
        self._positions = uniform_positions(count)[0]
        self._folder = folder
        free = shutil.disk_usage(folder).free if folder else 0
        self._room = max(0, min(cache.limit(), (free - _SPARE_DISK_BYTES) / 2))

    def describe(self, catalogue: Catalogue, short_side: int) -> str:
        """For the log: its size, as estimated from a few clips, and whether there is room for that."""
        about = f"{len(self._positions)} of each clip"
        if self._folder is None:
            return f"{about}, decoded in every epoch"
        kinds = (catalogue.in_files & (catalogue.is_picture == is_picture) for is_picture in (False, True))
        needed = sum(self._estimate(catalogue, np.flatnonzero(kind), short_side) for kind in kinds)
        where = f"in {self._folder.parent} until the run ends"
        if needed <= self._room:
            return f"{about}, decoded once: about {_in_units(needed)} {where}"
        return (
            f"{about} would take about {_in_units(needed)}, so only {self._room / needed:.0%} of the clips are kept "
            f"{where}. For more, raise FREEZEFRAME_CACHE_GB, or set FREEZEFRAME_CACHE to a larger disk."
        )

    def _estimate(self, catalogue: Catalogue, videos: np.ndarray, short_side: int) -> float:
        """The bytes that those clips would take."""
        sizes = []
        for video in rng_for("frame cache").permutation(videos)[:_SAMPLED_CLIPS].tolist():
            with suppress(MediaError):  # It is named when it is drawn.
                sizes.append(sum(map(len, set(self._fill(catalogue.path(video), short_side)))))
        return len(videos) * sum(sizes) / max(1, len(sizes))

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        chosen = segments_of(positions, len(self._positions))
        jpegs = self._stored(path, chosen, short_side)
        if jpegs is None and self._has_room():
            every_jpeg = self._fill(path, short_side)
            jpegs = [every_jpeg[number] for number in chosen]
        return decode_jpegs(jpegs or self._encode(path, self._positions[chosen], short_side))

    def holds(self, path: str, short_side: int | None) -> bool:
        return self._folder is not None and self._entry(path, short_side).exists()

    def _entry(self, path: str, short_side: int | None) -> Path:
        assert self._folder is not None
        return self._folder / cache.name_for(f"{len(self._positions)} {short_side} {path}")

    def _encode(self, path: str, positions: np.ndarray, short_side: int | None) -> list[bytes]:
        frames = self._files.read(path, positions.tolist(), short_side)
        return [encode_jpeg(frame, _JPEG_QUALITY, smallest=False) for frame in frames]

    def _stored(self, path: str, chosen: np.ndarray, short_side: int | None) -> list[bytes] | None:
        """None if the entry is missing or damaged."""
        if self._folder is None:
            return None
        with suppress(OSError, ValueError), self._entry(path, short_side).open("rb", buffering=0) as file:
            count = len(self._positions)
            rows = np.frombuffer(file.read(count * _ENTRY_ROW.itemsize), _ENTRY_ROW, count)[chosen].tolist()
            jpegs = [os.pread(file.fileno(), size, start) for start, size, _ in rows]
            if all(jpeg and zlib.crc32(jpeg) == checksum for jpeg, (*_, checksum) in zip(jpegs, rows)):
                return jpegs
        return None

    def _fill(self, path: str, short_side: int | None) -> list[bytes]:
        """Returns all the clip's frames, even if they cannot be written."""
        jpegs = self._encode(path, self._positions, short_side)
        starts, end = {}, len(jpegs) * _ENTRY_ROW.itemsize
        for jpeg in dict.fromkeys(jpegs):  # A picture's frames are all one.
            starts[jpeg], end = end, end + len(jpeg)
        rows = np.array([(starts[jpeg], len(jpeg), zlib.crc32(jpeg)) for jpeg in jpegs], _ENTRY_ROW)
        content, entry = b"".join([rows.tobytes(), *starts]), self._entry(path, short_side)
        # The checksums tell a reader of an entry that is half written, so it needs no draft.
        with suppress(OSError):
            if self._has_room() and not (entry.exists() and entry.read_bytes() == content):
                entry.write_bytes(content)
                with entry.with_name(_TALLY).open("ab") as tally:
                    tally.write(bytes(math.ceil(len(content) / _DISK_BLOCK)))
        return jpegs

    def _has_room(self) -> bool:
        if self._folder is None:
            return False
        with suppress(OSError):
            tally = self._folder / _TALLY
            used = _DISK_BLOCK * tally.stat().st_size if tally.exists() else 0
            return used < self._room and shutil.disk_usage(self._folder).free > _SPARE_DISK_BYTES
        return False


def _in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@contextmanager
def frame_folder(run: str) -> Iterator[Path | None]:
    """A folder that the processes of one run share, or None if the cache folder cannot be written.

    Each holds a shared lock in it. A folder that nobody holds is removed, by the last to leave or else by the next run.
    """
    root = cache_folder().absolute() / "frames"
    folder = root / cache.name_for(f"{Path.cwd()} {run}")
    with ExitStack() as stack:
        stack.callback(_remove_unheld, root)
        try:
            with cache.turn("frames"):
                _remove_folders(root)
                folder.mkdir(0o700, parents=True, exist_ok=True)  # The frames may be private.
                lock = stack.enter_context((folder / ".lock").open("a+"))
                fcntl.flock(lock, fcntl.LOCK_SH)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # Forked workers have the file open too.
            is_usable = True
        except (OSError, StorageError):
            logger.warning(f"cannot keep frames in {root}. Set FREEZEFRAME_CACHE to a folder that can be written.")
            is_usable = False
        yield folder if is_usable else None


def _remove_unheld(root: Path) -> None:
    with suppress(OSError, StorageError), cache.turn("frames"):
        _remove_folders(root)


def _remove_folders(root: Path) -> None:
    for folder in (one for one in root.glob("*") if _FOLDER_NAME.fullmatch(one.name)):
        with suppress(OSError), (folder / ".lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for entry in folder.glob("[!.]*"):  # The lock goes last, so that a kill leaves the rest to be found.
                entry.unlink()
            shutil.rmtree(folder)
