"""The output of a backbone's lowest, frozen blocks, kept so that an input which comes again skips them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Callable, Hashable, Optional, Sequence, Tuple

import torch
from torch import Tensor

Outputs = Tuple[Optional[Tensor], ...]  # Each (B, ...).


@dataclass
class MemoryBudget:
    free: int  # In bytes.

    def take(self, size: int) -> bool:
        fits = size <= self.free
        self.free -= size if fits else 0
        return fits


class FrozenOutputs:
    """An input is known by its bytes, so one that augmentation has changed is never taken for another.

    What finds no room is computed again. Nothing is evicted, since each input comes back only an epoch later.
    """

    def __init__(self, depth: int, budget: MemoryBudget, serves_training: bool) -> None:
        self.depth = depth  # The blocks that it stands for, after the embedding.
        self.serves_training = serves_training  # Validation's inputs always come again, and training's may not.
        self._budget = budget
        self._kept: dict[tuple[Hashable, bytes], Outputs] = {}

    def __call__(self, function: Callable[..., Outputs], inputs: Sequence[Tensor], variant: Hashable) -> Outputs:
        """`function(*inputs)`, which must treat each sample alone. `variant` is all else that it depends on."""
        keys = [(variant, _digest(sample)) for sample in zip(*inputs)]
        found = {key: self._kept[key] for key in keys if key in self._kept}
        missing = {key: row for row, key in enumerate(keys) if key not in found}
        if missing:
            computed = function(*(tensor[list(missing.values())] for tensor in inputs))
            for row, key in enumerate(missing):
                # A view would hold on to its whole batch.
                found[key] = tuple(None if output is None else output[row].clone() for output in computed)
                if self._budget.take(sum(_bytes_of(output) for output in found[key])):
                    self._kept[key] = found[key]
        by_output = zip(*(found[key] for key in keys))
        return tuple(None if rows[0] is None else torch.stack(rows) for rows in by_output)


def _digest(sample: Sequence[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in sample:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _bytes_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.numel() * tensor.element_size()
