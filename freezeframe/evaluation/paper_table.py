"""A comparison as a paper's table: in text, Markdown, LaTeX, CSV or HTML."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

from freezeframe.evaluation.charts import Line, line_chart
from freezeframe.evaluation.comparison import compare_results
from freezeframe.evaluation.grouping import Entry, by_dataset, by_row
from freezeframe.evaluation.identity import CURVES
from freezeframe.evaluation.pages import write_page
from freezeframe.evaluation.sharing import distinct_without_folders, shareable
from freezeframe.evaluation.summary import COLUMNS, SIGNIFICANCE, p_text
from freezeframe.evaluation.tables import TEXT_FORMATS, Cell, Table, as_csv, one_line

Comparison = Mapping[str, Any]


def _label(metric: str) -> str:
    task, key = metric.split("/")
    return {"v2t": "v2t ", "corpus_moments": "VCMR "}.get(task, "") + COLUMNS.get(key, key)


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
            columns[f"p ({_label(first)})"] = [Cell("" if p is None else p_text(p)) for p in tests]
        if any(dataset["trained_on"].values()):  # A column, because notes do not travel with a table.
            counts = [dataset["trained_on"].get(label) for label in comparison["rows"]]
            columns["Videos trained on"] = [Cell("-" if count is None else f"{count:,}") for count in counts]
        table.groups.append((one_line(dataset["data"]), len(columns)))
        table.header.extend(columns)
        for row, cells in zip(table.rows, zip(*columns.values())):
            row.extend(cells)
    return table


def _has_test(dataset: Mapping[str, Any], metric: str) -> bool:
    return any("p" in scores[metric] for scores in dataset["scores"].values())


def _score_cell(score: Mapping[str, Any] | None, best: float | None) -> Cell:
    if score is None:
        return Cell("-")
    deviation = "" if score["deviation"] is None else f" ± {score['deviation']:.1f}"
    mark = "†" if score.get("p", 1) < SIGNIFICANCE else ""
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
        test = "a paired test by video" + (", which counts the spread over seeds too," if seeds else "")
        notes.append(f"p is from {test} against {comparison['rows'][0]}, and † marks p < {SIGNIFICANCE}.")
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
            if any(dataset["trained_on"].values()):
                record["videos trained on"] = dataset["trained_on"].get(label)
            records.append({**record, "notes": " ".join(comparison["notes"])})
    return records


def format_comparison(comparison: Comparison, form: str = "text") -> str:
    return as_csv(_records(comparison)) if form == "csv" else TEXT_FORMATS[form](_table(comparison))


def write_comparison(path: Path, entries: Sequence[Entry], metrics: Sequence[str]) -> None:
    """The table, and the curves of its runs."""
    entries = _shareable(entries)
    runs = [
        (label, entry)
        for label, row in by_row(entries, by_dataset(entries)).items()
        for number, entry in enumerate(row)
        # A run that was scored on several data sets has its curves in each result.
        if entry.training.get("curves") and all(entry.training != other.training for other in row[:number])
    ]
    charts = []
    for key, (title, axis) in CURVES.items():
        curves = [(label, entry.name, entry.training["curves"].get(key)) for label, entry in runs]
        lines = [Line(name, list(zip(own["steps"], own["values"])), label) for label, name, own in curves if own]
        charts.append(line_chart(title, "step", axis, lines))
    values = {"table": _table(compare_results(entries, metrics)), "charts": list(filter(None, charts)), "details": {}}
    write_page(path, "comparison.html.jinja", title="Comparison", data="", charts_title="Training", **values)


def _shareable(entries: Sequence[Entry]) -> list[Entry]:
    """The same without folders. Names that differed still do, so the table has the same rows and blocks."""
    on_hub = {entry.name for entry in entries if "commit" in entry.protocol and entry.name == entry.protocol["model"]}
    names = distinct_without_folders(entry.name for entry in entries if entry.name not in on_hub)
    data_names = distinct_without_folders(entry.protocol["data"] for entry in entries)
    shown = []
    for entry in entries:
        results = shareable(entry.results)
        results["protocol"]["data"] = data_names[entry.protocol["data"]]
        shown.append(Entry(names.get(entry.name, entry.name), results, entry.label))
    return shown
