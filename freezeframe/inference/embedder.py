"""From captions and clips to embeddings. Validation, evaluation, search and `freezeframe.load` all use this."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Callable, Iterable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from freezeframe.backends.base import Backend
from freezeframe.backends.settings import Feature
from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.batch import (
    Audio,
    Embeddings,
    Features,
    FlatBatch,
    audio_of,
    batch_size_of,
    concatenate,
    map_tensors,
    select,
    text_of,
    video_of,
)
from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import ConfigError, DataError, MediaError, ModelError
from freezeframe.datasets.catalogue import Catalogue, require_caption
from freezeframe.datasets.clips import ClipDataset, EvalSamples, EvalView, errors_in
from freezeframe.datasets.inputs import StoredText, StoredVideo
from freezeframe.datasets.settings import DataSettings
from freezeframe.inference.inputs import InputPlanner, eval_transform
from freezeframe.inference.rescoring import DEFAULT_SHORTLIST
from freezeframe.inference.settings import EmbedSettings
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import l2_normalize
from freezeframe.models.speech import SpeechModel

_STORED_CAPTIONS_AT_ONCE = 1024
_PAIRS_AT_ONCE = 256


class Embedder:
    """A model on a back end, at one number of frames and one image size."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        settings: EmbedSettings,
        data: DataSettings,
        planner: InputPlanner | None = None,
    ) -> None:
        """A model that is training comes with its `planner`, which knows that its weights will change."""
        audio = model.architecture.audio
        backend.capabilities.require([Feature.AUDIO] if audio else [])
        if model.network.video.is_external:
            backend.capabilities.require([Feature.EXTERNAL_MODEL])
            settings = settings.model_copy(update={"batch_size": 1})  # Its frames keep their sizes, which differ.
        self.model = model
        self.backend = backend
        self.settings = settings
        self.data = data
        self.frames = model.frames_for(settings.unswept_frames, "eval.frames")
        self.reader = Reader(data.reader, data.deadline)
        self.planner = planner or InputPlanner(model, backend.capabilities)
        self.batch_size = backend.embedding_batch_size(settings.batch_size, self.frames)
        self.encoder = backend.encoder(model.network, self.batch_size, settings.precision)
        self.speech = SpeechModel(audio, list(model.speech_files)).to(backend.device.torch_device) if audio else None

    def with_frames(self, frames: int, model: Model | None = None) -> Embedder:
        """The same at another number of frames, and if one is given for a resized `model`."""
        other = copy.copy(self)
        other.frames = frames
        if model is not None:
            other.model = model
            other.planner = InputPlanner(model, self.backend.capabilities, self.planner.training)
            other.encoder = self.backend.encoder(model.network, self.batch_size, self.settings.precision)
        return other

    def with_settings(self, settings: EmbedSettings, data: DataSettings) -> Embedder:
        """Another embedder of the same model. What those settings leave unset stays as it is in this one."""
        self.encoder.pause()  # Two compiled programs cannot share IPUs.
        changes = [{name: getattr(given, name) for name in given.model_fields_set} for given in (settings, data)]
        return Embedder(
            self.model,
            self.backend,
            self.settings.model_copy(update=changes[0]),
            self.data.model_copy(update=changes[1]),
        )

    @property
    def dim(self) -> int:
        return self.model.architecture.embed_dim

    def close(self) -> None:
        """Releases the device for good."""
        self.encoder.close()

    def encode_text(self, texts: str | Iterable[str], with_tokens: bool = False) -> Embeddings:
        texts = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {number} is {text!r}, not a string.")
            require_caption(text, f"Text {number}")
        tokenizer, size = self.model.tokenizer, self.encoder.texts_per_call
        captions = [tuple(tokenizer.encode(text)) for text in texts]
        # Equal captions are embedded once, so that they tie exactly. Sorting them by length saves padding.
        distinct = sorted(set(captions), key=lambda ids: (len(ids), ids))
        own = self.backend.distributed.shard(list(range(len(distinct))))
        parts = []
        with self.backend.session(), ProgressBar("embedding text", len(own)) as bar:
            for start in range(0, len(own), size):
                indices = own[start : start + size]
                batch = tokenizer.pad([distinct[index] for index in indices], self.backend.capabilities.static_shapes)
                parts.append(_Part(indices, _without_padding(self.encoder.encode_text(batch, with_tokens))))
                bar.advance(len(indices))
        index_of = {ids: index for index, ids in enumerate(distinct)}
        embeddings = select(self._gather(parts, len(distinct)), [index_of[ids] for ids in captions])
        return require_finite(embeddings, lambda index: f"the caption {texts[index]!r}")

    def encode_captions(self, catalogue: Catalogue, rows: np.ndarray, with_tokens: bool = False) -> Embeddings:
        """Those captions of a catalogue, from a store's features if the model can use them."""
        captions = catalogue.captions.take(rows).to_pylist()
        source = self.planner.plan_text(catalogue)
        if not isinstance(source, StoredText):
            return self.encode_text(captions, with_tokens)
        if not with_tokens:
            source = replace(source, token_width=None)
        # Equal captions are embedded once, so that they tie exactly.
        distinct = list(dict(zip(captions, catalogue.video_of_caption[rows])).items())
        parts = []
        with self.backend.session():
            for start in range(0, len(distinct), _STORED_CAPTIONS_AT_ONCE):
                chosen = distinct[start : start + _STORED_CAPTIONS_AT_ONCE]
                samples = [source.load(catalogue, video, caption) for caption, video in chosen]
                features = text_of({**source.pad(samples), **default_collate(samples)})
                indices = list(range(start, start + len(chosen)))
                parts.append(_Part(indices, self.encoder.encode_text(features, with_tokens)))
        index_of = {caption: index for index, (caption, _) in enumerate(distinct)}
        embeddings = select(_assemble(parts, len(distinct), self.dim), [index_of[caption] for caption in captions])
        return require_finite(embeddings, lambda index: f"the caption {captions[index]!r}")

    def encode_query_bank(self, catalogue: Catalogue, count: int) -> Tensor:
        """(count at most, E): a fixed choice of a catalogue's captions."""
        return self.encode_captions(catalogue, catalogue.sample_rows(count)).vector

    def encode_clips(
        self, video: Tensor | Features, audio: Audio | None = None, with_tokens: bool = False, views: int = 1
    ) -> Embeddings:
        """The one way in which a video is embedded. `video` has the leading axes (B, views * T).

        A clip's vector is the mean over its views, and its tokens are those of all views.
        """
        count = batch_size_of(video)
        video = map_tensors(lambda tensor: tensor.unflatten(1, (views, -1)).flatten(0, 1), video)
        audio = map_tensors(lambda tensor: tensor.repeat_interleave(views, dim=0), audio)
        each_view = self.encoder.encode_video(video, audio, with_tokens)
        vector = l2_normalize(each_view.vector.unflatten(0, (count, views)).mean(dim=1))
        if each_view.tokens is None:
            return Embeddings(vector)
        tokens = each_view.tokens.unflatten(0, (count, views)).flatten(1, 2)
        # A picture's tokens are repeated until it has as many as a clip. The reranker scores that the same.
        frames = views * (video.pooled if isinstance(video, Features) else video).shape[1]
        return Embeddings(vector, tokens.repeat(1, self.frames * self.settings.offsets // frames, 1))

    def encode_windows(self, frames: Tensor, layout: Tensor, with_tokens: bool = False) -> Embeddings:
        """Clips that may share frames: `layout` (B, T) indexes `frames` (F, 3, S, S)."""
        network = self.model.network
        if network.video.mixes_frames or not (network.video.per_frame and isinstance(self.encoder, TorchEncoder)):
            return self.encode_clips(frames[layout], with_tokens=with_tokens)
        # A per-frame backbone needs to see a shared frame only once.
        with_patches = with_tokens and network.needs_video_tokens
        batches = frames.split(self.encoder.clips_per_call * self.frames)
        features = [select(self.encoder.run(network.video.features, batch[None], with_patches), 0) for batch in batches]
        return self.encode_clips(select(concatenate(features), layout), with_tokens=with_tokens)

    def encode_catalogue(self, catalogue: Catalogue) -> Tensor:
        """(C, E): the video of each row. An unreadable one raises."""

        def refuse(video: int, error: MediaError) -> None:
            raise error

        (embedded,) = encode_videos([self], catalogue, refuse)
        return embedded.embeddings.vector[torch.from_numpy(catalogue.video_of_caption)]

    def dataset(self, catalogue: Catalogue) -> ClipDataset:
        """Where its clips come from. It raises for a store that this model cannot use."""
        frames = self.frames * self.settings.offsets
        clips = self.planner.plan_inputs(catalogue, frames, eval_transform(self.model), self.reader, self.reader)
        if self.settings.offsets > 1 and self.model.network.video.mixes_frames and isinstance(clips.video, StoredVideo):
            raise ConfigError("This model sees a clip's frames together, so eval.offsets needs files, not features.")
        return replace(clips, text=None)

    def shortlist_length(self, asked: int | None, setting: str) -> int:
        """How many of the first stage's best to rerank. `setting` names `asked` in errors."""
        has_reranker = self.model.network.reranker is not None
        if asked is None:
            asked = DEFAULT_SHORTLIST if has_reranker else 0
        if asked and not has_reranker:
            raise ConfigError(f"{setting} needs a model that was trained with model.reranker, and this one was not.")
        self.backend.capabilities.require([Feature.RERANKER] if asked else [])
        return asked

    def rerank(self, text: Embeddings, video: Embeddings, pairs: np.ndarray) -> np.ndarray:
        """(P,): what the reranker adds to the cosine of each of `pairs` (P, 2), indices into `text` and `video`."""
        upload = self.backend.device.upload
        gains = [torch.empty(0)]
        with self.backend.session(), torch.no_grad():
            for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                captions, clips = torch.from_numpy(pairs[start : start + _PAIRS_AT_ONCE]).T
                own_text, own_video = upload(select(text, captions)), upload(select(video, clips))
                gains.append(self.model.network.rerank_pairs(own_text, own_video).cpu())
        return torch.cat(gains).numpy()

    def _gather(self, parts: list[_Part], count: int) -> Embeddings:
        """Joins the parts of all processes."""
        shards = self.backend.distributed.all_gather_object(parts)
        return _assemble([part for shard in shards for part in shard], count, self.dim)


class EmbeddedVideos(NamedTuple):
    embeddings: Embeddings  # Zeros for videos that cannot be read.
    first_batch: Tensor | Features | None  # Inputs with which the encoder can be timed.


def encode_videos(
    embedders: Sequence[Embedder],
    catalogue: Catalogue,
    on_error: Callable[[int, MediaError], None],
    with_tokens: bool = False,
    reverse: bool = False,
) -> list[EmbeddedVideos]:
    """One pass over a catalogue's videos, for one embedder or for all of a sweep's. `reverse` plays clips backwards."""
    first, backend = embedders[0], embedders[0].backend
    datasets = [embedder.dataset(catalogue) for embedder in embedders]
    datasets[1:] = [replace(dataset, audio=None) for dataset in datasets[1:]]  # All share the first one's audio.
    only_stored = all(isinstance(dataset.video, StoredVideo) for dataset in datasets)
    workers = 0 if only_stored else backend.loader_workers(first.data.workers)
    own = np.array(backend.distributed.shard(list(range(len(catalogue)))), np.int64)
    # Pictures are batched apart as single frames, unless every batch must have one shape.
    is_picture = catalogue.is_picture[own] & (not backend.capabilities.static_shapes)

    parts: list[list[_Part]] = [[] for _ in embedders]
    first_batches: dict[int, Tensor | Features] = {}
    errors: dict[int, MediaError] = {}

    def embed_batch(batch: FlatBatch, offsets: int) -> None:
        readable = batch["error"][:, 0] == 0
        if not readable.any():
            return
        kept = slice(None) if readable.all() else readable  # A mask would copy the batch out of pinned memory.
        views = [EvalSamples.view_of(batch, number) for number in range(len(embedders))]
        audio = audio_of(first.speech.encode_waveforms(views[0])) if first.speech else None
        for number, (embedder, view) in enumerate(zip(embedders, views)):
            video = select(video_of(view), kept)
            if reverse:
                video = _reversed(video, offsets)
            first_batches.setdefault(number, video)
            embeddings = embedder.encode_clips(video, select(audio, kept), with_tokens, offsets)
            parts[number].append(_Part(batch["video_index"][readable].tolist(), embeddings))

    with backend.session(), ProgressBar("embedding video", len(own)) as bar:
        for pictures in np.unique(is_picture):
            offsets = 1 if pictures else first.settings.offsets
            positions = [uniform_positions(1 if pictures else one.frames, offsets).ravel() for one in embedders]
            samples = EvalSamples([EvalView(*pair) for pair in zip(datasets, positions)], first.reader)
            videos = own[is_picture == pictures].tolist()
            with backend.eval_batches(samples, videos, first.batch_size, workers) as batches:
                for batch in batches:
                    for index, error in errors_in(batch, catalogue).items():
                        errors[index] = error
                        on_error(index, error)
                    embed_batch(batch, offsets)
                    bar.advance(len(batch["error"]))
    for shard_errors in backend.distributed.all_gather_object(errors):
        for index in shard_errors.keys() - errors.keys():
            on_error(index, shard_errors[index])
    gathered = [require_finite(first._gather(own_parts, len(catalogue)), catalogue.path) for own_parts in parts]
    return [EmbeddedVideos(embeddings, first_batches.get(number)) for number, embeddings in enumerate(gathered)]


def _reversed(video: Tensor | Features, views: int) -> Tensor | Features:
    return map_tensors(lambda tensor: tensor.unflatten(1, (views, -1)).flip(2).flatten(1, 2), video)


class _Part(NamedTuple):
    indices: list[int]  # Where its embeddings belong in the whole.
    embeddings: Embeddings


def _assemble(parts: list[_Part], count: int, dim: int) -> Embeddings:
    """`count` embeddings, with zeros where no part has any. Shorter sequences of tokens are padded."""
    vector = torch.zeros(count, dim)
    length = max((part.tokens.shape[1] for _, part in parts if part.tokens is not None), default=0)
    tokens = torch.zeros(count, length, dim) if length else None
    mask = torch.zeros(count, length, dtype=torch.bool) if any(part.mask is not None for _, part in parts) else None
    for indices, part in parts:
        vector[indices] = part.vector
        for whole, own in ((tokens, part.tokens), (mask, part.mask)):
            if whole is not None and own is not None:
                whole[indices, : own.shape[1]] = own
    return Embeddings(vector, tokens, mask)


def _without_padding(text: Embeddings) -> Embeddings:
    """SigLIP pads to its full length, and most of that need not be kept."""
    if text.tokens is None or text.mask is None:
        return text
    length = int(text.mask.sum(dim=1).max())
    return Embeddings(text.vector, text.tokens[:, :length].clone(), text.mask[:, :length].clone())


def require_finite(embeddings: Embeddings, name_of: Callable[[int], str]) -> Embeddings:
    totals = embeddings.vector.sum(dim=1)
    if embeddings.tokens is not None:
        totals = totals + embeddings.tokens.sum(dim=(1, 2))
    if broken := (~totals.isfinite()).nonzero().flatten().tolist():
        raise ModelError(
            f"The model gives a non-finite embedding for {name_of(broken[0])} ({len(broken)} in all). "
            "Its weights are damaged, or it overflows in 16 bits: try eval.precision=fp32."
        )
    return embeddings
