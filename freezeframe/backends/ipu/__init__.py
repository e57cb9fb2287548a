"""The back end for Graphcore IPUs through PopTorch: hardware, an offline target, or the IPU Model emulator."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ContextManager, Iterator, Mapping, Sized

import torch
from torch import Tensor

from freezeframe.backends.base import Backend, BatchLayout, Encoder, Learner, SampleShape
from freezeframe.backends.devices import Device
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.encoder import InferencePrograms, IpuEncoder
from freezeframe.backends.ipu.grad_cache import GradCacheLearner
from freezeframe.backends.ipu.learner import IpuLearner
from freezeframe.backends.ipu.placement import pipeline_for
from freezeframe.backends.settings import (
    IPU_CAPABILITIES,
    EmbedPrecision,
    StepSettings,
    require_attachable,
    require_full_pipeline,
)
from freezeframe.batch import FlatBatch
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.clips import EvalSamples, TrainingSamples
from freezeframe.datasets.loader import forking_workers, ignore_signals_in_worker, stop_workers
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.objective import Objective

_MOST_EMULATED_WEIGHTS = 20_000_000
_LOADER_MODES = {"sync": "Sync", "async": "Async", "async-rebatched": "AsyncRebatched"}


class IpuBackend(Backend):
    capabilities = IPU_CAPABILITIES
    optimizer_format = "PopTorch"

    def __init__(self, target: sdk.Target, reason: str = "") -> None:
        ipu, instances = target.ipu, target.instances
        self._target = target
        self.name = "ipu-model" if target.emulated else "ipu"
        self.reason = reason
        self.device = Device()
        self._programs = InferencePrograms(target)
        self.distributed = target.distributed
        if instances:
            self.distributed = replace(instances, before_gathering=self._programs.join_others)
        if instances and instances.replicas != ipu.replicas:
            raise ConfigError(
                f"poprun has --num-replicas {instances.replicas}, but ipu.replicas={ipu.replicas}. Make them equal."
            )
        if target.emulated:
            turns = f", taking {ipu.replicas} replicas in turn" if ipu.replicas > 1 else ""
            self.description = f"{ipu.ipus_per_replica} IPU(s) emulated on the CPU{turns}"
        else:
            require_attachable(ipu, self.distributed.world_size)
            where = "offline" if ipu.compile_only else f"{self.distributed.world_size} instance(s)"
            self.description = f"{ipu.replicas} replica(s) of {ipu.ipus_per_replica} IPU(s), {where}"

    @contextmanager
    def session(self) -> Iterator[None]:
        instances = self._target.instances
        with self.device.fork_rng(), instances.failing_together() if instances else nullcontext():
            yield

    def batch_layout(self, settings: StepSettings) -> BatchLayout:
        require_full_pipeline(self._target.ipu, settings.accumulation)
        return BatchLayout.of(settings, self._target.ipu)

    def matmul_gflops(self, precision: str) -> None:
        """An IPU multiplies only inside a compiled program."""

    def require_fit(self, objective: Objective, settings: StepSettings, shape: SampleShape) -> None:
        target = self._target
        weights = sum(parameter.numel() for parameter in objective.network.parameters())
        if target.emulated and self.reason and weights > _MOST_EMULATED_WEIGHTS:
            raise ConfigError(
                "PopTorch finds no IPU, and this model is too large to emulate in useful time. Check `gc-monitor` and "
                "the V-IPU partition; or set backend=cpu to rehearse, or backend=ipu-model to emulate it anyway."
            )
        pipeline = pipeline_for(objective, settings, shape, target.ipu, target.local_replicas)
        if target.instances and target.ipu.ipus_per_replica > min(map(len, pipeline.costs.values())):
            raise ConfigError("Under poprun each backbone alone must fill a replica, so lower ipu.ipus to its layers.")
        if overflow := pipeline.overflow():
            # The estimate may be wrong, but not by half.
            if pipeline.fullness() > 1.5:
                raise ConfigError(f"{overflow} `freezeframe plan` shows each IPU; backend=cpu needs none.")
            logger.warning(f"compiling may fail. {overflow}")
        elif caution := pipeline.caution():
            logger.warning(caution)

    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: SampleShape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        kind = GradCacheLearner if settings.cache_embeddings else IpuLearner
        return kind(objective, new, settings, shape, self._target, state)

    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> Encoder:
        if precision not in ("auto", "fp32"):
            warn_once(f"IPUs take their precision from ipu.weights, so eval.precision={precision} has no effect.")
        return IpuEncoder(network, batch_size, self._programs)

    def training_batches(
        self, samples: TrainingSamples, keys: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        options = self._target.training_options(settings.accumulation)
        return _load_batches(options, samples, keys, settings.batch_size, workers, self._target.ipu.loader)

    def eval_batches(
        self, samples: EvalSamples, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        return _load_batches(self._target.inference_options(), samples, videos, batch_size, workers)


@contextmanager
def _load_batches(
    options: Any, samples: TrainingSamples | EvalSamples, keys: Any, micro_batch: int, workers: int, mode: str = "sync"
) -> Iterator[Iterator[FlatBatch]]:
    """One pass over `keys` through `poptorch.DataLoader`. Its asynchronous modes reuse a batch's memory."""
    poptorch = sdk.poptorch()
    if len(keys) == 0:  # An asynchronous loader fails if it has no batch to load.
        yield iter(())
        return
    with sdk.explained("starting its loader"), _no_short_batch_warning(), forking_workers():
        loader = poptorch.DataLoader(
            options,
            samples,
            batch_size=micro_batch,
            # PopTorch's own partitioning and shuffle cannot be told where a resumed run stands.
            sampler=_SamplerInChild(keys),
            auto_distributed_partitioning=False,
            drop_last=isinstance(samples, TrainingSamples),
            collate_fn=samples.collate,
            num_workers=workers,
            persistent_workers=False,
            worker_init_fn=ignore_signals_in_worker if mode == "sync" else _leave_process_group,
            mode=getattr(poptorch.DataLoaderMode, _LOADER_MODES[mode]),
            # The default, a fork server, dies of a scheduler's SIGTERM before the checkpoint is written, and gives
            # each worker its own copy of the catalogue.
            async_options={"load_indefinitely": False, "sharing_strategy": poptorch.SharingStrategy.Fork},
            rebatched_worker_size=micro_batch if mode == "async-rebatched" else None,
        )
        batches = iter(loader)
    try:
        yield batches
    finally:
        stop_workers(batches)
        loader.terminate()


def _leave_process_group(worker: int = 0) -> None:
    """Keeps Ctrl-C from the asynchronous processes. PopTorch would wait for ever on one that had quit, and it
    ends them with signals itself, so they cannot just ignore those."""
    os.setpgrp()


class _SamplerInChild:
    """Sets up PopTorch's asynchronous process, in which a sampler is the only code of ours that runs."""

    def __init__(self, keys: Any) -> None:
        self._keys = keys
        self._parent = os.getpid()

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._parent:
            _leave_process_group()
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            threading.Thread(target=self._end_with_parent, daemon=True).start()
        return iter(self._keys)

    def _end_with_parent(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(1)
        os._exit(1)


@contextmanager
def _no_short_batch_warning() -> Iterator[None]:
    """PopTorch warns that a compiled model refuses a short last batch; the encoder pads it."""

    def keep(record: logging.LogRecord) -> bool:
        return "not divisible" not in str(record.msg)

    poptorch_logger = logging.getLogger("poptorch::python")
    poptorch_logger.addFilter(keep)
    try:
        yield
    finally:
        poptorch_logger.removeFilter(keep)
