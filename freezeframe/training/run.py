"""A run from start to finish: set up or resume, train, then score the best model."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Sequence

from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.distributed import is_torchrun_restart, torchrun_launch
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError
from freezeframe.core.files import write_json
from freezeframe.core.host import kept_heap
from freezeframe.core.plugins import require
from freezeframe.datasets.catalogue import SPLIT_VERSION
from freezeframe.datasets.clips import ClipDataset
from freezeframe.datasets.inputs import StoredVideo
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.splits import Splits, open_splits, trained_on, write_record
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.evaluation.report import write_report
from freezeframe.evaluation.scoring import open_bank
from freezeframe.inference.embedder import Embedder
from freezeframe.models.folder import read_model, write_bank
from freezeframe.training.callbacks import Callback, open_loggers, read_history
from freezeframe.training.checkpoints import Checkpointer, RunIdentity, TrainState, checkpoint_to_resume
from freezeframe.training.preparation import centre_heads, mine_neighbours, read_neighbours, write_neighbours
from freezeframe.training.run_folder import RunFolder
from freezeframe.training.settings import Job
from freezeframe.training.stores import open_run_splits
from freezeframe.training.task import Schedule, Task, TrainingData, build_task, synthetic_catalogue
from freezeframe.training.trainer import Trainer

_HEAD = "text.adapter.correction.weight"
_MIN_RELIABLE_VAL_VIDEOS = 20


def run_training(
    job: Job, resume: bool = False, overwrite: bool = False, callbacks: Sequence[Callback] = ()
) -> dict[str, Any]:
    """Returns what `results.json` holds, or nothing in any process but the main one."""
    backend = choose_backend(job, job.features(), use_torchrun=True)
    _require_possible(job, backend)
    if job.ipu and job.ipu.compile_only:
        return compile_programs(job, backend)
    distributed, folder = backend.distributed, RunFolder(job.output)
    with ExitStack() as stack, backend.session(), quiet(not distributed.is_main, warnings=True):
        stack.enter_context(kept_heap())
        if distributed.is_main:
            # torchrun starts the same command again after losing a worker. That must resume, and not start afresh.
            restarted = folder.was_begun_by(torchrun_launch())
            resume = resume or restarted
            stack.enter_context(folder.claim(resume, overwrite and not (restarted or is_torchrun_restart())))
        resume = distributed.all_gather_object(resume)[0]
        if resume and not distributed.is_main:
            folder.require_shared_with_main()
        return _run(folder.with_own_store(job) if resume else job, folder, backend, resume, callbacks)


def compile_programs(job: Job, backend: Backend) -> dict[str, Any]:
    """For `ipu.compile_only`: fills the executable cache with the training step and both encoders."""
    layout = backend.batch_layout(job.train)
    # Only a new text backbone's vocabulary depends on the data, which may well be on another machine.
    has_vocabulary = job.model.init or job.model.tokenizer or isinstance(job.model.text, str)
    task = build_task(
        job, layout, synthetic_catalogue(1) if has_vocabulary else open_splits(job.data, job.split_seed).train
    )
    start = time.perf_counter()
    with closing(Evaluator(task.embedder(backend), job.eval, job.model.grow_frames)) as evaluator:
        evaluator.compile()
    task.learner(backend).close()
    return {"compiled": {"seconds": time.perf_counter() - start, "cache": job.ipu and job.ipu.executable_cache}}


def _require_possible(job: Job, backend: Backend) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(job.log, package):
            require(package, f"log.{package}")
    if job.ipu and job.ipu.synthetic_data:
        raise ConfigError("With ipu.synthetic_data the device sends back no loss. Use it with `freezeframe bench`.")


def _run(job: Job, folder: RunFolder, backend: Backend, resume: bool, callbacks: Sequence[Callback]) -> dict[str, Any]:
    deadline = time.monotonic() + 60 * (job.train.max_minutes or math.inf)
    layout, distributed = backend.batch_layout(job.train), backend.distributed
    if job.eval.bank is not None:
        open_bank(job.eval.bank)  # It is not needed until the end, when a mistake would cost far more.
    saved = checkpoint_to_resume(job, folder) if resume else None
    split_version = saved.split_version if saved else SPLIT_VERSION
    splits = open_run_splits(job, distributed, split_version, partial(Schedule, job.train, layout))
    if splits.val is not None and len(splits.val) < _MIN_RELIABLE_VAL_VIDEOS:
        logger.warning(
            f"only {len(splits.val)} videos validate, so luck will choose the best model. "
            "Raise data.holdout, or set it to 0."
        )
    schedule = Schedule(job.train, layout, len(splits.train))
    identity = RunIdentity(
        splits.train.fingerprint(),
        splits.val.fingerprint() if splits.val else None,
        backend.optimizer_format,
        [layout.samples_per_step, layout.samples_per_call],
        split_version,
    )
    state = saved.state if saved else TrainState()
    if saved:
        saved.require_identity(identity, folder)
        logger.info(f"Resuming after step {state.step}.")
    task = build_task(job, layout, splits.train, saved.model if saved else None)

    with closing(Evaluator(task.embedder(backend), job.eval, job.model.grow_frames)) as evaluator:
        data = TrainingData(task, evaluator.embedder, splits.train)
        _check_inputs(task, data.clips)
        for catalogue in filter(None, (splits.val, splits.test)):
            evaluator.require_usable(catalogue)
        _log_setup(task, backend, splits, schedule)
        evaluator.compile()  # What cannot compile should fail now, not after an epoch.
        _prepare(data, evaluator.embedder, job, folder, is_resumed=saved is not None)
        with ExitStack() as stack:
            phases = schedule.phases(state.step, task.shape.frames)
            learner = task.learner(
                backend, phases[0].frames if phases else None, saved.learner_state if saved else None
            )
            stack.callback(learner.close)
            del saved  # It holds a second copy of the optimizer's state.
            mixup = f", with mixup of {job.train.mixup.modality}" if job.train.mixup else ""
            logger.info(
                f"Batch: {layout.samples_per_step} clips a step in {learner.precision}{mixup}; "
                f"the loss sees {task.negatives} negatives for each"
                + (", and each clip also the batch's hard negatives" if task.shape.has_negatives else "")
            )
            if distributed.is_main:  # Only now, with every setting known to work, is anything in the folder replaced.
                folder.begin(job, state.step == 0, torchrun_launch())
                _record_splits(folder, splits)
                if data.neighbours is not None:
                    write_neighbours(folder.neighbours, data.neighbours)
                callbacks = [*open_loggers(job, folder, state.step, stack), *callbacks]
            checkpointer = stack.enter_context(closing(Checkpointer(job, folder, task.model, identity, distributed)))
            Trainer(
                task,
                data,
                splits.val,
                schedule,
                learner,
                distributed,
                evaluator,
                checkpointer,
                state,
                callbacks,
                deadline,
            ).fit()
        summary = {
            "output": str(folder.path),
            "steps": state.step,
            "best_step": state.best_step,
            "precision": learner.precision,
            "products": learner.matmul_library,
            "skipped": [{"path": splits.train.path(int(video)), "reason": why} for video, why in state.skipped.items()],
        }
        return _score_best_model(task, folder, splits, evaluator, summary)


def _prepare(data: TrainingData, embedder: Embedder, job: Job, folder: RunFolder, is_resumed: bool) -> None:
    """Does what needs the starting model. A resumed run has the results in its weights and its folder."""
    train, catalogue = job.train, data.clips.catalogue
    if is_resumed:
        data.neighbours = read_neighbours(folder.neighbours) if train.mine_negatives else None
        return
    # Heads that come with the starting model have been trained, and so stay as they are.
    has_trained_heads = embedder.model.architecture.heads and _HEAD not in embedder.model.new_parameters
    if train.centre_heads and not has_trained_heads:
        centre_heads(embedder, catalogue, train.centre_heads)
    if train.mine_negatives:
        data.neighbours = mine_neighbours(embedder, catalogue, train.mine_negatives)


def _check_inputs(task: Task, clips: ClipDataset) -> None:
    job = task.job
    if task.model.architecture.audio and not (clips.audio and clips.audio.stored):
        fix = "Take audio out of preprocess.extractors." if job.data.store else "Set data.store=auto."
        raise ConfigError(f"A model with audio trains from a store of its own audio features. {fix}")
    if isinstance(clips.video, StoredVideo) and job.train.drop_patches:
        logger.warning("train.drop_patches has no effect on stored features.")
    if isinstance(clips.video, StoredVideo) and job.data.augment != Augment():
        logger.warning("train does not read data.augment, because stored features cannot be cropped or flipped.")
    if None not in clips.catalogue.sources:
        for key in job.data.decoding_shortcuts():
            logger.warning(f"train does not read data.{key}, because it decodes no files for its training clips.")


def _log_setup(task: Task, backend: Backend, splits: Splits, schedule: Schedule) -> None:
    logger.info(f"Back end: {backend.summary()}")
    logger.info(f"Model: {task.describe_model()}")
    for role, catalogue in (("Training", splits.train), ("Validation", splits.val), ("Test", splits.test)):
        if catalogue:
            logger.info(f"{role}: {catalogue.name}, {len(catalogue):,} videos, {len(catalogue.captions):,} captions")
    logger.info(f"Steps: {schedule.last_step:,}, {schedule.steps_per_epoch:,} an epoch")


def _record_splits(folder: RunFolder, splits: Splits) -> None:
    write_record(folder.path, splits)
    for catalogue in filter(None, (splits.val, splits.test)):
        if leaked := trained_on(folder.path, catalogue):
            logger.warning(f"{leaked} of the {len(catalogue)} videos of {catalogue.name} are also trained on.")


def _score_best_model(
    task: Task, folder: RunFolder, splits: Splits, evaluator: Evaluator, summary: dict[str, Any]
) -> dict[str, Any]:
    """Scores the model as saved, not as held in memory, because that is the one that users will load."""
    network, embedder = task.model.network, evaluator.embedder
    distributed = embedder.backend.distributed
    if distributed.is_main:
        weights, _ = read_model(folder.model)
        network.load_merged_weights(weights.tensors)
    distributed.broadcast(network)
    # The run's length caps the query bank, so that embedding it is always a small part of the run's time.
    bank_size = min(task.job.train.bank_size, summary["steps"] * task.layout.samples_per_step)
    bank = embedder.encode_query_bank(splits.train, bank_size) if bank_size else None
    if distributed.is_main and bank is not None:
        write_bank(folder.model, bank)
    evaluation = None
    if catalogue := splits.test or splits.val:
        about = {
            "model": str(folder.model),
            "model_fingerprint": task.model.fingerprint(),
            "chose_the_model": splits.test is None,
            "videos_trained_on": trained_on(folder.path, catalogue) if distributed.is_main else None,
        }
        evaluation = evaluator.evaluate(catalogue, about, bank, task.job.windows)
    if not distributed.is_main:
        return {}
    results: dict[str, Any] = evaluation.results if evaluation else {"format_version": 1}
    results["run"] = summary
    write_json(folder.results, results)
    write_report(folder.report, str(folder.path), evaluation, embedder.reader, read_history(folder.metrics))
    return results
