"""Embedding clips of 4 frames with SigLIP: stock transformers against each of our precisions. Decoding is left out.

python -m benchmarks.embedding ../shared/data/msrvtt400/queries.csv
"""

from __future__ import annotations

import argparse
from contextlib import contextmanager
from typing import Iterator

import numpy as np
import torch
import torch.nn.functional as F

import freezeframe
from benchmarks.timing import Call, all_apart, in_turn, print_ratios
from freezeframe.core.host import kept_heap
from freezeframe.datasets import Source
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.transforms import resize

MODEL, CLIPS, FRAMES = "google/siglip-base-patch16-224", 8, 4


@contextmanager
def stock(clips: np.ndarray) -> Iterator[Call]:
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def embed() -> np.ndarray:
        with torch.inference_mode():
            output = model.vision_model(torch.from_numpy(clips).flatten(0, 1) / 127.5 - 1).pooler_output
            return F.normalize(F.normalize(output).unflatten(0, clips.shape[:2]).mean(dim=1)).numpy()

    yield embed


@contextmanager
def ours(clips: np.ndarray, precision: str) -> Iterator[Call]:
    model = freezeframe.load(MODEL, {"backend": "cpu", "eval.precision": precision}).embedder
    with model.backend.session(), kept_heap():  # As in `freezeframe eval` and `freezeframe index`.
        yield lambda: model.encode_clips(torch.from_numpy(clips)).vector.numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    catalogue, _ = open_first(Source(path=arguments.table), ["train"])
    frames = (freezeframe.read_frames(catalogue.path(video), FRAMES) for video in range(CLIPS))
    clips = np.stack([resize(clip, 224, 224, "bicubic").numpy() for clip in frames])
    makers = {"transformers": (stock, clips), **{name: (ours, clips, name) for name in arguments.precisions}}
    with all_apart(makers) as rivals:
        expected, *found = (call() for call in rivals.values())
        print_ratios(in_turn(rivals, arguments.rounds, untimed=0), CLIPS)
    for name, vectors in zip(arguments.precisions, found):
        print(f"{name}: least cosine with transformers {(vectors * expected).sum(axis=1).min():.6f}")


if __name__ == "__main__":
    main()
