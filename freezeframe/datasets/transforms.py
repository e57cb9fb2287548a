"""Cropping, resizing and augmenting clips of shape (T, 3, H, W). uint8 stays uint8."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.datasets.settings import Augment

_ASPECTS = (3 / 4, 4 / 3)
_SIDED = re.compile(r"\b(left|right)(wards?|most|hand(ed)?)?\b|clockwise|\b(east|west)(wards?)?\b", re.I)


def mirror_changes_meaning(caption: str) -> bool:
    return _SIDED.search(caption) is not None


def resize(clip: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    if clip.shape[-2:] == (height, width):
        return clip
    # The vectorised uint8 kernels want the channels innermost, which is how decoders give them.
    clip = clip.contiguous(memory_format=torch.channels_last)
    if clip.dtype == torch.uint8 and mode == "bicubic" and torch.__version__ < "2.1":
        # That version's uint8 kernel does not clamp the overshoot at sharp edges the way later ones do.
        return resize(clip.float(), height, width, mode).round().clamp(0, 255).to(torch.uint8)
    return F.interpolate(clip, size=(height, width), mode=mode, antialias=True, align_corners=False)


@dataclass(frozen=True)
class EvalTransform:
    """Resize the short side to `short_side`, cut `crop` from the centre, resize to `size`.

    Without a crop, the whole frame is squashed to a square.
    """

    size: int
    short_side: int
    crop: int | None
    mode: str = "bilinear"

    def __call__(self, clip: Tensor) -> Tensor:
        if self.crop is not None:
            height, width = clip.shape[-2:]
            short = min(height, width)
            height, width = height * self.short_side // short, width * self.short_side // short
            top, left = (height - self.crop) // 2, (width - self.crop) // 2
            clip = resize(clip, height, width, self.mode)[..., top : top + self.crop, left : left + self.crop]
        return resize(clip, self.size, self.size, self.mode)

    @property
    def decode_side(self) -> int:
        """Larger frames shrink to this as they are decoded; the margin leaves the filtering to `resize`."""
        return 2 * self.short_side


@dataclass(frozen=True)
class TrainTransform:
    """A random resized crop, flip and colour jitter: one draw for all frames, so motion survives."""

    size: int
    augment: Augment
    squash: bool = False  # Crops keep the frame's shape, for models that will see whole frames squashed.
    mode: str = "bilinear"

    def __call__(self, clip: Tensor, rng: np.random.Generator, may_flip: bool = True) -> Tensor:
        top, left, height, width = self._box(clip.shape[-2], clip.shape[-1], rng)
        clip = resize(clip[..., top : top + height, left : left + width], self.size, self.size, self.mode)
        if rng.random() < 0.5 and self.augment.flip and may_flip:
            clip = clip.flip(-1)
        return _jitter(clip, self.augment.color_jitter, rng)

    @property
    def decode_side(self) -> int:
        """The short side at which the smallest crop still has a pixel for each one it yields."""
        return math.ceil(self.size / math.sqrt(self.augment.crop_scale[0]))

    def _box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        base = width / height if self.squash else 1.0
        for _ in range(10):
            area = height * width * rng.uniform(*self.augment.crop_scale)
            aspect = base * math.exp(rng.uniform(*np.log(_ASPECTS)))
            tall, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < tall <= height and 0 < wide <= width:
                return int(rng.integers(height - tall + 1)), int(rng.integers(width - wide + 1)), tall, wide
        tall = min(height, round(width / (base * _ASPECTS[0])))
        wide = min(width, round(height * base * _ASPECTS[1]))
        return (height - tall) // 2, (width - wide) // 2, tall, wide


def _jitter(clip: Tensor, strengths: Sequence[float], rng: np.random.Generator) -> Tensor:
    if not any(strengths):
        return clip
    # torchvision takes seconds to import.
    from torchvision.transforms import functional as vision

    brightness, saturation, hue = strengths
    if brightness:
        clip = vision.adjust_brightness(clip, rng.uniform(max(0, 1 - brightness), 1 + brightness))
    if saturation:
        clip = vision.adjust_saturation(clip, rng.uniform(max(0, 1 - saturation), 1 + saturation))
    return vision.adjust_hue(clip, rng.uniform(-hue, hue)) if hue else clip


@dataclass(frozen=True)
class Normalised:
    view: TrainTransform | EvalTransform
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, clip: Tensor, may_flip: bool = True) -> Tensor:
        if clip.ndim == 3:
            return self(clip[None], may_flip)[0]
        if isinstance(self.view, TrainTransform):
            # Drawn from torch's generator, which `manual_seed` and a DataLoader's workers seed.
            clip = self.view(clip, np.random.default_rng(int(torch.randint(2**62, ()))), may_flip)
        else:
            clip = self.view(clip)
        unit = clip / 255 if clip.dtype == torch.uint8 else clip
        mean, std = (unit.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return ((unit - mean) / std).contiguous()


def init_transform_dict(
    input_res: int = 224,
    center_crop: int = 256,
    randcrop_scale: tuple[float, float] = (0.5, 1.0),
    color_jitter: tuple[float, float, float] = (0, 0, 0),
    norm_mean: Sequence[float] = (0.485, 0.456, 0.406),
    norm_std: Sequence[float] = (0.229, 0.224, 0.225),
) -> dict[str, Normalised]:
    """The `training` and `inference` transforms, for code that loads its own frames.

    Each takes (T, 3, H, W) or (3, H, W), uint8 or float in [0, 1], to normalised floats of side `input_res`.
    """
    augment = Augment(crop_scale=randcrop_scale, color_jitter=color_jitter)
    return {
        "training": Normalised(TrainTransform(input_res, augment), norm_mean, norm_std),
        "inference": Normalised(EvalTransform(input_res, center_crop, center_crop), norm_mean, norm_std),
    }
