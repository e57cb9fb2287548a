"""The space-time transformer of Frozen in Time (Bain et al., 2021, arXiv 2104.00650).

It starts from a ViT, from scratch, or from a checkpoint of the original code or of Graphcore's port.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.batch import Features
from freezeframe.core.errors import ModelError, some_of
from freezeframe.models.architecture import DEFAULT_FRAMES, Architecture, PreprocessConfig, VideoConfig
from freezeframe.models.backbones import Pretrained, register_backbone
from freezeframe.models.backbones.bert import BERT_BLOCK, import_bert
from freezeframe.models.backbones.transformer import (
    PatchEmbed,
    ProjectionHead,
    VisionTransformer,
    block_sizes,
    drop_patches,
    frame_sizes,
)
from freezeframe.models.hub import Repository
from freezeframe.models.layers import MASKED, Attention, Mlp, layer_norm, learned_embedding, zero_linear
from freezeframe.models.renaming import Renamer, activation_of, pixel_statistics
from freezeframe.models.weights import LoadedWeights

_MOST_TOKENS_UNDER_A_MASK = 32  # So few take less time in one masked attention than it takes to sort them into groups.
# Our name for each layer of a block, and its name in transformers' ViT and in the original code.
_VIT_BLOCK = {
    **BERT_BLOCK,
    "attention.qkv": ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
}
_ORIGINAL_BLOCK = {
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


class DividedAttention(Attention):
    """Attention over time or over space. A patch attends to the class token and to its group: the same position in
    every frame, or its own frame. The class token attends to every token."""

    def __init__(self, config: VideoConfig, over_time: bool) -> None:
        super().__init__(config)
        self.over_time = over_time
        if over_time:
            # The original starts with zero q, k and v under a projection of ones. That gets no gradient, because
            # the next layer norm cancels it.
            self.out = zero_linear(config.width)

    def forward(self, x: Tensor, frames: int, query: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """x (B, 1 + frames * N, D) -> the same; or (B, 1, D), given the class token as `query`."""
        if query is not None:
            return super().forward(x, query=query)
        if self.kernels.fused_attention and x.shape[1] <= _MOST_TOKENS_UNDER_A_MASK:
            return super().forward(x, self._mask(x, frames))
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        # `split` has a cheaper backward pass than two slices, each of which fills a whole gradient.
        (class_query, patch_queries), keys, values = (part.split([1, x.shape[1] - 1], dim=1) for part in (q, k, v))
        patch_queries = self._groups(patch_queries, frames).flatten(0, 1)
        patches = self.attend(patch_queries, self._with_class(keys, frames), self._with_class(values, frames))
        return self.out(torch.cat([self.attend(class_query, k, v), self._ungrouped(patches, x.shape[0])], dim=1))

    def _mask(self, x: Tensor, frames: int) -> Tensor:
        """(1, 1, L, L): it hides the patches of different groups from each other."""
        patches, per_frame = torch.arange(x.shape[1] - 1, device=x.device), (x.shape[1] - 1) // frames
        groups = patches % per_frame if self.over_time else patches // per_frame
        return F.pad((groups[:, None] != groups) * MASKED, (1, 0, 1, 0))[None, None]

    def _groups(self, patches: Tensor, frames: int) -> Tensor:
        """(B, T * N, D) -> (B, groups, members, D)."""
        by_frame = patches.reshape(patches.shape[0], frames, -1, patches.shape[-1])
        return by_frame.transpose(1, 2) if self.over_time else by_frame

    def _with_class(self, class_and_patches: Sequence[Tensor], frames: int) -> Tensor:
        """(B * groups, 1 + members, D): each group, after a copy of the class token."""
        class_token, patches = class_and_patches
        groups = self._groups(patches, frames)
        return torch.cat([class_token[:, None].expand(-1, groups.shape[1], -1, -1), groups], dim=2).flatten(0, 1)

    def _ungrouped(self, groups: Tensor, batch: int) -> Tensor:
        """(B * groups, members, D) -> (B, T * N, D)."""
        groups = groups.reshape(batch, -1, *groups.shape[1:])
        return (groups.transpose(1, 2) if self.over_time else groups).flatten(1, 2)


class SpaceTimeBlock(nn.Module):
    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.time_norm = layer_norm(config)
        self.time_attention = DividedAttention(config, over_time=True)
        self.attention_norm = layer_norm(config)
        self.attention = DividedAttention(config, over_time=False)
        self.mlp_norm = layer_norm(config)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, frames: int, class_only: bool = False) -> Tensor:
        """(B, 1 + T * N, D) -> the same, or with `class_only` (B, 1, D)."""
        after_time = self.attention_norm(x + self.time_attention(self.time_norm(x), frames))
        # Unlike in TimeSformer, the residual is the block's input, and not the output of temporal attention.
        if class_only:
            x = x[:, :1] + self.attention(after_time, frames, after_time[:, :1])
        else:
            x = x + self.attention(after_time, frames)
        return x + self.mlp(self.mlp_norm(x))


class SpaceTimeEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        config = architecture.video
        self.patches = PatchEmbed(architecture)
        self.class_token = learned_embedding(1, config.width)
        self.position_table = learned_embedding(1 + config.grid**2, config.width)
        # With a zero temporal embedding, a new backbone sees a picture exactly as its ViT did.
        self.temporal_table = learned_embedding(config.frames, config.width, std=0.0)

    def forward(self, frames: Tensor, patch_dropout: float) -> Tensor:
        """(B, T, 3, S, S) -> (B, 1 + T * N, D). T may be less than the temporal embedding's length."""
        batch, count = frames.shape[:2]
        positions = self.temporal_table[:count, None] + self.position_table[1:]
        patches = self.patches(frames).reshape(batch, *positions.shape) + positions
        if patch_dropout:
            patches = drop_patches(patches, patch_dropout)
        class_token = self.class_token + self.position_table[:1]
        return torch.cat([class_token.expand(batch, 1, -1), patches.flatten(1, 2)], dim=1)


