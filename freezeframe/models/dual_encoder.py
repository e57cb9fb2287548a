"""Two towers whose outputs are compared by their cosine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from freezeframe.core.errors import ConfigError
from freezeframe.models.architecture import Architecture
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.models.layers import Tower, table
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
        self.video: Tower = SpaceTimeTower(architecture) if spacetime else FrameWiseTower(architecture)
        # The loss's own weights live here so that fine-tuning carries on from them.
        self.logit_scale = table()
        self.logit_bias = table()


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
