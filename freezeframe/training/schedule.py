"""A run's length in steps, and its learning rate at each."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from itertools import accumulate

from freezeframe.backends.base import BatchLayout
from freezeframe.core.errors import TrainingError
from freezeframe.training.settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """Every count is a whole number of calls to the back end."""

    steps_per_epoch: int
    horizon: int  # Where the rate reaches zero.
    last_step: int
    warmup: int
    decay: str
    curriculum: tuple[tuple[int, int], ...]  # Each phase's frames, and the step at which it ends.

    @classmethod
    def of(cls, settings: TrainSettings, arithmetic: BatchLayout, videos: int) -> Schedule:
        rows = min(videos, settings.samples_per_epoch or videos)
        if rows < arithmetic.rows_per_call:
            counts = astuple(arithmetic)
            # Only torchrun's processes gather their negatives.
            replicas = "the number of processes" if arithmetic.gathered else "ipu.replicas"
            keys = ("train.batch_size", "train.accumulation", replicas, "ipu.device_iterations")
            factors = [f"{key} ({count})" for key, count in zip(keys, counts) if count > 1]
            raise TrainingError(
                f"An epoch has {rows} training video(s), but one {'call' if arithmetic.steps_per_call > 1 else 'step'} "
                f"needs {arithmetic.rows_per_call}. Add videos, or lower {' or '.join(factors)}."
            )
        per_call = arithmetic.steps_per_call
        per_epoch = rows // arithmetic.rows_per_call * per_call
        limit = settings.max_steps and math.ceil(settings.max_steps / per_call) * per_call
        horizon = settings.epochs * per_epoch if settings.epochs else limit
        assert horizon, "the config reader requires epochs or max_steps"
        warmup = min(settings.warmup_steps, horizon // 10)
        shares = accumulate(phase.share for phase in settings.curriculum)
        ends = (round(share * horizon / per_call) * per_call for share in shares)
        curriculum = tuple(zip((phase.frames for phase in settings.curriculum), ends))
        return cls(per_epoch, horizon, min(horizon, limit or horizon), warmup, settings.decay, curriculum)

    def phases(self, start: int, frames: int) -> list[tuple[int, range]]:
        """The frames and steps of what is left after `start` steps, ending at `frames`."""
        found = []
        for count, end in (*self.curriculum, (frames, self.last_step)):
            if steps := range(start, min(end, self.last_step)):
                found.append((count, steps))
                start = steps.stop
        return found

    def rate(self, step: int) -> float:
        """The share of the peak rate for the update that follows `step` earlier ones."""
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        done = (step - self.warmup) / (self.horizon - self.warmup)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.decay]
