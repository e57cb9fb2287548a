"""Moment retrieval (temporal grounding): its metrics, and scoring a model on a moment benchmark."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, List, Sequence, Union

import numpy as np

from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import Catalogue, texts_of
from freezeframe.datasets.errors import SkippedClips
from freezeframe.evaluation.gallery import readable_videos
from freezeframe.evaluation.metrics import ordered_intervals, to_numpy
from freezeframe.evaluation.scoring import MomentEvaluation, Rescoring, files_of_queries, per_video
from freezeframe.inference.moments import WindowVectors, moments_in_video
from freezeframe.inference.settings import WindowSettings
from freezeframe.media.reading import require_within

if TYPE_CHECKING:
    from freezeframe.backends.distributed import DistributedContext

# From paths to the windows of each, in order, or to the reason why it has none.
EmbedWindows = Callable[[List[str]], Iterator[Union[WindowVectors, MediaError]]]
_PREDICTIONS = 10
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).round(2)


def moment_metrics(predicted: Iterable[Any], truth: Iterable[Any]) -> dict[str, float]:
    """`R1@0.5`, `R1@0.7`, `mAP@0.5`, `mAP@0.75` and `mAP` in percent, as QVHighlights defines them.

    For each query, `predicted` has rows of `[start, end, score]`, best first, and `truth` rows of `[start, end]`.
    R1 takes the first prediction, and mAP the first ten by falling score.
    """
    predictions, truths = _checked(predicted, "predicted", 3), _checked(truth, "truth", 2)
    if len(predictions) != len(truths) or not truths:
        raise DataError(f"predicted has {len(predictions)} queries and truth {len(truths)}. Give both for each query.")
    if empty := [query for query, windows in enumerate(truths) if not len(windows)]:
        raise DataError(f"truth[{empty[0]}] has no window.")
    return _summarise(_per_query(predictions, truths))


def _checked(queries: Iterable[Any], name: str, columns: int) -> list[np.ndarray]:
    arrays = []
    for number, rows in enumerate(queries):
        try:
            array = np.stack(list(map(to_numpy, rows))).astype(float) if len(rows) else np.empty((0, columns))
        except (TypeError, ValueError):
            array = np.empty(0)
        if array.shape[1:] != (columns,) or not np.isfinite(array).all():
            row = ", ".join(["start", "end", "score"][:columns])
            raise DataError(f"{name}[{number}] must be a list of [{row}] in finite numbers, not {rows!r:.80}.")
        if (array[:, 1] < array[:, 0]).any():
            raise DataError(f"{name}[{number}] has a window that ends before it starts.")
        arrays.append(array)
    return arrays


def _summarise(per_query: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: round(100 * float(values.mean()), 10) for name, values in per_query.items()}


def _per_query(predicted: Sequence[np.ndarray], truth: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """(Q,) from 0 to 1, for each metric."""
    first_iou = _first_ious(predicted, truth)
    average_precision = np.array([_average_precisions(own, true) for own, true in zip(predicted, truth)])
    at = dict(zip(_IOU_THRESHOLDS.tolist(), average_precision.T))
    return {
        "R1@0.5": (first_iou >= 0.5).astype(float),
        "R1@0.7": (first_iou >= 0.7).astype(float),
        "mAP@0.5": at[0.5],
        "mAP@0.75": at[0.75],
        "mAP": average_precision.mean(axis=1),
    }


def _first_ious(predicted: Sequence[np.ndarray], truth: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([temporal_iou(own[:1], true).max(initial=0) for own, true in zip(predicted, truth)])


def temporal_iou(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(P, T): the temporal intersection over union."""
    start, end = predicted[:, :1], predicted[:, 1:2]
    intersection = (np.minimum(end, truth[:, 1]) - np.maximum(start, truth[:, 0])).clip(min=0)
    union = (end - start) + (truth[:, 1] - truth[:, 0]) - intersection
    return np.divide(intersection, union, out=np.zeros_like(union), where=union > 0)


