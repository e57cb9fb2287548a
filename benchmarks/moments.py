"""How tightly search finds moments, in videos that are joined from a dataset's clips, each of which is one moment.

python -m benchmarks.moments runs/demo shapes --repeats 8 index.window=2
python -m benchmarks.moments google/siglip2-base-patch16-224 val.csv model.num_frames=4
"""

from __future__ import annotations

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import freezeframe
from freezeframe.cli.output import describe_scores
from freezeframe.core.seeding import rng_for
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.content import merge_copies
from freezeframe.datasets.opening import open_for_scoring
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.media.writing import write_video

RATE = 4
CLIPS_PER_VIDEO = 10
CAPTIONS_PER_CLIP = 5


def join(catalogue: Catalogue, folder: Path, clips: int, repeats: int) -> Path:
    """Writes the videos and returns their table. Each clip plays from one to `repeats` times in a row."""
    rng, reader = rng_for("joined videos"), Reader()
    chosen = rng.permutation(len(catalogue))[:clips]
    rows = []
    size = None  # The first clip's width and height, which all get.
    for first in range(0, len(chosen), CLIPS_PER_VIDEO):
        name, parts, start = f"joined{first}.mp4", [], 0.0
        for video in chosen[first : first + CLIPS_PER_VIDEO]:
            count = round(RATE * reader.duration(catalogue.path(video)))
            frames = reader.read(catalogue.path(video), uniform_positions(count)[0])
            size = size or frames.shape[2:0:-1]
            frames = np.stack([np.asarray(Image.fromarray(frame).resize(size)) for frame in frames])
            # Dropping a few frames keeps the cuts from falling on the windows' edges.
            parts.append(np.concatenate([frames] * rng.integers(1, repeats + 1))[rng.integers(RATE) :])
            end = start + len(parts[-1]) / RATE
            rows += [
                (name, catalogue.caption(row), start, end) for row in catalogue.caption_rows(video)[:CAPTIONS_PER_CLIP]
            ]
            start = end
        write_video(folder / name, np.concatenate(parts), RATE)
    with (folder / "moments.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("video", "caption", "start", "end"), *rows])
    return folder / "moments.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--split")
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    catalogue = merge_copies(open_for_scoring(Source(path=arguments.data, split=arguments.split), 0))
    with tempfile.TemporaryDirectory() as folder:
        table = join(catalogue, Path(folder), arguments.clips, arguments.repeats)
        print(
            describe_scores(freezeframe.evaluate(arguments.model, table, ["data.queries=moment", *arguments.overrides]))
        )


if __name__ == "__main__":
    main()
