"""Patch reuse: in a clip from a fixed camera, only the patches that have changed go through the blocks again.

The others keep their keys, values and outputs from the frame in which they last changed. No clip depends on another.
"""

from __future__ import annotations

from typing import Any, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.models.layers import Block

# A patch has changed if its root mean square difference is above these shares of its own standard deviation and of
# its frame's, together. So in dark footage a smaller change counts.
_OWN_CONTRAST, _FRAME_CONTRAST = 0.2, 0.08
MOST_CHANGED = 0.65  # The share of a clip's patches up to which this saves more than token merging does.


def changed_patches(frames: Tensor, side: int) -> Tensor:
    """(B, T, 3, S, S) -> bool (B, T, N). Each is compared with its last change, so a slow one is noticed too."""
    patches = F.unfold(frames.flatten(0, 1).float(), side, stride=side).unflatten(0, frames.shape[:2])
    kept = patches[:, 0]
    changes = [torch.ones_like(kept[:, 0], dtype=torch.bool)]
    for current in patches[:, 1:].unbind(dim=1):
        contrast = kept.unflatten(1, (3, -1)).var(dim=2).mean(dim=1).sqrt()
        tolerance = _OWN_CONTRAST * contrast + _FRAME_CONTRAST * kept.flatten(1).std(dim=1, keepdim=True)
        changes.append((current - kept).square().mean(dim=1).sqrt() > tolerance)
        kept = torch.where(changes[-1][:, None], current, kept)
    return torch.stack(changes, dim=1)


def run_with_patch_reuse(blocks: Iterable[Any], x: Tensor, has_changed: Tensor) -> Tensor:
    """Pre-norm blocks over frames x (F, N, D) -> the same. `has_changed` (F, N) is all true for a clip's first."""
    numbers = has_changed.flatten().cumsum(dim=0).view_as(has_changed) - 1
    sources = (numbers * has_changed).cummax(dim=0).values  # (F, N): the computed row that stands for each patch.
    counts = has_changed.sum(dim=1).tolist()
    rows = x[has_changed][None]
    for block in blocks:
        rows = rows + _attention(block, rows, sources, counts)
        rows = rows + block.mlp(block.mlp_norm(rows))
    return rows[0, sources]


def _attention(block: Block, rows: Tensor, sources: Tensor, counts: list[int]) -> Tensor:
    """Each frame's changed patches attend to all of its patches."""
    attention = block.attention
    q, k, v = attention.qkv(block.attention_norm(rows)).chunk(3, dim=-1)
    attended = [
        attention.attend(queries, k[0].index_select(0, own)[None], v[0].index_select(0, own)[None])
        for queries, own in zip(q.split(counts, dim=1), sources)
        if queries.shape[1]
    ]
    return attention.out(torch.cat(attended, dim=1))
