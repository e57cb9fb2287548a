"""The `ipu` section of a config."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from freezeframe.core.settings import Settings


class Placement(Settings):
    text: list[NonNegativeInt] = Field(min_length=3)
    """The IPU, from 0, of the text tower's embeddings, of each of its blocks, and of its head."""
    video: list[NonNegativeInt] = Field(min_length=3)
    """The same for the video tower. The loss runs with its head."""

    @property
    def in_order(self) -> list[int]:
        return [*self.text, *self.video]


class IpuSettings(Settings):
    ipus: int | None = Field(None, gt=0, le=64)
    """IPUs in one replica's pipeline. Default: as many as `placement` uses, or 1."""
    placement: Placement | None = None
    """Where each layer runs. Default: as `freezeframe plan` balances them."""
    replicas: int = Field(1, gt=0, le=4096)
    """Copies of the pipeline, over all instances, whose gradients are averaged."""
    device_iterations: PositiveInt = 1
    """Steps in one call to the device. The learning rate moves once a call."""
    inference_iterations: PositiveInt | None = None
    """Micro-batches of `eval.batch_size` in one call of a replica that embeds. Default: twice `ipus`."""
    weights: Literal["fp32", "fp16"] = "fp32"
    """The type of weights and activations on the device. Gradients and moments accumulate in float32."""
    partials: Literal["fp32", "fp16"] = "fp32"
    """The type in which products of 16-bit values are summed."""
    loss_scaling: float | None = Field(None, gt=0, le=65504)
    """Default: 1024 with 16-bit weights, or else 1."""
    stochastic_rounding: bool = True
    """While training 16-bit weights; without it, small updates are lost."""
    floating_point_exceptions: bool = False
    """Stop at the first overflow or invalid operation."""
    memory_proportion: list[float] | None = None
    """The share of memory that a product may work in: one number, or one for each IPU. Lower it where an IPU
    runs out of memory."""
    optimizer_state: Literal["on-chip", "off-chip"] = "on-chip"
    """Off chip, AdamW's moments stream from the pod's memory at each step."""
    shard_optimizer: bool = False
    """Divide the optimizer's state among an instance's replicas."""
    recompute: Literal["blocks", "stages", "none"] = "blocks"
    """What a pipeline computes again in the backward pass, from its inputs, to save keeping activations."""
    loader: Literal["sync", "async", "async-rebatched"] = "sync"
    """PopTorch's loader mode. With the last, workers make micro-batches, which takes far less host memory."""
    executable_cache: str | None = "~/.cache/freezeframe/executables"
    """Where compiled programs are kept; `null` turns that off."""
    synthetic_data: bool = False
    """For `bench` only: make inputs on the device, with no transfers from the host."""
    compile_only: bool = False
    """Compile for an offline target, fill the cache, and stop. It needs the SDK but no IPU."""
    version: int = 2
    """The offline target's architecture: 1, 2 (Mk2 and Bow) or 21 (C600)."""

    @field_validator("memory_proportion", mode="wrap")
    @classmethod
    def _shares(cls, value: Any, handler: Any) -> Any:
        shares = handler(value if value is None or isinstance(value, (list, tuple)) else [value])
        if shares is not None and not all(0 < share <= 1 for share in shares):
            raise ValueError("each share must be above 0 and at most 1")
        return shares

    @model_validator(mode="after")
    def _consistent(self) -> IpuSettings:
        count = self.ipus_per_replica
        if self.placement is not None:
            used = sorted(set(self.placement.in_order))
            if used != list(range(count)):
                raise ValueError(f"placement must use each IPU from 0 to {count - 1}, but uses {used}")
        if self.memory_proportion is not None and len(self.memory_proportion) not in (1, count):
            raise ValueError(f"memory_proportion has {len(self.memory_proportion)} numbers for {count} IPU(s)")
        if self.inference_iterations is not None and self.inference_iterations < count:
            raise ValueError(f"inference_iterations must be {count} or more, to fill a pipeline of {count} IPUs")
        if self.version not in (1, 2, 21):
            raise ValueError("version must be 1, 2 or 21")
        if self.compile_only and not self.executable_cache:
            raise ValueError("compile_only needs an executable_cache to compile into")
        return self

    @property
    def ipus_per_replica(self) -> int:
        return self.ipus or (min(64, max(self.placement.in_order) + 1) if self.placement else 1)

    @property
    def iterations_to_embed(self) -> int:
        return self.inference_iterations or 2 * self.ipus_per_replica
