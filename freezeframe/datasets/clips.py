"""The dataset of clips, and how training and evaluation sample it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from freezeframe.batch import NEGATIVE, FlatBatch, map_tensors
from freezeframe.core import limits
from freezeframe.core.errors import DataError, MediaError, MediaErrorKind
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.extras import Extras
from freezeframe.datasets.inputs import AudioInput, DecodedVideo, Sample, StoredText, StoredVideo, TokenizedText
from freezeframe.datasets.loader import SampleKey
from freezeframe.datasets.mixup import Mixup
from freezeframe.datasets.transforms import mirror_changes_meaning
from freezeframe.media.frames import random_positions
from freezeframe.media.reading import Reader

_SUBSTITUTE_TRIES = 50
_MOST_FAILURES_IN_A_ROW = 3
_REASON_BYTES = 160
_ERROR_KINDS = tuple(MediaErrorKind)


@dataclass(frozen=True, eq=False)
class ClipDataset:
    """A catalogue, with the source of each modality. `InputPlanner.plan_inputs` chooses those for a model."""

    catalogue: Catalogue
    video: DecodedVideo | StoredVideo
    text: TokenizedText | StoredText | None = None
    audio: AudioInput | None = None

    def load(self, video: int, positions: Any, caption: str = "", rng: np.random.Generator | None = None) -> Sample:
        """One sample, or a MediaError. `rng` draws its augmentation."""
        sample = self.video.load(self.catalogue, video, positions, rng, not mirror_changes_meaning(caption))
        if self.text is not None:
            sample.update(self.text.load(self.catalogue, video, caption))
        if self.audio is not None:
            sample.update(self.audio.load(self.catalogue, video))
        return sample

    def fetch(self, video: int, caption: str | None = None) -> None:
        """Brings what `load` will read from object storage into the cache. Several threads may call it at once."""
        self.video.fetch(self.catalogue, video)
        if caption is not None and isinstance(self.text, StoredText):
            self.text.fetch(self.catalogue, video, caption)
        if self.audio is not None and self.audio.stored:
            replace(self.audio, files=None).load(self.catalogue, video)

    def load_negative(self, video: int, row: int) -> Sample:
        """The hard negative of a caption's row. Where it has none, the caption stands in, with an id of -1."""
        assert self.text is not None
        negative = self.catalogue.negative(row)
        sample = self.text.load(self.catalogue, video, negative or self.catalogue.caption(row))
        return sample if negative else {**sample, "caption_id": np.int32(-1)}

    def blank(self, frames: int) -> Sample:
        """Keeps a batch's shape in place of a clip that cannot be read. Its values must not be used."""
        sample = self.video.blank(frames)
        for source in filter(None, (self.text, self.audio)):
            sample.update(source.blank())
        if self.text is not None and self.catalogue.negatives is not None:
            sample["negative"] = self.text.blank()
        return sample

    def collate(self, samples: list[Sample], micro_batch: int, views: int = 1) -> FlatBatch:
        """This is where the model's processors run. The network will take `micro_batch` samples at a time."""
        batch = self.video.collate(samples, micro_batch, views)
        if self.text is not None:
            negatives = [sample.pop("negative") for sample in samples if "negative" in sample]
            padded = self.text.collate([*samples, *negatives], micro_batch)  # Both go through the backbone together.
            batch.update({key: value[: len(samples)] for key, value in padded.items()})
            if negatives:
                own = {**{key: value[len(samples) :] for key, value in padded.items()}, **default_collate(negatives)}
                batch.update({NEGATIVE + key: value for key, value in own.items()})
        if self.audio is not None:
            batch.update(self.audio.collate(samples))
        batch.update(default_collate(samples))
        # Decoders put the channels innermost. PopTorch would otherwise reorder them in the main process.
        return map_tensors(Tensor.contiguous, batch)


