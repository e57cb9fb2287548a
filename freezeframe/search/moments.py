"""From scored windows to moments, so that one scene does not fill a list."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

# A neighbour lengthens a moment if it falls less than this share of the way from its peak to the last candidate.
_NEARLY_AS_GOOD = 0.15
_MOMENTS_A_FILE = 3


@dataclass
class Moment:
    file: int
    start: float
    end: float
    score: float
    row: int  # Its best window.
    reach: tuple[float, float]  # With the weaker windows around it, which start no moment of their own.


def merge(rows: np.ndarray, windows: np.ndarray, scores: np.ndarray, count: int) -> list[Moment]:
    """The best `count` moments from candidates that come best first. `windows` are theirs."""
    moments: list[Moment] = []
    by_file: dict[int, list[Moment]] = defaultdict(list)
    for row, (file, start, end, _), score in zip(rows.tolist(), windows.tolist(), scores.tolist()):
        near = next((m for m in by_file[file] if start <= m.reach[1] and end >= m.reach[0]), None)
        if near is None:
            moments.append(Moment(file, start, end, score, row, (start, end)))
            by_file[file].append(moments[-1])
            continue
        near.reach = (min(start, near.reach[0]), max(end, near.reach[1]))
        close = near.score - score <= _NEARLY_AS_GOOD * (near.score - scores[-1])
        apart = all(m is near or end <= m.start or start >= m.end for m in by_file[file])
        if close and apart and start <= near.end and end >= near.start:
            near.start, near.end = min(start, near.start), max(end, near.end)
    seen: Counter[int] = Counter()
    first, rest = [], []
    for moment in moments:
        seen[moment.file] += 1
        (first if seen[moment.file] <= _MOMENTS_A_FILE else rest).append(moment)
    # A file's further moments only take places that no other file can fill.
    return sorted([*first, *rest][:count], key=lambda moment: -moment.score)
