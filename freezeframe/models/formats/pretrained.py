"""Importing ViT, BERT-like, CLIP and SigLIP weights as transformers saves them.

The names in its files are stable, while its classes change between the versions that we must run on.
"""

from __future__ import annotations

import math
from typing import Any, Mapping

from torch import Tensor

from freezeframe.core.errors import ModelError
from freezeframe.models.architecture import Architecture, Pixels, TextSpec, VideoSpec
from freezeframe.models.assembly import Draft
from freezeframe.models.formats.repository import Repository
from freezeframe.models.formats.tensors import Renamer

DEFAULT_FRAMES = 4
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}

_DISTILBERT = {
    "attention.qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up": "ffn.lin1",
    "mlp.down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
_BERT = {
    "attention.qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_VIT = {
    **_BERT,
    "attention.qkv": ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
}
_CLIP = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": "self_attn.out_proj",
    "attention_norm": "layer_norm1",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
    "mlp_norm": "layer_norm2",
}


def stack_sizes(names: Renamer, tower: str, depth: int) -> dict[str, Any]:
    hidden, width = names.renamed[f"{tower}.blocks.0.mlp.up.weight"].shape
    return {"width": width, "hidden": hidden, "depth": depth}


def _activation(name: str, origin: str) -> Any:
    if name not in (*_ACTIVATIONS, "gelu", "quick_gelu", "relu"):
        raise ModelError(f"{origin} uses the activation '{name}', which is not supported.")
    return _ACTIVATIONS.get(name, name)


