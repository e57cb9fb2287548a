"""Zero-shot R@10 of SigLIP 2 at several precisions, averaged over random galleries, which is steadier than in one.

python -m benchmarks.shortcut_recall train.csv --skip 315 --precisions bf16 fast
"""

from __future__ import annotations

import argparse

import numpy as np

import freezeframe
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_first

MODEL, FRAMES = "google/siglip2-base-patch16-224", 4
GALLERY, DRAWS = 105, 200


def found_in_top_ten(scores: np.ndarray) -> np.ndarray:
    """(V, V), captions by their clips -> (V,): the share of random galleries in which each caption finds its clip."""
    wrong_and_higher = (scores > scores.diagonal()[:, None]).sum(axis=1)
    others = len(scores) - 1
    rng = np.random.default_rng(0)
    ranks = rng.hypergeometric(wrong_and_higher, others - wrong_and_higher, GALLERY - 1, (DRAWS, len(scores)))
    return (ranks < 10).mean(axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--skip", type=int, default=0, help="Leave out the first so many clips.")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fast"])
    arguments = parser.parse_args()
    catalogue = open_first(Source(path=arguments.table), ["train"])[0].first_captions(1)
    paths = catalogue.paths.take(catalogue.video_of_caption).to_pylist()[arguments.skip :]
    captions = catalogue.captions.to_pylist()[arguments.skip :]
    first = None
    for precision in arguments.precisions:
        model = freezeframe.load(MODEL, {"model.num_frames": FRAMES, "eval.precision": precision})
        found = 100 * found_in_top_ten((model.encode_text(captions) @ model.encode_video(paths).T).numpy())
        first = found if first is None else first
        change, error = (found - first).mean(), (found - first).std() / len(found) ** 0.5
        print(f"{precision}: R@10 {found.mean():.1f} on {len(found)} clips, {change:+.1f} ± {error:.1f}", flush=True)


if __name__ == "__main__":
    main()
