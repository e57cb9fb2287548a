"""For users of Frozen in Time and of Graphcore's port: their JSON configs, and their loader's signature."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from freezeframe.compat.loader import TextVideoDataLoader

__all__ = ["TextVideoDataLoader"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'freezeframe.compat' has no attribute {name!r}")
    from freezeframe.compat import loader

    return getattr(loader, name)
