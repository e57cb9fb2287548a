"""Token merging (ToMe; Bolya et al., 2023): less work through averaging a sequence's most similar tokens."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from freezeframe.models.layers import Kernels

FAST_SHARE = 0.55  # What `fast` merges. It saves a quarter of the arithmetic.


class MergedTokens(NamedTuple):
    x: Tensor  # (B, L, D)
    sizes: Tensor | None = None  # (B, L, 1): how many tokens each stands for. None until some are merged.

    @property
    def attention_bias(self) -> Tensor | None:
        """(B, 1, 1, L): proportional attention, in which a token counts for all those that it stands for."""
        return None if self.sizes is None else self.sizes.log().transpose(1, 2)[:, None]


def merge_counts(length: int, depth: int, share: float) -> list[int]:
    """How many tokens are merged before each block, so that a sequence loses `share` of its `length` evenly."""
    counts: list[int] = []
    for done in range(depth):
        left = length - sum(counts)
        wanted = round(length * (1 - share * done / max(1, depth - 1))) if share else left
        counts.append(min(left - wanted, left // 2))
    return counts


def run_with_token_merging(
    blocks: Sequence[nn.Module],
    counts: Sequence[int],
    tokens: MergedTokens,
    run_block: Callable[..., Tensor] = Kernels.run_block,
) -> MergedTokens:
    """Each block, after merging its entry of `counts`. No sequence depends on another."""
    for block, count in zip(blocks, counts):
        if count:
            tokens = merge_most_similar(tokens, count)
        tokens = tokens._replace(x=run_block(partial(block, bias=tokens.attention_bias), tokens.x))
    return tokens


def merge_most_similar(tokens: MergedTokens, count: int) -> MergedTokens:
    """Bipartite soft matching: `count` of the even tokens each join the odd one that is cheapest to merge with.

    The cost is Ward's: the squared error that a merge adds. ToMe compares the attention keys by their cosine instead,
    which moves SigLIP's embeddings about twice as far.
    """
    batch, length, width = map(int, tokens.x.shape)
    device = tokens.x.device
    sizes = torch.ones(batch, length, 1, device=device) if tokens.sizes is None else tokens.sizes
    with torch.autocast(device.type, enabled=False):  # In 16 bits, the difference would be mostly rounding.
        even, odd = (tokens.x.detach()[:, first::2].float() for first in (0, 1))
        lengths = even.square().sum(dim=2)[:, :, None] + odd.square().sum(dim=2)[:, None]
        squared_distances = lengths - 2 * (even @ odd.transpose(1, 2))
    costs, partners = (squared_distances / (1 / sizes[:, ::2] + 1 / sizes[:, 1::2].transpose(1, 2))).min(dim=2)
    chosen = costs.topk(count, dim=1, largest=False).indices
    first_rows = length * torch.arange(batch, device=device)[:, None]
    sources = (first_rows + 2 * chosen).flatten()
    targets = (first_rows + 2 * partners.gather(1, chosen) + 1).flatten()

    x, sizes = tokens.x.reshape(-1, width), sizes.reshape(-1, 1)
    new_sizes = sizes.index_add(0, targets, sizes[sources])
    # Moving a target towards each of its sources gives their weighted mean, and touches no other row.
    moves = (x[sources] - x[targets]) * (sizes[sources] / new_sizes[targets]).to(x.dtype)
    sources_last = torch.arange(length, device=device).repeat(batch, 1).scatter(1, 2 * chosen, length)
    kept = (first_rows + sources_last.topk(length - count, dim=1, largest=False).values).flatten()
    merged = x.index_add(0, targets, moves).index_select(0, kept)
    return MergedTokens(merged.view(batch, -1, width), new_sizes[kept].view(batch, -1, 1))
