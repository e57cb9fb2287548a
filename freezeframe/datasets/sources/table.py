"""Custom datasets: a table with a row for each caption."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.clips import ClipRef
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import expand
from freezeframe.datasets.catalogue import Catalogue, collect_strings, require_caption, texts_of
from freezeframe.datasets.locating import locate
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.split_lists import (
    SPLIT_NAMES,
    has_id_in,
    id_function,
    ids_in,
    read_split_lists,
    rows_of_split,
    rows_where,
    without_test_videos,
)
from freezeframe.datasets.tables import (
    CAPTION,
    END,
    NEGATIVE,
    START,
    TABLE_SUFFIXES,
    TIMESTAMPS,
    VIDEO,
    Column,
    Table,
    read_table,
)
from freezeframe.media.frames import MEDIA_SUFFIXES

_SPLIT = Column.called("split", required=False)
# A column with one of these names is the split only if all its values are names of splits.
_MAYBE_SPLIT = Column("subset", (("subset",), ("partition",), ("set",), ("fold",), ("phase",)), required=False)
# A line that starts or ends with a file's name or an id. In prose, a space follows the comma.
_LIKE_A_ROW = r"\n[^\n,;\t]+\.\w{2,4}[,;\t]|\n[^\s,;]+[,;\t]\S|[,;\t][^\s,;]+\n"
_SUSPICIOUS_CAPTIONS = {
    _LIKE_A_ROW: "seems to have swallowed other rows; look for an unclosed quote",
    r"""^\[['"].*['"]\]$""": "looks like a list, but is read as one caption; give each its own row",
    r"^#(N/A|NAME\?|REF!|VALUE!|DIV/0!)$": "is a spreadsheet's error, but is read as text",
}


def _tables_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.~]*") if path.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}]


@register_dataset(
    "table",
    detect=lambda folder: len(_tables_in(folder)) == 1,
    options=["videos", "metadata", "video_column", "caption_column", "encoding", "sheet"],
)
def open_table(source: Source, split: Split) -> Catalogue | None:
    """Without a `split` column or split lists, a table is all one split, `train`, whatever role it is given."""
    path = expand(source.path)
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        tables = _tables_in(option_folder(source, "metadata") or path)
        if len(tables) != 1:
            raise DataError(f"{path} holds {len(tables)} tables. Name the one to read.")
        path = tables[0]
    table = read_captions(path, source)
    name = source.path
    videos = option_folder(source, "videos")
    folders = [videos] if videos else [folder, folder / "videos"]
    if "split" in table and len(table["split"]):
        table = rows_of_split(table, split, path)
    elif source.kind != "table" and (listed := _rows_in_list(table, path, split)) is not None:
        table = listed
    else:
        return catalogue_of(name, table, folders) if split == "train" else None
    return catalogue_of(f"{name} ({split})", table, folders) if len(table["video"]) else None


def read_captions(path: Path, source: Source) -> Table:
    """Its videos and captions, and any times and splits."""
    columns = [VIDEO.named(source.video_column), CAPTION.named(source.caption_column), START, END, _SPLIT, _MAYBE_SPLIT]
    columns.append(NEGATIVE)
    if source.queries == "moment":
        columns.append(TIMESTAMPS)
    return _read_cached(path, tuple(columns), source.encoding, source.sheet, file_state(path))


@lru_cache(maxsize=2)
def _read_cached(path: Path, columns: tuple[Column, ...], encoding: str | None, sheet: str | None, state: str) -> Table:
    """A run opens a table once for each split. `state` is in the cache key, so an edited file is read again."""
    table = read_table(path, columns, encoding, sheet)
    if (subset := table.pop("subset", None)) is not None and "split" not in table:
        labels = set(pc.unique(pc.utf8_lower(subset)).to_pylist()) - {""}
        if labels and not labels.difference(*SPLIT_NAMES.values()):
            table["split"] = subset
    for pattern, problem in _SUSPICIOUS_CAPTIONS.items():
        found = table["caption"].filter(pc.match_substring_regex(table["caption"], pattern))
        if len(found):
            logger.warning(f"{path}: the caption {found[0].as_py()[:120]!r} {problem}.")
    return table


def _rows_in_list(table: Table, path: Path, split: Split) -> Table | None:
    """None if there are no split lists beside the table, or none that name its videos."""
    if not read_split_lists(path.parent):
        return None
    id_of = id_function(table)
    lists, ids = read_split_lists(path.parent, id_of), ids_in(table, id_of) - {""}
    unlisted = sorted(ids.difference(*lists.values()))
    if len(unlisted) == len(ids):
        warn_once(
            f"the split lists beside {path} name none of its videos, such as {some_of(unlisted)}, and are unused."
        )
        return None
    if unlisted:
        warn_once(f"{path}: {len(unlisted):,} video(s) are in no split list, and so unused: {some_of(unlisted)}.")
    table = rows_where(table, has_id_in(table, lists.get(split, ()), id_of))
    return table if split == "test" else without_test_videos(table, lists.get("test", set()), str(path), id_of)


def complete_rows(name: str, table: Table) -> Table:
    """Drops the rows that lack a video or a caption, with a warning for those that have only one of the two."""
    has_video = pc.not_equal(table["video"], "").to_numpy(zero_copy_only=False)
    has_caption = pc.not_equal(table["caption"], "").to_numpy(zero_copy_only=False)
    incomplete = np.flatnonzero(has_video != has_caption)
    if len(incomplete):
        shown = (repr(table["video"][row].as_py() or table["caption"][row].as_py()) for row in incomplete.tolist())
        logger.warning(
            f"{name}: leaving out {len(incomplete)} row(s) that lack a video or a caption: {some_of(shown)}."
        )
    keep = has_video & has_caption
    return table if keep.all() else rows_where(table, pa.array(keep))


def _require_local(name: str, table: Table) -> None:
    remote = table["video"].filter(pc.match_substring_regex(table["video"], r"^\w\w+://"))
    if len(remote):
        raise DataError(f"{name} has the address {remote[0]} for a video. Download it, and give its path.")
    windows = table["video"].filter(pc.match_substring_regex(table["video"], r"^([A-Za-z]:|\\)\\"))
    if len(windows):
        raise DataError(f"{name} has the Windows path {windows[0]}. Make paths relative to the table or data.videos.")


def catalogue_of(name: str, table: Table, folders: Sequence[Path]) -> Catalogue:
    table = complete_rows(name, table)
    _require_local(name, table)
    return catalogue_at(name, table, locate(table["video"], folders))


def catalogue_at(name: str, table: Table, keys: pa.Array) -> Catalogue:
    """`keys` has the path of each row's file."""
    if "start" in table or "end" in table:
        keys = _with_times(name, keys, table)
    return replace(Catalogue.from_rows(name, keys, table["caption"]), negatives=_negatives(name, table))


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
                raise DataError(f"{name}, in the row of {caption[:80]!r}: {error}") from None

    return collect_strings(keys())


def option_folder(source: Source, option: str) -> Path | None:
    """The folder that `videos` or `metadata` names, if set."""
    value = getattr(source, option)
    if value is not None and not expand(value).is_dir():
        raise DataError(f"The {option} folder {value} does not exist.")
    return None if value is None else expand(value)
