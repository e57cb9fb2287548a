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
from freezeframe.core.fingerprints import content_fingerprints, file_state
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue, file_names, strings, texts_of, without_times
from freezeframe.datasets.registry import open_first, open_split, warn_unread_options
from freezeframe.datasets.settings import DataSettings, Source, Split
from freezeframe.datasets.store import Store
from freezeframe.store.parquet import parquet_writer, read_parquet

_RECORD_FILE = "splits.parquet"
_RECORD_COLUMNS = ("video", "caption", "split", "fingerprint")
# Reading a little of every file of a larger training set would delay the start of a run.
_MAX_FINGERPRINTED = 20_000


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

    def whole(self) -> Splits:
        """The splits without any hold-out."""
        val = self.val or _join([entry.val for entry in self.training])
        return Splits(Catalogue.join([entry.train for entry in self.training]), val, self.test)

    def split(self, holdout: float, seed: int, version: int = SPLIT_VERSION) -> Splits:
        """The splits, with a hold-out from each training set that has no validation set."""
        training = [
            entry if self.val or entry.val else _hold_out(entry.train, holdout, seed, version)
            for entry in self.training
        ]
        return replace(self, training=training).whole()

    def merged(self) -> DataSets:
        """All training sets as one."""
        whole = self.whole()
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


def open_for_scoring(source: Source, seed: int, version: int = SPLIT_VERSION) -> Catalogue:
    """A dataset's test split, or the nearest thing to one that it has."""
    return open_first(source, ["test", "val", "train"], seed, version)[0]


def open_splits(data: DataSettings, seed: int) -> Splits:
    return open_data_sets(data, seed).split(data.holdout, seed)


def open_data_sets(data: DataSettings, seed: int, version: int = SPLIT_VERSION) -> DataSets:
    """Opens a config's datasets. A test split is never used for model selection, even if given as `data.val`."""
    if not data.train:
        raise DataError("There is nothing to train on. Set data.train to a caption table or a dataset.")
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
    if test is None:
        test = _join([_own_split(source, "test") for source in sources])
    sets = DataSets(training, val, test)
    for _, catalogue in sets.whole().items():
        _require_files(catalogue)
    return sets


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
    # Among fewer than two videos, every query finds the right one.
    count = max(2, round(amount * len(files) if amount < 1 else amount))
    if count >= len(files):
        raise DataError(
            f"{catalogue.name} has {len(files)} video(s), too few to hold out {count} for validation. "
            "Add videos, set data.val, or lower data.holdout (0 skips validation)."
        )
    held = catalogue.draw(count, "holdout", seed, version)
    return TrainingSet(catalogue.select(~held), replace(catalogue.select(held), name=f"{catalogue.name} (held out)"))


def _require_files(catalogue: Catalogue) -> None:
    """A wrong folder should fail now, not at the first validation."""
    probes = np.unique(np.linspace(0, len(catalogue) - 1, 1000).astype(int))
    if not any(catalogue.source(video) or file_state(catalogue.clip(video).path) for video in probes):
        raise DataError(
            f"The files of {catalogue.name} are not where expected, such as {catalogue.path(0)}. "
            "Set data.videos to their folder."
        )


def write_record(run: Path, splits: Splits) -> None:
    schema = pa.schema([(name, pa.large_string()) for name in _RECORD_COLUMNS], {"format_version": "2"})
    with parquet_writer(run / _RECORD_FILE, schema, compression="zstd") as file:
        for split, part in splits.items():
            labels = strings(pa.repeat(split, len(part.captions)))
            files, file_of_video = part.files
            fingerprinted = split == "train" and len(files) <= _MAX_FINGERPRINTED
            fingerprints = strings(content_fingerprints(_paths(files)) if fingerprinted else pa.repeat("", len(files)))
            videos = part.video_of_caption
            columns = [part.paths.take(videos), part.captions, labels, fingerprints.take(file_of_video[videos])]
            file.write_table(pa.table(columns, schema=schema))


def trained_on(run: Path, catalogue: Catalogue) -> int | None:
    """How many of the catalogue's videos the run trained on, under any name; None if `run` has no such record.

    A segment counts if any part of its file was trained on.
    """
    try:
        record = read_parquet(run / _RECORD_FILE)
    except (OSError, pa.ArrowException):
        return None
    record = record.filter(pc.equal(record["split"], "train"))
    train_paths = without_times(strings(record["video"]))
    train_fingerprints = _recorded_fingerprints(record)
    files, file_of_video = catalogue.files
    paths = _paths(files)
    fingerprints = strings(content_fingerprints(paths))
    real_paths = strings([escape_name(os.path.realpath(path)) for path in paths])
    seen = _is_in(files, train_paths) | _is_in(real_paths, train_paths)
    seen |= _is_in(fingerprints, train_fingerprints)

    # Where either side has no fingerprint, a video with the same file name and caption is taken to be the same.
    videos = file_of_video[catalogue.video_of_caption]
    pairs = _name_and_caption(files.take(videos), catalogue.captions)
    train_pairs = _name_and_caption(train_paths, strings(record["caption"]))
    no_fingerprint = pc.equal(fingerprints, "").to_numpy(zero_copy_only=False)[videos]
    same_pair = _is_in(pairs, train_pairs.filter(pc.equal(train_fingerprints, "")))
    if no_fingerprint.any():
        same_pair |= no_fingerprint & _is_in(pairs, train_pairs)
    seen[videos[same_pair]] = True
    return int(seen[file_of_video].sum())


def _paths(files: pa.Array) -> list[str]:
    return [unescape_name(path) for path in texts_of(files)]


def _recorded_fingerprints(record: pa.Table) -> pa.Array:
    """A fingerprint for each row. Version 1 recorded none, but its files may still be where they were."""
    if "fingerprint" in record.column_names:
        return strings(record["fingerprint"])
    videos = strings(record["video"]).dictionary_encode()
    if len(videos.dictionary) > _MAX_FINGERPRINTED:
        return strings(pa.repeat("", len(record)))
    fingerprints = content_fingerprints(_paths(videos.dictionary))
    return strings(fingerprints).take(videos.indices)


def _name_and_caption(paths: pa.Array, captions: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(file_names(paths), captions, pa.scalar("/", pa.large_string()))


def _is_in(values: pa.Array, others: pa.Array) -> np.ndarray:
    """(N,) bool. An empty string means unknown, and matches nothing."""
    found = pc.and_(pc.is_in(values, value_set=others), pc.not_equal(values, ""))
    return found.to_numpy(zero_copy_only=False)
