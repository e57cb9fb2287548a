"""Line charts as inline SVG, so that a report needs no script and no network."""

from __future__ import annotations

import math
from html import escape
from typing import Mapping, Sequence, Tuple

import numpy as np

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
