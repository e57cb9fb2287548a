"""Hubs: videos that lie close to every caption, and so win queries that are not theirs."""

from __future__ import annotations

import numpy as np

_BLOCK_SCORES = 1 << 22


def popularity(items: np.ndarray, queries: np.ndarray, temperature: float) -> np.ndarray:
    """(N,): a soft maximum of each item's cosine with all queries, from unit rows (N, E) and (Q, E)."""
    found, size = [np.empty(0)], max(1, _BLOCK_SCORES // len(queries))
    for start in range(0, len(items), size):
        logits = items[start : start + size].astype(np.float64) @ queries.T / temperature
        top = logits.max(axis=1, keepdims=True)
        found.append(temperature * (top[:, 0] + np.log(np.exp(logits - top).sum(axis=1))))
    return np.concatenate(found)
