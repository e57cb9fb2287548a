"""From embeddings to results. Our own models, other libraries' and saved embeddings are all scored here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from freezeframe import __version__
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, DataError, MediaErrorKind
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import Catalogue, texts_of
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.evaluation.metrics import Ranks, Relevance, intervals, per_query, rank_both_ways, summarise
from freezeframe.inference.rescoring import (
    CENTRED_TEMPERATURE,
    Scorer,
    Scorers,
    centred_bank_scorers,
    cosine_scorer,
    dual_softmax_scorers,
    query_bank_scorers,
)
from freezeframe.inference.settings import EvalSettings

FORMAT_VERSION = 1
MOST_IN_A_BANK = 8192
_QUERIES = {
    "caption": "every caption; a video's rank is that of its best caption",
    "paragraph": "paragraphs: each video's captions, joined in order",
    "distinct": "every distinct caption; its rank is that of its best video",
    "moment": "moments: each query is looked for within its own video",
}


@dataclass(frozen=True)
class Evaluation:
    catalogue: Catalogue  # The videos that could be read.
    texts: np.ndarray  # (Q, E), in the order of `catalogue.query_rows`
    videos: np.ndarray  # (V, E)
    t2v: Ranks
    v2t: Ranks
    scorer: Scorer  # What `t2v` ranked by.
    rescoring: Rescoring
    results: dict[str, Any]  # As `results.json` has it.


class Rescoring(NamedTuple):
    """What `eval.rescore` asks for, with all that it needs."""

    method: str
    temperature: float
    bank: np.ndarray | None = None  # (N, E)
    bank_name: str = ""

    @classmethod
    def of(
        cls,
        settings: EvalSettings,
        temperature: float,
        own_bank: np.ndarray | None,
        encode_bank: Callable[[Catalogue], np.ndarray],
    ) -> Rescoring:
        """The model's own `temperature` and bank serve unless the settings name others."""
        if settings.rescore == "centred-bank":
            temperature = CENTRED_TEMPERATURE
        rescoring = cls(settings.rescore, settings.rescore_temperature or temperature)
        if not settings.uses_bank:
            return rescoring
        if settings.bank is not None:
            return rescoring._replace(bank=encode_bank(open_bank(settings.bank)), bank_name=settings.bank)
        if own_bank is None:
            raise ConfigError("This model has no query bank. Set eval.bank to a table of captions, not the test's own.")
        return rescoring._replace(bank=own_bank, bank_name="the model's")

    def scorers(self, texts: np.ndarray, videos: np.ndarray) -> Scorers:
        if self.bank is not None and self.method == "centred-bank":
            return centred_bank_scorers(texts, videos, self.bank, self.temperature)
        if self.bank is not None:
            return query_bank_scorers(texts, videos, self.bank, self.temperature)
        if self.method == "dual-softmax":
            return dual_softmax_scorers(texts, videos, self.temperature)
        cosine = cosine_scorer(texts, videos)
        return Scorers(cosine, cosine)

    def protocol(self, texts: np.ndarray) -> dict[str, Any]:
        """It warns if the bank holds those queries (Q, E)."""
        protocol: dict[str, Any] = {"rescore": self.method}
        if self.method != "none":
            protocol["rescore_temperature"] = round(self.temperature, 6)
        if self.bank is not None:
            protocol.update(bank=self.bank_name, bank_captions=len(self.bank))
            sample = texts[:1000]
            leaked = int(((sample @ self.bank.T).max(axis=1) > 1 - 1e-6).sum())
            if leaked > len(sample) / 2:
                logger.warning(
                    f"the query bank holds {leaked:,} or more of these very captions, so the score leans high."
                )
        return protocol


def open_bank(table: str) -> Catalogue:
    """The captions that `eval.bank` names."""
    return open_first(Source(path=table), ["train"])[0]


def readable_videos(catalogue: Catalogue, skipped: SkippedClips) -> np.ndarray:
    """(V,) bool. It raises if there is none."""
    readable = np.ones(len(catalogue), bool)
    readable[list(skipped.errors)] = False
    if not readable.any():
        is_missing = skipped.errors[0].kind is MediaErrorKind.MISSING
        hint = " If they are in another folder, set data.videos." if is_missing else ""
        raise DataError(
            f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is "
            f"{skipped.errors[0]}.{hint}"
        )
    return readable


