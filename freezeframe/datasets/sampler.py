"""The order of training, as a function of the seed alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple

import numpy as np

from freezeframe.core.seeding import rng_for


class SampleKey(NamedTuple):
    """All that a worker needs to make one sample, so that it keeps no state of its own."""

    seed: int
    epoch: int
    video: int
    frames: int


@dataclass(frozen=True, eq=False)
class RunSampler:
    """The draws of batches `start` up to `stop` of a run, across epochs.

    One pass serves a whole run: workers read ahead over an epoch's end, and resuming is a later `start`.
    """

    is_picture: np.ndarray  # (V,) bool: videos that may share one-frame batches
    seed: int
    frames: int
    batch_rows: int
    batches_per_epoch: int
    start: int
    stop: int
    # A batch's rows are dealt out to `processes` in runs of `run`, and this one is number `rank`.
    processes: int = 1
    rank: int = 0
    run: int = 1

    def __len__(self) -> int:
        return max(0, self.stop - self.start) * self.batch_rows // self.processes

    def __iter__(self) -> Iterator[SampleKey]:
        batches = None
        for number in range(self.start, self.stop):
            epoch, place = divmod(number, self.batches_per_epoch)
            if batches is None or place == 0:
                batches = self.epoch(epoch)
            frames = 1 if self.is_picture[batches[place]].all() else self.frames
            for video in batches[place].reshape(-1, self.processes, self.run)[:, self.rank].ravel().tolist():
                yield SampleKey(self.seed, epoch, video, frames)

    def epoch(self, epoch: int) -> np.ndarray:
        """(batches, batch_rows) videos. Pictures fill batches of their own; those left over join clips."""
        rng = rng_for("order", self.seed, epoch)
        order = rng.permutation(len(self.is_picture))[: self.batches_per_epoch * self.batch_rows]
        batches = order[np.argsort(~self.is_picture[order], kind="stable")].reshape(-1, self.batch_rows)
        return rng.permutation(batches)
