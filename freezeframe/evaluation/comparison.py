"""Comparing results: the mean and deviation over seeds, and a paired test by video."""

from __future__ import annotations

import itertools
import math
import os
import statistics
from pathlib import Path
from typing import Any, Hashable, Mapping, NamedTuple, Sequence

import numpy as np

from freezeframe.core.errors import ConfigError, DataError, did_you_mean
from freezeframe.core.serialization import read_versioned
from freezeframe.evaluation.report import COLUMNS, MOMENT_COLUMNS, TASKS, data_title
from freezeframe.evaluation.scoring import FORMAT_VERSION

Results = Mapping[str, Any]
_DEFAULT_METRICS = ("t2v/R1", "t2v/R5", "t2v/R10", "t2v/MedR", "moments/R1@0.5", "moments/R1@0.7", "moments/mAP")
# Results on one dataset are paired only if they agree in these.
_PROTOCOL = ("queries", "data_fingerprint", "rescore", "window", "stride")
# These belong to the system that is scored, so they may differ, and the table says so.
_SYSTEM = ("frames", "offsets", "image_size", "precision", "rerank", "max_tokens")
_NOTED = (*_SYSTEM, "rescore_temperature", "bank")  # The temperature is learned, so seeds may differ in it.
_Z95 = 1.959964


class Entry(NamedTuple):
    """One model's results on one dataset."""

    name: str  # As the user gave it.
    results: Results
    label: str | None = None  # Entries with the same label are one row.
    recipe: str | None = None  # The settings of its run, but for the seed. So are entries with the same recipe.


class Difference(NamedTuple):
    """In percentage points."""

    difference: float
    interval: tuple[float, float]  # 95%
    p: float


def read_results(path: Path) -> Results:
    """What `eval --json` or a run wrote."""
    return checked_results(read_versioned(path, FORMAT_VERSION), str(path))


def checked_results(results: Results, name: str) -> Results:
    protocol = results.get("protocol")
    has_protocol = isinstance(protocol, Mapping) and protocol.keys() >= {"data", "data_fingerprint", "rescore"}
    if not (has_protocol and "videos" in results and results.keys() & {"t2v", "moments"}):
        raise DataError(f"{name} holds no scores. Give what `freezeframe eval --json` wrote, or a run that validated.")
    return results


def paired_test(first: np.ndarray, second: np.ndarray, queries: np.ndarray) -> Difference:
    """Whether `second` differs from `first`: each video's sum (V,) of a metric over its number (V,) of `queries`.

    If the two are equally good, each video's difference is as likely to have either sign. This is the normal limit of
    that sign-flip randomisation test. With one query a video and a recall, it is McNemar's test.
    """
    differences = second - first
    mean = differences.sum() / queries.sum()
    spread = math.sqrt(np.square(differences).sum())
    p = math.erfc(abs(differences.sum()) / spread / math.sqrt(2)) if spread > 1e-9 else 1.0
    margin = _Z95 * math.sqrt(np.square(differences - mean * queries).sum()) / queries.sum()
    return Difference(float(100 * mean), (float(100 * (mean - margin)), float(100 * (mean + margin))), p)


def compare_results(entries: Sequence[Entry], metrics: Sequence[str] = ()) -> dict[str, Any]:
    """`rows`, `datasets` and `notes`. The first row is the baseline of every test."""
    wanted = [_metric_named(name) for name in metrics] or _DEFAULT_METRICS
    rows = _rows(entries)
    datasets = []
    for own in _by_dataset(entries):
        columns = [name for name in wanted if all(_value(entry.results, name) is not None for entry in own)]
        if not columns:
            raise ConfigError(f"The results on {data_title(own[0].results)} have no {' or '.join(wanted)}.")
        by_row = {label: [entry for entry in row if any(entry is one for one in own)] for label, row in rows.items()}
        baseline = next(iter(by_row.values()))
        scores = {
            label: {name: _cell(name, seeds, [] if seeds is baseline else baseline) for name in columns}
            for label, seeds in by_row.items()
            if seeds
        }
        datasets.append({"data": data_title(own[0].results), "metrics": columns, "scores": scores})
    first, *others = rows
    for label in others:
        if not any(label in dataset["scores"] and first in dataset["scores"] for dataset in datasets):
            _require_same_protocol(rows[first][0], rows[label][0])
    return {"rows": list(rows), "datasets": datasets, "notes": _notes(rows)}


def require_metrics(names: Sequence[str]) -> None:
    for name in names:
        _metric_named(name)


def _metric_named(name: str) -> str:
    """From `R@1`, `R1`, `v2t/R1`, `mAP` and the like."""
    known = {f"{task}/{key}": label for task in ("t2v", "v2t") for key, label in COLUMNS.items()}
    known.update({f"moments/{key}": label for key, label in MOMENT_COLUMNS.items()})
    for metric, label in known.items():
        task, key = metric.split("/")
        if name.strip().lower() in map(str.lower, (metric, key, label, f"{task}/{label}")):
            return metric
    raise ConfigError(f"There is no metric '{name}'. {did_you_mean(name, known)}")


def _value(results: Results, metric: str) -> float | None:
    task, key = metric.split("/")
    return results.get(task, {}).get(key)


def _system(entry: Entry) -> tuple[Any, ...]:
    return tuple(entry.results["protocol"].get(key) for key in _SYSTEM)


