"""The settings that a back end reads, and what they rule out before any device is touched. It imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Iterable, Literal, Mapping, Sequence

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from freezeframe.core.errors import ConfigError
from freezeframe.core.settings import Settings, a_name

EmbedPrecision = Literal["auto", "fp32", "bf16", "fp16", "int8", "fast"]
IPUS_PER_PROCESS = 64
DEFAULT_EMBEDDING_BATCH = 8


class Feature(Enum):
    """What some back end cannot do. Each value names it to the user."""

    AUDIO = "A model with audio features (model.audio)"
    RERANKER = "The reranker (model.reranker)"
    FOCUS = "A model with focus (model.focus)"
    DYNAMIC_SHAPES = "A model that transformers or sentence-transformers runs"
    STORED_FEATURES = "Training on stored features"
    FSDP = "train.fsdp"
    COMPILE = "train.compile"
    RECOMPUTE = "train.recompute"
    AUTOCAST = "Mixed precision through train.precision"


@dataclass(frozen=True)
class Capabilities:
    devices: str = "CPUs and GPUs"
    # Every batch then has one shape: text is padded to its limit, and pictures are repeated into clips.
    static_shapes: bool = False
    missing: Mapping[Feature, str] = field(default_factory=dict)  # With what a user can do about each.

    def supports(self, feature: Feature) -> bool:
        return feature not in self.missing

    def require(self, features: Iterable[Feature]) -> None:
        for feature in features:
            if feature in self.missing:
                raise ConfigError(f"{feature.value} cannot run on {self.devices}. {self.missing[feature]}")


IPU_CAPABILITIES = Capabilities(
    "IPUs",
    static_shapes=True,
    missing={
        Feature.AUDIO: "Set backend=cpu or cuda.",
        Feature.RERANKER: "Set backend=cpu or cuda. A trained model also embeds without it, given eval.rerank=0.",
        Feature.FOCUS: "Set backend=cpu or cuda, or train with model.focus=false.",
        Feature.DYNAMIC_SHAPES: "Set backend=cpu or cuda, or start from SigLIP 2.",
        Feature.STORED_FEATURES: "Set backend=cpu or cuda.",
        Feature.FSDP: "Spread a model over several IPUs with ipu.ipus.",
        Feature.COMPILE: "PopTorch compiles the model itself.",
        Feature.RECOMPUTE: "Use ipu.recompute.",
        Feature.AUTOCAST: "They take their precision from ipu.weights.",
    },
)


class Placement(Settings):
    text: list[NonNegativeInt] = Field(min_length=3)
    """The IPU, from 0, of the text backbone's embeddings, of each of its blocks, and of its head."""
    video: list[NonNegativeInt] = Field(min_length=3)
    """The same for the video backbone."""

    @property
    def order(self) -> tuple[str, str]:
        """In which the backbones run. The loss runs with the second one's head."""
        is_video_first = max(self.video) <= min(self.text) and min(self.video) < max(self.text)
        return ("video", "text") if is_video_first else ("text", "video")

    @property
    def in_order(self) -> list[int]:
        return [ipu for modality in self.order for ipu in getattr(self, modality)]


