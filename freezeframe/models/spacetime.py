"""The space-time tower of Frozen in Time (Bain et al., 2021, arXiv 2104.00650)."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor, nn

from freezeframe.models.architecture import Architecture, VideoSpec
from freezeframe.models.layers import Attention, Linear, Mlp, Tower, layer_norm, table
from freezeframe.models.patches import Patches, keep_places


class DividedAttention(Attention):
    """The class token attends to every token; a patch attends to the class token and its own group."""

    def __init__(self, spec: VideoSpec, over_time: bool) -> None:
        super().__init__(spec)
        self.over_time = over_time

    def forward(self, x: Tensor, frames: int, query: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """x (B, 1 + frames * N, D) -> the same; or (B, 1, D), given the class token as `query`."""
        if query is not None:
            return super().forward(x, query=query)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        # `split` has a cheaper backward pass than two slices, each of which fills a whole gradient.
        (q_class, q_patches), keys, values = (part.split([1, x.shape[1] - 1], dim=1) for part in (q, k, v))
        grouped = self._grid(q_patches, frames).flatten(0, 1)
        mixed = self.attend(grouped, self._with_class(keys, frames), self._with_class(values, frames))
        return self.out(torch.cat([self.attend(q_class, k, v), self._ungrouped(mixed, len(x))], dim=1))

    def _grid(self, patches: Tensor, frames: int) -> Tensor:
        """(B, T * N, D) -> (B, groups, members, D)."""
        grid = patches.reshape(len(patches), frames, -1, patches.shape[-1])
        return grid.transpose(1, 2) if self.over_time else grid

    def _with_class(self, tokens: Sequence[Tensor], frames: int) -> Tensor:
        first, grid = tokens[0], self._grid(tokens[1], frames)
        return torch.cat([first[:, None].expand(-1, grid.shape[1], -1, -1), grid], dim=2).flatten(0, 1)

    def _ungrouped(self, groups: Tensor, batch: int) -> Tensor:
        grid = groups.reshape(batch, -1, *groups.shape[1:])
        return (grid.transpose(1, 2) if self.over_time else grid).flatten(1, 2)


class SpaceTimeBlock(nn.Module):
    def __init__(self, spec: VideoSpec) -> None:
        super().__init__()
        self.time_norm, self.time_attention = layer_norm(spec), DividedAttention(spec, over_time=True)
        self.attention_norm, self.attention = layer_norm(spec), DividedAttention(spec, over_time=False)
        self.mlp_norm, self.mlp = layer_norm(spec), Mlp(spec)

    def forward(self, x: Tensor, frames: int, class_only: bool = False) -> Tensor:
        """(B, 1 + T * N, D) -> the same, or (B, 1, D)."""
        y = self.attention_norm(x + self.time_attention(self.time_norm(x), frames))
        # The residual is x, not the output of time attention: unlike TimeSformer.
        x = x[:, :1] + self.attention(y, frames, y[:, :1]) if class_only else x + self.attention(y, frames)
        return x + self.mlp(self.mlp_norm(x))


class SpaceTimeEmbedding(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = architecture.video
        self.patches = Patches(architecture)
        self.class_token = table(1, spec.width)
        self.position_table = table(1 + spec.grid**2, spec.width)
        self.temporal_table = table(spec.frames, spec.width)

    def forward(self, video: Tensor, choose: Callable[[Tensor, int], Tensor | None]) -> Tensor:
        """(B, T, 3, S, S) -> (B, 1 + T * N, D), where N counts the places that `choose` keeps."""
        batch, frames = video.shape[:2]
        places = self.temporal_table[:frames, None] + self.position_table[1:]
        patches = self.patches(video).reshape(batch, *places.shape) + places
        kept = choose(video, patches.shape[2])
        patches = patches if kept is None else keep_places(patches, kept)
        first = self.class_token + self.position_table[:1]
        return torch.cat([first.expand(batch, 1, -1), patches.flatten(1, 2)], dim=1)


class ClassTokenHead(nn.Module):
    def __init__(self, architecture: Architecture, bias: bool = True) -> None:
        super().__init__()
        spec = architecture.video
        self.norm = layer_norm(spec)
        self.projection = Linear(spec.width, architecture.embed_dim, bias) if architecture.projected else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """(B, L, D) -> (B, E)."""
        return self.projection(self.norm(x[:, 0]))


class SpaceTimeTower(Tower):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.embed = SpaceTimeEmbedding(architecture)
        self.blocks = nn.ModuleList(SpaceTimeBlock(architecture.video) for _ in range(architecture.video.depth))
        self.head = ClassTokenHead(architecture)

    def forward(self, video: Tensor) -> Tensor:
        """(B, T, 3, S, S), or their `features` -> (B, E). T may be less than the temporal table's length."""
        return video if video.ndim == 2 else self.features(video)[0]

    def features(self, video: Tensor, every_token: bool = False) -> tuple[Tensor, Tensor]:
        """(B, E), and with `every_token` the patches (B, T, N, D) that enter the last block, whose own are unused."""
        frames, x = video.shape[1], self.embed(video, self.kept_places)
        for block in self.blocks[:-1]:
            x = self.kernels.run_block(block, x, frames, False)
        vectors = self.head(self.kernels.run_block(self.blocks[-1], x, frames, self.kernels.trim_last_block))
        return vectors, x[:, 1:].unflatten(1, (frames, -1)) if every_token else x
