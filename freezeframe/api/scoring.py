"""Scoring one model on one data set."""

from __future__ import annotations

import os
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from freezeframe.api import provenance
from freezeframe.api.loading import inference_config, load_embedder
from freezeframe.api.targets import report_target, require_no_record
from freezeframe.config import RunConfig, require_data
from freezeframe.config.loading import Overrides, load_config
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import expand
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import merge_copies
from freezeframe.datasets.opening import open_for_scoring
from freezeframe.datasets.registry import warn_unread_options
from freezeframe.datasets.settings import DataSettings, Source
from freezeframe.evaluation import export as exporting
from freezeframe.evaluation.gallery import LeftOut
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.saved import evaluate_saved, holds_embeddings
from freezeframe.evaluation.scoring import SearchEvaluation, open_bank, with_trained_on
from freezeframe.inference.commits import Commits
from freezeframe.inference.settings import EmbedSettings
from freezeframe.media.reading import Reader
from freezeframe.models.names import find_model, has_commit
from freezeframe.models.revisions import is_on_hub, split_revision
from freezeframe.runs.folder import run_of
from freezeframe.runs.history import history_of
from freezeframe.runs.remote import local_model, shown_name
from freezeframe.storage.cues import is_index_folder

if TYPE_CHECKING:
    from freezeframe.evaluation.scoring import Evaluation, MomentEvaluation, Scored
    from freezeframe.evaluation.user_model import UserModel
    from freezeframe.inference.embedder import Embedder
    from freezeframe.inference.loaded import LoadedModel


class ScoredData(NamedTuple):
    listed: Catalogue  # As the data lists it, which is the order of saved arrays.
    catalogue: Catalogue  # With files of equal content as one video.
    baseline_frames: int | None  # Those of the run that a pretrained model is the baseline of.
    commits: Commits  # Of the hub models that filled it, if it is a store.


