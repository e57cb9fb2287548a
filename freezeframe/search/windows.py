"""Sliding windows over videos of any length: reading them in chunks, embedding them and reranking them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generator, Iterable, Iterator, Tuple, Union

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.core.errors import MediaError, ModelError
from freezeframe.core.host import map_ahead
from freezeframe.datasets.transforms import EvalTransform
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.rows import with_parts_repeated
from freezeframe.media.frames import is_picture
from freezeframe.media.reading import Reader
from freezeframe.models.framewise import FrameWiseTower

Timed = Tuple[str, Union[float, MediaError]]
_FRAMES_A_CHUNK = 64


def window_bounds(duration: float, window: float, stride: float) -> np.ndarray:
    """(W, 2) starts and ends that cover the duration. The last window ends with the video, so the tail is kept."""
    length = min(window, duration)
    starts = np.append(np.arange(0, duration - length - 1e-3, stride), duration - length)
    return np.stack([starts, starts + length], axis=1)


@dataclass
class Chunk:
    """Consecutive windows of one file. With an `error`, it has no frames and the whole file must be left out."""

    path: str
    first: bool  # Whether it has the file's first window.
    last: bool
    duration: float
    bounds: np.ndarray  # (W, 2) seconds
    frames: Tensor | None = None  # uint8 (F, 3, S, S): each frame once, however many windows share it.
    layout: Tensor | None = None  # (W, T) into `frames`
    error: MediaError | None = None


@dataclass
class ChunkLoader:
    files: Reader
    view: EvalTransform
    frames: int
    picture_frames: int
    window: float
    stride: float
    workers: int

    def chunks(self, paths: Iterable[str]) -> Generator[Chunk, None, None]:
        # Threads are enough: each one mostly waits for its decoder process.
        with ThreadPoolExecutor(self.workers) as pool:
            planned = (
                chunk for timed in map_ahead(pool, self._timed, paths, self.workers) for chunk in self._plan(*timed)
            )
            yield from map_ahead(pool, self._read, planned, self.workers)

    def again(self, windows: Iterable[Chunk]) -> Generator[Chunk, None, None]:
        """Reads the frames of chunks whose windows are already known."""
        with ThreadPoolExecutor(self.workers) as pool:
            yield from map_ahead(pool, self._read, windows, self.workers)

    def _timed(self, path: str) -> Timed:
        try:
            return path, 0.0 if is_picture(path) else self.files.duration(path)
        except MediaError as error:
            return path, error

    def _plan(self, path: str, duration: float | MediaError) -> Iterator[Chunk]:
        if isinstance(duration, MediaError):
            yield Chunk(path, True, True, 0.0, np.empty((0, 2)), error=duration)
            return
        bounds, size = window_bounds(duration, self.window, self.stride), max(1, _FRAMES_A_CHUNK // self.frames)
        for start in range(0, len(bounds), size):
            yield Chunk(path, start == 0, start + size >= len(bounds), duration, bounds[start : start + size])

    def _read(self, chunk: Chunk) -> Chunk:
        if chunk.error is not None:
            return chunk
        count = self.picture_frames if is_picture(chunk.path) else self.frames
        starts, ends = chunk.bounds[:, :1], chunk.bounds[:, 1:]
        times, layout = np.unique(
            (starts + (ends - starts) * (np.arange(count) + 0.5) / count).round(6), return_inverse=True
        )
        try:
            pixels = self.files.read(chunk.path, (times / (chunk.duration or 1)).tolist(), self.view.decode_side)
        except MediaError as error:
            chunk.error = error
            return chunk
        chunk.frames = self.view(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        chunk.layout = torch.from_numpy(layout.reshape(-1, count))
        return chunk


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
