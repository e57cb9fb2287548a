"""The train, validation and test splits of a run, and its record of them in `splits.parquet`."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError
from freezeframe.core.fingerprints import content_fingerprints
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue, file_names, strings, texts_of
from freezeframe.datasets.registry import open_first, open_split, warn_unread_options
from freezeframe.datasets.settings import DataSettings, Source, Split
from freezeframe.datasets.store import Store
from freezeframe.store.parquet import parquet_writer, read_parquet

_FEW_VIDEOS = 20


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
    val: Catalogue | None  # That of `data.val`, which takes the place of the sets' own and of any hold-out.
    test: Catalogue | None

    def whole(self) -> Splits:
        val = self.val or _joined([one.val for one in self.training])
        return Splits(Catalogue.join([one.train for one in self.training]), val, self.test)

    def split(self, holdout: float, seed: int, version: int = SPLIT_VERSION) -> Splits:
        """With a part held out of each training set that has nothing to validate it."""
        divided = [
            one if self.val or one.val else _hold_out(one.train, holdout, seed, version) for one in self.training
        ]
        splits = replace(self, training=divided).whole()
        if splits.val is not None and len(splits.val) < _FEW_VIDEOS:
            logger.warning(
                f"only {len(splits.val)} videos validate, so luck will choose the best model. "
                "Raise data.holdout, or set it to 0."
            )
        return splits

    def merged(self) -> DataSets:
        """All training sets as one."""
        whole = self.whole()
        return DataSets([TrainingSet(whole.train, None)], whole.val, whole.test)

    def map(self, change: Callable[[Split, Catalogue], Catalogue]) -> DataSets:
        training = [
            TrainingSet(change("train", one.train), one.val and change("val", one.val)) for one in self.training
        ]
        return DataSets(training, self.val and change("val", self.val), self.test and change("test", self.test))

    def set_of_caption(self, split: Split) -> np.ndarray | None:
        """(C,): which training set each caption of `whole`'s split comes from; None if that makes no difference."""
        if len(self.training) == 1 or self.val or split == "test":
            return None
        parts = [one.train if split == "train" else one.val for one in self.training]
        return np.repeat(np.arange(len(parts)), [len(part.captions) if part else 0 for part in parts])


def open_for_scoring(source: Source, seed: int, version: int = SPLIT_VERSION) -> Catalogue:
    """A data set's test split, or the nearest thing to one that it has."""
    return open_first(source, ["test", "val", "train"], seed, version)[0]


def open_splits(data: DataSettings, seed: int) -> Splits:
    return open_data_sets(data, seed).split(data.holdout, seed)


def open_data_sets(data: DataSettings, seed: int, version: int = SPLIT_VERSION) -> DataSets:
    """A data set's test list never chooses the best model; a part of the training videos does instead."""
    if not data.train:
        raise DataError("There is nothing to train on. Set data.train to a caption table or a data set.")
    warn_unread_options(data, [*data.train, *filter(None, (data.val, data.test))])
    sources = [data.complete(source) for source in data.train]
    parts = [open_first(source, ["train"], seed, version)[0] for source in sources]
    val = test = None
    if data.test is not None:
        test = open_for_scoring(data.complete(data.test, subsample=False), seed, version)
    if data.val is not None:
        val, split = open_first(data.complete(data.val, subsample=False), ["val", "test", "train"], seed, version)
        if split == "test":
            logger.info(f"{val.name} is a test list, so it is scored at the end and does not choose the best model.")
            val, test = None, test or val
    training = []
    for source, part in zip(sources, parts):
        one = TrainingSet(part, None if val else _own_split(source, "val"))
        training += [one] if version == 1 or val or source.subsample else _as_before_storing(one)
    if test is None:
        test = _joined([_own_split(source, "test") for source in sources])
    sets = DataSets(training, val, test)
    for _, catalogue in sets.whole().items():
        _require_files(catalogue)
    return sets


def _as_before_storing(stored: TrainingSet) -> list[TrainingSet]:
    """A store that was made of several training sets is split as they would have been."""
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


def _joined(parts: list[Catalogue | None]) -> Catalogue | None:
    found = [part for part in parts if part]
    return Catalogue.join(found) if found else None


