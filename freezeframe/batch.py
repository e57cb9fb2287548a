"""The named tensors that travel from the loader, through a model, to a loss or an index.

    frames or Text -> backbone -> Features -> heads -> Embeddings

In shapes, B is the batch size, T frames, S a frame's side, L text tokens, N patches, D a backbone's width and E the
embedding dimension.
"""

from __future__ import annotations

from typing import Any, Callable, Dict, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

# What a loader gives. PopTorch's loader and compiler take nothing nested, so `Batch.from_flat` adds the structure.
FlatBatch = Dict[str, Tensor]
NEGATIVE = "negative_"  # The prefix of the text keys of hard negatives.
Tensors = TypeVar("Tensors")


class Text(NamedTuple):
    """Tokenized captions, padded on the right."""

    input_ids: Tensor  # (B, L)
    attention_mask: Tensor  # (B, L), 1 for a token and 0 for padding


class Features(NamedTuple):
    """A backbone's output, which is also what a store of precomputed features holds."""

    pooled: Tensor  # (B, E), or (B, T, E) from a per-frame video backbone
    tokens: Tensor | None = None  # (B, L, D) for text, and (B, T, N, D) for video
    mask: Tensor | None = None  # (B, L), for text tokens


class Audio(NamedTuple):
    features: Tensor  # (B, A), a speech model's features averaged over time
    has_audio: Tensor  # (B,) bool


class Embeddings(NamedTuple):
    """Captions or clips in the joint space: float32 and L2-normalised. Only a reranker needs `tokens`."""

    vector: Tensor  # (B, E)
    tokens: Tensor | None = None  # (B, N, E)
    mask: Tensor | None = None  # (B, N) bool, false for padding. Without it, there is none.


class Mix(NamedTuple):
    """Mixup: clip i is `weight[i]` of itself and the rest of clip `i + partner[i]`."""

    partner: Tensor  # (B,) int32. It is an offset, so it stays true when batches are concatenated.
    weight: Tensor  # (B,)


class Targets(NamedTuple):
    """Caption i belongs to clip i. Samples that share an id or overlap in a file are not each other's negatives."""

    video_id: Tensor  # (B,) int32
    caption_id: Tensor  # (B,) int32
    mix: Mix | None = None
    span: Tensor | None = None  # (B, 3) int32: each clip's file number, and its start and end in milliseconds
    negative_id: Tensor | None = None  # (B,) int32: the `caption_id` of each hard negative, or -1 where it has none


class Batch(NamedTuple):
    """Training pairs. `Features` come from a store, and skip their backbone."""

    video: Tensor | Features  # Frames are uint8 (B, T, 3, S, S).
    text: Text | Features
    targets: Targets
    audio: Audio | None = None
    negatives: Text | Features | None = None  # A wrong caption for each clip, padded like `text`.

    @classmethod
    def from_flat(cls, flat: FlatBatch) -> Batch:
        mix = Mix(flat["mix_partner"], flat["mix_weight"]) if "mix_weight" in flat else None
        negative = {key[len(NEGATIVE) :]: value for key, value in flat.items() if key.startswith(NEGATIVE)}
        targets = Targets(flat["video_id"], flat["caption_id"], mix, flat.get("span"), negative.get("caption_id"))
        return cls(video_of(flat), text_of(flat), targets, audio_of(flat), text_of(negative) if negative else None)


class Pairs(NamedTuple):
    """The embeddings of a batch. Those of several micro-batches or ranks can be concatenated."""

    text: Tensor  # (B, E)
    video: Tensor  # (B, E)
    targets: Targets
    negatives: Tensor | None = None  # (B, E): hard negative captions


def video_of(flat: FlatBatch) -> Tensor | Features:
    if "video_features" in flat:
        return Features(flat["video_features"], flat.get("video_tokens"))
    return flat["frames"]


def text_of(flat: FlatBatch) -> Text | Features:
    if "text_features" in flat:
        return Features(flat["text_features"], flat.get("text_tokens"), flat.get("text_mask"))
    return Text(flat["input_ids"], flat["attention_mask"])


def audio_of(flat: FlatBatch) -> Audio | None:
    return Audio(flat["audio_features"], flat["has_audio"]) if "audio_features" in flat else None


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """Whether the clips of two `Targets.span`s (..., 3) share any time of one file. They broadcast."""
    return (first[..., 0] == second[..., 0]) & (first[..., 1] < second[..., 2]) & (second[..., 1] < first[..., 2])


def map_tensors(function: Callable[[Tensor], Tensor], value: Tensors) -> Tensors:
    """Applies `function` to a tensor, or to every tensor in a named tuple."""
    return _combine(lambda tensors: function(tensors[0]), [value])


def concatenate(parts: Sequence[Tensors]) -> Tensors:
    """Joins tensors, or named tuples of one type, along the batch axis."""
    return _combine(torch.cat, list(parts))


def select(value: Tensors, index: Any) -> Tensors:
    """`value[index]`, for every tensor in it."""
    return map_tensors(lambda tensor: tensor[index], value)


def split(value: Tensors, size: int) -> list[Tensors]:
    """Consecutive parts of `size` samples. The last may be smaller."""
    return [select(value, slice(start, start + size)) for start in range(0, batch_size_of(value), size)]


def batch_size_of(value: Any) -> int:
    return len(value) if isinstance(value, Tensor) else batch_size_of(value[0])


def _combine(function: Callable[[list[Tensor]], Tensor], values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return function(values)
    if isinstance(first, tuple):
        return type(first)(*(_combine(function, list(field)) for field in zip(*values)))
    return first
