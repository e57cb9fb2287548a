"""From captions and clips to embeddings. Validation, evaluation, search and `freezeframe.load` all use this."""

from __future__ import annotations

import copy
import math
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Callable, Generator, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from freezeframe.backends.base import Backend
from freezeframe.backends.settings import Feature
from freezeframe.batch import (
    Audio,
    Embeddings,
    FlatBatch,
    Processed,
    VideoInputs,
    audio_of,
    batch_size_of,
    concatenate,
    frames_of,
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
from freezeframe.datasets.store import Store
from freezeframe.inference import query_scoring
from freezeframe.inference.inputs import InputPlanner
from freezeframe.inference.rescoring import DEFAULT_SHORTLIST
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.spec import resolve
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.layers import l2_normalize
from freezeframe.models.speech import SpeechModel

_STORED_CAPTIONS_AT_ONCE = 1024
_PAIRS_AT_ONCE = 256


class Embedder:
    """A model on a back end, at one number of frames and one image size."""

    def __init__(
        self,
        model: ModelBundle,
        backend: Backend,
        settings: EmbedSettings,
        data: DataSettings,
        planner: InputPlanner | None = None,
    ) -> None:
        """A model that is training comes with its `planner`, which knows that its weights will change."""
        audio = model.architecture.audio
        backend.capabilities.require([Feature.AUDIO] if audio else [])
        backend.capabilities.require([Feature.FOCUS] if model.network.video.focuses else [])
        backend.capabilities.require([] if model.network.has_static_shapes else [Feature.DYNAMIC_SHAPES])
        self.model = model
        self.backend = backend
        self.settings = settings
        self.data = data
        self.reader = Reader(data.reader, data.deadline)
        self.planner = planner or InputPlanner(model, backend.capabilities)
        frames = model.frames_for(settings.unswept_frames, "eval.frames")
        self.spec, self.runtime = resolve(model, backend, settings, frames)
        self.speech = SpeechModel(audio, list(model.speech_files)).to(backend.device.torch_device) if audio else None

    def with_frames(self, frames: int, model: ModelBundle | None = None) -> Embedder:
        """The same at another number of frames, and if one is given for a resized `model`."""
        other = copy.copy(self)
        if model is not None:
            other.model = model
            other.planner = InputPlanner(model, self.backend.capabilities, self.planner.training)
            other.spec, other.runtime = resolve(model, self.backend, self.settings, self.frames)
        other.spec = replace(other.spec, frames=frames)
        return other

    def for_training_clips(self, catalogue: Catalogue) -> Embedder:
        """The same, at no more frames than their stores hold, since `data.cached_frames` may have left few."""
        stores = [source for source in catalogue.sources if isinstance(source, Store)]
        tables = [store.signatures.get("vision") or store.signatures["frames"] for store in stores]
        held = min((table["count"] for table in tables), default=math.inf)
        if held >= self.frames * self.settings.offsets:
            return self
        other = self.with_frames(min(self.frames, int(held)))
        other.settings = self.settings.model_copy(update={"offsets": 1})
        return other

    def for_windows(self) -> Embedder:
        """The same, with the shortcuts that suit sliding windows."""
        other = copy.copy(self)
        if self.spec.merged_tokens:
            other.spec, other.runtime = resolve(self.model, self.backend, self.settings, self.frames, for_windows=True)
        return other

    def with_settings(self, settings: EmbedSettings, data: DataSettings) -> Embedder:
        """Another embedder of the same model. What those settings leave unset stays as it is in this one."""
        self.runtime.pause()  # Two compiled programs cannot share IPUs.
        changes = [{name: getattr(given, name) for name in given.model_fields_set} for given in (settings, data)]
        return Embedder(
            self.model,
            self.backend,
            self.settings.model_copy(update=changes[0]),
            self.data.model_copy(update=changes[1]),
        )

    @property
    def frames(self) -> int:
        return self.spec.frames

    @property
    def dim(self) -> int:
        return self.model.architecture.output_dim

    def close(self) -> None:
        """Releases the device for good."""
        self.runtime.close()

    def encode_text(self, texts: str | Iterable[str], with_tokens: bool = False) -> Embeddings:
        texts = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {number} is {text!r}, not a string.")
            require_caption(text, f"Text {number}")
        tokenizer, is_static = self.model.tokenizer, self.backend.capabilities.static_shapes
        captions = [tuple(tokenizer.encode(text)) for text in texts]
        # Equal captions are embedded once, so that they tie exactly. Sorting them by length saves padding.
        distinct = sorted(set(captions), key=lambda ids: (len(ids), ids))
        text_with = dict(zip(captions, texts))
        own = self.backend.distributed.shard(list(range(len(distinct))))
        parts = []
        with self.backend.session(), ProgressBar("embedding text", len(own)) as bar:
            for length, indices in self._text_batches(own, [len(distinct[index]) for index in own]):
                batch = tokenizer.encode_batch(
                    [text_with[distinct[index]] for index in indices], length if is_static else None
                )
                parts.append(_Part(indices, _without_padding(self.runtime.encode_text(batch, with_tokens))))
                bar.advance(len(indices))
        index_of = {ids: index for index, ids in enumerate(distinct)}
        embeddings = select(self._gather(parts, len(distinct)), [index_of[ids] for ids in captions])
        return require_finite(embeddings, lambda index: f"the caption {texts[index]!r}")

    def _text_batches(self, indices: list[int], lengths: list[int]) -> Iterator[tuple[int, list[int]]]:
        """Batches of texts whose `lengths` ascend, each with its static length. Paragraphs go apart from sentences."""
        tokenizer, is_static = self.model.tokenizer, self.backend.capabilities.static_shapes
        for length, pairs in groupby(zip(indices, lengths), lambda pair: tokenizer.static_length(pair[1])):
            group = [index for index, _ in pairs]
            size = self.runtime.texts_per_call
            if not is_static:  # A batch of paragraphs then takes about the memory of one of sentences.
                size = max(1, size * tokenizer.static_length() // length)
            for start in range(0, len(group), size):
                yield length, group[start : start + size]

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
                features = text_of({**source.collate(samples, len(samples)), **default_collate(samples)})
                indices = list(range(start, start + len(chosen)))
                parts.append(_Part(indices, self.runtime.encode_text(features, with_tokens)))
        index_of = {caption: index for index, (caption, _) in enumerate(distinct)}
        embeddings = select(_assemble(parts, len(distinct), self.dim), [index_of[caption] for caption in captions])
        return require_finite(embeddings, lambda index: f"the caption {captions[index]!r}")

    def encode_query_bank(self, catalogue: Catalogue, count: int) -> Tensor:
        """(count at most, E): a fixed choice of a catalogue's captions."""
        return self.encode_captions(catalogue, catalogue.sample_rows(count)).vector

    def encode_clips(
        self, video: VideoInputs, audio: Audio | None = None, with_tokens: bool = False, views: int = 1
    ) -> Embeddings:
        """The one way in which a video is embedded. `video` has the leading axes (B, views * T).

        A clip's vector is the mean over its views, and its tokens are those of all views.
        """
        if not isinstance(video, Processed):  # A processor has had each view as a clip already.
            video = map_tensors(lambda tensor: tensor.unflatten(1, (views, -1)).flatten(0, 1), video)
        count = batch_size_of(video) // views
        audio = map_tensors(lambda tensor: tensor.repeat_interleave(views, dim=0), audio)
        each_view = self.runtime.encode_video(video, audio, with_tokens)
        vector = l2_normalize(each_view.vector.unflatten(0, (count, views)).mean(dim=1))
        if each_view.tokens is None:
            return Embeddings(vector)
        tokens = each_view.tokens.unflatten(0, (count, views)).flatten(1, 2)
        # A picture's tokens are repeated until it has as many as a clip. The reranker scores that the same.
        repeats = self.settings.offsets // views
        if self.model.network.reranker is not None:  # Its tokens are by frame, and query scoring's are not.
            repeats = self.frames * self.settings.offsets // (views * frames_of(video))
        return Embeddings(vector, tokens.repeat(1, repeats, 1))

    def encode_windows(self, frames: list[Tensor | Processed], layout: Tensor, with_tokens: bool) -> Embeddings:
        """Clips that share frames, for a runtime that `sees_frames_alone`. `layout` (B, T) indexes one-frame clips."""
        network = self.model.network
        with_patches = with_tokens and network.needs_video_tokens
        features = concatenate([self.runtime.video_features(batch, with_patches) for batch in frames])
        return self.encode_clips(select(select(features, (slice(None), 0)), layout), with_tokens=with_tokens)

    def encode_catalogue(self, catalogue: Catalogue) -> Tensor:
        """(C, E): the video of each row. An unreadable one raises."""

        def refuse(video: int, error: MediaError) -> None:
            raise error

        (embedded,) = encode_videos([self], catalogue, refuse)
        return embedded.embeddings.vector[torch.from_numpy(catalogue.video_of_caption)]

    def dataset(self, catalogue: Catalogue) -> ClipDataset:
        """Where its clips come from. It raises for a store that this model cannot use."""
        return self.planner.for_embedding(catalogue, self.frames, self.settings.offsets, self.reader)

    def shortlist_length(self, asked: int | None, setting: str) -> int:
        """How many of the first stage's best to rerank. `setting` names `asked` in errors."""
        has_reranker = self.model.network.reranks
        if asked is None:
            asked = DEFAULT_SHORTLIST if has_reranker else 0
        if asked and not has_reranker:
            raise ConfigError(f"{setting} needs a model with model.reranker or model.query_scoring.")
        self.backend.capabilities.require([Feature.RERANKER] if asked else [])
        return asked

    def rerank(self, text: Embeddings, video: Embeddings, pairs: np.ndarray) -> np.ndarray:
        """(P,): what the reranker adds to the cosine of each of `pairs` (P, 2), indices into `text` and `video`."""
        upload, network = self.backend.device.upload, self.model.network
        gains_of = query_scoring.gains if network.reranker is None else network.rerank_pairs
        gains = [torch.empty(0)]
        with self.backend.session(), torch.no_grad():
            for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                captions, clips = torch.from_numpy(pairs[start : start + _PAIRS_AT_ONCE]).T
                own_text, own_video = upload(select(text, captions)), upload(select(video, clips))
                gains.append(gains_of(own_text, own_video).cpu())
        return torch.cat(gains).numpy()

    def rerank_bias(self, video: Embeddings, bank: Tensor | None) -> np.ndarray:
        """(V,): what reranking takes from each video's scores. Only query scoring with a query `bank` takes any."""
        if bank is None or not self.model.architecture.query_scoring:
            return np.zeros(len(video.vector), np.float32)
        return query_scoring.neighbour_bias(video, bank).numpy()

    def _gather(self, parts: list[_Part], count: int) -> Embeddings:
        """Joins the parts of all processes."""
        shards = self.backend.distributed.all_gather_object(parts)
        return _assemble([part for shard in shards for part in shard], count, self.dim)


class EmbeddedVideos(NamedTuple):
    embeddings: Embeddings  # Zeros for videos that cannot be read.
    first_batch: tuple[VideoInputs, int] | None  # Inputs and their number of views, with which to time the runtime.


class EmbeddedBatch(NamedTuple):
    videos: list[int]  # Those that could be read.
    errors: dict[int, MediaError]
    # Each has an entry for each embedder, or none if no video could be read.
    embeddings: list[Embeddings]
    inputs: list[tuple[VideoInputs, int]]


def embedded_batches(
    embedders: Sequence[Embedder],
    catalogue: Catalogue,
    videos: np.ndarray,
    with_tokens: bool = False,
    reverse: bool = False,
) -> Generator[EmbeddedBatch, None, None]:
    """This process's pass over some of a catalogue's videos: in their order, but with any pictures after the rest."""
    first, backend = embedders[0], embedders[0].backend
    datasets = [embedder.dataset(catalogue) for embedder in embedders]
    datasets[1:] = [replace(dataset, audio=None) for dataset in datasets[1:]]  # All share the first one's audio.
    only_stored = all(isinstance(dataset.video, StoredVideo) for dataset in datasets)
    workers = 0 if only_stored else backend.loader_workers(first.data.workers)
    batch_size = first.runtime.options.batch_size
    # Pictures are batched apart as single frames, unless every batch must have one shape.
    is_picture = catalogue.is_picture[videos] & (not backend.capabilities.static_shapes)

    def embed_batch(batch: FlatBatch, offsets: int) -> EmbeddedBatch:
        readable = batch["error"][:, 0] == 0
        embedded = EmbeddedBatch(batch["video_index"][readable].tolist(), errors_in(batch, catalogue), [], [])
        if not readable.any():
            return embedded
        views = [EvalSamples.view_of(batch, number) for number in range(len(embedders))]
        audio = audio_of(first.speech.encode_waveforms(views[0])) if first.speech else None
        for embedder, view in zip(embedders, views):
            embedded.inputs.append((video_of(view), offsets))
            embeddings = embedder.encode_clips(video_of(view), audio, with_tokens, offsets)
            embedded.embeddings.append(select(embeddings, readable))
        return embedded

    with ProgressBar("embedding video", len(videos)) as bar:
        for pictures in np.unique(is_picture):
            offsets = 1 if pictures else first.settings.offsets
            positions = [uniform_positions(1 if pictures else one.frames, offsets) for one in embedders]
            positions = [np.flip(own, axis=1) for own in positions] if reverse else positions
            samples = EvalSamples([EvalView(*pair) for pair in zip(datasets, positions)], first.reader, batch_size)
            with backend.eval_batches(samples, videos[is_picture == pictures].tolist(), batch_size, workers) as batches:
                for batch in batches:
                    yield embed_batch(batch, offsets)
                    bar.advance(len(batch["error"]))


def encode_videos(
    embedders: Sequence[Embedder],
    catalogue: Catalogue,
    on_error: Callable[[int, MediaError], None],
    with_tokens: bool = False,
    reverse: bool = False,
) -> list[EmbeddedVideos]:
    """One pass over a catalogue's videos, for one embedder or for all of a sweep's. `reverse` plays clips backwards."""
    first, backend = embedders[0], embedders[0].backend
    own = np.array(backend.distributed.shard(list(range(len(catalogue)))), np.int64)
    parts: list[list[_Part]] = [[] for _ in embedders]
    first_batches: dict[int, tuple[VideoInputs, int]] = {}
    errors: dict[int, MediaError] = {}
    with backend.session(), closing(embedded_batches(embedders, catalogue, own, with_tokens, reverse)) as batches:
        for batch in batches:
            for index, error in batch.errors.items():
                errors[index] = error
                on_error(index, error)
            for number, embeddings in enumerate(batch.embeddings):
                first_batches.setdefault(number, batch.inputs[number])
                parts[number].append(_Part(batch.videos, embeddings))

    for shard_errors in backend.distributed.all_gather_object(errors):
        for index in shard_errors.keys() - errors.keys():
            on_error(index, shard_errors[index])
    gathered = [require_finite(first._gather(own_parts, len(catalogue)), catalogue.path) for own_parts in parts]
    return [EmbeddedVideos(embeddings, first_batches.get(number)) for number, embeddings in enumerate(gathered)]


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
