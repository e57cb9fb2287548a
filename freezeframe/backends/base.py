"""What a back end offers. PopTorch runs a whole update inside one call, so nothing here is finer than that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ContextManager, Iterator, Mapping, Sequence, Sized

import torch
from torch import Tensor

from freezeframe.backends.devices import Device, HostCopy
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.settings import (
    DEFAULT_EMBEDDING_BATCH,
    Capabilities,
    EmbedPrecision,
    IpuSettings,
    StepSettings,
)
from freezeframe.batch import NEGATIVE, Audio, Embeddings, Features, FlatBatch, Text
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.clips import EvalSamples, TrainingSamples
from freezeframe.datasets.loader import worker_count
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.objective import Objective

LOSS_STATE = "loss/"  # The prefix of the loss's own weights in `Learner.state`.


@dataclass(frozen=True)
class BatchLayout:
    """How samples add up to steps (weight updates), and steps to calls of `Learner.train`.

    A call's samples are in the order (steps, accumulation, replicas, micro-batch), which is PopTorch's.
    """

    micro_batch: int
    accumulation: int = 1
    replicas: int = 1
    steps_per_call: int = 1
    grad_cache: bool = False  # Whether one loss spans the accumulated micro-batches.
    on_ipus: bool = False  # Or rehearsing them. The replicas are then `ipu.replicas`, and not processes.

    @classmethod
    def of(cls, settings: StepSettings, ipu: IpuSettings | None, world_size: int = 1) -> BatchLayout:
        size, accumulation, grad_cache = settings.batch_size, settings.accumulation, settings.cache_embeddings
        if ipu is None:
            return cls(size, accumulation, world_size, grad_cache=grad_cache)
        if ipu.replicas % world_size:
            raise ConfigError(f"ipu.replicas={ipu.replicas} cannot be divided among {world_size} processes.")
        if grad_cache and ipu.device_iterations > 1:
            raise ConfigError(
                "GradCache (train.cache_embeddings) needs the host in every step. Set ipu.device_iterations=1."
            )
        return cls(size, accumulation, ipu.replicas, ipu.device_iterations, grad_cache, on_ipus=True)

    @property
    def gathers_negatives(self) -> bool:
        """Whether one loss spans the replicas. IPUs have no all-gather, so there only the host can compute one."""
        return self.grad_cache or not self.on_ipus

    @property
    def samples_per_loss(self) -> int:
        replicas = self.replicas if self.gathers_negatives else 1
        micro_batches = self.accumulation if self.grad_cache else 1
        return self.micro_batch * replicas * micro_batches

    @property
    def samples_per_step(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    @property
    def samples_per_call(self) -> int:
        return self.samples_per_step * self.steps_per_call


@dataclass(frozen=True)
class SampleShape:
    """The size of a sample, which a back end that compiles must know before it sees one."""

    frames: int
    side: int
    tokens: int
    mixup: bool = False
    has_negatives: bool = False

    def example_batch(self, size: int) -> FlatBatch:
        batch = {
            "frames": torch.zeros(size, self.frames, 3, self.side, self.side, dtype=torch.uint8),
            "input_ids": torch.ones(size, self.tokens, dtype=torch.int32),
            "attention_mask": torch.ones(size, self.tokens, dtype=torch.int32),
            "video_id": torch.zeros(size, dtype=torch.int32),
            "caption_id": torch.zeros(size, dtype=torch.int32),
            "span": torch.zeros(size, 3, dtype=torch.int32),
        }
        if self.has_negatives:
            batch.update({NEGATIVE + key: batch[key].clone() for key in ("input_ids", "attention_mask", "caption_id")})
        if self.mixup:
            batch.update(mix_partner=torch.zeros(size, dtype=torch.int32), mix_weight=torch.ones(size))
        return batch


class Losses:
    """A call's mean `loss`, and each term as `loss/NAME`. A GPU may still be computing them."""

    def __init__(self, term_names: Sequence[str], values: HostCopy) -> None:
        """`values` has the total, followed by its terms."""
        self._names = ["loss", *(f"loss/{name}" for name in term_names)]
        self._values = values

    def are_ready(self) -> bool:
        return self._values.is_ready()

    def wait(self) -> dict[str, float]:
        return dict(zip(self._names, self._values.wait().tolist()))


