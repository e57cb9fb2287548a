"""A run from start to finish: set up or resume, train, then score the best model."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing, nullcontext
from typing import Any, Mapping, Sequence

from freezeframe.backends.base import Backend
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.distributed import is_torchrun_restart, torchrun_launch
from freezeframe.core import limits
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.core.host import kept_heap
from freezeframe.core.plugins import require
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue
from freezeframe.datasets.clips import ClipDataset
from freezeframe.datasets.extras import Extras
from freezeframe.datasets.inputs import StoredText, StoredVideo
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.splits import Splits, open_data_sets
from freezeframe.datasets.store import Store
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.evaluation.gallery import LeftOut
from freezeframe.evaluation.scoring import open_bank
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.inputs import InputPlanner
from freezeframe.models.losses import needs_of
from freezeframe.runs.folder import RunFolder
from freezeframe.runs.remote import run_folder
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.automatic import (
    as_decided_in,
    changed,
    has_auto,
    with_choice,
    with_sizes,
    without_impossible_focus,
)
from freezeframe.training.baseline import Start, score_start
from freezeframe.training.callbacks import Callback, open_loggers
from freezeframe.training.checkpoints import Checkpointer, RunIdentity, TrainState, checkpoint_to_resume
from freezeframe.training.conclusion import score_best_model
from freezeframe.training.cross_validation import Candidate, Choice, cross_validate
from freezeframe.training.data import TrainingData
from freezeframe.training.elastic import resumed_layout
from freezeframe.training.learners import (
    batch_layout,
    learner_type,
    make_learner,
    place_weights,
    require_fit,
    require_shardable,
)
from freezeframe.training.precomputing import from_stores, with_commits
from freezeframe.training.preparation import mine_neighbours, read_neighbours, start_heads, write_neighbours
from freezeframe.training.reuse import FrozenCache, cached_frame_count, caching_frames
from freezeframe.training.schedule import BatchLayout, Schedule, calls_per_epoch
from freezeframe.training.splitting import open_run_data
from freezeframe.training.task import Task, build_task, catalogue_for_shapes
from freezeframe.training.teacher import Teacher, ask_teacher
from freezeframe.training.trainer import Trainer

_MIN_RELIABLE_VAL_VIDEOS = 20


def run_training(
    config: TrainConfig,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    like: RunFolder | None = None,
) -> dict[str, Any]:
    """Returns what `results.json` holds, or nothing in any process but the main one.

    `like` is a finished run of the same config and another seed. What does not depend on the seed is taken from it.
    """
    backend = choose_backend(config, config.features(), use_torchrun=True)
    _require_possible(config, backend)
    if config.ipu and config.ipu.compile_only:
        return compile_programs(config, backend)
    distributed, folder = backend.distributed, run_folder(config.output)
    with ExitStack() as stack, backend.session(), quiet(not distributed.is_main, warnings=True):
        stack.enter_context(kept_heap())
        if distributed.is_main:
            # torchrun starts the same command again after losing a worker. That must resume, and not start afresh.
            restarted = folder.was_begun_by(torchrun_launch())
            resume = resume or restarted
            stack.enter_context(folder.claim(resume, overwrite and not (restarted or is_torchrun_restart())))
        resume = distributed.all_gather_object(resume)[0]
        if resume and not distributed.is_main:
            folder.join_main()
        return _run(folder.with_own_store(config) if resume else config, folder, backend, resume, callbacks, like)


def compile_programs(config: TrainConfig, backend: Backend) -> dict[str, Any]:
    """For `ipu.compile_only`: fills the executable cache with the training step and both encoders."""
    layout = batch_layout(config.train, backend)
    # A new text backbone's vocabulary needs the data, which may otherwise well be on another machine.
    has_vocabulary = config.model.init or config.model.tokenizer or isinstance(config.model.text, str)
    catalogue = (
        catalogue_for_shapes(config) if has_vocabulary else open_data_sets(config.data, config.split_seed).whole.train
    )
    task = build_task(config, layout, catalogue)
    require_fit(task, backend)
    start = time.perf_counter()
    with closing(_evaluator(task, backend, InputPlanner(task.model, backend.capabilities, training=True))) as evaluator:
        evaluator.compile()
    make_learner(task, backend).close()
    return {"compiled": {"seconds": time.perf_counter() - start, "cache": config.ipu and config.ipu.executable_cache}}


def _evaluator(task: Task, backend: Backend, planner: InputPlanner) -> Evaluator:
    """It has the back end's own runtime, since another may keep the weights that it first saw."""
    config = task.config
    settings = config.eval.model_copy(update={"runtime": backend.own_runtime})
    return Evaluator(Embedder(task.model, backend, settings, config.data, planner), settings, config.model.grow_frames)


