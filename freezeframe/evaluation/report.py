"""The self-contained HTML report: the data for `report.html.jinja`, which has the markup."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

from freezeframe.core.errors import MediaError
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.evaluation.pages import curve, line_chart, write_page
from freezeframe.evaluation.scoring import Evaluation
from freezeframe.media.frames import encode_jpeg, uniform_positions

if TYPE_CHECKING:
    from freezeframe.evaluation.moments import MomentEvaluation

TASKS = {"t2v": "Text to video", "v2t": "Video to text", "moments": "Moments"}
COLUMNS = {
    "R1": "R@1",
    "R5": "R@5",
    "R10": "R@10",
    "R50": "R@50",
    "MedR": "MedR",
    "MeanR": "MeanR",
    "MRR": "MRR",
    "nDCG@10": "nDCG@10",
}
MOMENT_COLUMNS = {name: name for name in ("R1@0.5", "R1@0.7", "mAP@0.5", "mAP@0.75", "mAP")}

_EXAMPLE_QUERIES = 6
_VIDEOS_PER_QUERY = 3
_THUMBNAIL_SIDE = 96


def write_report(
    path: Path,
    title: str,
    evaluation: Evaluation | MomentEvaluation | None,
    files: FrameSource,
    history: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`history` is the rows of a run's `metrics.jsonl`."""
    results = evaluation.results if evaluation else {}
    write_page(
        path,
        "report.html.jinja",
        title=title,
        tasks=tasks_in(results),
        columns=columns_of(results),
        results=results,
        headline=headline(results) if results else "",
        data=data_title(results) if results else "",
        sweep_charts=_sweep_charts(results.get("sweep", [])),
        training_charts=_training_charts(history),
        examples=_examples(evaluation, files) if isinstance(evaluation, Evaluation) else {},
    )


def tasks_in(results: Mapping[str, Any]) -> dict[str, str]:
    return {task: label for task, label in TASKS.items() if task in results}


def columns_of(results: Mapping[str, Any]) -> dict[str, str]:
    return MOMENT_COLUMNS if "moments" in results else COLUMNS


def data_title(results: Mapping[str, Any]) -> str:
    """The data's name, with a warning if it is a benchmark's split of another size than papers score."""
    name, standard = results["protocol"]["data"], results.get("standard_size")
    if standard is None or all(count == results[key] for key, count in standard.items()):
        return name
    return f"{name}, NOT the standard {standard['videos']:,} videos and {standard['queries']:,} queries"


def headline(results: Mapping[str, Any]) -> str:
    """What was scored, and what a reader must know before quoting the score."""
    protocol = results["protocol"]
    queries = results.get("queries", results["captions"])  # Earlier releases wrote no such key, nor `truncated`.
    # A protocol's description begins with the name of its queries, unless they are plain captions.
    noun = "paragraphs" if protocol["queries"].startswith("paragraph") else "captions"
    if "moments" in results or queries != results["captions"]:
        noun = "queries"
    text = f"{data_title(results)}: {results['videos']:,} videos, {queries:,} {noun}."
    if "moments" in results:
        text += f" Each is looked for within its video, in windows of {protocol['window']:g} s."
    if results.get("truncated"):
        limit = f" to {protocol['max_tokens']} tokens" if "max_tokens" in protocol else ""
        text += f" {results['truncated']:,} of them were truncated{limit}."
    if results["skipped"]:
        text += f" {len(results['skipped']):,} unreadable clip(s) were left out."
    if protocol["rescore"] != "none":
        text += f" Rescored by {protocol['rescore']}."
    if protocol["rerank"]:
        before = results["first_stage"]["t2v"]["R1"]
        count = min(protocol["rerank"], results["videos"])
        text += f" Each caption's best {count} videos were reranked, from an R@1 of {before:.1f}."
    if "sweep" in results:
        text += f" The headline is at {protocol['frames']} frame(s) of {protocol['image_size']} pixels."
        timed = sorted({row["timed"] for row in results["sweep"]})
        text += f" Speed is that of {' or '.join(timed)}, without decoding."
    if protocol.get("chose_the_model"):
        text += " These clips also chose the model, so the score leans high."
    if protocol.get("videos_trained_on"):
        text += f" {protocol['videos_trained_on']:,} of the videos were trained on."
    if "time_order" in results:
        text += f" A clip beats its reversed self {results['time_order']:.1f}% of the time."
    return text


