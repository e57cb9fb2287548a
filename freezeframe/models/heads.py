"""Light layers on top of a backbone's features. Each starts as the identity, so a new head costs no accuracy."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.batch import Audio, Embeddings, Features
from freezeframe.models.architecture import Architecture, AudioConfig, TransformerConfig
from freezeframe.models.layers import MASKED, Block, Linear, l2_normalize, layer_norm, learned_embedding, zero_linear


class Adapter(nn.Module):
    """A residual linear layer over L2-normalised vectors (..., E)."""

    def __init__(self, width: int, bias: bool = True) -> None:
        super().__init__()
        self.correction = zero_linear(width, bias)

    def forward(self, vectors: Tensor) -> Tensor:
        vectors = l2_normalize(vectors)
        return vectors + self.correction(vectors.to(self.correction.weight.dtype)).float()


class TemporalTransformer(nn.Module):
    """A residual transformer over a clip's frame vectors (B, T, E), like CLIP4Clip's sequential head."""

    def __init__(self, width: int, depth: int, frames: int) -> None:
        super().__init__()
        heads = width // 64 if width % 64 == 0 else 1
        config = TransformerConfig(width=width, depth=depth, heads=heads, hidden=4 * width)
        # It is large enough for order to show beside the components of a frame, which are scaled to about one.
        self.temporal_table = learned_embedding(frames, width, std=0.5)
        self.blocks = nn.ModuleList(Block(config) for _ in range(depth))
        self.norm = layer_norm(config)
        self.correction = zero_linear(width)

    def forward(self, frames: Tensor) -> Tensor:
        # Blocks and learning rates are made for components of about one, and not for vectors of length one.
        scale = frames.shape[-1] ** 0.5
        x = frames.to(self.temporal_table.dtype) * scale + self.temporal_table[: frames.shape[1]]
        for block in self.blocks:
            x = block(x)
        return frames + self.correction(self.norm(x)).float() / scale


class AudioFusion(nn.Module):
    """Adds a projection of a clip's audio features to its vector (B, E), through a gate that starts at zero."""

    def __init__(self, config: AudioConfig, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.projection = Linear(config.width, width)
        self.gate = nn.Parameter(torch.zeros(width))

    def forward(self, vectors: Tensor, audio: Audio) -> Tensor:
        gate = audio.has_audio[:, None] * self.gate.tanh()
        return vectors + gate * self.projection(self.norm(audio.features)).float()


class _TokenProjection(nn.Module):
    def __init__(self, width: int, embed_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = Linear(width, embed_dim)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(self.norm(tokens.float()))


class Reranker(nn.Module):
    """Text-conditioned pooling of a clip's tokens. It depends on the query, so it can only reorder a shortlist.

    Each video token attends to the caption and to a few learned null tokens. Those that prefer the caption are pooled,
    and added to the clip's embedding. Nothing of the caption is added, since that would match it whatever the clip.
    """

    def __init__(self, architecture: Architecture, uses_patches: bool) -> None:
        """Its video tokens are patches, or else the vectors of whole frames."""
        super().__init__()
        config, width = architecture.reranker, architecture.embed_dim
        assert config is not None
        self.uses_patches = uses_patches
        self.uses_text_tokens = config.text == "tokens"
        self.grid = config.grid if config.video == "patches" else 1
        self.parts = _TokenProjection(architecture.video.width, width) if uses_patches else nn.Identity()
        self.words = _TokenProjection(architecture.text.width, width) if self.uses_text_tokens else nn.Identity()
        self.keys = Adapter(width)
        self.nothing_token = learned_embedding(config.nothing, width)
        self.gate = nn.Parameter(torch.zeros(width))
        self.correction = zero_linear(width)

    def pool_patches(self, patches: Tensor) -> Tensor:
        """(B, T, N, D), with or without a leading class token -> their means on a coarser grid, (B, T, G * G, D)."""
        side = math.isqrt(patches.shape[2])
        grid = patches[:, :, -side * side :].flatten(0, 1).transpose(1, 2).unflatten(2, (side, side)).float()
        cells = F.adaptive_avg_pool2d(grid, min(side, self.grid))
        return cells.flatten(2).transpose(1, 2).unflatten(0, patches.shape[:2])

    def with_video_tokens(self, video: Embeddings, features: Features) -> Embeddings:
        """`features.tokens` come from `pool_patches`."""
        tokens = features.pooled if features.tokens is None else features.tokens.flatten(1, 2)
        return Embeddings(video.vector, l2_normalize(self.parts(tokens)))

    def with_text_tokens(self, text: Embeddings, features: Features) -> Embeddings:
        if features.tokens is None or features.mask is None:
            return text
        mask = features.mask.bool()
        return Embeddings(text.vector, l2_normalize(self.words(features.tokens)) * mask[:, :, None], mask)

    def forward(self, text: Embeddings, video: Embeddings, logit_scale: Tensor) -> Tensor:
        """What each pair's cosine gains, (G, Q, V), within G groups of Q captions and V clips.

        The embeddings have the leading axes (G, Q) and (G, V). `logit_scale` is the inverse temperature.
        """
        assert video.tokens is not None
        keys = text.vector[:, :, None]
        if text.tokens is not None:
            keys = torch.cat([keys, text.tokens], dim=2)
        vector, tokens = video.vector[:, None], video.tokens
        logits = torch.einsum("gqle,gvne->gqvnl", self.keys(keys) * logit_scale, tokens)
        if text.mask is not None:
            logits = logits.masked_fill(F.pad(~text.mask, (1, 0))[:, :, None, None], MASKED)
        relevant = logits.logsumexp(dim=-1)
        irrelevant = (tokens @ l2_normalize(self.nothing_token).T * logit_scale).logsumexp(dim=-1)
        # Dividing the odds by the number of tokens makes the result the same if every frame is repeated.
        log_odds = relevant - irrelevant[:, None] - math.log(tokens.shape[2])
        # The added zero is the option of pooling no token at all.
        weights = F.pad(log_odds, (0, 1)).softmax(dim=-1)[..., :-1]
        pooled = torch.einsum("gqvn,gvne->gqve", weights, tokens)
        # The square root lets the gate, with one weight for each output, learn as fast as the matrix does.
        change = self.gate * len(self.gate) ** 0.5 * pooled + self.correction(pooled)
        # Both are normalised by the same operations, so that no change gives a gain of exactly zero.
        moved = l2_normalize(vector + change) - l2_normalize(vector + torch.zeros_like(change))
        return (keys[:, :, None, 0] * moved).sum(dim=-1)
