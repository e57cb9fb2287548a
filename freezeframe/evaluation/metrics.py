"""Retrieval metrics: ranks with fair ties, recall at K, median and mean rank, and confidence intervals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from freezeframe.core.errors import DataError
from freezeframe.inference.rescoring import Scorer

RECALLS = (1, 5, 10, 50)
_BLOCK_SCORES = 1 << 22  # The similarity matrix is computed in blocks of this size, to bound memory.
_Z95 = 1.959964


@dataclass(frozen=True)
class Ranks:
    """For each of Q queries, how many items score above, and the same as, its best positive."""

    better: np.ndarray  # Negatives that score higher.
    tied: np.ndarray  # Negatives that score the same.
    true_tied: np.ndarray  # Positives with that score: at least one.

    def expected(self) -> np.ndarray:
        """(Q,) the mean rank, from 1, if ties are broken at random."""
        return self.better + (self.tied + self.true_tied + 1) / (self.true_tied + 1)

    def hits(self, k: int) -> np.ndarray:
        """(Q,) the probability of a positive in the top k, if ties are broken at random."""
        missed = np.ones(len(self.better))
        for place in range(k):
            # A miss needs a negative in each place that is left for the tied ones.
            negatives = np.maximum(self.tied - place, 0)
            missed *= np.where(self.better + place < k, negatives / (negatives + self.true_tied), 1.0)
        return 1 - missed


def rank_both_ways(
    score: Scorer, video_of_caption: np.ndarray, videos: int, reverse: Scorer | None = None
) -> tuple[Ranks, Ranks]:
    """Text-to-video, and video-to-text by `reverse` if given. A video without a caption is only a candidate."""
    everything = slice(None)
    columns = np.arange(videos)
    by_caption = []
    for rows in _blocks(len(video_of_caption), videos):
        block = score(rows, everything)
        if not np.isfinite(block).all():
            caption, video = np.argwhere(~np.isfinite(block))[0]
            raise DataError(f"The score of caption {rows.start + caption} with video {video} is not finite.")
        by_caption.append(_rank(block, video_of_caption[rows, None] == columns))
    by_video = [
        _rank((reverse or score)(everything, clips).T, columns[clips, None] == video_of_caption)
        for clips in _blocks(videos, len(video_of_caption))
    ]
    t2v = np.concatenate(by_caption, axis=1)
    v2t = np.concatenate(by_video, axis=1)
    has_caption = v2t[2] > 0
    return Ranks(*t2v), Ranks(*v2t[:, has_caption])


def _blocks(queries: int, candidates: int) -> list[slice]:
    size = max(1, _BLOCK_SCORES // candidates)
    return [slice(start, start + size) for start in range(0, queries, size)]


def _rank(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Scores and a mask of the positives (Q, N) -> better, tied, true_tied (3, Q)."""
    best = scores.max(axis=1, where=positive, initial=-np.inf, keepdims=True)
    ties = scores == best
    true_tied = np.count_nonzero(ties & positive, axis=1)
    return np.stack([np.count_nonzero(scores > best, axis=1), np.count_nonzero(ties, axis=1) - true_tied, true_tied])


def retrieval_metrics(scores: Any, video_of_caption: Any) -> dict[str, dict[str, float]]:
    """`t2v` and `v2t` from scores (captions, videos) and each caption's column, as arrays or tensors.

    Each has R1, R5, R10, R50 and GeoMean (of the first three) in percent, and MedR and MeanR from 1.
    """
    matrix, targets = _to_numpy(scores), _to_numpy(video_of_caption)
    if matrix.ndim != 2 or matrix.size == 0:
        raise DataError(f"scores must be a matrix of captions by videos, not of shape {matrix.shape}.")
    if targets.shape != matrix.shape[:1]:
        raise DataError(
            f"scores has {len(matrix)} rows, one for each caption, but video_of_caption has shape {targets.shape}."
        )
    if targets.dtype.kind not in "iu" or targets.min() < 0 or targets.max() >= matrix.shape[1]:
        raise DataError(f"video_of_caption must hold column numbers from 0 to {matrix.shape[1] - 1}.")
    dtype = matrix.dtype if matrix.dtype.kind == "f" else np.float64
    t2v, v2t = rank_both_ways(lambda rows, columns: np.asarray(matrix[rows, columns], dtype), targets, matrix.shape[1])
    return {"t2v": summarise(t2v), "v2t": summarise(v2t)}


def _to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16.
            value = value.float()
    return np.asarray(value)


def summarise(ranks: Ranks) -> dict[str, float]:
    recalls = {f"R{k}": 100 * float(ranks.hits(k).mean()) for k in RECALLS}
    expected = ranks.expected()
    summary = {
        **recalls,
        "MedR": float(np.median(expected)),
        "MeanR": float(expected.mean()),
        "GeoMean": (recalls["R1"] * recalls["R5"] * recalls["R10"]) ** (1 / 3),
    }
    return {name: round(value, 10) for name, value in summary.items()}


def intervals(ranks: Ranks, video_of_query: np.ndarray) -> dict[str, list[float]]:
    """The 95% interval of each recall, in percent, over other draws of queries against this gallery."""
    return {f"R{k}": _wilson(ranks.hits(k), video_of_query) for k in RECALLS}


def _wilson(hits: np.ndarray, groups: np.ndarray) -> list[float]:
    """The Wilson score interval, at the effective sample size.

    Captions of one video succeed and fail together, so counting each in full would make it too narrow.
    """
    recall = float(hits.mean())
    videos = len(np.unique(groups))
    variance = float(np.square(np.bincount(groups, hits - recall)).sum()) / len(hits) ** 2
    count = float(np.clip(recall * (1 - recall) / variance, videos, len(hits))) if variance > 1e-15 else videos
    centre = recall + _Z95**2 / (2 * count)
    margin = _Z95 * math.sqrt(max(recall * (1 - recall), 0) / count + _Z95**2 / (4 * count**2))
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    return [round(100 * (centre + side * margin) / (1 + _Z95**2 / count), 4) + 0.0 for side in (-1, 1)]
