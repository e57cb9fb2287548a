"""Timing rivals in turn, so that a machine's drift falls on all alike."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

from freezeframe.core.host import processor_name

Call = Callable[[], Any]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # The peak of its largest process.


def cost_of(*arguments: str) -> Cost:
    """Of a whole freezeframe command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "freezeframe", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"freezeframe {arguments[0]} failed")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def in_turn(rivals: Mapping[str, Call], rounds: int, untimed: int = 2) -> dict[str, list[float]]:
    """Seconds that each call took, by rival."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(untimed + rounds):
        for name, call in rivals.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[untimed:] for name, seconds in times.items()}


def _serve(pipe: Any, make: Callable[..., ContextManager[Call]], arguments: tuple[Any, ...]) -> None:
    with make(*arguments) as call:
        pipe.send(None)
        while pipe.recv():
            pipe.send(call())


@contextmanager
def apart(make: Callable[..., ContextManager[Call]], *arguments: Any) -> Iterator[Call]:
    """The call that `make(*arguments)` gives, in a process of its own: no rival inherits another's heap or threads."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, make, arguments))
    process.start()
    theirs.close()

    def call() -> Any:
        ours.send(True)
        return ours.recv()

    try:
        ours.recv()
        yield call
    finally:
        process.kill()
        process.join()


def print_ratios(times: Mapping[str, list[float]], clips: int) -> None:
    """Each rival against the first, for calls of `clips` clips: the median ratio of a round, and the range."""
    import torch

    print(f"{processor_name()}, {torch.get_num_threads()} thread(s), torch {torch.__version__}")
    baseline = next(iter(times.values()))
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, seconds)]
        print(
            f"{name:<60}{clips / statistics.median(seconds):9.2f} clips/s"
            f"{statistics.median(ratios):8.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )
