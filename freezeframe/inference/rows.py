"""Putting embeddings together. Each is (1 + N, E): a vector, then any parts for the reranker."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.errors import ModelError


def pooled(
    distributed: DistributedContext,
    count: int,
    width: int,
    rows: list[int],
    batches: list[Tensor],
    repeat: bool = False,
) -> Tensor:
    """(count, 1 + N, width), from each process's `batches` of its `rows`.

    Where some have fewer parts, zeros follow them; or with `repeat`, as for a picture among clips, they come again.
    """
    shares = distributed.all_gather_object((rows, [batch.numpy() for batch in batches]))
    length = max((batch.shape[1] for _, theirs in shares for batch in theirs), default=1)
    joined = torch.zeros(count, length, width)
    for their_rows, theirs in shares:
        start = 0
        for batch in map(torch.from_numpy, theirs):
            if repeat and batch.shape[1] < length:
                batch = with_parts_repeated(batch, (length - 1) // (batch.shape[1] - 1))
            joined[their_rows[start : start + len(batch)], : batch.shape[1]] = batch
            start += len(batch)
    return joined


def with_parts_repeated(rows: Tensor, times: int) -> Tensor:
    """(B, 1 + N, E) -> (B, 1 + times * N, E), which the reranker scores the same."""
    return torch.cat([rows[:, :1], rows[:, 1:].repeat(1, times, 1)], dim=1)


def require_finite(rows: Tensor, name: Callable[[int], str]) -> Tensor:
    broken = (~rows.sum(dim=(1, 2)).isfinite()).nonzero().flatten().tolist()
    if broken:
        raise ModelError(
            f"The model gives a non-finite embedding for {name(broken[0])} ({len(broken)} in all). "
            "Its weights are damaged, or it overflows in 16 bits: try eval.precision=fp32."
        )
    return rows