def _examples(evaluation: Evaluation, files: FrameSource) -> dict[str, list[dict[str, Any]]]:
    """The best and the worst queries, each with its top videos and its ground truth."""
    catalogue = evaluation.catalogue
    targets = catalogue.video_of_caption[catalogue.query_rows]
    texts = catalogue.query_texts()
    names = catalogue.names()
    ranks = evaluation.t2v.expected()

    def describe_query(row: int) -> dict[str, Any]:
        scores = evaluation.scorer(slice(row, row + 1), slice(None))[0]
        top = np.argsort(-scores, kind="stable")[:_VIDEOS_PER_QUERY].tolist()
        videos = [
            {
                "name": unescape_name(names[video].as_py()),
                "score": scores[video],
                "is_target": video in catalogue.video_of_caption[catalogue.query_numbers == row],
                **_thumbnail(catalogue, video, files),
            }
            for video in dict.fromkeys([*top, int(targets[row])])
        ]
        return {"caption": texts[row], "rank": ranks[row], "videos": videos}

    target_scores = np.einsum("ce,ce->c", evaluation.texts, evaluation.videos[targets])
    order = np.lexsort((-target_scores, ranks))
    better_half, worse_half = np.array_split(order, 2)
    examples = {}
    for title, rows in (("Best", better_half), ("Worst", worse_half[::-1])):
        _, first_of_each_video = np.unique(targets[rows], return_index=True)
        chosen = rows[np.sort(first_of_each_video)[:_EXAMPLE_QUERIES]]
        examples[title] = [describe_query(row) for row in chosen.tolist()]
    return examples


def _thumbnail(catalogue: Catalogue, video: int, files: FrameSource) -> dict[str, str]:
    """Three frames side by side as a base64 `jpeg`, or else the `error`, which must not cost a run its report."""
    source = catalogue.source(video) or files
    try:
        frames = source.read(catalogue.path(video), uniform_positions(3)[0].tolist(), _THUMBNAIL_SIDE)
    except MediaError as error:
        return {"error": error.reason}
    squares = [ImageOps.fit(Image.fromarray(frame), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)) for frame in frames]
    jpeg = encode_jpeg(np.hstack([np.asarray(square) for square in squares]), 80)
    return {"jpeg": base64.b64encode(jpeg).decode()}


def _sweep_charts(sweep: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Recall against throughput, with a line for each image size and a point for each number of frames."""
    by_size: dict[str, list[Mapping[str, Any]]] = {}
    for row in sorted(sweep, key=lambda row: row["size"]):
        by_size.setdefault(f"{row['size']} px", []).append(row)
    labels = {name: [row["frames"] for row in rows] for name, rows in by_size.items()}
    charts = []
    for k in (1, 5):
        series = {
            name: [(row["clips_per_second"], row["t2v"][f"R{k}"]) for row in rows] for name, rows in by_size.items()
        }
        charts.append(line_chart(f"R@{k} against clips a second", series, labels))
    return [chart for chart in charts if chart]


def _training_charts(history: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    charts = [
        line_chart("Training loss by step", {"loss": curve(history, "loss")}),
        line_chart("Validation, text to video", {f"R@{k}": curve(history, f"val/t2v/R{k}") for k in (1, 5, 10)}),
        line_chart("Clips a second", {"clips/s": curve(history, "clips_per_second")}),
    ]
    return [chart for chart in charts if chart]
