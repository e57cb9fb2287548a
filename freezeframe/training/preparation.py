"""The pieces that training and benchmarking set up alike."""

from __future__ import annotations

from functools import partial

import numpy as np

from freezeframe.backends.base import Backend, BatchLayout, Shape
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import TrainingClips
from freezeframe.datasets.memory import FramesInMemory
from freezeframe.datasets.mixup import Mixup
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.sampler import RunSampler
from freezeframe.datasets.settings import Source
from freezeframe.datasets.stored_clips import StoredClips, StoredParts
from freezeframe.datasets.transforms import TrainTransform
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import Model
from freezeframe.models.objective import Objective, start_temperature
from freezeframe.training.settings import Job


def synthetic(rows: int) -> Catalogue:
    return open_first(Source(path="synthetic", size=rows), ["train"])[0]


def training_shape(model: Model, job: Job) -> Shape:
    frames = model.frames_for(job.train.frames, "train.frames")
    return Shape(frames, model.architecture.video.size, model.tokenizer.max_tokens)


def new_model(job: Job, catalogue: Catalogue) -> Model:
    model = build_model(job.model, job.seed, (caption.as_py() for caption in catalogue.captions))
    start_temperature(model.network, job.loss)
    return model


def objective_for(model: Model, job: Job) -> Objective:
    """The network with its loss, and with its lower layers frozen."""
    for name, blocks in (("video", job.train.freeze_video), ("text", job.train.freeze_text)):
        tower = getattr(model.network, name)
        if blocks is None:
            continue
        if blocks != "all" and blocks > len(tower.blocks):
            raise ConfigError(f"train.freeze_{name}={blocks}, but that tower has {len(tower.blocks)} blocks.")
        for stage in tower.stages()[: None if blocks == "all" else 1 + blocks]:
            stage.requires_grad_(False)
    model.network.video.dropped_share = job.train.drop_patches
    for phase in job.train.curriculum:
        model.frames_for(phase.frames, "train.curriculum's frames")
    order = getattr(model.network.video.embed, "temporal_table", None)
    moving = model.frames_for(job.train.frames, "train.frames") > 1
    if moving and order is not None and not order.requires_grad and not order.any():
        logger.warning(
            "train.freeze_video keeps the temporal table at zero, so the model cannot learn the order of frames."
        )
    if model.architecture.reranks_patches and job.train.drop_patches:
        raise ConfigError("The reranker takes whole frames of patches. Set train.drop_patches=0.")
    mixup = job.train.mixup
    if mixup is None:
        return Objective(model.network, job.loss)
    if mixup.modality != "video" and not model.architecture.sound:
        raise ConfigError(f"train.mixup.modality={mixup.modality}, but the model does not hear. Set model.audio={{}}.")
    in_features = mixup.domain == "embedding" and mixup.modality != "audio"
    return Objective(model.network, job.loss, "features" if in_features else "inputs")


def training_clips(
    model: Model, job: Job, catalogue: Catalogue, backend: Backend, stored: StoredParts | None = None
) -> TrainingClips:
    size, pixels = model.architecture.video.size, model.architecture.pixels
    view = TrainTransform(size, job.data.augment, squash=pixels.crop is None, mode=pixels.interpolation)
    reader = Reader(job.data.reader, job.data.deadline)
    files = FramesInMemory(reader, job.data.memory_frames) if job.data.memory_frames else reader
    mixup, sound = job.train.mixup, model.architecture.sound
    mixing = Mixup(mixup, job.train.batch_size) if mixup else None
    arguments = (catalogue, files, view, model.tokenizer, backend.static_shapes, mixing)
    if not (stored and any(stored)):
        return TrainingClips(*arguments)
    hears = partial(reader.read_audio, seconds=sound.max_seconds) if sound and mixup and mixup.mixes_waveforms else None
    return StoredClips(*arguments, parts=stored, read_audio=hears)


def draws(frames: int, job: Job, catalogue: Catalogue, backend: Backend, per_epoch: int, steps: range) -> RunSampler:
    """What `steps` train on, with `per_epoch` steps in an epoch."""
    arithmetic = backend.arithmetic(job.train)
    per_call = arithmetic.steps_per_call
    return RunSampler(
        is_picture=np.zeros(len(catalogue), bool) if backend.static_shapes else catalogue.is_picture,
        seed=job.seed,
        frames=frames,
        batch_rows=arithmetic.rows_per_call,
        batches_per_epoch=per_epoch // per_call,
        start=steps.start // per_call,
        stop=steps.stop // per_call,
        processes=backend.distributed.world_size,
        rank=backend.distributed.rank,
        run=arithmetic.micro_batch * arithmetic.replicas // backend.distributed.world_size,
    )


def describe_model(model: Model) -> str:
    counts = [(parameter.numel(), parameter.requires_grad) for parameter in model.network.parameters()]
    total, trained = sum(n for n, _ in counts), sum(n for n, trains in counts if trains)
    spec = model.architecture.video
    return f"{spec.family} at {spec.size} pixels, {total / 1e6:.1f} M parameters, {trained / 1e6:.1f} M trained"


def negatives(job: Job, arithmetic: BatchLayout) -> int:
    """How many wrong candidates the loss sees for each query."""
    return arithmetic.rows_per_loss - 1 + job.loss.queue