def score_retrieval(
    catalogue: Catalogue,
    texts: np.ndarray,
    videos: np.ndarray,
    rescoring: Rescoring,
    rerank: Callable[[Scorers], Scorers] | None = None,
) -> Evaluation:
    """From L2-normalised embeddings of the catalogue's queries and videos. Its `results` hold only the scores."""
    relevance = Relevance(catalogue.query_numbers, catalogue.video_of_caption, (len(texts), len(videos)))
    scorers = rescoring.scorers(texts, videos)
    t2v, v2t = rank_both_ways(scorers.t2v, relevance, scorers.v2t)
    first_stage = {}
    if rerank is not None:
        first_stage = {"first_stage": {"t2v": summarise(t2v), "v2t": summarise(v2t)}}
        scorers = rerank(scorers)
        t2v, v2t = rank_both_ways(scorers.t2v, relevance, scorers.v2t)
    file_of_query, file_of_video = _clusters(catalogue)
    bounds = {"t2v": intervals(t2v, file_of_query), "v2t": intervals(v2t, file_of_video)}
    scores = {"t2v": summarise(t2v), "v2t": summarise(v2t), "intervals": bounds, **first_stage}
    return Evaluation(catalogue, texts, videos, t2v, v2t, scorers.t2v, rescoring, scores)


def _clusters(catalogue: Catalogue) -> tuple[np.ndarray, np.ndarray]:
    """The file of each query (Q,) and of each clip (V,). Those of one file succeed and fail together."""
    _, file_of_video = catalogue.files
    return file_of_video[catalogue.video_of_caption[catalogue.query_rows]], file_of_video


def retrieval_per_video(evaluation: Evaluation) -> dict[str, Any]:
    file_of_query, file_of_video = _clusters(evaluation.catalogue)
    tasks = {"t2v": (file_of_query, per_query(evaluation.t2v)), "v2t": (file_of_video, per_query(evaluation.v2t))}
    return per_video(evaluation.catalogue, tasks)


def per_video(catalogue: Catalogue, tasks: Mapping[str, tuple[np.ndarray, Mapping[str, np.ndarray]]]) -> dict[str, Any]:
    """What a paired test needs: each file's number of queries, and its sum of each metric over them.

    `tasks` has the file of each query (Q,), and each metric's values (Q,).
    """
    names = [unescape_name(name) for name in texts_of(catalogue.file_names())]
    table: dict[str, Any] = {"names": names}
    for task, (file_of_query, metrics) in tasks.items():
        sums = {
            name: np.bincount(file_of_query, values, len(names)).round(4).tolist() for name, values in metrics.items()
        }
        table[task] = {"queries": np.bincount(file_of_query, minlength=len(names)).tolist(), **sums}
    return table


def full_results(
    catalogue: Catalogue,
    scores: Mapping[str, Any],
    protocol: Mapping[str, Any],
    skipped: SkippedClips,
    truncated: int | None,
) -> dict[str, Any]:
    """The scores with all that a result says beside them. `truncated` is None where the tokenizer is not known."""
    standard = catalogue.standard_size
    return {
        "format_version": FORMAT_VERSION,
        **scores,
        "videos": len(catalogue.files[0] if catalogue.queries == "moment" else catalogue),
        "captions": len(catalogue.captions),
        "queries": len(catalogue.query_rows),
        "truncated": truncated,
        "standard_size": standard._asdict() if standard else None,
        "skipped": skipped.as_json(),
        "protocol": {
            "data": catalogue.name,
            "data_fingerprint": catalogue.fingerprint(ordered=False),
            "queries": _QUERIES[catalogue.queries],
            "ties": "expected value under a random order",
            "interval": "95% Wilson, with each video's captions as a cluster",
            "versions": {"freezeframe": __version__},
            **protocol,
            **scores.get("protocol", {}),
        },
    }
