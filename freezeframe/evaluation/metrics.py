"""Retrieval metrics: ranks with fair ties, recall at K, median and mean rank, MRR, nDCG, and confidence intervals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np

from freezeframe.core.errors import DataError
from freezeframe.inference.rescoring import Scorer, blocks

RECALLS = (1, 5, 10, 50)
NDCG_DEPTH = 10
Z95 = 1.959964


@dataclass(frozen=True)
class Ranks:
    """For each of Q queries, how many items score above, and the same as, its best positive."""

    better: np.ndarray  # Negatives that score higher.
    tied: np.ndarray  # Negatives that score the same.
    true_tied: np.ndarray  # Positives with that score: at least one.
    ndcg: np.ndarray  # At NDCG_DEPTH, over all positives, if ties are broken at random.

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

    def reciprocal(self) -> np.ndarray:
        """(Q,) the mean reciprocal rank of the first positive, if ties are broken at random."""
        reciprocal = 1 / (self.better + 1)
        for query in np.flatnonzero(self.tied):
            negatives_left = np.arange(self.tied[query], -1, -1)
            still_missed = np.cumprod(negatives_left / (negatives_left + self.true_tied[query]))
            first_hit = -np.diff(still_missed, prepend=1)
            reciprocal[query] = (first_hit / (self.better[query] + 1 + np.arange(len(first_hit)))).sum()
        return reciprocal


class Relevance(NamedTuple):
    """The P true pairs among `shape`, which is (queries, videos). A query may have several videos, and vice versa."""

    query: np.ndarray  # (P,)
    video: np.ndarray  # (P,)
    shape: tuple[int, int]

    def transposed(self) -> Relevance:
        return Relevance(self.video, self.query, (self.shape[1], self.shape[0]))

    def mask(self, rows: slice) -> np.ndarray:
        """(rows, videos) bool"""
        start, stop, _ = rows.indices(self.shape[0])
        within = (self.query >= start) & (self.query < stop)
        mask = np.zeros((stop - start, self.shape[1]), bool)
        mask[self.query[within] - start, self.video[within]] = True
        return mask


def rank_both_ways(score: Scorer, relevance: Relevance, reverse: Scorer | None = None) -> tuple[Ranks, Ranks]:
    """Text-to-video, and video-to-text by `reverse` if given. Whatever has no positive is only a candidate."""

    def t2v(rows: slice) -> np.ndarray:
        block = score(rows, slice(None))
        if not np.isfinite(block).all():
            caption, video = np.argwhere(~np.isfinite(block))[0]
            raise DataError(f"The score of caption {rows.start + caption} with video {video} is not finite.")
        return block

    def v2t(rows: slice) -> np.ndarray:
        return (reverse or score)(slice(None), rows).T

    return _rank_in_blocks(t2v, relevance), _rank_in_blocks(v2t, relevance.transposed())


def ranks_among(scores: np.ndarray, positive: np.ndarray) -> Ranks:
    """From scores and a mask of the positives (Q, N), of which each query has at least one."""
    return Ranks(*_rank(scores, positive))


def _rank_in_blocks(scores_of: Callable[[slice], np.ndarray], relevance: Relevance) -> Ranks:
    ranked = [_rank(scores_of(rows), relevance.mask(rows)) for rows in blocks(*relevance.shape)]
    better, tied, true_tied, ndcg = (np.concatenate(parts) for parts in zip(*ranked))
    has_positive = true_tied > 0
    return Ranks(better[has_positive], tied[has_positive], true_tied[has_positive], ndcg[has_positive])


def _rank(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, ...]:
    """The fields of `Ranks`, from scores and a mask of the positives (Q, N)."""
    best = scores.max(axis=1, where=positive, initial=-np.inf, keepdims=True)
    ties = scores == best
    better = np.count_nonzero(scores > best, axis=1)
    true_tied = np.count_nonzero(ties & positive, axis=1)
    ndcg = np.zeros(len(scores))
    in_reach = (better < NDCG_DEPTH) & (true_tied > 0)
    ndcg[in_reach] = _ndcg(scores[in_reach], positive[in_reach])
    return better, np.count_nonzero(ties, axis=1) - true_tied, true_tied, ndcg


def _ndcg(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """(Q,) with binary gains. Each place earns the share of positives among the items that tie for it."""
    depth = min(NDCG_DEPTH, scores.shape[1])
    discounts = 1 / np.log2(np.arange(depth) + 2)
    top = -np.sort(np.partition(-scores, depth - 1, axis=1)[:, :depth], axis=1)
    rows, columns = np.nonzero(scores >= top[:, -1:])
    values, is_positive = scores[rows, columns], positive[rows, columns]
    gain = np.zeros(len(scores))
    for place, discount in enumerate(discounts):
        ties = values == top[rows, place]
        gain += discount * np.bincount(rows, ties & is_positive, len(top)) / np.bincount(rows, ties, len(top))
    ideal = np.cumsum(discounts)[np.minimum(np.count_nonzero(positive, axis=1), depth) - 1]
    return gain / ideal


def retrieval_metrics(scores: Any, video_of_caption: Any) -> dict[str, dict[str, float]]:
    """`t2v` and `v2t` from scores (captions, videos) and each caption's column, as arrays or tensors.

    Where a caption has several right videos, `video_of_caption` is a boolean matrix of the scores' shape.
    Each has R1, R5, R10, R50, GeoMean (of the first three), MRR and nDCG@10 in percent, and MedR and MeanR from 1.
    """
    matrix = to_numpy(scores)
    if matrix.ndim != 2 or matrix.size == 0:
        raise DataError(f"scores must be a matrix of captions by videos, not of shape {matrix.shape}.")
    relevance = _relevance_of(to_numpy(video_of_caption), *matrix.shape)
    dtype = matrix.dtype if matrix.dtype.kind == "f" else np.float64
    t2v, v2t = rank_both_ways(lambda rows, columns: np.asarray(matrix[rows, columns], dtype), relevance)
    return {"t2v": summarise(t2v), "v2t": summarise(v2t)}


def _relevance_of(targets: np.ndarray, captions: int, videos: int) -> Relevance:
    if targets.dtype == bool and targets.shape == (captions, videos):
        if not targets.any(axis=1).all():
            raise DataError(f"Caption {targets.any(axis=1).argmin()} has no right video.")
        rows, columns = np.nonzero(targets)
        return Relevance(rows, columns, (captions, videos))
    if targets.shape != (captions,):
        raise DataError(
            f"scores has {captions} rows, one for each caption, but video_of_caption has shape {targets.shape}."
        )
    if targets.dtype.kind not in "iu" or targets.min() < 0 or targets.max() >= videos:
        raise DataError(f"video_of_caption must hold column numbers from 0 to {videos - 1}.")
    return Relevance(np.arange(captions), targets, (captions, videos))


def to_numpy(value: Any) -> np.ndarray:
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
        "MRR": 100 * float(ranks.reciprocal().mean()),
        "nDCG@10": 100 * float(ranks.ndcg.mean()),
    }
    return {name: round(value, 10) for name, value in summary.items()}


def per_query(ranks: Ranks) -> dict[str, np.ndarray]:
    """(Q,) from 0 to 1, for the metrics that are means over queries and that papers compare."""
    return {**{f"R{k}": ranks.hits(k) for k in (1, 5, 10)}, "MRR": ranks.reciprocal(), "nDCG@10": ranks.ndcg}


def intervals(ranks: Ranks, video_of_query: np.ndarray) -> dict[str, list[float]]:
    """The 95% interval of each recall, in percent, over other draws of queries against this gallery."""
    return ordered_intervals({f"R{k}": ranks.hits(k) for k in RECALLS}, video_of_query)


def ordered_intervals(hits: dict[str, np.ndarray], groups: np.ndarray) -> dict[str, list[float]]:
    """Wilson intervals of recalls that imply one another, widened until their bounds are in the recalls' own order.

    Each has its own effective sample size, so with few videos a higher recall could have a lower bound.
    """
    rising = sorted(hits, key=lambda name: hits[name].mean())
    lows, highs = np.array([wilson_interval(hits[name], groups) for name in rising]).T
    bounds = np.stack([np.minimum.accumulate(lows[::-1])[::-1], np.maximum.accumulate(highs)], axis=1)
    return {name: bounds[rising.index(name)].tolist() for name in hits}


def wilson_interval(hits: np.ndarray, groups: np.ndarray) -> list[float]:
    """The Wilson score interval, at the effective sample size.

    Captions of one video succeed and fail together, so counting each in full would make it too narrow.
    """
    recall = float(hits.mean())
    videos = len(np.unique(groups))
    variance = float(np.square(np.bincount(groups, hits - recall)).sum()) / len(hits) ** 2
    count = float(np.clip(recall * (1 - recall) / variance, videos, len(hits))) if variance > 1e-15 else videos
    centre = recall + Z95**2 / (2 * count)
    margin = Z95 * math.sqrt(max(recall * (1 - recall), 0) / count + Z95**2 / (4 * count**2))
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    return [round(100 * (centre + side * margin) / (1 + Z95**2 / count), 4) + 0.0 for side in (-1, 1)]