@register_backbone("space-time")
class SpaceTimeTransformer(VisionTransformer):
    model_types = ("vit",)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        config = architecture.video
        self.embed = SpaceTimeEmbedding(architecture)
        self.blocks = nn.ModuleList(SpaceTimeBlock(config) for _ in range(config.depth))
        self.head = ProjectionHead(architecture, config)

    def forward(self, frames: Tensor, with_tokens: bool = False, patch_dropout: float = 0.0) -> Features:
        """The tokens are the last block's input, since nothing trains its output for patches."""
        count = frames.shape[1]
        x = self.embed(frames, patch_dropout)
        for block in self.blocks[:-1]:
            x = self.kernels.run_block(partial(block, frames=count), x)
        last_block = partial(self.blocks[-1], frames=count, class_only=self.kernels.trim_last_block)
        pooled = self.head(self.kernels.run_block(last_block, x)[:, 0])
        return Features(pooled, x[:, 1:].unflatten(1, (count, -1)) if with_tokens else None)

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        """A ViT supplies all but the temporal layers and the projection."""
        stated = repository.config
        names = Renamer(repository.name, repository.tensors, ("vit.",))
        depth = names.blocks("video.blocks", "encoder.layer", _VIT_BLOCK)
        repository.require_depth(depth, stated.get("num_hidden_layers"))
        names.layer("video.embed.patches", "embeddings.patch_embeddings.projection")
        names.layer("video.head.norm", "layernorm")
        names.renamed["video.embed.class_token"] = names["embeddings.cls_token"][0]
        names.renamed["video.embed.position_table"] = names["embeddings.position_embeddings"][0]
        config = VideoConfig(
            family="space-time",
            frames=DEFAULT_FRAMES,
            heads=stated.get("num_attention_heads", 12),
            activation=activation_of(stated.get("hidden_act", "gelu"), repository.name),
            **frame_sizes(names, stated.get("image_size")),
            **block_sizes(names, "video", depth),
        )
        statistics = pixel_statistics(repository.image_processor(), {})
        preprocess = PreprocessConfig.frozen_in_time(config.size).model_copy(update=statistics)
        new = (".time_", "temporal_table", "video.head.projection")
        return Pretrained(config, names.renamed, new, preprocess=preprocess)


def import_checkpoint(path: Path, tensors: dict[str, Tensor]) -> LoadedWeights:
    """A whole model, from a checkpoint of the original code or of Graphcore's port. Its sizes come from the tensors."""
    names = Renamer(str(path), tensors, ("module.", "model."))
    if not any(name.startswith("video_model.") for name in names.theirs):
        raise ModelError(
            f"{path} is not a Frozen in Time checkpoint, nor one of open_clip or CLIP4Clip. For any other model, name "
            "its folder, not its weights."
        )
    from_graphcore = "loss.logit_scale" in names.theirs
    if from_graphcore:
        names.renamed["logit_scale"] = names["loss.logit_scale"].reshape(())
    # The port trains every layer norm with an epsilon that float16 can hold.
    text = import_bert(names, "text_model.", {"layer_norm_eps": 1e-6} if from_graphcore else {})
    if "text_model.embeddings.token_type_embeddings.weight" in names.theirs:
        names.layer("text.head.pooler", "text_model.pooler.dense")
        text = text.model_copy(update={"pooler": True})
    video = _import_original_video(names)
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
        preprocess=PreprocessConfig.frozen_in_time(video.size),
        embed_dim=len(names.renamed["video.head.projection.weight"]) if projected else video.width,
        projected=projected,
    )
    return LoadedWeights(str(path), architecture, names.renamed, may_be_new=["logit_"])


def _import_original_video(names: Renamer) -> VideoConfig:
    depth = names.blocks("video.blocks", "video_model.blocks", _ORIGINAL_BLOCK)
    names.layer("video.embed.patches", "video_model.patch_embed.proj")
    names.layer("video.head.norm", "video_model.norm")
    embeddings = {"class_token": "cls_token", "position_table": "pos_embed", "temporal_table": "temporal_embed"}
    for ours, theirs in embeddings.items():
        names.renamed[f"video.embed.{ours}"] = names[f"video_model.{theirs}"][0]
    sizes = block_sizes(names, "video", depth)
    return VideoConfig(
        family="space-time",
        frames=len(names.renamed["video.embed.temporal_table"]),
        heads=max(1, sizes["width"] // 64),
        **frame_sizes(names),
        **sizes,
    )
