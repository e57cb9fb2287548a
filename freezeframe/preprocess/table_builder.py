"""The incremental builder behind stores and indexes. A kill at any moment loses only what was not yet in a shard."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Collection, Generator, Iterator, NamedTuple, Sequence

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
    """A key's rows, or why it has none. With neither, work on a long file goes on, and `note` says how far."""

    key: str
    rows: Sequence[Row] = ()
    error: MediaError | None = None
    note: str = ""


@dataclass
class BuildResult:
    written: int = 0
    errors: dict[str, MediaError] = field(default_factory=dict)


class TableBuilder:
    """Brings one table of shards up to date, making the rows of each content once.

    The writer calls `prepare` and may then refuse the `plan`. After that, every process of the team calls `build`.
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
        """Changes nothing. `donors` are other tables of the same signature, whose rows may be copied."""

        def donated() -> Iterator[list[Entry]]:
            return (_entries(folder, lambda damaged: None) for folder in donors)

        self.plan = Planner(keys, listing).plan(_entries(self._folder, self._damaged.append), donated, prunes)
        return self.plan

    def give_up_on(self, key: str) -> None:
        """For content that is known to fail."""
        del self.plan.to_make[key]

    @property
    def has_work(self) -> bool:
        return bool(self._damaged or self.plan.to_make or self.plan.copies or self.plan.relabelled)

    @property
    def takes_rows_away(self) -> bool:
        """Whether some key will lose its rows. Rows that are only added leave a table usable as it was."""
        return bool(self._damaged) or self.plan.takes_rows_from_keys

    def build(
        self,
        make: Callable[[list[str]], Generator[Outcome, None, None]],
        on_error: Callable[[str, MediaError], None],
        label: str,
    ) -> BuildResult:
        """`make` is given this process's share of the keys that lack rows. `on_error` may raise, to stop the work."""
        if self._distributed.is_main:
            self._reuse_rows()
        # The main process decides for all, before any of them adds a shard.
        stamps = self._distributed.all_gather_object(self.plan.to_make)[0]
        first_of: dict[str, str] = {}
        original_of = {key: first_of.setdefault(stamp, key) if stamp else key for key, stamp in stamps.items()}
        result = BuildResult()
        self._make({key: stamps[key] for key in stamps if original_of[key] == key}, make, on_error, label, result)

        duplicates = [key for key in stamps if original_of[key] != key]
        # A failure may lie with a name or a moment, and not with the content, so it is not passed on.
        retried = {key: stamps[key] for key in duplicates if original_of[key] in result.errors}
        self._make(retried, make, on_error, label, result)
        result.written += len(duplicates) - len(retried)
        if self._distributed.is_main and stamps:
            made = {entry.label: entry for entry in _entries(self._folder, lambda damaged: None)}
            originals = {key: Label(original_of[key], stamps[key]) for key in stamps if key not in retried}
            if any(label not in made and label.key not in result.errors for label in originals.values()):
                raise StorageError(f"Some processes wrote to another {self._folder}. All machines must share it.")
            self._copy([(made[originals[key]], Label(key, stamps[key])) for key in duplicates if key not in retried])
        return result

    def _reuse_rows(self) -> None:
        remove_drafts(self._folder)
        for path in self._damaged:
            logger.warning(f"{path} is damaged, so its rows are made again.")
            path.unlink()
        # Copies come first, while their sources still have the labels that the plan knows.
        for label in self._copy(self.plan.copies):
            self.plan.to_make[label.key] = label.stamp
        by_shard: dict[Path, dict[Label, Label | None]] = defaultdict(dict)
        for entry, new in self.plan.relabelled.items():
            by_shard[entry.shard][entry.label] = new
        with deferred_signals() as stop, ProgressBar("updating shards", len(by_shard)) as bar:
            for shard, changes in by_shard.items():
                shards.relabel(shard, changes, self._by_row)
                bar.advance()
                stop.honour()

    def _copy(self, copies: list[tuple[Entry, Label]]) -> list[Label]:
        """Gives the labels that got no rows, because another process has changed their donor meanwhile."""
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

    def _make(
        self,
        stamps: dict[str, str],
        make: Callable[[list[str]], Generator[Outcome, None, None]],
        on_error: Callable[[str, MediaError], None],
        label: str,
        result: BuildResult,
    ) -> None:
        keys = self._distributed.shard(list(stamps))
        errors: dict[str, MediaError] = {}
        if keys:
            writer = shards.ShardWriter(self._folder, self._by_row)
            with deferred_signals() as stop, closing(make(keys)) as outcomes, closing(writer), ProgressBar(
                label, len(keys)
            ) as bar:
                for key, rows, error, note in outcomes:
                    if error is not None:
                        errors[key] = error
                        on_error(key, error)
                    elif rows:
                        writer.add(key, stamps[key], *rows)
                    bar.advance(int(bool(rows or error)), note)
                    stop.honour()
            stop.honour()  # One may have come while the last shard was written.
        for theirs in self._distributed.all_gather_object(errors):
            result.errors.update(theirs)
        result.written += sum(key not in result.errors for key in stamps)


def _entries(folder: Path, on_damage: Callable[[Path], None]) -> list[Entry]:
    entries = []
    for shard in shards.shards_in(folder):
        try:
            entries += [Entry(shard, label) for label in dict.fromkeys(shards.read_labels(shard))]
        except DamagedShardError:
            on_damage(shard)
    return entries
