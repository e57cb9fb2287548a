"""Token merging (ToMe; Bolya et al., 2023): less work through averaging a sequence's most similar tokens."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

import torch
from torch import Tensor, nn

from freezeframe.models.layers import Kernels

FAST_SHARE = 0.55  # What `fast` merges. It saves a quarter of the arithmetic.


class MergedTokens(NamedTuple):
    x: Tensor  # (B, L, D)
    sizes: Tensor  # (B, L, 1): how many tokens each stands for.

    @property
    def attention_bias(self) -> Tensor:
        """(B, 1, 1, L): proportional attention, in which a token counts for all those that it stands for."""
        return self.sizes.log().transpose(1, 2)[:, None]


def run_with_token_merging(
    blocks: nn.ModuleList, x: Tensor, share: float, run_block: Callable[..., Tensor] = Kernels.run_block
) -> MergedTokens:
    """Blocks over x (B, L, D), which loses `share` of its tokens in all, as many between each block and the next.

    No sequence depends on another.
    """
    length = x.shape[1]
    tokens = MergedTokens(x, torch.ones(len(x), length, 1, device=x.device))
    for done, block in enumerate(blocks):
        wanted = round(length * (1 - share * done / max(1, len(blocks) - 1)))
        left = tokens.x.shape[1]
        if count := min(left - wanted, left // 2):
            tokens = merge_most_similar(tokens, count)
        tokens = tokens._replace(x=run_block(partial(block, bias=tokens.attention_bias), tokens.x))
    return tokens


def merge_most_similar(tokens: MergedTokens, count: int) -> MergedTokens:
    """Bipartite soft matching: `count` of the even tokens each join the odd one that is cheapest to merge with.

    The cost is Ward's: the squared error that a merge adds. ToMe compares the attention keys by their cosine instead,
    which moves SigLIP's embeddings about twice as far.
    """
    batch, length, width = tokens.x.shape
    device = tokens.x.device
    values = tokens.x.detach().float()
    distances = torch.cdist(values[:, ::2], values[:, 1::2])
    inverse_sizes = 1 / tokens.sizes[:, ::2] + 1 / tokens.sizes[:, 1::2].transpose(1, 2)
    costs, partners = (distances.square() / inverse_sizes).min(dim=2)
    chosen = costs.topk(count, dim=1, largest=False).indices
    first_rows = length * torch.arange(batch, device=device)[:, None]
    sources = (first_rows + 2 * chosen).flatten()
    targets = (first_rows + 2 * partners.gather(1, chosen) + 1).flatten()

    x, sizes = tokens.x.reshape(-1, width), tokens.sizes.reshape(-1, 1)
    new_sizes = sizes.index_add(0, targets, sizes[sources])
    # Moving a target towards each of its sources gives their weighted mean, and touches no other row.
    moves = (x[sources] - x[targets]) * (sizes[sources] / new_sizes[targets]).to(x.dtype)
    is_source = torch.zeros(batch, length, dtype=torch.uint8, device=device).scatter_(1, 2 * chosen, 1)
    kept = (first_rows + is_source.sort(dim=1, stable=True).indices[:, : length - count]).flatten()
    merged = x.index_add(0, targets, moves).index_select(0, kept)
    return MergedTokens(merged.view(batch, -1, width), new_sizes[kept].view(batch, -1, 1))
