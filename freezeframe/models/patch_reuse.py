"""Patch reuse: in a clip from a fixed camera, only the patches that have changed go through the blocks again.

The others keep their keys, values and outputs from the frame in which they last changed. No clip depends on another.
"""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from freezeframe.models.layers import Block

# A patch has changed if its root mean square difference is above these shares of its own standard deviation and of
# its frame's, together. So in dark footage a smaller change counts.
_OWN_CONTRAST, _FRAME_CONTRAST = 0.2, 0.08
MOST_CHANGED = 0.65  # The share of a clip's patches up to which this saves more than token merging does.


def changed_patches(frames: Tensor, side: int) -> Tensor:
    """(B, T, 3, S, S) -> bool (B, T, N). Each is compared with its last change, so a slow one is noticed too."""
    grid = frames.shape[-1] // side
    cells = frames[..., : grid * side, : grid * side].reshape(*frames.shape[:3], grid, side, grid, side)
    patches = cells.permute(1, 0, 3, 5, 2, 4, 6).reshape(frames.shape[1], len(frames), grid**2, 3, side**2)
    kept = patches[0].to(torch.float32, copy=True)  # (B, N, 3, pixels)
    changes = [torch.ones_like(kept[:, :, 0, 0], dtype=torch.bool)]
    for current in map(Tensor.float, patches[1:]):
        differences = torch.linalg.vector_norm(current - kept, dim=(2, 3)) / (3 * side**2) ** 0.5
        changes.append(differences > _tolerance(kept))
        kept[changes[-1]] = current[changes[-1]]
    return torch.stack(changes, dim=1)


def _tolerance(patches: Tensor) -> Tensor:
    """(B, N, 3, pixels) -> (B, N). `var` would take ten times as long."""
    pixels = patches.shape[-1]
    means = patches.mean(dim=3, keepdim=True)
    variances = torch.linalg.vector_norm(patches - means, dim=(2, 3)).square() / (3 * pixels)
    frame_variances = variances.mean(dim=1) + means.flatten(1).var(dim=1, unbiased=False)
    return _OWN_CONTRAST * variances.sqrt() + _FRAME_CONTRAST * frame_variances.sqrt()[:, None]


def run_with_patch_reuse(blocks: Iterable[Any], x: Tensor, has_changed: Tensor) -> Tensor:
    """Pre-norm blocks over frames x (F, N, D) -> the same. `has_changed` (F, N) is all true for a clip's first.

    No count of patches becomes a Python number, so that one trace serves all footage.
    """
    numbers = (has_changed.flatten().long().cumsum(dim=0) - 1).reshape(has_changed.shape)
    sources = [numbers[0]]  # (N,) for each frame: the computed row that stands for each of its patches.
    for own_numbers, is_new in zip(numbers[1:], has_changed[1:]):
        sources.append(torch.where(is_new, own_numbers, sources[-1]))
    # (1 + changed,) for each frame. A frame in which nothing changes would otherwise be an empty sequence.
    queries = [torch.cat([own[:1], own[is_new.nonzero()[:, 0]]]) for own, is_new in zip(sources, has_changed)]
    rows = x.flatten(0, 1).index_select(0, has_changed.flatten().nonzero()[:, 0])[None]
    for block in blocks:
        rows = rows + _attention(block, rows, queries, sources)
        rows = rows + block.mlp(block.mlp_norm(rows))
    return rows[0][torch.stack(sources)]


def _attention(block: Block, rows: Tensor, queries: list[Tensor], sources: list[Tensor]) -> Tensor:
    """Each frame's changed patches attend to all of its patches."""
    attention = block.attention
    q, k, v = attention.qkv(block.attention_norm(rows)).chunk(3, dim=-1)
    attended = [
        attention.attend(_rows(q, changed), _rows(k, every), _rows(v, every))[:, 1:]
        for changed, every in zip(queries, sources)
    ]
    return attention.out(torch.cat(attended, dim=1))


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    """x (1, R, D) at `indices` (K,) -> (1, K, D). torch copies whole rows only along the first axis."""
    return x[0].index_select(0, indices)[None]
