"""The full-text index: a cache of the tables of cues, in SQLite's FTS5.

A passage is a cue with the one after it, so that a phrase is found where a subtitle breaks it in two.
"""

from __future__ import annotations

import json
import re
import sqlite3
import unicodedata
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, Collection, Iterator, Sequence
from urllib.parse import quote

from freezeframe.core.errors import StorageError, reported_as
from freezeframe.core.fingerprints import fingerprint_text, size_and_time_of
from freezeframe.core.paths import native_path
from freezeframe.search.manifest import LOOKUP, SPEECH, SUBTITLES
from freezeframe.storage.listing import Listing
from freezeframe.storage.shards import read_ids, read_shard, shards_in

_NAME = "words.sqlite"
_VERSION = 1  # Raise it when the tables or the tokens change.
_SECONDS_TO_WAIT = 120  # For an update to commit.
_LONGEST_PAUSE_SECONDS = 2.0  # Within a passage.
# Scripts that join words get a space round each character, and a word is then a phrase of those.
UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff])")
# Accents, and the vowel signs of Hebrew and Arabic. SQLite removes only those on Latin letters.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0640\u0670]")
TOKENIZER = """tokenize = "porter unicode61 categories 'L* N* Co M*'" """
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS about (state TEXT);
CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, signal, key, digest, faults, has_subtitles);
CREATE TABLE IF NOT EXISTS cues (id INTEGER PRIMARY KEY, source INTEGER, track, start REAL, end REAL, text TEXT);
CREATE INDEX IF NOT EXISTS cues_of_source ON cues (source);
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5 (text, {TOKENIZER});
"""
BETWEEN_CUES = " \n "


def searchable(text: str) -> str:
    """Of a cue or a query. It has no line break, which can therefore mark where a cue ends."""
    plain = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text))).casefold()
    return UNSPACED.sub(r" \1 ", re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", plain))


def path_in(index: Path) -> Path:
    return index / LOOKUP / _NAME


@contextmanager
def connected(path: Path, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    problem = f"{path} cannot be used; delete it, and run `freezeframe index` again"
    with reported_as(StorageError, problem, sqlite3.Error), native_path(path.parent) as folder:
        uri = f"file:{quote(folder)}/{path.name}?mode={mode}"
        with closing(sqlite3.connect(uri, _SECONDS_TO_WAIT, uri=True)) as database:
            yield database


def is_current(path: Path, index: Path, signals: Sequence[str], listing: Listing) -> bool:
    try:
        with connected(path) as database:
            return database.execute("SELECT state FROM about").fetchall() == [(_state(index, signals, listing),)]
    except StorageError:
        return False


def _state(index: Path, signals: Sequence[str], listing: Listing) -> str:
    shards = [
        f"{signal} {path.name} {size_and_time_of(path)}" for signal in signals for path in shards_in(index / signal)
    ]
    return (
        f"{_VERSION} {fingerprint_text([json.dumps([shards, [key for key, file in listing.items() if file.state]])])}"
    )


def refresh(path: Path, index: Path, signals: Sequence[str], listing: Listing) -> None:
    """Brings it up to date in one transaction, reading only the shards that have anything new."""
    if is_current(path, index, signals, listing):
        return
    path.parent.mkdir(exist_ok=True)
    if not _can_be_updated(path):
        for file in (path, path.with_name(f"{path.name}-journal")):
            file.unlink(missing_ok=True)
    present = {key for key, file in listing.items() if file.state}
    with connected(path, "rwc") as database:
        database.executescript(_SCHEMA)
        with database:
            for (signal,) in database.execute("SELECT DISTINCT signal FROM sources").fetchall():
                if signal not in signals:
                    _update(database, index, signal, ())
            for signal in sorted(signals, key=lambda signal: signal != SUBTITLES):
                _update(database, index, signal, present - _subtitled(database) if signal == SPEECH else present)
            database.execute("DELETE FROM about")
            database.execute("INSERT INTO about VALUES (?)", [_state(index, signals, listing)])


def _can_be_updated(path: Path) -> bool:
    try:
        with connected(path, "rw") as database:
            return database.execute("SELECT 1 FROM about WHERE state LIKE ?", [f"{_VERSION} %"]).fetchone() is not None
    except StorageError:
        return False


def _subtitled(database: sqlite3.Connection) -> set[str]:
    """A transcript that was made before a video got its subtitles is kept, but not searched."""
    return {key for (key,) in database.execute("SELECT key FROM sources WHERE has_subtitles")}


def _update(database: sqlite3.Connection, index: Path, signal: str, keys: Collection[str]) -> None:
    shards = shards_in(index / signal) if keys else []
    shard_of = {tuple(row_id): shard for shard in shards for row_id in set(read_ids(shard)) if row_id.key in keys}
    known = database.execute("SELECT id, key, digest FROM sources WHERE signal = ?", [signal]).fetchall()
    for source, key, digest in known:
        if shard_of.pop((key, digest), None) is None:
            database.execute("DELETE FROM passages WHERE rowid IN (SELECT id FROM cues WHERE source = ?)", [source])
            database.execute("DELETE FROM cues WHERE source = ?", [source])
            database.execute("DELETE FROM sources WHERE id = ?", [source])
    for shard in sorted(set(shard_of.values())):
        for row_id, rows in groupby(read_shard(shard)[0].to_pylist(), lambda row: (row["key"], row["stamp"])):
            if shard_of.pop(row_id, None) is not None:
                _add(database, signal, list(rows))


def _add(database: sqlite3.Connection, signal: str, rows: list[dict[str, Any]]) -> None:
    """The rows of one file. Its cues get consecutive ids, and each passage that of its first cue."""
    about = {**rows[0], "signal": signal, "faults": "\n".join(row["fault"] for row in rows if row["fault"])}
    insert = "INSERT INTO sources VALUES (NULL, :signal, :key, :stamp, :faults, :has_subtitles)"
    source = database.execute(insert, about).lastrowid
    cues = [row for row in rows if row["text"]]
    (first,) = database.execute("SELECT coalesce(max(id), 0) + 1 FROM cues").fetchone()
    values = ({**cue, "id": first + number, "source": source} for number, cue in enumerate(cues))
    database.executemany("INSERT INTO cues VALUES (:id, :source, :track, :start, :end, :text)", values)
    passages = [searchable(cue["text"]) for cue in cues]
    for number, (cue, following) in enumerate(zip(cues, cues[1:])):
        if cue["track"] == following["track"] and following["start"] - cue["end"] <= _LONGEST_PAUSE_SECONDS:
            passages[number] += BETWEEN_CUES + passages[number + 1]
    database.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", enumerate(passages, first))


def faults_in(path: Path) -> list[tuple[str, str]]:
    """The key of each video that has a faulty subtitle file, and the fault."""
    with connected(path) as database:
        rows = database.execute("SELECT key, faults FROM sources WHERE faults != '' ORDER BY key").fetchall()
    return [(key, fault) for key, faults in rows for fault in faults.split("\n")]


def cues_of(path: Path, key: str) -> list[dict[str, Any]]:
    """All of one file's, track by track."""
    query = "SELECT signal, track, start, end, text FROM sources CROSS JOIN cues ON source = sources.id WHERE key = ?"
    with connected(path) as database:
        database.row_factory = sqlite3.Row
        return list(map(dict, database.execute(f"{query} ORDER BY signal DESC, cues.id", [key])))
