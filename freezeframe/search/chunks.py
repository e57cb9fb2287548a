"""Videos of any length as a stream of chunks of overlapping windows, in memory that does not grow with them."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Callable, Generator, Iterable, Iterator, Tuple, TypeVar, Union

import numpy as np
import torch
from torch import Tensor

from freezeframe.core.errors import MediaError
from freezeframe.datasets.transforms import EvalView
from freezeframe.media.reading import Reader
from freezeframe.media.suffixes import is_picture

Item = TypeVar("Item")
Result = TypeVar("Result")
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


def map_ahead(pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Result]:
    """`map`, in order, with `count` in hand. An executor's own would take up every item at once."""
    waiting: deque[Future[Result]] = deque()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > count:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@dataclass
class ChunkLoader:
    files: Reader
    view: EvalView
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
