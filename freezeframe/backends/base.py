"""What a back end offers: a device, this process's place among others, a runtime, and a loader that feeds it."""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ContextManager, Iterator, Sized

import torch
from threadpoolctl import threadpool_limits

from freezeframe.backends.devices import Device
from freezeframe.backends.distributed import DistributedContext, has_torchrun_peers
from freezeframe.backends.fastest_runtime import fastest_runtime
from freezeframe.backends.runtime import Runtime, RuntimeOptions, runtimes
from freezeframe.backends.settings import DEFAULT_EMBEDDING_BATCH, Capabilities, MachineSettings
from freezeframe.batch import NEGATIVE, FlatBatch
from freezeframe.core.errors import OutOfMemoryError
from freezeframe.datasets.loader import Samples, load_batches, worker_count
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.torch_internals import is_out_of_memory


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


class Backend:
    """That of CPUs and GPUs. The one for IPUs overrides what differs."""

    own_runtime = "torch"  # The one that follows a model's weights as it trains.

    def __init__(self, device: Device, settings: MachineSettings, use_torchrun: bool = False, reason: str = "") -> None:
        self.settings = settings
        self.name = device.name
        self.device = device  # Where torch's own work runs.
        self.reason = reason  # Why `backend=auto` chose it; empty if it was named.
        # With an `ipu` section it rehearses a pod's run, and so gets the very batches that the pod would.
        self.capabilities = Capabilities(static_shapes=settings.ipu is not None)
        self.distributed = device.init_distributed() if use_torchrun and has_torchrun_peers() else DistributedContext()
        self.description = device.describe(settings.threads)
        if self.distributed.world_size > 1:
            self.description += f", {self.distributed.world_size} processes"

    @contextmanager
    def session(self) -> Iterator[None]:
        """Wraps all work. It applies `threads`, and afterwards restores that and torch's random state."""
        threads = self.settings.threads
        with ExitStack() as stack:
            stack.enter_context(self.device.fork_rng())
            stack.enter_context(self.device.float32_matmuls(self.settings.tf32))
            if threads:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(threads)
                stack.enter_context(threadpool_limits(threads, "blas"))  # NumPy has threads of its own.
            try:
                yield
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise OutOfMemoryError(
                    f"Out of memory on {self.description}. Lower train.batch_size or eval.batch_size, take fewer or "
                    "smaller frames, or set train.recompute=true."
                ) from error

    def alone(self) -> Backend:
        """The same device, for work that this process neither divides nor shares with the others."""
        other = copy.copy(self)
        other.distributed = DistributedContext()
        return other

    def summary(self) -> str:
        return f"{self.name} ({self.description})" + (f", because {self.reason}" if self.reason else "")

    @property
    def runs_on_host(self) -> bool:
        """Whether the model runs on the cores that also load its data."""
        return self.name in ("cpu", "ipu-model")

    def loader_workers(self, setting: int | None) -> int:
        """What `data.workers` means here."""
        return worker_count(setting, feeds_accelerator=not self.runs_on_host)

    def embedding_batch_size(self, setting: int | None, frames: int) -> int:
        """What `eval.batch_size` means here, for clips of so many frames."""
        if setting or self.capabilities.static_shapes:
            return setting or DEFAULT_EMBEDDING_BATCH
        clips = max(1, self.device.frames_per_batch // frames)
        return min(clips, DEFAULT_EMBEDDING_BATCH) if self.runs_on_host else max(clips, DEFAULT_EMBEDDING_BATCH)

    def runtime(self, network: DualEncoder, options: RuntimeOptions) -> Runtime:
        with self.session():  # Kernels are chosen at the number of threads that they will run with.
            if options.name is None:
                return fastest_runtime(network, options, self.device)
            return runtimes[options.name](network, options, self.device)

    def eval_batches(
        self, samples: Samples, videos: Sized, batch_size: int, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        """Batches that hold each of `videos` once, for a runtime of this `batch_size`. The last may be short."""
        return load_batches(samples, videos, batch_size, workers, self.device.pins_memory)
