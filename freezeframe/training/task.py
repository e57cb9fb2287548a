"""What a config trains, on which batches and on what schedule. `train`, `bench` and `plan` all set up through here."""

from __future__ import annotations

import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Iterator, Mapping, NamedTuple

import numpy as np
from torch import Tensor

from freezeframe.backends.base import Backend, BatchLayout, Learner, SampleShape
from freezeframe.backends.settings import Feature
from freezeframe.batch import FlatBatch
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import TrainingSamples
from freezeframe.datasets.inputs import FrameCache
from freezeframe.datasets.loader import RunSampler
from freezeframe.datasets.mixup import Mixup
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.datasets.transforms import TrainTransform
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.inputs import InputPlanner
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import Model
from freezeframe.models.objective import Objective
from freezeframe.training.freezing import choose_trained_weights
from freezeframe.training.settings import Job, TrainSettings


@dataclass(frozen=True)
class Task:
    """A model with its loss, and the size of its samples and batches."""

    job: Job
    model: Model
    objective: Objective
    shape: SampleShape
    layout: BatchLayout

    @property
    def negatives(self) -> int:
        """How many the loss sees for each query, beside any from a `negative` column."""
        return self.layout.samples_per_loss - 1 + self.job.loss.queue

    def describe_model(self) -> str:
        parameters = list(self.model.network.parameters())
        total = sum(parameter.numel() for parameter in parameters) / 1e6
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad) / 1e6
        video = self.model.architecture.video
        if self.model.network.video.is_external:
            return f"{video.options['source']}, frozen, under {trained:.4g} M trained parameters"
        return f"{video.family} at {video.size} pixels, {total:.4g} M parameters, {trained:.4g} M trained"

    def embedder(self, backend: Backend) -> Embedder:
        """For the model as it trains. This comes first, and refuses a model that the back end cannot train."""
        backend.capabilities.require([Feature.RERANKER] if self.model.network.reranker else [])
        backend.require_fit(self.objective, self.job.train, self.shape)
        planner = InputPlanner(self.model, backend.capabilities, training=True)
        return Embedder(self.model, backend, self.job.eval, self.job.data, planner)

    def learner(
        self, backend: Backend, frames: int | None = None, state: Mapping[str, Tensor] | None = None
    ) -> Learner:
        """`frames` is the length of the first clips that it will get."""
        shape = replace(self.shape, frames=frames or self.shape.frames)
        return backend.learner(self.objective, self.model.new_parameters, self.job.train, shape, state)


def build_task(job: Job, layout: BatchLayout, catalogue: Catalogue, model: Model | None = None) -> Task:
    """`catalogue` gives the vocabulary of a new text backbone. A resumed run brings its `model`."""
    train, mixup = job.train, job.train.mixup
    if model is None:
        model = build_model(job.model, job.seed, (caption.as_py() for caption in catalogue.captions))
        if job.loss.temperature is not None:
            model.network.logit_scale.data.fill_(-math.log(job.loss.temperature))
    model = choose_trained_weights(model, job)
    network = model.network

    # Stored features of a backbone that mixes frames cannot be sampled from.
    frames = model.frames_for(None if network.video.mixes_frames and job.data.store else train.frames, "train.frames")
    for phase in train.curriculum:
        model.frames_for(phase.frames, "train.curriculum's frames")
    temporal = (value for name, value in network.video.named_parameters() if name.endswith("temporal_table"))
    if frames > 1 and any(not (value.requires_grad or value.any()) for value in temporal):
        logger.warning(
            "train.freeze_video keeps the temporal embedding at zero, so the model cannot learn frame order."
        )
    if train.drop_patches and network.needs_video_tokens:
        raise ConfigError("The reranker takes whole frames of patches. Set train.drop_patches=0.")
    if train.drop_patches and not network.video.has_tokens:
        raise ConfigError(f"The backbone '{network.video.family}' has no patch dropout. Set train.drop_patches=0.")
    if mixup and mixup.modality != "video" and not model.architecture.audio:
        raise ConfigError(f"train.mixup.modality={mixup.modality} needs an audio encoder. Set model.audio={{}}.")

    mixes_features = mixup is not None and mixup.domain == "embedding" and mixup.modality != "audio"
    objective = Objective(network, job.loss, train.drop_patches, mixes_features, job.seed)
    has_negatives = catalogue.negatives is not None
    shape = SampleShape(
        frames, model.architecture.video.size, model.tokenizer.max_tokens, mixup is not None, has_negatives
    )
    return Task(job, model, objective, shape, layout)


def synthetic_catalogue(size: int) -> Catalogue:
    return open_first(Source(path="synthetic", size=size), ["train"])[0]


