"""Signals, each of which scores an index's windows for one query, and their fusion into one score."""

from __future__ import annotations

from functools import reduce
from typing import Callable, Mapping, Union

import numpy as np

from freezeframe.inference.rescoring import in_activation_set
from freezeframe.search.lookup import Lookup
from freezeframe.search.manifest import VISION

Rows = Union[slice, np.ndarray]  # Some of an index's windows.
Signal = Callable[[Rows], np.ndarray]  # A score for each of them. Over one file's windows, that is a timeline.
HUBNESS, WORDS = "hubness", "words"
EVERY_WINDOW = slice(None)
NO_WINDOWS = np.empty(0, np.int64)


def signals_for(vector: np.ndarray, lookup: Lookup, bank: np.ndarray | None = None) -> dict[str, Signal]:
    """By name, for a query's unit vector (E,). A query `bank` (Q, E) asks for QB-Norm."""
    signals: dict[str, Signal] = {VISION: lambda rows: lookup.vectors[rows] @ vector}
    if bank is not None:
        # The whole index decides whether QB-Norm applies, so that filters do not change the order.
        best, _ = top_windows(signals[VISION], vector, lookup, 1)
        if len(best) and in_activation_set(best, lookup.vectors, bank)[0]:
            signals[HUBNESS] = lambda rows: -lookup.hubness[rows]
    return signals


def fuse(signals: Mapping[str, Signal]) -> Signal:
    """Their sum, window by window."""
    return lambda rows: reduce(np.add, (signal(rows) for signal in signals.values()))


def top_windows(
    signal: Signal,
    near: np.ndarray | None,
    lookup: Lookup,
    count: int,
    files: np.ndarray | None = None,
    proposed: np.ndarray = NO_WINDOWS,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows and scores of a signal's top `count` windows, best first. FAISS looks for them `near` a vector (E,).

    `files`, bool (F,), limits the search to some files. FAISS is then not used, since its candidates might all be in
    other files. `proposed` are windows of those that may score well without being near; with no vector, the only ones.
    """
    rows: np.ndarray | None
    if near is None:
        rows, scores = proposed, signal(proposed)
    elif files is not None:
        rows = np.flatnonzero(files[lookup.windows["file"]])
        # Gathering the vectors copies them, which is faster than scoring them all only if they are few.
        are_few = len(rows) < len(lookup.windows) // 8
        scores = signal(rows) if are_few else signal(EVERY_WINDOW)[rows]
    elif lookup.ann_index is not None:
        # FAISS only proposes candidates. Their scores, and so their order, come from the exact vectors.
        candidates = lookup.ann_index.search(near[None], 4 * count)[1][0]
        rows = np.union1d(candidates[candidates >= 0], proposed)
        scores = signal(rows)
    else:
        rows = None
        scores = signal(EVERY_WINDOW)
    best = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    best = best[np.lexsort((best, -scores[best]))]
    return best if rows is None else rows[best], scores[best]
