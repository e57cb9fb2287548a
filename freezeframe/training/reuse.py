"""Work that a run does only once: decoding its clips, and its frozen blocks on inputs that come again."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Iterator

from torch import nn

from freezeframe.core.console import logger
from freezeframe.datasets.frame_cache import DiskFrames, automatic_count, frame_folder
from freezeframe.datasets.inputs import DecodedVideo
from freezeframe.models.backbones.transformer import Transformer
from freezeframe.models.frozen_outputs import FrozenOutputs, MemoryBudget
from freezeframe.training.data import TrainingData

# The bounds of `data.cached_frames=auto`.
_FEWEST_EPOCHS = 3  # Filling the cache takes a third longer than a plain epoch's decoding.
_MOST_CLIPS = 100_000  # More would hardly fit the cache folder's default limit.
_SMALLEST_SIDE = 112  # In smaller frames, JPEG's blocks would show.


def cached_frame_count(data: TrainingData) -> int | None:
    """What `data.cached_frames` means for this run. It never depends on the disk, so nor do the run's weights."""
    task, catalogue = data.task, data.clips.catalogue
    settings = task.config.data
    if not isinstance(data.clips.video, DecodedVideo) or not catalogue.in_files.any():
        return None
    if settings.cached_frames is None:
        return None
    if settings.cached_frames != "auto":
        return max(int(settings.cached_frames), task.most_frames)
    draws_per_clip = data.schedule.total_steps * task.layout.samples_per_step / len(catalogue)
    pays = (
        round(draws_per_clip) >= _FEWEST_EPOCHS and len(catalogue) <= _MOST_CLIPS and task.shape.side >= _SMALLEST_SIDE
    )
    has_another_way = settings.memory_frames or settings.keyframe_seconds is not None
    return automatic_count(task.most_frames) if pays and not has_another_way else None


@contextmanager
def caching_frames(data: TrainingData) -> Iterator[None]:
    """Within it, the training clips come through any frame cache."""
    clips, video, count = data.clips, data.clips.video, cached_frame_count(data)
    if not count:
        yield
        return
    assert isinstance(video, DecodedVideo)
    with frame_folder(data.task.config.output) as folder:
        cache = DiskFrames(video.files, count, folder)
        logger.info(f"Frames: {cache.describe(clips.catalogue, video.transform.decode_side)}")
        data.clips = replace(clips, video=replace(video, files=cache))
        try:
            yield
        finally:
            data.clips = clips


class FrozenCache:
    """The `FrozenOutputs` of a run's backbones. Only a CPU has any: a GPU runs the blocks as fast as we could hash."""

    def __init__(self, data: TrainingData) -> None:
        settings, network = data.task.config.train, data.task.model.network
        budget = MemoryBudget(int(settings.frozen_cache_gb * 1e9))
        # The compiler takes no such branches, and FSDP's processes must all run the same blocks.
        is_possible = data.backend.name == "cpu" and budget.free and not (settings.compile or settings.fsdp)
        self._outputs: dict[Transformer, FrozenOutputs] = {}
        for backbone in (one for one in (network.video, network.text) if is_possible and isinstance(one, Transformer)):
            # The last block may compute only the token that is pooled, and so always runs.
            frozen = list(takewhile(_is_frozen, [backbone.embed, *list(backbone.blocks)[:-1]]))
            has_dropout = any(getattr(layer, "dropout", 0) for stage in frozen for layer in stage.modules())
            serves_training = _repeats_frames(data) and not has_dropout
            if len(frozen) > 1:
                self._outputs[backbone] = FrozenOutputs(len(frozen) - 1, budget, serves_training)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for backbone, outputs in self._outputs.items():
            backbone.frozen_outputs = outputs
        try:
            yield
        finally:
            for backbone in self._outputs:
                backbone.frozen_outputs = None

    def clear(self) -> None:
        self._outputs.clear()


def _repeats_frames(data: TrainingData) -> bool:
    """Whether the video backbone will meet the very same pixels in later epochs."""
    config = data.task.config
    augment, mixup = config.data.augment, config.train.mixup
    is_fixed = cached_frame_count(data) or config.data.memory_frames or not data.clips.catalogue.in_files.any()
    changes_pixels = augment.crop_scale[0] < 1 or any(augment.color_jitter) or bool(mixup and mixup.mixes_pixels)
    return bool(is_fixed) and not changes_pixels


def _is_frozen(stage: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in stage.parameters())
