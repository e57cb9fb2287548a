"""Scoring a model on every caption and video of a catalogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freezeframe import __version__
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.evaluation.metrics import Ranks, Scorer, cosine_scorer, intervals, rank_both_ways, summarise
from freezeframe.evaluation.rescoring import bank_scorers, dual_softmax_scorers, reranked_scorers
from freezeframe.evaluation.settings import EvalSettings
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.viewer import Viewer

FORMAT_VERSION = 1
_MOST_IN_A_BANK = 8192


@dataclass(frozen=True)
class Evaluation:
    catalogue: Catalogue  # The videos that could be read.
    texts: np.ndarray  # (C, E)
    videos: np.ndarray  # (V, E)
    t2v: Ranks
    v2t: Ranks
    scorer: Scorer  # What `t2v` ranked by.
    results: dict[str, Any]  # As `results.json` has it.


def shortlist_length(embedder: Embedder, settings: EvalSettings) -> int:
    """How many of each query's best candidates the reranker reorders; 0 if it is not used."""
    if settings.rescore != "dual-softmax":
        return embedder.shortlist(settings.rerank, "eval.rerank")
    if embedder.model.network.reranker is not None and settings.rerank is None:
        warn_once("eval.rescore=dual-softmax gives no cosines to add to, so the model's reranker is not used.")
    return 0


class _Judge:
    """One set of captions, against clips as each row of a sweep sees them."""

    def __init__(self, embedder: Embedder, settings: EvalSettings) -> None:
        self._embedder, self._settings = embedder, settings
        self._bank = _bank(embedder, settings).numpy() if settings.rescore == "bank" else None
        self._temperature = settings.rescore_temperature or embedder.temperature
        self.shortlist = shortlist_length(embedder, settings)

    def __call__(self, catalogue: Catalogue, captions: Tensor, clips: Tensor) -> Evaluation:
        texts, videos, owners = captions[:, 0].numpy(), clips[:, 0].numpy(), catalogue.video_of_caption
        there, back = self._first_stage(texts, videos)
        t2v, v2t = rank_both_ways(there, owners, len(catalogue), back)
        first = {}
        if self.shortlist:
            first = {"first_stage": {"t2v": summarise(t2v), "v2t": summarise(v2t)}}
            there, back = reranked_scorers(there, back, self._embedder, captions, clips, self.shortlist)
            t2v, v2t = rank_both_ways(there, owners, len(catalogue), back)
        bounds = {"t2v": intervals(t2v, owners), "v2t": intervals(v2t, np.arange(len(catalogue)))}
        scores = {"t2v": summarise(t2v), "v2t": summarise(v2t), "intervals": bounds, **first}
        return Evaluation(catalogue, texts, videos, t2v, v2t, there, scores)

    def _first_stage(self, texts: np.ndarray, videos: np.ndarray) -> tuple[Scorer, Scorer]:
        if self._bank is not None:
            return bank_scorers(texts, videos, self._bank, self._temperature)
        if self._settings.rescore == "dual-softmax":
            return dual_softmax_scorers(texts, videos, self._temperature)
        cosine = cosine_scorer(texts, videos)
        return cosine, cosine

    def protocol(self, texts: np.ndarray) -> dict[str, Any]:
        settings = self._settings
        facts: dict[str, Any] = {"rescore": settings.rescore, "rerank": self.shortlist}
        if settings.rescore != "none":
            facts["rescore_temperature"] = round(self._temperature, 6)
        if self._bank is not None:
            facts.update(bank=settings.bank or "the model's", bank_captions=len(self._bank))
            if (own := int(((texts[:1000] @ self._bank.T).max(axis=1) > 1 - 1e-6).sum())) > min(len(texts), 1000) / 2:
                logger.warning(f"the query bank holds {own:,} or more of these very captions, so the score leans high.")
        return facts


