"""The `model` and `loss` sections of a config."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from freezeframe.core.settings import Settings
from freezeframe.models.architecture import RerankerSpec


class Scratch(Settings):
    """A tower with random weights."""

    width: PositiveInt = 768
    """The width of its tokens."""
    depth: PositiveInt = 12
    """Its number of blocks."""
    heads: PositiveInt | None = None
    """Default: one for every 64 of the width."""
    position_std: float = Field(0.02, ge=0)
    """The deviation at which position tables start. A small video tower learns sooner from about 1."""

    @property
    def head_count(self) -> int:
        return self.heads or max(1, self.width // 64)

    @model_validator(mode="after")
    def _heads_divide(self) -> Scratch:
        if self.width % self.head_count:
            raise ValueError(f"{self.head_count} heads do not divide a width of {self.width}")
        return self


class ScratchVideo(Scratch):
    patch: PositiveInt = 16
    """The side of a patch, in pixels."""
    attention_gain: float = Field(1.0, gt=0)
    """Scales the starting queries and keys. Even attention is blind to motion, and a small tower is slow to
    leave it; about 3 starts it sharp."""


class ScratchText(Scratch):
    word_std: float = Field(0.02, ge=0)
    """The deviation at which word vectors start."""


class SpeechSettings(Settings):
    model: str = "facebook/wav2vec2-base-960h"
    """A wav2vec 2.0 or HuBERT model: a hub name or a folder."""
    layer: int = -1
    """The hidden layer to take: 0 is the input of the first block, and -1 the model's output."""
    max_seconds: float = Field(30.0, gt=0, le=600)
    """Only this much of a clip's start is heard."""


class ModelSettings(Settings):
    init: str | None = None
    """A whole model to start from, in place of `video` and `text`: a run or model folder, a SigLIP or
    CLIP model (hub name or folder), or an original checkpoint."""
    video: str | ScratchVideo = "google/vit-base-patch32-224-in21k"
    """The ViT that starts the space-time tower, or the sizes of a new one."""
    text: str | ScratchText = "distilbert/distilbert-base-uncased"
    """A BERT, DistilBERT or RoBERTa model, or the sizes of a new one."""
    tokenizer: str | None = None
    """Where to find the tokenizer of an original checkpoint or a new text tower. Default: DistilBERT's or
    BERT's for the first, the words of the training captions for the second."""
    embed_dim: PositiveInt = 256
    """The width of new projections."""
    num_frames: int | None = Field(None, gt=0, le=4096)
    """The length of the temporal table, and the default of `train.frames` and `eval.frames`.
    Default: the model's own, or 4."""
    grow_frames: Literal["zeros", "nearest", "linear"] = "linear"
    """How a trained temporal table is extended to more frames."""
    image_size: int | None = Field(None, gt=0, le=4096)
    """The side of a frame. Default: the model's own, or 224. Position tables are interpolated."""
    max_tokens: int | None = Field(None, ge=3)
    """Longer captions are cut. Default: the model's own, or 64."""
    temporal_layers: int | None = Field(None, ge=0)
    """Transformer blocks over the frames of a SigLIP or CLIP model, before their mean."""
    heads: bool = False
    """Add a light head to each tower of a SigLIP or CLIP model. They start as the identity."""
    audio: SpeechSettings | None = None
    """Fuse these audio features into a SigLIP or CLIP model's video vector; `{}` takes the defaults. It trains from
    a store."""
    reranker: RerankerSpec | None = None
    """Add a [text-conditioned reranker](research.md#the-reranker); `{}` takes the defaults. It trains with the
    model."""

    @field_validator("video", "text", mode="wrap")
    @classmethod
    def _name_or_sizes(cls, value: Any, handler: Any, info: Any) -> Any:
        # Left to itself, a union reports a failure for each of its members.
        sizes = ScratchVideo if info.field_name == "video" else ScratchText
        return sizes.model_validate(value) if isinstance(value, dict) else handler(value)


class LossSettings(Settings):
    kind: Literal["softmax", "sigmoid"] = "softmax"
    """Symmetric cross-entropy, or SigLIP's pairwise loss."""
    temperature: float | None = Field(None, gt=0)
    """Default: the model's own, or 0.05."""
    learn_temperature: bool = False
    """Train the temperature. The sigmoid loss always trains its bias."""
    min_temperature: float = Field(0.01, gt=0)
    """A learned temperature stays at or above this."""
    queue: int = Field(0, ge=0, le=1 << 20)
    """Also use this many of a replica's most recent pairs as negatives. They get no gradient."""