def _require_possible(config: TrainConfig, backend: Backend) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(config.log, package):
            require(package, f"log.{package}")
    require_shardable(config, backend)
    if config.ipu and config.ipu.synthetic_data:
        raise ConfigError("With ipu.synthetic_data the device sends back no loss. Use it with `freezeframe bench`.")


def _run(
    config: TrainConfig,
    folder: RunFolder,
    backend: Backend,
    resume: bool,
    callbacks: Sequence[Callback],
    like: RunFolder | None,
) -> dict[str, Any]:
    deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
    distributed = backend.distributed
    batch_layout(config.train, backend)  # This refuses what it can before any data is read.
    if like is not None and not distributed.is_main:
        like.fetch()
    earlier = folder if resume and folder.steps() else like  # A run that has decided what this one would.
    config = as_decided_in(earlier, config) if earlier else config
    saved = checkpoint_to_resume(config, folder) if resume else None
    if len(set(distributed.all_gather_object(saved and saved.state.step))) > 1:
        raise TrainingError(
            f"The processes found different checkpoints in {folder.name}. Is another job writing there?"
        )
    config = saved.completed(config) if saved else with_commits(config)
    split_version = saved.split_version if saved else SPLIT_VERSION
    run_data = open_run_data(config, distributed, folder, saved)
    if not earlier:
        config = with_sizes(config, len(run_data.splits.train), distributed.world_size)
        config = without_impossible_focus(config, run_data.splits.train)
    layout = batch_layout(config.train, backend)
    layout = resumed_layout(layout, saved, config, folder.name) if saved else layout
    _check_sizes(config, layout, run_data.splits)
    optimizer_format = learner_type(config.train, backend).optimizer_format
    identity = RunIdentity.of(run_data.splits, optimizer_format, layout, split_version)
    identity = identity._replace(extras=_check_extras(config, run_data.splits.train))
    state = saved.state if saved else TrainState()
    if saved:
        saved.require_identity(identity, folder, layout)
        logger.info(f"Resuming after step {state.step}.")
    task = build_task(config, layout, run_data.splits.train, saved.model if saved else None)
    require_fit(task, backend)
    for catalogue in run_data.named_for_scoring():
        LeftOut.before_reading(catalogue, config.data.strict, config.eval.max_skipped)
    if config.eval.bank is not None:  # It is not needed until the end, when a mistake would cost far more.
        open_bank(config.eval.bank, run_data.splits.test or run_data.splits.val)
    # A teacher and stores may take hours, so they come after all that can be refused without them.
    teacher = _teacher(task, backend, run_data.splits, earlier)
    run_data = from_stores(task, run_data, distributed, is_resumed=saved is not None)
    splits = run_data.splits
    data = TrainingData(task, backend, splits.train, teacher=teacher)
    _check_inputs(task, data.clips, is_resumed=saved is not None)
    start = Start.load(earlier.start) if earlier else Start()
    if not earlier:
        data, start.cross_validation = _with_choices_made(data, teacher)
        task, config = data.task, data.task.config
    if config.data.cached_frames == "auto":  # It is recorded, since a resumed run may have other epochs.
        config = changed(config, data={"cached_frames": cached_frame_count(data)})
    weights = place_weights(task, backend)

    with closing(_evaluator(task, backend, data.planner)) as evaluator:
        for catalogue in filter(None, (splits.val, splits.test)):
            evaluator.require_usable(catalogue)
        for catalogue in run_data.named_for_scoring():
            evaluator.require_readable(catalogue)
        _log_setup(task, backend, splits, data.schedule)
        evaluator.compile()  # What cannot compile should fail now, not after an epoch.
        frozen = FrozenCache(data)
        if not earlier:
            with nullcontext() if splits.test else frozen.in_use():  # A test set's outputs would only take up room.
                score_start(start, evaluator.embedder, config, splits)
        _prepare(data, evaluator.embedder, config, folder, is_resumed=saved is not None)
        with ExitStack() as stack:
            phases = data.schedule.phases(state.step, task.shape.frames)
            learner = make_learner(
                task, backend, phases[0].frames if phases else None, saved.learner_state if saved else None
            )
            stack.callback(learner.close)
            del saved  # It holds a second copy of the optimizer's state.
            mixup = f", with mixup of {config.train.mixup.modality}" if config.train.mixup else ""
            logger.info(
                f"Batch: {layout.samples_per_step} clips a step in {learner.precision}{mixup}; "
                f"the loss sees {task.negatives} negatives for each"
                + (", and each clip also the batch's hard negatives" if task.shape.has_negatives else "")
            )
            if distributed.is_main:  # Only now, with every setting known to work, is anything in the folder replaced.
                folder.begin(config, state.step == 0, torchrun_launch(), task.model.bases)
                run_data.record(folder)
                start.save(folder.start)
                if teacher is not None and (state.step == 0 or folder is not earlier):
                    teacher.save(folder.teacher)
                if data.neighbours is not None:
                    write_neighbours(folder.neighbours, data.neighbours)
                callbacks = [*open_loggers(config, folder, state.step, stack), *callbacks]
                folder.publish()
            checkpointer = stack.enter_context(closing(Checkpointer(config, folder, task.model, identity, weights)))
            stack.enter_context(caching_frames(data))
            stack.callback(frozen.clear)
            stack.enter_context(frozen.in_use())
            Trainer(data, learner, evaluator, splits.val, checkpointer, state, callbacks).fit(deadline)
        summary = {
            "output": folder.name,
            "steps": state.step,
            "planned_steps": data.schedule.last_step,
            "best_step": state.best_step,
            "precision": learner.precision,
            **learner.overflow_metrics(),
            "products": learner.matmul_library,
            "model_labelled": int(splits.train.is_model_labelled.sum()),
            "skipped": [{"path": splits.train.path(int(video)), "reason": why} for video, why in state.skipped.items()],
        }
        return score_best_model(task, weights, folder, run_data, evaluator, start, summary)


