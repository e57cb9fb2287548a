"""The Python interface. The command line is a thin layer over these."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from freezeframe.backends.choosing import choose_backend
from freezeframe.config.loading import ConfigLike, Overrides, load_config
from freezeframe.config.run_config import RunConfig
from freezeframe.core.errors import ConfigError
from freezeframe.core.files import expand
from freezeframe.datasets.settings import Source
from freezeframe.datasets.splits import open_for_scoring
from freezeframe.evaluation.export import export as export_parquet
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.scoring import score
from freezeframe.inference.embedder import Embedder
from freezeframe.models.building import build_model
from freezeframe.training.run import run_training


def train(
    config: ConfigLike, overrides: Overrides = (), *, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Trains into a run folder, and returns what its `results.json` holds.

    `config` is a file, a recipe's name or a nested dict. `overrides` is a list of `key=value` strings,
    or a dict by dotted key.
    """
    if resume and overwrite:
        raise ConfigError("Pass either --resume or --overwrite, not both.")
    return run_training(load_config(config, overrides), resume, overwrite)


def load(model: str | os.PathLike[str], overrides: Overrides = ()) -> Embedder:
    """An object with `encode_text(texts)` and `encode_video(paths)`, which give unit rows.

    `model` is a run folder, a model folder, a SigLIP or CLIP model, or an original checkpoint.
    """
    return _embedder(model, _inference_config(overrides))


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    export: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Scores `model` on `data`. `export` is a folder for Parquet files, `report` a path for an HTML page."""
    config = _inference_config(overrides)
    catalogue = open_for_scoring(config.data.complete(Source(path=os.fspath(data))), config.seed)
    embedder = _embedder(model, config)
    with closing(embedder.encoder):
        evaluation = score(embedder, catalogue, config.eval, {"model": os.fspath(model)})
    if export is not None:
        export_parquet(evaluation, expand(export))
    if report is not None:
        write_report(expand(report), os.fspath(model), evaluation, embedder.files)
    return evaluation.results


def _inference_config(overrides: Overrides) -> RunConfig:
    config = load_config(None, overrides)
    idle = sorted(config.model_fields_set & {"train", "loss", "log", "output"})
    if idle:
        raise ConfigError(f"'{idle[0]}' is for training only. Embedding reads the eval, model and data settings.")
    return config


def _embedder(model: str | os.PathLike[str], config: RunConfig) -> Embedder:
    if not os.fspath(model):
        raise ConfigError("The model's name is empty.")
    backend = choose_backend(config)
    built = build_model(config.model.model_copy(update={"init": os.fspath(model)}), config.seed)
    return Embedder(built, backend, config.eval, config.data)
