"""All that must travel with a model's weights. It is stored in `model.json`, so fields are only added."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveInt

from freezeframe.core.settings import Settings

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu"]


class Stack(Settings):
    """A stack of transformer blocks."""

    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    hidden: PositiveInt
    activation: Activation = "gelu"
    eps: float = 1e-6
    dropout: float = 0.0
    attention_dropout: float = 0.0


class TextSpec(Stack):
    family: Literal["bert", "clip", "siglip"]
    vocabulary: PositiveInt
    positions: PositiveInt
    pooler: bool = False  # BERT's dense layer and tanh, which original checkpoints were trained through.


class VideoSpec(Stack):
    family: Literal["space-time", "clip", "siglip"]
    patch: PositiveInt
    size: PositiveInt
    frames: PositiveInt
    temporal_layers: int = 0

    @property
    def grid(self) -> int:
        return self.size // self.patch

    @property
    def has_temporal_table(self) -> bool:
        return self.family == "space-time" or self.temporal_layers > 0


class Pixels(Settings):
    """How a frame is prepared: see `EvalTransform` for the geometry."""

    short_side: PositiveInt
    crop: PositiveInt | None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    @classmethod
    def frozen_in_time(cls, size: int) -> Pixels:
        """Resize to 256, crop the centre square, resize to 224; in proportion at other sizes."""
        side = round(size * 256 / 224)
        return cls(short_side=side, crop=side)


class SoundSpec(Settings):
    """The audio features that a model fuses."""

    width: PositiveInt
    layer: int
    max_seconds: float
    normalise: bool
    weights: str  # A fingerprint of the speech model's file.


class RerankerSpec(Settings):
    video: Literal["frames", "patches"] = "frames"
    """The parts of a clip that it chooses among."""
    grid: PositiveInt = 4
    """A frame's patches are first averaged down to this many a side at most."""
    text: Literal["sentence", "tokens"] = "sentence"
    """What those parts attend to: the caption's vector, or also each of its tokens."""
    nothing: int = Field(4, gt=0, le=256)
    """The number of learned "nothing relevant" tokens."""


class Architecture(Settings):
    text: TextSpec
    video: VideoSpec
    pixels: Pixels
    embed_dim: PositiveInt
    projected: bool = True  # Some original checkpoints compare the towers' outputs directly.
    heads: bool = False
    sound: SoundSpec | None = None
    reranker: RerankerSpec | None = None

    @property
    def reranks_patches(self) -> bool:
        """A space-time tower has no vector for a frame, so the mean of its patches stands in."""
        return self.reranker is not None and (self.reranker.video == "patches" or self.video.family == "space-time")

    @property
    def reranks_tokens(self) -> bool:
        return self.reranker is not None and self.reranker.text == "tokens"
