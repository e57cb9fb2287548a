"""The Python interface. The command line is a thin layer over these.

Each function checks its arguments before it imports what needs torch, so that a mistake is named at once.
"""

from __future__ import annotations

import os
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

from freezeframe.benchmarking.table import is_benchmark, join_benchmarks, write_benchmarks
from freezeframe.config import RunConfig, require_data, require_models
from freezeframe.config.loading import ConfigLike, Overrides, load_config
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError, DataError, FreezeframeError
from freezeframe.core.paths import expand
from freezeframe.core.serialization import json_values, read_text
from freezeframe.datasets.registry import warn_unread_options
from freezeframe.datasets.settings import Source
from freezeframe.datasets.splits import open_for_scoring, trained_on
from freezeframe.evaluation.comparison import Entry, checked_results, compare_results, read_results, require_metrics
from freezeframe.evaluation.pages import require_report_target
from freezeframe.evaluation.paper_table import write_comparison
from freezeframe.evaluation.report import write_report
from freezeframe.exporting import describe_training, export_model, require_target
from freezeframe.media.reading import Reader
from freezeframe.models.settings import require_model
from freezeframe.preprocess.table_builder import UpdatePolicy
from freezeframe.search.library import find_library
from freezeframe.search.manifest import IndexManifest
from freezeframe.training.run_folder import RunFolder, recipe_of, run_of

if TYPE_CHECKING:
    from freezeframe.backends.base import Backend
    from freezeframe.backends.settings import IpuSettings
    from freezeframe.datasets.catalogue import Catalogue
    from freezeframe.evaluation.external import Encoder
    from freezeframe.evaluation.moments import MomentEvaluation
    from freezeframe.evaluation.scoring import Evaluation
    from freezeframe.inference.embedder import Embedder
    from freezeframe.inference.loaded import LoadedModel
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

    `model` is a run folder, a model folder, a pretrained model's hub name or folder, or a checkpoint.
    """
    config = _inference_config(model, overrides, "load")
    from freezeframe.inference.loaded import LoadedModel

    return LoadedModel(_embedder(model, config), os.fspath(model))


def evaluate(
    model: str | os.PathLike[str] | LoadedModel | Encoder,
    data: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    export: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Scores `model` on `data`. `export` is a folder for Parquet files, `report` a path for an HTML page.

    `model` is what `load` takes or returns, any object with `encode_text(texts)` and `encode_video(paths)`, or the
    path of saved embeddings.
    """
    if isinstance(model, (str, os.PathLike)):
        config = _inference_config(model, overrides, "eval")
    else:
        config = load_config(None, overrides, "eval")
    require_data(config)
    if report is not None:
        require_report_target(expand(report))
    source = Source(path=os.fspath(data))
    warn_unread_options(config.data, [source])
    catalogue = open_for_scoring(config.data.complete(source), config.split_seed)
    from freezeframe.evaluation import export as exporting

    if export is not None:
        exporting.require_replaceable(expand(export))
    evaluation = _evaluation(model, catalogue, config)
    if evaluation is None:
        return {}
    if export is not None:
        exporting.export(evaluation, expand(export))
    if report is not None:
        reader = Reader(config.data.reader, config.data.deadline)
        write_report(expand(report), evaluation.results["protocol"]["model"], evaluation, reader)
    return evaluation.results


