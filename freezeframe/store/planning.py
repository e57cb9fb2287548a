"""What must become of a table's rows for it to match a list of files. Nothing here writes.

A row's stamp is the fingerprint of the content that it was made from. So a row follows its content to any name, and is
never taken for that of another file of the same name.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

from freezeframe.core.fingerprints import size_of
from freezeframe.store.manifest import ListedFile, Listing
from freezeframe.store.shards import Label

_ABSENT = ListedFile("", "")


class Entry(NamedTuple):
    """The rows of one key in one shard."""

    shard: Path
    label: Label


@dataclass
class Plan:
    relabelled: dict[Entry, Label | None] = field(default_factory=dict)  # None drops the rows.
    copies: list[tuple[Entry, Label]] = field(default_factory=list)
    to_make: dict[str, str] = field(default_factory=dict)  # Stamps by key.
    away: set[str] = field(default_factory=set)  # Keys that keep their rows though they are not wanted now.
    pruned: int = 0
    recognised: set[str] = field(default_factory=set)  # Held keys whose content is still wanted, under any key.
    unrecognised: set[str] = field(default_factory=set)  # The other held keys.
    replaced: set[str] = field(default_factory=set)  # Those of them that now name other content.

    @property
    def takes_rows_from_keys(self) -> bool:
        return any(new is None or new.key != entry.label.key for entry, new in self.relabelled.items())

    def is_other_collection(self) -> bool:
        """For files in a new place: whether they are others than the table's, and not the same ones moved."""
        new = sum(map(bool, self.to_make.values()))
        return len(self.unrecognised) > len(self.recognised) and new >= len(self.recognised)

    def swapped_folder(self) -> str | None:
        """For files in the same place: a folder that has new content under its old names, as another card would.

        Edits look the same. So it takes three such files that are most of their folder, or nothing else being left.
        """
        nothing_left = not self.recognised and (len(self.replaced) >= 2 or len(self.unrecognised) >= 3)
        if self.replaced and nothing_left:
            return _folder(min(self.replaced))
        intact, replaced = (Counter(map(_folder, keys)) for keys in (self.recognised, self.replaced))
        return next((folder for folder, count in replaced.items() if count >= 3 and count > 2 * intact[folder]), None)


@dataclass(frozen=True)
class Consent:
    """Which losses the user has agreed to."""

    prune: bool = False  # The rows of files that are away or no longer listed may go.
    replace: bool = False  # Rows may be replaced even if that looks like another camera card.


class Planner:
    """`keys` are those that should have rows. `listing` has the files of those that are files, and any that are away.

    Without a listing the keys are captions, each of which is its own content.
    """

    def __init__(self, keys: Collection[str], listing: Listing | None) -> None:
        self._keys, self._listing = keys, listing

    def plan(
        self, held: Sequence[Entry], donors: Callable[[], Iterable[Sequence[Entry]]], prunes: Callable[[str], bool]
    ) -> Plan:
        """`donors` gives other tables of the same signature. `prunes` says whether an unwanted key's rows go."""
        plan, contents = Plan(), self._contents(held)
        settled: set[str] = set()
        spare: list[Entry] = []
        for entry in held:
            key = entry.label.key
            # A row outlives its file: the originals may be on a drive that is not mounted.
            if key in self._keys and key not in settled and self._wanted(key) in ("", contents[entry]):
                settled.add(key)
                if self._stamp(key) not in ("", entry.label.stamp):
                    plan.relabelled[entry] = Label(key, self._stamp(key))
            else:
                spare.append(entry)
        self._compare(plan, held, contents)
        self._supply(plan, [key for key in self._keys if key not in settled], spare, contents, donors)
        self._dispose(plan, [entry for entry in spare if entry not in plan.relabelled], contents, prunes)
        return plan

    def _stamp(self, key: str) -> str:
        file = _ABSENT if self._listing is None else self._listing.get(key, _ABSENT)
        return file.fingerprint if file.state else ""

    def _wanted(self, key: str) -> str:
        """The content that the key's rows should be of; empty if that cannot be told."""
        return key if self._listing is None else self._stamp(key)

    def _contents(self, entries: Sequence[Entry]) -> dict[Entry, str]:
        """What each entry was made from; empty if that cannot be told."""
        if self._listing is None:
            return {entry: entry.label.key for entry in entries}
        old = [entry for entry in entries if entry.label.is_version_1]
        return {**{entry: entry.label.stamp for entry in entries}, **_version_1_contents(old, self._listing)}

    def _compare(self, plan: Plan, held: Sequence[Entry], contents: dict[Entry, str]) -> None:
        wanted = {self._wanted(key) for key in self._keys} - {""}
        sizes = {(_name(key), size_of(file.state)) for key, file in (self._listing or {}).items()}
        for entry in held:
            key, stamp = entry.label
            # A copy without its times cannot be proved to be version 1's file, but is no sign of other files either.
            alike = entry.label.is_version_1 and (_name(key), size_of(stamp)) in sizes
            untold = key in self._keys and not (stamp and self._wanted(key))
            (plan.recognised if contents[entry] in wanted or alike or untold else plan.unrecognised).add(key)
        plan.unrecognised -= plan.recognised
        plan.replaced = {key for key in plan.unrecognised if key in self._keys}

    def _supply(
        self,
        plan: Plan,
        lacking: list[str],
        spare: list[Entry],
        contents: dict[Entry, str],
        donors: Callable[[], Iterable[Sequence[Entry]]],
    ) -> None:
        """Gives each key the rows of its content: spare ones move, others are copied, and the rest must be made."""
        movable = defaultdict(list)
        for entry in spare:
            movable[contents[entry]].append(entry)
        sources = {content: entry for entry, content in contents.items()}
        if any(self._wanted(key) and self._wanted(key) not in sources for key in lacking):
            for entries in donors():
                for entry, content in self._contents(entries).items():
                    sources.setdefault(content, entry)
        for key in lacking:
            content, label = self._wanted(key), Label(key, self._stamp(key))
            if content and movable[content]:
                plan.relabelled[movable[content].pop()] = label
            elif content and content in sources:
                plan.copies.append((sources[content], label))
            else:
                plan.to_make[key] = label.stamp

    def _dispose(
        self, plan: Plan, spare: list[Entry], contents: dict[Entry, str], prunes: Callable[[str], bool]
    ) -> None:
        """Drops the rows that were replaced or are pruned, unless a file that is away would need them back."""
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
        awaited = {}
        for key, file in (self._listing or {}).items():
            if not file.state and key not in plan.away and key not in self._keys:
                awaited[file.fingerprint] = key
        for entry in replaced:
            owner = awaited.pop(contents[entry], None) if contents[entry] else None
            plan.relabelled[entry] = None if owner is None else Label(owner, contents[entry])
            if owner is not None:
                plan.away.add(owner)


def _version_1_contents(entries: Sequence[Entry], listing: Listing) -> dict[Entry, str]:
    """Version 1 stamped a row with its file's size and time. They give the fingerprint if they fit just one content.

    They are tried with the whole key, then with the file's name, as after a move, and then alone, as after renaming.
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
