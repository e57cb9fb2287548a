"""Scoring an index: what its searches find for a data set's queries, by all its signals and by each alone."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import astuple
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import MediaError
from freezeframe.datasets.catalogue import Catalogue, paths_of
from freezeframe.datasets.content import clip_contents
from freezeframe.evaluation.gallery import LeftOut, readable_videos
from freezeframe.evaluation.metrics import Ranks, intervals, per_query, ranks_among, summarise, wilson_interval
from freezeframe.evaluation.moments import temporal_iou
from freezeframe.evaluation.scoring import SearchEvaluation, files_of_queries, per_video, with_full_results
from freezeframe.evaluation.summary import CORPUS_DEPTHS, CORPUS_IOUS
from freezeframe.media.reading import require_within
from freezeframe.search.filters import Filters
from freezeframe.search.index import Hit, Index

_HITS = 150  # A file gets three, so they reach the 50 files of the deepest recall.
_NO_HIT = -1e9  # The score of a file that has none.
_ANY_SIGNAL = "any"
_QUERIES = "searches of an index; the videos that have none of a query's hits tie"

_Truth = Dict[str, np.ndarray]  # Of one query: by the id of each right file, its right windows (T, 2).


class _Outcome(NamedTuple):
    """Of one query, searched in one way. Hits with equal scores count as in a random order."""

    files: Ranks
    moments: dict[str, float]  # By metric, from 0 to 1.
    first_found_by: Counter[str]  # By signal, the chance that the first hit is in a right file and names it.


def score_index(index: Index, catalogue: Catalogue, skipped: LeftOut, about: dict[str, Any]) -> SearchEvaluation:
    """Only the catalogue's files are searched, whatever else the index has. `about` goes into the protocol."""
    numbers = _numbers_in(index, catalogue)[catalogue.files[1]]
    skipped.add_all(dict(_faults(index, catalogue, numbers)))
    readable = readable_videos(catalogue, skipped)
    catalogue, numbers = catalogue.select(readable), numbers[readable]
    gallery = {index.indexed_files.id_of(number): place for place, number in enumerate(np.unique(numbers))}
    ways = [index.signals, *([signal] for signal in index.signals if len(index.signals) > 1)]
    filters = Filters(files=np.isin(np.arange(index.files), numbers))
    searches = index.search_each_way(catalogue.query_texts(), _HITS, ways, filters)
    outcomes = []
    with ProgressBar("searching", len(catalogue.query_rows)) as bar:
        for truth, each_way in zip(_truths(index, catalogue, numbers), searches):
            outcomes.append([_outcome(hits, truth, gallery) for hits in each_way])
            bar.advance()
    fused, *alone = zip(*outcomes)
    ranks, file_of_query = _ranks(fused), files_of_queries(catalogue)
    by_query, bounds = {"t2v": per_query(ranks)}, {"t2v": intervals(ranks, file_of_query)}
    if catalogue.has_segments:
        by_query["corpus_moments"] = moments = _moment_recalls(fused)
        bounds["corpus_moments"] = {name: wilson_interval(own, file_of_query) for name, own in moments.items()}
    results: dict[str, Any] = {
        **_scores(fused, catalogue),
        "intervals": bounds,
        "per_video": per_video(catalogue, {task: (file_of_query, own) for task, own in by_query.items()}),
        "signals": {
            signal: {**_scores(own, catalogue), "share": _share(fused, signal)}
            for signal, own in zip(index.signals, alone or [fused])
        },
        "protocol": {"queries": _QUERIES, "rescore": "none"},
    }
    evaluation = SearchEvaluation(catalogue, {**by_query["t2v"], **by_query.get("corpus_moments", {})}, results)
    return with_full_results(evaluation, {**about, **index.protocol()}, skipped, None, clip_contents(catalogue))


