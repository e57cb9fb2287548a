"""Text-video retrieval: train dual encoders, score them, and embed with them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from freezeframe.core.plugins import lazy_names

if TYPE_CHECKING:
    from freezeframe.api import compare, evaluate, export, load, make_index, make_stores, open_index, train
    from freezeframe.core.errors import FreezeframeError
    from freezeframe.evaluation.metrics import retrieval_metrics
    from freezeframe.evaluation.moments import moment_metrics
    from freezeframe.media.reading import read_frames
    from freezeframe.training.callbacks import Callback

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "FreezeframeError",
    "compare",
    "evaluate",
    "export",
    "load",
    "make_index",
    "make_stores",
    "moment_metrics",
    "open_index",
    "read_frames",
    "retrieval_metrics",
    "train",
]
__getattr__ = lazy_names(
    __name__,
    {
        "api": ["compare", "evaluate", "export", "load", "make_index", "make_stores", "open_index", "train"],
        "core.errors": ["FreezeframeError"],
        "evaluation.metrics": ["retrieval_metrics"],
        "evaluation.moments": ["moment_metrics"],
        "media.reading": ["read_frames"],
        "training.callbacks": ["Callback"],
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
