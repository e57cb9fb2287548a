"""Two towers whose outputs are compared by their cosine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from freezeframe.core.errors import ConfigError
from freezeframe.models.architecture import Architecture
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.models.layers import table, unit
from freezeframe.models.reranker import Reranker
from freezeframe.models.spacetime import SpaceTimeTower
from freezeframe.models.text import TextTower
from freezeframe.models.tokenizer import Tokenizer


class DualEncoder(nn.Module):
    """`text(tokens, mask)` and `video(frames)` give (B, E), not yet of unit length. See `assemble`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.text = TextTower(architecture)
        spacetime = architecture.video.family == "space-time"
        self.video = SpaceTimeTower(architecture) if spacetime else FrameWiseTower(architecture)
        # The loss's own weights live here so that fine-tuning carries on from them.
        self.logit_scale = table()
        self.logit_bias = table()
        self.reranker = Reranker(architecture) if architecture.reranker else None

    def read(self, tokens: Tensor, mask: Tensor, *words: Tensor) -> list[Tensor]:
        """The text tower's features, and its tokens' if the reranker takes them. Stored ones pass through."""
        if tokens.is_floating_point():
            return [tokens, *words]
        wanted = self.architecture.reranks_tokens
        return [*self.text.features(tokens, mask, wanted)][: 1 + wanted]

    def watch(self, video: Tensor, *patches: Tensor) -> list[Tensor]:
        """The video tower's features, and its patches' if the reranker takes them. Stored ones pass through."""
        wanted = self.architecture.reranks_patches
        vectors, *tokens = (video, *patches) if video.ndim < 5 else self.video.features(video, wanted)
        return [vectors, self.reranker.coarsened(tokens[0])] if wanted and self.reranker is not None else [vectors]

    def captions(self, features: list[Tensor], mask: Tensor) -> Tensor:
        """From what `read` gave, unit rows (B, 1 + L, E): each caption's vector, then any parts for the reranker."""
        vectors = self.text(features[0], mask)
        return unit(vectors)[:, None] if self.reranker is None else self.reranker.captions(vectors, features[-1], mask)

    def clips(self, features: list[Tensor], *sound: Tensor) -> Tensor:
        """Likewise from what `watch` gave, (B, 1 + N, E)."""
        vectors = self.video(features[0], *sound)
        return unit(vectors)[:, None] if self.reranker is None else self.reranker.clips(vectors, features[-1])

    def gains(self, captions: Tensor, clips: Tensor) -> Tensor:
        """What the reranker adds to cosines; see `Reranker.forward`."""
        assert self.reranker is not None
        return self.reranker(captions, clips, self.logit_scale.detach().exp())


@dataclass(frozen=True)
class Model:
    """A network and its tokenizer: all that a model folder holds."""

    network: DualEncoder
    tokenizer: Tokenizer
    # The parameters that no training has shaped yet, which get the higher learning rate.
    new: frozenset[str] = frozenset()
    # The speech model that a model with `architecture.sound` hears through.
    speech_files: tuple[Path, ...] = ()
    # Unit vectors (N, E) of training captions, for rescoring.
    bank: Tensor | None = None

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    def frames_for(self, wanted: int | None, setting: str) -> int:
        """`wanted`, or the model's own count, if the temporal table is long enough."""
        spec = self.architecture.video
        if wanted is not None and wanted > spec.frames and spec.has_temporal_table:
            raise ConfigError(
                f"{setting}={wanted}, but the model's temporal table has {spec.frames} frames. "
                f"Set model.num_frames={wanted} to extend it."
            )
        return wanted or spec.frames
