"""Weights between a file and a network: resizing them, and giving every parameter its value."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.core.errors import ConfigError, ModelError, some_of
from freezeframe.core.seeding import seed_for
from freezeframe.models.architecture import Architecture, Base
from freezeframe.models.backbones import video_backbones
from freezeframe.models.dual_encoder import DualEncoder, ModelBundle
from freezeframe.models.layers import Initializer
from freezeframe.models.lora import merge_lora, plain_weights
from freezeframe.models.matryoshka import shorter_dims, truncated
from freezeframe.models.settings import Scratch
from freezeframe.models.shared import SHARED, SharedNetwork
from freezeframe.models.tokenizer import TextProcessor


@dataclass
class LoadedWeights:
    """A model from any format, before its network is built and while it is still easy to change."""

    origin: str  # Names it in errors.
    architecture: Architecture
    tensors: dict[str, Tensor]
    # Only weights with one of these in their name may be absent from `tensors`. Any other gap is an error.
    may_be_new: list[str] = field(default_factory=list)
    from_scratch: dict[str, Scratch] = field(default_factory=dict)  # The settings of "video" or "text", if it is new.
    speech_files: list[Path] = field(default_factory=list)
    bank: Tensor | None = None
    shared: SharedNetwork | None = None
    base: Base | None = None
    added: set[str] = field(default_factory=set)  # As `ModelBundle` has it.
    _inherited: dict[str, Tensor] = field(default_factory=dict)  # As they were read from one of those two.

    def inherit(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes those that it lacks from files that a saved model can name, and need not copy."""
        self._inherited = dict(tensors)
        self.tensors = {**tensors, **self.tensors}

    def share(self, network: SharedNetwork) -> None:
        self.shared = network
        self.inherit(network.state_dict(prefix=SHARED))

    def merge_lora(self) -> None:
        if (config := self.architecture.lora) is not None:
            merged = merge_lora(self.tensors, config)
            changed = {f"{layer}.weight" for layer in config.layers}
            self.tensors = {name: merged[name] if name in changed else self.tensors[name] for name in merged}
            self.update(lora=None)

    def update(self, **changes: Any) -> None:
        self.architecture = self.architecture.model_copy(update=changes)

    def update_video(self, **changes: Any) -> None:
        self.update(video=self.architecture.video.model_copy(update=changes))

    def set_frames(self, frames: int, method: str) -> None:
        """`method` is `model.grow_frames`."""
        for name, value in self.tensors.items():
            if name.endswith("temporal_table"):
                self.tensors[name] = _resize_temporal_embedding(value.float().cpu(), frames, method)
            elif name == "frame_weights.logits":
                resized = F.interpolate(value.view(1, 2, -1), size=frames, mode="linear", align_corners=True)
                self.tensors[name] = resized.flatten() if frames != self.architecture.video.frames else value
        self.update_video(frames=frames)

    def truncate(self, dim: int) -> None:
        if not shorter_dims([dim], self.architecture.output_dim, "model.truncate_dim"):
            return
        if self.architecture.reranker is not None:
            raise ConfigError("The reranker of model.reranker takes whole embeddings. Remove model.truncate_dim.")
        self.update(truncate_dim=dim)
        self.bank = None if self.bank is None else truncated(self.bank, dim)

    def set_image_size(self, size: int) -> None:
        config, preprocess = self.architecture.video, self.architecture.preprocess
        if size == config.size:
            return
        video_backbones[config.family].resize(self.tensors, config, size)
        scaled = {
            "short_side": round(preprocess.short_side * size / config.size),
            "crop": preprocess.crop and round(preprocess.crop * size / config.size),
        }
        self.update(preprocess=preprocess.model_copy(update=scaled))
        self.update_video(size=size)

    def build(self, tokenizer: TextProcessor, seed: int = 0, mapped: bool = False) -> ModelBundle:
        network, new = self.build_network(seed, mapped)
        unchanged = {name for name, value in self._inherited.items() if self.tensors[name] is value}
        inherited = frozenset(unchanged - {"logit_scale"})  # A run may set the temperature without training it.
        speech_files, added = tuple(self.speech_files), frozenset(self.added)
        return ModelBundle(network, tokenizer, new, speech_files, self.bank, self.base, inherited, added)

    def build_network(self, seed: int = 0, mapped: bool = False) -> tuple[DualEncoder, frozenset[str]]:
        """The float32 network in evaluation mode, and the names of the weights that start afresh."""
        with torch.random.fork_rng(devices=[]):  # The caller's random state stays as it was.
            torch.default_generator.manual_seed(seed_for("constructors", seed))
            network = DualEncoder(self.architecture, self.shared)
            state = plain_weights(network)
            new = frozenset(state.keys() - self.tensors.keys())
            self._require_fit(state, new)
            initializer = Initializer(network, seed)
            initializer.fill_marked(new)
            for backbone, settings in self.from_scratch.items():
                getattr(network, backbone).init_weights(settings, initializer)
        for name, value in self.tensors.items():
            if mapped and value.dtype == state[name].dtype and value.is_contiguous():
                state[name].data = value
            else:
                state[name].data.copy_(value)
        return network.eval(), new

    def _require_fit(self, state: dict[str, Tensor], new: frozenset[str]) -> None:
        if absent := sorted(name for name in new if not any(part in name for part in self.may_be_new)):
            raise ModelError(f"{self.origin} lacks the weights {some_of(absent)}.")
        if unused := sorted(self.tensors.keys() - state.keys()):
            raise ModelError(f"{self.origin} has weights that its architecture has no place for: {some_of(unused)}.")
        for name, value in self.tensors.items():
            if value.shape != state[name].shape:
                raise ModelError(
                    f"{self.origin}: {name} has shape {tuple(value.shape)}, but the rest of the model needs "
                    f"{tuple(state[name].shape)}."
                )


