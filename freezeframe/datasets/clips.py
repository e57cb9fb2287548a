"""Samples and batches: flat dicts of tensors, with frames still in uint8."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Dict, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from freezeframe.core.errors import DataError, MediaError, MediaErrorKind
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.datasets.errors import pack_error
from freezeframe.datasets.mixup import Mixup
from freezeframe.datasets.sampler import SampleKey
from freezeframe.datasets.transforms import EvalTransform, TrainTransform, mirror_changes_meaning
from freezeframe.media.frames import random_positions, uniform_positions

Batch = Dict[str, Tensor]
_STAND_IN_TRIES = 50
_MOST_FAILURES_IN_A_ROW = 3


class TextEncoder(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def pad(self, rows: Sequence[Sequence[int]], fixed: bool = False) -> tuple[Tensor, Tensor]: ...


def read_clip(catalogue: Catalogue, files: FrameSource, video: int, positions: Any, side: int) -> Tensor:
    """uint8 (len(positions), 3, H, W), its short side `side` at most."""
    frames = (catalogue.source(video) or files).read(catalogue.path(video), positions, side)
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


@dataclass(eq=False)
class TrainingClips(Dataset):
    """A video with one of its captions, for each `SampleKey`.

    A batch has `video` uint8 (B, T, 3, S, S), `tokens` and `mask` (B, L), and `video_id` and `caption_id`
    (B,) for the loss. A stand-in takes the place of a clip that cannot be read, so that shapes never
    change: `row` is then the video that was drawn, and `fault` says what is wrong with it.
    """

    catalogue: Catalogue
    files: FrameSource
    view: TrainTransform
    text: TextEncoder
    fixed_length: bool = False
    mixup: Mixup | None = None
    _unreadable: dict[int, MediaError] = field(default_factory=dict)
    _failures: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.catalogue.caption_rows(0)  # Groups the captions now, so that forked workers share the result.

    def __len__(self) -> int:
        return len(self.catalogue)

    def __getitem__(self, draw: SampleKey) -> dict[str, Any]:
        stand_ins = None
        video = draw.video
        for _ in range(_STAND_IN_TRIES):
            if self._is_worth_trying(video):
                self._unreadable.pop(video, None)
                try:
                    sample = self._sample(draw, video)
                except MediaError as error:
                    self._unreadable[video] = error
                    self._failures[video] += 1
                else:
                    del self._failures[video]
                    return sample
            stand_ins = stand_ins or rng_for("stand-in", *draw)
            video = int(stand_ins.integers(len(self.catalogue)))
        blank = torch.zeros(draw.frames, 3, self.view.size, self.view.size, dtype=torch.uint8)
        return self._labelled(draw, -1, {"video": blank}, "")

    def _is_worth_trying(self, video: int) -> bool:
        error = self._unreadable.get(video)
        if error is None or error.kind is MediaErrorKind.MISSING:
            return True
        # One timeout may be a busy machine, but a file that always hangs would cost the deadline in every epoch.
        return error.kind.is_transient and self._failures[video] < _MOST_FAILURES_IN_A_ROW

    def _sample(self, draw: SampleKey, video: int) -> dict[str, Any]:
        rng = rng_for("sample", draw.seed, draw.epoch, draw.video)
        rows = self.catalogue.caption_rows(video)
        caption = self.catalogue.caption(rows[rng.integers(len(rows))])
        positions = random_positions(draw.frames, rng)
        return self._labelled(draw, video, self._clip(video, positions, rng, caption), caption)

    def _clip(self, video: int, positions: Any, rng: np.random.Generator, caption: str) -> Batch:
        clip = read_clip(self.catalogue, self.files, video, positions, self.view.decode_side)
        return {"video": self.view(clip, rng, not mirror_changes_meaning(caption))}

    def unreadable_error(self) -> DataError:
        return DataError(f"Hardly any clip of {self.catalogue.name} can be read. See why with `freezeframe check`.")

    def _labelled(self, draw: SampleKey, video: int, clip: Batch, caption: str) -> dict[str, Any]:
        """A `video` of -1 says that no stand-in could be read either; the loop stops at that."""
        tokens = self.text.encode(caption)
        return {
            **clip,
            "draw": draw,
            "tokens": tokens,
            "video_id": np.int32(video),
            # Captions that the model cannot tell apart count as the same.
            "caption_id": np.int32(zlib.crc32(np.array(tokens, "<i4").tobytes()) >> 1),
            "row": np.int32(draw.video),
            "fault": pack_error(self._unreadable.get(draw.video)),
        }

    def collate(self, samples: list[dict[str, Any]]) -> Batch:
        draws = [sample.pop("draw") for sample in samples]
        return self._stacked(self.mixup(samples, draws) if self.mixup else samples)

    def _stacked(self, samples: list[dict[str, Any]]) -> Batch:
        tokens, mask = self.text.pad([sample.pop("tokens") for sample in samples], self.fixed_length)
        batch = default_collate(samples)
        # Decoders put the channels innermost. PopTorch would reorder them itself, in the main process.
        return {**batch, "video": batch["video"].contiguous(), "tokens": tokens, "mask": mask}


@dataclass(eq=False)
class EvalClips:
    """A video as it is scored: `video` uint8 (offsets, T, 3, S, S), and `fault`.

    With a `fault`, the frames only keep the batch's shape and must not be used.
    """

    catalogue: Catalogue
    files: FrameSource
    view: EvalTransform
    frames: int
    offsets: int = 1

    def __len__(self) -> int:
        return len(self.catalogue)

    @property
    def positions(self) -> np.ndarray:
        return uniform_positions(self.frames, self.offsets).ravel()

    def __getitem__(self, video: int) -> dict[str, Any]:
        try:
            clip = self._clip(video, self.positions)
            fault = pack_error()
        except MediaError as error:
            clip = self._blank(video, self.offsets * self.frames)
            fault = pack_error(error)
        views = {name: frames.unflatten(0, (self.offsets, self.frames)) for name, frames in clip.items()}
        return {**views, "fault": fault}

    def _clip(self, video: int, positions: Any) -> Batch:
        return {"video": self.view(read_clip(self.catalogue, self.files, video, positions, self.view.decode_side))}

    def _blank(self, video: int, frames: int) -> Batch:
        return {"video": torch.zeros(frames, 3, self.view.size, self.view.size, dtype=torch.uint8)}