def _hold_out(catalogue: Catalogue, amount: float, seed: int, version: int) -> TrainingSet:
    if amount == 0:
        return TrainingSet(catalogue, None)
    # Among fewer than two videos, every query finds the right one.
    count = max(2, round(amount * len(catalogue) if amount < 1 else amount))
    if count >= len(catalogue):
        raise DataError(
            f"{catalogue.name} has {len(catalogue)} video(s), too few to hold out {count} for validation. "
            "Add videos, set data.val, or lower data.holdout (0 skips validation)."
        )
    held = catalogue.draw(count, "holdout", seed, version)
    return TrainingSet(catalogue.select(~held), replace(catalogue.select(held), name=f"{catalogue.name} (held out)"))


def _require_files(catalogue: Catalogue) -> None:
    """A wrong folder should fail now, not at the first validation."""
    probes = np.unique(np.linspace(0, len(catalogue) - 1, 1000).astype(int))
    if not any(catalogue.source(video) or Path(catalogue.path(video)).exists() for video in probes):
        raise DataError(
            f"The files of {catalogue.name} are not where expected, such as {catalogue.path(0)}. "
            "Set data.videos to their folder."
        )


NAME = "splits.parquet"
# Reading a little of every file of a larger training set would hold up the start of a run.
MOST_FINGERPRINTED = 20_000
_COLUMNS = ("video", "caption", "split", "fingerprint")


def write_record(run: Path, splits: Splits) -> None:
    schema = pa.schema([(name, pa.large_string()) for name in _COLUMNS], {"format_version": "2"})
    with parquet_writer(run / NAME, schema, compression="zstd") as file:
        for split, part in splits.items():
            labels = strings(pa.repeat(split, len(part.captions)))
            fingerprinted = split == "train" and len(part) <= MOST_FINGERPRINTED
            fingerprints = strings(_fingerprints(part) if fingerprinted else pa.repeat("", len(part)))
            rows = part.video_of_caption
            file.write_table(
                pa.table([part.paths.take(rows), part.captions, labels, fingerprints.take(rows)], schema=schema)
            )


def trained_on(run: Path, catalogue: Catalogue) -> int | None:
    """How many of the catalogue's videos the run trained on, under any name; None if `run` has no such record."""
    try:
        record = read_parquet(run / NAME)
    except (OSError, pa.ArrowException):
        return None
    record = record.filter(pc.equal(record["split"], "train"))
    paths = strings(record["video"])
    theirs = _recorded_fingerprints(record)
    ours = strings(_fingerprints(catalogue))
    targets = strings([escape_name(os.path.realpath(catalogue.path(video))) for video in range(len(catalogue))])
    seen = _among(catalogue.paths, paths) | _among(targets, paths) | _among(ours, theirs)

    # Where either side's content is unknown, a video with the same file name and caption is taken to be the same.
    rows = catalogue.video_of_caption
    our_pairs = _name_and_caption(catalogue.paths.take(rows), catalogue.captions)
    their_pairs = _name_and_caption(paths, strings(record["caption"]))
    ours_unknown = pc.equal(ours, "").to_numpy(zero_copy_only=False)[rows]
    alike = _among(our_pairs, their_pairs.filter(pc.equal(theirs, "")))
    alike |= ours_unknown & _among(our_pairs, their_pairs)
    seen[rows[alike]] = True
    return int(seen.sum())


def _fingerprints(catalogue: Catalogue) -> list[str]:
    return content_fingerprints([catalogue.path(video) for video in range(len(catalogue))])


def _recorded_fingerprints(record: pa.Table) -> pa.Array:
    """One for each row. Version 1 recorded none, but its files may still be where they were."""
    if "fingerprint" in record.column_names:
        return strings(record["fingerprint"])
    videos = strings(record["video"]).dictionary_encode()
    if len(videos.dictionary) > MOST_FINGERPRINTED:
        return strings(pa.repeat("", len(record)))
    fingerprints = content_fingerprints([unescape_name(path) for path in texts_of(videos.dictionary)])
    return strings(fingerprints).take(videos.indices)


def _name_and_caption(paths: pa.Array, captions: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(file_names(paths), captions, pa.scalar("/", pa.large_string()))


def _among(values: pa.Array, others: pa.Array) -> np.ndarray:
    """(N,) bool. An empty text is never among the others."""
    found = pc.and_(pc.is_in(values, value_set=others), pc.not_equal(values, ""))
    return found.to_numpy(zero_copy_only=False)
