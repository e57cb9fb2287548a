"""The back end for CPUs and GPUs, and its encoder."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sized

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from freezeframe.backends import cpu_kernels
from freezeframe.backends.base import Backend, BatchLayout, Encoder, Learner, SampleShape
from freezeframe.backends.devices import Device
from freezeframe.backends.distributed import DistributedContext, has_torchrun_peers
from freezeframe.backends.quantization import Int8Linear
from freezeframe.backends.settings import Capabilities, EmbedPrecision, MachineSettings, StepSettings
from freezeframe.backends.torch_learner import TorchLearner
from freezeframe.batch import (
    Audio,
    Embeddings,
    Features,
    FlatBatch,
    Text,
    batch_size_of,
    concatenate,
    map_tensors,
    select,
)
from freezeframe.core.errors import ConfigError, OutOfMemoryError
from freezeframe.core.host import has_bf16
from freezeframe.datasets.clips import EvalSamples, TrainingSamples
from freezeframe.datasets.loader import load_batches, load_in_pieces
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import Kernels
from freezeframe.models.objective import Objective

_MERGED_TOKENS = 0.55  # Under `eval.precision=fast`. It saves a quarter of the arithmetic.


class TorchEncoder(Encoder):
    def __init__(self, network: DualEncoder, batch_size: int, device: Device, precision: str, kernels: Kernels) -> None:
        self._network = network.to(device.torch_device)
        self._device = device
        self._kernels = kernels
        self._arithmetic = precision
        self.precision = "fast" if kernels.merged_tokens else precision
        self.matmul_library = cpu_kernels.describe(kernels)
        self.clips_per_call = batch_size
        self.texts_per_call = 8 * batch_size  # Captions are far cheaper.

    def encode_text(self, text: Text | Features, with_tokens: bool = False) -> Embeddings:
        return self.run(self._network.encode_text, text, with_tokens)

    def encode_video(
        self, video: Tensor | Features, audio: Audio | None = None, with_tokens: bool = False
    ) -> Embeddings:
        batches = []
        for start in range(0, batch_size_of(video), self.clips_per_call):
            clips = slice(start, start + self.clips_per_call)
            batches.append(
                self.run(self._network.encode_video, select(video, clips), select(audio, clips), with_tokens)
            )
        return concatenate(batches)

    def run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls any part of the network on the device, with arguments from the host and a result on the host."""
        self._network.eval()
        with torch.no_grad(), self._device.autocast(self._arithmetic), self._kernels.applied_to(self._network):
            output = method(*map(self._device.upload, arguments))
        return map_tensors(Tensor.cpu, output)

    def pause(self) -> None:
        if isinstance(self._kernels.linear, Int8Linear):
            self._kernels.linear.clear_cache()


class TorchBackend(Backend):
    def __init__(self, device: Device, settings: MachineSettings, use_torchrun: bool = False, reason: str = "") -> None:
        self._settings = settings
        self.name = device.name
        self.device = device
        self.reason = reason
        # With an `ipu` section it rehearses a pod's run, and so gets the very batches that the pod would.
        self.capabilities = Capabilities(static_shapes=settings.ipu is not None)
        self.distributed = device.init_distributed() if use_torchrun and has_torchrun_peers() else DistributedContext()
        self.description = device.describe(settings.threads)
        if self.distributed.world_size > 1:
            self.description += f", {self.distributed.world_size} processes"

    @contextmanager
    def session(self) -> Iterator[None]:
        threads = self._settings.threads
        with ExitStack() as stack:
            stack.enter_context(self.device.fork_rng())
            stack.enter_context(self.device.float32_matmuls(self._settings.tf32))
            if threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
                stack.enter_context(threadpool_limits(threads, "blas"))  # NumPy has threads of its own.
            try:
                yield
            except RuntimeError as error:
                if not any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
                    raise
                raise OutOfMemoryError(
                    f"Out of memory on {self.description}. Lower train.batch_size or eval.batch_size, take fewer or "
                    "smaller frames, or set train.recompute=true."
                ) from error

    def batch_layout(self, settings: StepSettings) -> BatchLayout:
        return BatchLayout.of(settings, self._settings.ipu, self.distributed.world_size)

    def learner(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: SampleShape,
        state: Mapping[str, Tensor] | None = None,
    ) -> Learner:
        precision, kernels = self._precision_and_kernels(objective.network, settings.precision, training=True)
        if settings.compile:  # The compiler chooses its own matmuls.
            kernels = Kernels()
        if settings.recompute:
            kernels = replace(kernels, run_block=partial(checkpoint, use_reentrant=False))
        learner = TorchLearner(objective, new, settings, self, precision, kernels)
        if state is not None:
            learner.load_state(state)
        return learner

    def encoder(self, network: DualEncoder, batch_size: int, precision: EmbedPrecision) -> TorchEncoder:
        is_fast = precision == "fast"
        with self.session():  # Kernels are chosen at the number of threads that they will run with.
            wanted = self.device.fastest_precision if is_fast else precision
            resolved, kernels = self._precision_and_kernels(network, wanted, training=False)
        if is_fast:
            if isinstance(kernels.linear, Int8Linear) and has_bf16():
                resolved, kernels = "bf16", cpu_kernels.with_bf16_between(kernels)
            kernels = replace(kernels, merged_tokens=_MERGED_TOKENS)
        return TorchEncoder(network, batch_size, self.device, resolved, kernels)

    def _precision_and_kernels(self, network: DualEncoder, wanted: str, training: bool) -> tuple[str, Kernels]:
        if wanted == "int8" and network.video.is_external:
            raise ConfigError("eval.precision=int8 and fast are for our own backbones. Use auto with this model.")
        width = network.architecture.video.width
        precision = self.device.resolve_precision(wanted, width)
        return precision, self.device.kernels(precision, width, self._settings.products, training)

    def training_batches(
        self, samples: TrainingSamples, keys: Sized, settings: StepSettings, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        size = self.batch_layout(settings).samples_per_call // self.distributed.world_size
        if self.capabilities.static_shapes and size > settings.batch_size:
            return load_in_pieces(samples, keys, size, settings.batch_size, workers)
        return load_batches(samples, keys, size, workers, self.device.pins_memory)

    def eval_batches(
        self, samples: EvalSamples, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        return load_batches(samples, videos, batch_size, workers, self.device.pins_memory)
