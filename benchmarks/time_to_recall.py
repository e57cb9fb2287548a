"""Minutes from cold to a validation recall: recipes against plain fine-tuning from the same weights.

Every time includes starting Python, loading the model and one validation.
It needs `pip install torchcodec`, and the FFmpeg libraries that torchcodec loads.

python -m benchmarks.time_to_recall train.csv val.csv finetune-fast
python -m benchmarks.time_to_recall train.csv val.csv own-clips-fast --lora --epochs 5

The plain way takes long. `--sample` then estimates its time alone, and `--bf16` gives its recall alone.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Iterator, NamedTuple

from benchmarks.timing import Call, apart
from freezeframe.core.host import kept_heap, processor_name


class Result(NamedTuple):
    seconds: float
    recalls: tuple[float, float] | None  # R@1 and R@10.

    def __str__(self) -> str:
        recalls = "R@1 {:.1f} and R@10 {:.1f}".format(*self.recalls) if self.recalls else "by estimate"
        return f"{recalls} in {self.seconds:.0f} s"


@contextmanager
def plain_run(arguments: argparse.Namespace) -> Iterator[Call]:
    """The call trains and validates. It returns the seconds that `--sample` spared it, and the recalls."""
    from benchmarks.plain_finetuning import BATCH, PlainTrainer

    trainer = PlainTrainer(arguments.train, arguments.val, arguments.lora, arguments.bf16)

    def whole() -> Result:
        for _ in range(arguments.epochs):
            trainer.train(trainer.steps_per_epoch)
        return Result(0.0, trainer.validate(trainer.val_clips))

    def sampled() -> Result:
        trainer.train(1)  # The first step also allocates the optimizer's state.
        step = timeit.timeit(lambda: trainer.train(arguments.sample), number=1) / arguments.sample
        clip = timeit.timeit(lambda: trainer.validate(BATCH), number=1) / BATCH
        steps_left = arguments.epochs * trainer.steps_per_epoch - 1 - arguments.sample
        return Result(steps_left * step + (trainer.val_clips - BATCH) * clip, None)

    with kept_heap() if arguments.bf16 else nullcontext():  # Its time is then of no account.
        yield sampled if arguments.sample else whole


def plain_way(arguments: argparse.Namespace) -> Result:
    start = time.perf_counter()
    with apart(plain_run, arguments) as run:
        spared, recalls = run()
        return Result(time.perf_counter() - start + spared, recalls)


def ours(recipe: str, train: Path, val: Path) -> Result:
    """With an empty cache: no stored features, and no kernels chosen yet."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"data.train={train}", f"data.val={val}", f"output={folder}/run"]
        command = [sys.executable, "-m", "freezeframe", "train", *recipe.split(), *settings]
        environment = {**os.environ, "FREEZEFRAME_CACHE": f"{folder}/cache"}
        start = time.perf_counter()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
        recalls = json.loads(Path(folder, "run/results.json").read_text())["t2v"]
        return Result(seconds, (recalls["R1"], recalls["R10"]))


def verdict(result: Result, plain: Result) -> str:
    """The target is the plain way's R@1."""
    speed_up = plain.seconds / result.seconds
    if not (result.recalls and plain.recalls):
        return f"{speed_up:.1f} times as fast, with no recall to compare"
    is_reached = round(result.recalls[0], 3) >= round(plain.recalls[0], 3)
    return f"{speed_up:.1f} times as soon" if is_reached else "short of the target"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("recipes", nargs="*", help="CONFIG [KEY=VALUE]...")
    parser.add_argument("--epochs", type=int, default=1, help="Of the plain way.")
    parser.add_argument(
        "--lora", action="store_true", help="The plain way trains peft's adapters, and not all weights."
    )
    parser.add_argument("--sample", type=int, metavar="STEPS", help="Time only so many of its steps, which are alike.")
    parser.add_argument("--bf16", action="store_true", help="It runs in bfloat16, on a processor that has that.")
    arguments = parser.parse_args()
    print(processor_name())
    plain = plain_way(arguments)
    print(f"The plain way: {plain}", flush=True)
    for recipe in arguments.recipes:
        result = ours(recipe, arguments.train, arguments.val)
        print(f"{recipe}: {result}, {verdict(result, plain)}")


if __name__ == "__main__":
    main()
