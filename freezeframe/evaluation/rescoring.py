"""Scores other than plain cosines: holding back hubs, and reranking."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from freezeframe.evaluation.metrics import Scorer, cosine_scorer
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.hubs import popularity
from freezeframe.inference.reranking import reordered, shortlisted


def bank_scorers(texts: np.ndarray, videos: np.ndarray, bank: np.ndarray, temperature: float) -> tuple[Scorer, Scorer]:
    """Query-bank normalisation (Bogolin et al., 2022) by inverted softmax, for text to video and the reverse.

    It lowers each video by its popularity with other captions, so it serves a single query. A video's own ranking
    of captions stays as it was.
    """
    cosine, offsets = cosine_scorer(texts, videos), popularity(videos, bank, temperature).astype(np.float32)
    return lambda captions, clips: cosine(captions, clips) - offsets[clips], cosine


def dual_softmax_scorers(texts: np.ndarray, videos: np.ndarray, temperature: float) -> tuple[Scorer, Scorer]:
    """Each cosine times its softmax over all test queries, for text to video and the reverse."""
    cosine = cosine_scorer(texts, videos)
    of_video, of_caption = (
        popularity(*pair, temperature).astype(np.float32) for pair in ((videos, texts), (texts, videos))
    )

    def weighted(scores: np.ndarray, totals: np.ndarray) -> np.ndarray:
        # In float32 the small weights would all round to zero, and tie.
        return scores * np.exp((scores - totals).astype(np.float64) / temperature)

    return (
        lambda captions, clips: weighted(cosine(captions, clips), of_video[clips]),
        lambda captions, clips: weighted(cosine(captions, clips), of_caption[captions, None]),
    )


def reranked_scorers(
    there: Scorer, back: Scorer, embedder: Embedder, captions: Tensor, clips: Tensor, count: int
) -> tuple[Scorer, Scorer]:
    """A first stage's scorers, with each query's best `count` reordered by the reranker."""
    twins = [_first_equal(rows) for rows in (captions, clips)]

    def reranked(scorer: Scorer, by_video: bool) -> Scorer:
        def score(rows: slice, columns: slice) -> np.ndarray:
            scores = scorer(rows, columns).T if by_video else scorer(rows, columns)
            chosen = shortlisted(scores, count)
            places = np.nonzero(chosen)[:: -1 if by_video else 1]
            pairs = np.stack([twins[0][rows][places[0]], twins[1][columns][places[1]]], axis=1)
            distinct, again = np.unique(pairs, axis=0, return_inverse=True)
            scores = reordered(scores, chosen, embedder.gains(captions, clips, distinct)[again.ravel()])
            return scores.T if by_video else scores

        return score

    return reranked(there, False), reranked(back, True)


def _first_equal(rows: Tensor) -> np.ndarray:
    """For each row, the first that equals it. Reranked once, they go on tying exactly."""
    seen: dict[int, int] = {}
    return np.array([seen.setdefault(hash(row.tobytes()), number) for number, row in enumerate(rows.numpy())])
