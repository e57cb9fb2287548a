"""The effect of settings on accuracy: the mean and deviation of whole runs over seeds.

python -m benchmarks.ablation "demo train.batch_size=8" loss.queue=0 loss.queue=56
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time

import freezeframe
from freezeframe.core.console import quiet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", help="CONFIG [KEY=VALUE]...")
    parser.add_argument("variants", nargs="+", help="KEY=VALUE [KEY=VALUE]...")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    config, *common = arguments.base.split()
    for variant in arguments.variants:
        runs, start = [], time.perf_counter()
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder, quiet():
                runs.append(freezeframe.train(config, [*common, *variant.split(), f"seed={seed}", f"output={folder}"]))
        scores = {f"R@{k}": [run["t2v"][f"R{k}"] for run in runs] for k in (1, 5, 10)}
        shown = "  ".join(f"{name} {_spread(values)}" for name, values in scores.items())
        print(f"{variant:<40} {shown}  {(time.perf_counter() - start) / len(runs):.0f} s a run", flush=True)


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):5.1f} ± {statistics.stdev(values) if len(values) > 1 else 0:4.1f}"


if __name__ == "__main__":
    main()
