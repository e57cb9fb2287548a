"""A training step of recipes against the TimeSformer baseline's.

python -m benchmarks.train_step "frozen-b32 train.precision=fp32" frozen-b32 frozen-b32-fast
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack, contextmanager
from typing import Iterator

from benchmarks.timing import Call, apart, in_turn, print_ratios
from freezeframe.config.loading import load_config
from freezeframe.training.bench import workload

BATCH = 8


@contextmanager
def baseline(backend: str) -> Iterator[Call]:
    from benchmarks.timesformer import Baseline

    yield Baseline(backend, BATCH).step


@contextmanager
def ours(rival: str, backend: str) -> Iterator[Call]:
    config, *overrides = rival.split()
    fixed = [f"backend={backend}", f"train.batch_size={BATCH}", "train.accumulation=1"]
    with workload(load_config(config, [*overrides, *fixed])) as work:
        yield work.time_call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rivals", nargs="*", default=["frozen-b32 train.precision=fp32"], help="CONFIG [KEY=VALUE]...")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        rivals = {"TimeSformer baseline": stack.enter_context(apart(baseline, arguments.backend))}
        for rival in arguments.rivals:
            rivals[rival] = stack.enter_context(apart(ours, rival, arguments.backend))
        print_ratios(in_turn(rivals, arguments.rounds), BATCH)


if __name__ == "__main__":
    main()
