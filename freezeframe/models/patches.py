"""From pixels to patch tokens."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from freezeframe.models.architecture import Architecture


class Patches(nn.Conv2d):
    """Normalises on the device, so that frames travel there as bytes."""

    mean: Tensor
    spread: Tensor

    def __init__(self, architecture: Architecture, bias: bool = True) -> None:
        spec, pixels = architecture.video, architecture.pixels
        super().__init__(3, spec.width, spec.patch, stride=spec.patch, bias=bias)
        self.register_buffer("mean", 255 * torch.tensor(pixels.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("spread", 255 * torch.tensor(pixels.std).view(3, 1, 1), persistent=False)

    def forward(self, video: Tensor) -> Tensor:
        """(B, T, 3, S, S), uint8 or already normalised -> (B * T, N, D)."""
        frames = video.flatten(0, 1).to(self.weight.dtype)
        if video.dtype == torch.uint8:
            frames = (frames - self.mean) / self.spread
        return super().forward(frames).flatten(2).transpose(1, 2)


def keep_places(tokens: Tensor, places: Tensor) -> Tensor:
    """tokens (B, T, N, D) at `places` (B, K), the same in every frame -> (B, T, K, D)."""
    return tokens.gather(2, places[:, None, :, None].expand(-1, tokens.shape[1], -1, tokens.shape[3]))
