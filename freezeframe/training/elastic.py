"""Elastic resuming: a run's steps, spread over another number of processes or replicas than it began with."""

from __future__ import annotations

from dataclasses import replace

from freezeframe.backends.settings import require_full_pipeline
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, TrainingError, some_of
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.checkpoints import Checkpoint
from freezeframe.training.schedule import BatchLayout


def resumed_layout(asked: BatchLayout, saved: Checkpoint, config: TrainConfig, run: str) -> BatchLayout:
    """`asked` is the layout of a new run here. Each step keeps its samples, and each loss its negatives."""
    per_step, per_loss = saved.samples_per_step, saved.samples_per_loss
    if (asked.samples_per_step, asked.samples_per_loss) == (per_step, per_loss):
        return asked
    _require_same_batch(asked, saved, config, run)
    unit = "replicas" if asked.on_ipus else "processes"
    layout = asked.spreading(per_step, per_loss)
    if layout is None:
        counts = [
            count for count in range(1, per_step + 1) if replace(asked, replicas=count).spreading(per_step, per_loss)
        ]
        fix = f"Resume on {some_of(counts, 12)}" if counts else "Put its batch settings and its back end back"
        raise TrainingError(
            f"Cannot resume {run}: its steps have {per_step} clips and its losses {per_loss}, which {asked.replicas} "
            f"{unit} cannot share evenly. {fix}, or set model.init={run} and another output."
        )
    if config.loss.queue and not layout.gathers_negatives:
        raise TrainingError(f"Cannot resume {run} on other {unit}: each has a memory bank (loss.queue) of its own.")
    if layout.micro_batch == 1 and (config.train.mixup or saved.model.network.reranker):
        raise TrainingError(
            f"Cannot resume {run} on {layout.replicas} {unit}: each would have micro-batches of one clip, and mixup "
            "and the reranker pair the clips within one."
        )
    if layout.on_ipus and config.ipu and config.backend.startswith("ipu"):
        require_full_pipeline(config.ipu, layout.accumulation)
    cached = ", through GradCache" if layout.grad_cache else ""
    logger.info(
        f"The run keeps its {per_step} clips a step on {layout.replicas} {unit}: each takes "
        f"{layout.accumulation} micro-batch(es) of {layout.micro_batch}{cached}."
    )
    return layout


def _require_same_batch(asked: BatchLayout, saved: Checkpoint, config: TrainConfig, run: str) -> None:
    """Settings that were changed must give the run's own batch, since whoever changed them expects an effect."""
    gives_the_same = {
        "batch_size": asked.samples_per_step == saved.samples_per_step,
        "accumulation": asked.samples_per_step == saved.samples_per_step,
        "cache_embeddings": asked.samples_per_loss == saved.samples_per_loss,
    }
    for name, is_harmless in gives_the_same.items():
        before, now = saved.settings[f"train.{name}"], getattr(config.train, name)
        if before != now and not is_harmless:
            raise ConfigError(
                f"Cannot resume {run} with other settings: train.{name} was {before} and is now {now}, which changes "
                f"the global batch. Put that back, or set model.init={run} and another output."
            )
