"""Fetching remote samples before their turn, so that a loader's worker decodes and does not wait.

Each worker fetches for itself, since one process could not make a pod's requests. A key tells it what comes later.
"""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, Iterator, NamedTuple, Sequence

from freezeframe.core.errors import FreezeframeError
from freezeframe.core.remote import urls
from freezeframe.core.remote.requests import IN_FLIGHT

_IDLE_SECONDS = 10.0


def with_prefetching(samples: Any, keys: Any, batch_size: int, workers: int) -> tuple[Any, Any]:
    """What to load in place of the two, by a loader that deals batches to its workers in turn."""
    if not getattr(samples, "is_remote", False):
        return samples, keys
    return _PrefetchingSamples(samples), _KeysWithLater(keys, batch_size, max(1, workers))


class _Key(NamedTuple):
    own: Any
    later: Sequence[Any]  # Keys that will come to the same worker.


class _KeysWithLater:
    def __init__(self, keys: Any, batch_size: int, workers: int) -> None:
        self._keys, self._batch_size, self._workers = keys, batch_size, workers

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[_Key]:
        keys, workers = iter(self._keys), self._workers
        batches = iter(lambda: list(islice(keys, self._batch_size)), [])
        distance = workers * math.ceil(IN_FLIGHT / self._batch_size)
        window = deque(islice(batches, distance + 1))
        number = 0
        while window:
            # A worker's first batch names all up to that distance, and each further one the batch that is new there.
            places = range(0 if number < workers else distance, len(window), workers)
            later = [key for place in places for key in window[place]]
            first, *others = window.popleft()
            yield _Key(first, later)
            yield from (_Key(key, ()) for key in others)
            window.extend(islice(batches, 1))
            number += 1


class _PrefetchingSamples:
    def __init__(self, samples: Any) -> None:
        self._samples = samples
        self._allowed = urls.allowed()  # A worker that is not forked starts without them.
        self._fetchers: dict[int, _Fetchers] = {}  # By process.

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, key: _Key) -> Any:
        """The cache makes it wait for a fetch that is under way, and it makes any other itself."""
        if os.getpid() not in self._fetchers:
            urls.allow(self._allowed)
            self._fetchers[os.getpid()] = _Fetchers(self._samples)
        for later in key.later:
            self._fetchers[os.getpid()].add(later)
        return self._samples[key.own]

    def collate(self, samples: list[Any]) -> Any:
        return self._samples.collate(samples)


class _Fetchers:
    """Daemon threads, because a pool's would keep a process that is told to stop until a dead store had answered."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self._free_places = threading.Semaphore(IN_FLIGHT)

    def add(self, key: Any) -> None:
        self._queue.put(key)
        if self._free_places.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        try:
            with suppress(Empty):
                while True:
                    key = self._queue.get(timeout=_IDLE_SECONDS)
                    with suppress(FreezeframeError, OSError):  # Loading the sample will meet it again, and report it.
                        self._samples.fetch(key)
        finally:
            self._free_places.release()
