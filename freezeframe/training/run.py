"""A run from start to finish: set up or resume, train, then score the best model."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from freezeframe.backends import torchrun
from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_backend
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError
from freezeframe.core.files import write_json
from freezeframe.core.plugins import require
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.splits import Splits, trained_on, write_record
from freezeframe.datasets.stored_clips import StoredParts
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.scoring import open_bank, score, shortlist_length
from freezeframe.inference.embedder import Embedder
from freezeframe.models.fingerprint import fingerprint
from freezeframe.models.formats.folder import read_model, write_bank
from freezeframe.training import preparation
from freezeframe.training.compiling import compile_programs
from freezeframe.training.logs import MetricLog, read_history
from freezeframe.training.loop import Loop
from freezeframe.training.progress import Progress
from freezeframe.training.resuming import SPLIT_RULES, checkpoint_to_resume, require_same_identity, split_version
from freezeframe.training.run_folder import RunFolder
from freezeframe.training.saving import ModelSaver
from freezeframe.training.schedule import Schedule
from freezeframe.training.settings import Job
from freezeframe.training.stores import open_run_splits


def run_training(job: Job, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """What `results.json` holds; nothing in a process that is not its team's writer."""
    from_vectors = job.data.store is not None and job.train.freeze_video == "all"
    wants = {
        "model.audio": job.model.audio,
        "model.reranker": job.model.reranker,
        "Training on stored vectors": from_vectors,
    }
    needs_torch = next((name for name, wanted in wants.items() if wanted), "")
    backend, folder = choose_backend(job, needs_torch, use_torchrun=True), RunFolder(job.output)
    _require_possible(job, backend)
    if backend.compile_only:
        return compile_programs(job, backend)
    distributed = backend.distributed
    with ExitStack() as stack, backend.session(), quiet(not distributed.is_main, warnings=distributed.can_communicate):
        if distributed.is_main:
            # torchrun starts the same command again after losing a worker. That must carry on, not start afresh.
            again = folder.was_begun_by(torchrun.launch())
            resume, overwrite = resume or again, overwrite and not again and not torchrun.is_restart()
            stack.enter_context(folder.claim(resume, overwrite))
        resume = distributed.all_gather_object(resume)[0]
        if resume and not distributed.is_main:
            folder.require_writers_own()
        return _run(folder.with_own_store(job) if resume else job, folder, backend, resume)


def _require_possible(job: Job, backend: Backend) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(job.log, package):
            require(package, f"log.{package}")
    if job.ipu and job.ipu.synthetic_data:
        raise ConfigError("With ipu.synthetic_data the device sends back no loss. Use it with `freezeframe bench`.")
    if job.train.max_minutes and not backend.distributed.can_communicate:
        raise ConfigError("Instances could not agree on when train.max_minutes is over. Use train.max_steps.")


