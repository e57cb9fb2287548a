"""The end of a run: its best model's query bank, its scores, `results.json` and the report."""

from __future__ import annotations

from typing import Any

from freezeframe.backends.weights import Weights
from freezeframe.core.files import write_json
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.evaluation.identity import training_record
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.scoring import with_trained_on
from freezeframe.models.building import load_saved
from freezeframe.models.folder import write_bank
from freezeframe.runs.folder import RunFolder, recipe_of
from freezeframe.runs.history import history_of
from freezeframe.training.baseline import Start
from freezeframe.training.splitting import RunData
from freezeframe.training.task import Task


def _chose_the_model(folder: RunFolder, data: RunData, monitor: str) -> bool:
    """Whether the clips that are scored at the end picked the best of several models."""
    validations = sum(f"val/{monitor}" in row for row in folder.read_metrics())
    are_validated_on = data.splits.test is None or bool(data.partition and data.partition.test_is_validated_on)
    return are_validated_on and validations > 1


def score_best_model(
    task: Task,
    weights: Weights,
    folder: RunFolder,
    data: RunData,
    evaluator: Evaluator,
    start: Start,
    summary: dict[str, Any],
) -> dict[str, Any]:
    """Scores the model as saved, not as held in memory, because that is the one that users will load."""
    splits = data.splits
    network, embedder = task.model.network, evaluator.embedder
    distributed = embedder.backend.distributed
    fingerprint = None
    with weights.whole_in_main(to_change=True) as is_main:
        if is_main:
            network.load_merged_weights(load_saved(folder.model).network.merged_weights())
            fingerprint = task.model.fingerprint()
    # The run's length caps the query bank, so that embedding it is always a small part of the run's time.
    bank_size = min(task.config.train.bank_size, summary["steps"] * task.layout.samples_per_step)
    bank = task.model.bank if start.was_kept else None  # Reranking reads it, so it is part of the starting model.
    if bank is None and bank_size:
        bank = embedder.encode_query_bank(splits.train, bank_size)
    if distributed.is_main and bank is not None:
        write_bank(folder.model, bank)
    evaluation: Any = None
    if catalogue := splits.test or splits.val:
        about = {
            "model": folder.name_of(folder.model),
            "model_fingerprint": fingerprint,
            "chose_the_model": _chose_the_model(folder, data, task.config.train.monitor),
        }
        evaluation = evaluator.evaluate(catalogue, about, bank, task.config.windows, may_skip=True)
        trained = history_of(folder.path) if distributed.is_main else None
        if trained and (seen := trained.clips_in(evaluation.catalogue)) is not None:
            evaluation = with_trained_on(evaluation, seen)
    if not distributed.is_main:
        return {}
    results: dict[str, Any] = evaluation.results if evaluation else {"format_version": 1}
    results.update(start.beside(results), run=summary)
    history = folder.read_metrics()
    results["training"] = training_record(recipe_of(folder.path), task.config.seed, history)
    write_json(folder.results, results)
    before = start.outcomes if "zero_shot" in results else None
    write_report(folder.report, folder.name, results, evaluation, embedder.reader, history, before)
    folder.publish()
    return results
