"""Scoring an index: what its searches find for a data set's queries, by all its signals and by each alone."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Sequence

import numpy as np

from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import MediaError
from freezeframe.datasets.catalogue import Catalogue, paths_of
from freezeframe.datasets.content import clip_contents
from freezeframe.evaluation.gallery import LeftOut, readable_videos
from freezeframe.evaluation.metrics import NDCG_DEPTH, Ranks, intervals, per_query, summarise
from freezeframe.evaluation.moments import temporal_iou
from freezeframe.evaluation.scoring import SearchEvaluation, files_of_queries, per_video, with_full_results
from freezeframe.search.filters import Filters
from freezeframe.search.index import Hit, Index

_HITS = 150  # A file gets three, so they reach the 50 files of the deepest recall.
_DEPTHS, _IOUS = (1, 5, 10, 100), (0.5, 0.7)  # TVR's.
_QUERIES = "searches of an index; the videos that have none of a query's hits tie"


class _Truth(NamedTuple):
    """Of one query: by the id of each right file, its right windows (T, 2)."""

    windows: dict[str, np.ndarray]
    gallery: int  # The number of files that are searched.

    def ranked(self, hits: Sequence[Hit]) -> tuple[int, int, int, float]:
        """The fields of `Ranks`, for files in the order of their best hits."""
        is_right = np.array([file in self.windows for file in dict.fromkeys(hit["id"] for hit in hits)], bool)
        right_left, left = len(self.windows) - int(is_right.sum()), self.gallery - len(is_right)
        gains = np.concatenate([is_right, np.full(min(left, NDCG_DEPTH), right_left / max(left, 1))])[:NDCG_DEPTH]
        discounts = 1 / np.log2(np.arange(len(gains)) + 2)
        ndcg = float(gains @ discounts / discounts[: len(self.windows)].sum())
        if is_right.any():
            return int(is_right.argmax()), 0, 1, ndcg
        return len(is_right), left - right_left, right_left, ndcg

    def ious(self, hits: Sequence[Hit]) -> np.ndarray:
        """(max(_DEPTHS),): each hit's best, which is 0 in a wrong file."""
        ious = np.zeros(max(_DEPTHS))
        for place, hit in enumerate(hits[: len(ious)]):
            if hit["id"] in self.windows:
                ious[place] = temporal_iou(np.array([[hit["start"], hit["end"]]]), self.windows[hit["id"]]).max()
        return ious


class _Outcome(NamedTuple):
    """Of one query, searched in one way."""

    ranked: tuple[int, int, int, float]
    ious: np.ndarray
    found_by: list[str]  # The signals of the first hit, if that is in a right file.


def score_index(index: Index, catalogue: Catalogue, skipped: LeftOut, about: dict[str, Any]) -> SearchEvaluation:
    """Only the catalogue's files are searched, whatever else the index has. `about` goes into the protocol."""
    numbers = _numbers_in(index, catalogue)[catalogue.files[1]]
    absent = "it is not in the index as it is now; run `freezeframe index`"
    skipped.add_all(
        {video: MediaError(catalogue.path(video), absent) for video in np.flatnonzero(numbers < 0).tolist()}
    )
    catalogue, numbers = catalogue.select(readable_videos(catalogue, skipped)), numbers[numbers >= 0]
    gallery = np.isin(np.arange(index.files), numbers)
    ways = [index.signals, *([signal] for signal in index.signals if len(index.signals) > 1)]
    searches = index.search_each_way(catalogue.query_texts(), _HITS, ways, Filters(files=gallery))
    outcomes = []
    with ProgressBar("searching", len(catalogue.query_rows)) as bar:
        for truth, each_way in zip(_truths(index, catalogue, numbers), searches):
            outcomes.append([_outcome(truth, hits) for hits in each_way])
            bar.advance()
    fused, *alone = zip(*outcomes)
    ranks, file_of_query = _ranks(fused), files_of_queries(catalogue)
    results: dict[str, Any] = {
        **_scores(fused, catalogue),
        "intervals": {"t2v": intervals(ranks, file_of_query)},
        "per_video": per_video(catalogue, {"t2v": (file_of_query, per_query(ranks))}),
        "signals": {
            signal: {**_scores(own, catalogue), "share": _share(fused, signal)}
            for signal, own in zip(index.signals, alone or [fused])
        },
        "protocol": {"queries": _QUERIES, "rescore": "none"},
    }
    evaluation = SearchEvaluation(catalogue, per_query(ranks), results)
    return with_full_results(evaluation, {**about, **index.protocol()}, skipped, None, clip_contents(catalogue))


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
    gallery = len(np.unique(numbers))
    return [_Truth({file: np.array(rows) for file, rows in own.items()}, gallery) for own in windows]


def _outcome(truth: _Truth, hits: Sequence[Hit]) -> _Outcome:
    is_right = bool(hits) and hits[0]["id"] in truth.windows
    return _Outcome(truth.ranked(hits), truth.ious(hits), hits[0]["signals"] if is_right else [])


def _ranks(outcomes: Sequence[_Outcome]) -> Ranks:
    return Ranks(*map(np.array, zip(*(outcome.ranked for outcome in outcomes))))


def _scores(outcomes: Sequence[_Outcome], catalogue: Catalogue) -> dict[str, dict[str, float]]:
    """Of finding the right file; and where the data has times, of finding the right moment among all files."""
    scores = {"t2v": summarise(_ranks(outcomes))}
    if catalogue.has_segments:
        ious = np.stack([outcome.ious for outcome in outcomes])
        hits = {f"R{k}@{iou}": (ious[:, :k] >= iou).any(axis=1) for iou in _IOUS for k in _DEPTHS}
        scores["corpus_moments"] = {name: round(100 * float(own.mean()), 10) for name, own in hits.items()}
    return scores


def _share(fused: Sequence[_Outcome], signal: str) -> float:
    """The percentage of the right first hits in which it matched."""
    right = [signal in outcome.found_by for outcome in fused if outcome.found_by]
    return round(100 * sum(right) / max(len(right), 1), 10)
