"""The training loop, the same on every back end."""

from __future__ import annotations

import math
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from freezeframe.backends.base import Backend, Learner
from freezeframe.core.console import ProgressBar, logger
from freezeframe.core.errors import DataError, DeviceError, FreezeframeError, MediaErrorKind, TrainingError, some_of
from freezeframe.core.host import Interrupted, deferred_signals
from freezeframe.core.seeding import seed_for
from freezeframe.datasets.clips import Batch, TrainingClips
from freezeframe.datasets.errors import DEFAULT_MAX_SKIPPED, SkippedClips, errors_in
from freezeframe.datasets.loader import worker_count
from freezeframe.datasets.splits import Splits
from freezeframe.evaluation.scoring import score
from freezeframe.inference.embedder import Embedder
from freezeframe.models.dual_encoder import Model
from freezeframe.training import preparation
from freezeframe.training.checkpoints import Checkpoint, save_checkpoint
from freezeframe.training.logs import Meter, MetricLog
from freezeframe.training.progress import Progress
from freezeframe.training.resuming import fixed_settings
from freezeframe.training.run_folder import RunFolder
from freezeframe.training.saving import ModelSaver
from freezeframe.training.schedule import Schedule
from freezeframe.training.settings import Job


@dataclass
class Loop:
    job: Job
    folder: RunFolder
    splits: Splits
    schedule: Schedule
    backend: Backend
    model: Model
    learner: Learner
    embedder: Embedder
    clips: TrainingClips
    log: MetricLog | None  # Only a team's writer has this and the next.
    saver: ModelSaver | None
    progress: Progress
    identity: dict[str, Any]

    def __post_init__(self) -> None:
        data = self.job.data
        self.arithmetic = self.backend.arithmetic(self.job.train)
        self.meter, self.deadline = Meter(), math.inf
        most = DEFAULT_MAX_SKIPPED if data.max_skipped is None else data.max_skipped
        self.skipped = SkippedClips(self.splits.train, data.strict, most)
        self.skipped.errors.update(self.progress.still_skipped(self.splits.train))
        self.saved_at, self.in_a_step = self.progress.step, False
        self.skipped_in_val = SkippedClips(self.splits.val, data.strict, most) if self.splits.val else None

    def run(self, deadline: float) -> None:
        """`deadline` is on `time.monotonic`'s clock."""
        self.deadline = deadline
        try:
            self.run_phases()
        except (DataError, DeviceError) as error:
            # Saving takes every process of a team, and the others may not have met the fault.
            if self.backend.distributed.world_size == 1 and self.progress.step > self.saved_at and not self.in_a_step:
                with suppress(FreezeframeError):
                    self.checkpoint()
                    error.args = (f"{error} Step {self.progress.step} is saved: carry on with --resume.",)
            raise

    def run_phases(self) -> None:
        job, progress, settings = self.job, self.progress, self.job.train
        owed = progress.validated_at != progress.step and self.validation_is_due()
        if owed if progress.step else settings.validate_first:
            self.validate(scheduled=True)
        frames = preparation.training_shape(self.model, job).frames
        for count, steps in [] if self.out_of_patience() else self.schedule.phases(progress.step, frames):
            if not self.run_phase(count, steps):
                break
        if self.out_of_patience():
            logger.info(f"Stopped early: {settings.monitor} has not improved in {settings.patience} validation(s).")
        if progress.validated_at != progress.step:  # Resumed with a limit that it had already passed.
            self.validate(scheduled=False)

    def run_phase(self, frames: int, steps: range) -> bool:
        """Says whether the run goes on."""
        job, progress, settings, distributed = self.job, self.progress, self.job.train, self.backend.distributed
        draws = preparation.draws(frames, job, self.splits.train, self.backend, self.schedule.steps_per_epoch, steps)
        loader = self.backend.training_batches(self.clips, draws, settings, worker_count(job.data.workers))
        bar = ProgressBar("step", self.schedule.last_step, steps.start)
        with loader as batches, deferred_signals(distributed.can_communicate) as stop, bar:
            for batch in self.meter.timed(batches):
                self.train_on(batch)
                bar.advance(self.arithmetic.steps_per_call, self.meter.note())
                signal, late = self.confer(batch, stop.signal)
                scheduled = self.validation_is_due()
                ending = progress.step >= self.schedule.last_step or late
                saving = scheduled or ending or signal or self.passed(settings.checkpoint_every)
                if saving or self.passed(job.log.every):
                    self.write_training_row()
                if scheduled or ending:
                    self.validate(scheduled)
                if saving:
                    self.checkpoint()
                    signal = max(distributed.all_gather_object(stop.signal))  # One may have come during the validation.
                if signal:
                    raise Interrupted(signal, f"Stopped after step {progress.step}. Carry on with --resume.")
                if ending or self.out_of_patience():
                    return False
        return True

    def confer(self, batch: Batch, signal: int) -> tuple[int, bool]:
        """Notes every process's bad clips, and gives a signal that any has had and whether any is out of time."""
        mended = self.skipped.errors.keys() & set(batch["video_id"].tolist())
        errors = list(errors_in(batch, self.splits.train))
        news = self.backend.distributed.all_gather_object((errors, mended, signal, time.monotonic() > self.deadline))
        faults, read_again, signals, late = zip(*news)
        for video in set(chain(*read_again)):
            self.skipped.errors.pop(video, None)
        for video, error in chain(*faults):
            self.skipped.add(video, error)
        return max(signals), any(late)

    def passed(self, period: int) -> bool:
        """Whether the last call reached or crossed a multiple of `period` steps."""
        return self.progress.step % period < self.arithmetic.steps_per_call

    def validation_is_due(self) -> bool:
        return self.passed(self.schedule.steps_per_epoch * self.job.train.validate_every)

    def out_of_patience(self) -> bool:
        return self.progress.without_gain >= (self.job.train.patience or math.inf)

    def train_on(self, batch: Batch) -> None:
        step, catalogue = self.progress.step, self.splits.train
        for video, error in errors_in(batch, catalogue):  # Strict mode must not wait for the step.
            self.skipped.add(video, error)
        if (batch["video_id"] < 0).any():
            raise self.clips.unreadable_error()
        if "waveform" in batch:
            for row in batch["samples"].nonzero().flatten().tolist():
                batch["sound"][row] = self.embedder.videos.hear(batch["waveform"][row, : batch["samples"][row]])
        self.in_a_step = True
        loss = self.learner.train(batch, seed_for("dropout", self.job.seed, step), self.schedule.rate(step))
        if not math.isfinite(loss):
            raise TrainingError(
                f"The loss or its gradient is not finite at step {step + 1}, on "
                f"{some_of(map(catalogue.path, batch['video_id'].tolist()), 64)}. Nothing of this step "
                "was saved. Lower train.lr, or train in 32 bits (train.precision, ipu.weights)."
            )
        self.progress.step += self.arithmetic.steps_per_call
        self.in_a_step = False
        # Even with gathered negatives, each process has the reranker's loss of its own rows.
        self.meter.add(statistics.mean(self.backend.distributed.all_gather_object(loss)), self.arithmetic.rows_per_call)

    def position(self) -> dict[str, Any]:
        return {
            "step": self.progress.step,
            "epoch": round(self.progress.step / self.schedule.steps_per_epoch, 4),
        }

    def write_row(self, values: dict[str, float]) -> None:
        if self.log is not None:
            self.log.write({**self.position(), **values})

    def write_training_row(self) -> None:
        rate = self.schedule.rate(self.progress.step - self.arithmetic.steps_per_call)
        self.write_row({**self.meter.reading(), "lr": self.job.train.lr * rate})
        self.meter.reset()

    def validate(self, scheduled: bool) -> None:
        """Also keeps the best model; without a validation set, that is the latest."""
        progress, monitor = self.progress, self.job.train.monitor
        if self.splits.val is None or self.skipped_in_val is None:
            self.learner.sync()
            progress.validated_at = progress.best_step = progress.step
            self.save_best({})
            return
        self.learner.pause()
        settings = self.job.eval.model_copy(update={"time_order": False, "rescore": "none"})
        results = score(self.embedder, self.splits.val, settings, {}, self.skipped_in_val).results
        self.require_same_clips_on_every_instance(self.skipped_in_val)
        self.embedder.pause()
        metrics = {f"val/{way}/{name}": value for way in ("t2v", "v2t") for name, value in results[way].items()}
        for name, value in results.get("first_stage", {}).get("t2v", {}).items():
            metrics[f"val/first_stage/t2v/{name}"] = value
        for row in results.get("sweep", []):
            values = {
                **{f"t2v/{name}": v for name, v in row["t2v"].items()},
                "clips_per_second": row["clips_per_second"],
            }
            metrics.update({f"val/sweep/{row['frames']}x{row['size']}/{name}": v for name, v in values.items()})
        self.write_row(metrics)
        best = progress.judge(results, monitor, scheduled)
        if best:
            self.save_best({f"val/{monitor}": metrics[f"val/{monitor}"]})
        recalls = "  ".join(f"R@{k} {results['t2v'][f'R{k}']:.1f}" for k in (1, 5, 10))
        logger.info(f"epoch {self.position()['epoch']:g}, step {progress.step}: {recalls}{'  (best)' if best else ''}")

    def require_same_clips_on_every_instance(self, skipped: SkippedClips) -> None:
        """poprun's instances each validate alone, and a decoder may fail on just one of them."""
        if self.backend.distributed.can_communicate:
            return
        for error in skipped.errors.values():
            if error.kind in (MediaErrorKind.TIMED_OUT, MediaErrorKind.CRASHED):
                raise TrainingError(
                    f"{error}. Other instances may have scored it, and would then disagree on the best model. "
                    "Remove it or raise data.deadline, and resume."
                )

    def save_best(self, notes: dict[str, float]) -> None:
        self.backend.distributed.write(
            lambda: self.saver.save(self.folder.model, self.progress.step, notes) if self.saver else None
        )

    def checkpoint(self) -> None:
        self.learner.sync()
        self.progress.record_skipped(self.skipped.errors)
        checkpoint = Checkpoint(
            self.model, self.learner.state(), self.progress, self.identity, fixed_settings(self.job)
        )

        def save() -> None:
            assert self.saver is not None
            save_checkpoint(self.folder.checkpoints, checkpoint, self.saver, self.job.train.keep_checkpoints)
            self.folder.unsaved.unlink(missing_ok=True)

        self.backend.distributed.write(save)
        self.saved_at = self.progress.step
