"""Scoring a user's own model: any object with `encode_text` and `encode_video`."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Iterator, Protocol

import numpy as np

from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.settings import DEFAULT_EMBEDDING_BATCH
from freezeframe.core.archives import Member, copy_out
from freezeframe.core.clips import ClipRef
from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import MediaError
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import clip_contents
from freezeframe.datasets.errors import find_unreadable
from freezeframe.datasets.settings import DataSettings
from freezeframe.evaluation.foreign import DEFAULT_TEMPERATURE, normalised, refuse_own_settings
from freezeframe.evaluation.gallery import LeftOut, readable_videos
from freezeframe.evaluation.identity import embeddings_fingerprint
from freezeframe.evaluation.moments import score_moments
from freezeframe.evaluation.scoring import (
    MOST_IN_A_BANK,
    Evaluation,
    MomentEvaluation,
    Rescoring,
    score_retrieval,
    with_full_results,
)
from freezeframe.inference.moments import WindowVectors, window_bounds
from freezeframe.inference.settings import EvalSettings, WindowSettings
from freezeframe.media.cuts import cuts_in_video
from freezeframe.media.reading import Reader

_CAPTIONS_PER_CLIP = 8  # A batch has this many captions for each clip of `eval.batch_size`.


class UserModel(Protocol):
    """Each method returns an array or a tensor (N, E), which need not be normalised."""

    def encode_text(self, texts: list[str]) -> Any: ...

    def encode_video(self, paths: list[str]) -> Any: ...


def evaluate_user_model(
    model: UserModel, catalogue: Catalogue, settings: EvalSettings, data: DataSettings, windows: WindowSettings
) -> Evaluation | MomentEvaluation:
    refuse_own_settings(settings)
    encoder = _Batched(model, settings.batch_size or DEFAULT_EMBEDDING_BATCH, Reader(data.reader, data.deadline))
    skipped = LeftOut.before_reading(catalogue, data.strict, settings.max_skipped)

    def encode_bank(captions: Catalogue) -> np.ndarray:
        return encoder.texts(captions.captions.take(captions.sample_rows(MOST_IN_A_BANK)).to_pylist())

    rescoring = Rescoring.of(settings, catalogue, DEFAULT_TEMPERATURE, None, encode_bank)
    evaluation: Evaluation | MomentEvaluation
    if catalogue.queries == "moment":
        if not skipped.accepts_any:  # A segment's faults would otherwise show only after every window is embedded.
            skipped.require_accepted(find_unreadable(catalogue, data))
        texts, embed = encoder.texts(catalogue.query_texts()), partial(encoder.windows, settings=windows)
        evaluation = score_moments(catalogue, texts, embed, windows, rescoring, skipped, DistributedContext())
        gave = embeddings_fingerprint(evaluation.texts, evaluation.predicted)
    else:
        # Our own reader decides what is left out, so that every model gets the same gallery.
        skipped.add_all(find_unreadable(catalogue, data))
        catalogue = catalogue.select(readable_videos(catalogue, skipped))
        texts = encoder.texts(catalogue.query_texts())
        videos = encoder.videos([catalogue.clip(video) for video in range(len(catalogue))])
        evaluation = score_retrieval(catalogue, texts, videos, rescoring)
        gave = embeddings_fingerprint(texts, videos)
    # Objects of one class may have any weights, so the model is known by what it gave.
    about = {"model": type(model).__qualname__, "embeddings_fingerprint": gave, "reader": "the model's own"}
    protocol = {**about, **rescoring.protocol(evaluation.texts), "rerank": 0}
    return with_full_results(evaluation, protocol, skipped, None, clip_contents(evaluation.catalogue))


@contextmanager
def _evaluation_mode(model: UserModel) -> Iterator[None]:
    """Turns off gradients, and dropout in the model or in the modules that it holds."""
    import torch

    candidates = [model, *getattr(model, "__dict__", {}).values()]
    modules = [module for one in candidates if isinstance(one, torch.nn.Module) for module in one.modules()]
    in_training = [module for module in modules if module.training]
    for module in in_training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in in_training:
            module.training = True


class _Batched:
    """Calls a user's model in batches, and checks and normalises what it returns."""

    def __init__(self, model: UserModel, batch_size: int, reader: Reader) -> None:
        self._model = model
        self._batch_size = batch_size
        self._reader = reader
        self._width: int | None = None

    def texts(self, texts: list[str]) -> np.ndarray:
        distinct = {text: number for number, text in enumerate(dict.fromkeys(texts))}  # Equal ones must tie exactly.
        vectors = self._in_batches(
            "text", self._model.encode_text, list(distinct), self._batch_size * _CAPTIONS_PER_CLIP
        )
        return vectors[[distinct[text] for text in texts]]

    def videos(self, clips: list[ClipRef]) -> np.ndarray:
        def encode(batch: list[ClipRef]) -> Any:
            with TemporaryDirectory(prefix="freezeframe-") as folder:
                paths = [self._as_file(clip, Path(folder, str(number))) for number, clip in enumerate(batch)]
                return self._model.encode_video(paths)

        return self._in_batches("video", encode, clips, self._batch_size)

    def windows(self, paths: list[str], settings: WindowSettings) -> Iterator[WindowVectors | MediaError]:
        for path in paths:
            try:
                duration = self._reader.duration(path)
                bounds = window_bounds(duration, settings.window, settings.effective_stride)
                vectors = self.videos([ClipRef(path, *window) for window in bounds.tolist()])
                yield WindowVectors(bounds, vectors, cuts_in_video(self._reader, path, duration))
            except MediaError as error:
                yield error

    def _in_batches(self, modality: str, encode: Callable[[list[Any]], Any], items: list[Any], size: int) -> np.ndarray:
        parts = []
        with ProgressBar(f"embedding {modality}", len(items)) as bar, _evaluation_mode(self._model):
            for start in range(0, len(items), size):
                batch = items[start : start + size]
                parts.append(normalised(encode(batch), f"The result of encode_{modality}", [len(batch)], self._width))
                self._width = parts[-1].shape[1]
                bar.advance(len(batch))
        return np.concatenate(parts)

    def _as_file(self, clip: ClipRef, temporary: Path) -> str:
        """A user's model knows only files, so a segment, a shard's member or an object becomes one."""
        if clip.start is not None:
            temporary = temporary.with_suffix(".mp4")
            temporary.touch()
            self._reader.transcode(clip.path, clip.start, clip.end_within(self._reader.duration(clip.path)), temporary)
        elif Member.of(clip.path) is not None or is_url(clip.path):
            temporary = copy_out(clip.path, temporary)
        else:
            return clip.path
        return str(temporary)
