"""The `eval` section of a config."""

from __future__ import annotations

from typing import Literal

from freezeframe.inference.settings import EmbedSettings


class EvalSettings(EmbedSettings):
    rescore: Literal["none"] = "none"
    """How scores are adjusted before ranking."""
    time_order: bool = False
    """Also report how often a caption scores its clip above the same clip played backwards."""
