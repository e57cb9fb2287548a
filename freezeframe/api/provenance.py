"""What a run's folder can tell of a model or a result. It may be trained into again, so its name proves nothing."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

import yaml

from freezeframe.core.errors import FreezeframeError
from freezeframe.core.paths import expand
from freezeframe.core.remote.urls import is_url
from freezeframe.evaluation.comparison import read_results
from freezeframe.evaluation.identity import training_record
from freezeframe.models.names import find_model
from freezeframe.runs.folder import RunFolder, is_run_config, recipe_of, run_of
from freezeframe.runs.remote import local_model


def final_protocol(run: Path) -> Mapping[str, Any]:
    """That of the run's own results; empty if it is unfinished or scored nothing."""
    with suppress(FreezeframeError):
        return read_results(RunFolder(str(run)).results)["protocol"]
    return {}


def is_runs_model(model: Path, fingerprint: str, is_resized: bool, was_just_loaded: bool) -> bool:
    """Whether the weights of that fingerprint came from the run in which `model` lies."""
    run = run_of(model)
    if run is None:
        return False
    final = final_protocol(run).get("model_fingerprint")
    if fingerprint == final or not was_just_loaded:
        return fingerprint == final
    folder = RunFolder(str(run))
    return model.parent == folder.checkpoints or (model in (run, folder.model) and (final is None or is_resized))


def training_of(model: Path) -> dict[str, Any]:
    """A result's `training`, for a run, its model or one of its checkpoints."""
    folder, seed = RunFolder(str(run_of(model))), None
    with suppress(yaml.YAMLError, TypeError, KeyError):
        seed = yaml.safe_load(folder.config.read_bytes())["seed"]
    return training_record(recipe_of(model), seed, folder.read_metrics())


def with_training(results: Mapping[str, Any], found_at: Path | None) -> Mapping[str, Any]:
    """The results of earlier releases carry no `training`. Their run gives it, if it still has the same model."""
    protocol = results["protocol"]
    if "training" in results or not protocol.get("model_fingerprint"):
        return results
    for place in filter(None, [found_at, Path(protocol.get("model") or "")]):
        run = run_of(place)
        if run is not None and final_protocol(run).get("model_fingerprint") == protocol["model_fingerprint"]:
            return {**results, "training": training_of(run)}
    return results


def frames_of_model(name: str) -> int | None:
    """How many frames a model that freezeframe saved takes; None for a pretrained one."""
    folder = find_model(expand(name))
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / "model.json").read_bytes())["architecture"]["video"]["frames"] if folder else None
    return None


def frames_of_splits(data: Path) -> int | None:
    """If `data` is a run's `splits.parquet`, how many frames that run was scored at."""
    if data.name == "splits.parquet" and is_url(data) and is_run_config(data.with_name("config.yaml")):
        data = Path(local_model(data.parent), data.name)
    run = run_of(data.absolute()) if data.name == "splits.parquet" else None
    return None if run is None else final_protocol(run).get("frames") or frames_of_model(str(run))
