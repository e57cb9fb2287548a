"""Adjusting scores for hubs: videos that lie close to every caption, and so win queries that are not theirs."""

from __future__ import annotations

import numpy as np

from freezeframe.evaluation.ranking import Scorer, blocks, cosine_scorer


def popularity(items: np.ndarray, queries: np.ndarray, temperature: float) -> np.ndarray:
    """(N,): a soft maximum of each item's cosine with all queries, from unit rows (N, E) and (Q, E)."""
    found = []
    for rows in blocks(len(items), len(queries)):
        logits = items[rows].astype(np.float64) @ queries.T / temperature
        top = logits.max(axis=1, keepdims=True)
        found.append(temperature * (top[:, 0] + np.log(np.exp(logits - top).sum(axis=1))))
    return np.concatenate(found)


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
