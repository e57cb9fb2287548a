"""Reordering the best of a first stage, and nothing else."""

from __future__ import annotations

import numpy as np

USUAL_SHORTLIST = 20


def shortlisted(scores: np.ndarray, count: int) -> np.ndarray:
    """(Q, N) bool: each query's best `count`. Candidates that tie across that line all stay out, so that no tie is
    broken by position."""
    if count >= scores.shape[1]:
        return np.ones(scores.shape, bool)
    return scores > -np.partition(-scores, count, axis=1)[:, count, None]


def reordered(scores: np.ndarray, chosen: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """(Q, N) with `gains` added at the `chosen` places. The others are lowered together if they would overtake any."""
    scores = scores.astype(np.float64)
    scores[chosen] += gains
    worst = scores.min(axis=1, where=chosen, initial=np.inf, keepdims=True)
    best_other = scores.max(axis=1, where=~chosen, initial=-np.inf, keepdims=True)
    return scores - np.where(~chosen & (best_other >= worst), best_other - worst + 1e-6, 0)
