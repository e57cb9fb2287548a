"""The text tower: BERT and its relatives, CLIP's, or SigLIP's."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.architecture import Architecture, TextSpec
from freezeframe.models.heads import adapter
from freezeframe.models.layers import MASKED, Block, Linear, Tower, drop, layer_norm, table


class TokenEmbedding(nn.Module):
    def __init__(self, spec: TextSpec) -> None:
        super().__init__()
        self.dropout = spec.dropout
        self.words = table(spec.vocabulary, spec.width)
        self.position_table = table(spec.positions, spec.width)
        self.norm = layer_norm(spec) if spec.family == "bert" else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, L) -> (B, L, D)."""
        x = self.norm(F.embedding(tokens, self.words) + self.position_table[: tokens.shape[1]])
        return drop(x, self.dropout if self.training else 0.0)


class TextHead(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = architecture.text
        self.rectify = spec.family == "bert" and architecture.projected
        self.norm = nn.Identity() if spec.family == "bert" else layer_norm(spec)
        self.pooler = Linear(spec.width, spec.width) if spec.pooler else None
        self.projection = (
            Linear(spec.width, architecture.embed_dim, bias=spec.family != "clip")
            if architecture.projected
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, D) -> (B, E)."""
        x = self.norm(x) if self.pooler is None else torch.tanh(self.pooler(x))
        return self.projection(F.relu(x) if self.rectify else x)


class TextTower(Tower):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = architecture.text
        self.family = spec.family
        self.embed = TokenEmbedding(spec)
        self.blocks = nn.ModuleList(Block(spec, norm_first=spec.family != "bert") for _ in range(spec.depth))
        self.head = TextHead(architecture)
        self.adapter = adapter(architecture)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """tokens and mask (B, L), padded on the right; or, for tokens, their stored `features` (B, E) -> (B, E)."""
        return self.adapter(tokens if tokens.is_floating_point() else self.features(tokens, mask)[0])

    def features(self, tokens: Tensor, mask: Tensor, every_token: bool = False) -> tuple[Tensor, Tensor]:
        """The pretrained tower's vectors (B, E), and with `every_token` the last block's output (B, L, D)."""
        x = self.embed(tokens)
        # SigLIP was trained to attend to its padding.
        padding = None if self.family == "siglip" else ((1 - mask.to(x.dtype)) * MASKED)[:, None, None]
        bias = self._causal(x) if self.family == "clip" else padding
        for block in self.blocks:
            if self.kernels.trim_last_block and block is self.blocks[-1] and not every_token:
                # The last real token sees all the others, so padding is CLIP's only mask here too.
                x = block(x, padding, self._summary(x, mask))
                return self.head(x[:, 0]), x
            x = self.kernels.run_block(block, x, bias)
        return self.head(self._summary(x, mask)[:, 0]), x

    def _summary(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, 1, D): the token that stands for the caption."""
        if self.family == "clip":
            last = mask.long().sum(dim=1) - 1
            return x.gather(1, last[:, None, None].expand(-1, 1, x.shape[-1]))
        return x[:, :1] if self.family == "bert" else x[:, -1:]

    @staticmethod
    def _causal(x: Tensor) -> Tensor:
        places = torch.arange(x.shape[1], device=x.device)
        return ((places[None, :] > places[:, None]).to(x.dtype) * MASKED)[None, None]
