"""Scoring a model on every caption and video of a catalogue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from freezeframe import __version__
from freezeframe.core.console import warn
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.faults import Skipped
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.evaluation.metrics import intervals, summarise
from freezeframe.evaluation.ranking import Ranks, cosine_scorer, rank_both_ways
from freezeframe.evaluation.rescoring import bank_scorers, dual_softmax_scorers
from freezeframe.evaluation.settings import EvalSettings
from freezeframe.inference.embedder import Embedder

FORMAT_VERSION = 1
_MOST_IN_A_BANK = 8192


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
    bank = _bank(embedder, settings) if settings.rescore == "bank" else None
    videos = embedder.encode_catalogue(catalogue, skipped.add).numpy()
    readable = np.ones(len(catalogue), bool)
    readable[list(skipped.reasons)] = False
    if not readable.any():
        raise DataError(
            f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is "
            f"{catalogue.path(0)}: {skipped.reasons[0]}. If they are in another folder, set data.videos."
        )
    kept, videos = catalogue.select(readable), videos[readable]
    texts = embedder.encode_captions(kept, np.arange(len(kept.captions))).numpy()
    owners = kept.video_of_caption
    temperature = settings.rescore_temperature or embedder.temperature
    rescoring: dict[str, Any] = {"rescore": settings.rescore, "rescore_temperature": round(temperature, 6)}
    if bank is not None:
        there, back = bank_scorers(texts, videos, bank.numpy(), temperature)
        rescoring.update(bank=settings.bank or "the model's", bank_captions=len(bank))
        if (own := int(((texts[:1000] @ bank.numpy().T).max(axis=1) > 1 - 1e-6).sum())) > min(len(texts), 1000) / 2:
            warn(f"the query bank holds {own:,} or more of these very captions, so the score leans high.")
    elif settings.rescore == "dual-softmax":
        there, back = dual_softmax_scorers(texts, videos, temperature)
    else:
        there = back = cosine_scorer(texts, videos)
        rescoring = {"rescore": "none"}
    t2v, v2t = rank_both_ways(there, owners, len(kept), back)
    results = {
        "format_version": FORMAT_VERSION,
        "t2v": summarise(t2v),
        "v2t": summarise(v2t),
        "intervals": {"t2v": intervals(t2v, owners), "v2t": intervals(v2t, np.arange(len(kept)))},
        "videos": len(kept),
        "captions": len(owners),
        "skipped": skipped.as_json(),
        "protocol": {**about, **_protocol(embedder, kept), **rescoring},
    }
    if settings.time_order:
        backwards = embedder.encode_catalogue(kept, _changed(kept), backwards=True).numpy()
        margin = np.einsum("ce,ce->c", texts, (videos - backwards)[owners])
        # A model that is blind to order differs from itself by rounding alone, and earns a half.
        results["time_order"] = 100 * float(np.where(abs(margin) < 1e-6, 0.5, margin > 0).mean())
    return Evaluation(kept, texts, videos, t2v, v2t, results)


def _bank(embedder: Embedder, settings: EvalSettings) -> torch.Tensor:
    if settings.bank is not None:
        return embedder.encode_bank(open_first(Source(path=settings.bank), ["train"])[0], _MOST_IN_A_BANK)
    if embedder.bank is None:
        raise ConfigError("This model has no query bank. Set eval.bank to a table of captions, not the test's own.")
    return embedder.bank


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
        "reader": embedder.describe_source(catalogue),
        "queries": "every caption; a video's rank is that of its best caption",
        "ties": "expected value under a random order",
        "interval": "95% Wilson, with each video's captions as a cluster",
        "backend": embedder.backend.name,
        "precision": embedder.encoder.precision,
        "products": embedder.encoder.products,
        "versions": {"freezeframe": __version__, "torch": str(torch.__version__)},
    }
