"""One pass over a catalogue's videos, through one viewer or all of a sweep's."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.base import Backend
from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import MediaError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.errors import errors_in
from freezeframe.datasets.store import store_of
from freezeframe.datasets.stored_clips import StoredEvalClips
from freezeframe.datasets.views import Views
from freezeframe.inference.rows import pooled, require_finite
from freezeframe.inference.viewer import Viewer
from freezeframe.media.reading import Reader
from freezeframe.models import speech

_SECONDS_TIMED, _MOST_TIMINGS = 0.3, 5


class Embedded(NamedTuple):
    rows: Tensor  # (V, 1 + N, E), as `Viewer.embed` gives them; zero for videos that cannot be read.
    sample: list[Tensor]  # The video inputs of one batch, for timing the tower. Empty if nothing could be read.


@dataclass(frozen=True)
class VideoPass:
    backend: Backend
    files: Reader
    speech_model: speech.SpeechModel | None
    batch_size: int
    workers: int

    def __call__(
        self,
        viewers: Sequence[Viewer],
        catalogue: Catalogue,
        on_fault: Callable[[int, MediaError], None],
        with_parts: bool = False,
        backwards: bool = False,
    ) -> list[Embedded]:
        distributed, sound_is_stored = self.backend.distributed, viewers[0].stored_parts(catalogue).sound
        pictures = catalogue.is_picture & (not self.backend.static_shapes)
        mine = np.array(distributed.shard(list(range(len(catalogue)))), np.int64)
        done: list[int] = []
        faults: dict[int, MediaError] = {}
        found: list[list[Tensor]] = [[] for _ in viewers]
        samples: list[list[Tensor]] = [[] for _ in viewers]
        with self.backend.session(), ProgressBar("embedding video", len(mine)) as bar, ExitStack() as stack:
            for still in (False, True):
                videos = mine[pictures[mine] == still].tolist()
                if not videos:
                    continue
                views = Views([viewer.clips(catalogue, self.files, still) for viewer in viewers], self.files)
                workers = 0 if all(isinstance(clips, StoredEvalClips) for clips in views.each) else self.workers
                for batch in stack.enter_context(self.backend.eval_batches(views, videos, self.batch_size, workers)):
                    rows, new = batch["row"].tolist(), dict(errors_in(batch, catalogue))
                    sounds = self._sounds(catalogue, rows, sound_is_stored, new)
                    for video, error in new.items():
                        on_fault(video, error)
                    faults.update(new)
                    readable = torch.tensor([video not in new for video in rows])
                    for number, viewer in enumerate(viewers) if readable.any() else []:
                        inputs = [t[readable].flip(2) if backwards else t[readable] for t in Views.part(batch, number)]
                        samples[number] = samples[number] or inputs
                        self._take_turn(viewer, viewers)
                        found[number].append(viewer.embed(inputs, [sound[readable] for sound in sounds], with_parts))
                    done += batch["row"][readable].tolist()
                    bar.advance(len(rows))
        for theirs in distributed.all_gather_object(faults):
            for video in theirs.keys() - faults.keys():
                on_fault(video, theirs[video])
        width = viewers[0].model.architecture.embed_dim
        joined = (pooled(distributed, len(catalogue), width, done, parts, repeat=True) for parts in found)
        return [Embedded(require_finite(rows, catalogue.path), sample) for rows, sample in zip(joined, samples)]

    def clips_per_second(
        self, viewer: Viewer, viewers: Sequence[Viewer], sample: list[Tensor], with_parts: bool
    ) -> float:
        """Of this process's video tower. It is timed after the pass, in which decoders compete for the same cores."""
        if not sample:
            return 0.0
        seconds: list[float] = []
        with self.backend.session():
            self._take_turn(viewer, viewers)
            viewer.embed([tensor[:1] for tensor in sample], [], with_parts)  # Loading an IPU is not the tower's time.
            while sum(seconds) < _SECONDS_TIMED and len(seconds) < _MOST_TIMINGS:
                start = time.perf_counter()
                viewer.embed(sample, [], with_parts)
                seconds.append(time.perf_counter() - start)
        return len(sample[0]) / min(seconds)

    def _take_turn(self, viewer: Viewer, viewers: Sequence[Viewer]) -> None:
        """Compiled programs cannot share IPUs."""
        if self.backend.static_shapes:
            for other in viewers:
                if other.encoder is not viewer.encoder:
                    other.encoder.pause()

    def _sounds(
        self, catalogue: Catalogue, videos: list[int], stored: bool, faults: dict[int, MediaError]
    ) -> list[Tensor]:
        """`sound` and `heard` for a model that hears. Sound that cannot be read is added to `faults`."""
        if self.speech_model is None:
            return []
        spec = self.speech_model.spec
        means, heard = torch.zeros(len(videos), spec.width), torch.zeros(len(videos), dtype=torch.bool)
        for place, video in enumerate(videos):
            try:
                if video in faults:
                    continue
                if stored:
                    mean, heard[place] = store_of(catalogue, video).sound(catalogue.path(video))
                    means[place] = torch.from_numpy(mean)
                    continue
                sound = torch.from_numpy(self.files.read_audio(catalogue.path(video), spec.max_seconds))
                means[place], heard[place] = self.hear(sound), speech.frame_count(len(sound)) > 0
            except MediaError as error:
                faults[video] = error
        return [means, heard]

    def hear(self, waveform: Tensor) -> Tensor:
        """(n,) samples -> the mean of their features (A,)."""
        assert self.speech_model is not None
        with torch.no_grad():
            return speech.pooled(self.speech_model(waveform.to(self.backend.device))).cpu()
