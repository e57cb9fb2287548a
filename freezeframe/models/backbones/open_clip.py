"""Checkpoints in the names of OpenAI's CLIP: those of open_clip, and of CLIP4Clip with its sequential head."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor, nn

from freezeframe.batch import Features
from freezeframe.core.console import warn_once
from freezeframe.core.errors import ModelError, some_of
from freezeframe.core.settings import Settings
from freezeframe.models.architecture import DEFAULT_FRAMES, Architecture, PreprocessConfig, TextConfig, VideoConfig
from freezeframe.models.backbones import register_backbone
from freezeframe.models.backbones.clip import PIXEL_STATISTICS, ClipVision
from freezeframe.models.backbones.transformer import block_sizes, frame_sizes
from freezeframe.models.hub import Renamer
from freezeframe.models.layers import Block, learned_embedding
from freezeframe.models.tensors import fingerprint_tensors

CONFIG_FILE = "open_clip_config.json"
WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
# Our name for each layer of a block, and theirs. The fused projection is renamed to look like a layer.
_BLOCK = {
    "attention.qkv": "attn.in_proj",
    "attention.out": "attn.out_proj",
    "attention_norm": "ln_1",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "mlp_norm": "ln_2",
}
_HEAD_WIDTHS = {1280: 80, 1408: 88, 1664: 104}  # Of ViT-H, g and bigG. All others have 64.
_NOT_WEIGHTS = {"input_resolution", "context_length", "vocab_size", "attn_mask"}
# Settings that change the computation, though not the weights' shapes, and the values that our backbones have.
_REQUIRED = {
    "vision_cfg": {"pool_type": "tok", "final_ln_after_pool": False, "pos_embed_type": "learnable"},
    "text_cfg": {"pool_type": "argmax", "no_causal_mask": False, "embed_cls": False},
}
_CLIP4CLIP_FRAMES = 12


class SequentialOptions(Settings):
    layers: int = 4


class SequentialHead(nn.Module):
    """CLIP4Clip's `seqTransf`: a residual transformer over frame vectors (B, T, E), before they are normalised."""

    def __init__(self, architecture: Architecture, layers: int) -> None:
        super().__init__()
        self.temporal_table = learned_embedding(architecture.video.frames, architecture.embed_dim)
        self.blocks = nn.ModuleList(Block(architecture.text) for _ in range(layers))

    def forward(self, frames: Tensor) -> Tensor:
        x = frames + self.temporal_table[: frames.shape[1]]
        for block in self.blocks:
            x = block(x)
        return x + frames


@register_backbone("clip4clip")
class Clip4ClipVision(ClipVision):
    config_type = SequentialOptions
    model_types = ()
    mixes_frames = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.sequence = SequentialHead(architecture, self.options.layers)

    def stages(self) -> list[nn.Module]:
        """The sequential head is no block: it runs, and stays trainable, with the projection."""
        return super().stages()[:-1]

    def forward(self, frames: Tensor, with_tokens: bool = False, patch_dropout: float = 0.0) -> Features:
        features = super().forward(frames, with_tokens, patch_dropout)
        return features._replace(pooled=self.sequence(features.pooled))

    def fingerprint(self) -> str:
        return super().fingerprint() + fingerprint_tensors(self.sequence.state_dict())


def has_openai_names(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(("visual.", "module.visual.", "clip.visual.", "module.clip.")) for name in tensors)


