"""The incremental builder behind stores and indexes. A kill at any moment loses only what was not yet in a shard."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection, Generator, List, NamedTuple, Sequence

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import MediaError, StorageError
from freezeframe.core.files import remove_drafts
from freezeframe.core.host import deferred_signals
from freezeframe.store import shards
from freezeframe.store.manifest import Listing
from freezeframe.store.parquet import Row
from freezeframe.store.planning import Entry, Plan, Planner
from freezeframe.store.shards import DamagedShardError, Label


class Outcome(NamedTuple):
    """A key's rows, or the error that prevents them. With neither, it only reports progress within a long file."""

    key: str
    rows: Sequence[Row] = ()
    error: MediaError | None = None
    note: str = ""


_Compute = Callable[[List[str]], Generator[Outcome, None, None]]
_OnError = Callable[[str, MediaError], None]


@dataclass
class BuildResult:
    written: int
    errors: dict[str, MediaError]


class TableBuilder:
    """Brings one table of shards up to date, computing rows only once for files with the same content.

    The main process calls `prepare`, and may then edit or refuse the `plan`. After that, every process calls `build`.
    """

    def __init__(self, folder: Path, distributed: DistributedContext, by_row: bool = True) -> None:
        self._folder, self._distributed, self._by_row = folder, distributed, by_row
        self._damaged: list[Path] = []
        self.plan = Plan()

    def prepare(
        self,
        keys: Collection[str],
        listing: Listing | None,
        prunes: Callable[[str], bool],
        donors: Sequence[Path] = (),
    ) -> Plan:
        """Plans the update, and writes nothing. `donors` are tables with the same signature, to copy rows from."""
        stored = _entries(self._folder, self._damaged)
        donor_entries = (_entries(folder, []) for folder in donors)  # They are read only if some rows are missing.
        self.plan = Planner(keys, listing).plan(stored, donor_entries, prunes)
        return self.plan

    @property
    def has_work(self) -> bool:
        return bool(self._damaged or self.plan.to_compute or self.plan.copies or self.plan.relabelled)

    @property
    def takes_rows_away(self) -> bool:
        """Whether some key will lose its rows. If rows are only added, the table stays usable during the update."""
        changes = self.plan.relabelled.items()
        return bool(self._damaged) or any(new is None or new.key != entry.label.key for entry, new in changes)

    def build(self, make: _Compute, on_error: _OnError, label: str) -> BuildResult:
        """`make` computes rows for this process's share of the keys. `on_error` may raise, to stop the work."""
        if self._distributed.is_main:
            self._reuse_rows()
        # Only the main process has the plan. Gathering it is also a barrier, before any process adds a shard.
        stamps = self._distributed.all_gather_object(self.plan.to_compute)[0]
        first_with_stamp: dict[str, str] = {}
        originals, duplicates = {}, {}
        for key, stamp in stamps.items():
            if stamp in first_with_stamp:
                duplicates[key] = first_with_stamp[stamp]
            else:
                originals[key] = stamp
                if stamp:
                    first_with_stamp[stamp] = key
        errors = self._compute(originals, make, on_error, label)
        # An error may be due to the path or be transient, so each duplicate of a failed file gets its own try.
        retries = {key: stamps[key] for key, original in duplicates.items() if original in errors}
        errors.update(self._compute(retries, make, on_error, label))

        to_copy = {key: original for key, original in duplicates.items() if key not in retries}
        # Reading every footer again is needed only to copy rows, or to check on the other processes.
        if self._distributed.is_main and (to_copy or (stamps and self._distributed.world_size > 1)):
            entries = {entry.label: entry for entry in _entries(self._folder, [])}
            if any(Label(key, stamp) not in entries and key not in errors for key, stamp in originals.items()):
                raise StorageError(f"Some processes wrote to another {self._folder}. All machines must share it.")
            self._copy([(entries[Label(old, stamps[old])], Label(new, stamps[new])) for new, old in to_copy.items()])
        return BuildResult(len(stamps) - len(errors), errors)

    def _reuse_rows(self) -> None:
        remove_drafts(self._folder)
        for path in self._damaged:
            logger.warning(f"{path} is damaged, so its rows are computed again.")
            path.unlink()
        # Copies come first, while their sources still have the labels that the plan knows.
        for label in self._copy(self.plan.copies):
            self.plan.to_compute[label.key] = label.stamp
        by_shard: dict[Path, dict[Label, Label | None]] = defaultdict(dict)
        for entry, new in self.plan.relabelled.items():
            by_shard[entry.shard][entry.label] = new
        with deferred_signals() as stop, ProgressBar("updating shards", len(by_shard)) as bar:
            for shard, changes in by_shard.items():
                shards.relabel(shard, changes, self._by_row)
                bar.advance()
                stop.honour()

    def _copy(self, copies: list[tuple[Entry, Label]]) -> list[Label]:
        """Returns the labels that got no rows, because another process has changed their donor meanwhile."""
        by_shard: dict[Path, list[tuple[Label, Label]]] = defaultdict(list)
        for entry, label in copies:
            by_shard[entry.shard].append((entry.label, label))
        failed = []
        for shard, pairs in by_shard.items():
            try:
                shards.copy_rows(shard, pairs, self._folder, self._by_row)
            except DamagedShardError:
                if shard.parent == self._folder:
                    raise
                failed += [label for _, label in pairs]
        return failed

    def _compute(self, stamps: dict[str, str], make: _Compute, on_error: _OnError, label: str) -> dict[str, MediaError]:
        """Writes the rows of this process's share of the keys, and returns the errors of all processes."""
        if not stamps:
            return {}
        keys = self._distributed.shard(list(stamps))
        errors: dict[str, MediaError] = {}
        if keys:
            writer = shards.ShardWriter(self._folder, self._by_row)
            bar = ProgressBar(label, len(keys))
            with deferred_signals() as stop, closing(make(keys)) as outcomes, closing(writer), bar:
                for key, rows, error, note in outcomes:
                    if error is not None:
                        errors[key] = error
                        on_error(key, error)
                    elif rows:
                        writer.add(key, stamps[key], *rows)
                    bar.advance(1 if rows or error else 0, note)
                    stop.honour()
            stop.honour()  # A signal may have arrived while the last shard was written.
        return {key: error for share in self._distributed.all_gather_object(errors) for key, error in share.items()}


def _entries(folder: Path, damaged: list[Path]) -> list[Entry]:
    """The entries of a table's readable shards. The other shards are appended to `damaged`."""
    entries = []
    for shard in shards.shards_in(folder):
        try:
            entries += [Entry(shard, label) for label in dict.fromkeys(shards.read_labels(shard))]
        except DamagedShardError:
            damaged.append(shard)
    return entries
