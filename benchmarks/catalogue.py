"""Opening a catalogue of WebVid's size, and what loader workers add to its memory.

python -m benchmarks.catalogue
"""

from __future__ import annotations

import argparse
import csv
import multiprocessing
import os
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Iterator

import numpy as np

from benchmarks.timing import Call, apart
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Augment

CAPTION = "Aerial view of winter forest number {}, with a road, and snow on the trees at sunset"


class _Grey:
    def read(self, path: str, positions: object, short_side: int | None = None) -> np.ndarray:
        return np.full((1, 8, 8, 3), 128, np.uint8)


def _megabytes(pid: int | None, file: str, *fields: str) -> float:
    lines = (line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0][:-1] in fields) / 1024


def _worker_megabytes(catalogue: Catalogue) -> float:
    """What a loader's worker has of its own, after 20,000 samples from all over the catalogue."""
    from freezeframe.datasets.clips import ClipDataset, TrainingSamples
    from freezeframe.datasets.inputs import DecodedVideo, TokenizedText
    from freezeframe.datasets.loader import RunSampler, load_batches
    from freezeframe.datasets.transforms import TrainTransform
    from freezeframe.models.tokenizer import Tokenizer, word_tokenizer

    multiprocessing.set_start_method("fork", force=True)  # As in a process that was not spawned.
    grey = replace(catalogue, sources=(_Grey(),))
    text = TokenizedText(Tokenizer(word_tokenizer([CAPTION]), 0, 36))
    samples = TrainingSamples(ClipDataset(grey, DecodedVideo(_Grey(), TrainTransform(8, Augment())), text))
    keys = RunSampler(np.zeros(len(grey), bool), 0, 1, 500, len(grey) // 500, range(90))
    with load_batches(samples, keys, 500, 2) as batches:
        for _ in range(80):
            next(batches)
        return max(
            _megabytes(child.pid, "smaps_rollup", "Private_Dirty") for child in multiprocessing.active_children()
        )


@contextmanager
def trial(path: str) -> Iterator[Call]:
    def run() -> str:
        start = time.perf_counter()
        catalogue, _ = open_first(Source(path=path), ["train"])
        seconds, peak = time.perf_counter() - start, _megabytes(os.getpid(), "status", "VmHWM")
        worker, total = _worker_megabytes(catalogue), _megabytes(os.getpid(), "status", "VmRSS")
        return (
            f"{len(catalogue):,} rows open in {seconds:.1f} s and {peak:.0f} MB; "
            f"{total:.0f} MB with torch and a loader, and {worker:.0f} MB more for each worker"
        )

    yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2_500_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        webvid, table = Path(folder, "results_2M_train.csv"), Path(folder, "table.csv")
        with webvid.open("w", newline="") as one, table.open("w", newline="") as other:
            first, second = csv.writer(one), csv.writer(other)
            first.writerow(["videoid", "name", "page_dir", "duration"])
            second.writerow(["video", "caption"])
            for number in range(count):
                page = f"{number // 1000:06d}_{number // 1000 + 49:06d}"
                first.writerow([10**9 + number, CAPTION.format(number), page, "PT00H00M11S"])
                second.writerow([f"videos/{page}/{10**9 + number}.mp4", CAPTION.format(number)])
        for name, path in (("WebVid", folder), ("caption table", str(table))):
            with apart(trial, path) as run:
                print(f"{name}: {run()}")


if __name__ == "__main__":
    main()
