"""Incremental updates of the tables behind stores and indexes: which rows to keep, rename, copy, compute or drop.

A row has the digest of the content that it was computed from. So a row follows its file through renames, and is
never mistaken for the row of another file with the same name. When a name gets new content, as under another camera
card, the old rows stay without a key, in case their content returns. A kill loses only what was not yet in a shard.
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
from freezeframe.core.signals import deferred_signals
from freezeframe.storage import shards
from freezeframe.storage.listing import Listing
from freezeframe.storage.parquet import Row
from freezeframe.storage.shards import DamagedShardError, RowId

if TYPE_CHECKING:
    from freezeframe.backends.distributed import DistributedContext


class Entry(NamedTuple):
    """The rows of one key in one shard."""

    shard: Path
    id: RowId


@dataclass
class Plan:
    new_ids: dict[Entry, RowId | None] = field(default_factory=dict)  # None drops the rows.
    copies: list[tuple[Entry, RowId]] = field(default_factory=list)
    to_compute: dict[str, str] = field(default_factory=dict)  # The digest of each key whose rows must be computed.
    away: set[str] = field(default_factory=set)  # Keys that keep their rows although their files are not listed now.
    replaced: int = 0  # Contents that keep their rows although no key has them now.
    pruned: int = 0
    recognised: set[str] = field(default_factory=set)  # Stored keys whose content is still wanted, under any key.
    unrecognised: set[str] = field(default_factory=set)  # The other stored keys.

    def is_other_collection(self) -> bool:
        """For files in a new location: whether they are a different collection, and not the stored one moved."""
        new = sum(1 for digest in self.to_compute.values() if digest)
        return len(self.unrecognised) > len(self.recognised) and new >= len(self.recognised)


@dataclass(frozen=True)
class UpdatePolicy:
    """Which destructive changes the user has allowed."""

    prune: bool = False  # Drop all rows that no listed file needs.
    replace: bool = False  # Drop the rows of replaced files, but not of those that are away or no longer listed.
    spared: tuple[str, ...] = ()  # Prefixes of keys that are never pruned, since their files may well be there.

    def prunes(self, key: str) -> bool:
        return self.prune and not key.startswith(self.spared)


class _Planner:
    """`keys` should have rows. `listing` describes their files, or is None if they are captions.

    A key's content is its file's digest, or the caption itself. An empty string stands for unknown content.
    """

    def __init__(self, keys: Collection[str], listing: Listing | None) -> None:
        self._keys, self._listing = keys, listing
        self._plan = Plan()
        self._contents: dict[Entry, str] = {}  # What each stored entry was computed from.

    def plan(self, stored: Sequence[Entry], donors: Iterable[Sequence[Entry]], policy: UpdatePolicy) -> Plan:
        """`donors` are other tables with the same signature."""
        self._contents = self._contents_of(stored)
        if self._listing is not None:
            self._contents.update(_version_2_contents(stored, self._listing))
        up_to_date: set[str] = set()
        spare: list[Entry] = []
        for entry in stored:
            key = entry.id.key
            # Rows are kept if their file's content is unknown, since it may be on a drive that is not mounted.
            if key in self._keys and key not in up_to_date and self._wanted_content(key) in ("", self._contents[entry]):
                up_to_date.add(key)
                if self._digest_of(key) not in ("", entry.id.digest):
                    self._plan.new_ids[entry] = RowId(key, self._digest_of(key))
            else:
                spare.append(entry)
        self._classify_stored_keys()
        self._plan_missing([key for key in self._keys if key not in up_to_date], spare, donors)
        self._plan_spare([entry for entry in spare if entry not in self._plan.new_ids], policy)
        return self._plan

    def _digest_of(self, key: str) -> str:
        file = self._listing.get(key) if self._listing else None
        return file.digest if file and file.state else ""

    def _wanted_content(self, key: str) -> str:
        return key if self._listing is None else self._digest_of(key)

    def _contents_of(self, entries: Sequence[Entry]) -> dict[Entry, str]:
        if self._listing is None:
            return {entry: entry.id.key for entry in entries}
        old = [entry for entry in entries if entry.id.is_version_1]
        return {**{entry: entry.id.digest for entry in entries}, **_version_1_contents(old, self._listing)}

    def _classify_stored_keys(self) -> None:
        plan = self._plan
        wanted = {self._wanted_content(key) for key in self._keys} - {""}
        has_version_1 = any(entry.id.is_version_1 for entry in self._contents)
        files = self._listing.items() if self._listing and has_version_1 else ()
        names_and_sizes = {(_name(key), size_of(file.state)) for key, file in files}
        for entry, content in self._contents.items():
            key, digest = entry.id
            if entry.id.is_replaced:
                plan.recognised.update([digest] if content in wanted else [])
                continue
            # A copy whose mtime was reset matches no `size:mtime` of version 1, but its name and size are a hint.
            looks_copied = entry.id.is_version_1 and (_name(key), size_of(digest)) in names_and_sizes
            cannot_compare = key in self._keys and not (digest and self._wanted_content(key))
            if content in wanted or looks_copied or cannot_compare:
                plan.recognised.add(key)
            else:
                plan.unrecognised.add(key)
        plan.unrecognised -= plan.recognised

    def _plan_missing(self, keys: list[str], spare: list[Entry], donors: Iterable[Sequence[Entry]]) -> None:
        """Finds rows for each key: by renaming spare ones, or else by copying, or else by computing them."""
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
            row_id = RowId(key, self._digest_of(key))
            if content and spare_by_content[content]:
                self._plan.new_ids[spare_by_content[content].pop()] = row_id
            elif content and content in sources:
                self._plan.copies.append((sources[content], row_id))
            else:
                self._plan.to_compute[key] = row_id.digest

    def _plan_spare(self, spare: list[Entry], policy: UpdatePolicy) -> None:
        """Keeps the rows that no key wants, unless the policy drops them."""
        plan = self._plan
        replaced = []
        for entry in spare:
            key = entry.id.key
            if entry.id.is_replaced or key in self._keys or key in plan.away:
                replaced.append(entry)
            elif policy.prunes(key):
                plan.new_ids[entry] = None
                plan.pruned += 1
            else:
                plan.away.add(key)
        keyed = self._contents.keys() - set(replaced)
        held = {self._contents[entry] for entry in keyed if plan.new_ids.get(entry, entry.id) is not None}
        held.update(row_id.digest for _, row_id in plan.copies)
        for entry in replaced:
            digest = self._contents[entry] or (entry.id.digest if entry.id.is_version_1 else "")
            if not digest or digest in held:  # Nothing could find these rows again, or they are there twice.
                plan.new_ids[entry] = None
                continue
            held.add(digest)
            if policy.prune or policy.replace:
                plan.new_ids[entry] = None
                plan.pruned += 1
                continue
            plan.replaced += 1
            if not entry.id.is_replaced:
                plan.new_ids[entry] = RowId("", digest)


def _version_2_contents(entries: Sequence[Entry], listing: Listing) -> dict[Entry, str]:
    """The digests behind version 2's sampled fingerprints of large files. They are unknown if in any doubt."""
    digests: dict[str, set[str]] = defaultdict(set)
    for file in listing.values():
        if file.digest not in ("", file.fingerprint):
            digests[file.fingerprint].update([] if file.edited else [file.digest])
    contents = {}
    for entry in entries:
        if entry.id.digest in digests:
            candidates = digests[entry.id.digest]
            contents[entry] = min(candidates) if len(candidates) == 1 else ""
    return contents


