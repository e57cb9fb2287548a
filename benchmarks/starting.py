"""Whole commands, each in a new process, in turn with a rival.

python -m benchmarks.starting search google/siglip2-base-patch16-224
python -m benchmarks.starting add runs/demo --against CHECKOUT
python -m benchmarks.starting demo --against CHECKOUT

CHECKOUT is another commit's, which must be able to read the model.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import in_turn, print_ratios
from freezeframe.media.writing import write_video

HERE = Path(__file__).resolve().parents[1]
FILES_IN_A_FOLDER = 1000
ONE_QUERY = """
import sys, torch, transformers
model = transformers.SiglipTextModel.from_pretrained(sys.argv[1])
tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(
    ["a dog runs"], padding="max_length", max_length=64, return_tensors="pt"
)
with torch.inference_mode():
    print(model(**tokens).pooler_output.norm())
"""


def python(*arguments: object, checkout: Path = HERE) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=checkout, check=True, capture_output=True, text=True).stdout


def write_clip(path: Path, seed: int) -> None:
    write_video(path, np.random.default_rng(seed).integers(256, size=(4, 32, 32, 3), dtype=np.uint8), 4)


def search(model: str, work: Path, rounds: int) -> None:
    write_clip(work / "clip.mp4", 0)
    python("-m", "freezeframe", "index", model, work / "clip.mp4", "--out", work / "index")
    os.environ["HF_HUB_OFFLINE"] = "1"  # The script would otherwise wait for the hub too.
    rivals = {
        "a script that embeds one query with transformers": partial(python, "-c", ONE_QUERY, model),
        "freezeframe search": partial(python, "-m", "freezeframe", "search", work / "index", "a dog runs"),
    }
    print_ratios(in_turn(rivals, rounds, untimed=1), 1, "commands")


def add(model: str, work: Path, rounds: int, checkouts: list[Path], files: int) -> None:
    """The indexed files are copies of one, so that making the indexes embeds only that. Each added file is new."""
    library = work / "library"
    library.mkdir()
    write_clip(library / "first.mp4", 0)
    command = ("-m", "freezeframe", "index", model, library, "--out")
    updates = {str(one): partial(python, *command, work / str(n), checkout=one) for n, one in enumerate(checkouts)}
    in_turn(updates, 0, untimed=1)
    content = (library / "first.mp4").read_bytes()
    for number in range(files):
        folder = library / str(number // FILES_IN_A_FOLDER)
        folder.mkdir(exist_ok=True)
        (folder / f"{number}.mp4").write_bytes(content)
    in_turn(updates, 0, untimed=1)
    times: dict[str, list[float]] = {name: [] for name in updates}
    for number in range(1, rounds + 1):
        write_clip(library / f"new-{number}.mp4", number)
        for name, seconds in in_turn(updates, 1, untimed=0).items():
            times[name] += seconds
    print_ratios(times, 1, "commands")


def demo(work: Path, rounds: int, checkouts: list[Path]) -> None:
    def train(checkout: Path) -> None:
        printed = python("-m", "freezeframe", "train", "demo", f"output={work}/run", "--overwrite", checkout=checkout)
        print(checkout, next(line for line in printed.splitlines() if line.startswith("Text to video")))

    print_ratios(in_turn({str(one): partial(train, one) for one in checkouts}, rounds, untimed=0), 1, "commands")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["search", "add", "demo"])
    parser.add_argument("model", nargs="?", default="google/siglip2-base-patch16-224")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).exists() else arguments.model
    checkouts = [*filter(None, [arguments.against]), HERE]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "search":
            search(model, Path(folder), arguments.rounds)
        elif arguments.what == "add":
            add(model, Path(folder), arguments.rounds, checkouts, arguments.files)
        else:
            demo(Path(folder), arguments.rounds, checkouts)


if __name__ == "__main__":
    main()
