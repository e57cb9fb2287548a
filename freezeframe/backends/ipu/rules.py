"""What PopTorch refuses only after tracing a model, checked from the settings alone."""

from __future__ import annotations

from typing import Sequence

from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.core.errors import ConfigError

IPUS_PER_PROCESS = 64


def stage_count(ipu_of_layer: Sequence[int]) -> int:
    """PopTorch starts a stage at each change of IPU, counting from IPU 0."""
    return 1 + sum(before != after for before, after in zip([0, *ipu_of_layer], ipu_of_layer))


def require_full_pipeline(ipu: IpuSettings, accumulation: int) -> None:
    stages = stage_count(ipu.placement.in_order) if ipu.placement else ipu.ipus_per_replica
    if accumulation < 2 * stages - 1:
        raise ConfigError(
            f"A pipeline of {stages} stages needs train.accumulation={2 * stages - 1} or more, not {accumulation}: "
            "one micro-batch for each stage of the forward and backward pass."
        )


def require_attachable(ipu: IpuSettings, instances: int = 1) -> None:
    """Hardware comes in powers of two. The IPU Model has no such rule."""
    if ipu.replicas % instances:
        raise ConfigError(f"ipu.replicas={ipu.replicas} cannot be divided among {instances} instances.")
    local = ipu.replicas // instances
    count = ipu.ipus_per_replica * local
    asked = f"{local} replica(s) of {ipu.ipus_per_replica} IPU(s) make {count} for one process"
    if count & (count - 1):
        raise ConfigError(f"{asked}, but IPUs attach in powers of two. Change ipu.ipus or ipu.replicas.")
    if count > IPUS_PER_PROCESS:
        raise ConfigError(f"{asked}, and PopTorch allows {IPUS_PER_PROCESS}. Start more instances with poprun.")
