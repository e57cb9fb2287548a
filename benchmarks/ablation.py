"""The effect of settings on accuracy: the mean and deviation of whole runs over seeds.

python -m benchmarks.ablation "demo train.batch_size=8" loss.queue=0 loss.queue=56
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from typing import Any, Mapping, Sequence

import freezeframe
from freezeframe.core.console import quiet


def ablate(base: str, variants: Sequence[str], seeds: int) -> None:
    """Prints a line for each variant, and under it any first stage's and each of a sweep's rows."""
    config, *common = base.split()
    for variant in variants:
        runs, start = [], time.perf_counter()
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder, quiet():
                runs.append(freezeframe.train(config, [*common, *variant.split(), f"seed={seed}", f"output={folder}"]))
        show(variant or "as it is", runs, f"{(time.perf_counter() - start) / len(runs):.0f} s a run")


def show(label: str, results: Sequence[Mapping[str, Any]], note: str = "") -> None:
    recalls = "  ".join(f"R@{k} {_spread([result['t2v'][f'R{k}'] for result in results])}" for k in (1, 5, 10))
    print(f"{label:<56} {recalls}  {note}", flush=True)
    if "first_stage" in results[0]:
        show("    before reranking", [result["first_stage"] for result in results])
    for rows in zip(*(result.get("sweep", []) for result in results)):
        speed = statistics.median(row["clips_per_second"] for row in rows)
        show(f"    {rows[0]['frames']} frame(s) of {rows[0]['size']} pixels", rows, f"{speed:,.1f} clips/s")


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):5.1f} ± {statistics.stdev(values) if len(values) > 1 else 0:4.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", help="CONFIG [KEY=VALUE]...")
    parser.add_argument("variants", nargs="+", help="KEY=VALUE [KEY=VALUE]...")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    ablate(arguments.base, arguments.variants, arguments.seeds)


if __name__ == "__main__":
    main()