class TrainingData:
    """A catalogue as a task's batches. The embedder knows which stored features will do, and can encode audio."""

    def __init__(self, task: Task, embedder: Embedder, catalogue: Catalogue) -> None:
        self._task = task
        self._embedder = embedder
        data, mixup = task.job.data, task.job.train.mixup
        preprocess = task.model.architecture.preprocess
        needs_waveforms = mixup is not None and mixup.mixes_waveforms
        files = Reader(data.reader, data.deadline, data.shortcuts)
        self.clips = embedder.planner.plan_inputs(
            catalogue,
            task.shape.frames,
            TrainTransform(
                task.shape.side, data.augment, squash=preprocess.crop is None, mode=preprocess.interpolation
            ),
            FrameCache(files, data.memory_frames) if data.memory_frames else files,
            audio_files=embedder.reader if needs_waveforms else None,
            needs_pixels=mixup is not None and mixup.mixes_pixels,
            needs_waveforms=needs_waveforms,
        )
        self.neighbours: np.ndarray | None = None  # (V, K), once hard negatives have been mined.
        self._samples = TrainingSamples(self.clips, Mixup(mixup, task.layout.micro_batch) if mixup else None)

    @contextmanager
    def batches(self, phase: Phase, steps_per_epoch: int, workers: int | None) -> Iterator[Iterator[FlatBatch]]:
        """This process's batch for each call of `Learner.train` in a phase."""
        job, layout, catalogue = self._task.job, self._task.layout, self.clips.catalogue
        backend, speech = self._embedder.backend, self._embedder.speech
        distributed = backend.distributed
        keys = RunSampler(
            is_picture=np.zeros(len(catalogue), bool) if backend.capabilities.static_shapes else catalogue.is_picture,
            seed=job.seed,
            frames=phase.frames,
            batch_size=layout.samples_per_call,
            batches_per_epoch=steps_per_epoch // layout.steps_per_call,
            batches=range(phase.steps.start // layout.steps_per_call, phase.steps.stop // layout.steps_per_call),
            world_size=distributed.world_size,
            rank=distributed.rank,
            chunk=layout.micro_batch * layout.replicas // distributed.world_size,
            neighbours=self.neighbours,
            group_size=job.train.mine_negatives or 1,
        )
        with backend.training_batches(self._samples, keys, job.train, backend.loader_workers(workers)) as batches:
            yield batches if speech is None else map(speech.encode_waveforms, batches)


class Phase(NamedTuple):
    """Consecutive steps whose clips have the same number of frames."""

    frames: int
    steps: range


class Schedule:
    """Every count of steps is a whole number of calls to the back end."""

    def __init__(self, settings: TrainSettings, layout: BatchLayout, videos: int) -> None:
        self._settings = settings
        self._steps_per_call = per_call = layout.steps_per_call
        samples = min(videos, settings.samples_per_epoch or videos)
        _require_one_batch(samples, layout)
        self.steps_per_epoch = samples // layout.samples_per_call * per_call
        max_steps = math.ceil((settings.max_steps or 0) / per_call) * per_call
        # The learning rate reaches zero here, even if `max_steps` stops the run sooner.
        self._total_steps = settings.epochs * self.steps_per_epoch if settings.epochs else max_steps
        self._warmup_steps = min(settings.warmup_steps, self._total_steps // 10)
        self.last_step = min(self._total_steps, max_steps or self._total_steps)

    def phases(self, start: int, frames: int) -> list[Phase]:
        """What is left after `start` steps. The last phase has `frames` frames."""
        phases = []
        share = 0.0
        for phase in self._settings.curriculum:
            share += phase.share
            end = round(share * self._total_steps / self._steps_per_call) * self._steps_per_call
            phases.append(Phase(phase.frames, range(start, min(end, self.last_step))))
            start = max(start, end)
        phases.append(Phase(frames, range(start, self.last_step)))
        return [phase for phase in phases if phase.steps]

    def lr_factor(self, step: int) -> float:
        """The fraction of the peak learning rate for the update that follows `step` earlier ones."""
        if step < self._warmup_steps:
            return (step + 1) / (self._warmup_steps + 1)
        progress = (step - self._warmup_steps) / (self._total_steps - self._warmup_steps)
        factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return factors[self._settings.decay]


def _require_one_batch(samples: int, layout: BatchLayout) -> None:
    if samples >= layout.samples_per_call:
        return
    factors = {
        "train.batch_size": layout.micro_batch,
        "train.accumulation": layout.accumulation,
        "ipu.replicas" if layout.on_ipus else "the number of processes": layout.replicas,
        "ipu.device_iterations": layout.steps_per_call,
    }
    to_lower = " or ".join(f"{name} ({count})" for name, count in factors.items() if count > 1)
    unit = "call" if layout.steps_per_call > 1 else "step"
    raise TrainingError(
        f"An epoch has {samples} training video(s), but one {unit} needs {layout.samples_per_call}. "
        f"Add videos, or lower {to_lower}."
    )
