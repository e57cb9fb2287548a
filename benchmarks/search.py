"""Search: how well it finds moments, what indexing costs, and how fast a large index answers.

python -m benchmarks.search moments ../shared/data/msrvtt400/queries.csv
python -m benchmarks.search indexing runs/demo
python -m benchmarks.search lookup
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

import av
import numpy as np

import freezeframe
from benchmarks.timing import cost_of, in_turn
from freezeframe.datasets import Source
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.sources import shapes
from freezeframe.media.writing import write_video
from freezeframe.search import approximate
from freezeframe.search.lookup import WINDOW, Lookup

SIGLIP, CLIPS, RATE = "google/siglip-base-patch16-224", 30, 3


def moments(table: str, folder: Path) -> None:
    """Clips joined into one video, against the same clips as files, each embedded whole."""
    catalogue, _ = open_first(Source(path=table), ["train"])
    paths = [catalogue.path(video) for video in range(CLIPS)]
    queries = [catalogue.caption(catalogue.caption_rows(video)[0]) for video in range(CLIPS)]
    clips = []
    for path in paths:
        with av.open(path) as container:
            clips.append([f.to_ndarray(format="rgb24", width=298, height=224) for f in container.decode(video=0)])
    (folder / "library").mkdir()
    write_video(folder / "library/joined.mp4", np.concatenate(clips), RATE)
    freezeframe.make_index(SIGLIP, folder / "library", folder / "index")
    ends = np.cumsum([len(clip) for clip in clips]) / RATE
    middles = [
        (hit["start"] + hit["end"]) / 2 for (hit,) in freezeframe.open_index(folder / "index").search_many(queries, 1)
    ]
    model = freezeframe.load(SIGLIP)
    separate = (model.encode_text(queries) @ model.encode_video(paths).T).argmax(dim=1).numpy()
    right = [(found == np.arange(CLIPS)).sum() for found in (np.searchsorted(ends, middles), separate)]
    print(
        f"The first hit is in the right clip for {right[0]} of {CLIPS} queries; among separate clips, for {right[1]}."
    )


def indexing(model: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    clips = np.concatenate([shapes.render(shapes.SCENES[number], rng) for number in range(180)])  # Six minutes.
    for name, repeats in (("six minutes", 1), ("an hour", 10)):
        (folder / name).mkdir()
        write_video(folder / name / "long.mp4", np.concatenate([clips] * repeats), 4)
        cost = cost_of("index", model, str(folder / name), "--out", f"{folder}/{repeats}")
        print(f"{name}: {cost.megabytes:.0f} MB")


def lookup(count: int = 1_000_000, width: int = 768, clusters: int = 2000) -> None:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((clusters, width), np.float32)

    def draw(rows: int) -> np.ndarray:
        points = centres[rng.integers(clusters, size=rows)] + rng.standard_normal((rows, width), np.float32)
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    vectors = np.empty((count, width), np.float32)
    for start in range(0, count, 10_000):
        vectors[start : start + 10_000] = draw(10_000)
    queries, windows = draw(30), np.zeros(count, WINDOW)
    ways = {"exact": Lookup([], windows, vectors), "FAISS": Lookup([], windows, vectors, approximate.build(vectors))}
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
    parser.add_argument("what", choices=["moments", "indexing", "lookup"])
    parser.add_argument("source", nargs="?", help="A caption table for moments, a model for indexing.")
    arguments = parser.parse_args()
    if arguments.what == "lookup":
        return lookup()
    with tempfile.TemporaryDirectory() as folder:
        return (moments if arguments.what == "moments" else indexing)(arguments.source, Path(folder))


if __name__ == "__main__":
    main()
