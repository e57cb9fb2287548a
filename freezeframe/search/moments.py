"""From scored windows to moments, so that one scene does not fill a list."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

# A neighbour lengthens a moment if it falls less than this share of the way from its peak to the last candidate.
_NEARLY_AS_GOOD = 0.15
_MOMENTS_A_FILE, _LONGEST_IN_WINDOWS = 3, 8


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
    by_file: dict[int, list[Moment]] = defaultdict(list)
    for (file, start, end, _), score in zip(windows.tolist(), scores.tolist()):
        near = next((m for m in by_file[file] if start <= m.reach[1] and end >= m.reach[0]), None)
        if near is None:
            moments.append(Moment(file, start, end, score, round((start + end) / 2, 3), (start, end)))
            by_file[file].append(moments[-1])
            continue
        near.reach = (min(start, near.reach[0]), max(end, near.reach[1]))
        close = near.score - score <= _NEARLY_AS_GOOD * (near.score - scores[-1])
        apart = all(m is near or end <= m.start or start >= m.end for m in by_file[file])
        short = max(end, near.end) - min(start, near.start) <= _LONGEST_IN_WINDOWS * (end - start)
        if close and apart and short and start <= near.end and end >= near.start:
            near.start, near.end = min(start, near.start), max(end, near.end)
    return moments


def choose(moments: list[Moment], count: int) -> tuple[list[Moment], bool]:
    """The best `count`, and whether that took no file's further moments, which only fill places left empty."""
    seen: Counter[int] = Counter()
    first: list[Moment] = []
    rest: list[Moment] = []
    for moment in moments:
        seen[moment.file] += 1
        (first if seen[moment.file] <= _MOMENTS_A_FILE else rest).append(moment)
    return sorted([*first, *rest][:count], key=lambda moment: -moment.score), len(first) >= count
