"""Timing rivals in turn, so that a machine's drift falls on all alike."""

from __future__ import annotations

import statistics
import time
from typing import Callable, Mapping

import torch

from freezeframe.core.machine import processor_name


def in_turn(rivals: Mapping[str, Callable[[], object]], rounds: int, untimed: int = 2) -> dict[str, list[float]]:
    """Seconds that each call took, by rival."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(untimed + rounds):
        for name, call in rivals.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[untimed:] for name, seconds in times.items()}


def print_ratios(times: Mapping[str, list[float]], clips: int) -> None:
    """Each rival against the first, for calls of `clips` clips: the median ratio of a round, and the range."""
    print(f"{processor_name()}, {torch.get_num_threads()} thread(s), torch {torch.__version__}")
    baseline = next(iter(times.values()))
    for name, seconds in times.items():
        ratios = [theirs / ours for theirs, ours in zip(baseline, seconds)]
        print(
            f"{name:<44}{clips / statistics.median(seconds):9.2f} clips/s"
            f"{statistics.median(ratios):8.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )
