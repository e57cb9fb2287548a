"""What `freezeframe preprocess` wrote: one store, or a folder of `train`, `val` and `test` stores."""

from __future__ import annotations

from pathlib import Path

from freezeframe.core.paths import expand
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.store import Store
from freezeframe.store.manifest import SPLITS, is_store, read_splits


def _holds_stores(folder: Path) -> bool:
    return is_store(folder) or (folder / SPLITS).is_file()


@register_dataset("store", detect=_holds_stores, options=[])
def open_store(source: Source, split: Split) -> Catalogue | None:
    root = expand(source.path)
    folder = root if is_store(root) and split == "train" else root / split
    if folder != root and split not in read_splits(root):
        return None
    return Store(folder).catalogue()
