"""A config's real training step, set up to be timed."""

from __future__ import annotations

import statistics
import time
import timeit
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Iterator

import torch
from torch import Tensor

from freezeframe.backends.base import Backend, Learner
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.costs import layer_costs, training_flops
from freezeframe.backends.settings import Feature
from freezeframe.batch import FlatBatch, Text
from freezeframe.core.host import kept_heap
from freezeframe.datasets.catalogue import SPLIT_VERSION
from freezeframe.datasets.clips import require_readable
from freezeframe.inference.embedder import Embedder
from freezeframe.training.settings import Job
from freezeframe.training.stores import extractor_choice, open_run_splits
from freezeframe.training.task import Phase, Schedule, Task, TrainingData, build_task, synthetic_catalogue

_MAX_DISTINCT_BATCHES = 4
_MAX_SAMPLES = 1024


@dataclass
class Workload:
    task: Task
    embedder: Embedder
    learner: Learner
    data: TrainingData
    batches: list[FlatBatch]  # They are already in memory.
    setup_seconds: float
    calls: int = 0

    @property
    def backend(self) -> Backend:
        return self.embedder.backend

    @property
    def stored_towers(self) -> list[str]:
        """Those whose backbone does not run, because a batch has its features."""
        return [tower for tower in ("text", "video") if f"{tower}_features" in self.batches[0]]

    def time_call(self, count: int = 1) -> float:
        """The mean seconds of so many calls. As in training, the host does not wait for the device in between."""
        start = time.perf_counter()
        for _ in range(count):
            losses = self.learner.train(self.batches[self.calls % len(self.batches)], self.calls, 1.0)
            self.calls += 1
        losses.wait()
        return (time.perf_counter() - start) / count

    def flops_per_sample(self) -> float:
        """Model FLOPs: those of the backbones' matmuls that a step needs, not counting any recomputation."""
        task, size = self.task, self.task.layout.micro_batch
        if len(self.stored_towers) == 2:
            return 0.0
        flops = []
        for batch in self.batches:
            shape = replace(task.shape, tokens=batch["input_ids"].shape[1]) if "input_ids" in batch else task.shape
            costs = layer_costs(task.model.network, size, shape, task.objective.patch_dropout)
            flops.append(training_flops({tower: costs[tower] for tower in costs.keys() - self.stored_towers}))
        return statistics.mean(flops) / size

    def inference_throughput(self) -> float:
        """Clips a second through this process's video encoder, from pixels, with the `eval` settings."""
        self.learner.pause()
        embedder, side = self.embedder, self.task.shape.side
        clips = torch.randint(256, (embedder.encoder.clips_per_call, embedder.frames, 3, side, side), dtype=torch.uint8)
        return len(clips) / min(timeit.repeat(lambda: embedder.encode_clips(clips), number=1, repeat=2))


@contextmanager
def workload(job: Job, with_data: bool = False) -> Iterator[Workload]:
    """On the config's own data, whose store is first filled as `train` would fill it; or else on generated clips."""
    backend = choose_backend(job, job.features(uses_store=with_data), use_torchrun=True)
    layout = backend.batch_layout(job.train)
    steps = layout.steps_per_call * max(1, min(_MAX_DISTINCT_BATCHES, _MAX_SAMPLES // layout.samples_per_call))
    with backend.session(), kept_heap():
        if with_data:
            require_videos = partial(Schedule, job.train, layout)
            catalogue = open_run_splits(job, backend.distributed, SPLIT_VERSION, require_videos).train
            steps_per_epoch = Schedule(job.train, layout, len(catalogue)).steps_per_epoch
        else:
            catalogue, steps_per_epoch = synthetic_catalogue(steps * layout.samples_per_step), steps
        task = build_task(job, layout, catalogue)
        with closing(task.embedder(backend)) as embedder:
            data = TrainingData(task, embedder, catalogue)
            with data.batches(Phase(task.shape.frames, range(steps)), steps_per_epoch, workers=0) as loader:
                batches = [_kept(require_readable(batch, catalogue)) for batch in loader]
            if not with_data and job.data.store and backend.capabilities.supports(Feature.STORED_FEATURES):
                batches = [_as_from_store(batch, task) for batch in batches]
            if backend.device.pins_memory:
                batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
            start = time.perf_counter()
            with closing(task.learner(backend)) as learner:
                yield Workload(task, embedder, learner, data, batches, time.perf_counter() - start)


def _kept(batch: FlatBatch) -> FlatBatch:
    """A loader may reuse its buffers."""
    return {name: tensor.clone() for name, tensor in batch.items()}


@torch.no_grad()
def _as_from_store(batch: FlatBatch, task: Task) -> FlatBatch:
    """Random features in place of the inputs that the config's store would spare its backbones."""
    network, mixup = task.model.network, task.job.train.mixup
    tables = extractor_choice(task.job, lambda: network)
    batch = dict(batch)
    size, device = len(batch["video_id"]), network.logit_scale.device

    def random_like(sample: Tensor) -> Tensor:
        return torch.randn(size, *sample.shape[1:])

    if "vision" in tables and network.video.is_frozen() and not (mixup and mixup.mixes_pixels):
        video = network.video.features(batch.pop("frames")[:1].to(device), network.needs_video_tokens)
        batch["video_features"] = random_like(video.pooled)
        if video.tokens is not None:
            batch["video_tokens"] = random_like(video.tokens).half()
    if "text" in tables and network.text.is_frozen():
        input_ids, mask = batch.pop("input_ids"), batch.pop("attention_mask")
        text = network.text.features(Text(input_ids[:1].to(device), mask[:1].to(device)), network.needs_text_tokens)
        batch["text_features"] = random_like(text.pooled)
        if text.tokens is not None:
            batch.update(text_tokens=random_like(text.tokens).half(), text_mask=mask.bool())
    return batch