def _version_1_contents(entries: Sequence[Entry], listing: Listing) -> dict[Entry, str]:
    """Recovers the digests behind version 1's `size:mtime`, where that matches exactly one content.

    It is matched together with the full key, then with the file name (for a move), then alone (for a rename).
    """
    contents = dict.fromkeys(entries, "")
    clues: list[Callable[[str], str]] = [lambda key: key, _name, lambda key: ""]
    for clue_of in clues:
        if all(contents.values()):
            break
        candidates = defaultdict(set)
        for key, file in listing.items():
            candidates[clue_of(key), file.size_and_time].add(file.best_hash)
        claims = Counter((clue_of(key), digest) for _, (key, digest) in entries)
        for entry in entries:
            clue = clue_of(entry.id.key), entry.id.digest
            if not contents[entry] and claims[clue] == 1 and len(candidates[clue]) == 1:
                (contents[entry],) = candidates[clue]
    return contents


def _name(key: str) -> str:
    return key.rpartition("/")[2]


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
        self._policy = UpdatePolicy()
        self.plan = Plan()

    def prepare(
        self,
        keys: Collection[str],
        listing: Listing | None,
        policy: UpdatePolicy,
        donors: Sequence[Path] = (),
    ) -> Plan:
        """Plans the update, and writes nothing. `donors` are tables with the same signature, to copy rows from."""
        stored, settled = _unsettled_entries(self._folder, self._damaged, keys, listing)
        donor_entries = (_entries(folder, []) for folder in donors)  # They are read only if some rows are missing.
        self.plan = _Planner(dict.fromkeys(key for key in keys if key not in settled), listing).plan(
            stored, donor_entries, policy
        )
        self.plan.recognised |= settled
        self.plan.unrecognised -= settled
        self._policy = policy
        return self.plan

    @property
    def has_work(self) -> bool:
        return bool(self._damaged or self.plan.to_compute or self.plan.copies or self.plan.new_ids)

    @property
    def takes_rows_away(self) -> bool:
        """Whether some key will lose its rows. If rows are only added, the table stays usable during the update."""
        changes = self.plan.new_ids.items()
        return bool(self._damaged) or any(old.key and (new is None or new.key != old.key) for (_, old), new in changes)

    def build(self, make: _Compute, on_error: _OnError, title: str) -> BuildResult:
        """`make` computes rows for this process's share of the keys. `on_error` may raise, to stop the work."""
        if self._distributed.is_main:
            self._reuse_rows()
        # Only the main process has the plan. Gathering it is also a barrier, before any process adds a shard.
        digests = self._distributed.all_gather_object(self.plan.to_compute)[0]
        first_with_digest: dict[str, str] = {}
        originals, duplicates = {}, {}
        for key, digest in digests.items():
            if digest in first_with_digest:
                duplicates[key] = first_with_digest[digest]
            else:
                originals[key] = digest
                if digest:
                    first_with_digest[digest] = key
        errors = self._compute(originals, make, on_error, title)
        # An error may be due to the path or be transient, so each duplicate of a failed file gets its own try.
        retries = {key: digests[key] for key, original in duplicates.items() if original in errors}
        errors.update(self._compute(retries, make, on_error, title))

        to_copy = {key: original for key, original in duplicates.items() if key not in retries}
        # Reading every footer again is needed only to copy rows, or to check on the other processes.
        if self._distributed.is_main and (to_copy or (digests and self._distributed.world_size > 1)):
            entries = {entry.id: entry for entry in _entries(self._folder, [])}
            if any(RowId(key, digest) not in entries and key not in errors for key, digest in originals.items()):
                raise StorageError(f"Some processes wrote to another {self._folder}. All machines must share it.")
            self._copy([(entries[RowId(old, digests[old])], RowId(new, digests[new])) for new, old in to_copy.items()])
        return BuildResult(len(digests) - len(errors), errors)

    def _reuse_rows(self) -> None:
        remove_drafts(self._folder)
        if self._policy.prune:
            shards.remove_set_aside(self._folder)
        for path in self._damaged:
            kept = shards.set_aside(path)
            logger.warning(f"{path} is damaged, so its rows are computed again. It stays as {kept.name} until --prune.")
        # Copies come first, while their sources still have the ids that the plan knows.
        for row_id in self._copy(self.plan.copies):
            self.plan.to_compute[row_id.key] = row_id.digest
        by_shard: dict[Path, dict[RowId, RowId | None]] = defaultdict(dict)
        for entry, new in self.plan.new_ids.items():
            by_shard[entry.shard][entry.id] = new
        with deferred_signals() as stop, ProgressBar("updating shards", len(by_shard)) as bar:
            for shard, changes in by_shard.items():
                shards.change_ids(shard, changes, self._by_row)
                bar.advance()
                stop.honour()

    def _copy(self, copies: list[tuple[Entry, RowId]]) -> list[RowId]:
        """Returns the ids that got no rows, because another process has changed their donor meanwhile."""
        by_shard: dict[Path, list[tuple[RowId, RowId]]] = defaultdict(list)
        for entry, row_id in copies:
            by_shard[entry.shard].append((entry.id, row_id))
        failed = []
        for shard, pairs in by_shard.items():
            try:
                shards.copy_rows(shard, pairs, self._folder, self._by_row)
            except DamagedShardError:
                if shard.parent == self._folder:
                    raise
                failed += [row_id for _, row_id in pairs]
        return failed

    def _compute(
        self, digests: dict[str, str], make: _Compute, on_error: _OnError, title: str
    ) -> dict[str, MediaError]:
        """Writes the rows of this process's share of the keys, and returns the errors of all processes."""
        if not digests:
            return {}
        keys = self._distributed.shard(list(digests))
        errors: dict[str, MediaError] = {}
        if keys:
            writer = shards.ShardWriter(self._folder, self._by_row)
            bar = ProgressBar(title, len(keys))
            with deferred_signals() as stop, closing(make(keys)) as outcomes, closing(writer), bar:
                for key, rows, error, note in outcomes:
                    if error is not None:
                        errors[key] = error
                        on_error(key, error)
                    elif rows:
                        writer.add(key, digests[key], *rows)
                    bar.advance(1 if rows or error else 0, note)
                    stop.honour()
            stop.honour()  # A signal may have arrived while the last shard was written.
        return {key: error for share in self._distributed.all_gather_object(errors) for key, error in share.items()}