class Learner(ABC):
    """An objective and its optimizer, on a device."""

    precision: str
    matmul_library = "the device's"

    @abstractmethod
    def train(self, batch: FlatBatch, seed: int, lr_factor: float) -> Losses:
        """Trains on one call's samples at `lr_factor` times the peak learning rates. `seed` fixes dropout.

        It may return before the device has finished. If the loss is not finite, the weights are spoilt.
        """

    def sync(self) -> None:  # noqa: B027
        """Brings the host's network up to date."""

    def pause(self) -> None:  # noqa: B027
        """Does `sync`, and frees the device for an encoder until the next `train`."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, except for the network's weights. Call `sync` first."""

    def close(self) -> None:  # noqa: B027
        """Releases the device for good."""


class Encoder(ABC):
    """A network on a device, for inference. Its inputs and outputs are on the host, and may have any batch size."""

    precision: str
    matmul_library = "the device's"
    # The batch sizes at which it is efficient.
    clips_per_call: int
    texts_per_call: int

    def compile_text(self, tokens: int) -> None:  # noqa: B027
        """Compiles now what the first call of `encode_text` would."""

    def compile_video(self, frames: int) -> None:  # noqa: B027
        """Compiles now what the first call of `encode_video` would."""

    @abstractmethod
    def encode_text(self, text: Text | Features, with_tokens: bool = False) -> Embeddings: ...

    @abstractmethod
    def encode_video(
        self, video: Tensor | Features, audio: Audio | None = None, with_tokens: bool = False
    ) -> Embeddings: ...

    def pause(self) -> None:  # noqa: B027
        """Frees the device. The next call takes up whatever weights the network then has."""

    def close(self) -> None:  # noqa: B027
        """Releases the device for good."""


class Backend(ABC):
    name: str
    description: str
    reason: str  # Why `backend=auto` chose it; empty if it was named.
    capabilities: Capabilities
    device: Device  # Where torch's own work runs.
    distributed: DistributedContext
    optimizer_format = "torch"

    def summary(self) -> str:
        return f"{self.name} ({self.description})" + (f", because {self.reason}" if self.reason else "")

    @abstractmethod
    def session(self) -> ContextManager[None]:
        """Wraps all work. It applies `threads`, and afterwards restores that and torch's random state."""

    @abstractmethod
    def batch_layout(self, settings: StepSettings) -> BatchLayout: ...

    def require_fit(self, objective: Objective, settings: StepSettings, shape: SampleShape) -> None:  # noqa: B027
        """Refuses a model that is too large to train here, before anything is compiled."""

    @property
    def runs_on_host(self) -> bool:
        """Whether the model runs on the cores that also load its data."""
        return self.name in ("cpu", "ipu-model")

    def loader_workers(self, setting: int | None) -> int:
        """What `data.workers` means here."""
        return worker_count(setting, feeds_accelerator=not self.runs_on_host)

    def embedding_batch_size(self, setting: int | None, frames: int) -> int:
        """What `eval.batch_size` means here, for clips of so many frames."""
        return setting or max(DEFAULT_EMBEDDING_BATCH, self.device.frames_per_batch // frames)

    def matmul_gflops(self, precision: str) -> float | None:
        """The device's rate in one large matmul, if that can be measured."""
        return self.device.matmul_gflops(precision)

    @abstractmethod
    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: SampleShape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        """`new` names the network's parameters that train at `lr_new`. `state` comes from `Learner.state`."""

    @abstractmethod
    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> Encoder: ...

    @abstractmethod
    def training_batches(
        self, samples: TrainingSamples, keys: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        """This process's samples for each call of `Learner.train`. A batch's memory may be reused for the next."""

    @abstractmethod
    def eval_batches(
        self, samples: EvalSamples, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        """Batches that hold each of `videos` once, for an encoder of this `batch_size`. The last may be short."""


def parameter_groups(objective: Objective, new: frozenset[str], settings: StepSettings) -> list[dict[str, Any]]:
    """An optimizer's groups, by peak learning rate and weight decay."""
    no_decay = objective.network.no_weight_decay()
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in objective.trainable_parameters():
        is_new = name in new or name.startswith(("logit_", "loss."))
        lr = settings.lr_new if is_new and settings.lr_new is not None else settings.lr
        decay = 0.0 if parameter.ndim < 2 or name in no_decay else settings.weight_decay
        groups.setdefault((lr, decay), []).append(parameter)
    if not groups:
        raise ConfigError("Every weight is frozen, so there is nothing to train.")
    return [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]


def with_prefix(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in state.items()}


def under_prefix(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the entries that `with_prefix` made, under their first names."""
    return {name[len(prefix) :]: value.clone() for name, value in state.items() if name.startswith(prefix)}
