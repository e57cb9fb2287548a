"""The back end for Graphcore IPUs through PopTorch: hardware, an offline target, or the IPU Model emulator."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import ContextManager, Iterator, Sized

from freezeframe.backends.base import Backend
from freezeframe.backends.devices import Device
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.loader import load_batches
from freezeframe.backends.ipu.runtime import InferencePrograms, IpuRuntime
from freezeframe.backends.runtime import Runtime, RuntimeOptions
from freezeframe.backends.settings import IPU_CAPABILITIES, MachineSettings, require_attachable
from freezeframe.batch import FlatBatch
from freezeframe.core.console import warn_once
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.loader import Samples
from freezeframe.models.dual_encoder import DualEncoder


class IpuBackend(Backend):
    own_runtime = IpuRuntime.name

    def __init__(self, target: sdk.Target, reason: str = "") -> None:
        ipu, instances = target.ipu, target.instances
        super().__init__(Device(), MachineSettings(ipu=ipu), reason=reason)
        self.target = target
        self.name = "ipu-model" if target.emulated else "ipu"
        self.capabilities = IPU_CAPABILITIES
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
        instances = self.target.instances
        with self.device.fork_rng(), instances.failing_together() if instances else nullcontext():
            yield

    def runtime(self, network: DualEncoder, options: RuntimeOptions) -> Runtime:
        if options.name not in (None, IpuRuntime.name):
            raise ConfigError(f"eval.runtime={options.name} does not run on IPUs. Set backend=cpu or cuda.")
        if options.precision not in ("auto", "fp32"):
            warn_once(f"IPUs take their precision from ipu.weights, not from eval.precision={options.precision}.")
        return IpuRuntime(network, RuntimeOptions(options.batch_size, self.target.ipu.weights), self._programs)

    def eval_batches(
        self, samples: Samples, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        return load_batches(self.target.inference_options(), samples, videos, batch_size, workers)
