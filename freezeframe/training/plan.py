"""`freezeframe plan`: how a config would lie on IPUs. It needs no SDK."""

from __future__ import annotations

import math
from typing import Any

from freezeframe.backends.base import BatchLayout
from freezeframe.backends.costs import measure
from freezeframe.backends.ipu import rules
from freezeframe.backends.ipu.placement import CAPACITY, Pipeline
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.training import preparation
from freezeframe.training.settings import Job


def plan(job: Job) -> dict[str, Any]:
    """Raises for what PopTorch is sure to refuse. Running out of memory is only estimated, and goes in `overflow`."""
    ipu = job.ipu or IpuSettings()
    count = ipu.ipus_per_replica
    instances = math.ceil(count * ipu.replicas / rules.IPUS_PER_PROCESS)
    rules.require_full_pipeline(ipu, job.train.accumulation)
    if job.backend != "ipu-model":
        rules.require_attachable(ipu, instances)

    model = preparation.new_model(job, preparation.synthetic(64))
    preparation.objective_for(model, job)  # Freezes layers.
    shape, arithmetic = preparation.training_shape(model, job), BatchLayout.of(job.train, ipu)
    towers = measure(model.network, arithmetic.micro_batch, shape)
    pipeline = Pipeline(towers, ipu, ipu.replicas // instances)
    loads, stages = pipeline.loads(), rules.stage_count(pipeline.ipu_of_layer)
    evenness = sum(load.flops for load in loads) / (count * max(load.flops for load in loads))
    # Filling and draining the pipeline take as long as one more micro-batch for each stage after the first.
    filled = arithmetic.accumulation / (arithmetic.accumulation + stages - 1)
    text_layers = len(towers["text"])
    return {
        "estimate": True,
        "model": preparation.describe_model(model),
        "frames": shape.frames,
        "tokens": shape.tokens,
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
        "balance": round(evenness, 3),
        "fill": round(filled, 3),
        "efficiency": round(evenness * filled, 3),
        "total_ipus": count * ipu.replicas,
        "least_instances": instances,
        "micro_batch": arithmetic.micro_batch,
        "accumulation": arithmetic.accumulation,
        "replicas": arithmetic.replicas,
        "device_iterations": arithmetic.steps_per_call,
        "rows_per_step": arithmetic.rows_per_step,
        "rows_per_call": arithmetic.rows_per_call,
        "negatives": preparation.negatives(job, arithmetic),
        "overflow": pipeline.overflow(),
    }
