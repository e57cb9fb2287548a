"""Learners, which make the weight updates: one for torch's devices, and one for IPUs."""

from __future__ import annotations

import torch

from freezeframe.backends.base import Backend
from freezeframe.backends.ipu import IpuBackend
from freezeframe.backends.settings import Feature, require_full_pipeline
from freezeframe.backends.weights import Weights
from freezeframe.core.errors import ConfigError
from freezeframe.runs.settings import TrainConfig, TrainSettings
from freezeframe.training.learners.base import Learner, State
from freezeframe.training.learners.ipu_grad_cache import GradCacheLearner
from freezeframe.training.learners.ipu_learner import IpuLearner
from freezeframe.training.learners.torch_learner import TorchLearner
from freezeframe.training.schedule import BatchLayout
from freezeframe.training.task import Task


def batch_layout(settings: TrainSettings, backend: Backend) -> BatchLayout:
    if isinstance(backend, IpuBackend):
        require_full_pipeline(backend.target.ipu, settings.accumulation)
    return BatchLayout.of(settings, backend.settings.ipu, backend.distributed.world_size)


def require_fit(task: Task, backend: Backend) -> None:
    """Refuses a model that cannot train there, before anything is compiled."""
    backend.capabilities.require([Feature.RERANKER] if task.model.network.reranker else [])
    backend.capabilities.require([Feature.FOCUS] if task.model.network.video.focuses else [])
    if isinstance(backend, IpuBackend):
        IpuLearner.require_fit(task, backend)


def learner_type(settings: TrainSettings, backend: Backend) -> type[Learner]:
    if isinstance(backend, IpuBackend):
        return GradCacheLearner if settings.cache_embeddings else IpuLearner
    if is_sharded(settings, backend):
        from freezeframe.training.learners.fsdp_learner import FsdpLearner  # Only a current torch can import it.

        return FsdpLearner
    return TorchLearner


def is_sharded(settings: TrainSettings, backend: Backend) -> bool:
    """One process holds everything either way."""
    return settings.fsdp and backend.distributed.world_size > 1


def require_shardable(config: TrainConfig, backend: Backend) -> None:
    if not is_sharded(config.train, backend):
        return
    if torch.__version__ < "2.8":
        raise ConfigError(f"train.fsdp needs torch 2.8 or later, not {torch.__version__}.")
    train, scoring = config.train, config.eval
    precision = backend.device.resolve_precision("auto" if train.precision == "fast" else train.precision, 0)
    conflicts = {
        "train.compile": train.compile,
        "float16 (train.precision)": precision == "fp16",
        f"eval.precision={scoring.precision}, which keeps whole weights": scoring.precision in ("int8", "fast"),
        "eval.sizes": bool(scoring.sizes),
        "a sweep of eval.frames": bool(scoring.swept_frames),
        "stored features, which skip the backbones": config.data.store
        and train.freeze_video == train.freeze_text == "all",
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise ConfigError(f"train.fsdp does not work with {setting}. Choose one.")


def place_weights(task: Task, backend: Backend) -> Weights:
    """It must come before a learner or a runtime is made, which would move all the network to the device."""
    if not is_sharded(task.config.train, backend):
        return Weights(task.model.network, backend.distributed)
    from freezeframe.backends.fsdp import ShardedWeights

    return ShardedWeights(task.model.network, backend)


def make_learner(task: Task, backend: Backend, frames: int | None = None, state: State | None = None) -> Learner:
    return learner_type(task.config.train, backend)(task, backend, frames or task.shape.frames, state)
