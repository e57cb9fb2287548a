"""For users of Frozen in Time and of Graphcore's port: their JSON configs, and their loader's signature."""

from __future__ import annotations

from typing import TYPE_CHECKING

from freezeframe.core.plugins import lazy_names

if TYPE_CHECKING:
    from freezeframe.compat.loader import TextVideoDataLoader

__all__ = ["TextVideoDataLoader"]
__getattr__ = lazy_names(__name__, {"loader": ["TextVideoDataLoader"]})
