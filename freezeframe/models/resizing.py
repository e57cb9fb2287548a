"""Adapting trained tables to another frame count or resolution."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.core.errors import ConfigError
from freezeframe.models.assembly import Draft
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import Kernels


def set_frames(draft: Draft, frames: int, method: str) -> None:
    for name, value in draft.weights.items():
        if name.endswith("temporal_table"):
            draft.weights[name] = _temporal(value.float(), frames, method)
    _update_video(draft, frames=frames)


def _temporal(table: Tensor, frames: int, method: str) -> Tensor:
    """(T, D) -> (frames, D). A shorter table is its first rows, which is what shorter clips use."""
    if frames <= len(table):
        return table[:frames]
    if method == "zeros":
        return F.pad(table, (0, 0, 0, frames - len(table)))
    # Both modes match the middles of segments, which is where frames are sampled.
    mode = "linear" if method == "linear" else "nearest-exact"
    return F.interpolate(table.T[None], size=frames, mode=mode)[0].T


def set_size(draft: Draft, size: int) -> None:
    spec, pixels = draft.architecture.video, draft.architecture.pixels
    if size == spec.size:
        return
    if size % spec.patch:
        raise ConfigError(f"model.image_size={size} is not a multiple of the patch size, {spec.patch}.")
    name = "video.embed.position_table"
    if name in draft.weights:
        table = draft.weights[name].float()
        tokens, patches = table.split([len(table) - spec.grid**2, spec.grid**2])
        grid = patches.T.reshape(1, -1, spec.grid, spec.grid)
        grid = F.interpolate(grid, size=size // spec.patch, mode="bicubic", antialias=True)
        draft.weights[name] = torch.cat([tokens, grid[0].flatten(1).T])
    scaled = {
        "short_side": round(pixels.short_side * size / spec.size),
        "crop": pixels.crop and round(pixels.crop * size / spec.size),
    }
    draft.architecture = draft.architecture.model_copy(update={"pixels": pixels.model_copy(update=scaled)})
    _update_video(draft, size=size)


def set_temporal_layers(draft: Draft, layers: int) -> None:
    spec = draft.architecture.video
    if layers == spec.temporal_layers:
        return
    if spec.family == "space-time":
        raise ConfigError("model.temporal_layers is for SigLIP and CLIP; a space-time tower has no use for it.")
    if spec.temporal_layers:
        raise ConfigError(
            f"model.temporal_layers={layers}, but {draft.origin} was trained with {spec.temporal_layers}."
        )
    draft.may_be_new.append("video.temporal.")
    # Large enough for order to show beside a frame's components, which are about one.
    draft.table_std["video.temporal.temporal_table"] = 0.5
    _update_video(draft, temporal_layers=layers)


def _update_video(draft: Draft, **changes: Any) -> None:
    video = draft.architecture.video.model_copy(update=changes)
    draft.architecture = draft.architecture.model_copy(update={"video": video})


def resized_twin(model: Model, frames: int, size: int, growth: str) -> Model:
    """The model for another table length and picture size. It shares every weight but those tables."""
    draft = _resized_tables(model, frames, size, growth)
    own: dict[int, Any] = {
        id(module.kernels): Kernels() for module in model.network.modules() if hasattr(module, "kernels")
    }
    for name, weight in model.network.named_parameters():
        table = draft.weights.get(name)
        own[id(weight)] = weight if table is None else nn.Parameter(table.to(weight.device), weight.requires_grad)
    network = copy.deepcopy(model.network, own)
    network.architecture = draft.architecture
    return replace(model, network=network)


def refresh_twin(twin: Model, model: Model, growth: str) -> None:
    spec = twin.architecture.video
    for name, table in _resized_tables(model, spec.frames, spec.size, growth).weights.items():
        twin.network.get_parameter(name).data.copy_(table)


def _resized_tables(model: Model, frames: int, size: int, growth: str) -> Draft:
    weights = model.network.video.named_parameters(prefix="video")
    draft = Draft(
        "the model", model.architecture, {n: w.data.cpu().clone() for n, w in weights if n.endswith("_table")}
    )
    set_frames(draft, frames, growth)
    set_size(draft, size)
    return draft
