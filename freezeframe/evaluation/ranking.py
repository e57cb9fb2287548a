"""Where each query's true item stands, a block of scores at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from freezeframe.core.errors import DataError

_BLOCK_SCORES = 1 << 22

# (captions, videos), as slices -> their scores.
Scorer = Callable[[slice, slice], np.ndarray]


@dataclass(frozen=True)
class Ranks:
    """For each of Q queries, how the wrong items lie around its best true one. Ties are kept as ties."""

    better: np.ndarray  # Wrong items that score higher.
    tied: np.ndarray  # Wrong items that score the same.
    true_tied: np.ndarray  # True items with that score: at least one.

    def expected(self) -> np.ndarray:
        """(Q,) the mean rank, from 1, if ties are broken at random."""
        return self.better + (self.tied + self.true_tied + 1) / (self.true_tied + 1)

    def hits(self, k: int) -> np.ndarray:
        """(Q,) the chance of a true item in the top k, if ties are broken at random."""
        missed = np.ones(len(self.better))
        for place in range(k):
            # A miss needs a wrong item in each place that is left for the tied ones.
            wrong = np.maximum(self.tied - place, 0)
            missed *= np.where(self.better + place < k, wrong / (wrong + self.true_tied), 1.0)
        return 1 - missed


def cosine_scorer(texts: np.ndarray, videos: np.ndarray) -> Scorer:
    """From unit rows (C, E) and (V, E)."""
    # In float32, a product's last bit depends on where its rows lie in the block, which would break ties.
    texts, videos = texts.astype(np.float64), videos.astype(np.float64)
    return lambda captions, clips: (texts[captions] @ videos[clips].T).astype(np.float32)


def rank_both_ways(
    score: Scorer, video_of_caption: np.ndarray, videos: int, reverse: Scorer | None = None
) -> tuple[Ranks, Ranks]:
    """Text-to-video, and video-to-text by `reverse` if given. A video without a caption is only a candidate."""
    everything, owners, columns = slice(None), video_of_caption, np.arange(videos)
    by_caption = []
    for rows in blocks(len(owners), videos):
        block = score(rows, everything)
        if not np.isfinite(block).all():
            caption, video = np.argwhere(~np.isfinite(block))[0]
            raise DataError(f"The score of caption {rows.start + caption} with video {video} is not finite.")
        by_caption.append(_rank(block, owners[rows, None] == columns))
    by_video = [
        _rank((reverse or score)(everything, clips).T, columns[clips, None] == owners)
        for clips in blocks(videos, len(owners))
    ]
    t2v, v2t = np.concatenate(by_caption, axis=1), np.concatenate(by_video, axis=1)
    return Ranks(*t2v), Ranks(*v2t[:, v2t[2] > 0])


def blocks(queries: int, candidates: int) -> list[slice]:
    size = max(1, _BLOCK_SCORES // candidates)
    return [slice(start, start + size) for start in range(0, queries, size)]


def _rank(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Scores and a mask of the true items (Q, N) -> better, tied, true_tied (3, Q)."""
    best = scores.max(axis=1, where=true, initial=-np.inf, keepdims=True)
    level = scores == best
    true_tied = np.count_nonzero(level & true, axis=1)
    return np.stack([np.count_nonzero(scores > best, axis=1), np.count_nonzero(level, axis=1) - true_tied, true_tied])
