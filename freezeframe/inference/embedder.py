"""The one way from files and sentences to vectors. Validation, evaluation and `load()` all use it."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack, closing
from typing import Callable, Generator, Iterable

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.base import Backend, Shape
from freezeframe.core.console import Bar, warn_once
from freezeframe.core.errors import ConfigError, DataError, MediaError, ModelError
from freezeframe.core.files import expand
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.clips import Batch, EvalClips
from freezeframe.datasets.faults import reasons_in
from freezeframe.datasets.loader import worker_count
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.stored import Store, store_of
from freezeframe.datasets.stored_clips import StoredEvalClips, StoredParts
from freezeframe.datasets.transforms import EvalView
from freezeframe.inference.hubs import popularity
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.signatures import Signatures
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import unit
from freezeframe.models.speech import SpeechModel, pooled

_STORED_ROWS = 4096


def view_of(model: Model) -> EvalView:
    pixels = model.architecture.pixels
    return EvalView(model.architecture.video.size, pixels.short_side, pixels.crop, pixels.interpolation)


class Embedder:
    """Embeds text and video in one space, where the dot product of two rows is their score."""

    def __init__(
        self, model: Model, backend: Backend, settings: EmbedSettings, data: DataSettings, training: bool = False
    ) -> None:
        """`training` says that the model's trainable weights will change between calls."""
        if model.architecture.sound and not backend.takes_vectors:
            raise ConfigError("A model that hears cannot run on IPUs. Set backend=cpu or cuda.")
        self.model, self.backend, self.settings, self.data = model, backend, settings, data
        self.frames, self.view = model.frames_for(settings.frames, "eval.frames"), view_of(model)
        self.files, self.bank = Reader(data.reader, data.deadline), model.bank
        self.encoder = backend.encoder(model.network, settings.batch_size, settings.precision)
        self._signatures = Signatures(model, training, backend.takes_vectors)
        sound = model.architecture.sound
        self._speech = SpeechModel(sound, list(model.speech_files)).to(backend.device) if sound else None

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
        size, mine, parts = self.encoder.texts_per_call, self.backend.team.share_of(list(range(len(distinct)))), []
        with self.backend.session(), Bar("embedding text", len(mine)) as bar:
            for start in range(0, len(mine), size):
                part = [distinct[number] for number in mine[start : start + size]]
                parts.append(self.encoder.text(*tokenizer.pad(part, self.backend.static_shapes)))
                bar.advance(len(part))
        vectors = self._pooled(len(distinct), mine, torch.cat([torch.empty(0, self.dim), *parts]))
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

    def stored_parts(self, catalogue: Catalogue, frames: int | None = None) -> StoredParts:
        return self._signatures.usable(catalogue, frames or self.frames * self.settings.offsets)

    def describe_source(self, catalogue: Catalogue) -> str:
        """Where frames come from, for a score's protocol."""
        parts, wanted = self.stored_parts(catalogue), self.frames * self.settings.offsets
        found: set[str] = set()
        for source in catalogue.sources:
            if not isinstance(source, Store):
                found.add(self.data.reader)
                continue
            stored = source.signatures["vision" if parts.video else "frames"]
            kind = f"{stored['precision']} vectors" if parts.video else "frames"
            exact = stored["count"] % (2 * wanted) == wanted
            found.add(f"a store's {kind}, {stored['count']} a clip" + ("" if exact else ", the nearest of them"))
            if parts.video and not exact:
                warn_once(f"{source.folder} has other frames than its files would be scored on, so scores will differ.")
            if self._speech is not None and not parts.sound:
                warn_once(f"{source.folder} lacks this model's audio features, so sound is read from the files.")
        return "; ".join(sorted(found))

    def scores(self, texts: Tensor, videos: Tensor, rescore: str = "none") -> Tensor:
        """(N, M) from rows of `encode_text` and `encode_video`: cosines, or with `rescore="bank"` as `eval` does."""
        if rescore == "none":
            return texts @ videos.T
        if rescore != "bank" or self.bank is None:
            raise ConfigError("rescore must be 'none', or 'bank' for a model that was saved with a query bank.")
        return (
            texts @ videos.T - torch.from_numpy(popularity(videos.numpy(), self.bank.numpy(), self.temperature)).float()
        )

    @property
    def temperature(self) -> float:
        return math.exp(-self.model.network.logit_scale.item())

    def encode_captions(self, catalogue: Catalogue, rows: np.ndarray) -> Tensor:
        """(len(rows), dim), from a store's vectors where there are any."""
        captions = catalogue.captions.take(rows).to_pylist()
        if not self.stored_parts(catalogue, 1).text:
            return self.encode_text(captions)
        owners = dict(zip(captions, catalogue.video_of_caption[rows]))  # Equal captions must tie exactly.
        stored = torch.from_numpy(np.stack([store_of(catalogue, v).caption_vector(text) for text, v in owners.items()]))
        with self.backend.session():
            vectors = torch.cat([self.encoder.text(part, part) for part in stored.split(_STORED_ROWS)])
        place = {text: number for number, text in enumerate(owners)}
        return _finite(vectors[[place[text] for text in captions]], lambda row: f"the caption {captions[row]!r}")

    def encode_bank(self, catalogue: Catalogue, count: int) -> Tensor:
        """(count at most, dim): a fixed choice of its captions."""
        return self.encode_captions(catalogue, np.sort(rng_for("bank").permutation(len(catalogue.captions))[:count]))

    def encode_catalogue(
        self, catalogue: Catalogue, on_fault: Callable[[int, str], None], backwards: bool = False
    ) -> Tensor:
        """(V, dim). Videos that cannot be read go to `on_fault`, and their rows are zero."""
        team, stored = self.backend.team, self.stored_parts(catalogue)
        still = catalogue.is_picture & (not self.backend.static_shapes)
        mine = np.array(team.share_of(list(range(len(catalogue)))), np.int64)
        done: list[int] = []
        parts, faults = [torch.empty(0, self.dim)], {}
        with self.backend.session(), Bar("embedding video", len(mine)) as bar, ExitStack() as stack:
            for chosen, frames, offsets in ((~still, self.frames, self.settings.offsets), (still, 1, 1)):
                clips = (StoredEvalClips if stored.video else EvalClips)(
                    catalogue, self.files, self.view, frames, offsets
                )
                for batch in stack.enter_context(closing(self._batches(clips, mine[chosen[mine]].tolist(), stored))):
                    rows, new = batch["row"].tolist(), dict(reasons_in(batch))
                    sounds = self._sounds(catalogue, rows, stored.sound, new)
                    for video, reason in new.items():
                        on_fault(video, reason)
                    faults.update(new)
                    readable = torch.tensor([video not in new for video in rows])
                    if readable.any():
                        views = batch["video"][readable]
                        parts.append(self._embed(views.flip(2) if backwards else views, [s[readable] for s in sounds]))
                        done += batch["row"][readable].tolist()
                    bar.advance(len(rows))
        for theirs in team.pooled(faults):
            for video in theirs.keys() - faults.keys():
                on_fault(video, theirs[video])
        return _finite(self._pooled(len(catalogue), done, torch.cat(parts)), catalogue.path)

    def _batches(self, clips: EvalClips, videos: list[int], stored: StoredParts) -> Generator[Batch, None, None]:
        if videos:
            workers = 0 if stored.video else worker_count(self.data.workers)
            with self.backend.eval_batches(clips, videos, self.settings.batch_size, workers) as batches:
                yield from batches

    def _pooled(self, count: int, rows: list[int], vectors: Tensor) -> Tensor:
        """(count, dim), from each process's vectors for its rows."""
        joined = torch.zeros(count, self.dim)
        for their_rows, theirs in self.backend.team.pooled((rows, vectors.numpy())):
            joined[their_rows] = torch.from_numpy(theirs)
        return joined

    def _embed(self, views: Tensor, sounds: list[Tensor]) -> Tensor:
        """The mean over each clip's views, (B, offsets, T, ...) -> (B, E)."""
        repeated = (sound.repeat_interleave(views.shape[1], dim=0) for sound in sounds)
        return unit(self.encoder.video(views.flatten(0, 1), *repeated).unflatten(0, views.shape[:2]).mean(dim=1))

    def _sounds(self, catalogue: Catalogue, videos: list[int], stored: bool, faults: dict[int, str]) -> list[Tensor]:
        """`SOUND` for a model that hears, or else nothing. Sound that cannot be read is added to `faults`."""
        if self._speech is None:
            return []
        means, heard = torch.zeros(len(videos), self._speech.spec.width), torch.zeros(len(videos), dtype=torch.bool)
        for place, video in enumerate(videos):
            try:
                if video in faults:
                    continue
                if stored:
                    mean, heard[place] = store_of(catalogue, video).sound(catalogue.path(video))
                    means[place] = torch.from_numpy(mean)
                    continue
                sound = torch.from_numpy(self.files.read_sound(catalogue.path(video), self._speech.spec.max_seconds))
                with torch.no_grad():
                    features = self._speech(sound.to(self.backend.device))
                means[place], heard[place] = pooled(features), len(features) > 0
            except MediaError as error:
                faults[video] = error.reason
        return [means, heard]


def _finite(vectors: Tensor, name: Callable[[int], str]) -> Tensor:
    broken = (~vectors.isfinite().all(dim=1)).nonzero().flatten().tolist()
    if broken:
        raise ModelError(
            f"The model gives a non-finite embedding for {name(broken[0])} ({len(broken)} in all). "
            "Its weights are damaged, or it overflows in 16 bits: try eval.precision=fp32."
        )
    return vectors
