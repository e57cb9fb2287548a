"""IPU hardware, an offline target, or the IPU Model."""

from __future__ import annotations

from typing import ContextManager, Iterator, Mapping, Sized

import torch
from torch import Tensor

from freezeframe.backends.base import Backend, BatchLayout, Encoder, Learner, Shape
from freezeframe.backends.costs import measure
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.ipu import rules
from freezeframe.backends.ipu.encoder import IpuEncoder
from freezeframe.backends.ipu.learner import IpuLearner
from freezeframe.backends.ipu.loading import load_batches
from freezeframe.backends.ipu.options import Target
from freezeframe.backends.ipu.placement import CAPACITY, Pipeline
from freezeframe.backends.settings import EmbedPrecision, StepSettings
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.clips import Batch, TrainingClips
from freezeframe.datasets.views import Views
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.objective import Objective

_EMULATED_WEIGHTS = 20_000_000


class IpuBackend(Backend):
    static_shapes = True
    takes_vectors = False
    optimizer_format = "PopTorch"

    def __init__(self, target: Target) -> None:
        self._target, ipu, instances = target, target.ipu, target.instances
        self.name, self.distributed = "ipu-model" if target.emulated else "ipu", instances or DistributedContext()
        self.compile_only = ipu.compile_only
        if instances and instances.replicas != ipu.replicas:
            raise ConfigError(
                f"poprun has --num-replicas {instances.replicas}, but ipu.replicas={ipu.replicas}. Make them equal."
            )
        if target.emulated:
            turns = f", taking {ipu.replicas} replicas in turn" if ipu.replicas > 1 else ""
            self.description = f"{ipu.ipus_per_replica} IPU(s) emulated on the CPU{turns}"
        else:
            rules.require_attachable(ipu, self.distributed.world_size)
            where = "offline" if ipu.compile_only else f"{self.distributed.world_size} instance(s)"
            self.description = f"{ipu.replicas} replica(s) of {ipu.ipus_per_replica} IPU(s), {where}"

    def session(self) -> ContextManager[None]:
        return torch.random.fork_rng(devices=[])

    def arithmetic(self, settings: StepSettings) -> BatchLayout:
        rules.require_full_pipeline(self._target.ipu, settings.accumulation)
        return BatchLayout.of(settings, self._target.ipu)

    def require_room(self, network: DualEncoder, settings: StepSettings, shape: Shape) -> None:
        ipu, towers = self._target.ipu, measure(network, settings.batch_size, shape)
        if settings.precision != "auto":
            raise ConfigError("IPUs take their precision from ipu.weights, not train.precision.")
        if network.reranker is not None:
            raise ConfigError("A model with a reranker cannot train on IPUs. Set backend=cpu or cuda.")
        if settings.compile or settings.recompute or settings.cache_embeddings:
            raise ConfigError("train.compile, train.recompute and train.cache_embeddings are not for IPUs.")
        if self._target.emulated and self.reason and sum(p.numel() for p in network.parameters()) > _EMULATED_WEIGHTS:
            raise ConfigError(
                "PopTorch finds no IPU, and this model is too large to emulate in useful time. Check `gc-monitor` and "
                "the V-IPU partition; or set backend=cpu to rehearse, or backend=ipu-model to emulate it anyway."
            )
        if self._target.instances and ipu.ipus_per_replica > min(map(len, towers.values())):
            raise ConfigError("Under poprun each tower alone must fill a replica, so lower ipu.ipus to its layers.")
        pipeline = Pipeline(towers, ipu, self._target.local_replicas)
        if overflow := pipeline.overflow():
            # The estimate may be out, but not by that much.
            if max(load.total for load in pipeline.loads()) > 1.5 * CAPACITY:
                raise ConfigError(f"{overflow} `freezeframe plan` shows each IPU; backend=cpu needs none.")
            logger.warning(f"compiling may fail. {overflow}")

    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: Shape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        return IpuLearner(objective, new, settings, shape, self._target, state)

    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> Encoder:
        return IpuEncoder(network, batch_size, self._target)

    def training_batches(
        self, clips: TrainingClips, draws: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        options = self._target.training_options(settings.accumulation)
        return load_batches(options, clips, draws, settings.batch_size, workers, self._target.ipu.loader)

    def eval_batches(
        self, clips: Views, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        return load_batches(self._target.inference_options(), clips, videos, batch_size, workers)
