"""From our settings to `poptorch.Options`. Each call makes new ones, because using them freezes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.core.paths import expand

DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_NO_RECOMPUTATION = 0  # popart.RecomputationType.NoRecompute, which PopTorch has no public setter for.


@dataclass(frozen=True)
class Target:
    """What programs are compiled for."""

    ipu: IpuSettings
    emulated: bool = False
    instances: sdk.Instances | None = None

    @property
    def local_replicas(self) -> int:
        # PopTorch tests replicated updates on hardware only.
        return 1 if self.emulated else self.ipu.replicas // (self.instances.world_size if self.instances else 1)

    def training_options(self, accumulation: int) -> Any:
        poptorch, ipu, options = sdk.poptorch(), self.ipu, self._options()
        options.deviceIterations(ipu.device_iterations)
        # The emulator takes the replicas' micro-batches in turn, which gives the same mean gradient.
        options.Training.gradientAccumulation(accumulation * (ipu.replicas if self.emulated else 1))
        options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
        # The default, Final, would hide all but the last micro-batch's loss, an overflow included.
        options.outputMode(poptorch.OutputMode.Sum)
        options.broadcastBuffers(False)  # Each replica has a queue of its own.
        options.Precision.enableStochasticRounding(ipu.stochastic_rounding and ipu.weights == "fp16")
        options.TensorLocations.setOptimizerLocation(
            poptorch.TensorLocationSettings()
            .useOnChipStorage(ipu.optimizer_state == "on-chip")
            .useReplicatedTensorSharding(ipu.shard_optimizer and self.local_replicas > 1)
        )
        if ipu.recompute == "none":
            options._Popart.set("autoRecomputation", _NO_RECOMPUTATION)
        if ipu.synthetic_data:
            options.enableSyntheticData(True)
        if ipu.memory_proportion:
            shares = ipu.memory_proportion * (ipu.ipus_per_replica // len(ipu.memory_proportion))
            options.setAvailableMemoryProportion({f"IPU{number}": share for number, share in enumerate(shares)})
        return options

    def inference_options(self) -> Any:
        options = self._options()
        options.deviceIterations(self.ipu.iterations_to_embed)
        options.outputMode(sdk.poptorch().OutputMode.All)
        options.autoRoundNumIPUs(True)  # A tower may have fewer layers than a replica has IPUs.
        options.Precision.enableStochasticRounding(False)  # Scores must repeat.
        if self.ipu.memory_proportion:
            # A tower alone is placed differently, so the shares of single IPUs do not carry over.
            share = min(self.ipu.memory_proportion)
            options.setAvailableMemoryProportion({f"IPU{n}": share for n in range(self.ipu.ipus_per_replica)})
        return options

    def _options(self) -> Any:
        poptorch, ipu = sdk.poptorch(), self.ipu
        if self.instances:
            options = self.instances.options(ipu.ipus_per_replica)
        else:
            options = poptorch.Options()
            options.replicationFactor(self.local_replicas)
        options.useIpuModel(self.emulated)
        if ipu.compile_only:
            options.useOfflineIpuTarget(ipu.version)
        if ipu.executable_cache and not self.emulated:
            options.enableExecutableCaching(str(expand(ipu.executable_cache)))
        # Stages numbered as their IPUs are the well-trodden way, but cannot return to an earlier IPU.
        places = ipu.placement.in_order if ipu.placement else []
        stages = poptorch.AutoStage.SameAsIpu if places == sorted(places) else poptorch.AutoStage.AutoIncrement
        options.setExecutionStrategy(poptorch.PipelinedExecution(stages))
        options.Precision.setPartialsType(DTYPES[ipu.partials])
        options.Precision.enableFloatingPointExceptions(ipu.floating_point_exceptions)
        return options
