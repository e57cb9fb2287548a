"""A training step of a recipe against the TimeSformer baseline's.

python -m benchmarks.train_step "frozen-b32 train.precision=fp32" "frozen-b32"
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from typing import Callable

from benchmarks.timesformer import BATCH, Baseline
from benchmarks.timing import in_turn, print_ratios
from freezeframe.config.loading import load_config
from freezeframe.training.bench import workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rivals", nargs="*", default=["frozen-b32 train.precision=fp32"], help="CONFIG [KEY=VALUE]...")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    rivals: dict[str, Callable[[], object]] = {"TimeSformer baseline": Baseline(arguments.backend).step}
    fixed = [f"backend={arguments.backend}", f"train.batch_size={BATCH}", "train.accumulation=1"]
    with ExitStack() as stack:
        for rival in arguments.rivals:
            config, *overrides = rival.split()
            rivals[rival] = stack.enter_context(workload(load_config(config, [*overrides, *fixed]))).time_call
        print_ratios(in_turn(rivals, arguments.rounds), BATCH)


if __name__ == "__main__":
    main()
