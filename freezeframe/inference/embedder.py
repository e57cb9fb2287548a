"""The one way from files and sentences to vectors. Validation, evaluation and `load()` all use it."""

from __future__ import annotations

import math
import os
from typing import Iterable

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.base import Backend, Encoder, Shape
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.core.paths import escape_name, expand
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue, require_caption
from freezeframe.datasets.loader import worker_count
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.store import store_of
from freezeframe.datasets.stored_clips import padded
from freezeframe.inference.passes import VideoPass
from freezeframe.inference.reranking import USUAL_SHORTLIST
from freezeframe.inference.rows import pooled, require_finite
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.signatures import Signatures
from freezeframe.inference.sweep import Sweep
from freezeframe.inference.viewer import Viewer
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import Model
from freezeframe.models.speech import SpeechModel

_STORED_ROWS, _PAIRS = 1024, 256


class Embedder:
    """Embeds text and video in one space, where the dot product of two rows is their score."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        settings: EmbedSettings,
        data: DataSettings,
        growth: str = "linear",
        training: bool = False,
    ) -> None:
        """`growth` is `model.grow_frames`. `training` says that trainable weights will change between calls."""
        sound = model.architecture.sound
        if sound and not backend.takes_vectors:
            raise ConfigError("A model that hears cannot run on IPUs. Set backend=cpu or cuda.")
        self.model, self.backend, self.data, self.bank = model, backend, data, model.bank
        self.files = Reader(data.reader, data.deadline)

        def encoder_for(model: Model) -> Encoder:
            return backend.encoder(model.network, settings.batch_size, settings.precision)

        frames = model.frames_for(settings.unswept_frames, "eval.frames")
        self.encoder, self.signatures = encoder_for(model), Signatures(model, training, backend.takes_vectors)
        self.viewer = Viewer(model, self.encoder, self.signatures, frames, settings.offsets)
        # A sweep must not change which model a run keeps.
        self.sweep = Sweep(self.viewer, settings, growth, encoder_for, with_own=training)
        speech = SpeechModel(sound, list(model.speech_files)).to(backend.device) if sound else None
        self.videos = VideoPass(backend, self.files, speech, settings.batch_size, worker_count(data.workers))

    @property
    def dim(self) -> int:
        return self.model.architecture.embed_dim

    @property
    def temperature(self) -> float:
        return math.exp(-self.model.network.logit_scale.item())

    def prepare(self) -> None:
        """Compiles now what the first calls would have."""
        self.encoder.prepare("text", Shape(1, self.viewer.view.size, self.model.tokenizer.max_tokens))
        for viewer in self.sweep.viewers:
            viewer.encoder.prepare("video", Shape(viewer.frames, viewer.view.size, 1))

    def pause(self) -> None:
        """Frees the device. The next call takes up whatever weights the network then has."""
        for encoder in self.sweep.encoders:
            encoder.pause()

    def close(self) -> None:
        """Frees the device for good."""
        for encoder in self.sweep.encoders:
            encoder.close()

    def encode_video(self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Tensor:
        """float32 unit rows (N, dim), on the CPU. An unreadable file raises."""
        listed = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
        for number, path in enumerate(listed):
            if not isinstance(path, (str, os.PathLike)):
                raise DataError(f"Video {number} is a {type(path).__name__}, not a file's path.")
        names = [escape_name(str(expand(path))) for path in listed]
        catalogue = Catalogue.from_rows("the given files", names, [""] * len(names))

        def refuse(video: int, error: MediaError) -> None:
            raise error

        return self.videos([self.viewer], catalogue, refuse)[0].rows[torch.from_numpy(catalogue.video_of_caption), 0]

    def text_rows(self, texts: str | Iterable[str], with_parts: bool = False) -> Tensor:
        """(N, 1 + L, dim): each vector, and `with_parts` what else the reranker takes."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {number} is {text!r}, not a string.")
            require_caption(text, f"Text {number}")
        tokenizer, distributed = self.model.tokenizer, self.backend.distributed
        rows = [tuple(tokenizer.encode(text)) for text in texts]
        # Equal captions are embedded once, so that they tie exactly; sorted, so that little is padding.
        distinct = sorted(set(rows), key=lambda row: (len(row), row))
        size, mine, batches = self.encoder.texts_per_call, distributed.shard(list(range(len(distinct)))), []
        with self.backend.session(), ProgressBar("embedding text", len(mine)) as bar:
            for start in range(0, len(mine), size):
                part = [distinct[number] for number in mine[start : start + size]]
                batch = self._captions(with_parts, *tokenizer.pad(part, self.backend.static_shapes))
                batches.append(batch[:, : 1 + max(map(len, part))].clone())
                bar.advance(len(part))
        place = {row: number for number, row in enumerate(distinct)}
        found = pooled(distributed, len(distinct), self.dim, mine, batches)[[place[row] for row in rows]]
        return require_finite(found, lambda row: f"the caption {texts[row]!r}")

    def caption_rows(self, catalogue: Catalogue, rows: np.ndarray, with_parts: bool = False) -> Tensor:
        """Likewise for those captions of a catalogue, from a store's vectors where there are any."""
        captions, stored = catalogue.captions.take(rows).to_pylist(), self.signatures.text_is_stored(catalogue)
        if not stored:
            return self.text_rows(captions, with_parts)
        owners = list(dict(zip(captions, catalogue.video_of_caption[rows])).items())  # Equal captions must tie exactly.
        columns, batches = ["vector", *["tokens"] * (with_parts and self.model.architecture.reranks_tokens)], []
        with self.backend.session():
            for start in range(0, len(owners), _STORED_ROWS):
                part = owners[start : start + _STORED_ROWS]
                vectors, *words = (padded([store_of(catalogue, v).of_caption(c, t) for t, v in part]) for c in columns)
                batches.append(self._captions(with_parts, vectors, words[0].any(dim=2) if words else vectors, *words))
        place = {text: number for number, (text, _) in enumerate(owners)}
        found = pooled(DistributedContext(), len(owners), self.dim, list(range(len(owners))), batches)[
            [place[t] for t in captions]
        ]
        return require_finite(found, lambda row: f"the caption {captions[row]!r}")

    def _captions(self, with_parts: bool, *inputs: Tensor) -> Tensor:
        if not with_parts:
            return self.encoder.text(*inputs)[:, None]
        assert isinstance(self.encoder, TorchEncoder), "`shortlist` refuses to rerank on IPUs"
        return self.encoder.captions(*inputs)

    def encode_bank(self, catalogue: Catalogue, count: int) -> Tensor:
        """(count at most, dim): a fixed choice of its captions."""
        return self.caption_rows(catalogue, np.sort(rng_for("bank").permutation(len(catalogue.captions))[:count]))[:, 0]

    def shortlist(self, asked: int | None, setting: str) -> int:
        """How many of the first stage's best to rerank; by default, some if the model has a reranker."""
        has_one = self.model.network.reranker is not None
        count = USUAL_SHORTLIST * has_one if asked is None else asked
        if count and not has_one:
            raise ConfigError(f"{setting} needs a model that was trained with model.reranker, and this one was not.")
        if count and not self.backend.takes_vectors:
            raise ConfigError(f"The reranker cannot run on IPUs. Set backend=cpu or cuda, or turn {setting} off.")
        return count

    def gains(self, captions: Tensor, clips: Tensor, pairs: np.ndarray) -> np.ndarray:
        """(P,): what the reranker adds to the cosine of each of `pairs` (P, 2), rows of `captions` and `clips`."""
        found, device = [torch.empty(0)], self.backend.device
        with self.backend.session(), torch.no_grad():
            for part in torch.from_numpy(pairs).split(_PAIRS) if len(pairs) else []:
                sides = (rows[part[:, side], None].to(device) for side, rows in enumerate((captions, clips)))
                found.append(self.model.network.gains(*sides).flatten().cpu())
        return torch.cat(found).numpy()
