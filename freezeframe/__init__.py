"""Text-video retrieval: train dual encoders, score them, and embed with them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from freezeframe.core.plugins import lazy_names
from freezeframe.core.version import __version__ as __version__

if TYPE_CHECKING:
    from freezeframe.api.comparing import compare
    from freezeframe.api.embedding import embed
    from freezeframe.api.exporting import export
    from freezeframe.api.loading import load
    from freezeframe.api.mteb import load_for_mteb
    from freezeframe.api.scoring import evaluate
    from freezeframe.api.searching import make_index, open_index
    from freezeframe.api.training import make_stores, train
    from freezeframe.core.errors import FreezeframeError
    from freezeframe.evaluation.metrics import retrieval_metrics
    from freezeframe.evaluation.moments import moment_metrics
    from freezeframe.media.reading import read_frames
    from freezeframe.training.callbacks import Callback

__all__ = [
    "Callback",
    "FreezeframeError",
    "compare",
    "embed",
    "evaluate",
    "export",
    "load",
    "load_for_mteb",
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
        "api.comparing": ["compare"],
        "api.embedding": ["embed"],
        "api.exporting": ["export"],
        "api.loading": ["load"],
        "api.mteb": ["load_for_mteb"],
        "api.scoring": ["evaluate"],
        "api.searching": ["make_index", "open_index"],
        "api.training": ["make_stores", "train"],
        "core.errors": ["FreezeframeError"],
        "evaluation.metrics": ["retrieval_metrics"],
        "evaluation.moments": ["moment_metrics"],
        "media.reading": ["read_frames"],
        "training.callbacks": ["Callback"],
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
