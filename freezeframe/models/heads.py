"""Light layers over a frozen tower's unit vectors. Each starts as the identity."""

from __future__ import annotations

from torch import Tensor, nn

from freezeframe.models.architecture import Architecture, SoundSpec
from freezeframe.models.layers import Linear, table, unit


class Adapter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.correction = Linear(width, width)

    def forward(self, vectors: Tensor) -> Tensor:
        """(..., E) -> (..., E)."""
        vectors = unit(vectors)
        return vectors + self.correction(vectors.to(self.correction.weight.dtype)).float()


def adapter(architecture: Architecture) -> nn.Module:
    return Adapter(architecture.embed_dim) if architecture.heads else nn.Identity()


class SoundFusion(nn.Module):
    """Adds what a clip sounds like to its vector, through a gate that starts shut."""

    def __init__(self, spec: SoundSpec, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(spec.width)
        self.projection = Linear(spec.width, width)
        self.gate = table(width)

    def forward(self, vectors: Tensor, sound: Tensor, heard: Tensor) -> Tensor:
        """vectors (B, E), the clips' mean audio features (B, A), and which clips have any (B,) -> (B, E)."""
        return vectors + heard[:, None] * self.gate.tanh() * self.projection(self.norm(sound)).float()