def score(
    embedder: Embedder,
    catalogue: Catalogue,
    settings: EvalSettings,
    about: dict[str, Any],
    skipped: SkippedClips | None = None,
) -> Evaluation:
    """`about` goes into the protocol. Passing one `skipped` to several calls names each bad clip once."""
    skipped = skipped or SkippedClips(catalogue, embedder.data.strict, embedder.data.max_skipped)
    skipped.errors.clear()  # Every clip is tried again, and only what fails now is left out.
    judge, sweep = _Judge(embedder, settings), embedder.sweep
    sweep.refresh()
    embedded = embedder.videos(sweep.viewers, catalogue, skipped.add, judge.shortlist > 0)
    readable = np.ones(len(catalogue), bool)
    readable[list(skipped.errors)] = False
    if not readable.any():
        raise DataError(
            f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is "
            f"{skipped.errors[0]}. If they are in another folder, set data.videos."
        )
    kept, rows = catalogue.select(readable), slice(None) if readable.all() else torch.from_numpy(readable)
    embedder.pause()
    captions = embedder.caption_rows(kept, np.arange(len(kept.captions)), judge.shortlist > 0)
    each = [judge(kept, captions, clips[rows]) for clips, _ in embedded]
    evaluation, viewer = each[sweep.headline], sweep.viewers[sweep.headline]
    results = {
        "format_version": FORMAT_VERSION,
        **evaluation.results,
        "videos": len(kept),
        "captions": len(kept.captions),
        "skipped": skipped.as_json(),
        "protocol": {**about, **_protocol(embedder, viewer, kept), **judge.protocol(evaluation.texts)},
    }
    if settings.is_sweep:
        embedder.pause()
        results["sweep"] = [
            {
                "frames": one.frames,
                "size": one.view.size,
                **row.results,
                "clips_per_second": round(
                    embedder.videos.clips_per_second(one, sweep.viewers, sample, judge.shortlist > 0), 3
                ),
                "timed": "the layers above stored vectors" if one.stored_parts(kept).video else "the video tower",
                "reader": one.describe_source(kept, embedder.data.reader),
            }
            for one, row, (_, sample) in zip(sweep.viewers, each, embedded)
        ]
    if settings.time_order:
        results["time_order"] = _time_order(embedder, viewer, evaluation)
    return replace(evaluation, results=results)


def open_bank(table: str) -> Catalogue:
    """The captions that `eval.bank` names."""
    return open_first(Source(path=table), ["train"])[0]


def _bank(embedder: Embedder, settings: EvalSettings) -> Tensor:
    if settings.bank is not None:
        return embedder.encode_bank(open_bank(settings.bank), _MOST_IN_A_BANK)
    if embedder.bank is None:
        raise ConfigError("This model has no query bank. Set eval.bank to a table of captions, not the test's own.")
    return embedder.bank


def _time_order(embedder: Embedder, viewer: Viewer, evaluation: Evaluation) -> float:
    catalogue = evaluation.catalogue

    def refuse(video: int, error: MediaError) -> None:
        raise DataError(f"{error.path} became unreadable during the evaluation: {error.reason}.")

    embedder.pause()
    backwards = embedder.videos([viewer], catalogue, refuse, backwards=True)[0].rows[:, 0].numpy()
    margin = np.einsum("ce,ce->c", evaluation.texts, (evaluation.videos - backwards)[catalogue.video_of_caption])
    # A model that is blind to order differs from itself by rounding alone, and earns a half.
    return 100 * float(np.where(abs(margin) < 1e-6, 0.5, margin > 0).mean())


def _protocol(embedder: Embedder, viewer: Viewer, catalogue: Catalogue) -> dict[str, Any]:
    view = viewer.view
    return {
        "data": catalogue.name,
        "data_fingerprint": catalogue.fingerprint(ordered=False),
        "frames": viewer.frames,
        "offsets": viewer.offsets,
        "image_size": view.size,
        "resize": f"{view.mode}, {'centre crop' if view.crop else 'squashed'}",
        "max_tokens": embedder.model.tokenizer.max_tokens,
        "reader": viewer.describe_source(catalogue, embedder.data.reader),
        "queries": "every caption; a video's rank is that of its best caption",
        "ties": "expected value under a random order",
        "interval": "95% Wilson, with each video's captions as a cluster",
        "backend": embedder.backend.name,
        "precision": embedder.encoder.precision,
        "products": embedder.encoder.products,
        "versions": {"freezeframe": __version__, "torch": str(torch.__version__)},
    }
