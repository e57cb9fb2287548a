"""A comparison as a paper's table: in text, Markdown, LaTeX, CSV or HTML."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from freezeframe.evaluation.pages import curve, line_chart, write_page
from freezeframe.evaluation.report import COLUMNS

Comparison = Mapping[str, Any]
_SIGNIFICANCE = 0.05
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"},
}
_CURVES = {"loss": "Training loss by step", "val/t2v/R1": "Validation R@1", "val/t2v/R5": "Validation R@5"}


class Cell(NamedTuple):
    text: str
    is_best: bool = False


class Table(NamedTuple):
    groups: list[tuple[str, int]]  # Each dataset, and how many columns it spans.
    header: list[str]
    rows: list[list[Cell]]


def _label(metric: str) -> str:
    task, key = metric.split("/")
    return ("v2t " if task == "v2t" else "") + COLUMNS.get(key, key)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _table(comparison: Comparison) -> Table:
    table = Table([], ["Model"], [[Cell(_one_line(label))] for label in comparison["rows"]])
    for dataset in comparison["datasets"]:
        columns = {}
        for metric in dataset["metrics"]:
            scores = [dataset["scores"].get(label, {}).get(metric) for label in comparison["rows"]]
            means = [round(score["mean"], 1) for score in scores if score]
            best = min(means) if metric.endswith(("MedR", "MeanR")) else max(means)
            columns[_label(metric)] = [_score_cell(score, best if len(means) > 1 else None) for score in scores]
        if first := next((metric for metric in dataset["metrics"] if _has_test(dataset, metric)), None):
            tests = [dataset["scores"].get(label, {}).get(first, {}).get("p") for label in comparison["rows"]]
            columns[f"p ({_label(first)})"] = [Cell("" if p is None else _p_text(p)) for p in tests]
        table.groups.append((_one_line(dataset["data"]), len(columns)))
        table.header.extend(columns)
        for row, cells in zip(table.rows, zip(*columns.values())):
            row.extend(cells)
    return table


def _has_test(dataset: Mapping[str, Any], metric: str) -> bool:
    return any("p" in scores[metric] for scores in dataset["scores"].values())


def _p_text(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _score_cell(score: Mapping[str, Any] | None, best: float | None) -> Cell:
    if score is None:
        return Cell("-")
    deviation = "" if score["deviation"] is None else f" ± {score['deviation']:.1f}"
    mark = "†" if score.get("p", 1) < _SIGNIFICANCE else ""
    return Cell(f"{score['mean']:.1f}{deviation}{mark}", round(score["mean"], 1) == best)


def _notes(comparison: Comparison) -> list[str]:
    seeds, is_tested = {}, False
    for dataset in comparison["datasets"]:
        for label, scores in dataset["scores"].items():
            is_tested |= any("p" in score for score in scores.values())
            if (count := max(score["seeds"] for score in scores.values())) > 1:
                seeds[label] = count
    notes = []
    if seeds:
        counts = ", ".join(f"{count} of {label}" for label, count in seeds.items())
        notes.append(f"Mean ± standard deviation over seeds: {counts}.")
    if is_tested:
        notes.append(
            f"p is from a paired test by video against {comparison['rows'][0]}, and † marks p < {_SIGNIFICANCE}."
        )
    return [_one_line(note) for note in (*notes, *comparison["notes"])]


def as_text(comparison: Comparison) -> str:
    table = _table(comparison)
    grid = [table.header, *([cell.text for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*grid)]
    blocks = []
    first = 1
    for data, count in table.groups:  # One under another, since a terminal is narrow.
        own = range(first, first + count)
        lines = [row[0].ljust(widths[0]) + "".join(row[n].rjust(widths[n] + 3) for n in own) for row in grid]
        blocks.append("\n".join([data, *map(str.rstrip, lines)]))
        first += count
    return "\n\n".join(filter(None, [*blocks, "\n".join(_notes(comparison))]))


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def as_markdown(comparison: Comparison) -> str:
    table = _table(comparison)
    data_of_column = ["", *(f"{data} " for data, count in table.groups for _ in range(count))]
    if len(table.groups) == 1:
        data_of_column = [f"{table.groups[0][0]}: ", *[""] * table.groups[0][1]]
    grid = [
        [markdown_text(data + label) for data, label in zip(data_of_column, table.header)],
        ["---", *["---:"] * (len(table.header) - 1)],
        *(
            [f"**{markdown_text(text)}**" if is_best else markdown_text(text) for text, is_best in row]
            for row in table.rows
        ),
    ]
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in grid), *map(markdown_text, _notes(comparison))])


def as_latex(comparison: Comparison) -> str:
    """It needs the package booktabs."""

    def escaped(text: str) -> str:
        return text.translate(str.maketrans({**_LATEX, "†": r"$^\dagger$"}))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    table = _table(comparison)
    rows = [
        [rf"\textbf{{{escaped(text)}}}" if is_best else escaped(text) for text, is_best in row] for row in table.rows
    ]
    lines = [
        *(f"% {note}" for note in _notes(comparison)),
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        line(["", *(rf"\multicolumn{{{count}}}{{c}}{{{escaped(data)}}}" for data, count in table.groups)]),
        line([escaped(label) for label in table.header]),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def as_csv(comparison: Comparison) -> str:
    """A line for each model and dataset, in plain numbers."""

    def as_text_cell(text: str) -> str:  # A spreadsheet would run a cell that starts like a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    records = []
    for dataset in comparison["datasets"]:
        for label, scores in dataset["scores"].items():
            record = {"model": as_text_cell(_one_line(label)), "data": as_text_cell(_one_line(dataset["data"]))}
            for metric, score in scores.items():
                record["seeds"] = score["seeds"]
                for key, suffix in {"mean": "", "deviation": " sd", "p": " p"}.items():
                    record[_label(metric) + suffix] = "" if score.get(key) is None else f"{score[key]:.6g}"
            records.append(record)
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue().rstrip("\n")


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}


def write_comparison(path: Path, comparison: Comparison, histories: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """`histories` has the rows of each run's `metrics.jsonl`."""
    charts = [
        line_chart(title, {name: curve(history, key) for name, history in histories.items()})
        for key, title in _CURVES.items()
    ]
    values = {"table": _table(comparison), "notes": _notes(comparison), "charts": list(filter(None, charts))}
    write_page(path, "comparison.html.jinja", title="Comparison", data="", **values)
