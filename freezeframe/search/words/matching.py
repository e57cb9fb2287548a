"""The cues that have a query's words, and how much of the query each has."""

from __future__ import annotations

import math
import re
import sqlite3
import unicodedata
from itertools import groupby, takewhile
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from freezeframe.search.manifest import OCR
from freezeframe.search.words.fulltext import BETWEEN_CUES, TOKENIZER, UNSPACED, searchable

_QUOTED = re.compile(r'["“„«「]([^"“”„«»「」]+)["”“»」]')
_MOST_TERMS = 32
_MOST_PASSAGES = 400  # That are looked at, for each way of leaving words out.
_COMMON = 20_000  # Passages are not counted beyond this, since counting is what makes a common word slow.
_SMALLEST_LIBRARY = 1000  # In passages. Among fewer, a word is not rare for being missing from most.
# A small library does not show that these are common.
_FUNCTION_WORDS = frozenset(
    "a about an and are as at be by for from has he her his how i in is it its of on or s she that the their they "  # noqa: SIM905
    "this to was we what when where while who with you".split()
)
_FUNCTION_WORD_WEIGHT = 0.1
# At a query's start, as in "the part where she says that prices rise", these only lead up to what is looked for.
_LEAD_IN_WORDS = frozenset(
    "announces asks bit claims clip describes discusses explains mentions moment news part person said says scene "  # noqa: SIM905
    "section somebody someone speaker statement states talks tells video".split()
)
_MAIN_TERM_SHARE = 0.2  # Of the strongest term's weight. Weaker ones may all be missing from a passage at once.
_STRAY_SHARE = 0.1  # Of a passage's weight.
_LONGEST_TEXT = 300  # In characters, of matches that are joined.
_CUES = "cues JOIN sources ON sources.id = source"


class Match(NamedTuple):
    signal: str
    key: str
    start: float
    end: float
    text: str
    coverage: float  # The share of the query's words that it has, each weighed by its inverse document frequency.
    information: float  # The sum of those words' weights, in nats: how unlikely they are to come together by chance.
    is_quoted: bool  # The query has words in quotes, and so asks for words.


class _Term(NamedTuple):
    phrase: str  # In FTS5's syntax. It is a string, so that no word of a query is an operator.
    weight: float
    is_required: bool
    occurs: bool  # Anywhere in the library.


def find_matches(
    database: sqlite3.Connection,
    text: str,
    least_coverage: float,
    is_wanted: Callable[[str, str], bool] | None = None,
) -> list[Match]:
    """The best first. Words in quotes must come together. `is_wanted` takes a signal and a key."""
    terms = _terms_of(database, text)
    total = sum(term.weight for term in terms)
    if quoted := sum(term.weight for term in terms if term.is_required):  # They are enough, whatever else is asked.
        least_coverage = min(least_coverage, (1 - 1e-6) * quoted / total)
    database.create_function("is_wanted", 2, is_wanted or (lambda signal, key: True))
    matches: dict[tuple[int, int], Match] = {}
    for kept in _enough_terms(terms, least_coverage * total):
        passages = _passages_with(database, kept, is_filtered=is_wanted is not None)
        for cues, match in _matches_in(database, passages, terms, total):
            if match.coverage >= least_coverage and match.coverage > getattr(matches.get(cues), "coverage", 0):
                matches[cues] = match
        if len(passages) == _MOST_PASSAGES and len(kept) == sum(term.occurs for term in terms):
            break  # So many have every word that none with fewer would be shown.
    return sorted(_joined(matches.values()), key=lambda match: (-match.coverage, match.end - match.start))


def _joined(matches: Iterable[Match]) -> list[Match]:
    """Equal matches that touch are one, as when a title stays on the screen while other text changes."""
    joined: list[Match] = []
    for match in sorted(matches, key=lambda match: (*_kind_of(match), match.start)):
        if joined and _kind_of(joined[-1]) == _kind_of(match) and match.start <= joined[-1].end:
            first = joined[-1]
            goes_on = match.signal != OCR and match.start == first.end and len(first.text) < _LONGEST_TEXT
            text = f"{first.text} {match.text}" if goes_on else first.text
            joined[-1] = first._replace(end=max(first.end, match.end), text=text)
        else:
            joined.append(match)
    return joined


def _kind_of(match: Match) -> tuple[str, str, float]:
    return match.signal, match.key, match.coverage


def _terms_of(database: sqlite3.Connection, text: str) -> list[_Term]:
    quoted = [" ".join(_tokens(phrase)) for phrase in _QUOTED.findall(text)]
    words = list(_words(_QUOTED.sub(" ", text)))
    (passages,) = database.execute("SELECT coalesce(max(id), 0) FROM cues").fetchone()
    lead_in, terms = _lead_in(words), []
    for word in list(dict.fromkeys(filter(None, [*quoted, *words])))[:_MOST_TERMS]:
        query = "SELECT count(*) FROM (SELECT 1 FROM passages WHERE passages MATCH ? LIMIT ?)"
        (count,) = database.execute(query, [f'"{word}"', _COMMON]).fetchone()
        weight = math.log(1 + max(passages, _SMALLEST_LIBRARY) / (count + 1))
        is_weak = (word in _FUNCTION_WORDS or word in lead_in) and word not in quoted
        terms.append(_Term(f'"{word}"', weight * (_FUNCTION_WORD_WEIGHT if is_weak else 1), word in quoted, count > 0))
    return terms