def _faults(index: Index, catalogue: Catalogue, numbers: np.ndarray) -> Iterator[tuple[int, MediaError]]:
    absent = f"it is not in the index, whose videos are in {index.library}; set data.videos, or run `freezeframe index`"
    for video, number in enumerate(numbers.tolist()):
        try:
            if number < 0:
                raise MediaError(catalogue.path(video), absent)
            require_within(catalogue.clip(video), index.duration_of(index.indexed_files.id_of(number)))
        except MediaError as error:
            yield video, MediaError(catalogue.path(video), error.reason)


def _numbers_in(index: Index, catalogue: Catalogue) -> np.ndarray:
    """(F,): the index's number of each of the catalogue's files, or -1 if it lacks that or has other content."""
    files = index.indexed_files
    number_of = {os.path.realpath(files.path(number)): number for number in range(index.files)}
    numbers = (number_of.get(os.path.realpath(path), -1) for path in paths_of(catalogue.files[0]))
    return np.array([-1 if number < 0 or files.has_changed(number) else number for number in numbers])


def _truths(index: Index, catalogue: Catalogue, numbers: np.ndarray) -> list[_Truth]:
    windows: list[dict[str, list[list[float]]]] = [{} for _ in catalogue.query_rows]
    for query, video in zip(catalogue.query_numbers.tolist(), catalogue.video_of_caption.tolist()):
        clip, file = catalogue.clip(video), index.indexed_files.id_of(numbers[video])
        windows[query].setdefault(file, []).append([clip.start or 0.0, clip.end or index.duration_of(file)])
    return [{file: np.array(rows) for file, rows in own.items()} for own in windows]


def _outcome(hits: Sequence[Hit], truth: _Truth, gallery: Mapping[str, int]) -> _Outcome:
    """`gallery` numbers the files that are searched, by their ids."""
    scores = np.array([hit["score"] for hit in hits])
    of_file, is_right_file = np.full(len(gallery), _NO_HIT), np.zeros(len(gallery), bool)
    np.maximum.at(of_file, np.array([gallery[hit["id"]] for hit in hits], int), scores)
    is_right_file[[gallery[file] for file in truth]] = True
    ious = np.array([_best_iou(hit, truth) for hit in hits])
    moments = {}
    for iou in CORPUS_IOUS:
        ranks = ranks_among(scores[None], (ious >= iou)[None]) if (ious >= iou).any() else None
        moments.update({f"R{k}@{iou}": float(ranks.hits(k)[0]) if ranks else 0.0 for k in CORPUS_DEPTHS})
    firsts = [hit for hit in hits if hit["score"] == hits[0]["score"]]
    found_by: Counter[str] = Counter()
    for hit in (hit for hit in firsts if hit["id"] in truth):
        found_by.update(dict.fromkeys([_ANY_SIGNAL, *hit["signals"]], 1 / len(firsts)))
    return _Outcome(ranks_among(of_file[None], is_right_file[None]), moments, found_by)


def _best_iou(hit: Hit, truth: _Truth) -> float:
    return temporal_iou(np.array([[hit["start"], hit["end"]]]), truth[hit["id"]]).max() if hit["id"] in truth else 0.0


def _ranks(outcomes: Sequence[_Outcome]) -> Ranks:
    return Ranks(*map(np.concatenate, zip(*(astuple(outcome.files) for outcome in outcomes))))


def _moment_recalls(outcomes: Sequence[_Outcome]) -> dict[str, np.ndarray]:
    return {name: np.array([outcome.moments[name] for outcome in outcomes]) for name in outcomes[0].moments}


def _scores(outcomes: Sequence[_Outcome], catalogue: Catalogue) -> dict[str, dict[str, float]]:
    """Of finding the right file; and where the data has times, of finding the right moment among all files."""
    scores = {"t2v": summarise(_ranks(outcomes))}
    if catalogue.has_segments:
        recalls = _moment_recalls(outcomes).items()
        scores["corpus_moments"] = {name: round(100 * float(own.mean()), 10) for name, own in recalls}
    return scores


def _share(fused: Sequence[_Outcome], signal: str) -> float:
    """The percentage of the right first hits that name it."""
    own, right = (sum(outcome.first_found_by[name] for outcome in fused) for name in (signal, _ANY_SIGNAL))
    return round(100 * own / right, 10) if right else 0.0
