"""A run's splits: drawn once by the main process, and kept for resuming."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, TypeVar

import numpy as np

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, FreezeframeError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import file_probes
from freezeframe.datasets.errors import report_lost
from freezeframe.datasets.partition import Partition
from freezeframe.datasets.record import recorded_splits, write_record
from freezeframe.datasets.settings import Split
from freezeframe.datasets.splits import DataSets, Splits, TrainingSet, open_data_sets
from freezeframe.runs.folder import RunFolder
from freezeframe.runs.history import History, files_in, history_of
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.checkpoints import Checkpoint
from freezeframe.training.relatedness import unrelated_segments

Decision = TypeVar("Decision")


@dataclass(frozen=True)
class RunData:
    sets: DataSets  # Before any hold-out, as stores keep them.
    splits: Splits
    split: Callable[[DataSets], Splits]  # From the one to the other.
    partition: Partition | None  # None for a run that began when hold-outs were drawn by file names.
    inherited: History | None = None  # That of its starting model, if the run has yet to record it.
    is_from_record: bool = False  # Its rows are then not those of the data, and must not go into the user's store.
    is_resumed: bool = True  # Its files may then have changed since the partition was drawn.

    def reading(self, change: Callable[[Split, Catalogue], Catalogue]) -> RunData:
        """The same splits, of catalogues that get their frames elsewhere."""
        sets = self.sets.map(change)
        return replace(self, sets=sets, splits=self.split(sets))

    def record(self, folder: RunFolder) -> None:
        """Writes the splits down, and warns of scored videos that the model will have been trained on."""
        probes_of: Callable[[Catalogue], np.ndarray] = file_probes
        if self.partition is not None:
            self.partition.save(folder.partition)
            probes_of = file_probes if self.is_resumed else partial(self.partition.probes_of, self.sets)
        if self.inherited is not None:  # The starting model's own run may later be moved or replaced.
            self.inherited.save(folder.inherited)
        trained = write_record(folder.splits, self.splits, probes_of)
        history = history_of(folder.path) if self.is_resumed else History.of(trained, self.inherited)
        for catalogue in filter(None, (self.splits.val, self.splits.test)):
            seen = history and history.clips_in(catalogue, probes_of(catalogue))
            if seen is not None and seen.any():
                logger.warning(
                    f"{seen.sum()} of the {len(catalogue)} videos of {catalogue.name} are from files that this run or "
                    "its starting model trains on. Its results will say so."
                )

    def named_for_scoring(self) -> list[Catalogue]:
        """The validation and test sets, other than a hold-out."""
        whole = self.sets.whole
        return list(filter(None, [None if self.is_from_record else whole.val, whole.test]))


def open_run_data(
    config: TrainConfig,
    distributed: DistributedContext,
    folder: RunFolder | None = None,
    resumed: Checkpoint | None = None,
) -> RunData:
    """A `resumed` run comes with its `folder`."""
    if folder and resumed and resumed.split_version < 3:
        data = _as_it_began(config, folder, resumed)
        has_history = folder.inherited.exists()
        return data if has_history else replace(data, inherited=history_of(config.model.init))
    sets = open_data_sets(config.data, config.split_seed)
    report_lost(sets.whole.train, config.data.strict)
    _require_groups(config, sets)
    inherited = history_of(config.model.init) if distributed.is_main and resumed is None else None
    # One process decides for all, since each might find other files missing.
    partition = _decided_by_main(distributed, lambda: _saved_partition(folder, sets) if resumed and folder else None)
    if partition is None:
        drawn = _decided_by_main(distributed, lambda: _draw(config, sets, inherited))
        partition = drawn
        if sets.whole.train.is_model_labelled.any():
            unrelated = unrelated_segments(config, drawn.apply(sets).train)
            partition = drawn.without(_decided_by_main(distributed, lambda: unrelated))
    return RunData(sets, partition.apply(sets), partition.apply, partition, inherited, is_resumed=resumed is not None)


def _decided_by_main(distributed: DistributedContext, decide: Callable[[], Decision]) -> Decision:
    """Every process gets its result, or raises its error."""
    outcome: Any = None
    if distributed.is_main:
        try:
            outcome = decide()
        except FreezeframeError as error:
            outcome = error
    outcome = distributed.all_gather_object(outcome)[0]
    if isinstance(outcome, FreezeframeError):
        raise outcome
    return outcome


def _draw(config: TrainConfig, sets: DataSets, inherited: History | None) -> Partition:
    was_trained_on = None if inherited is None else partial(files_in, inherited.rows)
    return Partition.draw(sets, config.data.holdout, config.split_seed, config.data.allow_overlap, was_trained_on)


def _saved_partition(folder: RunFolder, sets: DataSets) -> Partition | None:
    """Without it the partition is drawn again, and the checkpoint then says whether that gave the same splits."""
    partition = Partition.load(folder.partition)
    if partition is None or not partition.fits(sets):
        return None
    partition.require_same_content(sets)
    return partition


def _as_it_began(config: TrainConfig, folder: RunFolder, resumed: Checkpoint) -> RunData:
    """For a run of version 1 or 2. Its files may have moved since, or may be read differently now."""
    recorded = recorded_splits(folder.splits)
    if recorded is None or not resumed.has_data(recorded):
        return _split_by_names(config, resumed.split_version)
    # Those versions read times only from columns called `start` and `end`.
    for time_columns in (config.data.time_columns, ["start", "end"], []):
        reading = config.model_copy(update={"data": config.data.model_copy(update={"time_columns": time_columns})})
        with suppress(DataError):
            data = _split_by_names(reading, resumed.split_version)
            if resumed.has_data(data.splits):
                return data
            if data.splits.train.negatives is not None and time_columns == []:
                return data  # The record has no hard negatives, so it cannot stand in, and resuming is refused.
    logger.warning("the data now gives other rows, so the run goes on with those in its splits.parquet.")
    sets = DataSets([TrainingSet(recorded.train, None)], recorded.val, recorded.test)
    return RunData(sets, recorded, DataSets.whole, None, is_from_record=True)


def _split_by_names(config: TrainConfig, version: int) -> RunData:
    seed = config.seed if config.data.split_seed is None else config.data.split_seed
    sets = open_data_sets(config.data, seed, version)

    def split(sets: DataSets) -> Splits:
        as_one_set = version == 1 and config.data.store is not None
        return (sets.merged() if as_one_set else sets).split_by_names(config.data.holdout, seed, version)

    return RunData(sets, split(sets), split, None)


def _require_groups(config: TrainConfig, sets: DataSets) -> None:
    for entry in sets.training:
        lacks_groups = sets.needs_holdout(entry) and entry.train.groups is None
        if config.data.group_column and config.data.holdout and lacks_groups:
            raise DataError(
                f"{entry.train.name} has no groups for data.group_column={config.data.group_column}. A store has those "
                "that it was filled with, so fill it again with that setting. Or give the setting to one data set only."
            )
