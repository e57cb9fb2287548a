"""From a query's signals to its best moments: fusion, the top windows, any reranking, temporal NMS and selection."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Mapping, NamedTuple

import numpy as np

from freezeframe.inference.moments import Moment, Timeline, temporal_nms
from freezeframe.search.lookup import Lookup
from freezeframe.search.reranking import QueryReranker
from freezeframe.search.signals import EVERY_WINDOW, HUBNESS, NO_WINDOWS, WORDS, Rows, Signal, fuse, top_windows
from freezeframe.search.words.fusion import WordSignal

_WINDOWS_PER_HIT = 20
_MIN_WINDOWS = 200
_ENOUGH_WINDOWS = 10_000
_MOMENTS_PER_FILE = 3
_MIN_WINDOWS_FOR_OWN_BACKGROUND = 32
_BACKGROUND_SAMPLE = 256


class Query(NamedTuple):
    vector: np.ndarray | None  # (E,), of unit length. It is None if the picture is not searched.
    signals: Mapping[str, Signal]
    rerank: QueryReranker | None = None
    without: tuple[int, float] | None = None  # A file and a time, whose moment is left out.
    words: WordSignal | None = None

    def leaves_out(self, moment: Moment) -> bool:
        if self.without is None:
            return False
        file, time = self.without
        return moment.file == file and moment.start <= time <= moment.end

    def unreported(self, rows: Rows) -> float:
        """The most that hubness takes from any of those windows' scores.

        It only orders hits. Whether it applies depends on the other files, and a hit's score must not.
        """
        return -float(self.signals[HUBNESS](rows).min()) if HUBNESS in self.signals else 0.0


def rank(
    query: Query,
    lookup: Lookup,
    k: int,
    files: np.ndarray | None,
    min_score: float,
    is_stale: Callable[[int], bool],
) -> list[Moment]:
    """The best `k` moments of `files`, bool (F,), or of all. `is_stale` is asked only of files that would be chosen."""
    fused = fuse({**query.signals, WORDS: query.words} if query.words else query.signals)
    proposed = query.words.rows if query.words else NO_WINDOWS
    # With few files, no number of candidates can give k moments without taking more than its share from one.
    most_varied = _MOMENTS_PER_FILE * (len(lookup.files) if files is None else int(files.sum()))
    count = max(_MIN_WINDOWS, _WINDOWS_PER_HIT * k, 2 * query.rerank.count if query.rerank else 0)

    def reported(moment: Moment) -> float:
        row = lookup.first_rows[moment.file] + moment.peak
        return round(moment.score + query.unreported(slice(row, row + 1)), 6)

    while most_varied:
        rows, scores = top_windows(fused, query.vector, lookup, count, files, proposed)
        if query.rerank is not None:
            rows, scores = query.rerank(rows, scores)
        moments = moments_around(rows, scores, fused, lookup)
        wanted = [one for one in moments if reported(one) >= min_score and not query.leaves_out(one)]
        chosen, varied = select(wanted, k, is_stale)
        is_exhausted = len(rows) < count or scores[-1] + query.unreported(EVERY_WINDOW) < min_score
        if is_exhausted or (len(chosen) == k and (varied >= min(k, most_varied) or count >= _ENOUGH_WINDOWS)):
            return [moment._replace(score=reported(moment)) for moment in chosen]
        # A few long videos took every candidate, so more are needed.
        count = min(8 * count, _ENOUGH_WINDOWS) if count < _ENOUGH_WINDOWS else 8 * count
    return []


def moments_around(rows: np.ndarray, scores: np.ndarray, signal: Signal, lookup: Lookup) -> list[Moment]:
    """Grown on the signal's timelines from those windows, which come best first."""
    sample = slice(None, None, len(lookup.windows) // _BACKGROUND_SAMPLE + 1)
    in_library = float(np.median(signal(sample)))

    def timeline_of(file: int) -> Timeline:
        own = lookup.rows_of(file)
        windows, own_scores = lookup.windows[own], signal(own)
        # A short file may be one scene throughout, and then has no background of its own.
        background = float(np.median(own_scores)) if len(windows) >= _MIN_WINDOWS_FOR_OWN_BACKGROUND else in_library
        return Timeline(windows["start"], windows["end"], own_scores, background, lookup.cuts_of(file))

    files = lookup.windows["file"][rows]
    peaks = zip(files.tolist(), (rows - lookup.first_rows[files]).tolist(), scores.tolist())
    return temporal_nms(peaks, timeline_of)


def select(moments: list[Moment], k: int, is_stale: Callable[[int], bool]) -> tuple[list[Moment], int]:
    """The best `k`, within a quota for each file unless places would stay empty; and how many are within it."""
    while True:
        per_file: Counter[int] = Counter()
        within_quota: list[Moment] = []
        over_quota: list[Moment] = []
        for moment in moments:
            per_file[moment.file] += 1
            (within_quota if per_file[moment.file] <= _MOMENTS_PER_FILE else over_quota).append(moment)
        chosen = [*within_quota, *over_quota][:k]
        stale = set(filter(is_stale, {moment.file for moment in chosen}))
        if not stale:
            return sorted(chosen, key=lambda moment: -moment.score), min(len(within_quota), k)
        moments = [moment for moment in moments if moment.file not in stale]
