"""Reranking a search's best windows, from features that the index kept or by encoding them again."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Callable, Tuple

import numpy as np
import torch
from torch import Tensor

from freezeframe.core.console import warn_once
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.reranking import reordered, shortlisted
from freezeframe.search.chunks import Chunk
from freezeframe.search.lookup import Lookup
from freezeframe.search.windows import chunk_loader, embed_chunks

# Windows and their scores, best first -> the same in their new order.
Rerank = Callable[[np.ndarray, np.ndarray], Tuple[np.ndarray, np.ndarray]]


class SecondStage:
    def __init__(self, embedder: Embedder, lookup: Lookup, library: Path, count: int) -> None:
        self._embedder, self._lookup, self._library, self._count = embedder, lookup, library, count

    def for_caption(self, caption: Tensor) -> Rerank:
        """`caption` is (1 + L, E). A search may ask again with more windows, whose best are then the same."""
        return partial(self._reranked, caption, {})

    def _reranked(
        self, caption: Tensor, known: dict[int, float], rows: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen = shortlisted(scores[None], self._count)
        shortlist = rows[chosen[0]].tolist()
        for row, parts in self._parts(sorted(set(shortlist) - known.keys())).items():
            clip = torch.from_numpy(np.vstack([self._lookup.vectors[row], parts]))
            known[row] = float(self._embedder.gains(caption[None], clip[None], np.zeros((1, 2), np.int64))[0])
        scores = reordered(scores[None], chosen, np.array([known.setdefault(row, 0.0) for row in shortlist]))[0]
        order = np.argsort(-scores, kind="stable")
        return rows[order], scores[order]

    def _parts(self, rows: list[int]) -> dict[int, np.ndarray]:
        """float16 (N, E) for each window that can still be had."""
        lookup = self._lookup
        if lookup.features is not None:
            return {row: lookup.features[row].reshape(-1, lookup.vectors.shape[1]) for row in rows}
        windows = lookup.windows
        found: dict[int, np.ndarray] = {}
        groups = [[row for row in rows if windows["file"][row] == file] for file in np.unique(windows["file"][rows])]
        chunks = chunk_loader(self._embedder, 0, 0).again(map(self._chunk, groups))
        with closing(chunks), self._embedder.backend.session():
            for group, (chunk, embedded) in zip(groups, embed_chunks(self._embedder, chunks, with_parts=True)):
                if chunk.fault is not None:
                    warn_once(f"not reranking {chunk.path}: {chunk.fault}.")
                found.update(zip(group, embedded[:, 1:].astype(np.float16)))  # As an index would have kept them.
        return found

    def _chunk(self, rows: list[int]) -> Chunk:
        windows = self._lookup.windows
        file = windows["file"][rows[0]]
        duration = float(windows["end"][np.searchsorted(windows["file"], file, side="right") - 1])
        bounds = np.stack([windows["start"][rows], windows["end"][rows]], axis=1)
        return Chunk(str(self._library / self._lookup.files[file]), True, True, duration, bounds)
