"""Search: what indexing costs, and how fast a large index answers.

python -m benchmarks.search indexing runs/demo
python -m benchmarks.search length runs/demo
python -m benchmarks.search hits runs/demo
python -m benchmarks.search lookup
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Callable

import av
import numpy as np

import freezeframe
from benchmarks.timing import cost_of, in_turn
from freezeframe.datasets.sources import synthetic
from freezeframe.media.writing import write_video
from freezeframe.search import lookup
from freezeframe.search.lookup import WINDOW, Lookup

RATE = 3
MINUTES, FRAME_RATE = 12, 25


def indexing(model: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    clips = np.concatenate([synthetic.render(synthetic.SCENES[number], rng) for number in range(180)])  # Six minutes.
    for name, repeats in (("six minutes", 1), ("an hour", 10)):
        (folder / name).mkdir()
        write_video(folder / name / "long.mp4", np.concatenate([clips] * repeats), 4)
        cost = cost_of("index", model, str(folder / name), "--out", f"{folder}/{repeats}")
        print(f"{name}: {cost.megabytes:.0f} MB")


def length(model: str, folder: Path) -> None:
    """Indexing one video of each container, at a usual length and at ten times that."""
    frames = np.concatenate([synthetic.render(scene, np.random.default_rng(0)) for scene in synthetic.SCENES[:10]])
    codecs = {"mp4": "libx264", "mkv": "libx264", "ts": "libx264", "avi": "mpeg4"}
    for suffix, codec in codecs.items():
        seconds = []
        for minutes in (0.1, MINUTES, 10 * MINUTES):  # The first warms up.
            library = folder / f"{suffix}-{minutes}"
            library.mkdir()
            _write_with_b_frames(library / f"long.{suffix}", codec, frames, round(60 * minutes * FRAME_RATE))
            start = time.perf_counter()
            freezeframe.make_index(model, library, folder / f"{library.name}-index")
            seconds.append(time.perf_counter() - start)
        _, usual, long = seconds
        print(f"{suffix}: {usual:.1f} s for {MINUTES} minutes, {long:.1f} s for {10 * MINUTES} ({long / usual:.1f}x)")


def _write_with_b_frames(path: Path, codec: str, frames: np.ndarray, count: int) -> None:
    pictures = [av.VideoFrame.from_ndarray(frame, format="rgb24").reformat(format="yuv420p") for frame in frames]
    options = {"bf": "2", "g": "250", **({"preset": "ultrafast"} if codec == "libx264" else {})}
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, rate=FRAME_RATE, options=options)
        stream.height, stream.width = frames.shape[1:3]
        for number in range(count):
            picture = pictures[number % len(pictures)]
            picture.pts, picture.time_base = number, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(picture))
        container.mux(stream.encode(None))


def hits(model: str, folder: Path, films: int = 14, windows: int = 3600) -> None:
    """A query's time against k, over two-hour films of random vectors, without the text tower's time."""
    (folder / "library").mkdir()
    for film in range(films):
        write_video(
            folder / f"library/{film}.mp4", synthetic.render(synthetic.SCENES[film], np.random.default_rng(0)), RATE
        )
    freezeframe.make_index(model, folder / "library", folder / "index")
    index = freezeframe.open_index(folder / "index")
    rows = np.array([(film, 2 * n, 2 * n + 4, 0) for film in range(films) for n in range(windows)], WINDOW)
    vectors = np.random.default_rng(0).standard_normal((len(rows), 64), np.float32)
    index._lookup = Lookup(index._lookup.files, rows, vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    file_id = index.indexed_files.id_of(0)
    calls = {f"k={k}": partial(index.more_like, file_id, 0, k) for k in (10, 20, 100, 200, 1000)}
    print("; ".join(f"{k}: {1000 * statistics.median(times):.1f} ms" for k, times in in_turn(calls, 9).items()))


def time_lookup(count: int = 1_000_000, width: int = 768, clusters: int = 2000) -> None:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((clusters, width), np.float32)

    def draw(rows: int) -> np.ndarray:
        points = centres[rng.integers(clusters, size=rows)] + rng.standard_normal((rows, width), np.float32)
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    vectors = np.empty((count, width), np.float32)
    for start in range(0, count, 10_000):
        vectors[start : start + 10_000] = draw(10_000)
    queries, windows = draw(30), np.zeros(count, WINDOW)
    ways = {"exact": Lookup([], windows, vectors), "FAISS": Lookup([], windows, vectors, lookup.build_faiss(vectors))}
    found: dict[str, list[np.ndarray]] = {name: [] for name in ways}

    def asking(name: str) -> None:
        # A search for ten moments asks for this many windows.
        found[name].append(ways[name].top(queries[len(found[name])], 200, True)[0][:10])

    times = in_turn({"exact": lambda: asking("exact"), "FAISS": lambda: asking("FAISS")}, len(queries) - 2)
    recall = np.mean([np.isin(*pair) for pair in zip(found["exact"], found["FAISS"])])
    exact, fast = (1000 * statistics.median(seconds) for seconds in times.values())
    print(f"exact: {exact:.0f} ms; FAISS: {fast:.1f} ms ({exact / fast:.0f}x), with {recall:.1%} of the exact top ten")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    tasks: dict[str, Callable[[str, Path], None]] = {
        "indexing": indexing,
        "length": length,
        "hits": hits,
    }
    parser.add_argument("what", choices=[*tasks, "lookup"])
    parser.add_argument("source", nargs="?", help="A model.")
    arguments = parser.parse_args()
    if arguments.what == "lookup":
        return time_lookup()
    with tempfile.TemporaryDirectory() as folder:
        return tasks[arguments.what](arguments.source, Path(folder))


if __name__ == "__main__":
    main()
