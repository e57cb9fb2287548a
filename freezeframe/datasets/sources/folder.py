"""A folder of clips, each with its caption in a file of the same name."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Collection, Iterator

import pyarrow as pa

from freezeframe.core import limits
from freezeframe.core.errors import DataError, first_line
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import escape_name
from freezeframe.core.remote.paths import as_path, entries_in, user_path, walk
from freezeframe.core.text import encoding_of, read_text
from freezeframe.datasets.catalogue import Catalogue, strings
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_at, complete_rows
from freezeframe.datasets.split_lists import parts_of_split, split_folders
from freezeframe.datasets.tables import read_table
from freezeframe.datasets.tables.columns import CAPTION, GROUP
from freezeframe.datasets.tables.times import TimeOptions
from freezeframe.media.frames import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from freezeframe.media.subtitles import Sidecars, read_subtitle_file

_CAPTION_SUFFIXES = (".txt", ".caption", ".json")  # A clip that has several takes the first.
_OPTIONS = ["caption_column", "group_column", "encoding", "time_columns", "time_unit", "fps"]
_ROLES = ("video", "caption", "group", "start", "end")
_MAX_TEXT_BYTES = 4 * (limits.CAPTION_CHARACTERS + 1)
_PAIRS_COMPARED = 4
_NOT_A_CAPTION = re.compile(r"readme|licen[sc]e|notes|requirements", re.IGNORECASE)


def _pairs_in(folder: Path) -> Iterator[tuple[str, str]]:
    """The names of each clip and of its caption's file. One that is missing is empty."""
    names: list[str] = []
    with suppress(OSError):
        names = sorted(name for name, is_folder in entries_in(str(folder)) if not is_folder and name[0] != ".")
    texts = {
        name[: -len(suffix)]: name
        for suffix in reversed(_CAPTION_SUFFIXES)
        for name in names
        if name.lower().endswith(suffix)
    }
    videos = [name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]
    video_stems = set(map(_stem, videos))
    pictures = [name for name in names if name.lower().endswith(PICTURE_SUFFIXES)]
    # A picture with a video's name is its thumbnail. So is any picture among videos that has no caption.
    pictures = [name for name in pictures if _stem(name) not in video_stems]
    clips = videos + [name for name in pictures if not videos or name in texts or _stem(name) in texts]
    for clip in sorted(clips):
        yield clip, texts.get(clip) or texts.get(_stem(clip), "")
    for stem in sorted(texts.keys() - {*clips, *map(_stem, clips)}):
        if not texts[stem].lower().endswith(".json") and not _NOT_A_CAPTION.fullmatch(stem):
            yield "", texts[stem]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _folders(root: Path) -> list[Path]:
    return [folder for folder in (root, *split_folders(root)) if _has_pairs(folder)]


def _has_pairs(folder: Path) -> bool:
    return any(map(all, _pairs_in(folder)))


def _with_subfolders(top: Path, other_splits: Collection[Path]) -> Iterator[Path]:
    for folder, names, _ in walk(top):
        names[:] = sorted(name for name in names if name[0] != "." and as_path(folder) / name not in other_splits)
        if _has_pairs(as_path(folder)):
            yield as_path(folder)


def _is_captioned(root: Path) -> bool:
    """Whisper writes a transcript as `.txt` and `.json` beside its subtitles, and those are no captions."""
    folders = _folders(root)
    pairs = (f"{folder}/{clip}" for folder in folders for clip, caption in _pairs_in(folder) if clip and caption)
    return bool(folders) and not all(map(_has_transcript_as_text, islice(pairs, _PAIRS_COMPARED)))


def _has_transcript_as_text(video: str) -> bool:
    with suppress(DataError):
        said = [[cue.text for cue in read_subtitle_file(file)] for file in Sidecars().of(video)]
        written = read_text(as_path(f"{_stem(video)}.txt")) if said else ""
        return any(" ".join(lines).split() == written.split() for lines in said)
    return False


@register_dataset("folder", detect=_is_captioned, options=_OPTIONS)
def open_folder(source: Source, split: Split) -> Catalogue | None:
    """The clips may be in the folder itself, or in folders named for their splits."""
    root = user_path(source.path)
    every_folder = _folders(root)
    if not every_folder:
        raise DataError(f"{root} holds no clip with a caption in a file of its name, such as a.mp4 with a.txt.")
    name, folders = parts_of_split(source.path, every_folder, split)
    other_splits = {folder.resolve() for folder in split_folders(root)}
    subfolders = (below for top in folders for below in _with_subfolders(top.resolve(), other_splits))
    pairs = [(folder, *pair) for folder in subfolders for pair in _pairs_in(folder)]
    caption_files = [f"{folder}/{caption}" for folder, _, caption in pairs if caption]
    read = map_over_files(lambda file: _rows_in(as_path(file), source), caption_files, "reading captions", 64)
    rows_of = dict(zip(caption_files, list(read)))
    rows = []
    for folder, clip, caption in pairs:
        # A missing clip is reported under the name that both would share.
        video = escape_name(f"{folder}/{clip or _stem(caption)}")
        rows += [{**row, "video": video} for row in rows_of.get(f"{folder}/{caption}", [{}])]
    if not rows:
        return None
    roles = [role for role in _ROLES if role == "caption" or any(role in row for row in rows)]
    if source.group_column and "group" not in roles:
        raise DataError(f"{name} has no JSON files with '{source.group_column}' (data.group_column).")
    table, lost = complete_rows(name, {role: strings([row.get(role, "") for row in rows]) for role in roles})
    return catalogue_at(name, table, table["video"], lost)


def _rows_in(path: Path, source: Source) -> list[dict[str, str]]:
    if path.suffix.lower() != ".json":
        return [{"caption": _text_in(path, source)}]
    columns = [CAPTION.named(source.caption_column), GROUP.named(source.group_column)]
    table = read_table(path, columns, source.encoding, times=TimeOptions.of(source))
    if "start" in table and source.time_columns is None:
        raise DataError(
            f"{path} has times, which may lie within its clip or say where that was cut from. Name them, as in "
            "data.time_columns=[start,end], or set that to [] for whole clips."
        )
    return pa.table(table).to_pylist()


def _text_in(path: Path, source: Source) -> str:
    try:
        if path.stat().st_size > _MAX_TEXT_BYTES:
            raise DataError(
                f"{path} is too long for a caption, whose limit is {limits.CAPTION_CHARACTERS:,} characters."
            )
        return path.read_text(encoding=encoding_of(path, source.encoding)).strip()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