@dataclass(eq=False)
class TrainingSamples(Dataset):
    """For each `SampleKey`, random frames of its video with one of its captions.

    Another clip substitutes for one that cannot be read, so that shapes never change. `video_index` is then the video
    that was drawn, `error` what is wrong with it, and `video_id` the substitute, or -1 if none could be read either.
    """

    clips: ClipDataset
    mixup: Mixup | None = None
    micro_batch: int | None = None  # Default: the whole batch.
    extras: Extras | None = None
    _errors: dict[int, MediaError] = field(default_factory=dict)
    _failures: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.clips.catalogue.caption_rows(0)  # This groups the captions, so that forked workers share the result.
        _, self._file_of_video = self.clips.catalogue.files

    def __len__(self) -> int:
        return len(self.clips.catalogue)

    def __getitem__(self, key: SampleKey) -> Sample:
        for video in self._candidates(key):
            if (sample := self._try_loading(key, video)) is not None:
                break
        else:
            video, sample = -1, self.clips.blank(key.frames)
            sample.update(self.extras.blank() if self.extras else {})
        error = pack_error(self._errors.get(key.video))
        targets = {"video_id": np.int32(video), "span": self._span(video)}
        return {**sample, **targets, "key": key, "video_index": np.int32(key.video), "error": error}

    def _span(self, video: int) -> Tensor:
        _, start, end = self.clips.catalogue.clip(video)
        milliseconds = [round(1000 * seconds) for seconds in (start or 0, end or limits.SEGMENT_SECONDS)]
        return torch.tensor([self._file_of_video[video], *milliseconds], dtype=torch.int32)

    def _candidates(self, key: SampleKey) -> Iterator[int]:
        yield key.video
        rng = rng_for("stand-in", *key)
        for _ in range(_SUBSTITUTE_TRIES - 1):
            yield int(rng.integers(len(self)))

    def _try_loading(self, key: SampleKey, video: int) -> Sample | None:
        if not self._is_worth_trying(video):
            return None
        catalogue = self.clips.catalogue
        row, rng = self._draw_row(key, video)
        try:
            sample = self.clips.load(video, random_positions(key.frames, rng), catalogue.caption(row), rng)
            sample.update(self.extras.load(row) if self.extras else {})
        except MediaError as error:
            self._errors[video] = error
            self._failures[video] += 1
            return None
        self._errors.pop(video, None)
        self._failures.pop(video, None)
        if catalogue.negatives is not None:
            sample["negative"] = self.clips.load_negative(video, row)
        return sample

    def _draw_row(self, key: SampleKey, video: int) -> tuple[int, np.random.Generator]:
        """One of the video's captions, and the generator for the rest of the sample."""
        rng = rng_for("sample", key.seed, key.epoch, key.video)
        rows = self.clips.catalogue.caption_rows(video)
        return rows[rng.integers(len(rows))], rng

    @property
    def is_remote(self) -> bool:
        return self.clips.catalogue.is_remote

    def fetch(self, key: SampleKey) -> None:
        self.clips.fetch(key.video, self.clips.catalogue.caption(self._draw_row(key, key.video)[0]))

    def _is_worth_trying(self, video: int) -> bool:
        error = self._errors.get(video)
        if error is None or error.kind is MediaErrorKind.MISSING:
            return True
        # One timeout may be a busy machine, but a file that always hangs would cost the deadline in every epoch.
        return error.kind.is_transient and self._failures[video] < _MOST_FAILURES_IN_A_ROW

    def collate(self, samples: list[Sample]) -> FlatBatch:
        keys = [sample.pop("key") for sample in samples]
        return self.clips.collate(
            self.mixup(samples, keys) if self.mixup else samples, self.micro_batch or len(samples)
        )


class EvalView(NamedTuple):
    """One way of sampling clips for evaluation."""

    clips: ClipDataset
    positions: np.ndarray  # (offsets, T): of the frames, as fractions of a clip's length.