def _lead_in(words: Sequence[str]) -> set[str]:
    """Its words, less any that come again. There is none unless two telling words follow it."""
    lead_in = list(takewhile(lambda word: word in _LEAD_IN_WORDS or word in _FUNCTION_WORDS, words))
    rest = set(words[len(lead_in) :])
    return set(lead_in) - rest if len(rest - _FUNCTION_WORDS) >= 2 else set()


def _tokens(text: str) -> list[str]:
    """As the index's tokenizer splits them: runs of letters, digits and marks."""
    runs = groupby(searchable(text), lambda character: unicodedata.category(character)[0] in "LNM")
    return ["".join(run) for is_token, run in runs if is_token]


def _words(text: str) -> Iterator[str]:
    """In a script without spaces, each pair of neighbouring characters counts as one."""
    for is_unspaced, run in groupby(_tokens(text), lambda token: bool(UNSPACED.fullmatch(token))):
        tokens = list(run)
        yield from (map(" ".join, zip(tokens, tokens[1:])) if is_unspaced and len(tokens) > 1 else tokens)


def _enough_terms(terms: Sequence[_Term], least_weight: float) -> Iterator[list[_Term]]:
    """All that occur; those without the weakest; these less any one, if that leaves enough; and those in quotes."""
    occurring = [term for term in terms if term.occurs or term.is_required]
    spare = sum(term.weight for term in occurring) - least_weight
    if not occurring or spare < 0:
        return
    yield occurring
    strongest = max(term.weight for term in occurring)
    main = [term for term in occurring if term.is_required or term.weight > _MAIN_TERM_SHARE * strongest]
    if len(main) < len(occurring):
        yield main
    for left_out in main if len(main) > 1 else ():
        if left_out.weight <= spare and not left_out.is_required:
            yield [term for term in main if term is not left_out]
    if required := [term for term in main if term.is_required]:
        yield required


def _passages_with(database: sqlite3.Connection, terms: Sequence[_Term], is_filtered: bool) -> list[int]:
    """Those that have them all. BM25 orders them, unless they are too many to tell anything."""
    joined = "passages JOIN cues ON cues.id = passages.rowid JOIN sources ON sources.id = source"
    tables, condition = (joined, "AND is_wanted(signal, key)") if is_filtered else ("passages", "")
    having_all = f"FROM {tables} WHERE passages MATCH ? {condition}"
    words = " AND ".join(term.phrase for term in terms)
    found = database.execute(f"SELECT passages.rowid {having_all} LIMIT ?", [words, _COMMON]).fetchall()
    if _MOST_PASSAGES < len(found) < _COMMON:
        found = database.execute(
            f"SELECT passages.rowid {having_all} ORDER BY rank LIMIT ?", [words, _MOST_PASSAGES]
        ).fetchall()
    return [passage for (passage,) in found[:_MOST_PASSAGES]]


def _matches_in(
    database: sqlite3.Connection, passages: Sequence[int], terms: Sequence[_Term], total: float
) -> Iterator[tuple[tuple[int, int], Match]]:
    """For each passage, the fewest of its cues that have the words which it has, and their first and last id."""
    with database:  # The engine itself says where each word is, since only it knows their stems.
        database.execute(f"CREATE VIRTUAL TABLE IF NOT EXISTS temp.halves USING fts5 (text, {TOKENIZER})")
        database.execute("DELETE FROM halves")
        for passage in passages:
            (text,) = database.execute("SELECT text FROM passages WHERE rowid = ?", [passage]).fetchone()
            first, _, second = text.partition(BETWEEN_CUES)
            database.executemany(
                "INSERT INTO halves (rowid, text) VALUES (?, ?)", enumerate([text, first, second], 3 * passage)
            )
    weights: dict[int, float] = {}
    for term in terms:
        for (row,) in database.execute("SELECT rowid FROM halves WHERE halves MATCH ?", [term.phrase]):
            weights[row] = weights.get(row, 0.0) + term.weight
    is_quoted = any(term.is_required for term in terms)
    for passage in passages:
        both, first, second = (weights.get(3 * passage + part, 0.0) for part in range(3))
        slack = _STRAY_SHARE * both  # A stray "the" does not draw in the other cue.
        span = (passage, passage) if first >= both - slack else (passage + (second >= both - slack), passage + 1)
        query = f"SELECT signal, key, start, end, text FROM {_CUES} WHERE cues.id BETWEEN ? AND ?"
        signals, keys, starts, ends, texts = zip(*database.execute(query, span))
        place = signals[0], keys[0], min(starts), max(ends)
        yield span, Match(*place, " ".join(texts), min(1.0, both / total), both, is_quoted)