def evaluate(
    model: str | os.PathLike[str] | LoadedModel | UserModel,
    data: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    export: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Scores `model` on `data`. `export` is a folder for Parquet files, `report` a path for an HTML page.

    `model` is what `load` takes or returns, any object with `encode_text(texts)` and `encode_video(paths)`, or the
    path of saved embeddings or of an index.
    """
    model = local_model(model)
    config = scoring_config(model, overrides)
    if is_index(model) and (export is not None or report is not None):
        raise ConfigError("An index's scores have no export and no report. Score its model for those.")
    exported = [] if export is None else [expand(export) / name for name in exporting.FILES]
    page = report_target(report, reserved=exported)
    if export is not None:
        exporting.require_replaceable(expand(export), with_bank=config.eval.uses_bank)
    for path in exported:
        require_no_record(path)
    evaluation = score(model, open_scored_data(data, config, reads_files=not is_saved(model)), config)
    if evaluation is None:
        return {}
    if isinstance(evaluation, SearchEvaluation):
        return evaluation.results
    if export is not None:
        exporting.export(evaluation, expand(export))
    if page is not None:
        reader = Reader(config.data.reader, config.data.deadline)
        write_report(page, evaluation.results["protocol"]["model"], evaluation.results, evaluation, reader)
    return evaluation.results


def is_saved(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike)) and holds_embeddings(expand(model))


def is_index(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike)) and is_index_folder(expand(model))


def scoring_config(model: Any, overrides: Overrides) -> RunConfig:
    if is_index(model):
        return _config_for_index(overrides)
    is_named = isinstance(model, (str, os.PathLike))
    config = inference_config(model, overrides, "eval") if is_named else load_config(None, overrides, "eval")
    require_data(config)
    if not (is_named or (hasattr(model, "encode_text") and hasattr(model, "encode_video"))):
        raise ConfigError(f"A model is a path, or has encode_text and encode_video; {model!r:.80} is neither.")
    if config.model.model_fields_set and (is_saved(model) or not is_named):
        raise ConfigError("model settings apply when a model is loaded. Pass them to load, or give the model's path.")
    return _with_max_skipped(config)


def _with_max_skipped(config: RunConfig) -> RunConfig:
    """In `eval`, only a score can skip clips, so that is what `data.max_skipped` means."""
    if config.eval.max_skipped is None and config.data.max_skipped is not None:
        settings = config.eval.model_copy(update={"max_skipped": config.data.max_skipped})
        return config.model_copy(update={"eval": settings})
    return config


def _config_for_index(overrides: Overrides) -> RunConfig:
    config = load_config(None, overrides, "eval")
    given = {name: getattr(config, name).model_fields_set for name in ("model", "index", "eval")}
    fixed = {f"{name}.{key}" for name, keys in given.items() for key in keys} - {"eval.rerank", "eval.max_skipped"}
    if fixed:
        raise ConfigError(f"An index is scored as it was made and is searched, so {min(fixed)} would have no effect.")
    return _with_max_skipped(config)


def open_scored_data(data: str | os.PathLike[str], config: RunConfig, reads_files: bool) -> ScoredData:
    """It refuses all that can be known before a model is loaded."""
    source = Source(path=os.fspath(data))
    warn_unread_options(config.data, [source])
    listed = open_for_scoring(config.data.complete(source), config.split_seed)
    catalogue = merge_copies(listed)
    if reads_files:
        LeftOut.before_reading(catalogue, config.data.strict, config.eval.max_skipped)
    if config.eval.bank is not None:
        open_bank(config.eval.bank, catalogue)
    path = user_path(source.path)
    return ScoredData(listed, catalogue, provenance.frames_of_splits(path), Commits.of_stores([path]))


def score(model: Any, data: ScoredData, config: RunConfig) -> Evaluation | MomentEvaluation | SearchEvaluation | None:
    """None in any process but the main one."""
    if is_index(model):
        return _score_index(os.fspath(model), data.catalogue, config)
    if is_saved(model):
        return evaluate_saved(expand(model), data.listed, data.catalogue, config.eval, config.data)
    from freezeframe.evaluation.evaluator import Evaluator
    from freezeframe.evaluation.user_model import evaluate_user_model
    from freezeframe.inference.loaded import LoadedModel

    is_named = isinstance(model, (str, os.PathLike))
    if is_named:
        name = os.fspath(model)
        source = data.commits.pin(name)
        embedder = _load(source, config, data)
    elif isinstance(model, LoadedModel):
        name = source = model.name
        embedder = model.embedder.with_settings(config.eval, config.data)
    else:
        return evaluate_user_model(model, data.catalogue, config.eval, config.data, config.windows)

    is_main = embedder.backend.distributed.is_main
    fingerprint = embedder.model.fingerprint()
    about: dict[str, Any] = {"model": shown_name(name), "model_fingerprint": fingerprint}
    if is_on_hub(source) and has_commit(source):
        about["commit"] = split_revision(source)[1]
    is_resized = bool(config.model.model_fields_set)
    is_runs_model = provenance.is_runs_model(expand(name), fingerprint, is_resized, was_just_loaded=is_named)
    settings = config.eval.model_copy(update=dict(embedder.settings))
    with closing(Evaluator(embedder, settings, config.model.grow_frames)) as evaluator, quiet(not is_main):
        logger.info(f"Back end: {embedder.backend.summary()}")
        evaluation = evaluator.evaluate(data.catalogue, about, embedder.model.bank, config.windows)
    return _with_its_run(evaluation, name, is_runs_model) if is_main else None


def _score_index(name: str, catalogue: Catalogue, config: RunConfig) -> SearchEvaluation:
    from freezeframe.api.searching import open_index
    from freezeframe.search.scoring import score_index

    index = open_index(name, exact=True, rerank=config.eval.rerank, backend=config.backend)
    skipped = LeftOut(catalogue, config.data.strict, config.eval.max_skipped)
    evaluation = score_index(index, catalogue, skipped, {"model": name})
    return _with_its_run(evaluation, evaluation.results["protocol"]["index_model"], is_runs_model=False)


def _load(name: str, config: RunConfig, data: ScoredData) -> Embedder:
    """A pretrained baseline gets its run's frames, or part of the run's gain would be that of more frames."""
    embedder = load_embedder(name, config, is_scored=True, for_paragraphs=data.catalogue.queries == "paragraph")
    frames, network = data.baseline_frames, embedder.model.network
    is_chosen = config.eval.frames or config.model.num_frames or find_model(expand(name)) is not None
    if frames is None or frames == embedder.frames or is_chosen or network.video.has_fixed_frames:
        return embedder
    logger.info(f"{name} gets the run's {frames} frame(s). eval.frames chooses another number.")
    if frames < embedder.frames or not network.has_temporal_embedding:
        return embedder.with_settings(EmbedSettings(frames=frames), DataSettings())
    embedder.close()
    longer = config.model.model_copy(update={"num_frames": frames})
    return _load(name, config.model_copy(update={"model": longer}), data)


def _with_its_run(evaluation: Scored, name: str, is_runs_model: bool) -> Scored:
    """Adds what the run knows. Of another trained model in its folder, it can only tell that clips may have leaked."""
    run = run_of(expand(name))
    history = history_of(name) if is_runs_model or find_model(expand(name)) else None
    trained_on = history and history.clips_in(evaluation.catalogue)
    if trained_on is not None and (is_runs_model or trained_on.any()):
        evaluation = with_trained_on(evaluation, trained_on)
    if run is not None and is_runs_model:
        results = evaluation.results
        results["training"] = provenance.training_of(expand(name))
        final = provenance.final_protocol(run)
        known_by = "data_content" if final.get("data_content") else "data_fingerprint"
        if final.get("chose_the_model") and all(
            final.get(key) == results["protocol"][key] for key in ("model_fingerprint", known_by)
        ):
            results["protocol"]["chose_the_model"] = True
    return evaluation
