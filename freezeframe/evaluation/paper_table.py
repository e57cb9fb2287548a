"""A comparison as a paper's table: in text, Markdown, LaTeX, CSV or HTML."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

from freezeframe.evaluation.pages import curve, line_chart, write_page
from freezeframe.evaluation.report import COLUMNS
from freezeframe.evaluation.tables import TEXT_FORMATS, Cell, Table, as_csv, one_line

Comparison = Mapping[str, Any]
_SIGNIFICANCE = 0.05
_CURVES = {"loss": "Training loss by step", "val/t2v/R1": "Validation R@1", "val/t2v/R5": "Validation R@5"}


def _label(metric: str) -> str:
    task, key = metric.split("/")
    return ("v2t " if task == "v2t" else "") + COLUMNS.get(key, key)


def _table(comparison: Comparison) -> Table:
    table = Table([], ["Model"], [[Cell(one_line(label))] for label in comparison["rows"]], _notes(comparison))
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
        table.groups.append((one_line(dataset["data"]), len(columns)))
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
    return [one_line(note) for note in (*notes, *comparison["notes"])]


def _records(comparison: Comparison) -> list[dict[str, Any]]:
    """One for each model and dataset."""
    records = []
    for dataset in comparison["datasets"]:
        for label, scores in dataset["scores"].items():
            record = {"model": label, "data": dataset["data"]}
            for metric, score in scores.items():
                record["seeds"] = score["seeds"]
                for key, suffix in {"mean": "", "deviation": " sd", "p": " p"}.items():
                    record[_label(metric) + suffix] = score.get(key)
            records.append(record)
    return records


def format_comparison(comparison: Comparison, form: str = "text") -> str:
    return as_csv(_records(comparison)) if form == "csv" else TEXT_FORMATS[form](_table(comparison))


def write_comparison(path: Path, comparison: Comparison, histories: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """`histories` has the rows of each run's `metrics.jsonl`."""
    charts = [
        line_chart(title, {name: curve(history, key) for name, history in histories.items()})
        for key, title in _CURVES.items()
    ]
    values = {"table": _table(comparison), "charts": list(filter(None, charts))}
    write_page(path, "comparison.html.jinja", title="Comparison", data="", **values)
