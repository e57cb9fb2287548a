"""How samples add up to steps, and steps to a run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from freezeframe.backends.settings import IpuSettings
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.runs.settings import TrainSettings


@dataclass(frozen=True)
class BatchLayout:
    """How samples add up to steps (weight updates), and steps to calls of `Learner.train`.

    A call's samples are in the order (steps, accumulation, replicas, micro-batch), which is PopTorch's.
    """

    micro_batch: int
    accumulation: int = 1
    replicas: int = 1
    steps_per_call: int = 1
    grad_cache: bool = False  # Whether one loss spans the accumulated micro-batches.
    on_ipus: bool = False  # Or rehearsing them. The replicas are then `ipu.replicas`, and not processes.
    cached_losses: int = 1  # Under `grad_cache`, the losses of a step. Only a run that is spread anew has several.

    @classmethod
    def of(cls, settings: TrainSettings, ipu: IpuSettings | None, world_size: int = 1) -> BatchLayout:
        size, accumulation, grad_cache = settings.batch_size, settings.accumulation, settings.cache_embeddings
        if ipu is None:
            return cls(size, accumulation, world_size, grad_cache=grad_cache)
        if ipu.replicas % world_size:
            raise ConfigError(f"ipu.replicas={ipu.replicas} cannot be divided among {world_size} processes.")
        if grad_cache and ipu.device_iterations > 1:
            raise ConfigError(
                "GradCache (train.cache_embeddings) needs the host in every step. Set ipu.device_iterations=1."
            )
        return cls(size, accumulation, ipu.replicas, ipu.device_iterations, grad_cache, on_ipus=True)

    @property
    def gathers_negatives(self) -> bool:
        """Whether one loss spans the replicas. IPUs have no all-gather, so there only the host can compute one."""
        return self.grad_cache or not self.on_ipus

    @property
    def samples_per_loss(self) -> int:
        replicas = self.replicas if self.gathers_negatives else 1
        micro_batches = self.accumulation // self.cached_losses if self.grad_cache else 1
        return self.micro_batch * replicas * micro_batches

    @property
    def samples_per_step(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    @property
    def samples_per_call(self) -> int:
        return self.samples_per_step * self.steps_per_call

    def spreading(self, per_step: int, per_loss: int) -> BatchLayout | None:
        """The layout in which its replicas take steps and losses of those sizes; None if they cannot share them evenly.

        No micro-batch grows, since a device may not have the memory. Fewer replicas make up for that by GradCache.
        """
        if not self.gathers_negatives:
            accumulation, left = divmod(per_step, self.micro_batch * self.replicas)
            return None if left or per_loss != self.micro_batch else replace(self, accumulation=accumulation)
        share, left = divmod(per_loss, self.replicas)
        if left or (self.on_ipus and per_loss != per_step):
            return None
        size = max(size for size in range(1, self.micro_batch + 1) if share % size == 0)
        return replace(
            self,
            micro_batch=size,
            accumulation=per_step // (size * self.replicas),
            grad_cache=self.on_ipus or share > size,
            cached_losses=per_step // per_loss if share > size else 1,
        )


class Phase(NamedTuple):
    """Consecutive steps whose clips have the same number of frames."""

    frames: int
    steps: range


class Schedule:
    """Every count of steps is a whole number of calls to the back end."""

    def __init__(self, settings: TrainSettings, layout: BatchLayout, videos: int) -> None:
        self._settings = settings
        self._steps_per_call = per_call = layout.steps_per_call
        self.steps_per_epoch = calls_per_epoch(settings, layout, videos) * per_call
        max_steps = math.ceil((settings.max_steps or 0) / per_call) * per_call
        # The learning rate reaches zero here, even if `max_steps` stops the run sooner.
        self.total_steps = settings.epochs * self.steps_per_epoch if settings.epochs else max_steps
        self._warmup_steps = min(settings.warmup_steps, self.total_steps // 10)
        self.last_step = min(self.total_steps, max_steps or self.total_steps)

    def phases(self, start: int, frames: int) -> list[Phase]:
        """What is left after `start` steps. The last phase has `frames` frames."""
        phases = []
        share = 0.0
        for phase in self._settings.curriculum:
            share += phase.share
            end = round(share * self.total_steps / self._steps_per_call) * self._steps_per_call
            phases.append(Phase(phase.frames, range(start, min(end, self.last_step))))
            start = max(start, end)
        phases.append(Phase(frames, range(start, self.last_step)))
        return [phase for phase in phases if phase.steps]

    def lr_factor(self, step: int) -> float:
        """The fraction of the peak learning rate for the update that follows `step` earlier ones."""
        if step < self._warmup_steps:
            return (step + 1) / (self._warmup_steps + 1)
        progress = (step - self._warmup_steps) / (self.total_steps - self._warmup_steps)
        factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return factors[self._settings.decay]


def calls_per_epoch(settings: TrainSettings, layout: BatchLayout, videos: int) -> int:
    """It raises if they do not fill one."""
    samples = min(videos, settings.samples_per_epoch or videos)
    if samples >= layout.samples_per_call:
        return samples // layout.samples_per_call
    factors = {
        "train.batch_size": layout.micro_batch,
        "train.accumulation": layout.accumulation,
        "ipu.replicas" if layout.on_ipus else "the number of processes": layout.replicas,
        "ipu.device_iterations": layout.steps_per_call,
    }
    to_lower = " or ".join(f"{name} ({count})" for name, count in factors.items() if count > 1)
    unit = "call" if layout.steps_per_call > 1 else "step"
    raise TrainingError(
        f"An epoch has {samples} training video(s), but one {unit} needs {layout.samples_per_call}. "
        f"Add videos, or lower {to_lower}."
    )
