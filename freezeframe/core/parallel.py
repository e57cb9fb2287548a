"""Work in threads."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, Sequence, TypeVar

from freezeframe.core.console import ProgressBar
from freezeframe.core.remote.requests import IN_FLIGHT
from freezeframe.core.remote.urls import is_url

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS_FOR_DISKS = 16  # A network drive answers each file slowly.


def map_ahead(pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Result]:
    """An ordered parallel `map` that runs at most `count` items ahead. `Executor.map` submits all items at once."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:  # After an error or Ctrl-C, the pool would otherwise finish them all before it closes.
            future.cancel()


def map_in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str, threads: int, per_task: int = 1
) -> Iterator[Result]:
    """In order, under a progress bar. It suits work that mostly waits, as for a network drive or a decoder."""
    tasks = (items[start : start + per_task] for start in range(0, len(items), per_task))
    with ThreadPoolExecutor(threads) as pool, ProgressBar(label, len(items)) as bar:
        for results in map_ahead(pool, lambda task: list(map(work, task)), tasks, 16 * threads):
            yield from results
            bar.advance(len(results))


def map_over_files(
    work: Callable[[str], Result], paths: Sequence[str], label: str, per_task: int = 1
) -> Iterator[Result]:
    """`map_in_threads`, with as many as suit where the files are. `per_task` is for quick work on local ones."""
    if any(map(is_url, paths)):
        return map_in_threads(work, paths, label, IN_FLIGHT)
    return map_in_threads(work, paths, label, _THREADS_FOR_DISKS, per_task)
