"""Temporal grounding: from the scores of sliding windows to moments. Search and moment benchmarks share this."""

from __future__ import annotations

from typing import Callable, Iterable, NamedTuple

import numpy as np

_REACH = 8  # A moment reaches at most this many windows' lengths to either side of its peak.
_MIN_SHARE = 0.25  # Of a stride.
_TIE = 1e-4  # Scores this close are equal, as those of a still scene are but for rounding.
_CUT_REACH = 0.375  # A moment's end moves to a cut that is at most this many windows' lengths away.
NO_CUTS = np.empty(0)


class WindowVectors(NamedTuple):
    """The windows of one file, in order of time."""

    bounds: np.ndarray  # (W, 2) starts and ends, in seconds
    vectors: np.ndarray  # (W, E)
    cuts: np.ndarray = NO_CUTS  # In seconds, ascending.


def window_bounds(duration: float, window: float, stride: float) -> np.ndarray:
    """(W, 2) starts and ends that cover the duration. The last window ends with the video, so the tail is kept."""
    length = min(window, duration)
    starts = np.append(np.arange(0, duration - length - 1e-3, stride), duration - length)
    return np.stack([starts, starts + length], axis=1)


class Timeline(NamedTuple):
    """One query's scores over all W windows of one file."""

    starts: np.ndarray  # (W,)
    ends: np.ndarray  # (W,)
    scores: np.ndarray  # (W,)
    background: float  # The usual score of a window that does not match.
    cuts: np.ndarray = NO_CUTS


class Moment(NamedTuple):
    file: int
    start: float
    end: float
    score: float
    peak: int  # Its best window, among those of its file.
    best: float  # The middle of that window.


def temporal_nms(peaks: Iterable[tuple[int, int, float]], timeline_of: Callable[[int], Timeline]) -> list[Moment]:
    """Moments that never overlap, best first, from each candidate's file, window number and score, best first."""
    files: dict[int, _FileMoments] = {}
    moments = []
    for file, window, score in peaks:
        if file not in files:
            files[file] = _FileMoments(timeline_of(file))
        own = files[file]
        if not own.suppresses(window):
            start, end = own.grow(window)
            best = round(float(own.centres[window]), 3)
            moments.append(Moment(file, round(start, 3), round(end, 3), score, window, best))
    return moments


def moments_in_video(bounds: np.ndarray, scores: np.ndarray, cuts: np.ndarray = NO_CUTS) -> list[Moment]:
    """Best first, from the bounds (W, 2) and scores (W,) of all of one video's windows."""
    timeline = Timeline(bounds[:, 0], bounds[:, 1], scores, float(np.median(scores)), cuts)
    peaks = ((0, window, float(scores[window])) for window in np.argsort(-scores, kind="stable").tolist())
    return temporal_nms(peaks, lambda file: timeline)


class _FileMoments:
    """Grows one file's moments from their peaks, and remembers which windows they have used."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.centres = (timeline.starts + timeline.ends) / 2
        self._taken: set[int] = set()  # The windows of moments, and the one on either side of each.
        self._seen: set[int] = set()
        self._grown: list[tuple[float, float]] = []

    def suppresses(self, window: int) -> bool:
        """Whether a window is in a better moment or on its slope. Windows must come best first."""
        scores = self._timeline.scores
        neighbours = self._seen.intersection((window - 1, window + 1))
        self._seen.add(window)
        return window in self._taken or any(scores[other] > scores[window] + _TIE for other in neighbours)

    def grow(self, peak: int) -> tuple[float, float]:
        """The start and end of the moment around a peak: its full width at half maximum, over the background.

        A window that is centred on a moment's true boundary holds half of the moment, and so scores about half way.
        """
        height = float(self._timeline.scores[peak])
        threshold = min((height + self._timeline.background) / 2, height - _TIE)
        first, last = self._furthest(peak, -1, threshold), self._furthest(peak, 1, threshold)
        self._taken.update(range(first - 1, last + 2))
        start, end = self._boundary(first, -1, threshold), self._boundary(last, 1, threshold)
        start, end = self._at_cuts(start, end, peak)
        self._taken.update(range(np.searchsorted(self.centres, start), np.searchsorted(self.centres, end, "right")))
        self._grown.append((start, end))
        return start, end

    def _at_cuts(self, start: float, end: float, peak: int) -> tuple[float, float]:
        """Each end moves to the nearest cut within reach, on its own side of the peak and outside better moments."""
        timeline, middle = self._timeline, float(self.centres[peak])
        if not len(timeline.cuts):
            return start, end
        reach = _CUT_REACH * (timeline.ends[peak] - timeline.starts[peak])
        earliest = max((other for _, other in self._grown if other <= middle), default=0.0)
        latest = min((other for other, _ in self._grown if other > middle), default=np.inf)
        cuts = np.concatenate([timeline.starts[:1], timeline.cuts, timeline.ends[-1:]])  # A file's ends are cuts too.
        before, after = np.split(cuts, [np.searchsorted(cuts, middle, side="right")])
        return max(earliest, _nearest(before, start, reach)), min(latest, _nearest(after, end, reach))

    def _furthest(self, peak: int, step: int, threshold: float) -> int:
        """The window up to which the scores' excess over the threshold adds up to most, which bridges short dips."""
        starts, ends, scores = self._timeline[:3]
        reach = _REACH * (ends[peak] - starts[peak])
        furthest, total, best_total = peak, 0.0, 0.0
        for window in range(peak + step, len(scores) if step > 0 else -1, step):
            if window in self._taken or abs(starts[window] - starts[peak]) > reach:
                break
            total += scores[window] - threshold
            if total > best_total:
                furthest, best_total = window, total
        return furthest

    def _boundary(self, inside: int, step: int, threshold: float) -> float:
        """Where the score crosses the threshold, between the centres of a moment's last window and the next."""
        starts, ends, scores = self._timeline[:3]
        outside = inside + step
        if not 0 <= outside < len(scores):
            return float(ends[inside] if step > 0 else starts[inside])
        fall = scores[inside] - scores[outside]
        share = (scores[inside] - threshold) / fall if fall > 0 else 0.5
        # The least share keeps a faint peak from becoming a moment of no length.
        share = min(max(share, _MIN_SHARE), 1.0)
        return float(self.centres[inside] + share * (self.centres[outside] - self.centres[inside]))


def _nearest(cuts: np.ndarray, time: float, reach: float) -> float:
    """Or `time` itself, if none is within reach."""
    distances = np.abs(cuts - time)
    return float(cuts[distances.argmin()]) if (distances <= reach).any() else time
