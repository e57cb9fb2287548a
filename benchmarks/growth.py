"""The time and peak memory of each command, for a usual number of clips and for ten times that.

python -m benchmarks.growth runs/demo
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks.timing import cost_of
from freezeframe.core.host import processor_name
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source

COUNTS, CAPTIONS_EACH = (1_000, 10_000), 5


def library(folder: Path, count: int) -> Path:
    """The table of `count` copies of `shapes` clips, with captions that a model of those can all tell apart."""
    shapes, _ = open_first(Source(path="shapes"), ["test"])
    words = sorted({word for row in range(len(shapes)) for word in shapes.caption(row).split()})
    folder.mkdir()
    lines = ["video,caption"]
    for number in range(count):
        # An empty box at the end makes each copy another content, which would otherwise be embedded only once.
        mark = b"\0\0\0\x10free" + number.to_bytes(8, "big")
        (folder / f"{number}.mp4").write_bytes(Path(shapes.path(number % len(shapes))).read_bytes() + mark)
        for row in range(number * CAPTIONS_EACH, (number + 1) * CAPTIONS_EACH):
            ending = " ".join(words[row // len(words) ** place % len(words)] for place in range(4))
            lines.append(f"{number}.mp4,{shapes.caption(number % len(shapes))} {ending}")
    (folder / "captions.csv").write_text("\n".join(lines))
    return folder / "captions.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    model = parser.parse_args().model
    print(f"{processor_name()}; {' and '.join(f'{count:,}' for count in COUNTS)} clips")
    with tempfile.TemporaryDirectory() as scratch:
        tables = [library(Path(scratch, str(count)), count) for count in COUNTS]
        commands = {
            "check": ["check", "{table}"],
            "eval": ["eval", model, "{table}"],
            "index": ["index", model, "{folder}", "--out", "{folder}-index"],
            "index again": ["index", model, "{folder}", "--out", "{folder}-index"],
            "preprocess": ["preprocess", "frozen-b32", "data.train={table}", "--out", "{folder}-store"],
        }
        for name, command in commands.items():
            small, large = (cost_of(*(part.format(table=t, folder=t.parent) for part in command)) for t in tables)
            print(
                f"{name:<12}{small.seconds:7.1f} s{large.seconds:7.1f} s{large.seconds / small.seconds:6.1f}x"
                f"{small.megabytes:8.0f} MB{large.megabytes:6.0f} MB{large.megabytes / small.megabytes:6.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
