"""From scored windows to moments, so that one scene does not fill a list."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

# A neighbour lengthens a moment if it falls less than this share of the way from its peak to the last candidate.
_NEARLY_AS_GOOD = 0.15
_LONGEST_IN_WINDOWS = 8
MOMENTS_A_FILE = 3


@dataclass
class Moment:
    file: int
    start: float
    end: float
    score: float
    best: float  # The middle of its best window.
    reach: tuple[float, float]  # With the weaker windows around it, which start no moment of their own.


def merge(windows: np.ndarray, scores: np.ndarray) -> list[Moment]:
    """Moments, best first, from windows that come best first."""
    moments: list[Moment] = []
    # Each file's time is cut into cells of a window's length. A cell lists the moments that reach into it, by their
    # rank, so a window is compared with its neighbours only, however many moments its file has.
    cells: dict[tuple[int, int], set[int]] = defaultdict(set)
    cell_lengths: dict[int, float] = {}
    lowest = float(scores[-1]) if len(scores) else 0.0
    for (file, start, end, _), score in zip(windows.tolist(), scores.tolist()):
        length = cell_lengths.setdefault(file, end - start or 1.0)
        touched = [cells[file, cell] for cell in range(int(start // length), int(end // length) + 1)]
        nearby = sorted(set().union(*touched))
        rank = next((n for n in nearby if start <= moments[n].reach[1] and end >= moments[n].reach[0]), len(moments))
        for cell in touched:
            cell.add(rank)
        if rank == len(moments):
            moments.append(Moment(file, start, end, score, round((start + end) / 2, 3), (start, end)))
            continue
        near = moments[rank]
        near.reach = (min(start, near.reach[0]), max(end, near.reach[1]))
        close = near.score - score <= _NEARLY_AS_GOOD * (near.score - lowest)
        apart = all(n == rank or end <= moments[n].start or start >= moments[n].end for n in nearby)
        short = max(end, near.end) - min(start, near.start) <= _LONGEST_IN_WINDOWS * (end - start)
        if close and apart and short and start <= near.end and end >= near.start:
            near.start, near.end = min(start, near.start), max(end, near.end)
    return moments


def choose(moments: list[Moment], count: int) -> tuple[list[Moment], int]:
    """The best `count`, and how many are among their file's first few. Further ones only fill places left empty."""
    seen: Counter[int] = Counter()
    first: list[Moment] = []
    rest: list[Moment] = []
    for moment in moments:
        seen[moment.file] += 1
        (first if seen[moment.file] <= MOMENTS_A_FILE else rest).append(moment)
    return sorted([*first, *rest][:count], key=lambda moment: -moment.score), min(len(first), count)
