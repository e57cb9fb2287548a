"""CLIP (Radford et al., 2021), applied to each frame as in CLIP4Clip (Luo et al., 2021, arXiv 2104.08860)."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar, Mapping

import torch
from torch import Tensor, nn

from freezeframe.batch import Features, Text
from freezeframe.core.errors import ModelError
from freezeframe.models.architecture import DEFAULT_FRAMES, Architecture, PreprocessConfig, TextConfig, VideoConfig
from freezeframe.models.backbones import Pretrained, register_backbone
from freezeframe.models.backbones.clip_names import THEIR_TOWERS, transformers_names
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
from freezeframe.models.hub import EXPORTED_FRAMES, Repository
from freezeframe.models.layers import MASKED, Block, layer_norm, learned_embedding
from freezeframe.models.renaming import Renamer, activation_of, pixel_statistics

# transformers leaves a value out of a saved config if it is the default.
_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "num_attention_heads": 12}
PIXEL_STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_INTERPOLATIONS: dict[int, Any] = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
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
        if patch_dropout:
            depth, x = 0, self.embed(frames)
            patches = drop_patches(x[:, 1:].unflatten(0, clips), patch_dropout).flatten(0, 1)
            x = torch.cat([x[:, :1], patches], dim=1)
        else:
            depth, (x,) = self.run_lowest(self._lowest, frames.flatten(0, 1))
        trim = self.kernels.trim_last_block and not with_tokens
        for block in list(self.blocks)[depth:]:
            query = x[:, :1] if trim and block is self.blocks[-1] else None
            x = self.kernels.run_block(partial(block, query=query), x)
        return Features(self.head(x[:, 0]).reshape(*clips, -1), x.reshape(*clips, *x.shape[1:]))

    def _lowest(self, depth: int, frames: Tensor) -> tuple[Tensor]:
        """(F, 3, S, S) -> (F, 1 + N, D)."""
        x = self.embed(frames[None])
        for block in list(self.blocks)[:depth]:
            x = block(x)
        return (x,)

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        return import_vision(repository, _DEFAULTS, _PROCESSOR_DEFAULTS)._replace(new=("logit_bias",))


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
        return import_text(repository, {**_DEFAULTS, "num_attention_heads": 8})


def import_text(repository: Repository, defaults: Mapping[str, Any]) -> Pretrained:
    """CLIP's or SigLIP's text encoder."""
    names, sizes = _import_tower(repository, "text", defaults)
    words = names.renamed["text.embed.words"]
    config = TextConfig(vocabulary=len(words), positions=len(names.renamed["text.embed.position_table"]), **sizes)
    return Pretrained(config, names.renamed, embed_dim=len(names.renamed["text.head.projection.weight"]))


def import_vision(
    repository: Repository, defaults: Mapping[str, Any], processor_defaults: Mapping[str, Any]
) -> Pretrained:
    """Likewise their image encoder, with the preprocessing and the temperature."""
    names, sizes = _import_tower(repository, "video", defaults)
    for name, value in names.renamed.items():
        if name.endswith("_token") or name.startswith("logit_"):
            names.renamed[name] = value.reshape((1, -1) if name.endswith("_token") else ())
    stated_size = (repository.config.get("vision_config") or {}).get("image_size")
    config = VideoConfig(
        frames=repository.config.get(EXPORTED_FRAMES, DEFAULT_FRAMES), **frame_sizes(names, stated_size), **sizes
    )

    return Pretrained(config, names.renamed, preprocess=_preprocess(repository, processor_defaults, config.size))


def _preprocess(repository: Repository, defaults: Mapping[str, Any], size: int) -> PreprocessConfig:
    """What its image processor does, for a model that takes frames of `size`. What we cannot do is refused."""
    processor = {**defaults, **{key: value for key, value in repository.image_processor().items() if value is not None}}

    def unsupported(key: str) -> ModelError:
        return ModelError(
            f"The image processor of {repository.name} sets {key} to {processor[key]}, which our preprocessing of "
            f"frames to {size} x {size} pixels does not have."
        )

    if processor.get("resample", 3) not in _INTERPOLATIONS:
        raise unsupported("resample")
    sides = processor.get("size", size)
    sides = {key: side for key, side in sides.items() if side} if isinstance(sides, dict) else {"shortest_edge": sides}
    is_cropped = bool(processor.get("do_center_crop"))
    if is_cropped and not processor.get("do_resize", True):
        raise unsupported("do_resize")
    if sides.keys() == {"height", "width"}:
        if sides["height"] != sides["width"] or (is_cropped and sides["height"] > size):
            raise unsupported("size")
        is_cropped = False  # The frame is squashed to the size of the crop, which then removes nothing.
    elif sides.keys() != {"shortest_edge"}:
        raise unsupported("size")
    return PreprocessConfig(
        short_side=max(size, *sides.values()),
        crop=size if is_cropped else None,
        interpolation=_INTERPOLATIONS[processor.get("resample", 3)],
        **pixel_statistics(processor, defaults),
    )


def _import_tower(repository: Repository, tower: str, defaults: Mapping[str, Any]) -> tuple[Renamer, dict[str, Any]]:
    """Its weights under our names, and the fields of its `BackboneConfig`."""
    stated = {**defaults, **(repository.config.get(f"{THEIR_TOWERS[tower]}_config") or {})}
    names = Renamer(repository.name, repository.tensors)
    depth = names.count_blocks(f"{THEIR_TOWERS[tower]}_model.encoder.layers")
    repository.require_depth(depth, stated.get("num_hidden_layers", 12))
    for ours, theirs in transformers_names(repository.model_type, tower, depth).items():
        names.stack(ours, theirs)
    return names, {
        "family": repository.model_type,
        "heads": stated["num_attention_heads"],
        "activation": activation_of(stated["hidden_act"], repository.name),
        "eps": stated["layer_norm_eps"],
        **block_sizes(names, tower, depth),
    }
