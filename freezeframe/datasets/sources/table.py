"""Custom datasets: a table with a row for each caption."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.clips import ClipRef
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import unescape_name
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import (
    NO_CAPTION,
    Catalogue,
    LostPart,
    collect_strings,
    require_caption,
    strings,
    texts_of,
)
from freezeframe.datasets.locating import locate, locate_rows, require_allowed
from freezeframe.datasets.registry import register_dataset, tables_in
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.split_lists import SPLIT_NAMES, read_split_lists, rows_in_list, rows_of_split
from freezeframe.datasets.tables import DELIMITED_SUFFIXES, read_table
from freezeframe.datasets.tables.cells import Table, rows_where
from freezeframe.datasets.tables.columns import CAPTION, GROUP, NEGATIVE, VIDEO, Column
from freezeframe.datasets.tables.times import TimeOptions
from freezeframe.media.frames import MEDIA_SUFFIXES

_SPLIT = Column.called("split", required=False)
# A column with one of these names is the split if it names any split. Its other values are then errors.
_MAYBE_SPLIT = Column("subset", (("subset",), ("partition",), ("set",), ("fold",), ("phase",)), required=False)
# A line that starts or ends with a file's name or an id. In prose, a space follows the comma.
_LIKE_A_ROW = r"\n[^\n,;\t]+\.\w{2,4}[,;\t]|\n[^\s,;]+[,;\t]\S|[,;\t][^\s,;]+\n"
_EDGE_CELL = re.compile(r"(?<=\n)[^\n,;\t]+(?=[,;\t])|(?<=[,;\t])[^\s,;]+(?=\n)")
_MAX_SUSPECTS = 100
_OPTIONS = ["videos", "metadata", "video_column", "caption_column", "group_column", "encoding", "sheet"]


@register_dataset(
    "table", detect=lambda folder: len(tables_in(folder)) == 1, options=[*_OPTIONS, "time_columns", "time_unit", "fps"]
)
def open_table(source: Source, split: Split) -> Catalogue | None:
    """Without a `split` column or split lists, a table is all one split, `train`, whatever role it is given."""
    path = user_path(source.path)
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        tables = tables_in(option_folder(source, "metadata") or path)
        if len(tables) != 1:
            raise DataError(f"{path} holds {len(tables)} tables. Name the one to read.")
        path = tables[0]
    table = read_captions(path, source)
    folders = _video_folders(source, folder)
    uncaptioned: Collection[str] = ()
    if "split" in table and len(table["split"]):
        table = rows_of_split(table, split, path)
    elif source.kind != "table" and read_split_lists(path.parent):
        table, uncaptioned = rows_in_list(table, path, split)
    else:
        return catalogue_of(source.path, table, folders) if split == "train" else None
    if not len(table["video"]):
        return None
    name = f"{source.path} ({split})"
    return catalogue_of(name, table, folders, left_out(name, "listed video(s) have no caption", sorted(uncaptioned)))


def _video_folders(source: Source, folder: Path) -> list[Path]:
    videos = option_folder(source, "videos")
    return [videos] if videos else [folder, folder / "videos"]


def read_captions(path: Path, source: Source) -> Table:
    """Its videos and captions, and any times, splits, negatives, groups and other columns that the source names."""
    video, caption = VIDEO.named(source.video_column), CAPTION.named(source.caption_column)
    caption = replace(caption, required=source.needs_captions)
    columns: tuple[Column, ...] = (video, caption, _SPLIT, _MAYBE_SPLIT, NEGATIVE, GROUP.named(source.group_column))
    columns += Column.others(source.columns)
    table = _read_cached(path, columns, source.encoding, source.sheet, TimeOptions.of(source), file_state(path))
    if path.suffix.lower() in DELIMITED_SUFFIXES and "caption" in table:
        _require_closed_quotes(path, table["caption"], _video_folders(source, path.parent))
    if source.needs_captions:
        return table
    table = rows_where(table, pc.not_equal(table["video"], ""))
    return {**table, "caption": strings(pa.repeat(NO_CAPTION, len(table["video"])))}


@lru_cache(maxsize=2)
def _read_cached(
    path: Path, columns: tuple[Column, ...], encoding: str | None, sheet: str | None, times: TimeOptions, state: str
) -> Table:
    """A run opens a table once for each split. `state` is in the cache key, so an edited file is read again."""
    table = read_table(path, columns, encoding, sheet, times)
    if (subset := table.pop("subset", None)) is not None and "split" not in table:
        labels = set(pc.unique(pc.utf8_lower(subset)).to_pylist()) - {""}
        if any(labels.intersection(names) for names in SPLIT_NAMES.values()):
            table["split"] = subset
    return table


def _require_closed_quotes(path: Path, captions: pa.Array, folders: Sequence[Path]) -> None:
    """A quote that is closed only by one in a later row makes a caption of all the rows between."""
    several_lines = captions.filter(pc.match_substring(captions, "\n"))
    for caption in texts_of(several_lines.filter(pc.match_substring_regex(several_lines, _LIKE_A_ROW))[:_MAX_SUSPECTS]):
        cells = [cell.strip() for cell in _EDGE_CELL.findall(caption)]
        files = (Path(unescape_name(file)) for file in texts_of(locate(strings(cells), folders)))
        if any(file.name.lower().endswith(MEDIA_SUFFIXES) for file in files):
            raise DataError(f"{path}: the caption {caption[:120]!r} has swallowed other rows. Close its quote.")


def left_out(name: str, cause: str, items: Sequence[str]) -> tuple[LostPart, ...]:
    """Warns of what a catalogue lacks, and gives it for `Catalogue.lost`, which keeps it from being scored."""
    if not items:
        return ()
    reason = f"{len(items):,} {cause}: {some_of(item[:200] for item in items)}"
    warn_once(f"{name}: {reason}. They are left out.")
    return (LostPart(name, reason),)


def complete_rows(name: str, table: Table) -> tuple[Table, tuple[LostPart, ...]]:
    """The rows that have a video and a caption, and the clips and queries that are lost with the others."""
    has_video, has_caption = pc.not_equal(table["video"], ""), pc.not_equal(table["caption"], "")
    is_complete = pc.and_(has_video, has_caption)
    if pc.all(is_complete, min_count=0).as_py():
        return table, ()
    # An empty caption loses nothing if another row describes the same clip.
    parts = [table[role] for role in ("video", "start", "end") if role in table]
    clips = pc.binary_join_element_wise(*parts, pa.scalar("\0", pa.large_string()))
    is_lost = pc.and_not(has_video, pc.is_in(clips, value_set=clips.filter(is_complete)))
    videos = pc.unique(table["video"].filter(is_lost)).to_pylist()
    captions = table["caption"].filter(pc.and_not(has_caption, has_video)).to_pylist()
    lost = left_out(name, "video(s) have no caption", videos)
    lost += left_out(name, "caption(s) have no video", [repr(caption) for caption in captions])
    return rows_where(table, is_complete), lost


def _require_no_windows_path(name: str, table: Table) -> None:
    windows = table["video"].filter(pc.match_substring_regex(table["video"], r"^([A-Za-z]:|\\)\\"))
    if len(windows):
        raise DataError(f"{name} has the Windows path {windows[0]}. Make paths relative to the table or data.videos.")


def catalogue_of(name: str, table: Table, folders: Sequence[Path], lost: tuple[LostPart, ...] = ()) -> Catalogue:
    """From rows whose videos are named relative to one of `folders`."""
    table, incomplete = complete_rows(name, table)
    _require_no_windows_path(name, table)
    require_allowed(name, table["video"], folders)
    table, keys = locate_rows(table, folders)
    return catalogue_at(name, table, keys, lost + incomplete)


def catalogue_at(name: str, table: Table, keys: pa.Array, lost: tuple[LostPart, ...] = ()) -> Catalogue:
    """`keys` has the path of each row's file."""
    if "start" in table or "end" in table:
        keys = _with_times(name, keys, table)
    catalogue = Catalogue.from_rows(name, keys, table["caption"]).with_optional(table)
    return replace(catalogue, negatives=_negatives(name, table), lost=lost)


