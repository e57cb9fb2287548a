"""What a back end offers. PopTorch runs a whole update inside one call, so nothing here is finer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ContextManager, Iterator, Mapping, Sized

from torch import Tensor

from freezeframe.backends.settings import Precision, StepSettings
from freezeframe.datasets.clips import Batch, EvalClips, TrainingClips
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.losses import Objective

# The tensors of a batch that `Objective` takes, in its order.
INPUTS = ("video", "tokens", "mask", "video_id", "caption_id")


@dataclass(frozen=True)
class Arithmetic:
    """How rows add up to steps (weight updates) and calls."""

    micro_batch: int
    accumulation: int = 1
    replicas: int = 1
    steps_per_call: int = 1

    @property
    def rows_per_step(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    @property
    def rows_per_call(self) -> int:
        return self.rows_per_step * self.steps_per_call


class Learner(ABC):
    """An objective and its optimizer, on a device."""

    precision: str

    @abstractmethod
    def train(self, batch: Batch, seed: int, rate: float) -> float:
        """Trains on one call's rows at `rate` times the peak learning rates, and gives the mean loss.

        `seed` fixes dropout. After a result that is not finite, the weights must not be used.
        """

    @abstractmethod
    def pause(self) -> None:
        """Brings the host's network up to date and frees the device for an encoder, until the next `train`."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """All but the weights that the next step depends on. Call `pause` first."""

    def close(self) -> None:  # noqa: B027
        """Gives up the device for good."""


class Encoder(ABC):
    """A network on a device, for embedding. Results are float32 unit rows on the host."""

    precision: str

    @abstractmethod
    def text(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """(B, L) twice -> (B, E), for any B."""

    @abstractmethod
    def video(self, frames: Tensor) -> Tensor:
        """uint8 (B, T, 3, S, S) -> (B, E), for any B."""

    def pause(self) -> None:  # noqa: B027
        """Frees the device. The next call takes up whatever weights the network then has."""

    def close(self) -> None:  # noqa: B027
        """Gives up the device for good."""


class Backend(ABC):
    name: str
    description: str
    # If true, every batch must have one shape: text is padded to its limit, and pictures are repeated.
    static_shapes = False

    @abstractmethod
    def session(self) -> ContextManager[None]:
        """Applies process-wide settings, and puts them back afterwards."""

    @abstractmethod
    def arithmetic(self, settings: StepSettings) -> Arithmetic: ...

    @abstractmethod
    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        """`new` names the network's parameters that get `lr_new`; `state` comes from `Learner.state`."""

    @abstractmethod
    def encoder(self, network: DualEncoder, batch_size: int, precision: Precision) -> Encoder: ...

    @abstractmethod
    def training_batches(
        self, clips: TrainingClips, draws: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        """Batches of one call's rows."""

    @abstractmethod
    def eval_batches(
        self, clips: EvalClips, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        """Batches that hold each of `videos` once; the last may be short."""