def _teacher(task: Task, backend: Backend, splits: Splits, earlier: RunFolder | None) -> Teacher | None:
    distill = task.config.loss.distill
    if distill is None:
        return None
    if earlier is not None:
        return Teacher.load(earlier.teacher)
    return ask_teacher(distill.teacher, task.config, backend, splits, task.model.architecture.embed_dim)


def _with_choices_made(data: TrainingData, teacher: Teacher | None) -> tuple[TrainingData, dict[str, Any] | None]:
    """Decides what is still `auto`. Returns the data of the task that results, and any cross-validation's record."""
    task, backend, train = data.task, data.backend, data.clips.catalogue
    if not has_auto(task.config):
        return data, None
    choice = Choice(Candidate(task.config.train.lr, task.model.network.video.focuses), None)
    if isinstance(data.clips.video, StoredVideo) and isinstance(data.clips.text, StoredText):
        choice = cross_validate(task, backend, data.planner, train, teacher)
    keeps_start = bool(choice.record and choice.record["kept_the_start"])
    config = with_choice(task.config, task.model, *choice.candidate, keeps_start)
    task = build_task(config, task.layout, train, task.model)
    return TrainingData(task, backend, train, planner=data.planner, teacher=teacher), choice.record


def _check_sizes(config: TrainConfig, layout: BatchLayout, splits: Splits) -> None:
    calls_per_epoch(config.train, layout, len(splits.train))
    if config.train.mine_negatives and (videos := len(splits.train)) > limits.MINED_VIDEOS:
        raise ConfigError(
            f"train.mine_negatives compares all pairs, of at most {limits.MINED_VIDEOS:,} videos, not {videos:,}."
        )
    train = config.train
    validates_once = train.epochs is not None and train.epochs <= train.validate_every and not train.validate_first
    if splits.val is not None and not validates_once and len(splits.val) < _MIN_RELIABLE_VAL_VIDEOS:
        logger.warning(
            f"only {len(splits.val)} videos validate, so luck will choose the best model. "
            "Raise data.holdout, or set it to 0."
        )


