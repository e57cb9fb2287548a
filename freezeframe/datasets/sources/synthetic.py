"""Generated datasets: moving shapes as video files, and noise for measuring throughput."""

from __future__ import annotations

import csv
from itertools import product
from pathlib import Path
from typing import Callable, List, Sequence, Tuple

import numpy as np

from freezeframe.core.files import locked, remove_drafts, replacing
from freezeframe.core.host import cores
from freezeframe.core.parallel import map_in_threads
from freezeframe.core.paths import cache_folder
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_of
from freezeframe.datasets.tables import read_table
from freezeframe.datasets.tables.columns import CAPTION, VIDEO

COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (50, 90, 240),
    "yellow": (240, 220, 40),
    "purple": (190, 60, 220),
    "cyan": (40, 220, 220),
}
BACKGROUNDS = {"black": (12, 12, 12), "grey": (120, 120, 120), "white": (240, 240, 240)}
# Each says whether a point is inside, in units of the shape's radius from its centre.
SHAPES = {
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.95,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.22,
    "triangle": lambda x, y: (y < 0.9) & (abs(x) < (y + 1) * 0.55),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.25) & (np.maximum(abs(x), abs(y)) < 1),
}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SCENES = list(product(COLOURS, SHAPES, BACKGROUNDS, DIRECTIONS))
_PALETTE = {**COLOURS, **BACKGROUNDS}
# A montage's captions say what one frame shows, with any colour on any other.
_APPEARANCES = [appearance for appearance in product(_PALETTE, SHAPES, _PALETTE) if appearance[0] != appearance[2]]
_SCENES_PER_MONTAGE = 4
# (split, number) -> a clip's frames and captions.
ClipMaker = Callable[[str, int], Tuple[np.ndarray, List[str]]]

SIDE = 64
FRAMES = 8
_CLIP_COUNTS = {"train": 12 * len(SCENES), "val": len(SCENES), "test": len(SCENES)}
_MOST_THREADS = 4  # Drawing holds the interpreter's lock, so more would only wait.
_VERSION = 1  # Raise it when the clips change, so that cached ones are made again.

_NOISE_CLIP_COUNTS = {"train": 500_000, "val": 1_000}
# Common enough that each is one token to any English tokenizer.
_WORDS = (  # noqa: SIM905
    "man woman child dog cat horse bird car train boat ball table house street water field "
    "runs walks talks plays red green blue small large old new near over under with and"
).split()
_ID_WORDS = 8


def render(scene: tuple[str, str, str, str], rng: np.random.Generator) -> np.ndarray:
    """uint8 (FRAMES, SIDE, SIDE, 3)."""
    colour, shape, background, direction = scene
    radius = rng.uniform(0.22, 0.26)
    travel = np.array(DIRECTIONS[direction]) * rng.uniform(0.4, 0.48)
    margin = 0.5 - radius - abs(travel) / 2
    middle = 0.5 + rng.uniform(-margin, margin)
    centres = middle + np.linspace(-0.5, 0.5, FRAMES)[:, None] * travel
    grid = (np.arange(SIDE) + 0.5) / SIDE
    x = grid[None, :] - centres[:, 0, None, None]
    y = grid[:, None] - centres[:, 1, None, None]
    palette = np.array([_PALETTE[background], _PALETTE[colour]]) + rng.integers(-10, 11, (2, 3))
    return palette.astype(np.uint8)[SHAPES[shape](x / radius, y / radius).astype(np.intp)]


def _shapes_clip(split: str, number: int) -> tuple[np.ndarray, list[str]]:
    """Every scene comes once before any comes again."""
    scene = SCENES[rng_for(f"scenes {split}").permutation(len(SCENES))[number % len(SCENES)]]
    return render(scene, rng_for(f"shapes {split}", number)), ["a {} {} on a {} background moves {}".format(*scene)]


