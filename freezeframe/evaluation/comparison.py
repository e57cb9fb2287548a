"""Comparing results: the mean and deviation over seeds, and a paired test by video."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from freezeframe.core.errors import ConfigError, DataError, did_you_mean
from freezeframe.core.records import read_versioned
from freezeframe.evaluation.grouping import SYSTEM, Entry, by_dataset, by_row, refuse_to_pair
from freezeframe.evaluation.metrics import Z95
from freezeframe.evaluation.scoring import FORMAT_VERSION
from freezeframe.evaluation.summary import (
    COLUMNS,
    CORPUS_DEPTHS,
    CORPUS_IOUS,
    MOMENT_COLUMNS,
    caveats,
    data_title,
    left_out,
)

Results = Mapping[str, Any]
Rows = Mapping[str, Sequence[Entry]]  # By label.
_DEFAULT_METRICS = (
    "t2v/R1",
    "t2v/R5",
    "t2v/R10",
    "t2v/MedR",
    "moments/R1@0.5",
    "moments/R1@0.7",
    "moments/mAP",
    "corpus_moments/R1@0.5",
    "corpus_moments/R1@0.7",
)
_NOTED = (*SYSTEM, "rescore_temperature", "bank")  # The temperature is learned, so seeds may differ in it.
_NORMAL_FREEDOM = 2000  # Beyond so many degrees of freedom, Student's t is the normal distribution.


class Difference(NamedTuple):
    """In percentage points."""

    difference: float
    interval: tuple[float, float]  # 95%
    p: float

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "interval": list(self.interval)}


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

    Either may be (S, V), for S seeds. The variance of their means is then added, as in Welch's t-test.
    """
    first, second = np.atleast_2d(first), np.atleast_2d(second)
    differences = second.mean(axis=0) - first.mean(axis=0)
    mean = differences.sum() / queries.sum()
    # Each side's variance from its seeds, with its degrees of freedom.
    seeds = [(side.sum(axis=1).var(ddof=1) / len(side), len(side) - 1) for side in (first, second) if len(side) > 1]
    by_seed = sum(variance for variance, _ in seeds)
    spread = math.sqrt(np.square(differences).sum() + by_seed)
    if spread <= 1e-9:
        return Difference(0.0, (0.0, 0.0), 1.0)
    freedom = spread**4 / max(sum(variance**2 / count for variance, count in seeds), 1e-300)
    p, critical = _students_t(abs(differences.sum()) / spread, freedom)
    margin = critical * math.sqrt(np.square(differences - mean * queries).sum() + by_seed) / queries.sum()
    return Difference(float(100 * mean), (float(100 * (mean - margin)), float(100 * (mean + margin))), p)


def _students_t(t: float, freedom: float) -> tuple[float, float]:
    """The two-sided p of `t`, and the t whose p is 0.05.

    Over the angle atan(t / sqrt(freedom)), the density is a power of the cosine, which is simple to sum.
    """
    if freedom > _NORMAL_FREEDOM:
        return math.erfc(t / math.sqrt(2)), Z95
    angles = np.linspace(0, math.pi / 2, 20_001)
    within = np.concatenate([[0], np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))])
    within /= within[-1]
    p = 1 - np.interp(math.atan(t / math.sqrt(freedom)), angles, within)
    return float(p), math.sqrt(freedom) * math.tan(np.interp(0.95, within, angles))


def gains_over(before: Results, after: Results) -> dict[str, dict[str, Any]]:
    """By metric, the paired test of two results on the same clips; empty if their clips differ."""
    task = "moments" if "moments" in after else "t2v"
    first, second = before["per_video"], after.get("per_video", {})
    if task not in first or any(first.get(key) != second.get(key) for key in ("names", "contents")):
        return {}
    queries = np.array(first[task]["queries"])
    return {
        metric: paired_test(np.array(sums), np.array(second[task][metric]), queries).as_json()
        for metric, sums in first[task].items()
        if metric != "queries"
    }


def compare_results(entries: Sequence[Entry], metrics: Sequence[str] = ()) -> dict[str, Any]:
    """`rows`, `datasets` and `notes`. The first row is the baseline of every test. `metrics` are like `t2v/R1`."""
    wanted = metrics or _DEFAULT_METRICS
    datasets = by_dataset(entries)
    rows = by_row(entries, datasets)
    first = next(iter(rows))
    blocks: list[dict[str, Any]] = []
    notes: list[str] = []
    for own, title in zip(datasets, _titles(datasets)):
        columns = [name for name in wanted if all(_value(entry.results, name) is not None for entry in own)]
        if not columns:
            raise ConfigError(f"The results on {title} have no {' or '.join(wanted)}.")
        present = {label: seeds for label, row in rows.items() if (seeds := [one for one in row if one in own])}
        baseline = present.get(first, [])
        scores = {
            label: {name: _cell(name, seeds, [] if label == first else baseline) for name in columns}
            for label, seeds in present.items()
        }
        blocks.append({"data": title, "metrics": columns, "scores": scores, "trained_on": _trained_on(present)})
        notes += _differences(present, f" on {title}" if len(datasets) > 1 else "")
        notes += _notes(present, own, title)
    for label, row in rows.items():
        if not any(label in block["scores"] and first in block["scores"] for block in blocks):
            refuse_to_pair(rows[first][0], row[0])
    return {"rows": list(rows), "datasets": blocks, "notes": list(dict.fromkeys(notes))}