def _model(entry: Entry) -> str:
    protocol = entry.results["protocol"]
    return protocol.get("model_fingerprint") or protocol.get("model") or entry.name


def _rows(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """By label. A row has one system: all seeds of a recipe, or one model on all datasets."""
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        identity = entry.label or (entry.recipe or _model(entry), _system(entry))
        # The same weights on the same data are never another seed. With other scores, they start another row.
        for attempt in itertools.count():
            group = groups.setdefault((identity, attempt), [])
            twin = next((other for other in group if _what_was_scored(other) == _what_was_scored(entry)), None)
            if twin is None:
                group.append(entry)
            if twin is None or all(twin.results.get(task) == entry.results.get(task) for task in TASKS):
                break
    rows: dict[str, list[Entry]] = {}
    for group in groups.values():
        names = list(dict.fromkeys(entry.name for entry in group))
        shared_start = os.path.commonprefix(names)  # noqa: RUF071 - `run-1` and `run-2` become `run-*`.
        label = group[0].label or (names[0] if len(names) == 1 else f"{shared_start}*")
        if label in rows and group[0].label:
            raise ConfigError(f"{names[0]} is the same model as another of the label '{label}', and so is no seed.")
        rows[", ".join(names) if label == "*" or label in rows else label] = group
    return rows


def _what_was_scored(entry: Entry) -> tuple[Any, ...]:
    return _model(entry), *map(entry.results["protocol"].get, _PROTOCOL)


def _by_dataset(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Results are of one dataset if they share its name or its content, and must then share their protocol."""
    datasets: list[list[Entry]] = []
    for entry in entries:
        protocol = entry.results["protocol"]
        for own in datasets:
            if any(own[0].results["protocol"][key] == protocol[key] for key in ("data", "data_fingerprint")):
                _require_same_protocol(own[0], entry)
                own.append(entry)
                break
        else:
            datasets.append([entry])
    return datasets


def _require_same_protocol(first: Entry, second: Entry) -> None:
    for key in _PROTOCOL:
        values = [entry.results["protocol"].get(key) for entry in (first, second)]
        if values[0] == values[1]:
            continue
        if key == "data_fingerprint":
            key = "videos or captions"
            values = ["{protocol[data]} with {videos:,} videos".format(**entry.results) for entry in (first, second)]
        fix = "Score both alike, as --data does."
        if all(entry.results["protocol"]["data"].endswith("(held out)") for entry in (first, second)):
            fix = "The seed draws the hold-out. Train every run with one data.split_seed, or with data.val."
        raise DataError(
            f"{first.name} and {second.name} cannot be paired, because their protocols differ in {key}: "
            f"'{values[0]}' against '{values[1]}'. {fix}"
        )


def _cell(metric: str, seeds: Sequence[Entry], baseline: Sequence[Entry]) -> dict[str, Any]:
    values = [_value(entry.results, metric) or 0.0 for entry in seeds]
    cell = {
        "mean": statistics.fmean(values),
        "deviation": statistics.stdev(values) if len(values) > 1 else None,
        "seeds": len(values),
    }
    task, key = metric.split("/")
    tables = [entry.results.get("per_video", {}) for entry in (*baseline, *seeds)]
    if not baseline or not all(key in table.get(task, {}) for table in tables):
        return cell
    # The data may have been listed in another order.
    orders = [np.argsort(table["names"]) for table in tables]
    sums = np.array([np.array(table[task][key])[order] for table, order in zip(tables, orders)])
    queries = np.array(tables[0][task]["queries"])[orders[0]]
    test = paired_test(sums[: len(baseline)].mean(axis=0), sums[len(baseline) :].mean(axis=0), queries)
    return {**cell, **test._asdict(), "interval": list(test.interval)}


def _notes(rows: Mapping[str, Sequence[Entry]]) -> list[str]:
    """What a reader of the table must know."""
    notes = []
    first_names: dict[str, str] = {}
    for key in _NOTED:
        values = {label: row[0].results["protocol"].get(key) for label, row in rows.items()}
        if len(set(values.values()) - {None}) > 1:
            listed = ", ".join(f"{value} for {label}" for label, value in values.items() if value is not None)
            notes.append(f"The rows differ in {key.replace('_', ' ')}: {listed}.")
    for label, row in rows.items():
        for results in (entry.results for entry in row):
            protocol = results["protocol"]
            if protocol["data"] != (title := first_names.setdefault(protocol["data_fingerprint"], protocol["data"])):
                notes.append(f"{protocol['data']} has the videos and captions of {title}, and is shown as that.")
            if protocol["rescore"] != "none":
                notes.append(f"Scores on {protocol['data']} are rescored by {protocol['rescore']}.")
            if protocol.get("chose_the_model"):
                notes.append(f"{protocol['data']} also chose the model of {label}, so its score leans high.")
            if protocol.get("videos_trained_on"):
                notes.append(f"{label} was trained on {protocol['videos_trained_on']:,} videos of {protocol['data']}.")
            if results.get("truncated"):
                notes.append(f"{label} truncated {results['truncated']:,} queries of {protocol['data']}.")
            if "per_video" not in results:
                notes.append(f"{label} has no scores by video, and so no test. Score it again, as --data does.")
    return list(dict.fromkeys(notes))
