"""`freezeframe bench`: training throughput, with no disk or decoder in the way."""

from __future__ import annotations

import statistics
import time
import timeit
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Iterator

import torch

from freezeframe.backends.base import Learner
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.costs import layer_costs, training_flops
from freezeframe.batch import FlatBatch
from freezeframe.core.console import ProgressBar
from freezeframe.core.host import kept_heap
from freezeframe.inference.embedder import Embedder
from freezeframe.training.run import compile_programs
from freezeframe.training.settings import Job
from freezeframe.training.task import Phase, Task, TrainingData, build_task, synthetic_catalogue

# The first call compiles or allocates, and the second is the first with the optimizer's state in place.
_WARMUP_CALLS = 2
_MAX_DISTINCT_BATCHES = 4
_MAX_SAMPLES = 1024


@dataclass
class Workload:
    """A config's real training step, on synthetic batches that are already in memory."""

    task: Task
    embedder: Embedder
    learner: Learner
    batches: list[FlatBatch]
    setup_seconds: float
    calls: int = 0

    def time_call(self, count: int = 1) -> float:
        """The mean seconds of so many calls. As in training, the host does not wait for the device in between."""
        start = time.perf_counter()
        for _ in range(count):
            losses = self.learner.train(self.batches[self.calls % len(self.batches)], self.calls, 1.0)
            self.calls += 1
        losses.wait()
        return (time.perf_counter() - start) / count

    def flops_per_sample(self) -> float:
        """Model FLOPs: those of the matmuls that a step needs, not counting any recomputation."""
        task, size = self.task, self.task.layout.micro_batch
        shapes = [replace(task.shape, tokens=batch["input_ids"].shape[1]) for batch in self.batches]
        costs = [layer_costs(task.model.network, size, shape, task.objective.patch_dropout) for shape in shapes]
        return statistics.mean(map(training_flops, costs)) / size

    def inference_throughput(self) -> float:
        """Clips a second through this process's video encoder, with the `eval` settings."""
        self.learner.pause()
        embedder, side = self.embedder, self.task.shape.side
        clips = torch.randint(256, (embedder.encoder.clips_per_call, embedder.frames, 3, side, side), dtype=torch.uint8)
        return len(clips) / min(timeit.repeat(lambda: embedder.encode_clips(clips), number=1, repeat=2))


@contextmanager
def workload(job: Job) -> Iterator[Workload]:
    backend = choose_backend(job, job.features(uses_store=False), use_torchrun=True)
    layout = backend.batch_layout(job.train)
    steps = layout.steps_per_call * max(1, min(_MAX_DISTINCT_BATCHES, _MAX_SAMPLES // layout.samples_per_call))
    catalogue = synthetic_catalogue(steps * layout.samples_per_step)
    with backend.session(), kept_heap():
        task = build_task(job, layout, catalogue)
        with closing(task.embedder(backend)) as embedder:
            data = TrainingData(task, embedder, catalogue)
            with data.batches(Phase(task.shape.frames, range(steps)), steps, workers=0) as loader:
                # A loader may reuse its buffers.
                batches = [{name: tensor.clone() for name, tensor in batch.items()} for batch in loader]
            if backend.device.pins_memory:
                batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
            start = time.perf_counter()
            with closing(task.learner(backend)) as learner:
                yield Workload(task, embedder, learner, batches, time.perf_counter() - start)


def bench(job: Job, calls: int | None = None, seconds: float = 10.0) -> dict[str, Any]:
    """Times `calls` calls; by default as many as take `seconds`, and at least three."""
    if job.ipu and job.ipu.compile_only:
        return compile_programs(job, choose_backend(job, job.features(uses_store=False)))
    with workload(job) as work:
        backend, layout = work.embedder.backend, work.task.layout
        world_size = backend.distributed.world_size
        warmup = [work.time_call() for _ in range(_WARMUP_CALLS)]
        # Processes that train together must make the same number of calls, whatever their clocks say.
        calls = calls or (max(3, round(seconds / warmup[-1])) if world_size == 1 else 10)
        times = []
        with ProgressBar("timing", calls) as bar:
            for _ in range(calls):
                times.append(work.time_call())
                bar.advance()
        peak_memory = backend.device.peak_memory_mb()
        inference = work.inference_throughput()
        if not backend.distributed.is_main:
            return {}
        median = statistics.median(times)
        model_gflops = work.flops_per_sample() * layout.samples_per_call / median / 1e9
        matmul_gflops = backend.matmul_gflops(work.learner.precision)
        return {
            "clips_per_second": layout.samples_per_call / median,
            "model_gflops": model_gflops,
            "product_gflops": matmul_gflops,
            "share_of_product_rate": model_gflops / (matmul_gflops * world_size) if matmul_gflops else None,
            "peak_memory_mb": peak_memory,
            "inference_clips_per_second": inference,
            "products": work.learner.matmul_library,
            "seconds_per_step": median / layout.steps_per_call,
            "compile_seconds": work.setup_seconds + max(0.0, warmup[0] - median),
            "steps_timed": calls * layout.steps_per_call,
            "rows_per_step": layout.samples_per_step,
            "frames": work.task.shape.frames,
            "model": work.task.describe_model(),
            "backend": backend.name,
            "device": backend.description,
            "precision": work.learner.precision,
        }
