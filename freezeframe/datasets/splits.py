"""The train, validation and test splits of a run, before and after a hold-out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable, Iterator

import numpy as np

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError
from freezeframe.core.fingerprints import file_state
from freezeframe.datasets.catalogue import NO_CAPTION, SPLIT_VERSION, Catalogue, strings
from freezeframe.datasets.holdout import holdout_size
from freezeframe.datasets.library import Library
from freezeframe.datasets.opening import open_first, open_for_scoring, open_split
from freezeframe.datasets.registry import warn_unread_options
from freezeframe.datasets.settings import DataSettings, Source, Split
from freezeframe.datasets.store import Store


@dataclass(frozen=True)
class Splits:
    train: Catalogue
    val: Catalogue | None
    test: Catalogue | None

    def items(self) -> Iterator[tuple[Split, Catalogue]]:
        """The splits that there are, by name."""
        yield "train", self.train
        if self.val:
            yield "val", self.val
        if self.test:
            yield "test", self.test


@dataclass(frozen=True)
class TrainingSet:
    """One entry of `data.train`, with its own validation split if it has one."""

    train: Catalogue
    val: Catalogue | None


@dataclass(frozen=True)
class DataSets:
    """A config's data before any video is held out, which is how stores hold it."""

    training: list[TrainingSet]
    val: Catalogue | None  # `data.val`, which replaces the datasets' own validation splits and any hold-out.
    test: Catalogue | None

    @cached_property
    def whole(self) -> Splits:
        """The splits without any hold-out."""
        val = self.val or _join([entry.val for entry in self.training])
        return Splits(Catalogue.join([entry.train for entry in self.training]), val, self.test)

    def needs_holdout(self, entry: TrainingSet) -> bool:
        return not (self.val or entry.val) and bool(entry.train.is_captioned.any())

    def split_by_names(self, holdout: float, seed: int, version: int) -> Splits:
        """With the hold-outs of runs that began under version 1 or 2. A new run has a `Partition`."""
        training = [
            _hold_out(entry.train, holdout, seed, version) if self.needs_holdout(entry) else entry
            for entry in self.training
        ]
        return replace(self, training=training).whole

    def merged(self) -> DataSets:
        """All training sets as one."""
        whole = self.whole
        return DataSets([TrainingSet(whole.train, None)], whole.val, whole.test)

    def map(self, change: Callable[[Split, Catalogue], Catalogue]) -> DataSets:
        training = [
            TrainingSet(change("train", entry.train), entry.val and change("val", entry.val)) for entry in self.training
        ]
        return DataSets(training, self.val and change("val", self.val), self.test and change("test", self.test))

    def set_of_caption(self, split: Split) -> np.ndarray | None:
        """(C,): which training set each caption of `whole`'s split comes from; None if that makes no difference."""
        if len(self.training) == 1 or self.val or split == "test":
            return None
        parts = [entry.train if split == "train" else entry.val for entry in self.training]
        return np.repeat(np.arange(len(parts)), [len(part.captions) if part else 0 for part in parts])


def open_data_sets(data: DataSettings, seed: int, version: int = SPLIT_VERSION) -> DataSets:
    """Opens a config's datasets. A test split is never used for model selection, even if given as `data.val`."""
    if not data.train:
        raise DataError("There is nothing to train on. Set data.train to a caption table or a dataset.")
    warn_unread_options(data, [*data.train, *filter(None, (data.val, data.test))])
    sources = [data.complete(source) for source in data.train]
    parts = [open_first(source, ["train"], seed, version)[0] for source in sources]
    for source, part in zip(sources, parts):
        if absent := [name for name in source.columns if name not in part.columns]:
            raise DataError(
                f"{part.name} has no column {absent[0]!r}. Its other columns are: {', '.join(part.columns) or 'none'}. "
                "A store has those that it was filled with, for a loss or by data.train.columns."
            )
    val = test = None
    if data.test is not None:
        test = open_for_scoring(data.complete(data.test, subsample=False), seed, version)
    if data.val is not None:
        val, split = open_first(data.complete(data.val, subsample=False), ["val", "test", "train"], seed, version)
        if split == "test":
            logger.info(f"{val.name} is a test list, so it is scored at the end and does not choose the best model.")
            test = test or val
            val = None
    training = []
    for source, part in zip(sources, parts):
        entry = TrainingSet(part, None if val else _own_split(source, "val"))
        if version == 1 or val or source.subsample:
            training.append(entry)
        else:
            training += _unmerge_store(entry)
    if data.captions_per_clip:
        training = [replace(entry, train=entry.train.first_captions(data.captions_per_clip)) for entry in training]
    if data.uncaptioned is not None:
        training.append(TrainingSet(_uncaptioned(data.uncaptioned, data), None))
    if test is None:
        test = _join([_own_split(source, "test") for source in sources])
    sets = DataSets(training, val, test)
    for _, catalogue in sets.whole.items():
        _require_files(catalogue)
    return sets


def _uncaptioned(name: str, data: DataSettings) -> Catalogue:
    """The options under `data` describe the captioned sets, and not this one."""
    clips = Library.find(name, DataSettings(strict=data.strict, allow_urls=data.allow_urls)).clips()
    return replace(clips, name=f"{name} (uncaptioned)", captions=strings([NO_CAPTION] * len(clips.captions)))


def _unmerge_store(stored: TrainingSet) -> list[TrainingSet]:
    """Recovers the training sets that a store was made from, so that each gets the same hold-out as from files."""
    store = stored.train.sources[0]
    if not isinstance(store, Store) or not (parts := store.training_sets()):
        return [stored]
    val_store = stored.val.sources[0] if stored.val else None
    own_vals = val_store.training_sets() if isinstance(val_store, Store) else {}
    return [TrainingSet(part, own_vals.get(number)) for number, part in parts.items()]


def _own_split(source: Source, split: Split) -> Catalogue | None:
    if source.split is not None:
        return None
    return open_split(source.model_copy(update={"subsample": None, "size": None}), split) or None


def _join(parts: list[Catalogue | None]) -> Catalogue | None:
    found = [part for part in parts if part]
    return Catalogue.join(found) if found else None


def _hold_out(catalogue: Catalogue, amount: float, seed: int, version: int) -> TrainingSet:
    if amount == 0:
        return TrainingSet(catalogue, None)
    files, _ = catalogue.files  # Segments of one file look alike, so they must stay on one side.
    held = catalogue.draw(holdout_size(catalogue.name, len(files), amount), "holdout", seed, version)
    return TrainingSet(catalogue.select(~held), replace(catalogue.select(held), name=f"{catalogue.name} (held out)"))


def _require_files(catalogue: Catalogue) -> None:
    """A wrong folder should fail now, not at the first validation."""
    probes = np.unique(np.linspace(0, len(catalogue) - 1, 1000).astype(int))
    if not any(catalogue.source(video) or file_state(catalogue.clip(video).path) for video in probes):
        raise DataError(
            f"The files of {catalogue.name} are not where expected, such as {catalogue.path(0)}. "
            "Set data.videos to their folder."
        )
