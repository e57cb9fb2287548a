"""Matching words as a signal on the timeline: a bonus for the windows in which they are said or shown."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from freezeframe.inference.moments import Moment
from freezeframe.search.lookup import Lookup
from freezeframe.search.signals import Rows, Signal
from freezeframe.search.words.matching import Match

_SAMPLE = 2048
_LEAST_REACH = 0.02
_DEVIATIONS_IN_A_MAD = 1.4826
_RANGE_OF_COSINES = 2.0


class Fusion(NamedTuple):
    """`benchmarks.words` chose these, on other clips than it scores."""

    # Fewer of a query's words than this are taken for chance, such as someone's saying "a man".
    least_coverage: float = 0.6
    # This much evidence lifts a window as far as the picture's scores reach by chance. A rare word gives about 6 nats.
    even_evidence: float = 8.0

    def strength(self, match: Match) -> float:
        """The evidence is the information in the words that match, less a share of that in those that do not."""
        missed = match.information * (1 / match.coverage - 1)
        evidence = match.information - missed * self.least_coverage / (1 - self.least_coverage)
        return max(0.0, evidence) / self.even_evidence


class WordSignal:
    """Where several matches lie in one window, the best counts."""

    def __init__(
        self,
        matches: Sequence[Match],
        file_of: Mapping[str, int],
        lookup: Lookup,
        vision: Signal | None,
        fusion: Fusion,
    ) -> None:
        """`matches` come best first."""
        self._lookup = lookup
        self._matches: dict[int, list[Match]] = {}  # By window.
        for match in matches:
            for row in self._windows_of(file_of[match.key], match):
                self._matches.setdefault(row, []).append(match)
        self.rows = np.array(sorted(self._matches), np.int64)
        best = [self._matches[row][0] for row in self.rows.tolist()]
        if vision is None:
            self._bonuses = np.array([match.coverage for match in best], np.float32)
            return
        median, reach = _chance_level(vision, len(lookup.windows))
        strengths = np.array([fusion.strength(match) for match in best])
        # What is said need not be seen, so a picture that fits badly does not count against a strong match.
        shortfalls = np.maximum(0, median - vision(self.rows))
        self._bonuses = (strengths * reach + np.minimum(strengths, 1) * shortfalls).astype(np.float32)
        if best[0].is_quoted:
            self._bonuses += _RANGE_OF_COSINES

    def _windows_of(self, file: int, match: Match) -> list[int]:
        """Those whose middle it spans, or else the nearest."""
        own = self._lookup.rows_of(file)
        middles = (self._lookup.windows["start"][own] + self._lookup.windows["end"][own]) / 2
        inside = np.flatnonzero((middles >= match.start) & (middles <= match.end)) + own.start
        return inside.tolist() or [self._lookup.row_at(file, (match.start + match.end) / 2)]

    def __call__(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self._lookup.windows))
            scores = np.zeros(len(range(start, stop, step)), np.float32)
            own = (self.rows >= start) & (self.rows < stop) & ((self.rows - start) % step == 0)
            scores[(self.rows[own] - start) // step] = self._bonuses[own]
            return scores
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[places] == rows, self._bonuses[places], np.float32(0))

    def at_peak_of(self, moment: Moment) -> list[Match]:
        """The best match of each signal there, best first."""
        best: dict[str, Match] = {}
        for match in self._matches.get(int(self._lookup.first_rows[moment.file]) + moment.peak, []):
            best.setdefault(match.signal, match)
        return list(best.values())


def _chance_level(vision: Signal, windows: int) -> tuple[float, float]:
    """The median of the picture's scores, and how far above it the best of so many unrelated windows would lie.

    Models differ tenfold in how far their cosines spread. A window that does show the query stands out further.
    """
    sample = vision(slice(None, None, windows // _SAMPLE + 1))
    median = float(np.median(sample))
    deviation = _DEVIATIONS_IN_A_MAD * float(np.median(np.abs(sample - median)))
    return median, max(deviation * math.sqrt(2 * math.log(max(windows, _SAMPLE))), _LEAST_REACH)
