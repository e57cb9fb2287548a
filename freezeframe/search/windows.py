"""From chunks to the vectors of their windows."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np
import torch

from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.core.errors import ModelError
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.rows import with_parts_repeated
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.search.chunks import Chunk, ChunkLoader


def chunk_loader(embedder: Embedder, window: float, stride: float) -> ChunkLoader:
    viewer = embedder.viewer
    pictures = viewer.frames if embedder.backend.static_shapes else 1
    return ChunkLoader(
        embedder.files, viewer.view, viewer.frames, pictures, window, stride, max(1, embedder.videos.workers)
    )


def embed_chunks(embedder: Embedder, chunks: Iterable[Chunk], with_parts: bool) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk in order, with unit rows (W, 1 + N, E): each window's vector, and `with_parts` what else the reranker
    takes. Short files share a call to the device."""
    waiting: list[Chunk] = []
    for chunk in chunks:
        if chunk.layout is None or (waiting and chunk.layout.shape[1] != _frames_of(waiting[0])):
            yield from _embedded(embedder, waiting, with_parts)
            waiting = []
        if chunk.layout is None:
            yield chunk, np.empty((0, 1, embedder.dim), np.float32)
            continue
        waiting.append(chunk)
        if sum(len(one.bounds) for one in waiting) >= embedder.encoder.clips_per_call:
            yield from _embedded(embedder, waiting, with_parts)
            waiting = []
    yield from _embedded(embedder, waiting, with_parts)


def _frames_of(chunk: Chunk) -> int:
    return 0 if chunk.layout is None else chunk.layout.shape[1]


def _embedded(embedder: Embedder, chunks: list[Chunk], with_parts: bool) -> Iterator[tuple[Chunk, np.ndarray]]:
    if not chunks:
        return
    parts, layouts, count = [], [], 0
    for chunk in chunks:
        assert chunk.frames is not None and chunk.layout is not None
        parts.append(chunk.frames)
        layouts.append(chunk.layout + count)
        count += len(chunk.frames)
    frames, encoder = torch.cat(parts), embedder.encoder
    network, inputs = embedder.model.network, [frames]
    if isinstance(network.video, FrameWiseTower) and isinstance(encoder, TorchEncoder):
        # Such a tower sees each frame alone, so one that windows share is encoded once.
        batches = frames[None].split(encoder.clips_per_call * embedder.viewer.frames, dim=1)
        inputs = [torch.cat(column, dim=1)[0] for column in zip(*(encoder.run(network.watch, one) for one in batches))]
    vectors = embedder.viewer.embed([one[torch.cat(layouts)][:, None] for one in inputs], [], with_parts)
    if with_parts and layouts[0].shape[1] == 1:  # A picture gets as many parts as a window has.
        vectors = with_parts_repeated(vectors, embedder.viewer.frames)
    for chunk, rows in zip(chunks, vectors.split([len(chunk.bounds) for chunk in chunks])):
        if not rows.isfinite().all():
            raise ModelError(f"The model gives a non-finite embedding for {chunk.path}. Try eval.precision=fp32.")
        yield chunk, rows.numpy()
