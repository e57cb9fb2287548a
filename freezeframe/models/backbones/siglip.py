"""SigLIP (Zhai et al., 2023) and the fixed-resolution SigLIP 2 models, applied to each frame."""

from __future__ import annotations

from functools import partial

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
from freezeframe.models.token_merging import run_with_token_merging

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
        clips = frames.shape[:2]
        x = self.embed(frames)
        if patch_dropout:
            x = drop_patches(x.unflatten(0, clips), patch_dropout).flatten(0, 1)
        if self.kernels.merged_tokens and not with_tokens:
            return Features(self._with_fewer_tokens(frames, x.unflatten(0, clips)))
        for block in self.blocks:
            x = self.kernels.run_block(block, x)
        return Features(self.head(x).reshape(*clips, -1), x.reshape(*clips, *x.shape[1:]))

    def _with_fewer_tokens(self, frames: Tensor, x: Tensor) -> Tensor:
        """x (B, T, N, D) -> (B, T, E). Each clip's own footage decides between patch reuse and token merging."""
        if not self.kernels.reuses_patches:
            return self._with_merged_tokens(x)
        has_changed = changed_patches(frames, self._patch)
        is_still = has_changed.float().mean(dim=(1, 2)) <= MOST_CHANGED
        pooled = x.new_empty(*x.shape[:2], self.embed_dim)
        if is_still.any():
            tokens = run_with_patch_reuse(self.blocks, x[is_still].flatten(0, 1), has_changed[is_still].flatten(0, 1))
            pooled[is_still] = self.head(tokens).unflatten(0, (-1, x.shape[1])).to(pooled.dtype)
        if not is_still.all():
            pooled[~is_still] = self._with_merged_tokens(x[~is_still]).to(pooled.dtype)
        return pooled

    def _with_merged_tokens(self, x: Tensor) -> Tensor:
        kernels = self.kernels
        merged = run_with_token_merging(self.blocks, x.flatten(0, 1), kernels.merged_tokens, kernels.run_block)
        return self.head(merged.x, merged.attention_bias).unflatten(0, x.shape[:2])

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
