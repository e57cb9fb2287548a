"""From embeddings to results. Our own models, other libraries' and saved embeddings are all scored here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import unescape_name
from freezeframe.core.version import __version__
from freezeframe.datasets.catalogue import Catalogue, factorize, is_in, texts_of
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.opening import open_first
from freezeframe.datasets.settings import Source
from freezeframe.evaluation.identity import file_fingerprints, unordered_fingerprint
from freezeframe.evaluation.metrics import Ranks, Relevance, intervals, per_query, rank_both_ways, summarise
from freezeframe.inference.rescoring import (
    CENTRED_TEMPERATURE,
    Scorer,
    Scorers,
    blocks,
    centred_bank_scorers,
    cosine_scorer,
    dual_softmax_scorers,
    query_bank_scorers,
)
from freezeframe.inference.settings import EvalSettings

Scored = TypeVar("Scored", bound="Evaluation | MomentEvaluation | SearchEvaluation")
FORMAT_VERSION = 1
MOST_IN_A_BANK = 8192
NEAREST_FRAMES = "the nearest of them"  # In a protocol's `reader`: a store lacks the very frames that were asked for.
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
    contents: Sequence[str] = ()  # (V,), as `clip_contents` gives them
    trained_on: np.ndarray | None = None  # (V,) bool, if the model's training is known

    @property
    def outcomes(self) -> np.ndarray:
        """(Q,): each query's rank."""
        return self.t2v.expected()

    @property
    def by_query(self) -> dict[str, np.ndarray]:
        return per_query(self.t2v)


@dataclass(frozen=True)
class MomentEvaluation:
    catalogue: Catalogue  # The segments of the videos that could be read.
    texts: np.ndarray  # (Q, E)
    predicted: list[np.ndarray]  # For each query, rows of start, end and score.
    truth: list[np.ndarray]  # For each query, rows of start and end.
    outcomes: np.ndarray  # (Q,): the IoU of each query's first prediction
    by_query: dict[str, np.ndarray]  # (Q,) from 0 to 1, by metric
    results: dict[str, Any]
    contents: Sequence[str] = ()  # (V,), as `clip_contents` gives them
    trained_on: np.ndarray | None = None  # (V,) bool, if the model's training is known


@dataclass(frozen=True)
class SearchEvaluation:
    """Of an index."""

    catalogue: Catalogue
    by_query: dict[str, np.ndarray]
    results: dict[str, Any]
    contents: Sequence[str] = ()
    trained_on: np.ndarray | None = None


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
        scored: Catalogue,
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
            return rescoring._replace(bank=encode_bank(open_bank(settings.bank, scored)), bank_name=settings.bank)
        if own_bank is None:
            raise ConfigError("This model has no query bank. Set eval.bank to a table of training captions.")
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
        """`texts` (Q, E) are the queries. Training captions may equal them, as a data set's class names do."""
        protocol: dict[str, Any] = {"rescore": self.method}
        if self.method != "none":
            protocol["rescore_temperature"] = round(self.temperature, 6)
        if self.bank is not None:
            protocol.update(bank=self.bank_name, bank_captions=len(self.bank), bank_normalisation="dynamic")
            protocol["queries_in_bank"] = int(is_among(texts, self.bank).sum())
        return protocol


