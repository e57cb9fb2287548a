"""CPUs and CUDA GPUs."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sized

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from freezeframe.backends import tuning
from freezeframe.backends.base import Backend, BatchLayout, Encoder, Learner, Shape
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.int8 import Int8Products
from freezeframe.backends.precision import autocast, resolve
from freezeframe.backends.settings import EmbedPrecision, MachineSettings, StepSettings
from freezeframe.backends.torch_learner import TorchLearner
from freezeframe.backends.torchrun import join_team, local_rank
from freezeframe.core.errors import DeviceError
from freezeframe.core.host import kept_heap, processor_name
from freezeframe.datasets.clips import Batch, TrainingClips
from freezeframe.datasets.loader import load_batches, load_in_pieces
from freezeframe.datasets.views import Views
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import unit
from freezeframe.models.objective import Objective


class TorchEncoder(Encoder):
    def __init__(
        self,
        network: DualEncoder,
        batch_size: int,
        precision: EmbedPrecision,
        device: torch.device,
        products: list[str] | None,
    ) -> None:
        self._network, self._batch_size, self._device = network.to(device), batch_size, device
        self.precision = resolve(precision, device, network.architecture.video.width)
        self._kernels = tuning.kernels_for(device, self.precision, network.architecture.video.width, products)
        self.products = tuning.describe(self._kernels)
        self.clips_per_call, self.texts_per_call = batch_size, 8 * batch_size  # Captions are far cheaper.

    def text(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return unit(self.run(self._network.text, tokens, mask))

    def video(self, frames: Tensor, *sound: Tensor) -> Tensor:
        parts = zip(*(tensor.split(self._batch_size) for tensor in (frames, *sound)))
        return torch.cat([unit(self.run(self._network.video, *part)) for part in parts])

    def captions(self, tokens: Tensor, mask: Tensor, *words: Tensor) -> Tensor:
        """As `text`, but with the reranker's parts: (B, 1 + L, E)."""
        network = self._network
        return self.run(lambda *given: network.captions(network.read(*given), given[1]), tokens, mask, *words)

    def clips(self, inputs: list[Tensor], sounds: list[Tensor]) -> Tensor:
        """As `video`, from its frames or stored `video` and `patches`, but with the reranker's parts: (B, 1 + N, E)."""

        def embed(*given: Tensor) -> Tensor:
            return self._network.clips(self._network.watch(*given[: len(inputs)]), *given[len(inputs) :])

        parts = zip(*(tensor.split(self._batch_size) for tensor in (*inputs, *sounds)))
        return torch.cat([self.run(embed, *part) for part in parts])

    def run(self, part: Callable[..., Any], *inputs: Tensor) -> Any:
        """Any part of the network on the device, from the host's tensors to one or several on the host."""
        self._network.eval()
        self._kernels.apply(self._network)  # A learner may have applied its own.
        with torch.no_grad(), autocast(self.precision, self._device):
            output = part(*(tensor.to(self._device, non_blocking=True) for tensor in inputs))
        return output.cpu() if isinstance(output, Tensor) else [tensor.cpu() for tensor in output]

    def pause(self) -> None:
        if isinstance(self._kernels.linear, Int8Products):
            self._kernels.linear.forget()


class TorchBackend(Backend):
    def __init__(self, name: str, settings: MachineSettings, use_torchrun: bool = False) -> None:
        """With `use_torchrun`, it joins the other processes of `torchrun`, if there are any."""
        self.name, self._threads = name, settings.threads
        self.device = torch.device(f"cuda:{local_rank()}" if name == "cuda" else name)
        self.distributed = join_team(name == "cuda") if use_torchrun else DistributedContext()
        self._ipu = settings.ipu
        self._products = [str(name) for name in settings.products] if settings.products else None
        self.static_shapes = settings.ipu is not None  # A rehearsal gets the very batches that a pod would.
        if name == "cuda":
            self.description = torch.cuda.get_device_name()
        else:
            self.description = f"{processor_name()}, {self._threads or torch.get_num_threads()} thread(s)"
        self.description += f", {self.distributed.world_size} processes" if self.distributed.world_size > 1 else ""

    @contextmanager
    def session(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads or before)
        blas = threadpool_limits(self._threads, "blas") if self._threads else nullcontext()  # NumPy's own threads.
        try:
            with blas, torch.random.fork_rng(devices=[self.device] if self.name == "cuda" else []), kept_heap():
                yield
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
                raise
            raise DeviceError(
                f"Out of memory on {self.description}. Lower train.batch_size or eval.batch_size, take fewer or "
                "smaller frames, or set train.recompute=true."
            ) from error
        finally:
            torch.set_num_threads(before)

    def arithmetic(self, settings: StepSettings) -> BatchLayout:
        return BatchLayout.of(settings, self._ipu, self.distributed.world_size)

    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: Shape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        learner = TorchLearner(
            objective, new, settings, self.arithmetic(settings), self.distributed, self.device, self._products
        )
        if state is not None:
            learner.load_state(state)
        return learner

    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> TorchEncoder:
        with self.session():  # Products are chosen at the thread count that they will run with.
            return TorchEncoder(network, batch_size, precision, self.device, self._products)

    def training_batches(
        self, clips: TrainingClips, draws: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        rows = self.arithmetic(settings).rows_per_call // self.distributed.world_size
        if self.static_shapes and rows > settings.batch_size:
            return load_in_pieces(clips, draws, rows, settings.batch_size, workers)
        return load_batches(clips, draws, rows, workers, self.name == "cuda")

    def eval_batches(
        self, clips: Views, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        return load_batches(clips, videos, batch_size, workers, self.name == "cuda")
