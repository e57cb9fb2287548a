"""WebVid (Bain et al., 2021). Its authors withdrew it in February 2024, so only local copies exist."""

from __future__ import annotations

import re
from pathlib import Path

import pyarrow.compute as pc

from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.paths import escape_name, expand
from freezeframe.datasets.catalogue import Catalogue, strings
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import complete_rows, option_folder
from freezeframe.datasets.tables import CAPTION, VIDEO, Column, read_table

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
    root = expand(source.path)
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
    name = f"WebVid {cut} ({split})"
    columns = [VIDEO.named("videoid"), CAPTION.named("name"), Column.called("page_dir")]
    table = complete_rows(name, read_table(tables[cut, split], columns, source.encoding))
    videos = escape_name(str((option_folder(source, "videos") or root / "videos").resolve()))
    prefix, slash, suffix, separator = strings([f"{videos}/", "/", ".mp4", ""])
    paths = pc.binary_join_element_wise(prefix, table["page_dir"], slash, table["video"], suffix, separator)
    return Catalogue.from_rows(name, paths, table["caption"])