def _montage_clip(split: str, number: int) -> tuple[np.ndarray, list[str]]:
    """Several scenes in a row, each with a caption. In 72 clips that are scored, each scene comes once."""
    cycle, first = divmod(number * _SCENES_PER_MONTAGE, len(_APPEARANCES))
    order = rng_for(f"looks {split}", cycle).permutation(len(_APPEARANCES))
    appearances = [_APPEARANCES[index] for index in order[first : first + _SCENES_PER_MONTAGE]]
    if split == "train" and number % 2:  # Training from scratch hardly starts without single-scene clips.
        appearances = appearances[:1] * _SCENES_PER_MONTAGE
    rng = rng_for(f"montage {split}", number)
    frames = np.concatenate([render((*appearance, rng.choice(list(DIRECTIONS))), rng) for appearance in appearances])
    return frames, ["a {} {} on a {} background".format(*appearance) for appearance in dict.fromkeys(appearances)]


def _generate(folder: Path, split: str, count: int, make_clip: ClipMaker) -> None:
    from freezeframe.media.writing import write_video

    def write_clip(number: int) -> list[list[str]]:
        name = f"{split}{number:05d}.mp4"
        frames, captions = make_clip(split, number)
        write_video(folder / name, frames, rate=4)
        return [[name, caption] for caption in captions]

    folder.mkdir()
    with (folder / "captions.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "caption"])
        for rows in map_in_threads(write_clip, range(count), f"making {split} clips", min(cores(), _MOST_THREADS)):
            table.writerows(rows)


def _open(name: str, split: Split, count: int, make_clip: ClipMaker) -> Catalogue:
    folder = cache_folder() / f"{name}-{_VERSION}" / f"{split}-{count}"
    if not folder.is_dir():
        with locked(folder.parent):
            remove_drafts(folder.parent)
            if not folder.is_dir():
                with replacing(folder) as temporary:
                    _generate(temporary, split, count, make_clip)
    return catalogue_of(f"{name} ({split})", read_table(folder / "captions.csv", [VIDEO, CAPTION]), [folder])


@register_dataset("shapes", options=["size"])
def open_shapes(source: Source, split: Split) -> Catalogue:
    return _open("shapes", split, source.size or _CLIP_COUNTS[split], _shapes_clip)


@register_dataset("montage", options=["size"])
def open_montage(source: Source, split: Split) -> Catalogue:
    """Each caption describes only a part of its clip."""
    count = _CLIP_COUNTS[split] if split == "train" else _CLIP_COUNTS[split] // _SCENES_PER_MONTAGE
    return _open("montage", split, source.size or count, _montage_clip)


class NoiseFrames:
    """Each clip is a slice of one block of noise, at an offset of its own."""

    _OFFSETS = 1 << 20

    def __init__(self) -> None:
        self._noise = np.empty(0, np.uint8)

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        side = short_side or 224
        length = len(positions) * side * side * 3
        if len(self._noise) < self._OFFSETS + length:
            self._noise = rng_for("noise").integers(256, size=self._OFFSETS + length, dtype=np.uint8)
        start = int(path.rpartition("/")[2]) % self._OFFSETS
        return self._noise[start : start + length].reshape(len(positions), side, side, 3)


@register_dataset("synthetic", options=["size"])
def open_synthetic(source: Source, split: Split) -> Catalogue | None:
    if split not in _NOISE_CLIP_COUNTS:
        return None
    count = source.size or _NOISE_CLIP_COUNTS[split]
    rng = rng_for(f"synthetic {split}")
    words = rng.integers(len(_WORDS), size=(count, 16), dtype=np.uint8)
    # The first words spell out a scrambled row number, so no two captions are the same.
    codes = (np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)) % np.uint64(32**_ID_WORDS)
    for place in range(_ID_WORDS):
        words[:, place] = (codes >> np.uint64(5 * place)) % np.uint64(32)
    lengths = rng.integers(_ID_WORDS, 17, size=count).tolist()
    captions = [" ".join([_WORDS[word] for word in row.tobytes()[:length]]) for row, length in zip(words, lengths)]
    paths = [f"synthetic/{split}/{row}" for row in range(count)]
    return Catalogue.from_rows(f"synthetic ({split})", paths, captions, NoiseFrames())
