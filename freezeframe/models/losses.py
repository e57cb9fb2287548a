"""Contrastive losses over scores (B, K) of queries by candidates, in which each query's own is on the diagonal."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.models.layers import MASKED


def own_pairs(rows: int, columns: int, device: torch.device) -> Tensor:
    """(rows, columns) bool, true on the diagonal. An IPU has no `eye`."""
    return torch.arange(rows, device=device)[:, None] == torch.arange(columns, device=device)[None, :]


def related(video_id: Tensor, caption_id: Tensor, rows: int) -> Tensor:
    """(rows, K) bool, from the ids (K,) of a batch and what follows it: empty slots, and whatever shares a row's video
    or caption. None of those is a negative."""
    same = (video_id[:rows, None] == video_id[None, :]) | (caption_id[:rows, None] == caption_id[None, :])
    return same | (video_id[None, :] < 0)


def mixed_targets(partner: Tensor, weight: Tensor) -> Tensor:
    """(B, B) clips by captions, for clips that are `weight` of their own row and the rest of that `partner` rows on."""
    rows = torch.arange(len(weight), device=weight.device)
    own, other = ((rows[None, :] == source[:, None]).float() for source in (rows, rows + partner))
    return weight[:, None] * own + (1 - weight[:, None]) * other


def softmax_loss(logits: Tensor, targets: Tensor, ignored: Tensor) -> Tensor:
    """Cross-entropy of one direction."""
    return -(targets * logits.masked_fill(ignored, MASKED).log_softmax(dim=1)).sum() / len(logits)


def sigmoid_loss(logits: Tensor, targets: Tensor, ignored: Tensor) -> Tensor:
    """SigLIP's loss (Zhai et al., 2023): each pair is a question of yes or no."""
    each = targets * F.softplus(-logits) + (1 - targets) * F.softplus(logits)
    return each.masked_fill(ignored, 0.0).sum() / len(logits)