def _ids_by_shard(folder: Path, damaged: list[Path]) -> dict[Path, list[RowId]]:
    """The distinct ids of each of a table's readable shards. The other shards are appended to `damaged`."""
    found = {}
    for shard in shards.shards_in(folder):
        try:
            found[shard] = list(dict.fromkeys(shards.read_ids(shard)))
        except DamagedShardError:
            damaged.append(shard)
    return found


def _entries(folder: Path, damaged: list[Path]) -> list[Entry]:
    return [Entry(shard, row_id) for shard, own in _ids_by_shard(folder, damaged).items() for row_id in own]


def _unsettled_entries(
    folder: Path, damaged: list[Path], keys: Collection[str], listing: Listing | None
) -> tuple[list[Entry], set[str]]:
    """The entries that a plan must look at, and the keys that it need not, which in most updates are nearly all.

    A key is settled if it has just the rows of its file's content, and no other key or entry has to do with that.
    """
    by_shard = _ids_by_shard(folder, damaged)
    every_id = [row_id for own in by_shard.values() for row_id in own]
    digest_of = {key: file.digest for key, file in (listing or {}).items() if file.state and key in keys}
    counts = Counter(key for key, _ in every_id)
    settled = {key for key, digest in every_id if digest and digest_of.get(key) == digest and counts[key] == 1}
    wanted = {digest for key, digest in digest_of.items() if key not in settled}
    unsettled = [row_id for row_id in every_id if row_id.key not in settled]
    spare = {row_id.digest for row_id in unsettled}
    # Earlier format versions name a content otherwise, so any entry may turn out to be related.
    is_earlier = any(row_id.is_version_1 for row_id in unsettled) or any(
        file.fingerprint in spare for file in (listing or {}).values() if file.fingerprint != file.digest
    )
    related = wanted | spare
    settled = set() if is_earlier else {key for key in settled if digest_of[key] not in related}
    return [Entry(shard, one) for shard, own in by_shard.items() for one in own if one.key not in settled], settled
