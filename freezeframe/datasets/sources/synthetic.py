"""Noise from memory, for measuring throughput with no disk or decoder in the way."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split

_ROWS = {"train": 500_000, "val": 1_000}
# Common enough that each is one token to any English tokenizer.
_WORDS = (  # noqa: SIM905
    "man woman child dog cat horse bird car train boat ball table house street water field "
    "runs walks talks plays red green blue small large old new near over under with and"
).split()
_ID_WORDS = 8


class NoiseFrames:
    """Each clip is a window on one block of noise, at a place of its own."""

    _PLACES = 1 << 20

    def __init__(self) -> None:
        self._noise = np.empty(0, np.uint8)

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        side = short_side or 224
        length = len(positions) * side * side * 3
        if len(self._noise) < self._PLACES + length:
            self._noise = rng_for("noise").integers(256, size=self._PLACES + length, dtype=np.uint8)
        start = int(path.rpartition("/")[2]) % self._PLACES
        return self._noise[start : start + length].reshape(len(positions), side, side, 3)


@register_dataset("synthetic", options=["size"])
def open_synthetic(source: Source, split: Split) -> Catalogue | None:
    if split not in _ROWS:
        return None
    count = source.size or _ROWS[split]
    rng = rng_for(f"synthetic {split}")
    words = rng.integers(len(_WORDS), size=(count, 16), dtype=np.uint8)
    # The first words spell out a scrambled row number, so no two captions are the same.
    codes = (np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)) % np.uint64(32**_ID_WORDS)
    for place in range(_ID_WORDS):
        words[:, place] = (codes >> np.uint64(5 * place)) % np.uint64(32)
    lengths = rng.integers(_ID_WORDS, 17, size=count).tolist()
    captions = [" ".join([_WORDS[w] for w in row.tobytes()[:n]]) for row, n in zip(words, lengths)]
    paths = [f"synthetic/{split}/{row}" for row in range(count)]
    return Catalogue.from_rows(f"synthetic ({split})", paths, captions, NoiseFrames())
