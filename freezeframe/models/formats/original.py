"""Importing checkpoints of Frozen in Time and of Graphcore's port. The sizes come from the tensors."""

from __future__ import annotations

from pathlib import Path

from freezeframe.core.errors import ModelError, some_of
from freezeframe.models.architecture import Architecture, Pixels, VideoSpec
from freezeframe.models.assembly import Draft
from freezeframe.models.formats.pretrained import frame_sizes, rename_bert, stack_sizes
from freezeframe.models.formats.tensors import Renamer, read_tensors

_BLOCK = {
    "time_norm": "norm3",
    "time_attention.qkv": "timeattn.qkv",
    "time_attention.out": "timeattn.proj",
    "attention_norm": "norm1",
    "attention.qkv": "attn.qkv",
    "attention.out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}


def import_checkpoint(path: Path) -> Draft:
    names = Renamer(str(path), read_tensors(path), ("module.", "model."))
    if not any(name.startswith("video_model.") for name in names.theirs):
        raise ModelError(
            f"{path} is not a Frozen in Time checkpoint. For any other model, name its folder, not its weights."
        )
    from_graphcore = "loss.logit_scale" in names.theirs
    if from_graphcore:
        names.renamed["logit_scale"] = names["loss.logit_scale"].reshape(())
    # The port trains every norm with the one epsilon that float16 can hold.
    text = rename_bert(names, "text_model.", {"layer_norm_eps": 1e-6} if from_graphcore else {})
    if "text_model.embeddings.token_type_embeddings.weight" in names.theirs:
        names.layer("text.head.pooler", "text_model.pooler.dense")
        text = text.model_copy(update={"pooler": True})
    video = _rename_video(names)
    projected = any(name.startswith(("txt_proj.", "vid_proj.")) for name in names.theirs)
    if projected:
        names.layer("text.head.projection", "txt_proj.1")
        names.layer("video.head.projection", "vid_proj.0")
    unknown = sorted(name for name in names.theirs.keys() - names.used if not name.endswith("_ids"))
    if unknown:
        raise ModelError(f"{path} has tensors that Frozen in Time does not: {some_of(unknown)}.")
    architecture = Architecture(
        text=text,
        video=video,
        pixels=Pixels.frozen_in_time(video.size),
        embed_dim=len(names.renamed["video.head.projection.weight"]) if projected else video.width,
        projected=projected,
    )
    return Draft(str(path), architecture, names.renamed, may_be_new=["logit_"])


def _rename_video(names: Renamer) -> VideoSpec:
    depth = names.blocks("video.blocks", "video_model.blocks", _BLOCK)
    names.layer("video.embed.patches", "video_model.patch_embed.proj")
    names.layer("video.head.norm", "video_model.norm")
    tables = {"class_token": "cls_token", "position_table": "pos_embed", "temporal_table": "temporal_embed"}
    for ours, theirs in tables.items():
        names.renamed[f"video.embed.{ours}"] = names[f"video_model.{theirs}"][0]
    sizes = stack_sizes(names, "video", depth)
    return VideoSpec(
        family="space-time",
        frames=len(names.renamed["video.embed.temporal_table"]),
        heads=max(1, sizes["width"] // 64),
        **frame_sizes(names),
        **sizes,
    )
