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

_ASPECT_RATIOS = (3 / 4, 4 / 3)
_NAMES_A_SIDE = re.compile(r"\b(left|right)(wards?|most|hand(ed)?)?\b|clockwise|\b(east|west)(wards?)?\b", re.I)


def mirror_changes_meaning(caption: str) -> bool:
    return _NAMES_A_SIDE.search(caption) is not None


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
    is_identity: bool = False  # For a model with a processor of its own.

    def __call__(self, clip: Tensor) -> Tensor:
        if self.is_identity:
            return clip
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
    keeps_size: bool = False  # For a model with a processor of its own. `size` is then the most that is decoded.

    def __call__(self, clip: Tensor, rng: np.random.Generator, may_flip: bool = True) -> Tensor:
        top, left, height, width = self._crop_box(clip.shape[-2], clip.shape[-1], rng)
        clip = clip[..., top : top + height, left : left + width]
        if not self.keeps_size:
            clip = resize(clip, self.size, self.size, self.mode)
        if rng.random() < 0.5 and self.augment.flip and may_flip:
            clip = clip.flip(-1)
        return _color_jitter(clip, self.augment.color_jitter, rng)

    @property
    def decode_side(self) -> int:
        """The short side at which the smallest crop still has a pixel for each one it yields."""
        return self.size if self.keeps_size else math.ceil(self.size / math.sqrt(self.augment.crop_scale[0]))

    def _crop_box(self, height: int, width: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """Top, left, height and width: a random box if ten tries find one that fits, or else a central one."""
        if self.augment.crop_scale[0] == 1:  # Without cropping at random, training sees what evaluation will.
            side = min(height, width)
            return (0, 0, height, width) if self.squash else ((height - side) // 2, (width - side) // 2, side, side)
        base = width / height if self.squash else 1.0
        for _ in range(10):
            area = height * width * rng.uniform(*self.augment.crop_scale)
            aspect = base * math.exp(rng.uniform(*np.log(_ASPECT_RATIOS)))
            crop_height = round(math.sqrt(area / aspect))
            crop_width = round(math.sqrt(area * aspect))
            if 0 < crop_height <= height and 0 < crop_width <= width:
                top = int(rng.integers(height - crop_height + 1))
                left = int(rng.integers(width - crop_width + 1))
                return top, left, crop_height, crop_width
        crop_height = min(height, round(width / (base * _ASPECT_RATIOS[0])))
        crop_width = min(width, round(height * base * _ASPECT_RATIOS[1]))
        return (height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width


def _color_jitter(clip: Tensor, strengths: Sequence[float], rng: np.random.Generator) -> Tensor:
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
class NormalizingTransform:
    """A transform for code that loads its own frames. Our models normalise on the device instead."""

    geometry: TrainTransform | EvalTransform
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, clip: Tensor, may_flip: bool = True) -> Tensor:
        if clip.ndim == 3:
            return self(clip[None], may_flip)[0]
        if isinstance(self.geometry, TrainTransform):
            # Drawn from torch's generator, which `manual_seed` and a DataLoader's workers seed.
            clip = self.geometry(clip, np.random.default_rng(int(torch.randint(2**62, ()))), may_flip)
        else:
            clip = self.geometry(clip)
        scaled = clip / 255 if clip.dtype == torch.uint8 else clip
        mean, std = (scaled.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return ((scaled - mean) / std).contiguous()


def init_transform_dict(
    input_res: int = 224,
    center_crop: int = 256,
    randcrop_scale: tuple[float, float] = (0.5, 1.0),
    color_jitter: tuple[float, float, float] = (0, 0, 0),
    norm_mean: Sequence[float] = (0.485, 0.456, 0.406),
    norm_std: Sequence[float] = (0.229, 0.224, 0.225),
) -> dict[str, NormalizingTransform]:
    """The `training` and `inference` transforms of Frozen in Time, for code that loads its own frames.

    Each takes (T, 3, H, W) or (3, H, W), uint8 or float in [0, 1], to normalised floats of side `input_res`.
    """
    augment = Augment(crop_scale=randcrop_scale, flip=True, color_jitter=color_jitter)
    return {
        "training": NormalizingTransform(TrainTransform(input_res, augment), norm_mean, norm_std),
        "inference": NormalizingTransform(EvalTransform(input_res, center_crop, center_crop), norm_mean, norm_std),
    }