def _resize_temporal_embedding(table: Tensor, frames: int, method: str) -> Tensor:
    """(T, D) -> (frames, D). A shorter one is the first rows, which are those that shorter clips use."""
    if frames <= len(table):
        return table[:frames]
    if method == "zeros":
        return F.pad(table, (0, 0, 0, frames - len(table)))
    # Both modes align the middles of segments, which is where frames are sampled.
    mode = "linear" if method == "linear" else "nearest-exact"
    return F.interpolate(table.T[None], size=frames, mode=mode)[0].T


class ResizedModel:
    """A model for another number of frames and image size. It shares all but the resized weights with the original."""

    def __init__(self, original: ModelBundle, frames: int, size: int, grow_frames: str) -> None:
        self._original = original.network
        self._frames, self._size, self._grow_frames = frames, size, grow_frames
        architecture, resized = self._resize()
        # `deepcopy` takes whatever its memo lists as already copied.
        memo: dict[int, Any] = {id(original.architecture): architecture}
        for name, weight in original.network.state_dict(keep_vars=True).items():
            memo[id(weight)] = weight
            if name in resized:
                memo[id(weight)] = nn.Parameter(resized[name].to(weight.device, copy=True), weight.requires_grad)
        self.model = replace(original, network=copy.deepcopy(original.network, memo))

    def refresh(self) -> None:
        """Follows the original's embeddings, which training may have moved."""
        for name, value in self._resize()[1].items():
            self.model.network.get_parameter(name).data.copy_(value)

    def _resize(self) -> tuple[Architecture, dict[str, Tensor]]:
        before = self._original.state_dict()
        weights = LoadedWeights("the model", self._original.architecture, dict(before))
        weights.set_frames(self._frames, self._grow_frames)
        weights.set_image_size(self._size)
        return weights.architecture, {name: now for name, now in weights.tensors.items() if now is not before[name]}
