"""The Python interface. The command line is a thin layer over these.

Each function checks its arguments before it imports what needs torch, so that a mistake is named at once.
"""

from __future__ import annotations

import os
from contextlib import closing
from typing import TYPE_CHECKING, Any, Iterable

from freezeframe.config import RunConfig, require_data, require_models
from freezeframe.config.loading import ConfigLike, Overrides, load_config
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import expand
from freezeframe.datasets.registry import warn_unread_options
from freezeframe.datasets.settings import Source
from freezeframe.datasets.splits import open_for_scoring, trained_on
from freezeframe.evaluation.report import require_report_target, write_report
from freezeframe.models.settings import require_model
from freezeframe.preprocess.table_builder import UpdatePolicy
from freezeframe.search.library import find_library
from freezeframe.search.manifest import IndexManifest
from freezeframe.training.run_folder import is_run_config

if TYPE_CHECKING:
    from freezeframe.backends.base import Backend
    from freezeframe.inference.embedder import Embedder, LoadedModel
    from freezeframe.search.index import Index
    from freezeframe.training.callbacks import Callback


def train(
    config: ConfigLike,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Iterable[Callback] = (),
) -> dict[str, Any]:
    """Trains into a run folder, and returns what its `results.json` holds.

    `config` is a file, a recipe's name or a nested dict. `overrides` is a list of `key=value` strings,
    or a dict by dotted key. `callbacks` are instances of `freezeframe.Callback`.
    """
    return train_checked(load_config(config, overrides, "train"), resume, overwrite, callbacks)


def train_checked(job: RunConfig, resume: bool, overwrite: bool, callbacks: Iterable[Callback] = ()) -> dict[str, Any]:
    """`train`, for a caller that has read the config already."""
    if resume and overwrite:
        raise ConfigError("Pass either --resume or --overwrite, not both.")
    if not (job.ipu and job.ipu.compile_only):  # The data may then be on another machine.
        require_data(job)
    if not resume:  # A checkpoint holds its own model.
        require_models(job)
    from freezeframe.training.callbacks import checked_callbacks
    from freezeframe.training.run import run_training

    return run_training(job, resume, overwrite, checked_callbacks(callbacks))


def make_stores(
    config: ConfigLike,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    prune: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Fills stores for the config's data under `out`, and returns what was kept, read, written and rejected.

    `prune` drops the rows of videos and captions that the data no longer lists. `replace` accepts a folder whose
    files have new content under their old names, which is otherwise taken for another camera card.
    """
    job = load_config(config, overrides, "preprocess")
    require_data(job)
    from freezeframe.backends.choosing import choose_torch
    from freezeframe.training.stores import preprocess

    distributed = choose_torch(job, use_torchrun=True).distributed
    report = preprocess(job, expand(out), distributed, UpdatePolicy(prune, replace))
    return report if distributed.is_main else {}


def load(model: str | os.PathLike[str], overrides: Overrides = ()) -> LoadedModel:
    """An object with `encode_text(texts)` and `encode_video(paths)`, which give L2-normalised embeddings.

    `model` is a run folder, a model folder, a SigLIP or CLIP model, or an original checkpoint.
    """
    config = _inference_config(model, overrides, "load")
    from freezeframe.inference.embedder import LoadedModel

    return LoadedModel(_embedder(model, config))


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    export: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Scores `model` on `data`. `export` is a folder for Parquet files, `report` a path for an HTML page."""
    config = _inference_config(model, overrides, "eval")
    require_data(config)
    if report is not None:
        require_report_target(expand(report))
    source = Source(path=os.fspath(data))
    warn_unread_options(config.data, [source])
    catalogue = open_for_scoring(config.data.complete(source), config.seed)
    from freezeframe.evaluation import export as exporting
    from freezeframe.evaluation.evaluator import Evaluator

    if export is not None:
        exporting.require_replaceable(expand(export))
    embedder = _embedder(model, config, use_torchrun=True)
    is_main = embedder.backend.distributed.is_main
    about: dict[str, Any] = {"model": os.fspath(model), "model_fingerprint": embedder.model.fingerprint()}
    for run in (expand(model), *list(expand(model).parents)[:2]):  # A run, its model, or one of its checkpoints.
        if is_main and is_run_config(run / "config.yaml") and (seen := trained_on(run, catalogue)) is not None:
            about["videos_trained_on"] = seen
            break
    with closing(Evaluator(embedder, config.eval, config.model.grow_frames)) as evaluator, quiet(not is_main):
        logger.info(f"Back end: {embedder.backend.summary()}")
        evaluation = evaluator.evaluate(catalogue, about, embedder.model.bank)
    if not is_main:
        return {}
    if export is not None:
        exporting.export(evaluation, expand(export))
    if report is not None:
        write_report(expand(report), os.fspath(model), evaluation, embedder.reader)
    return evaluation.results


def make_index(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    overwrite: bool = False,
    prune: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Embeds the videos and pictures under `folder` into the index `out`, or brings that up to date.

    Files that are away keep their windows, out of results, until a run with `prune`. `replace` accepts a folder
    whose files have new content under their old names, which is otherwise taken for another camera card.
    """
    config = _inference_config(model, overrides, "index")
    library = find_library(os.fspath(folder))
    from freezeframe.search.index_builder import IndexBuilder

    backend = _inference_backend(config, use_torchrun=True)
    return IndexBuilder(os.fspath(model), library, expand(out), config, config.index, backend).run(
        overwrite, UpdatePolicy(prune, replace)
    )


def open_index(
    index: str | os.PathLike[str],
    *,
    library: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    exact: bool = False,
    rescore: str = "bank",
    rerank: int | None = None,
) -> Index:
    """An object with `search(text, k)`, `search_many(texts, k)`, `search_like(path, k)` and `save_clip(hit, out)`.

    `library` and `model` say where those are now, if they have moved. `exact` leaves FAISS aside, and `rescore="none"`
    the model's query bank. `rerank` is how many windows the model's reranker reorders: by default 20, if it has one.
    """
    IndexManifest.read(expand(index))
    from freezeframe.search.index import Index

    library, model = (None if path is None else os.fspath(path) for path in (library, model))
    return Index(os.fspath(index), library, model, exact, rescore, rerank)


def _inference_config(model: str | os.PathLike[str], overrides: Overrides, command: str) -> RunConfig:
    config = load_config(None, overrides, command)
    if config.eval.is_sweep and command != "eval":
        raise ConfigError("A sweep is for scoring. Here, give one eval.frames, and model.image_size for another size.")
    if not os.fspath(model):
        raise ConfigError("The model's name is empty.")
    require_model(os.fspath(model))
    return config


def _embedder(model: str | os.PathLike[str], config: RunConfig, use_torchrun: bool = False) -> Embedder:
    from freezeframe.inference.embedder import Embedder
    from freezeframe.models.building import build_model

    backend = _inference_backend(config, use_torchrun)
    built = build_model(config.model.model_copy(update={"init": os.fspath(model)}), config.seed)
    return Embedder(built, backend, config.eval, config.data)


def _inference_backend(config: RunConfig, use_torchrun: bool) -> Backend:
    from freezeframe.backends.choosing import choose_backend

    if config.ipu and (config.ipu.compile_only or config.ipu.synthetic_data):
        raise ConfigError("ipu.compile_only and ipu.synthetic_data give no embeddings. They are for train and bench.")
    backend = choose_backend(config, use_torchrun=use_torchrun)
    if not backend.distributed.can_communicate:
        raise ConfigError("Embedding runs in one instance. Start it without poprun, and set ipu.replicas.")
    return backend
