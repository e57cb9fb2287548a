"""A config's real training step, set up to be timed."""

from __future__ import annotations

import statistics
import time
import timeit
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Iterator

import torch
from torch import Tensor

from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.costs import layer_costs
from freezeframe.backends.settings import Feature
from freezeframe.batch import FlatBatch, Tensors, Text, example_extras, map_tensors, select, text_of
from freezeframe.core.host import kept_heap
from freezeframe.datasets.clips import require_readable
from freezeframe.inference.embedder import Embedder
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.data import TrainingData
from freezeframe.training.learners import batch_layout, make_learner, require_fit
from freezeframe.training.learners.base import Learner
from freezeframe.training.precomputing import extractor_choice, from_stores
from freezeframe.training.schedule import Phase, calls_per_epoch
from freezeframe.training.splitting import open_run_data
from freezeframe.training.task import Task, build_task, synthetic_catalogue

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
        """Model FLOPs: those of the backbones' matmuls that a step needs, not counting any recomputation.

        They are counted from static shapes, and are 0 for a model that has none.
        """
        task, size = self.task, self.task.layout.micro_batch
        if len(self.stored_towers) == 2 or not task.model.network.has_static_shapes:
            return 0.0
        flops = []
        for batch in self.batches:
            shape = replace(task.shape, tokens=batch["input_ids"].shape[1]) if "input_ids" in batch else task.shape
            costs = layer_costs(task.model.network, size, shape, task.objective.patch_dropout)
            towers = costs.keys() - self.stored_towers
            flops.append(sum(layer.training_flops for tower in towers for layer in costs[tower]))
        return statistics.mean(flops) / size

    def inference_throughput(self) -> float:
        """Clips a second through this process's video encoder, from pixels, with the `eval` settings."""
        self.learner.pause()
        embedder, side = self.embedder, self.task.shape.side
        clips = torch.randint(256, (embedder.runtime.clips_per_call, embedder.frames, 3, side, side), dtype=torch.uint8)
        return len(clips) / min(timeit.repeat(lambda: embedder.encode_clips(clips), number=1, repeat=2))


@contextmanager
def workload(config: TrainConfig, with_data: bool = False) -> Iterator[Workload]:
    """On the config's own data, whose store is first filled as `train` would fill it; or else on generated clips."""
    backend = choose_backend(config, config.features(uses_store=with_data), use_torchrun=True)
    layout = batch_layout(config.train, backend)
    steps = layout.steps_per_call * max(1, min(_MAX_DISTINCT_BATCHES, _MAX_SAMPLES // layout.samples_per_call))
    with backend.session(), kept_heap():
        if with_data:
            run_data = open_run_data(config, backend.distributed)
            calls_per_epoch(config.train, layout, len(run_data.splits.train))  # It refuses before a store is filled.
            catalogue = run_data.splits.train
        else:
            catalogue = synthetic_catalogue(steps * layout.samples_per_step)
        task = build_task(config, layout, catalogue)
        require_fit(task, backend)
        if with_data:
            catalogue = from_stores(task, run_data, backend.distributed).splits.train
        has_extras = with_data and config.loss.distill is None  # A teacher's embeddings are no part of a step.
        data = TrainingData(task, backend, catalogue, with_extras=has_extras)
        with closing(Embedder(task.model, backend, config.eval, config.data)) as embedder:
            with data.batches(Phase(task.shape.frames, range(steps)), workers=0) as loader:
                # A loader may reuse its buffers.
                batches = [map_tensors(Tensor.clone, require_readable(batch, catalogue)) for batch in loader]
            if not has_extras:
                extras = example_extras(task.objective.needs, len(batches[0]["video_id"]))
                batches = [{**batch, **extras} for batch in batches]
            if not with_data and config.data.store and backend.capabilities.supports(Feature.STORED_FEATURES):
                batches = [_as_from_store(batch, task) for batch in batches]
            if backend.device.pins_memory:
                batches = [map_tensors(Tensor.pin_memory, batch) for batch in batches]
            start = time.perf_counter()
            with closing(make_learner(task, backend)) as learner:
                yield Workload(task, embedder, learner, data, batches, time.perf_counter() - start)


@torch.no_grad()
def _as_from_store(batch: FlatBatch, task: Task) -> FlatBatch:
    """Random features in place of the inputs that the config's store would spare its backbones."""
    network, mixup = task.model.network, task.config.train.mixup
    tables = extractor_choice(task.config, lambda: network)
    batch = dict(batch)
    size, device = len(batch["video_id"]), network.logit_scale.device

    def random_like(sample: Tensor) -> Tensor:
        return torch.randn(size, *sample.shape[1:])

    def first_of(inputs: Tensors) -> Tensors:
        return map_tensors(lambda tensor: tensor.to(device), select(inputs, slice(1)))

    if "vision" in tables and network.video.is_frozen() and not (mixup and mixup.mixes_pixels):
        video = network.video.features(first_of(batch.pop("frames")), network.needs_video_tokens)
        batch["video_features"] = random_like(video.pooled)
        if video.focused is not None:
            batch["video_focused"] = random_like(video.focused)
        if video.tokens is not None:
            batch["video_tokens"] = random_like(video.tokens).half()
    if "text" in tables and network.text.is_frozen():
        text = network.text.features(first_of(text_of(batch)), network.needs_text_tokens)
        batch["text_features"] = random_like(text.pooled)
        if text.tokens is not None:
            batch.update(text_tokens=random_like(text.tokens).half(), text_mask=batch["attention_mask"].bool())
        batch = {key: value for key, value in batch.items() if key not in ("text", *Text._fields)}
    return batch