def _check_extras(config: TrainConfig, train: Catalogue) -> Mapping[str, int]:
    """Refuses data that lacks what the loss needs, before any store is filled. Returns the checksums of the rest."""
    will_fill = config.data.store is not None and not all(isinstance(source, Store) for source in train.sources)
    tables = [*config.preprocess.extractors] or ["vision", "text", "audio"]
    return Extras(needs_of(config.loss.kind, config.loss.options), train, tables if will_fill else ()).checksums()


def _prepare(data: TrainingData, embedder: Embedder, config: TrainConfig, folder: RunFolder, is_resumed: bool) -> None:
    """Does what needs the starting model. A resumed run has the results in its weights and its folder."""
    train, catalogue = config.train, data.clips.catalogue
    if is_resumed:
        data.neighbours = read_neighbours(folder.neighbours) if train.mine_negatives else None
        return
    embedder = embedder.for_training_clips(catalogue)
    start_heads(embedder, catalogue, config)
    if train.mine_negatives:
        data.neighbours = mine_neighbours(embedder, catalogue, train.mine_negatives)


def _check_inputs(task: Task, clips: ClipDataset, is_resumed: bool) -> None:
    config = task.config
    if task.model.architecture.audio and not (clips.audio and clips.audio.stored):
        fix = "Take audio out of preprocess.extractors." if config.data.store else "Set data.store=auto."
        raise ConfigError(f"A model with audio trains from a store of its own audio features. {fix}")
    if isinstance(clips.video, StoredVideo) and config.train.drop_patches:
        logger.warning("train.drop_patches has no effect on stored features.")
    if isinstance(clips.video, StoredVideo) and config.data.augment != Augment() and not is_resumed:
        logger.warning("train does not read data.augment, because stored features cannot be cropped or flipped.")
    if not clips.catalogue.in_files.any():
        if isinstance(config.data.cached_frames, int) and config.data.store != "auto" and not is_resumed:
            logger.warning("train does not read data.cached_frames, because it draws from all that its store holds.")
        for key in config.data.decoding_shortcuts():
            logger.warning(f"train does not read data.{key}, because it decodes no files for its training clips.")


def _describe_size(catalogue: Catalogue) -> str:
    clips = f"{len(catalogue):,} segments of {len(catalogue.files[0]):,} videos"
    bare = int((~catalogue.is_captioned).sum())
    captions = f"{len(catalogue.captions) - bare:,} captions" + (f", and {bare:,} videos with none" if bare else "")
    return f"{clips if len(catalogue.files[0]) < len(catalogue) else f'{len(catalogue):,} videos'}, {captions}"


def _log_setup(task: Task, backend: Backend, splits: Splits, schedule: Schedule) -> None:
    logger.info(f"Back end: {backend.summary()}")
    logger.info(f"Model: {task.describe_model()}")
    for role, catalogue in (("Training", splits.train), ("Validation", splits.val), ("Test", splits.test)):
        if catalogue:
            logger.info(f"{role}: {catalogue.name}, {_describe_size(catalogue)}")
    logger.info(f"Steps: {schedule.last_step:,}, {schedule.steps_per_epoch:,} an epoch")