def is_among(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,) bool: which of the unit vectors (N, E) equal one of `others` (M, E), but for rounding."""
    best = [(vectors[rows] @ others.T).max(axis=1) for rows in blocks(len(vectors), len(others))]
    return np.concatenate([np.empty(0), *best]) > 1 - 1e-6


def open_bank(table: str, scored: Catalogue | None = None) -> Catalogue:
    """The captions that `eval.bank` names, without those of `scored`, which would lift its score."""
    bank = open_first(Source(path=table), ["train"])[0]
    if scored is None:
        return bank
    is_query = is_in(*(pc.utf8_lower(pc.utf8_trim_whitespace(one.captions)) for one in (bank, scored)))
    is_scored_file = is_in(bank.files[0], scored.files[0])[bank.files[1][bank.video_of_caption]]
    kept = ~(is_query | is_scored_file)
    if not kept.any():
        raise ConfigError(
            f"eval.bank={table} has only the captions of {scored.name}, which is being scored. "
            "Name a table of other captions, such as the training set's."
        )
    captions, videos = bank.captions.filter(pa.array(kept)), bank.video_of_caption[kept]
    return replace(bank, captions=captions, video_of_caption=videos, query_of_caption=None, negatives=None, groups=None)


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
    return files_of_queries(catalogue), catalogue.files[1]


def files_of_queries(catalogue: Catalogue) -> np.ndarray:
    return catalogue.files[1][catalogue.video_of_caption[catalogue.query_rows]]


def _by_group(catalogue: Catalogue, by_query: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Each group's scores, largest first. Its queries still search the whole gallery."""
    assert catalogue.groups is not None
    labels, group_of_query = factorize(catalogue.groups.take(catalogue.query_rows))
    counts = np.bincount(group_of_query)
    means = {name: 100 * np.bincount(group_of_query, values) / counts for name, values in by_query.items()}
    return {
        label: {"queries": int(counts[group]), **{name: round(float(own[group]), 4) for name, own in means.items()}}
        for group, label in sorted(enumerate(texts_of(labels)), key=lambda pair: (-counts[pair[0]], pair[1]))
        if label
    }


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


def with_full_results(
    evaluation: Scored,
    protocol: Mapping[str, Any],
    skipped: SkippedClips,
    truncated: int | None,
    contents: Sequence[str],
) -> Scored:
    """Adds all that a result says beside its scores. `truncated` is None where the tokenizer is not known."""
    catalogue, scores = evaluation.catalogue, dict(evaluation.results)
    if isinstance(evaluation, Evaluation):
        file_of_query, file_of_video = _clusters(catalogue)
        tasks = {"t2v": (file_of_query, evaluation.by_query), "v2t": (file_of_video, per_query(evaluation.v2t))}
        scores["per_video"] = per_video(catalogue, tasks)
    if catalogue.groups is not None and (groups := _by_group(catalogue, evaluation.by_query)):
        scores["groups"] = groups
    if len(catalogue.files[0]) < len(catalogue) and catalogue.queries != "moment":
        scores["files"] = len(catalogue.files[0])
    files = file_fingerprints(catalogue, contents)
    if files is not None:
        scores["per_video"] = {**scores["per_video"], "contents": files}
    standard = catalogue.standard_size
    results = {
        "format_version": FORMAT_VERSION,
        **scores,
        "videos": len(catalogue.files[0] if catalogue.queries == "moment" else catalogue),
        "captions": len(catalogue.captions),
        "queries": len(catalogue.query_rows),
        "truncated": truncated,
        "standard_size": standard._asdict() if standard else None,
        **skipped.as_json(),
        "protocol": {
            "data": catalogue.name,
            "data_fingerprint": catalogue.fingerprint(ordered=False),
            "data_content": files and unordered_fingerprint(file.encode() for file in files),
            "queries": _QUERIES[catalogue.queries],
            "ties": "expected value under a random order",
            "interval": "95% Wilson, with each video's captions as a cluster",
            "versions": {"freezeframe": __version__},
            **({"model_labelled": True} if catalogue.is_model_labelled.any() else {}),
            **protocol,
            **scores.get("protocol", {}),
        },
    }
    return replace(evaluation, results=results, contents=contents)


def with_trained_on(evaluation: Scored, trained_on: np.ndarray) -> Scored:
    """`trained_on` (V,) is true for the clips that the model was trained on. For moments, `videos` counts files."""
    catalogue = evaluation.catalogue
    videos = np.unique(catalogue.files[1][trained_on]) if catalogue.queries == "moment" else np.flatnonzero(trained_on)
    protocol = {**evaluation.results["protocol"], "videos_trained_on": len(videos)}
    return replace(evaluation, results={**evaluation.results, "protocol": protocol}, trained_on=trained_on)
