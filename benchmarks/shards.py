"""Loading from tar shards against loose files on one core, and opening many members.

python -m benchmarks.shards ../shared/data/fullrate/captions.csv
"""

from __future__ import annotations

import argparse
import io
import os
import resource
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator

from benchmarks.timing import Call, apart, in_turn, print_ratios
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.registry import open_first

SAMPLES_PER_SHARD = 1000


def write_shard(path: Path, samples: Iterable[tuple[str, bytes, str]]) -> None:
    """From each sample's file name, content and caption."""
    with tarfile.open(path, "w") as shard:
        for name, content, caption in samples:
            for member, data in ((name, content), (f"{name.partition('.')[0]}.txt", caption.encode())):
                info = tarfile.TarInfo(member)
                info.size = len(data)
                shard.addfile(info, io.BytesIO(data))


def opened(path: object) -> Catalogue:
    return open_first(Source(path=str(path)), ["train"])[0]


@contextmanager
def opening(folder: str) -> Iterator[Call]:
    def run() -> str:
        start = time.perf_counter()
        count = len(opened(folder))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return f"{count:,} clips in {time.perf_counter() - start:.2f} s, at a peak of {peak:.0f} MB"

    yield run


def compare_loading(table: str, folder: Path, rounds: int) -> None:
    import torch

    from benchmarks.loading import ours

    files = opened(table)
    paths = [Path(files.path(video)) for video in range(len(files))]
    captions = [files.caption(files.caption_rows(video)[0]) for video in range(len(files))]
    samples = ((f"{n}{path.suffix}", path.read_bytes(), captions[n]) for n, path in enumerate(paths))
    write_shard(folder / "clips.tar", samples)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Decoder processes inherit this.
    torch.set_num_threads(1)
    rivals = {"loose files": ours(files), "a tar shard": ours(opened(folder / "clips.tar"))}
    print_ratios(in_turn(rivals, rounds, untimed=1), len(files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["FREEZEFRAME_CACHE"] = f"{root}/cache"
        for count in (10_000, 100_000):
            folder = Path(root, str(count))
            folder.mkdir()
            for first in range(0, count, SAMPLES_PER_SHARD):
                numbers = range(first, first + SAMPLES_PER_SHARD)
                write_shard(folder / f"{first:09d}.tar", ((f"{n:09d}.mp4", b"0", f"clip number {n}") for n in numbers))
            for occasion in ("first", "second"):
                with apart(opening, str(folder)) as run:
                    print(f"The {occasion} time: {run()}")
        compare_loading(arguments.table, Path(root), arguments.rounds)


if __name__ == "__main__":
    main()
