"""Token merging (ToMe; Bolya et al., 2023): faster inference through averaging a sequence's most similar tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class MergedTokens(NamedTuple):
    x: Tensor  # (B, L, D)
    sizes: Tensor  # (B, L, 1): how many tokens each stands for.

    @property
    def attention_bias(self) -> Tensor:
        """(B, 1, 1, L): proportional attention, in which a token counts for all those that it stands for."""
        return self.sizes.log().transpose(1, 2)[:, None]


def run_with_token_merging(blocks: Any, x: Tensor, share: float) -> MergedTokens:
    """A list of pre-norm `Block`s over x (B, L, D), which lose `share` of the tokens in all, as many before each MLP.

    The first token stays first and is never merged, so that it can be pooled. No sequence depends on another.
    """
    length = x.shape[1]
    tokens = MergedTokens(x, torch.ones(len(x), length, 1, device=x.device))
    for done, block in enumerate(blocks, 1):
        attention = block.attention
        q, k, v = attention.qkv(block.attention_norm(tokens.x)).chunk(3, dim=-1)
        tokens = tokens._replace(x=tokens.x + attention.out(attention.attend(q, k, v, tokens.attention_bias)))
        left = tokens.x.shape[1]
        count = min(left - round(length * (1 - share * done / len(blocks))), (left - 1) // 2)
        if count > 0:
            tokens = merge_most_similar(tokens, k.unflatten(2, (attention.heads, -1)).mean(dim=2), count)
        tokens = tokens._replace(x=tokens.x + block.mlp(block.mlp_norm(tokens.x)))
    return tokens


def merge_most_similar(tokens: MergedTokens, keys: Tensor, count: int) -> MergedTokens:
    """Bipartite soft matching: `count` of the even tokens each join the odd one with the closest key (B, L, K)."""
    batch, length, width = tokens.x.shape
    keys = F.normalize(keys.float(), dim=-1)
    similarity, partners = (keys[:, ::2] @ keys[:, 1::2].transpose(1, 2)).max(dim=2)
    similarity[:, 0] = -torch.inf
    chosen = similarity.topk(count, dim=1).indices
    first_rows = length * torch.arange(batch, device=keys.device)[:, None]
    sources = (first_rows + 2 * chosen).flatten()
    targets = (first_rows + 2 * partners.gather(1, chosen) + 1).flatten()

    x, sizes = tokens.x.reshape(-1, width), tokens.sizes.reshape(-1, 1)
    new_sizes = sizes.index_add(0, targets, sizes[sources])
    # Moving a target towards each of its sources gives their weighted mean, and touches no other row.
    moves = (x[sources] - x[targets]) * (sizes[sources] / new_sizes[targets]).to(x.dtype)
    is_source = torch.zeros(batch, length, dtype=torch.uint8, device=keys.device).scatter_(1, 2 * chosen, 1)
    kept = (first_rows + is_source.sort(dim=1, stable=True).indices[:, : length - count]).flatten()
    merged = x.index_add(0, targets, moves).index_select(0, kept)
    return MergedTokens(merged.view(batch, -1, width), new_sizes[kept].view(batch, -1, 1))
