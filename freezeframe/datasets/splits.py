"""Which videos train, which choose the best model, and which are scored at the end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from freezeframe.core.console import say, warn
from freezeframe.core.errors import DataError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import open_first, open_split
from freezeframe.datasets.settings import DataSettings, Source, Split

_FEW_VIDEOS = 20


@dataclass(frozen=True)
class Splits:
    train: Catalogue
    val: Catalogue | None
    test: Catalogue | None


def open_for_scoring(source: Source, seed: int) -> Catalogue:
    """A data set's test split, or the nearest thing to one that it has."""
    return open_first(source, ["test", "val", "train"], seed)[0]


def open_splits(data: DataSettings, seed: int) -> Splits:
    """A data set's test list never chooses the best model; a part of the training videos does instead."""
    if not data.train:
        raise DataError("There is nothing to train on. Set data.train to a caption table or a data set.")
    sources = [data.complete(source) for source in data.train]
    parts = [open_first(source, ["train"], seed)[0] for source in sources]
    val = test = None
    if data.test is not None:
        test = open_for_scoring(data.complete(data.test, subsample=False), seed)
    if data.val is not None:
        source = data.complete(data.val, subsample=False)
        val, split = open_first(source, ["val", "test", "train"], seed)
        if split == "test":
            say(f"{val.name} is a test list, so it is scored at the end and does not choose the best model.")
            val, test = None, test or val
    if val is None:
        own = [_own_split(source, "val") for source in sources]
        divided = [(part, found) if found else _hold_out(part, data.holdout, seed) for part, found in zip(parts, own)]
        parts, val = [part for part, _ in divided], _joined([held for _, held in divided])
    if test is None:
        test = _joined([_own_split(source, "test") for source in sources])
    splits = Splits(Catalogue.join(parts), val, test)
    for catalogue in filter(None, (splits.train, val, test)):
        _require_files(catalogue)
    if val is not None and len(val) < _FEW_VIDEOS:
        warn(
            f"only {len(val)} videos validate, so luck will choose the best model. Raise data.holdout, or set it to 0."
        )
    for catalogue in filter(None, (val, test)):
        seen = catalogue.also_in(splits.train).sum()
        if seen:
            warn(f"{seen} of the {len(catalogue)} videos of {catalogue.name} are also trained on.")
    return splits


def _own_split(source: Source, split: Split) -> Catalogue | None:
    if source.split is not None:
        return None
    return open_split(source.model_copy(update={"subsample": None, "size": None}), split)


def _joined(parts: list[Catalogue | None]) -> Catalogue | None:
    found = [part for part in parts if part]
    return Catalogue.join(found) if found else None


def held_out_count(videos: int, amount: float) -> int:
    # Among fewer than two videos, every query finds the right one.
    return max(2, round(amount * videos if amount < 1 else amount)) if amount else 0


def _hold_out(catalogue: Catalogue, amount: float, seed: int) -> tuple[Catalogue, Catalogue | None]:
    if amount == 0:
        return catalogue, None
    count = held_out_count(len(catalogue), amount)
    if count >= len(catalogue):
        raise DataError(
            f"{catalogue.name} has {len(catalogue)} video(s), too few to hold out {count} for validation. "
            "Add videos, set data.val, or lower data.holdout (0 skips validation)."
        )
    held = catalogue.draw(count, "holdout", seed)
    return catalogue.select(~held), replace(catalogue.select(held), name=f"{catalogue.name} (held out)")


def _require_files(catalogue: Catalogue) -> None:
    """A wrong folder should fail now, not at the first validation."""
    probes = np.unique(np.linspace(0, len(catalogue) - 1, 1000).astype(int))
    if not any(catalogue.source(video) or Path(catalogue.path(video)).exists() for video in probes):
        raise DataError(
            f"The files of {catalogue.name} are not where expected, such as {catalogue.path(0)}. "
            "Set data.videos to their folder."
        )
