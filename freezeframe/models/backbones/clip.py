"""CLIP (Radford et al., 2021), applied to each frame as in CLIP4Clip (Luo et al., 2021, arXiv 2104.08860)."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar, Mapping

import torch
from torch import Tensor, nn

from freezeframe.batch import Features, Text
from freezeframe.models.architecture import DEFAULT_FRAMES, Architecture, PreprocessConfig, TextConfig, VideoConfig
from freezeframe.models.backbones import Pretrained, register_backbone
from freezeframe.models.backbones.transformer import (
    PatchEmbed,
    ProjectionHead,
    TextTransformer,
    TokenEmbedding,
    VisionTransformer,
    block_sizes,
    drop_patches,
    frame_sizes,
    select_tokens,
)
from freezeframe.models.hub import EXPORTED_FRAMES, Renamer, Repository, activation_of, pixel_statistics
from freezeframe.models.layers import MASKED, Block, layer_norm, learned_embedding

# Our name for each layer of a block, and transformers'.
BLOCK_NAMES = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": "self_attn.out_proj",
    "attention_norm": "layer_norm1",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
    "mlp_norm": "layer_norm2",
}
# transformers leaves a value out of a saved config if it is the default.
_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "num_attention_heads": 12}
PIXEL_STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSOR_DEFAULTS = {**PIXEL_STATISTICS, "do_center_crop": True}


class ClipEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        config = architecture.video
        self.patches = PatchEmbed(architecture, bias=False)
        self.class_token = learned_embedding(1, config.width)
        self.position_table = learned_embedding(1 + config.grid**2, config.width)
        self.norm = layer_norm(config)

    def forward(self, frames: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B * T, 1 + N, D)."""
        patches = self.patches(frames)
        class_token = self.class_token.expand(patches.shape[0], 1, -1).to(patches.dtype)
        return self.norm(torch.cat([class_token, patches], dim=1) + self.position_table)


@register_backbone("clip")
class ClipVision(VisionTransformer):
    per_frame = True
    model_types: ClassVar[tuple[str, ...]] = ("clip",)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        config = architecture.video
        self.embed = ClipEmbedding(architecture)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.head = ProjectionHead(architecture, config, bias=False)

    def forward(self, frames: Tensor, with_tokens: bool = False, patch_dropout: float = 0.0) -> Features:
        """The tokens are the last block's output, with the class token first."""
        clips = frames.shape[:2]
        x = self.embed(frames)
        if patch_dropout:
            patches = drop_patches(x[:, 1:].unflatten(0, clips), patch_dropout).flatten(0, 1)
            x = torch.cat([x[:, :1], patches], dim=1)
        trim = self.kernels.trim_last_block and not with_tokens
        for block in self.blocks:
            query = x[:, :1] if trim and block is self.blocks[-1] else None
            x = self.kernels.run_block(partial(block, query=query), x)
        return Features(self.head(x[:, 0]).reshape(*clips, -1), x.reshape(*clips, *x.shape[1:]))

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        names = Renamer(repository.name, repository.tensors)
        names.layer("video.embed.patches", "vision_model.embeddings.patch_embedding", parts=["weight"])
        names.renamed["video.embed.class_token"] = names["vision_model.embeddings.class_embedding"][None]
        names.layer("video.embed.norm", "vision_model.pre_layrnorm")  # transformers spells it so.
        names.layer("video.head.projection", "visual_projection", parts=["weight"])
        return import_vision(repository, names, _DEFAULTS, _PROCESSOR_DEFAULTS)._replace(new=("logit_bias",))


@register_backbone("clip")
class ClipText(TextTransformer):
    model_types = ("clip",)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        config = architecture.text
        self.embed = TokenEmbedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.head = ProjectionHead(architecture, config, bias=False)

    def attention_bias(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """A causal mask, which also hides the padding from every real token."""
        positions = torch.arange(x.shape[1], device=x.device)
        return ((positions[None, :] > positions[:, None]).to(x.dtype) * MASKED)[None, None]

    def pooled_token(self, x: Tensor, text: Text) -> Tensor:
        """The end-of-text token."""
        last = text.attention_mask.long().sum(dim=1) - 1
        return select_tokens(x, last[:, None])

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        names = Renamer(repository.name, repository.tensors)
        names.layer("text.head.projection", "text_projection", parts=["weight"])
        return import_text(repository, names, {**_DEFAULTS, "num_attention_heads": 8})


def import_text(repository: Repository, names: Renamer, defaults: Mapping[str, Any]) -> Pretrained:
    """Adds the layers that CLIP's and SigLIP's text encoders name alike to `names`, which has the projection."""
    sizes = _import_blocks(repository, names, "text", "text", defaults)
    words = names["text_model.embeddings.token_embedding.weight"]
    names.renamed["text.embed.words"] = words
    names.layer("text.head.norm", "text_model.final_layer_norm")
    config = TextConfig(vocabulary=len(words), positions=len(names.renamed["text.embed.position_table"]), **sizes)
    return Pretrained(config, names.renamed, embed_dim=len(names.renamed["text.head.projection.weight"]))


def import_vision(
    repository: Repository, names: Renamer, defaults: Mapping[str, Any], processor_defaults: Mapping[str, Any]
) -> Pretrained:
    """Likewise for their image encoders, with the preprocessing and the temperature."""
    sizes = _import_blocks(repository, names, "video", "vision", defaults)
    names.layer("video.head.norm", "vision_model.post_layernorm")
    names.renamed["logit_scale"] = names["logit_scale"].reshape(())
    stated_size = (repository.config.get("vision_config") or {}).get("image_size")
    config = VideoConfig(
        frames=repository.config.get(EXPORTED_FRAMES, DEFAULT_FRAMES), **frame_sizes(names, stated_size), **sizes
    )

    processor = repository.image_processor()
    side = processor.get("size", config.size)
    if not isinstance(side, int):
        side = side.get("shortest_edge") or side.get("height") or config.size
    preprocess = PreprocessConfig(
        short_side=max(side, config.size),
        crop=config.size if processor.get("do_center_crop", processor_defaults.get("do_center_crop")) else None,
        interpolation="bilinear" if processor.get("resample") == 2 else "bicubic",
        **pixel_statistics(processor, processor_defaults),
    )
    return Pretrained(config, names.renamed, preprocess=preprocess)


def _import_blocks(
    repository: Repository, names: Renamer, ours: str, theirs: str, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Renames one encoder's blocks and position embedding, and returns the fields of its `BackboneConfig`."""
    stated = {**defaults, **(repository.config.get(f"{theirs}_config") or {})}
    depth = names.blocks(f"{ours}.blocks", f"{theirs}_model.encoder.layers", BLOCK_NAMES)
    repository.require_depth(depth, stated.get("num_hidden_layers", 12))
    names.renamed[f"{ours}.embed.position_table"] = names[f"{theirs}_model.embeddings.position_embedding.weight"]
    return {
        "family": repository.config["model_type"],
        "heads": stated["num_attention_heads"],
        "activation": activation_of(stated["hidden_act"], repository.name),
        "eps": stated["layer_norm_eps"],
        **block_sizes(names, ours, depth),
    }
