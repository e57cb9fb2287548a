"""Text-video retrieval: train dual encoders, score them, and embed with them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from freezeframe.api import evaluate, load, make_index, make_stores, open_index, train
    from freezeframe.core.errors import FreezeframeError
    from freezeframe.evaluation.metrics import retrieval_metrics
    from freezeframe.media.reading import read_frames

__version__ = "0.1.0"
__all__ = [
    "FreezeframeError",
    "evaluate",
    "load",
    "make_index",
    "make_stores",
    "open_index",
    "read_frames",
    "retrieval_metrics",
    "train",
]

# Resolved on first use, so that `--help` and decoder processes never pay for importing torch.
_HOMES = {
    "FreezeframeError": "core.errors",
    "evaluate": "api",
    "load": "api",
    "make_index": "api",
    "make_stores": "api",
    "open_index": "api",
    "read_frames": "media.reading",
    "retrieval_metrics": "evaluation.metrics",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'freezeframe' has no attribute {name!r}")
    return getattr(import_module(f"freezeframe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
