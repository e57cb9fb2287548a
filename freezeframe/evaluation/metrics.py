"""Recall and rank, and how far to trust them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from freezeframe.core.errors import DataError
from freezeframe.evaluation.ranking import Ranks, rank_both_ways

RECALLS = (1, 5, 10, 50)
_Z95 = 1.959964


def retrieval_metrics(scores: Any, video_of_caption: Any) -> dict[str, dict[str, float]]:
    """`t2v` and `v2t` from scores (captions, videos) and each caption's column, as arrays or tensors.

    Each has R1, R5, R10, R50 and GeoMean (of the first three) in percent, and MedR and MeanR from 1.
    """
    matrix, owners = _array(scores), _array(video_of_caption)
    if matrix.ndim != 2 or matrix.size == 0:
        raise DataError(f"scores must be a matrix of captions by videos, not of shape {matrix.shape}.")
    if owners.shape != matrix.shape[:1]:
        raise DataError(
            f"scores has {len(matrix)} rows, one for each caption, but video_of_caption has shape {owners.shape}."
        )
    if owners.dtype.kind not in "iu" or owners.min() < 0 or owners.max() >= matrix.shape[1]:
        raise DataError(f"video_of_caption must hold column numbers from 0 to {matrix.shape[1] - 1}.")
    kind = matrix.dtype if matrix.dtype.kind == "f" else np.float64
    t2v, v2t = rank_both_ways(lambda rows, columns: np.asarray(matrix[rows, columns], kind), owners, matrix.shape[1])
    return {"t2v": summarise(t2v), "v2t": summarise(v2t)}


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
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
    """Wilson's interval, at the number of independent queries that these are worth.

    Captions of one video succeed and fail together, so counting each in full would make it too narrow.
    """
    share, videos = float(hits.mean()), len(np.unique(groups))
    variance = float(np.square(np.bincount(groups, hits - share)).sum()) / len(hits) ** 2
    count = float(np.clip(share * (1 - share) / variance, videos, len(hits))) if variance > 1e-15 else videos
    centre = share + _Z95**2 / (2 * count)
    reach = _Z95 * math.sqrt(max(share * (1 - share), 0) / count + _Z95**2 / (4 * count**2))
    return [round(100 * (centre + side * reach) / (1 + _Z95**2 / count), 4) + 0.0 for side in (-1, 1)]