def import_open_clip(
    origin: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any], quick_gelu: bool | None
) -> tuple[Architecture, dict[str, Tensor]]:
    """`config` is that of `open_clip_config.json`, if there is one. The sizes come from the tensors."""
    is_clip4clip = any("clip.visual." in name for name in tensors)
    as_layers = {name.replace("in_proj_", "in_proj."): value for name, value in tensors.items()}
    names = Renamer(origin, as_layers, ("module.", "clip.", "text."))
    stated = config.get("model_cfg", {})
    _require_supported(names, stated)
    if quick_gelu is None and not (stated or is_clip4clip):
        warn_once(
            f"{origin} does not say which activation it has, so GELU is taken. For OpenAI's weights and those with "
            "'quickgelu' in their name, set model.quick_gelu=true."
        )
    if quick_gelu is None:
        quick_gelu = stated.get("quick_gelu", is_clip4clip)
    shared = {"family": "clip", "activation": "quick_gelu" if quick_gelu else "gelu", "eps": 1e-5}

    sizes = _import_tower(names, "text", "", "ln_final", "text_projection")
    words = names.renamed["text.embed.words"] = names["token_embedding.weight"]
    text = TextConfig(
        vocabulary=len(words),
        positions=len(names["positional_embedding"]),
        heads=stated.get("text_cfg", {}).get("heads") or max(1, sizes["width"] // 64),
        **sizes,
        **shared,
    )
    sizes = _import_tower(names, "video", "visual.", "visual.ln_post", "visual.proj")
    names.layer("video.embed.patches", "visual.conv1", parts=["weight"])
    names.layer("video.embed.norm", "visual.ln_pre")
    names.renamed["video.embed.class_token"] = names["visual.class_embedding"][None]
    head_width = stated.get("vision_cfg", {}).get("head_width") or _HEAD_WIDTHS.get(sizes["width"], 64)
    video = VideoConfig(
        frames=_CLIP4CLIP_FRAMES if is_clip4clip else DEFAULT_FRAMES,
        heads=max(1, sizes["width"] // head_width),
        **frame_sizes(names),
        **sizes,
        **shared,
    )
    if "transformerClip.resblocks.0.ln_1.weight" in names.theirs:
        layers = names.blocks("video.sequence.blocks", "transformerClip.resblocks", _BLOCK)
        names.renamed["video.sequence.temporal_table"] = names["frame_position_embeddings.weight"]
        video = video.model_copy(update={"family": "clip4clip", "options": {"layers": layers}})
    names.renamed["logit_scale"] = names["logit_scale"].reshape(())
    if "logit_bias" in names.theirs:
        names.renamed["logit_bias"] = names["logit_bias"].reshape(())
    if unknown := sorted(names.theirs.keys() - names.used - _NOT_WEIGHTS):
        raise ModelError(
            f"{origin} has layers that our CLIP backbones lack: {some_of(unknown)}. "
            "Of CLIP4Clip's heads, meanP and seqTransf are supported."
        )
    preprocess = _preprocess(config.get("preprocess_cfg", {}), video.size)
    embed_dim = len(names.renamed["text.head.projection.weight"])
    return Architecture(text=text, video=video, preprocess=preprocess, embed_dim=embed_dim), names.renamed


def _require_supported(names: Renamer, stated: Mapping[str, Any]) -> None:
    if "visual.class_embedding" not in names.theirs or "token_embedding.weight" not in names.theirs:
        raise ModelError(
            f"{names.origin} is an open_clip model without CLIP's own ViT and text transformer, such as a ResNet, "
            "ConvNeXt or timm one. If it has a transformers version, name that."
        )
    for section, required in _REQUIRED.items():
        for key, value in required.items():
            if stated.get(section, {}).get(key, value) != value:
                raise ModelError(f"{names.origin} sets {section}.{key}, which our CLIP backbones do not have.")


def _import_tower(names: Renamer, ours: str, prefix: str, norm: str, projection: str) -> dict[str, Any]:
    """Renames what both towers have, and returns the sizes of the blocks."""
    depth = names.blocks(f"{ours}.blocks", f"{prefix}transformer.resblocks", _BLOCK)
    names.renamed[f"{ours}.embed.position_table"] = names[f"{prefix}positional_embedding"]
    names.layer(f"{ours}.head.norm", norm)
    names.renamed[f"{ours}.head.projection.weight"] = names[projection].T
    return block_sizes(names, ours, depth)


def _preprocess(stated: Mapping[str, Any], size: int) -> PreprocessConfig:
    return PreprocessConfig(
        short_side=size,
        crop=None if stated.get("resize_mode") == "squash" else size,
        interpolation="bilinear" if stated.get("interpolation") == "bilinear" else "bicubic",
        mean=stated.get("mean", PIXEL_STATISTICS["image_mean"]),
        std=stated.get("std", PIXEL_STATISTICS["image_std"]),
    )
