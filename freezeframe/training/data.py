"""A task's training batches: which samples each process draws, and where their inputs come from."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import numpy as np

from freezeframe.backends.base import Backend
from freezeframe.batch import FlatBatch
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import ClipDataset, TrainingSamples
from freezeframe.datasets.extras import Extras
from freezeframe.datasets.mixup import Mixup
from freezeframe.inference.inputs import InputPlanner
from freezeframe.models.speech import SpeechModel
from freezeframe.training.learners import learner_type
from freezeframe.training.sampler import RunSampler, Shuffle
from freezeframe.training.schedule import Phase, Schedule
from freezeframe.training.task import Task
from freezeframe.training.teacher import Teacher


class TrainingData:
    def __init__(
        self,
        task: Task,
        backend: Backend,
        catalogue: Catalogue,
        with_extras: bool = True,
        planner: InputPlanner | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        """A `planner` of the same model spares hashing its weights again."""
        self.task = task
        self.backend = backend
        self.schedule = Schedule(task.config.train, task.layout, len(catalogue))
        mixup, audio = task.config.train.mixup, task.model.architecture.audio
        self.planner = planner or InputPlanner(task.model, backend.capabilities, training=True)
        clips = self.planner.for_training(catalogue, task.shape, task.config.data, mixup)
        self.neighbours: np.ndarray | None = None  # (V, K), once hard negatives have been mined.
        micro_batch = task.layout.micro_batch
        given = teacher.by_row(catalogue) if teacher else {}
        extras = Extras(task.objective.needs, catalogue, given=given) if with_extras else None
        self._samples = TrainingSamples(clips, Mixup(mixup, micro_batch) if mixup else None, micro_batch, extras)
        self._speech = None
        if audio and mixup and mixup.mixes_waveforms:
            self._speech = SpeechModel(audio, list(task.model.speech_files)).to(backend.device.torch_device)

    @property
    def clips(self) -> ClipDataset:
        return self._samples.clips

    @clips.setter
    def clips(self, clips: ClipDataset) -> None:
        self._samples.clips = clips

    @contextmanager
    def batches(self, phase: Phase, workers: int | None) -> Iterator[Iterator[FlatBatch]]:
        """This process's batch for each call of `Learner.train` in a phase."""
        config, layout, catalogue = self.task.config, self.task.layout, self.clips.catalogue
        backend, distributed = self.backend, self.backend.distributed
        per_call = layout.steps_per_call
        shuffle = Shuffle(
            is_picture=np.zeros(len(catalogue), bool) if backend.capabilities.static_shapes else catalogue.is_picture,
            seed=config.seed,
            batch_size=layout.samples_per_call,
            batches_per_epoch=self.schedule.steps_per_epoch // per_call,
            neighbours=self.neighbours,
            group_size=config.train.mine_negatives or 1,
        )
        calls = range(phase.steps.start // per_call, phase.steps.stop // per_call)
        chunk = layout.micro_batch * layout.replicas // distributed.world_size
        keys = RunSampler(shuffle, phase.frames, calls, distributed, chunk)
        load = learner_type(config.train, backend).batches
        with load(self.task, backend, self._samples, keys, backend.loader_workers(workers)) as batches:
            yield batches if self._speech is None else map(self._speech.encode_waveforms, batches)