class IpuSettings(Settings):
    ipus: int | None = Field(None, gt=0, le=64)
    """Pipeline parallelism: the IPUs of one replica. Default: as many as `placement` uses, or 1."""
    placement: Placement | None = None
    """Where each layer runs. Default: by `layout`."""
    layout: Literal["balanced", "graphcore"] = "balanced"
    """The default [placement](ipu.md#placing-layers). `graphcore` is the one that is known to compile, with its memory
    proportions, wherever it suits the model. Otherwise the layers are balanced, at a memory proportion of 0.2."""
    replicas: int = Field(1, gt=0, le=4096)
    """Data parallelism: copies of the pipeline, over all instances, whose gradients are averaged."""
    device_iterations: PositiveInt = 1
    """Steps in one call to the device. The learning rate moves once a call."""
    inference_iterations: PositiveInt | None = None
    """Micro-batches of `eval.batch_size` in one call of a replica that embeds. Default: twice `ipus`."""
    weights: Literal["fp32", "fp16"] = "fp32"
    """The type of weights and activations on the device. Gradients and moments accumulate in float32."""
    partials: Literal["fp32", "fp16"] = "fp32"
    """The type in which matmuls of 16-bit values accumulate."""
    loss_scaling: float | None = Field(None, gt=0, le=65504)
    """The [loss scale](ipu.md#float16), which halves after a loss or a weight that is not finite. Default: 128 with
    16-bit weights, or else 1."""
    snapshot_every: PositiveInt = 32
    """Steps between copies of 16-bit weights to the host. An overflow undoes the steps since the last copy."""
    stochastic_rounding: bool = True
    """Round stochastically while training 16-bit weights. Without it, small updates are lost."""
    floating_point_exceptions: bool = False
    """Stop at the first overflow or invalid operation."""
    memory_proportion: list[float] | None = None
    """The share of memory that a matmul may work in: one number, or one for each IPU. Lower it where an IPU
    runs out of memory."""
    optimizer_state: Literal["on-chip", "off-chip"] = "on-chip"
    """Off chip, AdamW's moments stream from the pod's memory at each step."""
    shard_optimizer: bool = False
    """Divide the optimizer's state among an instance's replicas."""
    recompute: Literal["blocks", "stages", "none"] = "blocks"
    """Activation checkpointing: what a pipeline computes again in the backward pass, in place of keeping it."""
    loader: Literal["sync", "async", "async-rebatched"] = "sync"
    """PopTorch's loader mode. With the last, workers make micro-batches, which takes far less host memory."""
    executable_cache: str | None = "~/.cache/freezeframe/executables"
    """Where compiled programs are kept; `null` turns that off."""
    profile: str | None = None
    """A folder for PopVision's reports of each program. It turns the executable cache off."""
    synthetic_data: bool = False
    """For `bench` only: make inputs on the device, with no transfers from the host."""
    compile_only: bool = False
    """Compile for an offline target, fill the cache, and stop. It needs the SDK but no IPU."""
    version: int = 2
    """The offline target's architecture: 1, 2 (Mk2 and Bow) or 21 (C600)."""

    _not_empty = field_validator("profile")(a_name)

    @field_validator("memory_proportion", mode="wrap")
    @classmethod
    def _one_or_one_each(cls, value: Any, handler: Any) -> Any:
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
        if self.compile_only and not (self.executable_cache or self.profile):
            raise ValueError("compile_only needs an executable_cache to compile into")
        return self

    @property
    def ipus_per_replica(self) -> int:
        return self.ipus or (min(64, max(self.placement.in_order) + 1) if self.placement else 1)

    @property
    def memory_shares(self) -> list[float] | None:
        """`memory_proportion`, or its default for a balanced placement."""
        return self.memory_proportion or ([0.2] if self.layout == "graphcore" else None)

    @property
    def largest_loss_scale(self) -> float:
        return self.loss_scaling or (128.0 if self.weights == "fp16" else 1.0)

    @property
    def rounds_stochastically(self) -> bool:
        return self.stochastic_rounding and self.weights == "fp16"

    @property
    def iterations_to_embed(self) -> int:
        return self.inference_iterations or 2 * self.ipus_per_replica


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


class MachineSettings(Settings):
    backend: Literal["auto", "cpu", "cuda", "mps", "ipu", "ipu-model"] = "auto"
    """`auto` takes IPUs, then a CUDA GPU, then the IPU Model if the config has an `ipu` section, then the CPU. It never
    takes Apple's `mps`, on which nothing has run yet."""
    ipu: IpuSettings | None = None
    """Settings for IPUs. Other back ends keep to their batch layout, to rehearse a pod's run."""
    threads: PositiveInt | None = None
    """Compute threads on the CPU. Default: torch's choice."""
    tf32: bool = True
    """On CUDA GPUs since Ampere, run float32 matmuls and convolutions in TensorFloat-32."""
    products: list[Literal["torch", "onednn"]] | None = None
    """The matmul library for float32 linear layers on a CPU; or three, for outputs, input gradients and weight
    gradients. Default: this machine's fastest, measured once."""

    @field_validator("products", mode="before")
    @classmethod
    def _one_or_three(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value
        if isinstance(names, list) and len(names) not in (1, 3):
            raise ValueError("name one library, or three")
        return names
