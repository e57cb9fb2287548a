"""Temporal non-maximum suppression (NMS): from scored windows to moments, so that no scene fills the results."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

# A window extends a moment if its score is this close to the peak, as a fraction of the peak's lead over the lowest.
_SCORE_TOLERANCE = 0.15
_MAX_MOMENT_WINDOWS = 8  # A moment is at most this many windows long.
MOMENTS_A_FILE = 3


@dataclass
class Moment:
    file: int
    start: float
    end: float
    score: float
    best: float  # The middle of its best window.
    reach: tuple[float, float]  # Its start and end together with the windows that it suppresses.


def merge(windows: np.ndarray, scores: np.ndarray) -> list[Moment]:
    """Greedy NMS over windows (N,) of `lookup.WINDOW` and their descending scores (N,). Moments come best first.

    A window that touches a moment's reach is suppressed, and extends the moment if it scores nearly as well.
    """
    moments: list[Moment] = []
    # Each file's timeline is divided into cells of one window's length. A cell lists the ranks of the moments that
    # reach into it, so a window is compared only with its neighbours, however many moments its file has.
    cells: dict[tuple[int, int], set[int]] = defaultdict(set)
    cell_lengths: dict[int, float] = {}
    lowest = float(scores[-1]) if len(scores) else 0.0
    for (file, start, end, _), score in zip(windows.tolist(), scores.tolist()):
        length = cell_lengths.setdefault(file, end - start or 1.0)  # A picture's only window has no length.
        touched = [cells[file, cell] for cell in range(int(start // length), int(end // length) + 1)]
        nearby = sorted(set().union(*touched))
        rank = next((n for n in nearby if start <= moments[n].reach[1] and end >= moments[n].reach[0]), len(moments))
        for cell in touched:
            cell.add(rank)
        if rank == len(moments):
            moments.append(Moment(file, start, end, score, round((start + end) / 2, 3), (start, end)))
            continue
        moment = moments[rank]
        moment.reach = (min(start, moment.reach[0]), max(end, moment.reach[1]))
        scores_well = moment.score - score <= _SCORE_TOLERANCE * (moment.score - lowest)
        is_contiguous = start <= moment.end and end >= moment.start
        overlaps_another = any(n != rank and end > moments[n].start and start < moments[n].end for n in nearby)
        fits = max(end, moment.end) - min(start, moment.start) <= _MAX_MOMENT_WINDOWS * (end - start)
        if scores_well and is_contiguous and fits and not overlaps_another:
            moment.start, moment.end = min(start, moment.start), max(end, moment.end)
    return moments


def choose(moments: list[Moment], count: int) -> tuple[list[Moment], int]:
    """The best `count` moments, with MOMENTS_A_FILE from each file unless places would stay empty.

    It also returns how many of them are within that quota.
    """
    per_file: Counter[int] = Counter()
    within_quota, over_quota = [], []
    for moment in moments:
        per_file[moment.file] += 1
        if per_file[moment.file] <= MOMENTS_A_FILE:
            within_quota.append(moment)
        else:
            over_quota.append(moment)
    chosen = [*within_quota, *over_quota][:count]
    return sorted(chosen, key=lambda moment: -moment.score), min(len(within_quota), count)
