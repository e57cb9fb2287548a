"""A run from start to finish: set up or resume, train, then score the best model."""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import Any

from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_backend
from freezeframe.core.console import say
from freezeframe.core.errors import TrainingError
from freezeframe.core.files import write_json
from freezeframe.core.optional import require
from freezeframe.datasets.record import write_record
from freezeframe.datasets.splits import Splits, open_splits
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.scoring import score
from freezeframe.inference.embedder import Embedder
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.fingerprint import fingerprint
from freezeframe.models.settings import ModelSettings
from freezeframe.training import preparation
from freezeframe.training.checkpoints import Checkpoint, load_newest
from freezeframe.training.logs import MetricLog, read_history
from freezeframe.training.loop import Loop
from freezeframe.training.progress import Progress
from freezeframe.training.run_folder import RunFolder
from freezeframe.training.schedule import Schedule
from freezeframe.training.settings import Job


def run_training(job: Job, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """What `results.json` holds."""
    for package in ("tensorboard", "wandb"):
        if getattr(job.log, package):
            require(package, f"log.{package}")
    backend, folder = choose_backend(job), RunFolder(job.output)
    with folder.claim(resume, overwrite), backend.session():
        splits = open_splits(job.data, job.seed)
        progress = _train(job, folder, splits, backend, resume)
        return _conclude(job, folder, splits, backend, progress)


def _train(job: Job, folder: RunFolder, splits: Splits, backend: Backend, resume: bool) -> Progress:
    arithmetic = backend.arithmetic(job.train)
    schedule = Schedule.of(job.train, arithmetic, len(splits.train))
    identity = {
        "training data": splits.train.fingerprint(),
        "validation data": splits.val.fingerprint() if splits.val else None,
    }
    saved = _resumable(job, folder, identity) if resume else None
    model = saved.model if saved else preparation.new_model(job, splits.train)
    progress = saved.progress if saved else Progress()
    objective = preparation.objective_for(model, job)
    with ExitStack() as stack:
        learner = backend.learner(objective, model.new, job.train, saved.learner_state if saved else None)
        stack.enter_context(closing(learner))
        del saved  # It holds a second copy of the optimizer's state.
        embedder = Embedder(model, backend, job.eval, job.data)
        stack.enter_context(closing(embedder.encoder))
        say(f"Back end: {backend.name} ({backend.description}), {learner.precision}")
        say(f"Model: {preparation.describe_model(model)}")
        for role, catalogue in (
            ("Training", splits.train),
            ("Validation", splits.val),
            ("Test", splits.test),
        ):
            if catalogue:
                say(f"{role}: {catalogue.name}, {len(catalogue):,} videos, {len(catalogue.captions):,} captions")
        say(f"Steps: {schedule.last_step:,}, {schedule.steps_per_epoch:,} an epoch")
        say(f"Batch: {preparation.describe_batch(arithmetic)}")
        # Only now, with every setting known to work, is anything in the folder replaced.
        folder.begin(job, afresh=progress.step == 0)
        write_record(folder.path, splits)
        log = stack.enter_context(closing(MetricLog(folder.metrics, job, progress.step)))
        Loop(job, folder, splits, schedule, backend, model, learner, embedder, log, progress, identity).run()
    return progress


def _resumable(job: Job, folder: RunFolder, identity: dict[str, Any]) -> Checkpoint | None:
    saved = load_newest(folder.checkpoints)
    if saved is None:
        say(f"{folder.path} has no checkpoint yet, so the run starts from its beginning.")
        return None
    folder.require_same_run(job)
    for name, value in identity.items():
        if saved.identity.get(name) != value:
            raise TrainingError(
                f"Cannot resume {folder.path}: its {name} changed since the checkpoint. Put that back, "
                f"or set model.init={folder.path} and another output."
            )
    say(f"Resuming after step {saved.progress.step}.")
    return saved


def _conclude(job: Job, folder: RunFolder, splits: Splits, backend: Backend, progress: Progress) -> dict[str, Any]:
    """Scores the model as saved, not as held in memory: that is the one that users will load."""
    catalogue, evaluation = splits.test or splits.val, None
    results: dict[str, Any] = {}
    if catalogue:
        embedder = Embedder(build_model(ModelSettings(init=str(folder.model))), backend, job.eval, job.data)
        about = {
            "model": str(folder.model),
            "model_fingerprint": fingerprint(embedder.model.network),
            "chose_the_model": splits.test is None,
            "videos_trained_on": int(catalogue.also_in(splits.train).sum()),
        }
        with closing(embedder.encoder):
            evaluation = score(embedder, catalogue, job.eval, about)
        results = evaluation.results
    results["run"] = {
        "output": str(folder.path),
        "steps": progress.step,
        "best_step": progress.best_step,
        "skipped": [{"path": splits.train.path(int(v)), "reason": why} for v, why in progress.skipped.items()],
    }
    write_json(folder.results, {"format_version": 1, **results})
    files = Reader(job.data.reader, job.data.deadline)
    write_report(folder.report, str(folder.path), evaluation, files, read_history(folder.metrics))
    return results