class EvalSamples(Dataset):
    """Each video under one view, or under all of a sweep's from a single decode. `view_of` unpacks a batch.

    A clip that any view cannot read is blank in all, and has an `error`.
    """

    def __init__(self, views: list[EvalView], files: Reader, micro_batch: int) -> None:
        self._micro_batch = micro_batch
        decoded = [(view.positions, view.clips.video) for view in views if isinstance(view.clips.video, DecodedVideo)]
        if len(decoded) > 1:
            sides = [video.transform.decode_side for _, video in decoded]
            shared = _SharedDecode(files, np.concatenate([positions.ravel() for positions, _ in decoded]), sides)
            views = [view._replace(clips=_reading_from(view.clips, shared)) for view in views]
        self._views = views

    def __len__(self) -> int:
        return len(self._views[0].clips.catalogue)

    @property
    def is_remote(self) -> bool:
        return self._views[0].clips.catalogue.is_remote

    def fetch(self, video: int) -> None:
        self._views[0].clips.fetch(video)

    def __getitem__(self, video: int) -> Sample:
        error = None
        try:
            views = [view.clips.load(video, view.positions.ravel()) for view in self._views]
        except MediaError as raised:
            error = raised
            views = [view.clips.blank(view.positions.size) for view in self._views]
        return {"views": views, "video_index": np.int32(video), "error": pack_error(error)}

    def collate(self, samples: list[Sample]) -> FlatBatch:
        samples_by_view = zip(*(sample.pop("views") for sample in samples))
        batch: FlatBatch = {}
        for number, (view, own) in enumerate(zip(self._views, samples_by_view)):
            collated = view.clips.collate(list(own), self._micro_batch, views=len(view.positions))
            batch.update({f"{number}/{key}": value for key, value in collated.items()})
        return {**batch, **default_collate(samples)}

    @staticmethod
    def view_of(batch: FlatBatch, number: int) -> FlatBatch:
        prefix = f"{number}/"
        return {key[len(prefix) :]: value for key, value in batch.items() if key.startswith(prefix)}


class _SharedDecode:
    """For a sweep: decodes at once every position and size that will be asked of a file.

    Each size is scaled from the decoded frame, exactly as it would be if it were asked for alone.
    """

    def __init__(self, files: Reader, positions: np.ndarray, short_sides: Sequence[int]) -> None:
        self._files = files
        self._positions = np.unique(positions)
        self._sides = sorted(set(short_sides))
        self._path: str | None = None
        self._decoded: list[np.ndarray] | MediaError = []

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        if path != self._path:
            try:
                self._decoded = self._files.read_sizes(path, self._positions.tolist(), self._sides)
            except MediaError as error:
                self._decoded = error
            self._path = path
        if isinstance(self._decoded, MediaError):
            raise self._decoded
        return self._decoded[self._sides.index(short_side or 0)][np.searchsorted(self._positions, positions)]


def _reading_from(clips: ClipDataset, files: _SharedDecode) -> ClipDataset:
    return replace(clips, video=replace(clips.video, files=files)) if isinstance(clips.video, DecodedVideo) else clips


def pack_error(error: MediaError | None) -> Tensor:
    """uint8 (161,): the number of its kind, from 1, and then its reason; zeros for no error.

    PopTorch's asynchronous loader carries tensors only, so an error travels as one.
    """
    data = b""
    if error is not None:
        data = bytes([1 + _ERROR_KINDS.index(error.kind)]) + error.reason.encode(errors="replace")[:_REASON_BYTES]
    return torch.frombuffer(bytearray(data.ljust(1 + _REASON_BYTES, b"\0")), dtype=torch.uint8)


def errors_in(batch: FlatBatch, catalogue: Catalogue) -> dict[int, MediaError]:
    """Those of a batch's videos that could not be read."""
    errors = {}
    for sample in batch["error"][:, 0].nonzero().flatten().tolist():
        data = batch["error"][sample].numpy().tobytes()
        video = int(batch["video_index"][sample])
        reason = data[1:].rstrip(b"\0").decode(errors="ignore")
        errors[video] = MediaError(catalogue.path(video), reason, _ERROR_KINDS[data[0] - 1])
    return errors


def require_readable(batch: FlatBatch, catalogue: Catalogue) -> FlatBatch:
    """Returns a training batch, unless it has a blank for which not even a substitute could be read."""
    if (batch["video_id"] < 0).any():
        raise DataError(f"Hardly any clip of {catalogue.name} can be read. See why with `freezeframe check`.")
    return batch
