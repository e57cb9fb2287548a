"""Giving every weight of a network its value: from a file, or by rule where it is declared new."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from freezeframe.core.errors import ModelError, some_of
from freezeframe.core.seeding import seed_for
from freezeframe.models.architecture import Architecture
from freezeframe.models.dual_encoder import DualEncoder


@dataclass
class Draft:
    """A model on its way in from any format, still easy to reshape."""

    origin: str
    architecture: Architecture
    weights: dict[str, Tensor]
    # Only weights with one of these in their name may be absent. Any other gap is an error.
    may_be_new: list[str] = field(default_factory=list)
    # The deviation at which a new table starts, by its name or its tower's.
    table_std: dict[str, float] = field(default_factory=dict)
    # Scales the new queries and keys of the video tower.
    attention_gain: float = 1.0
    speech_files: list[Path] = field(default_factory=list)
    bank: Tensor | None = None


def assemble(draft: Draft, seed: int = 0) -> tuple[DualEncoder, frozenset[str]]:
    """The float32 network, in evaluation mode, and the names of its new parameters."""
    with torch.random.fork_rng(devices=[]):  # Loading a model leaves the caller's random numbers alone.
        network = DualEncoder(draft.architecture)
    parameters = dict(network.named_parameters())
    new = frozenset(parameters.keys() - draft.weights.keys())
    absent = sorted(name for name in new if not any(part in name for part in draft.may_be_new))
    if absent:
        raise ModelError(f"{draft.origin} lacks the weights {some_of(absent)}.")
    if draft.weights.keys() - parameters.keys():
        unused = sorted(draft.weights.keys() - parameters.keys())
        raise ModelError(f"{draft.origin} has weights that its architecture has no place for: {some_of(unused)}.")
    for name, parameter in parameters.items():
        value = _start(name, parameter.shape, draft, seed) if name in new else draft.weights[name]
        if value.shape != parameter.shape:
            raise ModelError(
                f"{draft.origin}: {name} has shape {tuple(value.shape)}, but the rest of the model needs "
                f"{tuple(parameter.shape)}."
            )
        parameter.data.copy_(value)
    return network.eval(), new


def _start(name: str, shape: torch.Size, draft: Draft, seed: int) -> Tensor:
    if name in ("logit_scale", "logit_bias"):
        return torch.tensor(math.log(1 / 0.05) if name == "logit_scale" else -10.0)
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    # Zero outputs leave a pretrained model as it was, and still get a gradient. The original's start for
    # time attention (zero q, k and v under a projection of ones) gets none: the next norm cancels it.
    if name.endswith((".bias", "time_attention.out.weight", "correction.weight", ".gate")):
        return torch.zeros(shape)
    if name.endswith(".weight"):
        std = (3 * shape[1:].numel()) ** -0.5
    else:
        std = draft.table_std.get(name, draft.table_std.get(name.partition(".")[0], 0.02))
    # A generator for each weight: changing one part of a model leaves the others' start as it was.
    value = std * torch.randn(shape, generator=torch.Generator().manual_seed(seed_for(name, seed)))
    if name.startswith("video.") and name.endswith("qkv.weight"):
        value[: 2 * shape[1]] *= draft.attention_gain
    return value
