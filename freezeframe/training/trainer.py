"""The training loop, which is the same on every back end."""

from __future__ import annotations

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

from freezeframe.batch import FlatBatch
from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import DataError, DeviceError, FreezeframeError, RemoteError, TrainingError, some_of
from freezeframe.core.seeding import seed_for
from freezeframe.core.signals import Interrupted, deferred_signals
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import errors_in, require_readable
from freezeframe.datasets.errors import DEFAULT_MAX_SKIPPED, SkippedClips
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.training.callbacks import Callback, Run, watches_steps
from freezeframe.training.checkpoints import Checkpointer, TrainState
from freezeframe.training.data import TrainingData
from freezeframe.training.learners import is_sharded
from freezeframe.training.learners.base import Learner, PendingLosses
from freezeframe.training.meter import Meter, mean_losses
from freezeframe.training.schedule import Phase
from freezeframe.training.self_check import SelfCheck


class Status(NamedTuple):
    """Why a run should end now, if any of its processes has a reason."""

    signal: int  # The number of a stop signal, or 0.
    stop_requested: bool  # By a callback or by `train.max_minutes`.


class _Call(NamedTuple):
    """A call of the learner whose losses have not been read yet."""

    first_step: int
    videos: list[int]
    losses: PendingLosses


@dataclass
class Trainer(Run):
    data: TrainingData
    learner: Learner
    evaluator: Evaluator
    val: Catalogue | None
    checkpointer: Checkpointer
    state: TrainState
    callbacks: Sequence[Callback]

    def __post_init__(self) -> None:
        self.task, self.schedule, self.distributed = self.data.task, self.data.schedule, self.data.backend.distributed
        self._settings = self.task.config.train
        self._self_check: SelfCheck | None = None  # Until it has passed.
        backend = self.data.backend
        # The check needs a whole copy of the network.
        if self._settings.self_check and backend.name != "cpu" and not is_sharded(self._settings, backend):
            self._self_check = SelfCheck(self.task, self.learner, self.evaluator.embedder, is_resumed=self.step > 0)
        self._meter = Meter()
        self._unread: deque[_Call] = deque()
        self._has_step_callback = any(map(watches_steps, self.callbacks))
        self._stop_requested = False
        self._has_unsaved_step = False
        data, train = self.task.config.data, self.data.clips.catalogue
        max_skipped = DEFAULT_MAX_SKIPPED if data.max_skipped is None else data.max_skipped
        self._skipped = SkippedClips(train, data.strict, max_skipped)
        self._skipped.errors.update(self.state.still_skipped(train))
        self._skipped_in_val = SkippedClips(self.val, data.strict, None) if self.val else None

    def fit(self, deadline: float) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self._deadline = deadline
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
        except (DataError, DeviceError, RemoteError) as error:
            self._checkpoint_after(error)
            raise
        if self._stops_early():
            monitor, patience = self._settings.monitor, self._settings.patience
            logger.info(f"Stopped early: {monitor} has not improved in {patience} validation(s).")
        if undone := self.learner.overflow_metrics().get("steps_undone"):
            logger.warning(f"overflows in float16 undid {undone} of the run's {self.step} steps.")
        self._notify("on_train_end")

    def _fit_phase(self, phase: Phase) -> None:
        loader = self.data.batches(phase, self.task.config.data.workers)
        bar = ProgressBar("step", self.schedule.last_step, phase.steps.start)
        with loader as batches, deferred_signals() as stop, bar:
            for batch in self._meter.timed(batches):
                self._train_step(batch)
                status = self._sync_step(stop.signal, batch)
                bar.advance(self.task.layout.steps_per_call, self._meter.describe())
                scheduled = self._validation_is_due()
                is_last = self.step >= self.schedule.last_step or status.stop_requested
                saving = scheduled or is_last or status.signal or self._reached(self._settings.checkpoint_every)
                if saving or self._reached(self.task.config.log.every):
                    self._log_training()
                if scheduled or is_last:
                    self._validate(scheduled)
                if saving:
                    self._checkpoint()
                    # A signal or a request may have come meanwhile.
                    status, _ = self._agree(stop.signal)
                if status.signal:
                    raise Interrupted(status.signal, f"Stopped after step {self.step}. Carry on with --resume.")
                if status.stop_requested or self._stops_early():
                    return

    def _train_step(self, batch: FlatBatch) -> None:
        catalogue = self.data.clips.catalogue
        for video, error in errors_in(batch, catalogue).items():  # `data.strict` must stop the run before the step.
            self._skipped.add(video, error)
        require_readable(batch, catalogue)
        self._has_unsaved_step = False  # If the step fails, it leaves weights that must not be saved.
        seed = seed_for("dropout", self.task.config.seed, self.step)
        losses = self._train_checked(batch, seed, self.schedule.lr_factor(self.step))
        self._unread.append(_Call(self.step + 1, batch["video_id"].tolist(), losses))
        # A GPU would stand idle while the host prepared its next step, if the host had waited for this one.
        self._read_losses(wait=self._has_step_callback)
        self.state.step += self.task.layout.steps_per_call
        self._has_unsaved_step = True
        if self._has_step_callback and losses.wait():
            self._notify("on_step_end", losses.wait())

    def _train_checked(self, batch: FlatBatch, seed: int, lr_factor: float) -> PendingLosses:
        if self._self_check is None:
            return self.learner.train(batch, seed, lr_factor)
        with self._meter.paused():
            self._self_check.before_call(batch)
        losses = self.learner.train(batch, seed, lr_factor)
        losses.wait()
        is_last = self.step + self.task.layout.steps_per_call >= self.schedule.last_step
        with self._meter.paused():
            if self._self_check.after_call(batch, lr_factor, is_last):
                self._self_check = None
        return losses

    def _read_losses(self, wait: bool) -> None:
        """Checks those that the device has finished, or with `wait` all of them. Nothing is saved before that."""
        while self._unread and (wait or self._unread[0].losses.are_ready()):
            call = self._unread.popleft()
            losses = call.losses.wait()
            if not losses:  # The learner has undone that call, and said so.
                continue
            if not math.isfinite(losses["loss"]):
                raise TrainingError(
                    f"The loss or its gradient is not finite at step {call.first_step}, on "
                    f"{some_of(map(self.data.clips.catalogue.path, call.videos), 64)}. Nothing of this step "
                    "was saved. Lower train.lr, or train in 32 bits."
                )
            self._meter.add_losses(losses)

    def _sync_step(self, signal: int, batch: FlatBatch) -> Status:
        """A step's exchange between processes. It is three integers, unless the set of bad clips has changed."""
        errors = errors_in(batch, self.data.clips.catalogue)
        readable_again = self._skipped.errors.keys() & set(batch["video_id"].tolist())
        status, any_has_errors = self._agree(signal, has_decode_errors=bool(errors or readable_again))
        if any_has_errors:
            all_errors, all_readable_again = zip(*self.distributed.all_gather_object((errors, readable_again)))
            for video in set().union(*all_readable_again):
                self._skipped.errors.pop(video, None)
            for rank_errors in all_errors:
                for video, error in rank_errors.items():
                    self._skipped.add(video, error)
        self._meter.count_training(self.task.layout.samples_per_call)
        return status

    def _agree(self, signal: int, has_decode_errors: bool = False) -> tuple[Status, bool]:
        """The status of all processes, and whether any of them has met a bad clip, or one that is readable again."""
        wants_to_stop = self._stop_requested or time.monotonic() > self._deadline
        own = [signal, int(wants_to_stop), int(has_decode_errors)]
        signal, stop_requested, any_has_errors = self.distributed.all_reduce_max(own)
        self._stop_requested = bool(stop_requested)
        return Status(signal, self._stop_requested), bool(any_has_errors)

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
        self._read_losses(wait=True)
        self.learner.sync()
        self.state.record_skipped(self._skipped.errors)
        path = self.checkpointer.save(self.state, self.learner.state_dict())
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
        self._read_losses(wait=True)
        self._meter.count_training()
        losses = mean_losses(self.distributed.all_gather_object(self._meter.losses()))
        overflows = self.learner.overflow_metrics()
        self._log({**losses, **self._meter.speed(), "lr": self._settings.lr * lr_factor, **overflows})
        self._meter.reset()

    def _log(self, metrics: Mapping[str, float]) -> None:
        self._notify("on_log", {"epoch": self.epoch, **metrics})

    def _notify(self, hook: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def epoch(self) -> float:
        return round(self.step / self.schedule.steps_per_epoch, 4)

    @property
    def is_main(self) -> bool:
        return self.distributed.is_main

    @property
    def network(self) -> DualEncoder:
        self.learner.sync()
        return self.task.model.network

    def request_stop(self) -> None:
        self._stop_requested = True
