"""All that differs between torch's devices. Another kind of device is one more class in `DEVICES`."""

from __future__ import annotations

import resource
import sys
import time
from contextlib import nullcontext
from typing import ContextManager, Sequence

import torch
import torch.nn.functional as F

from freezeframe.backends import matmul
from freezeframe.backends.distributed import DistributedContext, init_distributed, local_rank
from freezeframe.core.errors import ConfigError
from freezeframe.core.host import has_bf16, processor_name
from freezeframe.models.layers import Kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Below this hidden size, casting or calling another library costs a CPU more than its faster matmuls save.
_WIDE = 256


class Device:
    """The CPU. Other devices override what differs."""

    name = "cpu"
    pins_memory = False
    has_fused_adamw = torch.__version__ >= "2.4"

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

    def resolve_precision(self, wanted: str, width: int) -> str:
        """What a precision setting means here, for a model of that hidden size."""
        if wanted == "fp16":
            raise ConfigError("fp16 needs a GPU. On a CPU, set the precision to bf16, fp32 or auto.")
        if wanted == "int8" and torch.__version__ < "2.5":
            raise ConfigError("int8 is for CPUs, with torch 2.5 or later. Set another precision.")
        if wanted == "auto":
            return "bf16" if has_bf16() and width >= _WIDE and torch.__version__ >= "2.4" else "fp32"
        return wanted

    def autocast(self, precision: str) -> ContextManager[object]:
        if precision in ("fp32", "int8"):
            return nullcontext()
        return torch.autocast(self.torch_device.type, DTYPES[precision])

    def kernels(self, precision: str, width: int, libraries: Sequence[str] | None) -> Kernels:
        """`libraries` is the `products` setting."""
        if precision == "int8":
            return Kernels(linear=matmul.Int8Linear())
        if precision != "fp32" or (width < _WIDE and libraries is None):
            return Kernels()
        linear = matmul.choose_libraries(libraries)
        return Kernels() if set(linear.names) == {"torch"} else Kernels(linear=linear)

    def matmul_gflops(self, precision: str) -> float:
        """The rate of one large matmul, in the fastest library."""
        return max(rates[0] for rates in matmul.time_libraries(DTYPES[precision]).values())

    def peak_memory_mb(self) -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class Cuda(Device):
    name = "cuda"
    pins_memory = True
    has_fused_adamw = True

    def __init__(self) -> None:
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
        torch.cuda.manual_seed(seed)

    def resolve_precision(self, wanted: str, width: int) -> str:
        has_bfloat16 = torch.cuda.get_device_capability(self.torch_device)[0] >= 8
        if wanted == "int8":
            raise ConfigError("int8 is for CPUs. Set another precision.")
        if wanted == "bf16" and not has_bfloat16:
            raise ConfigError("This GPU has no bfloat16. Set the precision to fp16 or auto.")
        if wanted == "auto":
            return "bf16" if has_bfloat16 else "fp16"
        return wanted

    def kernels(self, precision: str, width: int, libraries: Sequence[str] | None) -> Kernels:
        return Kernels()

    def matmul_gflops(self, precision: str, repeats: int = 200) -> float:
        x = torch.randn(matmul.ROWS, matmul.INNER, dtype=DTYPES[precision], device=self.torch_device)
        weight = torch.randn(matmul.OUTER, matmul.INNER, dtype=x.dtype, device=x.device)
        for _ in range(2):  # The first round warms up.
            torch.cuda.synchronize(x.device)
            start = time.perf_counter()
            for _ in range(repeats):
                F.linear(x, weight)
            torch.cuda.synchronize(x.device)
        return 2e-9 * x.numel() * len(weight) * repeats / (time.perf_counter() - start)

    def peak_memory_mb(self) -> float:
        return torch.cuda.max_memory_allocated(self.torch_device) / 1e6


# In order of preference.
DEVICES: dict[str, type[Device]] = {"cuda": Cuda, "cpu": Device}


def matmul_library(kernels: Kernels) -> str:
    """As the `products` setting would name it."""
    return ",".join(kernels.linear.names) if isinstance(kernels.linear, matmul.LibraryLinear) else "torch"
