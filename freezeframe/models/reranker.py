"""A clip's vector as one caption sees it. It depends on the query, so it can only reorder a shortlist."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.architecture import Architecture
from freezeframe.models.heads import Adapter
from freezeframe.models.layers import MASKED, Linear, table, unit


class _Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(inputs), Linear(inputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.norm(features.float()))


class Reranker(nn.Module):
    """Each part of a clip attends to the caption's features and to a few learned "nothing relevant" tokens. The parts
    that side with the caption are pooled, and added to the clip's vector through weights that start at zero.

    Only the clip's own parts are added, never the caption's features, which would match the query whatever the clip.

    A caption or a clip comes as unit rows (1 + N, E): its first-stage vector, then its parts. Padding is zeros.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec, width = architecture.reranker, architecture.embed_dim
        assert spec is not None
        self.grid = spec.grid if spec.video == "patches" else 1
        self.parts = _Projection(architecture.video.width, width) if architecture.reranks_patches else nn.Identity()
        self.words = _Projection(architecture.text.width, width) if spec.text == "tokens" else None
        self.keys = Adapter(width)
        self.nothing_token = table(spec.nothing, width)
        self.gate = table(width)
        self.correction = Linear(width, width)

    def coarsened(self, patches: Tensor) -> Tensor:
        """(B, T, N, D), after a class token or not -> their means over a coarser grid, (B, T, G * G, D)."""
        side = math.isqrt(patches.shape[2])
        grid = patches[:, :, -side * side :].flatten(0, 1).transpose(1, 2).unflatten(2, (side, side)).float()
        cells = F.adaptive_avg_pool2d(grid, min(side, self.grid))
        return cells.flatten(2).transpose(1, 2).unflatten(0, patches.shape[:2])

    def clips(self, vectors: Tensor, features: Tensor) -> Tensor:
        """(B, E), and the frames' vectors (B, T, E) or `coarsened` patches -> (B, 1 + N, E)."""
        return torch.cat([unit(vectors)[:, None], unit(self.parts(features.flatten(1, -2)))], dim=1)

    def captions(self, vectors: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """(B, E), and if it reads tokens, their states (B, L, D) under a mask (B, L or more) -> (B, 1 + L or 1, E)."""
        own = unit(vectors)[:, None]
        if self.words is None:
            return own
        return torch.cat([own, unit(self.words(states)) * mask[:, : states.shape[1], None]], dim=1)

    def forward(self, captions: Tensor, clips: Tensor, scale: Tensor) -> Tensor:
        """(G, Q, 1 + L, E) and (G, V, 1 + N, E) -> (G, Q, V): what the cosine of each pair within a group gains.

        `scale` is the model's inverse temperature, at which its cosines tell things apart.
        """
        vectors, parts = clips[:, None, :, 0], clips[:, :, 1:]
        padding = (captions == 0).all(dim=-1)[:, :, None, None]
        logits = torch.einsum("gqle,gvne->gqvnl", self.keys(captions) * scale, parts)
        relevant = logits.masked_fill(padding, MASKED).logsumexp(dim=-1)
        irrelevant = (parts @ unit(self.nothing_token).T * scale).logsumexp(dim=-1)
        # Parts compete by their odds, also against taking none. The mean makes repeating a frame change nothing.
        odds = relevant - irrelevant[:, None] - math.log(parts.shape[2])
        stressed = torch.einsum("gqvn,gvne->gqve", F.pad(odds, (0, 1)).softmax(dim=-1)[..., :-1], parts)
        # The factor lets the gate, with one weight for each output, move as fast as the matrix does.
        change = self.gate * len(self.gate) ** 0.5 * stressed + self.correction(stressed)
        # Both lengths by the same route, so that no change is exactly no gain.
        moved = unit(vectors + change) - unit(vectors + torch.zeros_like(change))
        return (captions[:, :, None, 0] * moved).sum(dim=-1)
