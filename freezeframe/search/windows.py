"""From chunks to the vectors of their windows."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np
import torch

from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.core.errors import ModelError
from freezeframe.inference.embedder import Embedder
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.search.chunks import Chunk


def embed_chunks(embedder: Embedder, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk in order, with unit rows (W, E). Short files share a call to the device."""
    waiting: list[Chunk] = []
    for chunk in chunks:
        if chunk.layout is None or (waiting and chunk.layout.shape[1] != _frames_of(waiting[0])):
            yield from _embedded(embedder, waiting)
            waiting = []
        if chunk.layout is None:
            yield chunk, np.empty((0, embedder.dim), np.float32)
            continue
        waiting.append(chunk)
        if sum(len(one.bounds) for one in waiting) >= embedder.encoder.clips_per_call:
            yield from _embedded(embedder, waiting)
            waiting = []
    yield from _embedded(embedder, waiting)


def _frames_of(chunk: Chunk) -> int:
    return 0 if chunk.layout is None else chunk.layout.shape[1]


def _embedded(embedder: Embedder, chunks: list[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    if not chunks:
        return
    parts, layouts, count = [], [], 0
    for chunk in chunks:
        assert chunk.frames is not None and chunk.layout is not None
        parts.append(chunk.frames)
        layouts.append(chunk.layout + count)
        count += len(chunk.frames)
    frames, encoder, tower = torch.cat(parts), embedder.encoder, embedder.model.network.video
    if isinstance(tower, FrameWiseTower) and isinstance(encoder, TorchEncoder):
        # Such a tower sees each frame alone, so one that windows share is encoded once.
        batches = frames[None].split(encoder.clips_per_call * embedder.frames, dim=1)
        frames = torch.cat([encoder.run(lambda batch: tower.features(batch)[0], batch)[0] for batch in batches])
    vectors = encoder.video(frames[torch.cat(layouts)])
    for chunk, rows in zip(chunks, vectors.split([len(chunk.bounds) for chunk in chunks])):
        if not rows.isfinite().all():
            raise ModelError(f"The model gives a non-finite embedding for {chunk.path}. Try eval.precision=fp32.")
        yield chunk, rows.numpy()
