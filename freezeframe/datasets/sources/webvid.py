"""WebVid (Bain et al., 2021). Its authors withdrew it in February 2024, so only local copies exist."""

from __future__ import annotations

import re
from pathlib import Path

import pyarrow.compute as pc

from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.paths import escape_name
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue, strings
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_at, complete_rows, option_folder
from freezeframe.datasets.split_lists import split_in_name
from freezeframe.datasets.tables import read_table
from freezeframe.datasets.tables.columns import CAPTION, VIDEO, Column

# Graphcore's port has its own spelling of the splits.
_SPLITS = {"train": "train", "training": "train", "val": "val", "inference": "val"}
_FILE_NAME = re.compile(rf"results_(.+)_({'|'.join(_SPLITS)})\.csv")


def _tables_in(folder: Path) -> dict[tuple[str, str], Path]:
    """(cut, split) -> file."""
    paths = [*folder.glob("results_*.csv"), *folder.glob("metadata/results_*.csv")]
    return {(name[1], _SPLITS[name[2]]): path for path in paths if (name := _FILE_NAME.fullmatch(path.name))}


@register_dataset(
    "webvid", detect=lambda folder: bool(_tables_in(folder)), options=["videos", "metadata", "cut", "encoding"]
)
def open_webvid(source: Source, split: Split) -> Catalogue | None:
    root = user_path(source.path)
    if root.is_file():  # One table, under any name.
        if split != (source.split or split_in_name(root.name) or "train"):
            return None
        folder = root.parent.parent if root.parent.name == "metadata" else root.parent
        return _catalogue(f"WebVid {root.name} ({split})", root, folder, source)
    folder = option_folder(source, "metadata") or root
    tables = _tables_in(folder)
    cuts = sorted({cut for cut, _ in tables})
    if not cuts:
        raise DataError(f"{folder} holds no results_<cut>_<split>.csv. Set data.metadata to their folder.")
    if source.cut is None and len(cuts) > 1:
        raise DataError(f"{folder} holds WebVid cuts {' and '.join(cuts)}. Choose one with data.cut.")
    cut = source.cut or cuts[0]
    if cut not in cuts:
        raise DataError(f"{folder} holds no WebVid cut '{cut}'. {did_you_mean(cut, cuts)}")
    if (cut, split) not in tables:
        return None
    return _catalogue(f"WebVid {cut} ({split})", tables[cut, split], root, source)


def _catalogue(name: str, path: Path, root: Path, source: Source) -> Catalogue:
    columns = [VIDEO.named("videoid"), CAPTION.named("name"), Column.called("page_dir"), *Column.others(source.columns)]
    table, lost = complete_rows(name, read_table(path, columns, source.encoding))
    videos = escape_name(str((option_folder(source, "videos") or root / "videos").resolve()))
    prefix, slash, suffix, separator = strings([f"{videos}/", "/", ".mp4", ""])
    paths = pc.binary_join_element_wise(prefix, table["page_dir"], slash, table["video"], suffix, separator)
    return catalogue_at(name, table, paths, lost)
