"""Incremental updates of the tables behind stores and indexes: which rows to keep, relabel, copy, compute or drop.

A row's stamp is the fingerprint of the content that it was computed from. So a row follows its file through renames,
and is never mistaken for the row of another file with the same name. A kill loses only what was not yet in a shard.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Collection, Generator, Iterable, List, NamedTuple, Sequence

from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import MediaError, StorageError
from freezeframe.core.files import remove_drafts
from freezeframe.core.fingerprints import size_of
from freezeframe.core.host import deferred_signals
from freezeframe.store import shards
from freezeframe.store.manifest import Listing
from freezeframe.store.parquet import Row
from freezeframe.store.shards import DamagedShardError, Label

if TYPE_CHECKING:
    from freezeframe.backends.distributed import DistributedContext


class Entry(NamedTuple):
    """The rows of one key in one shard."""

    shard: Path
    label: Label


@dataclass
class Plan:
    relabelled: dict[Entry, Label | None] = field(default_factory=dict)  # None drops the rows.
    copies: list[tuple[Entry, Label]] = field(default_factory=list)
    to_compute: dict[str, str] = field(default_factory=dict)  # The stamp of each key whose rows must be computed.
    away: set[str] = field(default_factory=set)  # Keys that keep their rows although their files are not listed now.
    pruned: int = 0
    recognised: set[str] = field(default_factory=set)  # Stored keys whose content is still wanted, under any key.
    unrecognised: set[str] = field(default_factory=set)  # The other stored keys.
    replaced: set[str] = field(default_factory=set)  # Unrecognised keys whose files now have other content.

    def is_other_collection(self) -> bool:
        """For files in a new location: whether they are a different collection, and not the stored one moved."""
        new = sum(1 for stamp in self.to_compute.values() if stamp)
        return len(self.unrecognised) > len(self.recognised) and new >= len(self.recognised)

    def swapped_folder(self) -> str | None:
        """A folder that has new content under its old file names, as when another camera card is mounted there.

        Edits look the same, so this needs three such files that are most of their folder, or no old content at all.
        """
        nothing_left = not self.recognised and (len(self.replaced) >= 2 or len(self.unrecognised) >= 3)
        if self.replaced and nothing_left:
            return _folder(min(self.replaced))
        intact = Counter(map(_folder, self.recognised))
        replaced = Counter(map(_folder, self.replaced))
        return next((folder for folder, count in replaced.items() if count >= 3 and count > 2 * intact[folder]), None)


@dataclass(frozen=True)
class UpdatePolicy:
    """Which destructive changes the user has allowed."""

    prune: bool = False  # The rows of files that are away or no longer listed may be dropped.
    replace: bool = False  # Rows may be replaced even if that looks like another camera card.


class _Planner:
    """`keys` should have rows. `listing` describes their files, or is None if they are captions.

    A key's content is its file's fingerprint, or the caption itself. An empty string stands for unknown content.
    """

    def __init__(self, keys: Collection[str], listing: Listing | None) -> None:
        self._keys, self._listing = keys, listing
        self._plan = Plan()
        self._contents: dict[Entry, str] = {}  # What each stored entry was computed from.

    def plan(self, stored: Sequence[Entry], donors: Iterable[Sequence[Entry]], prunes: Callable[[str], bool]) -> Plan:
        """`donors` are other tables with the same signature. `prunes` says whether to drop an unlisted key's rows."""
        self._contents = self._contents_of(stored)
        up_to_date: set[str] = set()
        spare: list[Entry] = []
        for entry in stored:
            key = entry.label.key
            # Rows are kept if their file's content is unknown, since it may be on a drive that is not mounted.
            if key in self._keys and key not in up_to_date and self._wanted_content(key) in ("", self._contents[entry]):
                up_to_date.add(key)
                if self._stamp(key) not in ("", entry.label.stamp):
                    self._plan.relabelled[entry] = Label(key, self._stamp(key))
            else:
                spare.append(entry)
        self._classify_stored_keys()
        self._plan_missing([key for key in self._keys if key not in up_to_date], spare, donors)
        self._plan_spare([entry for entry in spare if entry not in self._plan.relabelled], prunes)
        return self._plan

    def _stamp(self, key: str) -> str:
        file = self._listing.get(key) if self._listing else None
        return file.fingerprint if file and file.state else ""

    def _wanted_content(self, key: str) -> str:
        return key if self._listing is None else self._stamp(key)

    def _contents_of(self, entries: Sequence[Entry]) -> dict[Entry, str]:
        if self._listing is None:
            return {entry: entry.label.key for entry in entries}
        old = [entry for entry in entries if entry.label.is_version_1]
        return {**{entry: entry.label.stamp for entry in entries}, **_version_1_contents(old, self._listing)}

    def _classify_stored_keys(self) -> None:
        plan = self._plan
        wanted = {self._wanted_content(key) for key in self._keys} - {""}
        names_and_sizes = {(_name(key), size_of(file.state)) for key, file in (self._listing or {}).items()}
        for entry, content in self._contents.items():
            key, stamp = entry.label
            # A copy whose mtime was reset cannot be matched to a version 1 stamp, but its name and size are a hint.
            looks_copied = entry.label.is_version_1 and (_name(key), size_of(stamp)) in names_and_sizes
            cannot_compare = key in self._keys and not (stamp and self._wanted_content(key))
            if content in wanted or looks_copied or cannot_compare:
                plan.recognised.add(key)
            else:
                plan.unrecognised.add(key)
        plan.unrecognised -= plan.recognised
        plan.replaced = {key for key in plan.unrecognised if key in self._keys}

    def _plan_missing(self, keys: list[str], spare: list[Entry], donors: Iterable[Sequence[Entry]]) -> None:
        """Finds rows for each key: by relabelling spare ones, or else by copying, or else by computing them."""
        spare_by_content = defaultdict(list)
        for entry in spare:
            spare_by_content[self._contents[entry]].append(entry)
        sources = {content: entry for entry, content in self._contents.items()}
        wanted = {key: self._wanted_content(key) for key in keys}
        if any(content and content not in sources for content in wanted.values()):
            for entries in donors:
                for entry, content in self._contents_of(entries).items():
                    sources.setdefault(content, entry)
        for key, content in wanted.items():
            label = Label(key, self._stamp(key))
            if content and spare_by_content[content]:
                self._plan.relabelled[spare_by_content[content].pop()] = label
            elif content and content in sources:
                self._plan.copies.append((sources[content], label))
            else:
                self._plan.to_compute[key] = label.stamp

    def _plan_spare(self, spare: list[Entry], prunes: Callable[[str], bool]) -> None:
        """Drops the rows that are pruned or replaced. Replaced rows pass to any away file with the same content."""
        plan = self._plan
        replaced = []
        for entry in spare:
            key = entry.label.key
            if key in self._keys or key in plan.away:
                replaced.append(entry)
            elif prunes(key):
                plan.relabelled[entry] = None
                plan.pruned += 1
            else:
                plan.away.add(key)
        away_without_rows = {}
        for key, file in (self._listing or {}).items():
            if file.fingerprint and not file.state and key not in plan.away and key not in self._keys:
                away_without_rows[file.fingerprint] = key
        for entry in replaced:
            owner = away_without_rows.pop(self._contents[entry], None)
            if owner is None:
                plan.relabelled[entry] = None
            else:
                plan.relabelled[entry] = Label(owner, self._contents[entry])
                plan.away.add(owner)


def _version_1_contents(entries: Sequence[Entry], listing: Listing) -> dict[Entry, str]:
    """Recovers the fingerprints behind version 1's `size:mtime` stamps, where a stamp matches exactly one content.

    A stamp is matched together with the full key, then with the file name (for a move), then alone (for a rename).
    """
    contents = dict.fromkeys(entries, "")
    clues: list[Callable[[str], str]] = [lambda key: key, _name, lambda key: ""]
    for clue_of in clues:
        if all(contents.values()):
            break
        candidates = defaultdict(set)
        for key, file in listing.items():
            candidates[clue_of(key), file.size_and_time].add(file.fingerprint)
        claims = Counter((clue_of(key), stamp) for _, (key, stamp) in entries)
        for entry in entries:
            clue = clue_of(entry.label.key), entry.label.stamp
            if not contents[entry] and claims[clue] == 1 and len(candidates[clue]) == 1:
                (contents[entry],) = candidates[clue]
    return contents


def _name(key: str) -> str:
    return key.rpartition("/")[2]


def _folder(key: str) -> str:
    return key.rpartition("/")[0]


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
        self.plan = _Planner(keys, listing).plan(stored, donor_entries, prunes)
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