def _negatives(name: str, table: Table) -> pa.Array | None:
    """None if the column is absent or empty, or holds only numbers or flags, and so means something else."""
    if "negative" not in table:
        return None
    texts = table["negative"].filter(pc.not_equal(table["negative"], ""))
    if pc.all(
        pc.match_substring_regex(texts, r"^([\d.,-]+|true|false|yes|no)$", ignore_case=True), min_count=0
    ).as_py():
        return None
    for text in texts_of(texts):
        require_caption(text, f"{name}: a negative")
        if text.lower().endswith(MEDIA_SUFFIXES) and " " not in text:
            raise DataError(f"{name}: the negative column takes a wrong caption for the row's video, not {text!r}.")
    return table["negative"]


def _with_times(name: str, paths: pa.Array, table: Table) -> pa.Array:
    """The key of each row's segment. An empty start or end stands for the file's own."""
    starts, ends = (texts_of(table[role]) if role in table else repeat("") for role in ("start", "end"))

    def keys() -> Iterator[str]:
        for path, start, end, caption in zip(texts_of(paths), starts, ends, texts_of(table["caption"])):
            try:
                yield ClipRef.of(path, start, end).key
            except DataError as error:
                row = path if caption == NO_CAPTION else caption[:80]
                raise DataError(f"{name}, in the row of {row!r}: {error}") from None

    return collect_strings(keys())


def option_folder(source: Source, option: str) -> Path | None:
    """The folder that `videos` or `metadata` names, if set."""
    value = getattr(source, option)
    if value is not None and not user_path(value).is_dir():
        raise DataError(f"The {option} folder {value} does not exist.")
    return None if value is None else user_path(value)
