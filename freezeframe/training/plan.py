"""`freezeframe plan`: how a config would be placed on a pipeline of IPUs. It needs no SDK."""

from __future__ import annotations

import math
from typing import Any

from freezeframe.backends.base import BatchLayout
from freezeframe.backends.costs import layer_costs
from freezeframe.backends.ipu.placement import CAPACITY, Pipeline
from freezeframe.backends.settings import (
    IPUS_PER_PROCESS,
    IpuSettings,
    require_attachable,
    require_full_pipeline,
    stage_count,
)
from freezeframe.training.settings import Job
from freezeframe.training.task import build_task, synthetic_catalogue


def plan(job: Job) -> dict[str, Any]:
    """Raises for what PopTorch is sure to refuse. Running out of memory is only estimated, and goes in `overflow`."""
    ipu = job.ipu or IpuSettings()
    count = ipu.ipus_per_replica
    instances = math.ceil(count * ipu.replicas / IPUS_PER_PROCESS)
    require_full_pipeline(ipu, job.train.accumulation)
    if job.backend != "ipu-model":
        require_attachable(ipu, instances)

    layout = BatchLayout.of(job.train, ipu)
    task = build_task(job, layout, synthetic_catalogue(64))
    costs = layer_costs(task.model.network, layout.micro_batch, task.shape, task.objective.patch_dropout)
    pipeline = Pipeline(costs, ipu, ipu.replicas // instances)
    loads = pipeline.loads()
    stages = stage_count(pipeline.ipu_of_layer)
    balance = sum(load.flops for load in loads) / (count * max(load.flops for load in loads))
    # Filling and draining the pipeline take as long as one more micro-batch for each stage after the first.
    filled = layout.accumulation / (layout.accumulation + stages - 1)
    text_layers = len(costs["text"])
    return {
        "estimate": True,
        "model": task.describe_model(),
        "frames": task.shape.frames,
        "tokens": task.shape.tokens,
        "ipus": [
            {
                "layers": load.layers,
                "memory_mb": {
                    kind: round(size / 1e6, 1) for kind, size in {**load.memory, "total": load.total}.items()
                },
                "forward_gflop": round(load.flops / 1e9, 3),
            }
            for load in loads
        ],
        "capacity_mb": CAPACITY / 1e6,
        "placement": {"text": pipeline.ipu_of_layer[:text_layers], "video": pipeline.ipu_of_layer[text_layers:]},
        "stages": stages,
        "balance": round(balance, 3),
        "fill": round(filled, 3),
        "efficiency": round(balance * filled, 3),
        "total_ipus": count * ipu.replicas,
        "least_instances": instances,
        "micro_batch": layout.micro_batch,
        "accumulation": layout.accumulation,
        "replicas": layout.replicas,
        "device_iterations": layout.steps_per_call,
        "rows_per_step": layout.samples_per_step,
        "rows_per_call": layout.samples_per_call,
        "negatives": task.negatives,
        "overflow": pipeline.overflow(),
    }
