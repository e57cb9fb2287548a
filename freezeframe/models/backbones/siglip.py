"""SigLIP (Zhai et al., 2023) and the fixed-resolution SigLIP 2 models, applied to each frame."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from freezeframe.batch import Features, Text
from freezeframe.models.architecture import Architecture, VideoConfig
from freezeframe.models.backbones import Pretrained, register_backbone
from freezeframe.models.backbones.clip import import_text, import_vision
from freezeframe.models.backbones.transformer import (
    PatchEmbed,
    ProjectionHead,
    TextTransformer,
    TokenEmbedding,
    VisionTransformer,
    drop_patches,
)
from freezeframe.models.focus import with_focus
from freezeframe.models.hub import Repository
from freezeframe.models.layers import Attention, Block, Mlp, layer_norm, learned_embedding
from freezeframe.models.patch_reuse import MOST_CHANGED, changed_patches, run_with_patch_reuse
from freezeframe.models.token_merging import MergedTokens, merge_counts, run_with_token_merging

# transformers leaves a value out of a saved config if it is the default.
_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_attention_heads": 12}


class SiglipEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.patches = PatchEmbed(architecture)
        self.position_table = learned_embedding(architecture.video.grid**2, architecture.video.width)

    def forward(self, frames: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B * T, N, D)."""
        return self.patches(frames).contiguous() + self.position_table


class AttentionPool(nn.Module):
    """One learned query attends to the patches: (B, N, D) -> (B, D)."""

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.norm = layer_norm(config)
        self.probe_token = learned_embedding(1, config.width)
        self.attention = Attention(config)
        self.mlp_norm = layer_norm(config)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        pooled = self.attention(self.norm(x), bias, query=self.probe_token.expand(x.shape[0], 1, -1))[:, 0]
        return pooled + self.mlp(self.mlp_norm(pooled))


@register_backbone("siglip")
class SiglipVision(VisionTransformer):
    per_frame = True
    can_focus = True
    starts_graphs = True
    model_types = ("siglip",)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        config = architecture.video
        self.embed = SiglipEmbedding(architecture)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.head = AttentionPool(config)
        self._grid, self._patch = config.grid, config.patch

    def forward(self, frames: Tensor, with_tokens: bool = False, patch_dropout: float = 0.0) -> Features:
        """The tokens are the last block's output."""
        if self.focuses:
            return with_focus(frames, partial(self._encode, with_tokens=True), self.head, self._grid)
        return self._encode(frames, with_tokens, patch_dropout)

    def _encode(self, frames: Tensor, with_tokens: bool, patch_dropout: float = 0.0) -> Features:
        clips, kernels = frames.shape[:2], self.kernels
        outputs: tuple[Tensor, ...]
        if patch_dropout:
            x = drop_patches(self.embed(frames).unflatten(0, clips), patch_dropout).flatten(0, 1)
            merges = merge_counts(x.shape[1], len(self.blocks), 0 if with_tokens else kernels.merged_tokens)
            outputs = self._finish(MergedTokens(x), merges, depth=0)
        elif with_tokens:
            outputs = kernels.start_graph(self._with_tokens, frames.flatten(0, 1))()
        elif kernels.merged_tokens and kernels.reuses_patches:
            return Features(self._with_fewer_tokens(frames))
        else:
            outputs = kernels.start_graph(self._pooled, frames.flatten(0, 1))()
        return Features(*(output.reshape(*clips, *output.shape[1:]) for output in outputs))

    def _with_fewer_tokens(self, frames: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B, T, E). Each clip's own footage decides between patch reuse and token merging."""
        has_changed = changed_patches(frames, self._patch)
        is_still = has_changed.float().mean(dim=(1, 2)) <= MOST_CHANGED
        start, started = self.kernels.start_graph, []
        if is_still.any():
            started.append((is_still, start(self._with_patch_reuse, frames[is_still], has_changed[is_still])))
        if not is_still.all():
            started.append((~is_still, start(self._pooled, frames[~is_still].flatten(0, 1))))
        pooled = torch.empty(*frames.shape[:2], self.embed_dim, device=frames.device)
        for clips, wait in started:
            (vectors,) = wait()
            pooled[clips] = vectors.float().reshape(-1, *pooled.shape[1:])
        return pooled

    def _with_patch_reuse(self, frames: Tensor, has_changed: Tensor) -> tuple[Tensor]:
        """(B, T, 3, S, S) and (B, T, N) -> (B, T, E)."""
        blocks = list(self.blocks)

        def lowest(depth: int, frames: Tensor, has_changed: Tensor) -> tuple[Tensor]:
            x = self.embed(frames)
            if depth:
                x = run_with_patch_reuse(blocks[:depth], x, has_changed.flatten(0, 1))
            return (x.reshape(*has_changed.shape, -1),)

        depth, (x,) = self.run_lowest(lowest, frames, has_changed)
        tokens = run_with_patch_reuse(blocks[depth:], x.flatten(0, 1), has_changed.flatten(0, 1))
        return (self.head(tokens).reshape(*frames.shape[:2], -1),)

    def _pooled(self, frames: Tensor) -> tuple[Tensor]:
        """(F, 3, S, S) -> (F, E)."""
        return self._each_frame(frames, self.kernels.merged_tokens)[:1]

    def _with_tokens(self, frames: Tensor) -> tuple[Tensor, ...]:
        return self._each_frame(frames, merged_share=0.0)

    def _each_frame(self, frames: Tensor, merged_share: float) -> tuple[Tensor, Tensor]:
        merges = merge_counts(self._grid**2, len(self.blocks), merged_share)

        def lowest(depth: int, frames: Tensor) -> MergedTokens:
            return run_with_token_merging(list(self.blocks)[:depth], merges, MergedTokens(self.embed(frames[None])))

        depth, tokens = self.run_lowest(lowest, frames, variant=merged_share)
        return self._finish(MergedTokens(*tokens), merges, depth)

    def _finish(self, tokens: MergedTokens, merges: list[int], depth: int) -> tuple[Tensor, Tensor]:
        """From the tokens after `depth` blocks to each frame's vector (F, E) and last tokens (F, L, D)."""
        tokens = run_with_token_merging(list(self.blocks)[depth:], merges[depth:], tokens, self.kernels.run_block)
        return self.head(tokens.x, tokens.attention_bias), tokens.x

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        return import_vision(repository, _DEFAULTS, {})


@register_backbone("siglip")
class SiglipText(TextTransformer):
    model_types = ("siglip",)
    always_pad = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        config = architecture.text
        self.embed = TokenEmbedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.head = ProjectionHead(architecture, config)

    def pooled_token(self, x: Tensor, text: Text) -> Tensor:
        """The last position, even if it is padding."""
        return x[:, -1:]

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        return import_text(repository, _DEFAULTS)
