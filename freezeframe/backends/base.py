"""What a back end offers. PopTorch runs a whole update inside one call, so nothing here is finer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ContextManager, Iterator, Mapping, Sized

import torch
from torch import Tensor

from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.backends.settings import EmbedPrecision, StepSettings
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.clips import Batch, TrainingClips
from freezeframe.datasets.views import Views
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.objective import Objective

# The tensors of every batch that `Objective` takes.
INPUTS = ("video", "tokens", "mask", "video_id", "caption_id")
# A model that hears also takes the first two, and a reranker may take the others from a store. For torch only.
STORED = ("sound", "heard", "patches", "words")


@dataclass(frozen=True)
class BatchLayout:
    """How rows add up to steps (weight updates) and calls."""

    micro_batch: int
    accumulation: int = 1
    replicas: int = 1
    steps_per_call: int = 1
    gathered: bool = False  # One loss over the replicas' micro-batches.
    cached: bool = False  # One loss over the accumulated ones.

    @classmethod
    def of(cls, settings: StepSettings, ipu: IpuSettings | None, processes: int = 1) -> BatchLayout:
        """Rows are laid out as (steps, accumulation, replicas, micro-batch), which is PopTorch's order."""
        if ipu is None:
            return cls(settings.batch_size, settings.accumulation, processes, 1, True, settings.cache_embeddings)
        if ipu.replicas % processes:
            raise ConfigError(f"ipu.replicas={ipu.replicas} cannot be divided among {processes} processes.")
        return cls(settings.batch_size, settings.accumulation, ipu.replicas, ipu.device_iterations)

    @property
    def rows_per_loss(self) -> int:
        return self.micro_batch * (self.replicas if self.gathered else 1) * (self.accumulation if self.cached else 1)

    @property
    def rows_per_step(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    @property
    def rows_per_call(self) -> int:
        return self.rows_per_step * self.steps_per_call


@dataclass(frozen=True)
class Shape:
    """The size of a sample, which a compiling back end must know before it sees one."""

    frames: int
    side: int
    tokens: int

    def blank(self, rows: int) -> Batch:
        """The `INPUTS` and `MIX` of a batch."""
        return {
            "video": torch.zeros(rows, self.frames, 3, self.side, self.side, dtype=torch.uint8),
            **{name: torch.ones(rows, self.tokens, dtype=torch.int32) for name in ("tokens", "mask")},
            **{name: torch.zeros(rows, dtype=torch.int32) for name in ("video_id", "caption_id", "partner")},
            "weight": torch.ones(rows),
        }


class Learner(ABC):
    """An objective and its optimizer, on a device."""

    precision: str
    products = "the device's"  # What multiplies.

    @abstractmethod
    def train(self, batch: Batch, seed: int, rate: float) -> float:
        """Trains on one call's rows at `rate` times the peak learning rates, and gives the mean loss.

        `seed` fixes dropout. After a result that is not finite, the weights must not be used.
        """

    def sync(self) -> None:  # noqa: B027
        """Brings the host's network up to date."""

    def pause(self) -> None:  # noqa: B027
        """Does `sync`, and frees the device for an encoder until the next `train`."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All but the weights that the next step depends on. Call `sync` first."""

    def close(self) -> None:  # noqa: B027
        """Gives up the device for good."""


class Encoder(ABC):
    """A network on a device, for embedding. Results are float32 unit rows on the host."""

    precision: str
    products = "the device's"
    # How many to hand over at once. Any number works.
    clips_per_call: int
    texts_per_call: int

    def prepare(self, tower: str, shape: Shape) -> None:  # noqa: B027
        """Compiles now what the first call to `text` or `video` would have."""

    @abstractmethod
    def text(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """(B, L) twice -> (B, E), for any B."""

    @abstractmethod
    def video(self, frames: Tensor, *sound: Tensor) -> Tensor:
        """uint8 (B, T, 3, S, S), and for a model that hears, its `sound` and `heard` -> (B, E), for any B."""

    def pause(self) -> None:  # noqa: B027
        """Frees the device. The next call takes up whatever weights the network then has."""

    def close(self) -> None:  # noqa: B027
        """Gives up the device for good."""


class Backend(ABC):
    name: str
    description: str
    reason = ""  # Why `auto` chose it.
    device = torch.device("cpu")  # Where torch's own work runs.
    distributed = DistributedContext()
    optimizer_format = "torch"
    compile_only = False
    # If true, every batch must have one shape: text is padded to its limit, and pictures are repeated.
    static_shapes = False
    takes_vectors = True

    def summary(self) -> str:
        return f"{self.name} ({self.description})" + (f", because {self.reason}" if self.reason else "")

    @abstractmethod
    def session(self) -> ContextManager[None]:
        """Applies process-wide settings, and puts them back afterwards."""

    @abstractmethod
    def arithmetic(self, settings: StepSettings) -> BatchLayout: ...

    def require_room(self, network: DualEncoder, settings: StepSettings, shape: Shape) -> None:  # noqa: B027
        """Refuses, before anything is compiled, a model that cannot train here."""

    @abstractmethod
    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: Shape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        """`new` names the network's parameters that get `lr_new`; `state` comes from `Learner.state`."""

    @abstractmethod
    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> Encoder: ...

    @abstractmethod
    def training_batches(
        self, clips: TrainingClips, draws: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        """Batches of this process's rows of one call. A batch's memory may be reused for the next."""

    @abstractmethod
    def eval_batches(
        self, clips: Views, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        """Batches that hold each of `videos` once, for an encoder of this `batch_size`; the last may be short."""
