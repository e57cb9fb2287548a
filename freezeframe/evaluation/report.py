"""The self-contained HTML report: the data for `report.html.jinja`, which has the markup."""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence, Tuple

import jinja2
import numpy as np
from PIL import Image, ImageOps

from freezeframe.core.errors import ConfigError, MediaError
from freezeframe.core.files import require_writable, write_text
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.media.frames import encode_jpeg, uniform_positions

if TYPE_CHECKING:  # A wrong path for a report is refused before torch is imported.
    from freezeframe.evaluation.evaluator import Evaluation

DIRECTIONS = {"t2v": "Text to video", "v2t": "Video to text"}
COLUMNS = {"R1": "R@1", "R5": "R@5", "R10": "R@10", "R50": "R@50", "MedR": "MedR", "MeanR": "MeanR"}
# A line of a chart, as (x, y) pairs.
Points = Sequence[Tuple[float, float]]

_EXAMPLE_QUERIES = 6
_VIDEOS_PER_QUERY = 3
_THUMBNAIL_SIDE = 96
_MAX_POINTS = 400
# The report's Content-Security-Policy. It also identifies reports of earlier releases, so it must not change.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OTHER_FORMATS = ".md .txt .rst .tex .csv .tsv .json .yaml .xlsx .docx .pdf .png .svg".split()  # noqa: SIM905


def write_report(
    path: Path,
    title: str,
    evaluation: Evaluation | None,
    files: FrameSource,
    history: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`history` is the rows of a run's `metrics.jsonl`."""
    results = evaluation.results if evaluation else {}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        title=title,
        policy=POLICY,
        directions=DIRECTIONS,
        columns=COLUMNS,
        results=results,
        headline=headline(results) if results else "",
        sweep_charts=_sweep_charts(results.get("sweep", [])),
        training_charts=_training_charts(history),
        examples=_examples(evaluation, files) if evaluation else {},
    )
    write_text(path, page + "\n")


def headline(results: Mapping[str, Any]) -> str:
    """What was scored, and what a reader must know before quoting the score."""
    protocol = results["protocol"]
    text = f"{protocol['data']}: {results['videos']:,} videos, {results['captions']:,} captions."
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
    targets = catalogue.video_of_caption
    names = catalogue.names()
    ranks = evaluation.t2v.expected()

    def describe_query(row: int) -> dict[str, Any]:
        scores = evaluation.scorer(slice(row, row + 1), slice(None))[0]
        top = np.argsort(-scores, kind="stable")[:_VIDEOS_PER_QUERY].tolist()
        videos = [
            {
                "name": unescape_name(names[video].as_py()),
                "score": scores[video],
                "is_target": video == targets[row],
                **_thumbnail(catalogue, video, files),
            }
            for video in dict.fromkeys([*top, int(targets[row])])
        ]
        return {"caption": catalogue.caption(row), "rank": ranks[row], "videos": videos}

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
        charts.append(_chart(f"R@{k} against clips a second", series, labels))
    return [chart for chart in charts if chart]


def _training_charts(history: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    def curve(key: str) -> Points:
        return [(row["step"], row[key]) for row in history if key in row]

    charts = [
        _chart("Training loss by step", {"loss": curve("loss")}),
        _chart("Validation, text to video", {f"R@{k}": curve(f"val/t2v/R{k}") for k in (1, 5, 10)}),
        _chart("Clips a second", {"clips/s": curve("clips_per_second")}),
    ]
    return [chart for chart in charts if chart]


def _chart(title: str, series: Mapping[str, Points], labels: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A line chart whose axes start at zero; empty if there are no points. `labels` has a label for each point."""
    lines = {name: _downsample(points) for name, points in series.items() if points}
    if not lines:
        return {}
    max_x, max_y = np.concatenate(list(lines.values())).max(axis=0)
    return {"title": title, "lines": lines, "labels": labels or {}, "x_ticks": _ticks(max_x), "y_ticks": _ticks(max_y)}


def _downsample(points: Points) -> np.ndarray:
    groups = np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))
    return np.array([group.mean(axis=0) for group in groups])


def _ticks(top: float) -> list[float]:
    """Round numbers from zero to `top` or just beyond."""
    top = top if top > 0 else 1.0
    unit = 10 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 5 + 1e-9)
    return [step * count for count in range(math.ceil(top / step - 1e-9) + 1)]


def require_report_target(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ConfigError(f"A report is an HTML page, so it cannot be called {path.name}. Name it {path.stem}.html.")
    require_writable(path, _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(512)
    return head.startswith(b"<!doctype html>") and POLICY.encode() in head
