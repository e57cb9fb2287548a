"""`freezeframe bench`: training throughput, with no disk or decoder in the way."""

from __future__ import annotations

import resource
import statistics
import sys
import time
import timeit
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Iterator

import torch

from freezeframe.backends import products
from freezeframe.backends.base import Backend, Learner, Shape
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.costs import measure, training_flops
from freezeframe.core.console import ProgressBar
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
    backend = choose_backend(job, use_torchrun=True)
    arithmetic = backend.arithmetic(job.train)
    distinct = max(1, min(_DISTINCT_BATCHES, _MOST_ROWS // arithmetic.rows_per_call))
    steps = range(distinct * arithmetic.steps_per_call)
    catalogue = preparation.synthetic(len(steps) * arithmetic.rows_per_step)
    with backend.session():
        model = preparation.new_model(job, catalogue)
        objective = preparation.objective_for(model, job)
        backend.require_room(model.network, job.train, preparation.training_shape(model, job))
        clips = preparation.training_clips(model, job, catalogue, backend)
        draws = preparation.draws(
            preparation.training_shape(model, job).frames, job, catalogue, backend, len(steps), steps
        )
        with backend.training_batches(clips, draws, job.train, 0) as loader:
            # A loader may reuse its buffers.
            batches = [{name: tensor.clone() for name, tensor in batch.items()} for batch in loader]
        start = time.perf_counter()
        with closing(
            backend.learner(objective, model.new, job.train, preparation.training_shape(model, job))
        ) as learner:
            yield Workload(backend, model, learner, batches, time.perf_counter() - start)


def _flops_per_row(work: Workload, rows: int) -> float:
    """Of the products that a step needs; recomputing some earns nothing."""
    _, frames, _, side, _ = work.batches[0]["video"].shape
    shapes = [Shape(frames, side, batch["tokens"].shape[1]) for batch in work.batches]
    return statistics.mean(training_flops(measure(work.model.network, rows, shape)) for shape in shapes) / rows


def product_rate(backend: Backend, precision: str) -> float | None:
    """GFLOP/s of one large product, in the fastest library; None on IPUs, which multiply only inside a program."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if backend.name == "cpu":
        return max(rates[0] for rates in products.measure(dtype).values())
    return products.measure_gpu(dtype, backend.device) if backend.name == "cuda" else None


def _peak_megabytes(backend: Backend) -> float:
    """The GPU's, or else this process's."""
    if backend.name == "cuda":
        return torch.cuda.max_memory_allocated(backend.device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _embedding_rate(work: Workload, job: Job) -> float:
    """Clips a second through this process's video tower, with the `eval` settings."""
    work.learner.pause()
    with closing(work.backend.encoder(work.model.network, job.eval.batch_size, job.eval.precision)) as encoder:
        side, frames = work.model.architecture.video.size, work.model.frames_for(job.eval.unswept_frames, "eval.frames")
        clips = torch.randint(256, (encoder.clips_per_call, frames, 3, side, side), dtype=torch.uint8)
        return len(clips) / min(timeit.repeat(lambda: encoder.video(clips), number=1, repeat=2))


def bench(job: Job, calls: int | None = None, seconds: float = 10.0) -> dict[str, Any]:
    """Times `calls` calls; by default as many as take `seconds`, and at least three."""
    if job.ipu and job.ipu.compile_only:
        return compile_programs(job, choose_backend(job))
    with workload(job) as work:
        untimed = [work.time_call() for _ in range(_UNTIMED_CALLS)]
        # Processes that train together must make the same number of calls, whatever their clocks say.
        calls = calls or (max(3, round(seconds / untimed[-1])) if work.backend.distributed.world_size == 1 else 10)
        times = []
        with ProgressBar("timing", calls) as bar:
            for _ in range(calls):
                times.append(work.time_call())
                bar.advance()
        peak, inference = _peak_megabytes(work.backend), _embedding_rate(work, job)
        if not work.backend.distributed.is_main:
            return {}
        arithmetic, usual = work.backend.arithmetic(job.train), statistics.median(times)
        rate = _flops_per_row(work, arithmetic.micro_batch) * arithmetic.rows_per_call / usual / 1e9
        machine = product_rate(work.backend, work.learner.precision)
        return {
            "clips_per_second": arithmetic.rows_per_call / usual,
            "model_gflops": rate,
            "product_gflops": machine,
            "share_of_product_rate": machine and rate / (machine * work.backend.distributed.world_size),
            "peak_memory_mb": peak,
            "inference_clips_per_second": inference,
            "products": work.learner.products,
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
