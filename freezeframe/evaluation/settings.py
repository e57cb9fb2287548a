"""The `eval` section of a config."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from freezeframe.inference.settings import EmbedSettings


class EvalSettings(EmbedSettings):
    rescore: Literal["none", "bank", "dual-softmax"] = "none"
    """How scores are [adjusted](evaluation.md#rescoring) before ranking. Validation never does."""
    rescore_temperature: float | None = Field(None, ge=1e-3)
    """Default: the model's own."""
    bank: str | None = None
    """A caption table to embed as the query bank, in place of the model's own."""
    rerank: int | None = Field(None, ge=0, le=1000)
    """How many of each query's best the [reranker](research.md#the-reranker) reorders. Default: 20 if the model has
    one."""
    time_order: bool = False
    """Also report how often a caption scores its clip above the same clip played backwards."""
