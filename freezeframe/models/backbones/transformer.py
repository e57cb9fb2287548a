"""What the built-in backbones share. Each has the stages `embed`, `blocks` and `head`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.batch import Features, Text
from freezeframe.core.errors import ConfigError
from freezeframe.models.architecture import Architecture, TextConfig, VideoConfig
from freezeframe.models.backbones import Backbone, TextBackbone, VideoBackbone
from freezeframe.models.frozen_outputs import FrozenOutputs, Outputs
from freezeframe.models.layers import (
    MASKED,
    Attention,
    Initializer,
    Linear,
    dropout,
    layer_norm,
    learned_embedding,
    reset_linear,
)
from freezeframe.models.renaming import Renamer
from freezeframe.models.settings import ScratchText, ScratchVideo


class TokenEmbedding(nn.Module):
    def __init__(self, config: TextConfig, with_norm: bool = False) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.words = learned_embedding(config.vocabulary, config.width)
        self.position_table = learned_embedding(config.positions, config.width)
        self.norm = layer_norm(config) if with_norm else nn.Identity()

    def forward(self, input_ids: Tensor) -> Tensor:
        """(B, L) -> (B, L, D)."""
        x = F.embedding(input_ids, self.words) + self.position_table[: input_ids.shape[1]]
        return dropout(self.norm(x), self.dropout, self.training)


class PatchEmbed(nn.Conv2d):
    """Normalises frames and projects their patches. Normalising here lets frames reach the device as bytes."""

    mean: Tensor
    spread: Tensor

    def __init__(self, architecture: Architecture, bias: bool = True) -> None:
        config, preprocess = architecture.video, architecture.preprocess
        super().__init__(3, config.width, config.patch, stride=config.patch, bias=bias)
        self.register_buffer("mean", 255 * torch.tensor(preprocess.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("spread", 255 * torch.tensor(preprocess.std).view(3, 1, 1), persistent=False)

    def reset_parameters(self) -> None:
        reset_linear(self)

    def forward(self, frames: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B * T, N, D)."""
        pixels = (frames.flatten(0, 1).to(self.weight.dtype) - self.mean) / self.spread
        return super().forward(pixels).flatten(2).transpose(1, 2)


class ProjectionHead(nn.Module):
    """Takes the pooled token (B, D) into the joint space, (B, E)."""

    def __init__(self, architecture: Architecture, config: TextConfig | VideoConfig, bias: bool = True) -> None:
        super().__init__()
        self.norm = layer_norm(config)
        projected = architecture.projected
        self.projection = Linear(config.width, architecture.embed_dim, bias) if projected else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(self.norm(x))


class Transformer(Backbone):
    has_tokens = True
    embed: nn.Module
    blocks: nn.ModuleList
    head: nn.Module
    frozen_outputs: FrozenOutputs | None = None  # A run sets it.

    def run_lowest(
        self, function: Callable[..., Outputs], *inputs: Tensor, variant: Hashable = None
    ) -> tuple[int, Any]:
        """Returns a depth, and `function(depth, *inputs)`: the embedding's output after so many blocks.

        The depth is 0 unless that output is kept. `variant` is anything else that `function` depends on.
        """
        kept = self.frozen_outputs
        if kept is None or (self.training and not kept.serves_training):
            return 0, function(0, *inputs)
        return kept.depth, kept(partial(function, kept.depth), inputs, (self.training, self.kernels, variant))


