"""Small JPEG frames: more than a step samples, so that random frames and crops survive."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

from pydantic import Field

from freezeframe.core.settings import Settings
from freezeframe.media.jpeg import encode_jpeg
from freezeframe.media.sampling import even_positions
from freezeframe.media.suffixes import is_picture
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.preprocess.registry import register_extractor
from freezeframe.store.cells import Row


class FramesConfig(Settings):
    count: int = Field(12, gt=0, le=4096)
    """Evenly spaced frames of each clip. An odd multiple of `eval.frames` includes those that a file is scored on."""
    short_side: int = Field(256, ge=8, le=4096)
    """Larger frames shrink to this."""
    quality: int = Field(90, ge=1, le=100)
    """JPEG's."""


def _jpegs(config: FramesConfig, clip: Clip) -> Row:
    positions = even_positions(1 if is_picture(clip.path) else config.count)[0].tolist()
    frames = clip.frames.read(clip.path, positions, config.short_side)
    return {"jpeg": [encode_jpeg(frame, config.quality) for frame in frames]}


@register_extractor("frames")
class Frames(Extractor):
    config_type = FramesConfig

    @property
    def width(self) -> int:
        """Of a frame's short side, at most."""
        return self.config.short_side

    def loader(self) -> Callable[[Clip], Row]:
        return partial(_jpegs, self.config)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        return list(items)
