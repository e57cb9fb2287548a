"""`freezeframe bench`: training throughput, with no disk or decoder in the way."""

from __future__ import annotations

import statistics
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Iterator

from freezeframe.backends.base import Backend, Learner
from freezeframe.backends.choosing import choose_backend
from freezeframe.core.console import Bar
from freezeframe.datasets.clips import Batch
from freezeframe.models.dual_encoder import Model
from freezeframe.training import preparation
from freezeframe.training.compiling import compile_programs
from freezeframe.training.settings import Job

# The first call compiles or allocates, and the second is the first with the optimizer's state in place.
_UNTIMED_CALLS = 2
_DISTINCT_BATCHES, _MOST_ROWS = 4, 1024


@dataclass
class Workload:
    """A config's real training step, on synthetic batches that are already in memory."""

    backend: Backend
    model: Model
    learner: Learner
    batches: list[Batch]
    setup_seconds: float
    calls: int = 0

    def time_call(self) -> float:
        start = time.perf_counter()
        self.learner.train(self.batches[self.calls % len(self.batches)], self.calls, 1.0)
        self.calls += 1
        return time.perf_counter() - start


@contextmanager
def workload(job: Job) -> Iterator[Workload]:
    backend = choose_backend(job)
    arithmetic = backend.arithmetic(job.train)
    distinct = max(1, min(_DISTINCT_BATCHES, _MOST_ROWS // arithmetic.rows_per_call))
    steps = range(distinct * arithmetic.steps_per_call)
    catalogue = preparation.synthetic(len(steps) * arithmetic.rows_per_step)
    with backend.session():
        model = preparation.new_model(job, catalogue)
        objective = preparation.objective_for(model, job)
        backend.require_room(model.network, job.train, preparation.training_shape(model, job))
        clips = preparation.training_clips(model, job, catalogue, backend)
        draws = preparation.draws(model, job, catalogue, backend, len(steps), steps)
        with backend.training_batches(clips, draws, job.train, 0) as loader:
            # A loader may reuse its buffers.
            batches = [{name: tensor.clone() for name, tensor in batch.items()} for batch in loader]
        start = time.perf_counter()
        with closing(
            backend.learner(objective, model.new, job.train, preparation.training_shape(model, job))
        ) as learner:
            yield Workload(backend, model, learner, batches, time.perf_counter() - start)


def bench(job: Job, calls: int | None = None, seconds: float = 10.0) -> dict[str, Any]:
    """Times `calls` calls; by default as many as take `seconds`, and at least three."""
    if job.ipu and job.ipu.compile_only:
        return compile_programs(job, choose_backend(job))
    with workload(job) as work:
        untimed = [work.time_call() for _ in range(_UNTIMED_CALLS)]
        # Processes that train together must make the same number of calls, whatever their clocks say.
        calls = calls or (max(3, round(seconds / untimed[-1])) if work.backend.team.size == 1 else 10)
        times = []
        with Bar("timing", calls) as bar:
            for _ in range(calls):
                times.append(work.time_call())
                bar.advance()
        if not work.backend.team.is_writer:
            return {}
        arithmetic, usual = work.backend.arithmetic(job.train), statistics.median(times)
        return {
            "clips_per_second": arithmetic.rows_per_call / usual,
            "seconds_per_step": usual / arithmetic.steps_per_call,
            "compile_seconds": work.setup_seconds + max(0.0, untimed[0] - usual),
            "steps_timed": calls * arithmetic.steps_per_call,
            "rows_per_step": arithmetic.rows_per_step,
            "frames": work.batches[0]["video"].shape[1],
            "model": preparation.describe_model(work.model),
            "backend": work.backend.name,
            "device": work.backend.description,
            "precision": work.learner.precision,
        }
