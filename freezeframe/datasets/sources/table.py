"""Custom datasets: a table with a row for each caption, and the search for the files that it names."""

from __future__ import annotations

import os
import unicodedata
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import escape_name, expand, unescape_name
from freezeframe.datasets.catalogue import Catalogue, collect_strings, strings, texts_of
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.tables import CAPTION, TABLE_SUFFIXES, VIDEO, Column, Table, read_table
from freezeframe.media.frames import MEDIA_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES

# ruff: noqa: PTH111, PTH112, PTH118, PTH208 - over millions of names, os.path is much faster than pathlib.

_SPLIT = Column.called("split", required=False)
# A column with one of these names is the split only if all its values are names of splits.
_MAYBE_SPLIT = Column("subset", (("subset",), ("partition",), ("set",), ("fold",), ("phase",)), required=False)
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing"),
}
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
    """A table without a `split` column is all one split, `train`, whatever role it is given."""
    path = expand(source.path)
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        tables = _tables_in(option_folder(source, "metadata") or path)
        if len(tables) != 1:
            raise DataError(f"{path} holds {len(tables)} tables. Name the one to read.")
        path = tables[0]
    columns = (VIDEO.named(source.video_column), CAPTION.named(source.caption_column), _SPLIT, _MAYBE_SPLIT)
    table = _read_cached(path, columns, source.encoding, source.sheet, file_state(path))
    name = source.path
    if "split" in table and len(table["split"]):
        table = rows_of_split(table, split, path)
        name = f"{name} ({split})"
        if len(table["video"]) == 0:
            return None
    elif split != "train":
        return None
    videos = option_folder(source, "videos")
    return catalogue_of(name, table, [videos] if videos else [folder, folder / "videos"])


@lru_cache(maxsize=2)
def _read_cached(path: Path, columns: tuple[Column, ...], encoding: str | None, sheet: str | None, state: str) -> Table:
    """A run opens a table once for each split. `state` is in the cache key, so an edited file is read again."""
    table = read_table(path, columns, encoding, sheet)
    if (subset := table.pop("subset", None)) is not None and "split" not in table:
        labels = set(pc.unique(pc.utf8_lower(subset)).to_pylist()) - {""}
        if labels and not labels.difference(*_SPLIT_NAMES.values()):
            table["split"] = subset
    for pattern, problem in _SUSPICIOUS_CAPTIONS.items():
        found = table["caption"].filter(pc.match_substring_regex(table["caption"], pattern))
        if len(found):
            logger.warning(f"{path}: the caption {found[0].as_py()[:120]!r} {problem}.")
    return table


def rows_of_split(table: Table, split: Split, where: object) -> Table:
    labels = pc.utf8_lower(table["split"])
    labelled = pc.unique(labels.filter(pc.not_equal(table["video"], ""))).to_pylist()
    unknown = sorted(set(labelled).difference(*_SPLIT_NAMES.values()))
    if unknown:
        raise DataError(
            f"{where}: the split column has {some_of(map(repr, unknown))}. "
            "Use train, val and test, or rename the column."
        )
    keep = pc.is_in(labels, value_set=strings(_SPLIT_NAMES[split]))
    return {role: column.filter(keep) for role, column in table.items()}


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
    return table if keep.all() else {role: column.filter(pa.array(keep)) for role, column in table.items()}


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
    return Catalogue.from_rows(name, _locate(table["video"], folders), table["caption"])


def option_folder(source: Source, option: str) -> Path | None:
    """The folder that `videos` or `metadata` names, if set."""
    value = getattr(source, option)
    if value is not None and not expand(value).is_dir():
        raise DataError(f"The {option} folder {value} does not exist.")
    return None if value is None else expand(value)


def _locate(names: pa.Array, folders: Sequence[Path]) -> pa.Array:
    """An absolute path for each name, which may lack its extension or be written for Windows.

    A name that matches nothing gets its path in the first folder, and is reported when it is read.
    """
    finder = _FileFinder([str(folder.resolve()) for folder in folders])
    return collect_strings(escape_name(finder.find(unescape_name(name))) for name in texts_of(names))


def _nfc(name: str) -> str:
    """Normalises Unicode, because macOS writes é as two characters and most other systems as one."""
    return unicodedata.normalize("NFC", name)


def _as_on_disk(folder: str) -> str:
    """The folder's path with each name composed or decomposed as it is on the disk."""
    if folder.isascii() or os.path.lexists(folder):
        return folder
    parent, name = os.path.split(folder)
    parent = _as_on_disk(parent)
    with suppress(OSError, ValueError):
        name = next((other for other in os.listdir(parent) if _nfc(other) == _nfc(name)), name)
    return os.path.join(parent, name)


class _FileFinder:
    """Lists each folder once; asking about every file would take minutes on a network drive."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = roots
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._folder_of = lru_cache(maxsize=None)(self._only_folder)
        self._on_disk = lru_cache(maxsize=None)(_as_on_disk)
        self._search = lru_cache(maxsize=1 << 16)(self._search_listings)

    def find(self, name: str) -> str:
        # A whole file name that only one folder could hold needs no listing, and that is most names.
        parent, slash, file = name.rpartition("/")
        plain = file.isascii() and file.lower().endswith(MEDIA_SUFFIXES) and "\\" not in name
        if plain and (folder := self._folder_of(parent + slash)):
            return folder + file
        return self._search(name)

    def _only_folder(self, parent: str) -> str | None:
        """The absolute path of a name's folder, or None if several roots have such a folder."""
        candidates = [_as_on_disk(os.path.normpath(Path(root, os.path.expanduser(parent)))) for root in self._roots]
        present = {folder for folder in candidates if os.path.isdir(folder)} or {candidates[0]}
        return present.pop().rstrip(os.sep) + os.sep if len(present) == 1 else None

    def _search_listings(self, name: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(name.replace("\\", "/")), name])
        candidates = [os.path.normpath(os.path.join(root, one)) for root in self._roots for one in spellings]
        for path in candidates:
            folder, file = os.path.split(path)
            folder = self._on_disk(folder)
            listing = self._listing(folder)
            same_stem = listing.get(_nfc(file.rpartition(".")[0] or file), [])
            if file in same_stem:
                return os.path.join(folder, file)
            for other in same_stem:
                if _nfc(other) == _nfc(file):
                    return f"{folder}{os.sep}{other}"
            for suffixes in (VIDEO_SUFFIXES, PICTURE_SUFFIXES):
                found = [other for other in listing.get(_nfc(file), []) if other.lower().endswith(suffixes)]
                if len(found) > 1:
                    raise DataError(f"'{name}' could be {' or '.join(sorted(found))}. Give its extension.")
                if found:
                    return f"{folder}{os.sep}{found[0]}"
        return candidates[0]

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """File names by their stem."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        stem = entry.name.rpartition(".")[0] or entry.name
                        listing.setdefault(_nfc(stem), []).append(entry.name)
        return self._listings[folder]