def metric_named(name: str) -> str:
    """From `R@1`, `R1`, `v2t/R1`, `mAP` and the like."""
    known = {f"{task}/{key}": label for task in ("t2v", "v2t") for key, label in COLUMNS.items()}
    known.update({f"moments/{key}": label for key, label in MOMENT_COLUMNS.items()})
    # Where two tasks have a metric, its bare name is that of the first.
    known.update({f"corpus_moments/R{k}@{iou}": f"R{k}@{iou}" for iou in CORPUS_IOUS for k in CORPUS_DEPTHS})
    for metric, label in known.items():
        task, key = metric.split("/")
        if name.strip().lower() in map(str.lower, (metric, key, label, f"{task}/{label}")):
            return metric
    raise ConfigError(f"There is no metric '{name}'. {did_you_mean(name, known)}")


def _value(results: Results, metric: str) -> float | None:
    task, key = metric.split("/")
    return results.get(task, {}).get(key)


def _namesake(dataset: Sequence[Entry]) -> Entry:
    """The entry that gives a dataset its title: the first, or the first that says that clips were left out."""
    return max(dataset, key=lambda entry: bool(left_out(entry.results)))


def _titles(datasets: Sequence[Sequence[Entry]]) -> list[str]:
    """Datasets of one name are told apart by their fingerprints."""
    entries = [_namesake(own) for own in datasets]
    titles = [data_title(entry.results) for entry in entries]
    counts = Counter(titles)
    return [
        f"{title} [{(entry.content or entry.protocol['data_fingerprint'])[:6]}]" if counts[title] > 1 else title
        for title, entry in zip(titles, entries)
    ]


def _recorded(entries: Sequence[Entry], key: str) -> set[Any]:
    """The values that their protocols have for `key`."""
    return {entry.protocol[key] for entry in entries if entry.protocol.get(key) is not None}


def _trained_on(rows: Rows) -> dict[str, int]:
    """For each row whose training is known, the most of these videos that any of its seeds was trained on."""
    counts = {label: _recorded(row, "videos_trained_on") for label, row in rows.items()}
    return {label: max(own) for label, own in counts.items() if own}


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
    # The same clips may have been listed in another order, or under other names.
    known_by = "contents" if all("contents" in table for table in tables) else "names"
    if any(sorted(table[known_by]) != sorted(tables[0][known_by]) for table in tables):
        return cell
    orders = [np.argsort(table[known_by], kind="stable") for table in tables]
    sums = np.array([np.array(table[task][key])[order] for table, order in zip(tables, orders)])
    queries = np.array(tables[0][task]["queries"])[orders[0]]
    return {**cell, **paired_test(sums[: len(baseline)], sums[len(baseline) :], queries).as_json()}


def _differences(rows: Rows, where: str) -> Iterator[str]:
    uses_a_store = any("store" in entry.protocol.get("reader", "") for row in rows.values() for entry in row)
    for key in (*_NOTED, "reader") if uses_a_store else _NOTED:
        values = {label: _recorded(row, key) for label, row in rows.items()}
        if len(set().union(*values.values())) > 1:
            listed = [f"{' and '.join(map(str, sorted(own)))} for {label}" for label, own in values.items() if own]
            yield f"The rows differ in {key.replace('_', ' ')}{where}: {', '.join(listed)}."


def _notes(rows: Rows, dataset: Sequence[Entry], title: str) -> Iterator[str]:
    """What a reader of one dataset's block must know."""
    name = _namesake(dataset).protocol["data"]
    is_known = all(entry.content for entry in dataset)
    for other in (entry.protocol["data"] for entry in dataset if entry.protocol["data"] != name):
        same = "videos and captions" if is_known else "file names and captions"
        yield f"{other} has the {same} of {name}, and is shown as that."
    if (rescore := dataset[0].protocol["rescore"]) != "none":
        yield f"Scores on {title} are rescored by {rescore}."
    for label, row in rows.items():
        for entry in row:
            if found := caveats(entry.results):
                yield f"{label} on {name}: {' '.join(found)}"
            if not entry.content and len(dataset) > 1:
                yield f"{label} knows the clips of {name} only by their names. --data checks their content."
            if "per_video" not in entry.results:
                yield f"{label} has no scores by video, and so no test. Score it again, as --data does."
