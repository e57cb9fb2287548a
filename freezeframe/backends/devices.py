"""All that differs between torch's devices. Another kind of device is one more class in `DEVICES`."""

from __future__ import annotations

import resource
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, ContextManager, Iterator, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.backends import cpu_kernels, matmul
from freezeframe.backends.distributed import DistributedContext, init_distributed, local_rank
from freezeframe.batch import Tensors, map_tensors
from freezeframe.core.console import warn_once
from freezeframe.core.errors import ConfigError
from freezeframe.core.host import has_bf16, processor_name
from freezeframe.models.layers import Kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class HostCopy(NamedTuple):
    """A tensor on the host, which a device may still be filling."""

    tensor: Tensor
    event: Any = None  # It follows the copy in the device's stream.

    def is_ready(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> Tensor:
        if self.event is not None:
            self.event.synchronize()
        return self.tensor


class Device:
    """The CPU. Other devices override what differs."""

    name = "cpu"
    needs = ""  # What to check if it is not available.
    pins_memory = False
    has_fused_adamw = torch.__version__ >= "2.4"
    fastest_precision = "int8"  # That of `eval.precision=fast`.
    reuses_patches = True  # Under `fast`. Its shapes follow the footage, so an accelerator would wait for the host.
    frames_per_batch = 32  # Of an embedding batch. More no longer fit in the cache, and are slower.

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")

    @staticmethod
    def is_available() -> bool:
        return True

    def describe(self, threads: int | None) -> str:
        return f"{processor_name()}, {threads or torch.get_num_threads()} thread(s)"

    def init_distributed(self) -> DistributedContext:
        return init_distributed("gloo")

    def fork_rng(self) -> ContextManager[None]:
        return torch.random.fork_rng(devices=[])

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def upload(self, value: Tensors) -> Tensors:
        """The tensors of `value`, on this device."""
        return map_tensors(lambda tensor: tensor.to(self.torch_device), value)

    def download(self, tensor: Tensor) -> HostCopy:
        return HostCopy(tensor.cpu())

    def synchronize(self) -> None:
        """Waits for all the work that it has been given."""

    def float32_matmuls(self, tf32: bool) -> ContextManager[None]:
        """Applies the `tf32` setting."""
        return nullcontext()

    def resolve_precision(self, wanted: str, width: int) -> str:
        """What a precision setting means here, for a model of that hidden size."""
        if wanted == "fp16":
            raise ConfigError("fp16 needs a GPU. On a CPU, set the precision to bf16, fp32 or auto.")
        if wanted == "bf16" and not has_bf16():
            warn_once("This processor has no bfloat16 instructions, so bf16 is slower than fp32. Set auto or fp32.")
        if wanted == "auto":
            return "bf16" if has_bf16() and width >= cpu_kernels.WIDE and torch.__version__ >= "2.4" else "fp32"
        return wanted

    def fastest_for_training(self) -> str:
        """The precision of `train.precision=fast`. Under int8, weight gradients would miss the bfloat16 units."""
        return "auto" if has_bf16() else "int8"

    def autocast(self, precision: str) -> ContextManager[object]:
        if precision in ("fp32", "int8"):
            return nullcontext()
        return torch.autocast(self.torch_device.type, DTYPES[precision])

    def kernels(self, precision: str, width: int, libraries: Sequence[str] | None, training: bool) -> Kernels:
        """`libraries` is the `products` setting."""
        if precision == "int8":
            return cpu_kernels.int8_kernels(width, libraries, training)
        return cpu_kernels.float32_kernels(width, libraries, training) if precision == "fp32" else Kernels()

    def matmul_gflops(self, precision: str) -> float:
        """The rate of one large matmul, in the fastest library. For int8, that is still float32's."""
        return matmul.matmul_gflops(DTYPES.get(precision, torch.float32))

    def peak_memory_mb(self) -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class Accelerator(Device):
    """A device that works apart from the host, and has its own matmuls."""

    frames_per_batch = 256
    reuses_patches = False
    fastest_precision = "auto"

    def fastest_for_training(self) -> str:
        return "auto"

    def kernels(self, precision: str, width: int, libraries: Sequence[str] | None, training: bool) -> Kernels:
        return Kernels()

    def matmul_gflops(self, precision: str, side: int = 8192, repeats: int = 10) -> float:
        """The matrices are far larger than a model's, as they must be to reach a GPU's full rate."""
        x, weight = torch.randn(2, side, side, dtype=DTYPES[precision], device=self.torch_device)
        for _ in range(2):  # The first round warms up.
            self.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                F.linear(x, weight)
            self.synchronize()
        return 2e-9 * side**3 * repeats / (time.perf_counter() - start)


class Cuda(Accelerator):
    name = "cuda"
    needs = "Check the driver"
    pins_memory = True
    has_fused_adamw = True

    def __init__(self) -> None:
        if 0 < torch.cuda.device_count() <= local_rank():
            raise ConfigError(
                f"This machine has {torch.cuda.device_count()} GPU(s). Lower torchrun's --nproc-per-node."
            )
        self.torch_device = torch.device("cuda", local_rank())

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    def describe(self, threads: int | None) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def init_distributed(self) -> DistributedContext:
        torch.cuda.set_device(self.torch_device)
        return init_distributed("nccl")

    def fork_rng(self) -> ContextManager[None]:
        return torch.random.fork_rng(devices=[self.torch_device])

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)
        with torch.cuda.device(self.torch_device):
            torch.cuda.manual_seed(seed)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device)

    def upload(self, value: Tensors) -> Tensors:
        """The host runs ahead of the GPU, so on a stream of its own this overlaps the step before."""
        compute_stream = torch.cuda.current_stream(self.torch_device)

        def copy(tensor: Tensor) -> Tensor:
            if tensor.is_cuda:
                return tensor
            on_device = tensor.to(self.torch_device, non_blocking=True)
            on_device.record_stream(compute_stream)  # Otherwise the next copy could reuse its memory too soon.
            return on_device

        with torch.cuda.stream(self._copy_stream):
            uploaded = map_tensors(copy, value)
        compute_stream.wait_stream(self._copy_stream)
        return uploaded

    def download(self, tensor: Tensor) -> HostCopy:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        return HostCopy(pinned, torch.cuda.current_stream(self.torch_device).record_event())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    @contextmanager
    def float32_matmuls(self, tf32: bool) -> Iterator[None]:
        matmuls, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmuls.allow_tf32, convolutions.allow_tf32
        matmuls.allow_tf32 = convolutions.allow_tf32 = tf32
        try:
            yield
        finally:
            matmuls.allow_tf32, convolutions.allow_tf32 = before

    def resolve_precision(self, wanted: str, width: int) -> str:
        has_bfloat16 = torch.cuda.get_device_capability(self.torch_device)[0] >= 8
        if wanted == "int8":
            raise ConfigError("int8 is for CPUs. Set another precision.")
        if wanted == "bf16" and not has_bfloat16:
            raise ConfigError("This GPU has no bfloat16. Set the precision to fp16 or auto.")
        if wanted == "auto":
            return "bf16" if has_bfloat16 else "fp16"
        return wanted

    def peak_memory_mb(self) -> float:
        return torch.cuda.max_memory_allocated(self.torch_device) / 1e6


