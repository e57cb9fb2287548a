"""CPUs and CUDA GPUs."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sized

import torch
from torch import Tensor

from freezeframe.backends.base import Arithmetic, Backend, Encoder, Learner, Shape
from freezeframe.backends.precision import autocast, resolve
from freezeframe.backends.settings import MachineSettings, Precision, StepSettings
from freezeframe.backends.torch_learner import TorchLearner
from freezeframe.core.machine import processor_name
from freezeframe.datasets.clips import Batch, EvalClips, TrainingClips
from freezeframe.datasets.loader import load_batches, load_in_pieces
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import unit
from freezeframe.models.losses import Objective


class TorchEncoder(Encoder):
    def __init__(self, network: DualEncoder, batch_size: int, precision: Precision, device: torch.device) -> None:
        self._network, self._batch_size, self._device = network.to(device), batch_size, device
        self.precision = resolve(precision, device, network.architecture.video.width)
        self.clips_per_call, self.texts_per_call = batch_size, 8 * batch_size  # Captions are far cheaper.

    def text(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return unit(self.run(self._network.text, tokens, mask))

    def video(self, frames: Tensor, *sound: Tensor) -> Tensor:
        parts = zip(*(tensor.split(self._batch_size) for tensor in (frames, *sound)))
        return torch.cat([unit(self.run(self._network.video, *part)) for part in parts])

    def run(self, part: Callable[..., Any], *inputs: Tensor) -> Any:
        """Any part of the network on the device, from the host's tensors to one or several on the host."""
        if self._network.training:
            self._network.eval()
        with torch.no_grad(), autocast(self.precision, self._device):
            output = part(*(tensor.to(self._device, non_blocking=True) for tensor in inputs))
        return output.cpu() if isinstance(output, Tensor) else [tensor.cpu() for tensor in output]


class TorchBackend(Backend):
    def __init__(self, name: str, settings: MachineSettings) -> None:
        self.name, self._threads = name, settings.threads
        self.device = torch.device(name, int(os.environ.get("LOCAL_RANK", 0)) if name == "cuda" else None)
        self._ipu = settings.ipu
        self.static_shapes = settings.ipu is not None  # A rehearsal gets the very batches that a pod would.
        if name == "cuda":
            self.description = torch.cuda.get_device_name()
        else:
            self.description = f"{processor_name()}, {self._threads or torch.get_num_threads()} thread(s)"

    @contextmanager
    def session(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads or before)
        try:
            with torch.random.fork_rng(devices=[torch.cuda.current_device()] if self.name == "cuda" else []):
                yield
        finally:
            torch.set_num_threads(before)

    def arithmetic(self, settings: StepSettings) -> Arithmetic:
        return Arithmetic.of(settings, self._ipu)

    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: Shape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        learner = TorchLearner(objective, new, settings, self.arithmetic(settings), self.device)
        if state is not None:
            learner.load_state(state)
        return learner

    def encoder(self, network: DualEncoder, batch_size: int, precision: Precision) -> TorchEncoder:
        return TorchEncoder(network, batch_size, precision, self.device)

    def training_batches(
        self, clips: TrainingClips, draws: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        rows = self.arithmetic(settings).rows_per_call
        if self.static_shapes and rows > settings.batch_size:
            return load_in_pieces(clips, draws, rows, settings.batch_size, workers)
        return load_batches(clips, draws, rows, workers, self.name == "cuda")

    def eval_batches(
        self, clips: EvalClips, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[Batch]]:
        return load_batches(clips, videos, batch_size, workers, self.name == "cuda")