def _evaluation(model: Any, catalogue: Catalogue, config: RunConfig) -> Evaluation | MomentEvaluation | None:
    """None in any process but the main one."""
    from freezeframe.evaluation import external
    from freezeframe.evaluation.evaluator import Evaluator
    from freezeframe.inference.loaded import LoadedModel

    is_named = isinstance(model, (str, os.PathLike))
    if is_named and not external.holds_embeddings(expand(model)):
        name, embedder = os.fspath(model), _embedder(model, config, is_scored=True)
    elif config.model.model_fields_set:
        raise ConfigError("model settings apply when a model is loaded. Pass them to load, or give the model's path.")
    elif is_named:
        return external.evaluate_saved(expand(model), catalogue, config.eval, config.data)
    elif isinstance(model, LoadedModel):
        name, embedder = model.name, model.embedder.with_settings(config.eval, config.data)
    elif isinstance(model, external.Encoder):
        return external.evaluate_encoder(model, catalogue, config.eval, config.data, config.windows)
    else:
        raise ConfigError(f"A model is a path, or has encode_text and encode_video; {model!r:.80} is neither.")

    is_main = embedder.backend.distributed.is_main
    about: dict[str, Any] = {"model": name, "model_fingerprint": embedder.model.fingerprint()}
    run = run_of(expand(name))
    if is_main and run is not None and (seen := trained_on(run, catalogue)) is not None:
        about["videos_trained_on"] = seen
    settings = config.eval.model_copy(update=dict(embedder.settings))
    with closing(Evaluator(embedder, settings, config.model.grow_frames)) as evaluator, quiet(not is_main):
        logger.info(f"Back end: {embedder.backend.summary()}")
        evaluation = evaluator.evaluate(catalogue, about, embedder.model.bank, config.windows)
    return evaluation if is_main else None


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
    if overrides and not datasets:
        raise ConfigError("Settings have no effect on saved results. Name the data to score again, with --data.")
    require_metrics(metrics)
    if report is not None:
        require_report_target(expand(report))
    if benchmarks := _saved_benchmarks(models, labels):
        if datasets or metrics:
            raise ConfigError("--data and --metrics are for scores, and these are results of `freezeframe bench`.")
        if report is not None:
            write_benchmarks(expand(report), benchmarks)
        return benchmarks
    entries, runs = [], {}
    for number, model in enumerate(models):
        is_path = isinstance(model, (str, os.PathLike))
        name = os.fspath(model) if is_path else f"model {number + 1}"
        for results in _results_of(model, name, datasets, overrides):
            scored = expand(name if run_of(expand(name)) else results["protocol"].get("model") or name)
            entries.append(Entry(name, results, labels[number] if labels else None, recipe_of(scored)))
            if (run := run_of(scored)) is not None:
                runs[str(run)] = RunFolder(str(run)).metrics
    comparison = compare_results(entries, metrics)
    if report is not None:
        from freezeframe.training.callbacks import read_history

        write_comparison(expand(report), comparison, {name: read_history(path) for name, path in runs.items()})
    return comparison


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


def _results_of(model: Any, name: str, datasets: Sequence[Any], overrides: Overrides) -> list[Mapping[str, Any]]:
    path = expand(name)
    if isinstance(model, Mapping):
        return [checked_results(model, name)]
    if path.suffix == ".json" and not path.is_dir():
        return [read_results(path)]
    if datasets:
        return [evaluate(model, dataset, overrides) for dataset in datasets]
    if not RunFolder(name).results.is_file():
        raise DataError(f"{name} is not saved results or a finished run. To score a model, name the data with --data.")
    return [read_results(RunFolder(name).results)]


def export(
    model: str | os.PathLike[str],
    to: str,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    data: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Writes `model` into the folder `out` for `onnx`, `transformers` or `sentence-transformers`, with a model card.

    The card has its scores on `data`, or by default those of its run.
    """
    config = _inference_config(model, overrides, "export" if data is None else "eval")
    require_target(to, expand(out))
    from freezeframe.models.building import build_model

    built = build_model(config.model.model_copy(update={"init": os.fspath(model)}), config.seed)
    run = run_of(expand(model))
    origin: dict[str, Any] = {"name": (run or expand(model)).absolute().name}
    if run is not None:
        origin["config"] = describe_training(load_config(run, (), "train"))
    if data is not None:
        origin["results"] = evaluate(model, data, overrides)
    elif run is not None and not config.model.model_fields_set:
        with suppress(FreezeframeError):
            results = read_results(RunFolder(str(run)).results)
            if results["protocol"].get("model_fingerprint") == built.fingerprint():  # A checkpoint has other weights.
                origin["results"] = results
    export_model(built, to, expand(out), origin)
    return {"exported": os.fspath(out), "to": to, "files": sorted(path.name for path in expand(out).iterdir())}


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


def _embedder(model: str | os.PathLike[str], config: RunConfig, is_scored: bool = False) -> Embedder:
    from freezeframe.inference.embedder import Embedder
    from freezeframe.models.building import build_model

    backend = _inference_backend(config, is_scored, _ipu_section_of(model) if is_scored else None)
    built = build_model(config.model.model_copy(update={"init": os.fspath(model)}), config.seed)
    return Embedder(built, backend, config.eval, config.data)


def _ipu_section_of(model: str | os.PathLike[str]) -> IpuSettings | None:
    """That of the run which `model` belongs to. A model can be scored even if its run's config cannot be read."""
    run = run_of(expand(model))
    with suppress(ConfigError):
        return load_config(run).ipu if run else None
    return None


def _inference_backend(config: RunConfig, use_torchrun: bool, trained_with: IpuSettings | None = None) -> Backend:
    from freezeframe.backends.choosing import choose_backend

    if config.ipu and (config.ipu.compile_only or config.ipu.synthetic_data):
        raise ConfigError("ipu.compile_only and ipu.synthetic_data give no embeddings. They are for train and bench.")
    backend = choose_backend(config, use_torchrun=use_torchrun, trained_with=trained_with)
    if backend.name == "ipu" and backend.distributed.world_size > 1:
        raise ConfigError("Embedding runs in one instance. Start it without poprun, and set ipu.replicas.")
    return backend