def _run(job: Job, folder: RunFolder, backend: Backend, resume: bool) -> dict[str, Any]:
    arithmetic = backend.arithmetic(job.train)
    deadline = time.monotonic() + 60 * (job.train.max_minutes or math.inf)
    if job.eval.bank is not None:
        open_bank(job.eval.bank)  # It is not needed until the end, when a mistake would cost far more.
    saved = checkpoint_to_resume(job, folder) if resume else None
    version = split_version(saved)
    splits = open_run_splits(job, backend.distributed, version, partial(Schedule.of, job.train, arithmetic))
    schedule = Schedule.of(job.train, arithmetic, len(splits.train))
    identity = {
        "training data": splits.train.fingerprint(),
        "validation data": splits.val.fingerprint() if splits.val else None,
        "kind of optimizer (torch or PopTorch)": backend.optimizer_format,
        "number of rows in a step and in a call": [arithmetic.rows_per_step, arithmetic.rows_per_call],
        SPLIT_RULES: version,
    }
    if saved:
        require_same_identity(saved, identity, folder)
        logger.info(f"Resuming after step {saved.progress.step}.")
    model = saved.model if saved else preparation.new_model(job, splits.train)
    progress = saved.progress if saved else Progress()
    objective, shape = preparation.objective_for(model, job), preparation.training_shape(model, job)
    backend.require_room(model.network, job.train, shape)
    embedder = Embedder(model, backend, job.eval, job.data, job.model.grow_frames, training=True)
    shortlist_length(embedder, job.eval)  # Refuses a shortlist that cannot be reranked.
    pixels = job.train.mixup is not None and job.train.mixup.mixes_pixels
    stored = embedder.signatures.usable(splits.train, shape.frames, pixels)
    if model.architecture.sound and not stored.sound:
        fix = "Take audio out of preprocess.extractors." if job.data.store else "Set data.store=auto."
        raise ConfigError(f"A model that hears trains from a store of its own audio features. {fix}")
    _warn_unread(job, splits, stored)
    for scored in filter(None, (splits.val, splits.test)):
        for viewer in embedder.sweep.viewers:
            viewer.stored_parts(scored)  # Refuses a store that will not do.
    clips = preparation.training_clips(model, job, splits.train, backend, stored)
    logger.info(f"Back end: {backend.summary()}")
    logger.info(f"Model: {preparation.describe_model(model)}")
    for role, catalogue in (("Training", splits.train), ("Validation", splits.val), ("Test", splits.test)):
        if catalogue:
            logger.info(f"{role}: {catalogue.name}, {len(catalogue):,} videos, {len(catalogue.captions):,} captions")
    logger.info(f"Steps: {schedule.last_step:,}, {schedule.steps_per_epoch:,} an epoch")

    with closing(embedder):
        embedder.prepare()  # What cannot compile should fail now, not after an epoch.
        with ExitStack() as stack:
            first = replace(shape, frames=next(iter(schedule.phases(progress.step, shape.frames)), (shape.frames,))[0])
            learner = backend.learner(objective, model.new, job.train, first, saved.learner_state if saved else None)
            stack.enter_context(closing(learner))
            del saved  # It holds a second copy of the optimizer's state.
            negatives = f"the loss sees {preparation.negatives(job, arithmetic)} negatives for each"
            mixed = f", with mixup of {job.train.mixup.modality}" if job.train.mixup else ""
            logger.info(f"Batch: {arithmetic.rows_per_step} clips a step in {learner.precision}{mixed}; {negatives}")
            training = {"precision": learner.precision, "products": learner.products}
            log = saver = None
            if backend.distributed.is_main:
                # Only now, with every setting known to work, is anything in the folder replaced.
                folder.begin(job, progress.step == 0, torchrun.launch())
                write_record(folder.path, splits)
                _warn_of_leaks(folder, splits)
                log = stack.enter_context(closing(MetricLog(folder.metrics, job, progress.step)))
                saver = stack.enter_context(closing(ModelSaver(model, folder.checkpoints / ".unchanging")))
            Loop(
                job, folder, splits, schedule, backend, model, learner, embedder, clips, log, saver, progress, identity
            ).run(deadline)
        return _conclude(job, folder, splits, embedder, progress, training)


def _warn_unread(job: Job, splits: Splits, stored: StoredParts) -> None:
    if stored.video and job.train.drop_patches:
        logger.warning("train.drop_patches has no effect on stored vectors.")
    if stored.video and job.data.augment != Augment():
        logger.warning("train does not read data.augment, because stored vectors cannot be cropped or mirrored.")
    if job.data.memory_frames and None not in splits.train.sources:
        logger.warning("train does not read data.memory_frames, because it decodes no files for its training clips.")


def _warn_of_leaks(folder: RunFolder, splits: Splits) -> None:
    for catalogue in filter(None, (splits.val, splits.test)):
        if seen := trained_on(folder.path, catalogue):
            logger.warning(f"{seen} of the {len(catalogue)} videos of {catalogue.name} are also trained on.")


def _conclude(
    job: Job, folder: RunFolder, splits: Splits, embedder: Embedder, progress: Progress, training: dict[str, str]
) -> dict[str, Any]:
    """Scores the model as saved, not as held in memory: that is the one that users will load."""
    catalogue, evaluation, network = splits.test or splits.val, None, embedder.model.network
    writer = embedder.backend.distributed.is_main
    if writer:
        network.load_state_dict(read_model(folder.model)[0].weights)
    embedder.backend.distributed.broadcast(network)  # poprun's other instances only keep their devices in step.
    # Capped by the run's length, so that it is always a small part of the run's time.
    count = min(job.train.bank_size, progress.step * embedder.backend.arithmetic(job.train).rows_per_step)
    embedder.bank = embedder.encode_bank(splits.train, count) if count else None
    if writer and embedder.bank is not None:
        write_bank(folder.model, embedder.bank)
    if catalogue:
        about = {
            "model": str(folder.model),
            "model_fingerprint": fingerprint(network),
            "chose_the_model": splits.test is None,
            "videos_trained_on": trained_on(folder.path, catalogue) if writer else None,
        }
        evaluation = score(embedder, catalogue, job.eval, about)
    if not writer:
        return {}
    results: dict[str, Any] = evaluation.results if evaluation else {"format_version": 1}
    results["run"] = {
        "output": str(folder.path),
        "steps": progress.step,
        "best_step": progress.best_step,
        **training,
        "skipped": [{"path": splits.train.path(int(v)), "reason": why} for v, why in progress.skipped.items()],
    }
    write_json(folder.results, results)
    write_report(folder.report, str(folder.path), evaluation, embedder.files, read_history(folder.metrics))
    return results