class Mps(Accelerator):
    """Apple's GPUs, through Metal Performance Shaders."""

    name = "mps"
    needs = "Use Apple silicon with torch 2.5 or later"
    has_fused_adamw = False
    frames_per_batch = 64  # It shares a laptop's memory.

    def __init__(self) -> None:
        self.torch_device = torch.device("mps")

    @staticmethod
    def is_available() -> bool:
        return torch.__version__ >= "2.5" and torch.backends.mps.is_available()

    def describe(self, threads: int | None) -> str:
        return "Apple's GPU, on which freezeframe has not yet been run; check it with `freezeframe doctor`"

    def init_distributed(self) -> DistributedContext:
        raise ConfigError("backend=mps runs in one process. Start it without torchrun.")

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        state = torch.mps.get_rng_state()
        try:
            with super().fork_rng():
                yield
        finally:
            torch.mps.set_rng_state(state)

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)
        torch.mps.manual_seed(seed)

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def resolve_precision(self, wanted: str, width: int) -> str:
        if wanted not in ("auto", "fp32", "bf16"):
            raise ConfigError(f"backend=mps has no {wanted}. Set the precision to fp32 or bf16.")
        return "fp32" if wanted == "auto" else wanted

    def peak_memory_mb(self) -> float:
        """Metal reports no peak, but torch keeps most of what it has allocated."""
        return torch.mps.driver_allocated_memory() / 1e6


# In order of preference. There is always a CPU, so what follows it must be named.
DEVICES: dict[str, type[Device]] = {"cuda": Cuda, "cpu": Device, "mps": Mps}
