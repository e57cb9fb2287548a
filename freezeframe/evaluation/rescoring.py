"""Scores that hold back hubs."""

from __future__ import annotations

import numpy as np

from freezeframe.evaluation.ranking import Scorer, cosine_scorer
from freezeframe.inference.hubs import popularity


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
