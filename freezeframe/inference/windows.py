"""Sliding windows over videos of any length: reading them in chunks, and embedding them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Generator, Iterable, Iterator, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.batch import Embeddings, select
from freezeframe.core.clips import ClipRef
from freezeframe.core.errors import MediaError
from freezeframe.core.host import map_ahead
from freezeframe.datasets.inputs import read_clip
from freezeframe.inference.embedder import Embedder, require_finite
from freezeframe.inference.inputs import eval_transform
from freezeframe.inference.moments import WindowVectors, window_bounds
from freezeframe.inference.settings import WindowSettings
from freezeframe.media.frames import is_picture, uniform_positions

_FRAMES_PER_CHUNK = 64
# A frame has barely changed if its thumbnail is within this root mean square of another's, on a scale of 255.
_THUMBNAIL_SIDE = 8
_BARELY_CHANGED = 8.0


class Chunk(NamedTuple):
    """Windows of one file that are decoded together. After an `error`, the whole file must be left out."""

    path: str
    duration: float
    windows: list[ClipRef]
    ends_file: bool = True
    error: MediaError | None = None


class _Decoded(NamedTuple):
    chunk: Chunk
    frames: Tensor  # uint8 (F, 3, S, S): each frame once, however many windows share it.
    layout: Tensor  # (W, T) indices into `frames`


class WindowEmbedder:
    """Decodes in threads, which is enough because each one mostly waits for its decoder process."""

    def __init__(self, embedder: Embedder, with_tokens: bool) -> None:
        self._embedder = embedder
        self._with_tokens = with_tokens
        self._transform = eval_transform(embedder.model)
        video = embedder.model.network.video
        self._reuses_frames = embedder.encoder.precision == "fast" and video.per_frame and not video.mixes_frames
        self._workers = max(1, embedder.backend.loader_workers(embedder.data.workers))

    def embed_files(
        self, paths: Iterable[str], window: float, stride: float
    ) -> Generator[tuple[Chunk, Embeddings | None], None, None]:
        with ThreadPoolExecutor(self._workers) as pool:
            files = map_ahead(pool, lambda path: self._chunks_of(path, window, stride), paths, self._workers)
            yield from self.embed_chunks(chunk for chunks in files for chunk in chunks)

    def embed_whole_files(self, paths: Iterable[str], settings: WindowSettings) -> Iterator[WindowVectors | MediaError]:
        """One result for each file, in order."""
        parts: list[tuple[Chunk, Embeddings | None]] = []
        for part in self.embed_files(paths, settings.window, settings.effective_stride):
            parts.append(part)
            if not part[0].ends_file:
                continue
            errors = [chunk.error for chunk, _ in parts if chunk.error is not None]
            bounds = [window[1:] for chunk, _ in parts for window in chunk.windows]
            vectors = [embeddings.vector for _, embeddings in parts if embeddings is not None]
            yield errors[0] if errors else WindowVectors(np.array(bounds), torch.cat(vectors).numpy())
            parts = []

    def embed_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Embeddings | None]]:
        """Each chunk in order, with its windows' embeddings unless it has an error. Short files share a batch."""
        waiting: list[_Decoded] = []
        with ThreadPoolExecutor(self._workers) as pool:
            for decoded in map_ahead(pool, self._decode, chunks, self._workers):
                if isinstance(decoded, Chunk):
                    yield from self._flush(waiting)
                    yield decoded, None
                    continue
                if waiting and decoded.layout.shape[1] != waiting[0].layout.shape[1]:
                    yield from self._flush(waiting)
                waiting.append(decoded)
                if sum(len(one.layout) for one in waiting) >= self._embedder.encoder.clips_per_call:
                    yield from self._flush(waiting)
        yield from self._flush(waiting)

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
        except MediaError as error:
            return chunk._replace(error=error)
        frames, windows = self._transform(frames), torch.from_numpy(layout.reshape(-1, count))
        if self._reuses_frames:
            kept, replacements = stand_in_frames(frames).unique(return_inverse=True)
            frames, windows = frames[kept], replacements[windows]
        return _Decoded(chunk, frames, windows)

    def _flush(self, waiting: list[_Decoded]) -> Iterator[tuple[Chunk, Embeddings]]:
        """Embeds those chunks in one batch, and empties the list."""
        if not waiting:
            return
        offsets = np.cumsum([0, *(len(one.frames) for one in waiting)]).tolist()
        layout = torch.cat([one.layout + offset for one, offset in zip(waiting, offsets)])
        embeddings = self._embedder.encode_windows(
            torch.cat([one.frames for one in waiting]), layout, self._with_tokens
        )
        paths = [window.path for one in waiting for window in one.chunk.windows]
        require_finite(embeddings, paths.__getitem__)
        for one, indices in zip(waiting, torch.arange(len(layout)).split([len(one.layout) for one in waiting])):
            yield one.chunk, select(embeddings, indices)
        waiting.clear()


def stand_in_frames(frames: Tensor) -> Tensor:
    """(F,): for each of uint8 (F, 3, S, S) in time order, its own index or that of the frame whose vector it reuses.

    A frame is compared with the last one that was kept, so that a slow change is noticed too.
    """
    thumbnails = F.adaptive_avg_pool2d(frames.float(), _THUMBNAIL_SIDE)
    indices = [0]
    for index, thumbnail in enumerate(thumbnails[1:], 1):
        change = F.mse_loss(thumbnail, thumbnails[indices[-1]]).sqrt()
        indices.append(indices[-1] if change < _BARELY_CHANGED else index)
    return torch.tensor(indices)
