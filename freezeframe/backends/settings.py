"""The settings that a back end reads."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.core.settings import Settings

Precision = Literal["auto", "fp32", "bf16", "fp16"]
EmbedPrecision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


class MachineSettings(Settings):
    backend: Literal["auto", "cpu", "cuda", "ipu", "ipu-model"] = "auto"
    """`auto` takes IPUs, then a GPU, then the IPU Model if the config has an `ipu` section, then the CPU."""
    ipu: IpuSettings | None = None
    """Settings for IPUs. Other back ends keep to their batch arithmetic, to rehearse a pod's run."""
    threads: PositiveInt | None = None
    """Threads for arithmetic on the CPU. Default: torch's choice."""
    products: list[Literal["torch", "onednn", "openblas"]] | None = None
    """The library for float32 linear layers on a CPU; or three, for outputs, input gradients and weight gradients.
    Default: this machine's fastest, measured once."""

    @field_validator("products", mode="before")
    @classmethod
    def _one_or_three(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value
        if isinstance(names, list) and len(names) not in (1, 3):
            raise ValueError("name one library, or three")
        return names


class StepSettings(Settings):
    """What one weight update is."""

    batch_size: PositiveInt = 8
    """The micro-batch: the pairs that the loss compares with each other."""
    accumulation: PositiveInt = 1
    """Micro-batches averaged into one step. They add no negatives, unless `cache_embeddings` is set."""
    cache_embeddings: bool = False
    """Compare all of a step's pairs, in the memory of one micro-batch, for a second forward pass. Not on IPUs."""
    recompute: bool = False
    """Activation checkpointing: keep only each block's input, and run it again in the backward pass."""
    frozen_batch: PositiveInt = 32
    """Rows that a wholly frozen tower encodes at once, without gradients. On IPUs it takes the micro-batch."""
    compile: bool = False
    """Pass the towers through `torch.compile`."""
    lr: float = Field(3e-5, ge=0)
    """AdamW's peak rate for pretrained weights."""
    lr_new: float | None = Field(None, ge=0)
    """The peak rate for new weights and the temperature. Default: `lr`."""
    weight_decay: float = Field(0.05, ge=0)
    """Not applied to norms, biases, class tokens, position tables or the temperature."""
    betas: tuple[float, float] = (0.9, 0.98)
    """AdamW's decay rates for its two moments."""
    eps: float = Field(1e-6, gt=0)
    """AdamW's epsilon."""
    clip_norm: float | None = Field(1.0, gt=0)
    """The largest norm of all gradients together; `null` turns clipping off."""
    precision: Precision = "auto"
    """Of products; weights stay float32. `auto` takes 16 bits where the device and the model gain.
    IPUs follow `ipu.weights` instead."""

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError("each must be at least 0 and below 1")
        return betas
