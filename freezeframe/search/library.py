"""The videos and pictures under a folder."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from freezeframe.core.console import warn
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.files import expand
from freezeframe.core.names import escape_name
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.media.suffixes import MEDIA_SUFFIXES

# Where NAS boxes and operating systems keep thumbnails, snapshots and deleted files. In lower case.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "__macosx", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "network trash folder"),
}
# Files that nobody takes for videos or pictures, and that need no mention.
_NOT_MEDIA = {
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".yaml", ".xml", ".html", ".pdf"),
    *(".srt", ".vtt", ".ass", ".sub", ".nfo", ".xmp", ".aae", ".db", ".ini", ".log", ".moi", ".ifo", ".bup"),
    *(".mp3", ".wav", ".flac", ".m4a", ".aac", ".bin", ".safetensors", ".py", ".zip"),
}


@dataclass(frozen=True)
class Scan:
    paths: dict[str, str]  # By key, which is the path under the library.
    closed: tuple[str, ...]  # The keys of folders that could not be listed, each ending in a slash.


def find_library(name: str) -> Path:
    if name in ("shapes", "montage") and not Path(name).exists():  # The generated test clips.
        return Path(open_first(Source(path=name), ["test"])[0].path(0)).parent
    if not expand(name).is_dir():
        raise DataError(f"{name} is not a folder. Name the folder that holds the videos.")
    return expand(name).resolve()


def scan(root: Path) -> Scan:
    """Hidden files, system folders and links to folders are passed over."""
    paths: dict[str, str] = {}
    closed: list[str] = []
    unknown: Counter[str] = Counter()

    def key_of(path: str | Path) -> str:
        return escape_name(Path(path).relative_to(root).as_posix())

    def note_closed(error: OSError) -> None:
        if Path(error.filename) == root:
            raise DataError(f"Cannot list {root}: {error.strerror}.")
        warn(f"leaving out {error.filename}, which cannot be listed: {error.strerror}.")
        closed.append(f"{key_of(error.filename)}/")

    for folder, inner, names in os.walk(root, onerror=note_closed):
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS)
        for link in filter(os.path.islink, (Path(folder, name) for name in inner)):
            warn(f"leaving out {link}, which is a link to a folder. Link to its files instead.")
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.name.lower().endswith(MEDIA_SUFFIXES):
                paths[key_of(path)] = str(path)
            elif path.suffix.lower() not in _NOT_MEDIA:
                unknown[path.suffix.lower()] += 1
    if unknown:
        kinds = some_of((f"{count:,} {suffix}" for suffix, count in unknown.most_common()), 12)
        warn(f"leaving out files whose extension is not that of a video or picture that can be read: {kinds}.")
    if not any(map(os.path.exists, paths.values())):
        # An unmounted drive looks like this, and must not empty the index.
        raise DataError(f"{root} holds no videos or pictures.")
    return Scan(paths, tuple(closed))
