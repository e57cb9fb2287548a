"""The training loop, which is the same on every back end."""

from __future__ import annotations

import math
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from freezeframe.backends.base import Learner
from freezeframe.backends.distributed import DistributedContext
from freezeframe.batch import FlatBatch
from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import DataError, DeviceError, FreezeframeError, TrainingError, some_of
from freezeframe.core.host import Interrupted, deferred_signals
from freezeframe.core.seeding import seed_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import errors_in
from freezeframe.datasets.errors import DEFAULT_MAX_SKIPPED, SkippedClips
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.training.callbacks import Callback
from freezeframe.training.checkpoints import Checkpointer, TrainState
from freezeframe.training.task import Phase, Schedule, Task, TrainingData


class Status(NamedTuple):
    """Why a run should end now, if any of its processes has a reason."""

    signal: int  # The number of a stop signal, or 0.
    stop_requested: bool  # By a callback or by `train.max_minutes`.


@dataclass
class Trainer:
    task: Task
    data: TrainingData
    val: Catalogue | None
    schedule: Schedule
    learner: Learner
    distributed: DistributedContext
    evaluator: Evaluator
    checkpointer: Checkpointer
    state: TrainState
    callbacks: Sequence[Callback]
    deadline: float  # On the clock of `time.monotonic`.

    def __post_init__(self) -> None:
        self._settings = self.task.job.train
        self._meter = Meter()
        self._stop_requested = False
        self._has_unsaved_step = False
        data, train = self.task.job.data, self.data.clips.catalogue
        max_skipped = DEFAULT_MAX_SKIPPED if data.max_skipped is None else data.max_skipped
        self._skipped = SkippedClips(train, data.strict, max_skipped)
        self._skipped.errors.update(self.state.still_skipped(train))
        self._skipped_in_val = SkippedClips(self.val, data.strict, max_skipped) if self.val else None

    def fit(self) -> None:
        self._notify("on_train_start")
        try:
            if self._validation_is_pending():
                self._validate(scheduled=True)
            for phase in self.schedule.phases(self.step, self.task.shape.frames):
                if not (self._stop_requested or self._stops_early()):
                    self._fit_phase(phase)
            if self.state.validated_at != self.step:  # For example, it was resumed with a limit that it had passed.
                self._validate(scheduled=False)
                self._checkpoint()
        except (DataError, DeviceError) as error:
            self._checkpoint_after(error)
            raise
        if self._stops_early():
            monitor, patience = self._settings.monitor, self._settings.patience
            logger.info(f"Stopped early: {monitor} has not improved in {patience} validation(s).")
        self._notify("on_train_end")

    def _fit_phase(self, phase: Phase) -> None:
        loader = self.data.batches(phase, self.schedule.steps_per_epoch, self.task.job.data.workers)
        bar = ProgressBar("step", self.schedule.last_step, phase.steps.start)
        with loader as batches, deferred_signals(self.distributed.can_communicate) as stop, bar:
            for batch in self._meter.timed(batches):
                losses = self._train_step(batch)
                status = self._sync_step(stop.signal, batch, losses)
                bar.advance(self.task.layout.steps_per_call, self._meter.describe())
                scheduled = self._validation_is_due()
                is_last = self.step >= self.schedule.last_step or status.stop_requested
                saving = scheduled or is_last or status.signal or self._reached(self._settings.checkpoint_every)
                if saving or self._reached(self.task.job.log.every):
                    self._log_training()
                if scheduled or is_last:
                    self._validate(scheduled)
                if saving:
                    self._checkpoint()
                    # A signal or a request may have come meanwhile.
                    status = self._agree(self.distributed.all_gather_object(self._own_status(stop.signal)))
                if status.signal:
                    raise Interrupted(status.signal, f"Stopped after step {self.step}. Carry on with --resume.")
                if status.stop_requested or self._stops_early():
                    return

    def _train_step(self, batch: FlatBatch) -> dict[str, float]:
        catalogue = self.data.clips.catalogue
        for video, error in errors_in(batch, catalogue).items():  # `data.strict` must stop the run before the step.
            self._skipped.add(video, error)
        if (batch["video_id"] < 0).any():
            raise DataError(f"Hardly any clip of {catalogue.name} can be read. See why with `freezeframe check`.")
        self._has_unsaved_step = False  # If the step fails, it leaves weights that must not be saved.
        seed = seed_for("dropout", self.task.job.seed, self.step)
        losses = self.learner.train(batch, seed, self.schedule.lr_factor(self.step))
        if not math.isfinite(losses["loss"]):
            raise TrainingError(
                f"The loss or its gradient is not finite at step {self.step + 1}, on "
                f"{some_of(map(catalogue.path, batch['video_id'].tolist()), 64)}. Nothing of this step "
                "was saved. Lower train.lr, or train in 32 bits."
            )
        self.state.step += self.task.layout.steps_per_call
        self._has_unsaved_step = True
        self._notify("on_step_end", dict(losses))
        return losses

    def _sync_step(self, signal: int, batch: FlatBatch, losses: dict[str, float]) -> Status:
        """A step's one exchange between processes: their status, unreadable clips and losses."""
        errors = errors_in(batch, self.data.clips.catalogue)
        readable_again = self._skipped.errors.keys() & set(batch["video_id"].tolist())
        gathered = self.distributed.all_gather_object((self._own_status(signal), errors, readable_again, losses))
        statuses, all_errors, all_readable_again, all_losses = zip(*gathered)
        for video in set().union(*all_readable_again):
            self._skipped.errors.pop(video, None)
        for rank_errors in all_errors:
            for video, error in rank_errors.items():
                self._skipped.add(video, error)
        self._meter.add(_mean_losses(all_losses), self.task.layout.samples_per_call)
        return self._agree(statuses)

    def _own_status(self, signal: int) -> Status:
        return Status(signal, self._stop_requested or time.monotonic() > self.deadline)

    def _agree(self, statuses: Sequence[Status]) -> Status:
        self._stop_requested = any(status.stop_requested for status in statuses)
        return Status(max(status.signal for status in statuses), self._stop_requested)

    def _reached(self, period: int) -> bool:
        """Whether the last call reached or crossed a multiple of `period` steps."""
        return self.step % period < self.task.layout.steps_per_call

    def _validation_is_due(self) -> bool:
        return self._reached(self.schedule.steps_per_epoch * self._settings.validate_every)

    def _validation_is_pending(self) -> bool:
        """Whether one must come before the first step. An error may have stopped the run between the two."""
        if self.step == 0:
            return self._settings.validate_first
        return self.state.validated_at != self.step and self._validation_is_due()

    def _stops_early(self) -> bool:
        return self.state.without_gain >= (self._settings.patience or math.inf)

    def _validate(self, scheduled: bool) -> None:
        """Also saves the best model, which without a validation set is the latest."""
        if self.val is None or self._skipped_in_val is None:
            self.learner.sync()
            self.state.validated_at = self.state.best_step = self.step
            self.checkpointer.save_best(self.step, {})
            return
        self.learner.pause()
        scores = self.evaluator.validate(self.val, self._skipped_in_val)
        metrics = {f"val/{name}": value for name, value in scores.items()}
        self._log(metrics)
        monitor = self._settings.monitor
        is_best = self.state.record_validation(scores[monitor], monitor, scheduled)
        if is_best:
            self.checkpointer.save_best(self.step, {f"val/{monitor}": scores[monitor]})
        recalls = "  ".join(f"R@{k} {scores[f't2v/R{k}']:.1f}" for k in (1, 5, 10))
        logger.info(f"epoch {self.epoch:g}, step {self.step}: {recalls}{'  (best)' if is_best else ''}")
        self._notify("on_validation_end", metrics)

    def _checkpoint(self) -> None:
        self.learner.sync()
        self.state.record_skipped(self._skipped.errors)
        path = self.checkpointer.save(self.state, self.learner.state())
        self._has_unsaved_step = False
        self._notify("on_checkpoint", path)

    def _checkpoint_after(self, error: FreezeframeError) -> None:
        """A single process keeps its progress. Several cannot, because the others may not have met the error."""
        if self._has_unsaved_step and self.distributed.world_size == 1:
            with suppress(FreezeframeError):
                self._checkpoint()
                error.args = (f"{error} Step {self.step} is saved: carry on with --resume.",)

    def _log_training(self) -> None:
        lr_factor = self.schedule.lr_factor(self.step - self.task.layout.steps_per_call)
        self._log({**self._meter.averages(), "lr": self._settings.lr * lr_factor})
        self._meter.reset()

    def _log(self, metrics: Mapping[str, float]) -> None:
        self._notify("on_log", {"epoch": self.epoch, **metrics})

    def _notify(self, hook: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    # The rest is what callbacks may use.

    @property
    def step(self) -> int:
        """The weight updates so far, including those before the run was resumed."""
        return self.state.step

    @property
    def epoch(self) -> float:
        return round(self.step / self.schedule.steps_per_epoch, 4)

    @property
    def is_main(self) -> bool:
        """Under DDP or poprun every process runs its own callbacks, and this is true in the one that writes."""
        return self.distributed.is_main

    @property
    def network(self) -> DualEncoder:
        """With its latest weights. On IPUs, asking for it copies them from the device."""
        self.learner.sync()
        return self.task.model.network

    def request_stop(self) -> None:
        """Validates, saves and ends the run. One process may ask for all, except under poprun, where all must."""
        self._stop_requested = True


class Meter:
    """Losses, throughput and the wait for data since the last `reset`. Validating and saving are not timed."""

    def __init__(self) -> None:
        self._arrival = 0.0
        self.reset()

    def reset(self) -> None:
        self._losses: list[Mapping[str, float]] = []
        self._clips = 0
        self._seconds_waiting = self._seconds_training = 0.0

    def timed(self, batches: Iterable[FlatBatch]) -> Iterator[FlatBatch]:
        request = time.perf_counter()
        for batch in batches:
            self._arrival = time.perf_counter()
            self._seconds_waiting += self._arrival - request
            yield batch
            request = time.perf_counter()

    def add(self, losses: Mapping[str, float], clips: int) -> None:
        self._seconds_training += time.perf_counter() - self._arrival
        self._losses.append(losses)
        self._clips += clips

    def averages(self) -> dict[str, float]:
        seconds = self._seconds_waiting + self._seconds_training
        speed = {
            "clips_per_second": round(self._clips / seconds, 3),
            "data_wait": round(self._seconds_waiting / seconds, 4),
        }
        return {**_mean_losses(self._losses), **speed}

    def describe(self) -> str:
        template = "loss {loss:.3f}  {clips_per_second:.1f} clips/s  {data_wait:.0%} waiting for data"
        return template.format_map(self.averages())


def _mean_losses(losses: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(each[name] for each in losses) for name in losses[0]}
