"""Reranking a search's best windows, from features that the index kept or by encoding them again."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Callable, Tuple

import numpy as np
import torch
from torch import Tensor

from freezeframe.core.console import warn_once
from freezeframe.core.errors import MediaError
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.reranking import reordered, shortlisted
from freezeframe.search.library import IndexedFiles
from freezeframe.search.lookup import Lookup
from freezeframe.search.windows import Chunk, chunk_loader, embed_chunks

# Windows and their scores, best first -> the same in their new order.
Rerank = Callable[[np.ndarray, np.ndarray], Tuple[np.ndarray, np.ndarray]]


class SecondStage:
    def __init__(self, embedder: Embedder, lookup: Lookup, files: IndexedFiles, count: int) -> None:
        self._embedder, self._lookup, self._files, self._count = embedder, lookup, files, count

    def for_caption(self, caption: Tensor) -> Rerank:
        """`caption` is (1 + L, E). A search may ask again with more windows, whose best are then the same."""
        return partial(self._reranked, caption, {})

    def _reranked(
        self, caption: Tensor, known: dict[int, float | None], rows: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen = shortlisted(scores[None], self._count)
        shortlist = rows[chosen[0]].tolist()
        for row, parts in self._parts(sorted(set(shortlist) - known.keys())).items():
            clip = torch.from_numpy(np.vstack([self._lookup.vectors[row], parts]))
            known[row] = float(self._embedder.gains(caption[None], clip[None], np.zeros((1, 2), np.int64))[0])
        gains = np.array([known.setdefault(row, None) for row in shortlist], float)
        if np.isnan(gains).any():
            warn_once(
                f"some hits are not reranked, since their files in {self._files.library} have changed or "
                "cannot be read. Index it again, or pass --library if it has moved."
            )
        # Most gains are negative, so a window without one would rise if it stayed on the shortlist.
        chosen[chosen] = ~np.isnan(gains)
        scores = reordered(scores[None], chosen, gains[~np.isnan(gains)])[0]
        order = np.argsort(-scores, kind="stable")
        return rows[order], scores[order]

    def _parts(self, rows: list[int]) -> dict[int, np.ndarray]:
        """float16 (N, E) for each window that can still be had."""
        lookup = self._lookup
        if lookup.features is not None:
            return {row: lookup.features[row].reshape(-1, lookup.vectors.shape[1]) for row in rows}
        windows = lookup.windows
        found: dict[int, np.ndarray] = {}
        files = filter(self._is_as_indexed, np.unique(windows["file"][rows]))
        groups = [[row for row in rows if windows["file"][row] == file] for file in files]
        chunks = chunk_loader(self._embedder, 0, 0).again(map(self._chunk, groups))
        with closing(chunks), self._embedder.backend.session():
            for group, (_, embedded) in zip(groups, embed_chunks(self._embedder, chunks, with_parts=True)):
                found.update(zip(group, embedded[:, 1:].astype(np.float16)))  # As an index would have kept them.
        return found

    def _is_as_indexed(self, file: int) -> bool:
        try:
            self._files.require_as_indexed(file)
        except MediaError:
            return False
        return True

    def _chunk(self, rows: list[int]) -> Chunk:
        windows = self._lookup.windows
        file = windows["file"][rows[0]]
        bounds = np.stack([windows["start"][rows], windows["end"][rows]], axis=1)
        return Chunk(str(self._files.path(file)), True, True, self._lookup.duration_of(file), bounds)
