"""The frame-wise tower of CLIP4Clip (Luo et al., 2021, arXiv 2104.08860), over CLIP or SigLIP."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from freezeframe.models.architecture import Architecture, Stack, VideoSpec
from freezeframe.models.heads import SoundFusion, adapter
from freezeframe.models.layers import Attention, Block, Linear, Mlp, Tower, layer_norm, table, unit
from freezeframe.models.patches import Patches, keep_places
from freezeframe.models.spacetime import ClassTokenHead


class ClipEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = architecture.video
        self.patches = Patches(architecture, bias=False)
        self.class_token = table(1, spec.width)
        self.position_table = table(1 + spec.grid**2, spec.width)
        self.norm = layer_norm(spec)

    def forward(self, video: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B * T, 1 + N, D)."""
        patches = self.patches(video)
        first = self.class_token.expand(len(patches), 1, -1).to(patches.dtype)
        return self.norm(torch.cat([first, patches], dim=1) + self.position_table)


class SiglipEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.patches = Patches(architecture)
        self.position_table = table(architecture.video.grid**2, architecture.video.width)

    def forward(self, video: Tensor) -> Tensor:
        """(B, T, 3, S, S) -> (B * T, N, D)."""
        return self.patches(video).contiguous() + self.position_table


class ProbeHead(nn.Module):
    """SigLIP's pooling: one learned query attends to the patches."""

    def __init__(self, spec: VideoSpec) -> None:
        super().__init__()
        self.norm = layer_norm(spec)
        self.probe_token = table(1, spec.width)
        self.attention = Attention(spec)
        self.mlp_norm, self.mlp = layer_norm(spec), Mlp(spec)

    def forward(self, x: Tensor) -> Tensor:
        """(B, N, D) -> (B, D)."""
        pooled = self.attention(self.norm(x), query=self.probe_token.expand(len(x), 1, -1))[:, 0]
        return pooled + self.mlp(self.mlp_norm(pooled))


class TemporalTransformer(nn.Module):
    """A correction to each frame's vector. It starts at zero, so a new model equals the pretrained one."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, spec = architecture.embed_dim, architecture.video
        heads = width // 64 if width % 64 == 0 else 1
        stack = Stack(width=width, depth=spec.temporal_layers, heads=heads, hidden=4 * width)
        self.temporal_table = table(spec.frames, width)
        self.blocks = nn.ModuleList(Block(stack) for _ in range(stack.depth))
        self.norm = layer_norm(stack)
        self.correction = Linear(width, width)

    def forward(self, frames: Tensor) -> Tensor:
        """Unit vectors (B, T, E) -> (B, T, E)."""
        # Blocks and learning rates are made for components of about one, not for rows of length one.
        scale = frames.shape[-1] ** 0.5
        x = frames.to(self.temporal_table.dtype) * scale + self.temporal_table[: frames.shape[1]]
        for block in self.blocks:
            x = block(x)
        return frames + self.correction(self.norm(x)).float() / scale


class FrameWiseTower(Tower):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = architecture.video
        self.has_class_token = spec.family == "clip"
        self.embed = ClipEmbedding(architecture) if self.has_class_token else SiglipEmbedding(architecture)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.depth))
        self.head = ClassTokenHead(architecture, bias=False) if self.has_class_token else ProbeHead(spec)
        self.temporal = TemporalTransformer(architecture) if spec.temporal_layers else nn.Identity()
        self.adapter = adapter(architecture)
        self.fusion = SoundFusion(architecture.sound, architecture.embed_dim) if architecture.sound else None

    def forward(self, video: Tensor, *sound: Tensor) -> Tensor:
        """Frames (B, T, 3, S, S), or their stored `features` (B, T, E) -> (B, E). See `SoundFusion` for `sound`."""
        vectors = self.adapter(self.temporal(video if video.ndim == 3 else self.features(video)[0]).mean(dim=1))
        return self.fusion(vectors, *sound) if self.fusion is not None and sound else vectors

    def features(self, video: Tensor, every_token: bool = False) -> tuple[Tensor, Tensor]:
        """(B, T, 3, S, S) -> unit vectors (B, T, E), and with `every_token` the last block's output (B, T, N, D)."""
        x = self._thinned(self.embed(video), video)
        trim = self.has_class_token and self.kernels.trim_last_block and not every_token
        for block in self.blocks:
            x = self.kernels.run_block(block, x, None, x[:, :1] if trim and block is self.blocks[-1] else None)
        leading = video.shape[:2]
        return unit(self.head(x)).reshape(*leading, -1), x.reshape(*leading, *x.shape[1:])

    def _thinned(self, x: Tensor, video: Tensor) -> Tensor:
        first = int(self.has_class_token)
        kept = self.kept_places(video, x.shape[1] - first)
        if kept is None:
            return x
        patches = keep_places(x[:, first:].unflatten(0, video.shape[:2]), kept).flatten(0, 1)
        return torch.cat([x[:, :1], patches], dim=1) if first else patches