def rename_bert(names: Renamer, prefix: str, config: Mapping[str, Any]) -> TextSpec:
    """A BERT-like encoder under `prefix`. Whatever `config` leaves out is BERT's usual value."""
    positions = names[f"{prefix}embeddings.position_embeddings.weight"].float()
    if any(name.startswith(f"{prefix}transformer.") for name in names.theirs):
        depth = names.blocks("text.blocks", f"{prefix}transformer.layer", _DISTILBERT)
    else:
        depth = names.blocks("text.blocks", f"{prefix}encoder.layer", _BERT)
        # A caption is always the first segment, and RoBERTa counts places from after its padding id.
        start = config.get("pad_token_id", 1) + 1 if config.get("model_type") in _ROBERTAS else 0
        positions = positions[start:] + names[f"{prefix}embeddings.token_type_embeddings.weight"][0]
    words = names[f"{prefix}embeddings.word_embeddings.weight"]
    names.renamed.update({"text.embed.words": words, "text.embed.position_table": positions})
    names.layer("text.embed.norm", f"{prefix}embeddings.LayerNorm")
    return TextSpec(
        family="bert",
        vocabulary=len(words),
        positions=len(positions),
        heads=config.get("n_heads") or config.get("num_attention_heads") or max(1, words.shape[1] // 64),
        activation=_activation(config.get("activation") or config.get("hidden_act", "gelu"), names.origin),
        eps=config.get("layer_norm_eps", 1e-12),
        dropout=config.get("dropout", config.get("hidden_dropout_prob", 0.1)),
        attention_dropout=config.get("attention_dropout", config.get("attention_probs_dropout_prob", 0.1)),
        **stack_sizes(names, "text", depth),
    )


def import_text(source: Repository) -> tuple[TextSpec, dict[str, Tensor]]:
    config = source.json("config.json")
    kinds = ("distilbert", "bert", *_ROBERTAS)
    if config.get("model_type") not in kinds or (config.get("position_embedding_type") or "absolute") != "absolute":
        raise ModelError(
            f"model.text: {source.name} is a '{config.get('model_type')}' model. "
            f"Use one of these, with absolute positions: {', '.join(kinds)}."
        )
    names = Renamer(source.name, source.tensors(), ("distilbert.", "bert.", "roberta."))
    spec = rename_bert(names, "", config)
    _require_depth(source, spec.depth, config.get("n_layers") or config.get("num_hidden_layers"))
    return spec, names.renamed


def import_vit(source: Repository) -> tuple[VideoSpec, Pixels, dict[str, Tensor]]:
    """The parts of a space-time tower that an image model has."""
    config = source.json("config.json")
    if config.get("model_type") != "vit":
        raise ModelError(
            f"model.video: {source.name} is a '{config.get('model_type')}' model, not a ViT. "
            "A SigLIP or CLIP model goes in model.init."
        )
    names = Renamer(source.name, source.tensors(), ("vit.",))
    depth = names.blocks("video.blocks", "encoder.layer", _VIT)
    _require_depth(source, depth, config.get("num_hidden_layers"))
    names.layer("video.embed.patches", "embeddings.patch_embeddings.projection")
    names.layer("video.head.norm", "layernorm")
    names.renamed["video.embed.class_token"] = names["embeddings.cls_token"][0]
    names.renamed["video.embed.position_table"] = names["embeddings.position_embeddings"][0]
    spec = VideoSpec(
        family="space-time",
        frames=DEFAULT_FRAMES,
        heads=config.get("num_attention_heads", 12),
        activation=_activation(config.get("hidden_act", "gelu"), source.name),
        **frame_sizes(names, config.get("image_size")),
        **stack_sizes(names, "video", depth),
    )
    statistics = _statistics(source.image_processor(), "vit")
    return spec, Pixels.frozen_in_time(spec.size).model_copy(update=statistics), names.renamed


def frame_sizes(names: Renamer, stated_size: object = None) -> dict[str, Any]:
    patch = names.renamed["video.embed.patches.weight"].shape[-1]
    grid = math.isqrt(len(names.renamed["video.embed.position_table"]))
    # Patches need not fill the picture: so400m resizes to 384 pixels, and its 27 patches of 14 cover 378 of them.
    fits = isinstance(stated_size, int) and stated_size // patch == grid
    return {"patch": patch, "size": stated_size if fits else patch * grid}


def import_image_text(source: Repository) -> Draft:
    """CLIP or SigLIP, as a frame-wise model."""
    config = source.json("config.json")
    family = config.get("model_type")
    if family not in ("clip", "siglip"):
        raise ModelError(
            f"{source.name} is a '{family}' model, and freezeframe loads only 'siglip' and 'clip' as a whole "
            "model. A ViT goes in model.video and a BERT in model.text."
        )
    names = Renamer(source.name, source.tensors())
    stacks = {}
    for tower, theirs in (("text", "text"), ("video", "vision")):
        # A config leaves out what is usual for its kind.
        own = config.get(f"{theirs}_config") or {}
        depth = names.blocks(f"{tower}.blocks", f"{theirs}_model.encoder.layers", _CLIP)
        _require_depth(source, depth, own.get("num_hidden_layers", 12))
        usual = "quick_gelu" if family == "clip" else "gelu_pytorch_tanh"
        stacks[tower] = {
            "family": family,
            "heads": own.get("num_attention_heads", 8 if (family, tower) == ("clip", "text") else 12),
            "activation": _activation(own.get("hidden_act", usual), source.name),
            "eps": own.get("layer_norm_eps", 1e-5 if family == "clip" else 1e-6),
            **stack_sizes(names, tower, depth),
        }
        positions = names[f"{theirs}_model.embeddings.position_embedding.weight"]
        names.renamed[f"{tower}.embed.position_table"] = positions
    names.renamed["text.embed.words"] = names["text_model.embeddings.token_embedding.weight"]
    names.renamed["logit_scale"] = names["logit_scale"].reshape(())
    names.layer("text.head.norm", "text_model.final_layer_norm")
    names.layer("video.head.norm", "vision_model.post_layernorm")
    (_rename_clip_ends if family == "clip" else _rename_siglip_ends)(names)
    stated_size = (config.get("vision_config") or {}).get("image_size")
    video = VideoSpec(frames=DEFAULT_FRAMES, **frame_sizes(names, stated_size), **stacks["video"])
    architecture = Architecture(
        text=TextSpec(
            vocabulary=len(names.renamed["text.embed.words"]),
            positions=len(names.renamed["text.embed.position_table"]),
            **stacks["text"],
        ),
        video=video,
        pixels=_pixels(source.image_processor(), video),
        embed_dim=len(names.renamed["text.head.projection.weight"]),
    )
    return Draft(source.name, architecture, names.renamed, may_be_new=["logit_bias"])


def _rename_clip_ends(names: Renamer) -> None:
    names.layer("video.embed.patches", "vision_model.embeddings.patch_embedding", parts=["weight"])
    names.renamed["video.embed.class_token"] = names["vision_model.embeddings.class_embedding"][None]
    names.layer("video.embed.norm", "vision_model.pre_layrnorm")  # Sic.
    names.layer("video.head.projection", "visual_projection", parts=["weight"])
    names.layer("text.head.projection", "text_projection", parts=["weight"])


def _rename_siglip_ends(names: Renamer) -> None:
    names.layer("video.embed.patches", "vision_model.embeddings.patch_embedding")
    names.renamed["video.head.probe_token"] = names["vision_model.head.probe"][0]
    for part in ("weight", "bias"):
        names.renamed[f"video.head.attention.qkv.{part}"] = names[f"vision_model.head.attention.in_proj_{part}"]
    names.layer("video.head.attention.out", "vision_model.head.attention.out_proj")
    names.layer("video.head.mlp_norm", "vision_model.head.layernorm")
    names.layer("video.head.mlp.up", "vision_model.head.mlp.fc1")
    names.layer("video.head.mlp.down", "vision_model.head.mlp.fc2")
    names.layer("text.head.projection", "text_model.head")
    names.renamed["logit_bias"] = names["logit_bias"].reshape(())


def _require_depth(source: Repository, found: int, stated: int | None) -> None:
    if stated not in (None, found):
        raise ModelError(f"{source.name} has the weights of {found} blocks, but its config says {stated}.")


def _statistics(processor: Mapping[str, Any], family: str) -> dict[str, Any]:
    clip = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    mean, std = clip if family == "clip" else ((0.5,) * 3, (0.5,) * 3)
    if not processor.get("do_normalize", True):
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    stated = {"mean": processor.get("image_mean") or mean, "std": processor.get("image_std") or std}
    return {name: (value,) * 3 if isinstance(value, (int, float)) else tuple(value) for name, value in stated.items()}


def _pixels(processor: Mapping[str, Any], video: VideoSpec) -> Pixels:
    size = processor.get("size", video.size)
    side = size if isinstance(size, int) else size.get("shortest_edge") or size.get("height") or video.size
    cropped = processor.get("do_center_crop", video.family == "clip")
    return Pixels(
        short_side=max(side, video.size),
        crop=video.size if cropped else None,
        interpolation="bilinear" if processor.get("resample") == 2 else "bicubic",
        **_statistics(processor, video.family),
    )
