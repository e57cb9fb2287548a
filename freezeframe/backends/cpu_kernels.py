"""Which kernels a CPU runs. They are chosen by timing a transformer block, since a lone matmul misleads."""

from __future__ import annotations

import json
import math
import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor

from freezeframe.backends.matmul import LibraryLinear
from freezeframe.backends.quantization import Int8Linear, Int8TrainingLinear
from freezeframe.core.console import warn_once
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import write_json
from freezeframe.core.host import processor_name
from freezeframe.core.paths import cache_folder
from freezeframe.models.architecture import TransformerConfig
from freezeframe.models.layers import Block, Kernels, activate

# Below this hidden size, casting, quantizing or calling another library costs more than faster matmuls save.
WIDE = 256
_TIMED_BLOCK = TransformerConfig(width=768, hidden=3072, heads=12, depth=1)
_TIMED_TOKENS = (4, 196)
_ROUNDS = 4
_CHOICES = "kernels.json"
_MARGIN = 1.05  # The plain kernels stay unless others win by more than the noise.
_CLEAR_LOSS = 8.0  # A busy machine can make int8 seem slower than float32, but hardly so many times slower.
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY")
_FOR_TRAINING = ("torch,torch,torch", "onednn,onednn,torch", "onednn,onednn,onednn")
_FOR_INFERENCE = ("torch,torch,torch", "onednn,torch,torch")


def float32_kernels(width: int, libraries: Sequence[str] | None, training: bool) -> Kernels:
    """With the libraries that the `products` setting names, or else with this machine's fastest."""
    if libraries is not None:
        kernels = _with_libraries(_usable(libraries))
    elif width >= WIDE:
        candidates = {one: _with_libraries(one.split(",")) for one in (_FOR_TRAINING if training else _FOR_INFERENCE)}
        kernels = candidates[fastest(candidates, training)]
    else:
        kernels = Kernels()
    return kernels if training or width < WIDE else replace(kernels, activate=_activate_without_tanh)


def int8_kernels(width: int, libraries: Sequence[str] | None, training: bool) -> Kernels:
    """Those of float32, wherever int8 would not be faster."""
    plain = float32_kernels(width, libraries, training)
    if width < WIDE:
        warn_once(f"int8 would be slower for a model of width {width}, so its matmuls stay in float32.")
        return plain
    quantized = Kernels(linear=Int8Linear(), activate=_gelu_inplace)
    if fastest({describe(plain): plain, "int8": quantized}, training=False, asked_for="int8") != "int8":
        warn_once(
            f"Timing found no fast int8 in torch {torch.__version__}, so matmuls stay in float32. "
            "If the machine was only busy, the next command will time it again."
        )
        return plain
    # The timed one holds the timed block's weights.
    return replace(quantized, linear=Int8TrainingLinear() if training else Int8Linear())


def describe(kernels: Kernels) -> str:
    """The matmuls: `int8`, or as the `products` setting would name them."""
    if isinstance(kernels.linear, Int8Linear):
        return "int8"
    return ",".join(kernels.linear.names) if isinstance(kernels.linear, LibraryLinear) else "torch"


def _with_libraries(names: Sequence[str]) -> Kernels:
    return Kernels() if set(names) == {"torch"} else Kernels(linear=LibraryLinear(tuple(names)))


def _usable(libraries: Sequence[str]) -> list[str]:
    names = list(libraries) * (3 // len(libraries))
    try:
        LibraryLinear(("onednn" if "onednn" in names else "torch",))(torch.ones(1024, 256), torch.ones(256, 256), None)
    except (RuntimeError, AttributeError):
        raise ConfigError("This build of torch has no onednn matmul. Set products=torch.") from None
    return names


def _activate_without_tanh(name: str, x: Tensor) -> Tensor:
    """The same function through a sigmoid, which torch computes several times as fast on a CPU. It has no gradient."""
    if name != "gelu_tanh":
        return activate(name, x)
    slope = 2 * math.sqrt(2 / math.pi)
    return (x * x).mul_(0.044715 * slope).add_(slope).mul_(x).sigmoid_().mul_(x)


def _gelu_inplace(name: str, x: Tensor) -> Tensor:
    """The exact GELU is faster still, and differs from its tanh approximation by less than int8 can show.

    Unless a gradient needs x, it overwrites that, which spares the memory traffic of the widest tensor in a block.
    """
    if name not in ("gelu", "gelu_tanh"):
        return activate(name, x)
    return activate("gelu", x) if x.requires_grad else torch.ops.aten.gelu_(x)


def fastest(candidates: Mapping[str, Kernels], training: bool, asked_for: str | None = None) -> str:
    about = ["training" if training else "inference"]
    return cached_choice(about, list(candidates), lambda: time_block(candidates, training), asked_for)


def cached_choice(
    about: list[str], names: list[str], time_each: Callable[[], dict[str, float]], asked_for: str | None = None
) -> str:
    """The fastest of `names` on this machine, of which the first is the plain one. It is cached, so that runs repeat.

    A narrow loss of the candidate that the user `asked_for` is not cached, or one noisy timing would last for good.
    """
    limits = [os.environ[name] for name in _ISA_LIMITS if name in os.environ]
    machine = [processor_name(), *limits, f"{torch.get_num_threads()} thread(s)", f"torch {torch.__version__}"]
    key = "; ".join([*machine, *about, " or ".join(names)])
    path = cache_folder() / _CHOICES
    try:
        known = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        known = {}
    if known.get(key) not in names:
        seconds = time_each()
        seconds[names[0]] /= _MARGIN
        known[key] = min(seconds, key=seconds.__getitem__)
        if asked_for and asked_for != known[key] and seconds[asked_for] < _CLEAR_LOSS * seconds[known[key]]:
            return known[key]
        with suppress(StorageError):
            write_json(path, known)
    return known[key]


def time_block(candidates: Mapping[str, Kernels], training: bool) -> dict[str, float]:
    """The least seconds of each, taken in turn. They are infinite for kernels that this build of torch lacks."""
    generator = torch.Generator().manual_seed(0)
    seconds = dict.fromkeys(candidates, math.inf)
    with torch.inference_mode(False), torch.set_grad_enabled(training):
        block = Block(_TIMED_BLOCK)
        for parameter in block.parameters():
            parameter.data.normal_(std=0.02, generator=generator)
        x = torch.randn(*_TIMED_TOKENS, _TIMED_BLOCK.width, generator=generator).requires_grad_(training)
        for name, kernels in _ROUNDS * list(candidates.items()):
            with suppress(RuntimeError, AttributeError), kernels.applied_to(block):
                start = time.perf_counter()
                output = block(x)
                if training:
                    output.sum().backward()
                seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds
