"""`report.html`: one page that needs nothing else."""

from __future__ import annotations

import base64
import math
from html import escape
from pathlib import Path
from typing import Any, Mapping, Sequence, Tuple

import numpy as np
from PIL import Image, ImageOps

from freezeframe.core.errors import MediaError
from freezeframe.core.files import write_text
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import FrameSource
from freezeframe.evaluation.report_file import POLICY
from freezeframe.evaluation.scoring import Evaluation
from freezeframe.media.frames import encode_jpeg, uniform_positions

_QUERIES, _RETRIEVED, _THUMBNAIL = 6, 3, 96
DIRECTIONS = {"t2v": "Text to video", "v2t": "Video to text"}
COLUMNS = {"R1": "R@1", "R5": "R@5", "R10": "R@10", "R50": "R@50", "MedR": "MedR", "MeanR": "MeanR"}


def write_report(
    path: Path,
    title: str,
    evaluation: Evaluation | None,
    files: FrameSource,
    history: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`history` is the rows of a run's `metrics.jsonl`."""
    sections = [_curves(history)]
    if evaluation is not None:
        results = evaluation.results
        sections = [
            _recalls(results),
            _sweep(results.get("sweep", [])),
            *sections,
            _Examples(evaluation, files).html(),
            _protocol(results),
        ]
    style = Path(__file__).with_name("report.css").read_text()
    write_text(
        path,
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{escape(title)}</title><style>{style}</style>"
        f"<h1>{escape(title)}</h1>{''.join(sections)}</html>\n",
    )


def _recalls(results: Mapping[str, Any]) -> str:
    def cell(direction: str, metric: str) -> str:
        interval = results["intervals"][direction].get(metric)
        below = f"<small>{interval[0]:.1f} to {interval[1]:.1f}</small>" if interval else ""
        return f"<td>{results[direction][metric]:.1f}{below}</td>"

    rows = "".join(
        f"<tr><th>{label}</th>{''.join(cell(direction, metric) for metric in COLUMNS)}</tr>"
        for direction, label in DIRECTIONS.items()
    )
    head = "".join(f"<th>{label}</th>" for label in ["", *COLUMNS.values()])
    return (
        f"<p>{escape(headline(results))} Recall is in percent, over its 95% interval.</p>"
        f'<div class="scroll"><table><tr>{head}</tr>{rows}</table></div>'
    )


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
        text += (
            f" Speed is that of {' or '.join(sorted({row['timed'] for row in results['sweep']}))}, without decoding."
        )
    if protocol.get("chose_the_model"):
        text += " These clips also chose the model, so the score leans high."
    if protocol.get("videos_trained_on"):
        text += f" {protocol['videos_trained_on']:,} of the videos were trained on."
    if "time_order" in results:
        text += f" A clip beats its reversed self {results['time_order']:.1f}% of the time."
    return text


def _sweep(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    by_size = {f"{size} px": [row for row in rows if row["size"] == size] for size in sorted({r["size"] for r in rows})}
    charts = "".join(
        line_chart(
            f"R@{k} against clips a second",
            {name: [(row["clips_per_second"], row["t2v"][f"R{k}"]) for row in own] for name, own in by_size.items()},
            {name: [str(row["frames"]) for row in own] for name, own in by_size.items()},
        )
        for k in (1, 5)
    )
    head = "".join(f"<th>{label}</th>" for label in ("Frames", "Size", *COLUMNS.values(), "Clips/s"))
    body = "".join(
        f"<tr><th>{row['frames']}</th><td>{row['size']}</td>"
        + "".join(f"<td>{value:,.1f}</td>" for value in (*map(row["t2v"].get, COLUMNS), row["clips_per_second"]))
        + "</tr>"
        for row in rows
    )
    return (
        "<h2>What accuracy costs</h2><p>Text to video. Each point has its number of frames.</p>"
        f'<div class="charts wide">{charts}</div>'
        f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'
    )


def _curves(history: Sequence[Mapping[str, Any]]) -> str:
    def curve(key: str) -> list[tuple[float, float]]:
        return [(row["step"], row[key]) for row in history if key in row]

    charts = [
        line_chart("Training loss by step", {"loss": curve("loss")}),
        line_chart("Validation, text to video", {f"R@{k}": curve(f"val/t2v/R{k}") for k in (1, 5, 10)}),
        line_chart("Clips a second", {"clips/s": curve("clips_per_second")}),
    ]
    return f'<h2>Training</h2><div class="charts">{"".join(charts)}</div>' if any(charts) else ""


def _protocol(results: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return ", ".join(f"{k} {v}" for k, v in value.items()) if isinstance(value, dict) else str(value)

    facts = "".join(
        f"<dt>{escape(key.replace('_', ' '))}</dt><dd>{escape(shown(value))}</dd>"
        for key, value in results["protocol"].items()
    )
    left_out = "".join(f"<li>{escape(c['path'])}: {escape(c['reason'])}</li>" for c in results["skipped"][:200])
    return f"<h2>Protocol</h2><dl>{facts}</dl>" + (f"<h2>Left out</h2><ul>{left_out}</ul>" if left_out else "")


class _Examples:
    """The queries that did best and worst, each with what it retrieved."""

    def __init__(self, evaluation: Evaluation, files: FrameSource) -> None:
        self._evaluation, self._catalogue, self._files = evaluation, evaluation.catalogue, files
        self._names = self._catalogue.names()
        self._ranks = evaluation.t2v.expected()

    def html(self) -> str:
        owners = self._catalogue.video_of_caption
        own_scores = np.einsum("ce,ce->c", self._evaluation.texts, self._evaluation.videos[owners])
        order = np.lexsort((-own_scores, self._ranks))
        best = self._of_distinct_videos(order[: (len(order) + 1) // 2])
        worst = self._of_distinct_videos(order[(len(order) + 1) // 2 :][::-1])
        return "".join(
            f"<h2>{title} queries</h2>{''.join(map(self._query, rows))}"
            for title, rows in (("Best", best), ("Worst", worst))
            if rows
        )

    def _of_distinct_videos(self, rows: np.ndarray) -> list[int]:
        _, firsts = np.unique(self._catalogue.video_of_caption[rows], return_index=True)
        return rows[np.sort(firsts)[:_QUERIES]].tolist()

    def _query(self, row: int) -> str:
        scores = self._evaluation.scorer(slice(row, row + 1), slice(None))[0]
        own = int(self._catalogue.video_of_caption[row])
        videos = dict.fromkeys([*np.argsort(-scores, kind="stable")[:_RETRIEVED].tolist(), own])
        clips = "".join(
            f'<figure class="{"true" if video == own else "other"}">{self._thumbnail(video)}<figcaption>'
            f"{escape(unescape_name(self._names[video].as_py()))} &middot; {scores[video]:.3f}"
            f"{' &middot; its own clip' if video == own else ''}</figcaption></figure>"
            for video in videos
        )
        caption = escape(self._catalogue.caption(row))
        return (
            f"<article><h3>{caption} <small>rank {self._ranks[row]:g}</small></h3>"
            f'<div class="clips">{clips}</div></article>'
        )

    def _thumbnail(self, video: int) -> str:
        source = self._catalogue.source(video) or self._files
        try:
            frames = source.read(self._catalogue.path(video), uniform_positions(3)[0].tolist(), _THUMBNAIL)
        except MediaError as error:  # Not worth losing a finished run's report.
            return f"<small>{escape(error.reason)}</small>"
        squares = [ImageOps.fit(Image.fromarray(frame), (_THUMBNAIL, _THUMBNAIL)) for frame in frames]
        jpeg = encode_jpeg(np.hstack([np.asarray(square) for square in squares]), 80)
        return f'<img alt="Three frames" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'


Points = Sequence[Tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 220, 48, 16, 10, 26
_MOST_POINTS = 400
_HUES = (215, 30, 155, 285, 345)


def line_chart(title: str, series: Mapping[str, Points], labels: Mapping[str, Sequence[str]] | None = None) -> str:
    """A figure with one line for each name, from zero upwards; nothing if there are no points. `labels` name points."""
    lines = {name: _thinned(points) for name, points in series.items() if len(points)}
    if not lines:
        return ""
    x_ticks, y_ticks = (_ticks(max(points[:, axis].max() for points in lines.values())) for axis in (0, 1))

    def x(value: float) -> float:
        return round(_LEFT + value / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - value / y_ticks[-1] * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [
        f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>'
        for tick in y_ticks
    ]
    parts += [f'<text x="{x(t)}" y="{_HEIGHT - 8}" text-anchor="middle">{t:g}</text>' for t in x_ticks]
    for number, (name, points) in enumerate(lines.items()):
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        parts.append(f'<polyline {_colour(number)} points="{path}"/>')
        for label, (a, b) in zip((labels or {}).get(name, []), points):
            parts.append(f'<text x="{x(a) + 4}" y="{y(b) + (14 if y(b) < 2 * _TOP else -4)}">{escape(label)}</text>')
        if len(points) <= 30:
            parts += [f'<circle {_colour(number)} cx="{x(a)}" cy="{y(b)}" r="2.5"/>' for a, b in points]
    legend = "".join(f" <span {_colour(n)}>{escape(name)}</span>" for n, name in enumerate(lines) if len(lines) > 1)
    return (
        f"<figure><figcaption>{escape(title)}{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
        "</figure>"
    )


def _colour(line: int) -> str:
    turn, place = divmod(line, len(_HUES))
    return f'style="color: hsl({_HUES[place] + 25 * turn} 68% {47 + 9 * (turn % 2)}%)"'


def _thinned(points: Points) -> np.ndarray:
    groups = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    return np.array([group.mean(axis=0) for group in groups])


def _ticks(top: float) -> list[float]:
    """Round numbers from zero to `top` or just beyond."""
    top = top if top > 0 else 1.0
    unit = 10 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 5 + 1e-9)
    return [step * count for count in range(math.ceil(top / step - 1e-9) + 1)]
