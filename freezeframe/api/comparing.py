"""Comparing the scores of several models."""

from __future__ import annotations

import os
from typing import Any, Mapping, Sequence

from freezeframe.api.provenance import frames_of_model, with_training
from freezeframe.api.scoring import is_saved, open_scored_data, score, scoring_config
from freezeframe.api.targets import report_target
from freezeframe.benchmarking.table import is_benchmark, join_benchmarks, write_benchmarks
from freezeframe.config.loading import Overrides
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.paths import expand
from freezeframe.core.text import json_values, read_text
from freezeframe.evaluation.comparison import Results, checked_results, compare_results, metric_named, read_results
from freezeframe.evaluation.grouping import Entry
from freezeframe.evaluation.paper_table import write_comparison
from freezeframe.runs.folder import RunFolder
from freezeframe.runs.remote import local_model, shown_name


def compare(
    models: Sequence[Any] | Mapping[str, Any],
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    overrides: Overrides = (),
    *,
    labels: Sequence[str] = (),
    metrics: Sequence[str] = (),
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The scores of several models, with paired tests against the first. `report` is a path for an HTML page.

    Each of `models` is saved results, or what `evaluate` takes, which is scored on each of `data`. Without `data`,
    a run gives its own results. Runs that differ only in their seed are one row, and so are those of one label.
    A mapping's keys are labels. Results of `freezeframe bench` are set side by side instead.
    """
    datasets = [data] if isinstance(data, (str, os.PathLike)) else list(data)
    metrics = [name for name in metrics.split(",") if name] if isinstance(metrics, str) else metrics
    if isinstance(models, Mapping):
        labels, models = list(models), list(models.values())
    if isinstance(models, (str, os.PathLike)) or not models:
        raise ConfigError("compare takes a list of models, runs or results.")
    if labels and len(labels) != len(models):
        raise ConfigError(f"There are {len(labels)} label(s) for {len(models)} models. Give one for each, in order.")
    models, labels = _with_seeds(models, labels)
    if overrides and not datasets:
        raise ConfigError("Settings have no effect on saved results. Name the data to score again, with --data.")
    metrics = [metric_named(name) for name in metrics]
    page = report_target(report)
    if benchmarks := _saved_benchmarks(models, labels):
        if datasets or metrics:
            raise ConfigError("--data and --metrics are for scores, and these are results of `freezeframe bench`.")
        if page is not None:
            write_benchmarks(page, benchmarks)
        return benchmarks
    entries = _entries(models, labels, datasets, overrides)
    if not all(entry.results for entry in entries):  # Under DDP, only the main process has results.
        return {}
    comparison = compare_results(entries, metrics)
    if page is not None:
        write_comparison(page, entries, metrics)
    return comparison


def _with_seeds(models: Sequence[Any], labels: Sequence[str]) -> tuple[list[Any], list[str]]:
    """The output of a list of seeds stands for its runs."""
    each = [(isinstance(one, (str, os.PathLike)) and RunFolder(os.fspath(one)).seeds()) or [one] for one in models]
    flat = [local_model(model) for own in each for model in own]
    return flat, [label for label, own in zip(labels, each) for _ in own]


def _entries(
    models: Sequence[Any], labels: Sequence[str], datasets: Sequence[Any], overrides: Overrides
) -> list[Entry]:
    """Every argument and every dataset is checked before the first model is scored."""
    names = [
        os.fspath(one) if isinstance(one, (str, os.PathLike)) else f"model {n + 1}" for n, one in enumerate(models)
    ]
    saved = [_saved_results(model, name, is_scored=bool(datasets)) for model, name in zip(models, names)]
    configs = {n: scoring_config(models[n], overrides) for n, results in enumerate(saved) if results is None}
    opened = []
    if configs:
        reads_files = not all(is_saved(models[number]) for number in configs)
        opened = [open_scored_data(data, next(iter(configs.values())), reads_files) for data in datasets]
    frames = [_frames_of(models[number]) for number in configs]
    frames += [results["protocol"].get("frames") for results in saved if results is not None]
    run_frames = next(filter(None, frames), None)
    opened = [data._replace(baseline_frames=run_frames or data.baseline_frames) for data in opened]

    entries = []
    for number, (model, name, results) in enumerate(zip(models, names, saved)):
        label = labels[number] if labels else None
        if results is not None:
            entries.append(Entry(shown_name(name), results, label))
            continue
        for data in opened:
            evaluation = score(model, data, configs[number])
            entries.append(Entry(shown_name(name), evaluation.results if evaluation else {}, label))
    return entries


def _frames_of(model: Any) -> int | None:
    """Those of a trained model; None for a pretrained one's name."""
    if isinstance(model, (str, os.PathLike)):
        return frames_of_model(os.fspath(model))
    from freezeframe.inference.loaded import LoadedModel

    return model.embedder.frames if isinstance(model, LoadedModel) else None


def _saved_benchmarks(models: Sequence[Any], labels: Sequence[str]) -> dict[str, Any] | None:
    """All as one sweep, if they are results of `bench`; None if none is."""
    named, others = [], []
    for number, model in enumerate(models):
        name = f"result {number + 1}"
        if isinstance(model, (str, os.PathLike)) and (path := expand(model)).suffix == ".json" and path.is_file():
            name, model = os.fspath(model), next(iter(json_values(read_text(path), path)), None)
        if is_benchmark(model):
            named.append((labels[number] if labels else name, model))
        else:
            others.append(name if isinstance(models[number], Mapping) else str(models[number]))
    if named and others:
        raise ConfigError(
            f"{others[0]} is not a result of `freezeframe bench`, or does not exist. "
            f"{named[0][0]} holds speeds, which cannot be compared with scores."
        )
    return join_benchmarks(named) if named else None


def _saved_results(model: Any, name: str, is_scored: bool) -> Results | None:
    """None for a model that is yet to be scored."""
    path = expand(name)
    if isinstance(model, Mapping):
        return with_training(checked_results(model, name), None)
    if path.suffix == ".json" and not path.is_dir():
        return with_training(read_results(path), path)
    if is_scored:
        return None
    if not RunFolder(name).results.is_file():
        raise DataError(f"{name} is not saved results or a finished run. To score a model, name the data with --data.")
    return with_training(read_results(RunFolder(name).results), path)
