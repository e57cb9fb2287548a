"""The one way from files and sentences to vectors. Validation, evaluation and `load()` all use it."""

from __future__ import annotations

import os
from typing import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.base import Backend, Shape
from freezeframe.core.console import Bar
from freezeframe.core.errors import DataError, MediaError, ModelError
from freezeframe.core.files import expand
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import Batch, EvalClips
from freezeframe.datasets.faults import reasons_in
from freezeframe.datasets.loader import worker_count
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.transforms import EvalView
from freezeframe.inference.settings import EmbedSettings
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import unit


class Embedder:
    """Embeds text and video in one space, where the dot product of two rows is their score."""

    def __init__(self, model: Model, backend: Backend, settings: EmbedSettings, data: DataSettings) -> None:
        self.model, self.backend, self.settings, self.data = model, backend, settings, data
        self.frames = model.frames_for(settings.frames, "eval.frames")
        pixels = model.architecture.pixels
        self.view = EvalView(model.architecture.video.size, pixels.short_side, pixels.crop, pixels.interpolation)
        self.files = Reader(data.reader, data.deadline)
        self.encoder = backend.encoder(model.network, settings.batch_size, settings.precision)

    @property
    def dim(self) -> int:
        return self.model.architecture.embed_dim

    def prepare(self) -> None:
        """Compiles now what the first calls would have."""
        self.encoder.prepare(Shape(self.frames, self.view.size, self.model.tokenizer.max_tokens))

    def close(self) -> None:
        """Frees the IPUs, if it holds any."""
        self.encoder.close()

    def encode_text(self, texts: str | Iterable[str]) -> Tensor:
        """float32 unit rows (N, dim), on the CPU."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {number} is {text!r}, not a string.")
        tokenizer = self.model.tokenizer
        rows = [tuple(tokenizer.encode(text)) for text in texts]
        # Equal captions are embedded once, so that they tie exactly; sorted, so that little is padding.
        distinct = sorted(set(rows), key=lambda row: (len(row), row))
        vectors = torch.empty(len(distinct), self.dim)
        size = self.encoder.texts_per_call
        with self.backend.session(), Bar("embedding text", len(distinct)) as bar:
            for start in range(0, len(distinct), size):
                part = distinct[start : start + size]
                vectors[start : start + size] = self.encoder.text(*tokenizer.pad(part, self.backend.static_shapes))
                bar.advance(len(part))
        place = {row: number for number, row in enumerate(distinct)}
        return _finite(vectors[[place[row] for row in rows]], lambda row: f"the caption {texts[row]!r}")

    def encode_video(self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Tensor:
        """float32 unit rows (N, dim), on the CPU. Pictures work too. An unreadable file raises."""
        listed = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
        for number, path in enumerate(listed):
            if not isinstance(path, (str, os.PathLike)):
                raise DataError(f"Video {number} is a {type(path).__name__}, not a file's path.")
        names = [str(expand(path)) for path in listed]
        catalogue = Catalogue.from_rows("the given files", names, [""] * len(names))

        def refuse(video: int, reason: str) -> None:
            raise MediaError(catalogue.path(video), reason)

        return self.encode_catalogue(catalogue, refuse)[torch.from_numpy(catalogue.video_of_caption)]

    def encode_catalogue(
        self, catalogue: Catalogue, on_fault: Callable[[int, str], None], backwards: bool = False
    ) -> Tensor:
        """(V, dim). Videos that cannot be read go to `on_fault`, and their rows are zero."""
        vectors = torch.zeros(len(catalogue), self.dim)
        still = catalogue.is_picture & (not self.backend.static_shapes)
        workers = worker_count(self.data.workers)
        with self.backend.session(), Bar("embedding video", len(catalogue)) as bar:
            for chosen, frames, offsets in ((~still, self.frames, self.settings.offsets), (still, 1, 1)):
                videos = np.flatnonzero(chosen).tolist()
                if not videos:
                    continue
                clips = EvalClips(catalogue, self.files, self.view, frames, offsets)
                with self.backend.eval_batches(clips, videos, self.settings.batch_size, workers) as batches:
                    for batch in batches:
                        for video, reason in reasons_in(batch):
                            on_fault(video, reason)
                        self._embed_into(vectors, batch, backwards)
                        bar.advance(len(batch["row"]))
        return _finite(vectors, catalogue.path)

    def _embed_into(self, vectors: Tensor, batch: Batch, backwards: bool) -> None:
        readable = batch["fault"][:, 0] == 0
        if readable.any():
            views = batch["video"][readable]
            embedded = self.encoder.video((views.flip(2) if backwards else views).flatten(0, 1))
            vectors[batch["row"][readable].long()] = unit(embedded.unflatten(0, views.shape[:2]).mean(dim=1))


def _finite(vectors: Tensor, name: Callable[[int], str]) -> Tensor:
    broken = (~vectors.isfinite().all(dim=1)).nonzero().flatten().tolist()
    if broken:
        raise ModelError(
            f"The model gives a non-finite embedding for {name(broken[0])} ({len(broken)} in all). "
            "Its weights are damaged, or it overflows in 16 bits: try eval.precision=fp32."
        )
    return vectors
