"""The `index` section of a config."""

from __future__ import annotations

from pydantic import Field, model_validator

from freezeframe.core.settings import Settings


class IndexSettings(Settings):
    window: float = Field(4.0, ge=0.1, le=3600)
    """Seconds of video that one vector stands for."""
    stride: float | None = Field(None, ge=0.05)
    """Seconds from one window's start to the next. Default: half a window."""
    faiss: bool = False
    """Also build an approximate FAISS index, which search then uses. It pays from about 100,000 windows."""

    features: bool = False
    """Also keep what the model's reranker takes, so that a search need not encode its shortlist again."""

    @model_validator(mode="after")
    def _no_gaps(self) -> IndexSettings:
        if self.step > self.window:
            raise ValueError("a stride longer than the window would leave moments that cannot be found")
        return self

    @property
    def step(self) -> float:
        return self.stride or self.window / 2
