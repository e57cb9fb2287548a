"""Clips that need no captions, for `index` and `embed`: those in a folder, in shards, or that a table names."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.compute as pc

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import escape_name, shared_folder_length, unescape_name
from freezeframe.core.remote import objects
from freezeframe.core.remote.paths import as_path, user_path, walk
from freezeframe.core.remote.urls import is_url
from freezeframe.core.suffixes import MEDIA_SUFFIXES, VIDEO_SUFFIXES
from freezeframe.core.tars import Member
from freezeframe.datasets.catalogue import NO_CAPTION, Catalogue, paths_of
from freezeframe.datasets.errors import describe_lost, report_lost
from freezeframe.datasets.opening import open_first, open_whole
from freezeframe.datasets.parts import parts_at
from freezeframe.datasets.registry import kinds, warn_unread_options
from freezeframe.datasets.settings import DataSettings, Source
from freezeframe.datasets.store import holds_stores

# Where NAS boxes and operating systems keep thumbnails, snapshots and deleted files, in lower case.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb", "__macosx", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "network trash folder"),
}
# Nobody expects these to be indexed, so they are skipped without a warning.
_NOT_MEDIA = {
    *("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".yaml", ".xml", ".html", ".pdf"),
    *(".srt", ".vtt", ".ass", ".ssa", ".sub", ".nfo", ".xmp", ".aae", ".db", ".ini", ".log", ".moi", ".ifo", ".bup"),
    *(".mp3", ".wav", ".flac", ".m4a", ".aac", ".bin", ".safetensors", ".py", ".zip"),
}


@dataclass(frozen=True)
class Scan:
    paths: dict[str, str]  # By key, which is the path under the library.
    unlistable: tuple[str, ...]  # The keys of folders that could not be listed, each ending in a slash.
    left_out: dict[str, str]  # By path, the reason for each file or folder that may hold video and is not indexed.


@dataclass(frozen=True)
class Library:
    """`root` is the folder that all its files lie in. Unless it is a `dataset`, they are all that lie there."""

    name: str
    root: Path
    data: DataSettings
    dataset: Catalogue | None = None

    @classmethod
    def find(cls, name: str, data: DataSettings) -> Library:
        """It lists no folder of files yet, which only one of several processes may need to."""
        objects.forget()
        if name in ("shapes", "montage") and not Path(name).exists():  # The generated test clips.
            return cls(name, Path(open_first(Source(path=name), ["test"])[0].path(0)).parent, data)
        path = user_path(name)
        if path.name.lower().endswith(MEDIA_SUFFIXES) and path.is_file():
            file = path.parent.resolve() / path.name
            return cls(name, file.parent, data, _without_captions(name, [escape_name(str(file))]))
        source = data.complete(Source(path=name)).for_clips_alone()
        if path.is_dir():
            kind = source.kind or _kind_of_packed(path)
            if kind is None and not (source.split or source.videos or source.metadata):
                warn_unread_options(data, [Source(path=name, kind="folder")])
                if source.subsample is not None:
                    logger.warning(f"{name} is a folder, which is taken whole, and does not read data.subsample.")
                return cls(name, path.resolve(), data)
            source = source.model_copy(update={"kind": kind})
        warn_unread_options(data, [Source(path=name, kind=source.kind)])
        dataset = open_whole(source, data.split_seed or 0)
        if dataset.lost and data.max_skipped is not None and data.max_skipped < 1:
            fix = (
                "How many clips that loses is not known, so data.max_skipped cannot be kept to. Unset it to go without."
            )
            raise DataError(f"{describe_lost(dataset.lost)}. {fix}")
        report_lost(dataset, data.strict)
        return cls(name, path.resolve() if path.is_dir() else path.parent.resolve(), data, dataset)

    def clips(self) -> Catalogue:
        if self.dataset is not None:
            return self.dataset
        return _without_captions(
            self.name, list(map(escape_name, files_under(self.root, self.data.strict).paths.values()))
        )

    def around_its_files(self) -> Library:
        """With a `root` that has them all, since a table may lie beside their folder."""
        if self.dataset is None:
            return self
        if any(source is not None for source in self.dataset.sources):
            raise DataError(f"{self.name} has no video files to search. Name their folder, table or shards.")
        ends = [(member.shard if (member := Member.of(path)) else path) for path in _first_and_last(self.dataset)]
        if all(path.startswith(f"{self.root}/") for path in ends):
            return self
        shared = ends[0][: shared_folder_length(ends)]
        if not shared or (is_url(ends[0]) and shared.count("/") < 3):
            raise DataError(f"An index covers one disk, bucket or host, and {self.name} has {ends[0]} and {ends[1]}.")
        return replace(self, root=as_path(shared))

    def files(self) -> Scan:
        """A segment stands for its whole file."""
        if self.dataset is None:
            return files_under(self.root, self.data.strict)
        start = len(str(self.root).rstrip("/")) + 1
        paths = {escape_name(path[start:]): path for path in paths_of(self.dataset.files[0])}
        return Scan(paths, (), {part.path: part.reason for part in self.dataset.lost})


def _without_captions(name: str, paths: list[str]) -> Catalogue:
    return Catalogue.from_rows(name, paths, [NO_CAPTION] * len(paths))


def _first_and_last(catalogue: Catalogue) -> list[str]:
    """Of its files, in sorted order. All the others begin with whatever these two do."""
    return [unescape_name(path) for path in pc.min_max(catalogue.files[0]).as_py().values()]


def _kind_of_packed(folder: Path) -> str | None:
    """For a folder whose clips are in stores, shards or Parquet files. An archive among loose videos is left alone."""
    if holds_stores(folder):
        return "store"
    is_parquet = kinds()["parquet"].detect
    kind = "webdataset" if parts_at(folder, ".tar") else "parquet" if is_parquet and is_parquet(folder) else None
    names = (name for _, _, names in walk(folder) for name in names) if kind else ()
    return None if any(name.lower().endswith(VIDEO_SUFFIXES) for name in names) else kind


def files_under(root: Path, strict: bool) -> Scan:
    """Hidden files and system folders are skipped. If `strict`, a folder that cannot be listed is an error."""
    paths: dict[str, str] = {}
    unlistable: list[str] = []
    left_out: dict[str, str] = {}
    unknown: Counter[str] = Counter()
    covered = {root}  # The real paths of the library, and of the folders that its links lead to.

    def key_of(path: str | Path) -> str:
        return escape_name(as_path(path).relative_to(root).as_posix())

    def skip_unlistable(error: OSError) -> None:
        if strict or Path(error.filename) == root:
            raise DataError(f"Cannot list {error.filename}: {error.strerror}.")
        logger.warning(f"leaving out {error.filename}, which cannot be listed: {error.strerror}.")
        unlistable.append(f"{key_of(error.filename)}/")
        left_out[error.filename] = f"the folder cannot be listed ({error.strerror})"

    def is_entered(folder: Path) -> bool:
        """A link is followed, unless it leads to what is indexed anyway, or out to what surrounds the library."""
        if folder.name.startswith(".") or folder.name.lower() in _SYSTEM_FOLDERS:
            return False
        if is_url(folder):
            return True
        real = Path(os.path.realpath(folder))
        if not os.path.islink(folder):  # noqa: PTH114 - it never raises.
            return real not in covered
        if real in root.parents or not covered.isdisjoint((real, *real.parents)):
            return False
        covered.add(real)
        return True

    folders = walk(root) if is_url(root) else os.walk(root, onerror=skip_unlistable, followlinks=True)
    for folder, subfolders, names in folders:
        subfolders[:] = [name for name in sorted(subfolders) if is_entered(as_path(folder) / name)]
        # A Path for each file would take several times as long as listing them.
        prefix = "" if as_path(folder) == root else f"{key_of(folder)}/"
        start = f"{str(as_path(folder)).rstrip('/')}/"
        for name in sorted(name for name in names if not name.startswith(".")):
            if name.lower().endswith(MEDIA_SUFFIXES):
                paths[prefix + escape_name(name)] = start + name
            elif (suffix := Path(name).suffix.lower()) not in _NOT_MEDIA:
                unknown[suffix] += 1
                left_out[start + name] = "its extension is not that of a supported video or picture format"
    if unknown:
        extensions = some_of((f"{number:,} {suffix}" for suffix, number in unknown.most_common()), 12)
        logger.warning(f"leaving out files whose extension is not a supported video or picture format: {extensions}.")
    if not any(map(file_state, paths.values())):
        # An unmounted drive looks like this, and must not empty the index.
        raise DataError(f"{root} holds no videos or pictures{', or cannot be listed' if is_url(root) else ''}.")
    return Scan(paths, tuple(unlistable), left_out)