def _average_precisions(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """One query's interpolated AP at each threshold. A true window can be matched only once."""
    predicted = predicted[:_PREDICTIONS]
    ious = temporal_iou(predicted[np.argsort(-predicted[:, 2], kind="stable")], truth)
    thresholds = np.arange(len(_IOU_THRESHOLDS))
    taken = np.zeros((len(thresholds), len(truth)), bool)
    hits = np.zeros((len(thresholds), len(predicted)), bool)
    for rank, iou in enumerate(ious):
        available = np.where(taken, -1, iou)
        hits[:, rank] = available.max(axis=1) >= _IOU_THRESHOLDS
        taken[thresholds, available.argmax(axis=1)] |= hits[:, rank]
    precision = hits.cumsum(axis=1) / np.arange(1, len(predicted) + 1)
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return (best_from_here * hits).sum(axis=1) / len(truth)


def score_moments(
    catalogue: Catalogue,
    texts: np.ndarray,
    embed: EmbedWindows,
    windows: WindowSettings,
    rescoring: Rescoring,
    skipped: SkippedClips,
    distributed: DistributedContext,
) -> MomentEvaluation:
    """Looks for each query, of embeddings `texts` (Q, E), within its own video."""
    if rescoring.method == "dual-softmax":
        raise ConfigError("eval.rescore=dual-softmax is not for moment retrieval. Use bank or none.")
    paths = [unescape_name(path) for path in texts_of(catalogue.files[0])]
    _, file_of_clip = catalogue.files
    queries_of_file = defaultdict(list)
    for query, clip in enumerate(catalogue.video_of_caption[catalogue.query_rows]):
        queries_of_file[file_of_clip[clip]].append(query)

    own = distributed.shard(list(range(len(paths))))
    found: dict[int, np.ndarray] = {}
    durations: dict[int, float | MediaError] = {}
    with ProgressBar("embedding video", len(own)) as bar:
        for file, embedded in zip(own, embed([paths[file] for file in own])):
            bar.advance()
            if isinstance(embedded, MediaError):
                durations[file] = embedded
                continue
            durations[file] = float(embedded.bounds[-1, 1])
            queries = queries_of_file[file]
            scores = rescoring.scorers(texts[queries], embedded.vectors).t2v(slice(None), slice(None))
            for query, own_scores in zip(queries, scores):
                moments = moments_in_video(embedded.bounds, own_scores, embedded.cuts)[:_PREDICTIONS]
                found[query] = np.array([[moment.start, moment.end, moment.score] for moment in moments])
    for shard_found, shard_durations in distributed.all_gather_object((found, durations)):
        found.update(shard_found)
        durations.update(shard_durations)

    truth = _true_windows(catalogue, durations, skipped)
    scored = catalogue.select(readable_videos(catalogue, skipped))
    predicted = [found[query] for query in truth]
    true_windows = [np.array(own_windows) for own_windows in truth.values()]
    values = _per_query(predicted, true_windows)
    file_of_query = files_of_queries(scored)
    recalls = {name: values[name] for name in ("R1@0.5", "R1@0.7")}
    results = {
        "moments": _summarise(values),
        "intervals": {"moments": ordered_intervals(recalls, file_of_query)},
        "per_video": per_video(scored, {"moments": (file_of_query, values)}),
        "protocol": {"window": windows.window, "stride": windows.effective_stride},
    }
    ious = _first_ious(predicted, true_windows)
    return MomentEvaluation(scored, texts[list(truth)], predicted, true_windows, ious, values, results)


def _true_windows(
    catalogue: Catalogue, durations: dict[int, float | MediaError], skipped: SkippedClips
) -> dict[int, list[list[float]]]:
    """By query. Segments that lie outside their video, or whose video cannot be read, are skipped."""
    truth = defaultdict(list)
    for query, clip in zip(catalogue.query_numbers.tolist(), catalogue.video_of_caption.tolist()):
        segment, duration = catalogue.clip(clip), durations[catalogue.files[1][clip]]
        try:
            if isinstance(duration, MediaError):
                raise duration
            require_within(segment, duration)
        except MediaError as error:
            skipped.add(clip, MediaError(segment.key, error.reason, error.kind))
            continue
        # The published metrics take an annotated end as it is, even where that overruns the video.
        truth[query].append([segment.start or 0.0, segment.end or duration])
    return truth