class TextTransformer(Transformer, TextBackbone):
    """Families differ in what a token may attend to, and in which token stands for the caption."""

    embed: TokenEmbedding

    def forward(self, text: Text, with_tokens: bool = False) -> Features:
        depth, (x,) = self.run_lowest(self._lowest, *text)
        # The pooled token may attend to every real token in all families, so it needs no causal mask.
        padding = self._padding(x, text.attention_mask)
        bias = self.attention_bias(x, padding)
        for block in list(self.blocks)[depth:]:
            if block is self.blocks[-1] and self.kernels.trim_last_block and not with_tokens:
                return Features(self.head(block(x, padding, self.pooled_token(x, text))[:, 0]))
            x = self.kernels.run_block(partial(block, bias=bias), x)
        return Features(self.head(self.pooled_token(x, text)[:, 0]), x)

    def _lowest(self, depth: int, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        x = self.embed(input_ids)
        for block in list(self.blocks)[:depth]:
            x = block(x, self.attention_bias(x, self._padding(x, attention_mask)))
        return (x,)

    def _padding(self, x: Tensor, attention_mask: Tensor) -> Tensor | None:
        return None if self.always_pad else ((1 - attention_mask.to(x.dtype)) * MASKED)[:, None, None]

    def attention_bias(self, x: Tensor, padding: Tensor | None) -> Tensor | None:
        return padding

    def pooled_token(self, x: Tensor, text: Text) -> Tensor:
        """(B, L, D) -> (B, 1, D)."""
        raise NotImplementedError

    def init_weights(self, settings: ScratchText, initializer: Initializer) -> None:
        initializer.normal_(self.embed.words, settings.word_std)
        initializer.normal_(self.embed.position_table, settings.position_std)

    def no_weight_decay(self) -> set[str]:
        return {"embed.position_table"}

    def token_embedding(self) -> nn.Parameter:
        return self.embed.words


class VisionTransformer(Transformer, VideoBackbone):
    def init_weights(self, settings: ScratchVideo, initializer: Initializer) -> None:
        for embedding in self.embed.parameters(recurse=False):
            initializer.normal_(embedding, settings.position_std)
        for module in self.blocks.modules():
            if isinstance(module, Attention):
                module.qkv.weight.data[: 2 * settings.width] *= settings.attention_gain

    def no_weight_decay(self) -> set[str]:
        """Position and temporal embeddings, and learned tokens."""
        return {name for name, _ in self.named_parameters() if name.endswith(("_table", "_token"))}

    @classmethod
    def resize(cls, weights: dict[str, Tensor], config: VideoConfig, size: int) -> None:
        """Interpolates the position embedding."""
        if size % config.patch:
            raise ConfigError(
                f"model.image_size and eval.sizes take multiples of the patch size, {config.patch}, not {size}."
            )
        name = "video.embed.position_table"
        if name not in weights:
            return
        table = weights[name].float().cpu()
        class_position, patch_positions = table.split([len(table) - config.grid**2, config.grid**2])
        grid = patch_positions.T.reshape(1, -1, config.grid, config.grid)
        grid = F.interpolate(grid, size=size // config.patch, mode="bicubic", antialias=True)
        weights[name] = torch.cat([class_position, grid[0].flatten(1).T])


def drop_patches(patches: Tensor, rate: float) -> Tensor:
    """Patch dropout: (B, T, N, D) -> (B, T, K, D). A clip keeps the same random positions in all its frames."""
    batch, frames, count, width = patches.shape
    kept = torch.rand(batch, count, device=patches.device).topk(max(1, round(count * (1 - rate))), dim=1).indices
    kept_in_each_frame = kept[:, None].expand(-1, frames, -1).flatten(0, 1)
    return select_tokens(patches.flatten(0, 1), kept_in_each_frame).reshape(batch, frames, -1, width)


def select_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """x (B, L, D) at `positions` (B, K) -> (B, K, D). On an IPU, `gather` would fetch each element alone."""
    batch, length, width = x.shape
    rows = positions + length * torch.arange(batch, device=x.device)[:, None]
    return x.reshape(-1, width).index_select(0, rows.flatten()).reshape(batch, -1, width)


def block_sizes(names: Renamer, backbone: str, depth: int) -> dict[str, Any]:
    """Fields of a `TransformerConfig`, from the shapes of imported weights."""
    hidden, width = names.renamed[f"{backbone}.blocks.0.mlp.up.weight"].shape
    return {"width": width, "hidden": hidden, "depth": depth}


def frame_sizes(names: Renamer, stated_size: object = None) -> dict[str, Any]:
    """`patch` and `size` of a `VideoConfig`, likewise."""
    patch = names.renamed["video.embed.patches.weight"].shape[-1]
    grid = math.isqrt(len(names.renamed["video.embed.position_table"]))
    # Patches need not fill the frame: so400m resizes to 384 pixels, and its 27 patches of 14 cover 378 of them.
    fits = isinstance(stated_size, int) and stated_size // patch == grid
    return {"patch": patch, "size": stated_size if fits else patch * grid}
