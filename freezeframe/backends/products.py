"""Which library multiplies for linear layers on a CPU, chosen by a quick measurement.

torch's own float32 products go through MKL, which leaves much of a processor that is not Intel's idle.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.files import write_json
from freezeframe.core.host import processor_name
from freezeframe.core.paths import cache_folder

ROWS, INNER, OUTER = 1576, 768, 3072  # The first MLP product of frozen-b32.
_SMALL = 1 << 25  # Multiplications below which a call's overhead decides, and torch's is least.


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _onednn_to_weight(gradient: Tensor, x: Tensor) -> Tensor:
    # As a 1 x 1 convolution, whose kernel sums over rows as they lie. A product would first transpose both.
    gradient, x = (rows.view(1, -1, 1, rows.shape[1]).permute(0, 3, 1, 2) for rows in (gradient, x))
    shape = x.new_empty(gradient.shape[1], x.shape[1], 1, 1)
    options = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False])
    return torch.ops.aten.convolution_backward(gradient, x, shape, None, *options)[1].flatten(1)


def _openblas(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.from_numpy(a.detach().numpy() @ b.detach().numpy())
    return product if bias is None else product.add_(bias)


# For each library: x @ w.T + bias, and from the output's gradient g, g @ w and g.T @ x.
LIBRARIES: dict[str, tuple[Callable[..., Tensor], ...]] = {
    "torch": (F.linear, torch.mm, lambda g, x: g.T @ x),
    "onednn": (_onednn, lambda g, w: _onednn(g, w.T), _onednn_to_weight),
    "openblas": (lambda x, w, bias=None: _openblas(x, w.T, bias), _openblas, lambda g, x: _openblas(g.T, x)),
}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, names: tuple[str, ...]) -> Tensor:
        context.names = names
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return LIBRARIES[names[0]][0](x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, weight), wanted, gradient = context.saved_tensors, context.needs_input_grad, gradient.contiguous()
        return (
            LIBRARIES[context.names[1]][1](gradient, weight) if wanted[0] else None,
            LIBRARIES[context.names[2]][2](gradient, x) if wanted[1] else None,
            gradient.sum(dim=0) if wanted[2] else None,
            None,
        )


@dataclass(frozen=True)
class Products:
    """`F.linear` through a library for each of: the output, the input's gradient and the weight's."""

    names: tuple[str, ...]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.numel() * len(weight) < _SMALL or x.dtype != torch.float32:
            return F.linear(x, weight, bias)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _Linear.apply(rows, weight, bias, self.names).reshape(*x.shape[:-1], -1)


def measure(dtype: torch.dtype = torch.float32, among_other_work: bool = False) -> dict[str, list[float]]:
    """GFLOP/s of each library's three products, at best. A library that cannot do them here is left out."""
    generator = torch.Generator().manual_seed(0)
    x, weight, gradient = (
        torch.randn(shape, generator=generator).to(dtype) for shape in ((ROWS, INNER), (OUTER, INNER), (ROWS, OUTER))
    )
    rates = {}
    for name, products in LIBRARIES.items():
        with suppress(RuntimeError, AttributeError, TypeError):
            pairs = zip(products, ((x, weight), (gradient, weight), (gradient, x)))
            seconds = [min(_timed(*pair, among_other_work) for _ in range(4)) for pair in pairs]
            rates[name] = [round(2e-9 * ROWS * INNER * OUTER / one, 1) for one in seconds]
    return rates


def measure_gpu(dtype: torch.dtype, device: torch.device, count: int = 200) -> float:
    """GFLOP/s of the same product on a GPU."""
    x, weight = (torch.randn(rows, INNER, dtype=dtype, device=device) for rows in (ROWS, OUTER))
    for _ in range(2):  # The first round warms up.
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            F.linear(x, weight)
        torch.cuda.synchronize(device)
    return 2e-9 * ROWS * INNER * OUTER * count / (time.perf_counter() - start)


def _timed(product: Callable[..., Tensor], operands: tuple[Tensor, ...], among_other_work: bool) -> float:
    start = time.perf_counter()
    result = product(*operands)
    if among_other_work:  # OpenBLAS has threads of its own, which go on spinning while torch's work.
        F.gelu(result)
    return time.perf_counter() - start


def choose(setting: list[str] | None) -> Products:
    """The named libraries, or this machine's fastest. That choice is kept, so that runs repeat to the bit."""
    if setting is not None:
        try:
            Products(tuple(setting))(torch.ones(ROWS, 256), torch.ones(256, 256), None)
        except (RuntimeError, AttributeError):
            raise ConfigError(f"This build of torch has no {setting[0]} product. Set products=torch.") from None
        return Products(tuple(setting * (3 // len(setting))))
    path = cache_folder() / "products.json"
    machine = f"{processor_name()}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"
    try:
        known = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        known = {}
    if machine not in known:
        rates = measure(among_other_work=True)
        # Another library must win by more than the noise.
        known[machine] = [max(rates, key=lambda n: rates[n][role] * (1.1 if n == "torch" else 1)) for role in range(3)]
        with suppress(StorageError):
            write_json(path, known)
    return Products(tuple(known[machine]))
