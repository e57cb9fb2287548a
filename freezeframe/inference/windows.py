"""Sliding windows over videos of any length: reading them in chunks, and embedding them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Generator, Iterable, Iterator, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.batch import Embeddings, Processed, concatenate, select
from freezeframe.core.clips import ClipRef
from freezeframe.core.errors import MediaError
from freezeframe.core.parallel import map_ahead
from freezeframe.datasets.inputs import read_clip
from freezeframe.inference.embedder import Embedder, require_finite
from freezeframe.inference.inputs import batches_of, eval_transform
from freezeframe.inference.moments import NO_CUTS, WindowVectors, window_bounds
from freezeframe.inference.settings import WindowSettings
from freezeframe.media.cuts import find_cuts
from freezeframe.media.frames import is_picture, uniform_positions

_FRAMES_PER_CHUNK = 64
# A frame is the same as another if no patch of it differs by more than a codec's flicker, which grows with the patch's
# contrast. Indexes record these rules as search.manifest.FAST_VERSION, and benchmarks/fast_search.py checks them.
_PATCH_SIDE = 8
_FLICKER = 1.0  # A root mean square, in levels of 255.
_FLICKER_PER_CONTRAST = 0.05  # Of the patch's standard deviation.


class Chunk(NamedTuple):
    """Windows of one file that are decoded together. After an `error`, the whole file must be left out."""

    path: str
    duration: float
    windows: list[ClipRef]
    ends_file: bool = True
    error: MediaError | None = None
    cuts: np.ndarray = NO_CUTS  # In seconds. They are known once it has been decoded.


class _Decoded(NamedTuple):
    chunk: Chunk
    frames: Tensor  # uint8 (F, 3, S, S): each frame once, however many windows share it.
    layout: Tensor  # (W, T) indices into `frames`


class _Batch(NamedTuple):
    """Chunks that are embedded together."""

    chunks: list[Chunk]
    inputs: list[Tensor | Processed]  # Batches of their windows; or with a layout, of their frames.
    layout: Tensor | None = None  # (W, T) indices into those frames


class WindowEmbedder:
    """Decodes in threads, which is enough because each one mostly waits for its decoder process."""

    def __init__(self, embedder: Embedder, with_tokens: bool, with_cuts: bool = False) -> None:
        self._embedder = embedder.for_windows()
        self._with_tokens = with_tokens
        self._with_cuts = with_cuts
        self._transform = eval_transform(embedder.model)
        self._workers = max(1, embedder.backend.loader_workers(embedder.data.workers))

    def embed_files(
        self, paths: Iterable[str], window: float, stride: float
    ) -> Generator[tuple[Chunk, Embeddings | None], None, None]:
        with ThreadPoolExecutor(self._workers) as pool:
            files = map_ahead(pool, lambda path: self._chunks_of(path, window, stride), paths, self._workers)
            yield from self.embed_chunks(chunk for chunks in files for chunk in chunks)

    def embed_whole_files(
        self, paths: Iterable[str], settings: WindowSettings
    ) -> Generator[WindowVectors | MediaError, None, None]:
        """One result for each file, in order."""
        parts: list[tuple[Chunk, Embeddings | None]] = []
        for part in self.embed_files(paths, settings.window, settings.effective_stride):
            parts.append(part)
            if not part[0].ends_file:
                continue
            errors = [chunk.error for chunk, _ in parts if chunk.error is not None]
            bounds = [window[1:] for chunk, _ in parts for window in chunk.windows]
            vectors = [embeddings.vector for _, embeddings in parts if embeddings is not None]
            cuts = np.unique(np.concatenate([chunk.cuts for chunk, _ in parts]))
            yield errors[0] if errors else WindowVectors(np.array(bounds), torch.cat(vectors).numpy(), cuts)
            parts = []

    def embed_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Embeddings | None]]:
        """Each chunk in order, with its windows' embeddings unless it has an error. Short files share a batch."""
        # Processors are not made for several threads.
        with ThreadPoolExecutor(self._workers) as decoders, ThreadPoolExecutor(1) as processor:
            groups = self._grouped(map_ahead(decoders, self._decode, chunks, self._workers))
            for batch in map_ahead(processor, self._batch_of, groups, 1):
                yield from [(batch, None)] if isinstance(batch, Chunk) else self._embed(batch)

    def _grouped(self, chunks: Iterable[_Decoded | Chunk]) -> Iterator[list[_Decoded] | Chunk]:
        """Enough for a batch, with windows of one length. A chunk with an error stays alone."""
        waiting: list[_Decoded] = []
        for decoded in chunks:
            if waiting and (isinstance(decoded, Chunk) or decoded.layout.shape[1] != waiting[0].layout.shape[1]):
                yield waiting
                waiting = []
            if isinstance(decoded, Chunk):
                yield decoded
                continue
            waiting.append(decoded)
            if sum(len(one.layout) for one in waiting) >= self._embedder.runtime.clips_per_call:
                yield waiting
                waiting = []
        if waiting:
            yield waiting

    def _chunks_of(self, path: str, window: float, stride: float) -> list[Chunk]:
        try:
            duration = 0.0 if is_picture(path) else self._embedder.reader.duration(path)
        except MediaError as error:
            return [Chunk(path, 0.0, [], error=error)]
        windows = [ClipRef(path, start, end) for start, end in window_bounds(duration, window, stride).tolist()]
        size = max(1, _FRAMES_PER_CHUNK // self._embedder.frames)
        starts = range(0, len(windows), size)
        return [Chunk(path, duration, windows[start : start + size], start == starts[-1]) for start in starts]

    def _decode(self, chunk: Chunk) -> _Decoded | Chunk:
        """A chunk that cannot be read comes back with its error."""
        if chunk.error is not None:
            return chunk
        embedder = self._embedder
        count = 1 if is_picture(chunk.path) and not embedder.backend.capabilities.static_shapes else embedder.frames
        wanted = [window.positions_in_file(uniform_positions(count)[0], chunk.duration) for window in chunk.windows]
        positions, layout = np.unique(wanted, return_inverse=True)
        try:
            frames = read_clip(embedder.reader, chunk.path, positions.tolist(), self._transform.decode_side)
            if self._with_cuts:
                pixels = frames.permute(0, 2, 3, 1).numpy()
                chunk = chunk._replace(cuts=find_cuts(embedder.reader, chunk.path, chunk.duration, positions, pixels))
        except MediaError as error:
            return chunk._replace(error=error)
        frames, windows = self._transform(frames), torch.from_numpy(layout.reshape(-1, count))
        if embedder.spec.reuses_frames:
            kept, replacements = stand_in_frames(frames).unique(return_inverse=True)
            frames, windows = frames[kept], replacements[windows]
        return _Decoded(chunk, frames, windows)

    def _batch_of(self, group: list[_Decoded] | Chunk) -> _Batch | Chunk:
        if isinstance(group, Chunk):
            return group
        embedder, layout = self._embedder, None
        size = embedder.runtime.clips_per_call
        if embedder.runtime.sees_frames_alone:
            offsets = np.cumsum([0, *(len(one.frames) for one in group)]).tolist()
            layout = torch.cat([one.layout + offset for one, offset in zip(group, offsets)])
            clips = [frame for one in group for frame in one.frames.split(1)]
            size *= embedder.frames
        else:
            clips = [one.frames[window] for one in group for window in one.layout]
        inputs = batches_of(embedder.model.network.video.processor, clips, size)
        return _Batch([one.chunk for one in group], inputs, layout)

    def _embed(self, batch: _Batch) -> Iterator[tuple[Chunk, Embeddings]]:
        if batch.layout is None:
            embeddings = self._embedder.encode_clips(concatenate(batch.inputs), with_tokens=self._with_tokens)
        else:
            embeddings = self._embedder.encode_windows(batch.inputs, batch.layout, self._with_tokens)
        paths = [window.path for chunk in batch.chunks for window in chunk.windows]
        require_finite(embeddings, paths.__getitem__)
        counts = [len(chunk.windows) for chunk in batch.chunks]
        for chunk, indices in zip(batch.chunks, torch.arange(len(paths)).split(counts)):
            yield chunk, select(embeddings, indices)


def stand_in_frames(frames: Tensor) -> Tensor:
    """(F,): for each of uint8 (F, 3, S, S) in time order, its own index or that of the frame whose vector it reuses.

    A frame is compared with the last one that was kept, so that a slow change is noticed too.
    """
    indices: list[int] = []
    kept = tolerance = torch.empty(0)
    for index, frame in enumerate(frames):
        pixels = frame.float()
        if indices and (_patch_means((pixels - kept).square()).sqrt() <= tolerance).all():
            indices.append(indices[-1])
            continue
        variance = (_patch_means(pixels.square()) - _patch_means(pixels).square()).clamp(min=0)
        kept, tolerance = pixels, _FLICKER + _FLICKER_PER_CONTRAST * variance.sqrt()
        indices.append(index)
    return torch.tensor(indices)


def _patch_means(pixels: Tensor) -> Tensor:
    """(3, H, W) -> (3, H / 8, W / 8), with any smaller patches at the edges."""
    return F.avg_pool2d(pixels, _PATCH_SIDE, ceil_mode=True)
