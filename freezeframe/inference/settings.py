"""How clips are embedded."""

from __future__ import annotations

from pydantic import Field, PositiveInt

from freezeframe.backends.settings import EmbedPrecision
from freezeframe.core.settings import Settings


class EmbedSettings(Settings):
    frames: PositiveInt | None = None
    """Frames of each clip. Default: `model.num_frames`."""
    offsets: int = Field(1, gt=0, le=64)
    """Embed each clip this many times, from evenly shifted frames, and take the mean."""
    batch_size: PositiveInt = 8
    """Clips embedded at once. It does not change the score."""
    precision: EmbedPrecision = "fp32"
    """Fewer bits are faster, but move scores slightly. `int8` is for CPUs."""
