"""Faster linear layers on a CPU: float32 through another matmul library, and int8 quantization for inference.

torch's own float32 matmuls go through MKL, which leaves much of a processor that is not Intel's idle.
"""

from __future__ import annotations

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import write_json
from freezeframe.core.host import processor_name
from freezeframe.core.paths import cache_folder

# The sizes of the matmul that is timed, which is the first of an MLP in frozen-b32.
ROWS, INNER, OUTER = 1576, 768, 3072
_SMALL_MATMUL = 1 << 25  # Below this many multiplications a call's overhead decides, and torch's is least.
_FEWEST_INT8_TOKENS = 32  # Below this are heads and class tokens, which cost little and matter much.
_ROTATED_CHANNELS = 64


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _onednn_weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    # A 1 x 1 convolution sums over rows as they lie in memory, where a matmul would first transpose both.
    gradient, x = (rows.view(1, -1, 1, rows.shape[1]).permute(0, 3, 1, 2) for rows in (gradient, x))
    shape = x.new_empty(gradient.shape[1], x.shape[1], 1, 1)
    options = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
    return torch.ops.aten.convolution_backward(gradient, x, shape, None, *options)[1].flatten(1)


def _openblas(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.from_numpy(a.detach().numpy() @ b.detach().numpy())
    return product if bias is None else product.add_(bias)


class Library(NamedTuple):
    """The three matmuls of a linear layer with input x, weight w and output gradient g."""

    output: Callable[..., Tensor]  # x @ w.T + bias
    input_gradient: Callable[..., Tensor]  # g @ w
    weight_gradient: Callable[..., Tensor]  # g.T @ x


LIBRARIES = {
    "torch": Library(F.linear, torch.mm, lambda g, x: g.T @ x),
    "onednn": Library(_onednn, lambda g, w: _onednn(g, w.T), _onednn_weight_gradient),
    "openblas": Library(lambda x, w, bias=None: _openblas(x, w.T, bias), _openblas, lambda g, x: _openblas(g.T, x)),
}


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, ...]) -> Tensor:
        context.names = names
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return LIBRARIES[names[0]].output(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight = context.saved_tensors
        for_input, for_weight, for_bias, _ = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            LIBRARIES[context.names[1]].input_gradient(gradient, weight) if for_input else None,
            LIBRARIES[context.names[2]].weight_gradient(gradient, x) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
            None,
        )


@dataclass(frozen=True)
class LibraryLinear:
    """`F.linear`, with a library named for each matmul of `Library`."""

    names: tuple[str, ...]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.numel() * len(weight) < _SMALL_MATMUL or x.dtype != torch.float32:
            return F.linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _LinearFunction.apply(rows, weight, bias, self.names).reshape(*x.shape[:-1], -1)


def time_libraries(dtype: torch.dtype = torch.float32, among_other_work: bool = False) -> dict[str, list[float]]:
    """The best GFLOP/s of each library's three matmuls. A library that cannot do them here is left out."""
    generator = torch.Generator().manual_seed(0)
    x, weight, gradient = (
        torch.randn(shape, generator=generator).to(dtype) for shape in ((ROWS, INNER), (OUTER, INNER), (ROWS, OUTER))
    )
    rates = {}
    for name, library in LIBRARIES.items():
        with suppress(RuntimeError, AttributeError, TypeError):
            pairs = zip(library, ((x, weight), (gradient, weight), (gradient, x)))
            seconds = [min(_time(matmul, operands, among_other_work) for _ in range(4)) for matmul, operands in pairs]
            rates[name] = [round(2e-9 * ROWS * INNER * OUTER / one, 1) for one in seconds]
    return rates


def _time(matmul: Callable[..., Tensor], operands: tuple[Tensor, ...], among_other_work: bool) -> float:
    start = time.perf_counter()
    result = matmul(*operands)
    if among_other_work:  # OpenBLAS has threads of its own, which go on spinning while torch's work.
        F.gelu(result)
    return time.perf_counter() - start


def choose_libraries(setting: Sequence[str] | None) -> LibraryLinear:
    """Those that `products` names, or this machine's fastest. That choice is cached, so that runs repeat exactly."""
    if setting is not None:
        linear = LibraryLinear(tuple(setting) * (3 // len(setting)))
        try:
            linear(torch.ones(ROWS, 256), torch.ones(256, 256), None)
        except (RuntimeError, AttributeError):
            raise ConfigError(f"This build of torch has no {setting[0]} matmul. Set products=torch.") from None
        return linear
    path = cache_folder() / "products.json"
    machine = f"{processor_name()}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"
    try:
        known = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        known = {}
    if machine not in known:
        rates = time_libraries(among_other_work=True)
        rates["torch"] = [1.1 * rate for rate in rates["torch"]]  # Another library must win by more than the noise.
        known[machine] = [max(rates, key=lambda name: rates[name][matmul]) for matmul in range(3)]
        with suppress(StorageError):
            write_json(path, known)
    return LibraryLinear(tuple(known[machine]))


@lru_cache(maxsize=None)
def _hadamard(size: int) -> Tensor:
    """A Hadamard matrix: orthogonal, with entries of one magnitude."""
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.ones(1, 1) if size == 1 else torch.kron(step, _hadamard(size // 2))


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(N, D) -> int8 (N, D), and each row's scale (N, 1).

    A few outlier channels would leave the others no bits. Rotating both operands alike spreads the outliers, and does
    not change the matmul's result.
    """
    size = math.gcd(rows.shape[1], _ROTATED_CHANNELS)
    rows = (rows.reshape(-1, size) @ _hadamard(size)).view(rows.shape)
    scale = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True)).clamp_(min=1e-12) / 127
    return rows.div_(scale).round_().to(torch.int8), scale


class Int8Linear:
    """`F.linear` in int8, with a scale for each token and each output, so that no sample depends on its batch."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def clear_cache(self) -> None:
        """Call this when the weights have changed."""
        self._weights.clear()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim < 3 or x.shape[1] < _FEWEST_INT8_TOKENS:
            return F.linear(x, weight, bias)
        key = (weight.data_ptr(), len(weight))
        if key not in self._weights:
            values, scales = _quantize(weight)
            self._weights[key] = values.T, scales.T
        values, scales = self._weights[key]
        rows, row_scales = _quantize(x.flatten(0, -2))
        output = (torch._int_mm(rows, values) * row_scales).mul_(scales)
        return (output if bias is None else output.add_(bias)).reshape(*x.shape[:-1], -1)
