"""Scoring a model on every caption and video of a catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from freezeframe import __version__
from freezeframe.core.errors import DataError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.faults import Skipped
from freezeframe.evaluation.metrics import intervals, summarise
from freezeframe.evaluation.ranking import Ranks, cosine_scorer, rank_both_ways
from freezeframe.evaluation.settings import EvalSettings
from freezeframe.inference.embedder import Embedder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    catalogue: Catalogue  # The videos that could be read.
    texts: np.ndarray  # (C, E)
    videos: np.ndarray  # (V, E)
    t2v: Ranks
    v2t: Ranks
    results: dict[str, Any]  # As `results.json` has it.


def score(
    embedder: Embedder,
    catalogue: Catalogue,
    settings: EvalSettings,
    about: dict[str, Any],
    skipped: Skipped | None = None,
) -> Evaluation:
    """`about` goes into the protocol. Passing one `skipped` to several calls names each bad clip once."""
    skipped = skipped or Skipped(catalogue, embedder.data.strict)
    videos = embedder.encode_catalogue(catalogue, skipped.add).numpy()
    readable = np.ones(len(catalogue), bool)
    readable[list(skipped.reasons)] = False
    if not readable.any():
        raise DataError(
            f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is "
            f"{catalogue.path(0)}: {skipped.reasons[0]}. If they are in another folder, set data.videos."
        )
    kept, videos = catalogue.select(readable), videos[readable]
    texts = embedder.encode_text(kept.captions.to_pylist()).numpy()
    owners = kept.video_of_caption
    t2v, v2t = rank_both_ways(cosine_scorer(texts, videos), owners, len(kept))
    results = {
        "format_version": FORMAT_VERSION,
        "t2v": summarise(t2v),
        "v2t": summarise(v2t),
        "intervals": {"t2v": intervals(t2v, owners), "v2t": intervals(v2t, np.arange(len(kept)))},
        "videos": len(kept),
        "captions": len(owners),
        "skipped": skipped.as_json(),
        "protocol": {**about, **_protocol(embedder, kept)},
    }
    if settings.time_order:
        backwards = embedder.encode_catalogue(kept, _changed(kept), backwards=True).numpy()
        margin = np.einsum("ce,ce->c", texts, (videos - backwards)[owners])
        # A model that is blind to order differs from itself by rounding alone, and earns a half.
        results["time_order"] = 100 * float(np.where(abs(margin) < 1e-6, 0.5, margin > 0).mean())
    return Evaluation(kept, texts, videos, t2v, v2t, results)


def _changed(catalogue: Catalogue) -> Any:
    def refuse(video: int, reason: str) -> None:
        raise DataError(f"{catalogue.path(video)} became unreadable during the evaluation: {reason}.")

    return refuse


def _protocol(embedder: Embedder, catalogue: Catalogue) -> dict[str, Any]:
    view = embedder.view
    return {
        "data": catalogue.name,
        "data_fingerprint": catalogue.fingerprint(ordered=False),
        "frames": embedder.frames,
        "offsets": embedder.settings.offsets,
        "image_size": view.size,
        "resize": f"{view.mode}, {'centre crop' if view.crop else 'squashed'}",
        "max_tokens": embedder.model.tokenizer.max_tokens,
        "reader": embedder.data.reader,
        "rescore": "none",
        "queries": "every caption; a video's rank is that of its best caption",
        "ties": "expected value under a random order",
        "interval": "95% Wilson, with each video's captions as a cluster",
        "backend": embedder.backend.name,
        "precision": embedder.encoder.precision,
        "versions": {"freezeframe": __version__, "torch": str(torch.__version__)},
    }
