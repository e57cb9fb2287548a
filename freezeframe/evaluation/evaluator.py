"""Scoring a model on every caption and video of a catalogue, at one setting or over a sweep."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freezeframe import __version__
from freezeframe.batch import Embeddings, Features, batch_size_of, select
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ConfigError, DataError, MediaError, MediaErrorKind, TrainingError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.inputs import StoredVideo
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.settings import Source
from freezeframe.datasets.store import Store
from freezeframe.evaluation.metrics import Ranks, intervals, rank_both_ways, summarise
from freezeframe.inference.embedder import Embedder, encode_videos, free_device_for
from freezeframe.inference.inputs import eval_transform
from freezeframe.inference.rescoring import (
    Scorer,
    Scorers,
    cosine_scorer,
    dual_softmax_scorers,
    query_bank_scorers,
    reranked_scorers,
)
from freezeframe.inference.settings import EvalSettings
from freezeframe.models.weights import ResizedModel

FORMAT_VERSION = 1
_MOST_IN_A_BANK = 8192
_SECONDS_TIMED = 0.3
_MOST_TIMINGS = 5


@dataclass(frozen=True)
class Evaluation:
    catalogue: Catalogue  # The videos that could be read.
    texts: np.ndarray  # (C, E)
    videos: np.ndarray  # (V, E)
    t2v: Ranks
    v2t: Ranks
    scorer: Scorer  # What `t2v` ranked by.
    results: dict[str, Any]  # As `results.json` has it.


class Sweep:
    """An embedder for each setting that `eval.frames` and `eval.sizes` list. Without lists, there is only one."""

    def __init__(self, own: Embedder, settings: EvalSettings, grow_frames: str) -> None:
        config = own.model.architecture.video
        counts, sizes = set(settings.swept_frames or [own.frames]), set(settings.sizes or [config.size])
        if own.planner.training:  # A sweep must not change which model a run keeps.
            counts.add(own.frames)
            sizes.add(config.size)
        self.embedders: list[Embedder] = []
        self._resized: list[ResizedModel] = []
        # By the length of the temporal embedding and the image size.
        self._by_shape = {(config.frames, config.size): own}
        for size in sorted(sizes):
            for frames in sorted(counts):
                length = max(frames, config.frames) if own.model.network.has_temporal_embedding else config.frames
                if (length, size) not in self._by_shape:
                    self._resized.append(ResizedModel(own.model, length, size, grow_frames))
                    self._by_shape[length, size] = own.with_frames(frames, self._resized[-1].model)
                self.embedders.append(self._by_shape[length, size].with_frames(frames))
        # The headline scores are those of the model's own setting, or where that is not listed, of the largest.
        frames = own.frames if own.frames in counts else max(counts)
        size = config.size if config.size in sizes else max(sizes)
        self.headline = sorted(sizes).index(size) * len(counts) + sorted(counts).index(frames)

    def refresh(self) -> None:
        for resized in self._resized:
            resized.refresh()

    def pause(self) -> None:
        for embedder in self._by_shape.values():
            embedder.encoder.pause()

    def close(self) -> None:
        for embedder in self._by_shape.values():
            embedder.close()


class Evaluator:
    """It can score a model again and again while that trains. Closing it closes the embedder."""

    def __init__(self, embedder: Embedder, settings: EvalSettings, grow_frames: str = "linear") -> None:
        self.embedder = embedder
        self._settings = settings
        self._sweep = Sweep(embedder, settings, grow_frames)
        self._shortlist_length(settings)  # This refuses a shortlist that cannot be reranked.

    def require_usable(self, catalogue: Catalogue) -> None:
        """Refuses a store that lacks what any setting needs."""
        for embedder in self._sweep.embedders:
            embedder.dataset(catalogue)

    def compile(self) -> None:
        """Compiles now what the first evaluation would."""
        self.embedder.encoder.compile_text(self.embedder.model.tokenizer.max_tokens)
        for embedder in self._sweep.embedders:
            embedder.encoder.compile_video(embedder.frames)

    def close(self) -> None:
        self._sweep.close()

    def evaluate(self, catalogue: Catalogue, about: dict[str, Any], bank: Tensor | None) -> Evaluation:
        """`about` goes into the protocol. `bank` is the model's query bank, which `eval.bank` replaces."""
        settings, data = self._settings, self.embedder.data
        if settings.rescore != "bank":
            bank = None
        elif settings.bank is not None:
            bank = self.embedder.encode_query_bank(open_bank(settings.bank), _MOST_IN_A_BANK)
        elif bank is None:
            raise ConfigError("This model has no query bank. Set eval.bank to a table of captions, not the test's own.")
        evaluation = self._score(catalogue, settings, SkippedClips(catalogue, data.strict, data.max_skipped), bank)
        evaluation.results["protocol"] = {**about, **evaluation.results["protocol"]}
        if settings.time_order:
            evaluation.results["time_order"] = self._time_order(evaluation)
        return evaluation

    def validate(self, catalogue: Catalogue, skipped: SkippedClips) -> dict[str, float]:
        """Metrics by name, such as `t2v/R1`, without rescoring. One `skipped` for all calls names a bad clip once."""
        skipped.errors.clear()  # Every clip is tried again, and only what fails now is left out.
        results = self._score(catalogue, self._settings.model_copy(update={"rescore": "none"}), skipped).results
        self._sweep.pause()
        self._require_agreement(skipped)
        groups = {"t2v": results["t2v"], "v2t": results["v2t"]}
        if "first_stage" in results:
            groups["first_stage/t2v"] = results["first_stage"]["t2v"]
        for row in results.get("sweep", []):
            setting = f"sweep/{row['frames']}x{row['size']}"
            groups[f"{setting}/t2v"] = row["t2v"]
            groups[setting] = {"clips_per_second": row["clips_per_second"]}
        return {f"{group}/{name}": value for group, metrics in groups.items() for name, value in metrics.items()}

    def _require_agreement(self, skipped: SkippedClips) -> None:
        """poprun's instances each validate alone, and a decoder may fail on just one of them."""
        if self.embedder.backend.distributed.can_communicate:
            return
        for error in skipped.errors.values():
            if error.kind in (MediaErrorKind.TIMED_OUT, MediaErrorKind.CRASHED):
                raise TrainingError(
                    f"{error}. Other instances may have scored it, and would then disagree on the best model. "
                    "Remove it or raise data.deadline, and resume."
                )

    def _shortlist_length(self, settings: EvalSettings) -> int:
        """How many of each query's best candidates the reranker reorders; 0 if it is not used."""
        if settings.rescore != "dual-softmax":
            return self.embedder.shortlist_length(settings.rerank, "eval.rerank")
        if self.embedder.model.network.reranker is not None and settings.rerank is None:
            warn_once("eval.rescore=dual-softmax gives no cosines to add to, so the model's reranker is not used.")
        return 0

    def _score(
        self, catalogue: Catalogue, settings: EvalSettings, skipped: SkippedClips, bank: Tensor | None = None
    ) -> Evaluation:
        sweep, shortlist = self._sweep, self._shortlist_length(settings)
        sweep.refresh()
        embedded = encode_videos(sweep.embedders, catalogue, skipped.add, with_tokens=shortlist > 0)
        readable = np.ones(len(catalogue), bool)
        readable[list(skipped.errors)] = False
        if not readable.any():
            raise DataError(
                f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is "
                f"{skipped.errors[0]}. If they are in another folder, set data.videos."
            )
        catalogue = catalogue.select(readable)
        kept = slice(None) if readable.all() else torch.from_numpy(readable)  # A slice makes no copy.
        sweep.pause()
        text = self.embedder.encode_captions(catalogue, np.arange(len(catalogue.captions)), with_tokens=shortlist > 0)
        each = [self._rank(catalogue, text, select(videos, kept), settings, bank) for videos, _ in embedded]
        evaluation = each[sweep.headline]
        results = {
            "format_version": FORMAT_VERSION,
            **evaluation.results,
            "videos": len(catalogue),
            "captions": len(catalogue.captions),
            "skipped": skipped.as_json(),
            "protocol": self._protocol(evaluation, settings, bank),
        }
        if settings.is_sweep:
            sweep.pause()
            results["sweep"] = [
                self._sweep_row(embedder, row, first_batch, with_tokens=shortlist > 0)
                for embedder, row, (_, first_batch) in zip(sweep.embedders, each, embedded)
            ]
        return replace(evaluation, results=results)

    def _rank(
        self, catalogue: Catalogue, text: Embeddings, video: Embeddings, settings: EvalSettings, bank: Tensor | None
    ) -> Evaluation:
        texts, videos, owners = text.vector.numpy(), video.vector.numpy(), catalogue.video_of_caption
        if bank is not None:
            scorers = query_bank_scorers(texts, videos, bank.numpy(), self._temperature)
        elif settings.rescore == "dual-softmax":
            scorers = dual_softmax_scorers(texts, videos, self._temperature)
        else:
            cosine = cosine_scorer(texts, videos)
            scorers = Scorers(cosine, cosine)
        t2v, v2t = rank_both_ways(scorers.t2v, owners, len(catalogue), scorers.v2t)
        first_stage = {}
        if shortlist := self._shortlist_length(settings):
            first_stage = {"first_stage": {"t2v": summarise(t2v), "v2t": summarise(v2t)}}
            scorers = reranked_scorers(scorers, self.embedder, text, video, shortlist)
            t2v, v2t = rank_both_ways(scorers.t2v, owners, len(catalogue), scorers.v2t)
        bounds = {"t2v": intervals(t2v, owners), "v2t": intervals(v2t, np.arange(len(catalogue)))}
        scores = {"t2v": summarise(t2v), "v2t": summarise(v2t), "intervals": bounds, **first_stage}
        return Evaluation(catalogue, texts, videos, t2v, v2t, scorers.t2v, scores)

    @property
    def _temperature(self) -> float:
        return self._settings.rescore_temperature or self.embedder.model.temperature

    def _protocol(self, evaluation: Evaluation, settings: EvalSettings, bank: Tensor | None) -> dict[str, Any]:
        embedder, catalogue = self._sweep.embedders[self._sweep.headline], evaluation.catalogue
        transform = eval_transform(embedder.model)
        protocol = {
            "data": catalogue.name,
            "data_fingerprint": catalogue.fingerprint(ordered=False),
            "frames": embedder.frames,
            "offsets": settings.offsets,
            "image_size": transform.size,
            "resize": f"{transform.mode}, {'centre crop' if transform.crop else 'squashed'}",
            "max_tokens": embedder.model.tokenizer.max_tokens,
            "reader": _describe_source(embedder, catalogue),
            "queries": "every caption; a video's rank is that of its best caption",
            "ties": "expected value under a random order",
            "interval": "95% Wilson, with each video's captions as a cluster",
            "backend": embedder.backend.name,
            "precision": embedder.encoder.precision,
            "products": embedder.encoder.matmul_library,
            "versions": {"freezeframe": __version__, "torch": str(torch.__version__)},
            "rescore": settings.rescore,
            "rerank": self._shortlist_length(settings),
        }
        if settings.rescore != "none":
            protocol["rescore_temperature"] = round(self._temperature, 6)
        if bank is not None:
            protocol.update(bank=settings.bank or "the model's", bank_captions=len(bank))
            sample = evaluation.texts[:1000]
            leaked = int(((sample @ bank.numpy().T).max(axis=1) > 1 - 1e-6).sum())
            if leaked > len(sample) / 2:
                logger.warning(
                    f"the query bank holds {leaked:,} or more of these very captions, so the score leans high."
                )
        return protocol

    def _sweep_row(
        self, embedder: Embedder, evaluation: Evaluation, batch: Tensor | Features | None, with_tokens: bool
    ) -> dict[str, Any]:
        return {
            "frames": embedder.frames,
            "size": embedder.model.architecture.video.size,
            **evaluation.results,
            "clips_per_second": 0.0 if batch is None else round(self._throughput(embedder, batch, with_tokens), 3),
            "timed": "the layers above stored vectors" if isinstance(batch, Features) else "the video tower",
            "reader": _describe_source(embedder, evaluation.catalogue),
        }

    def _throughput(self, embedder: Embedder, batch: Tensor | Features, with_tokens: bool) -> float:
        """Clips a second in this process. It is timed after the pass, in which decoders compete for the same cores."""
        frames = (batch.pooled if isinstance(batch, Features) else batch).shape[1]
        views = min(self._settings.offsets, frames)  # A picture has one.
        seconds: list[float] = []
        with embedder.backend.session():
            free_device_for(embedder, self._sweep.embedders)
            embedder.encode_clips(select(batch, slice(1)), None, with_tokens, views)  # Loading an IPU is not timed.
            while sum(seconds) < _SECONDS_TIMED and len(seconds) < _MOST_TIMINGS:
                start = time.perf_counter()
                embedder.encode_clips(batch, None, with_tokens, views)
                seconds.append(time.perf_counter() - start)
        return batch_size_of(batch) / min(seconds)

    def _time_order(self, evaluation: Evaluation) -> float:
        """The percentage of captions that score their clip above the same clip played backwards."""

        def refuse(video: int, error: MediaError) -> None:
            raise DataError(f"{error.path} became unreadable during the evaluation: {error.reason}.")

        self._sweep.pause()
        embedder, catalogue = self._sweep.embedders[self._sweep.headline], evaluation.catalogue
        (backwards,) = encode_videos([embedder], catalogue, refuse, reverse=True)
        difference = evaluation.videos - backwards.embeddings.vector.numpy()
        margin = np.einsum("ce,ce->c", evaluation.texts, difference[catalogue.video_of_caption])
        # A model that is blind to order differs from itself by rounding alone, and earns a half.
        return 100 * float(np.where(abs(margin) < 1e-6, 0.5, margin > 0).mean())


def open_bank(table: str) -> Catalogue:
    """The captions that `eval.bank` names."""
    return open_first(Source(path=table), ["train"])[0]


def _describe_source(embedder: Embedder, catalogue: Catalogue) -> str:
    """Where the frames come from, for a score's protocol."""
    clips = embedder.dataset(catalogue)
    from_features = isinstance(clips.video, StoredVideo)
    wanted = embedder.frames * embedder.settings.offsets
    descriptions: set[str] = set()
    for source in catalogue.sources:
        if not isinstance(source, Store):
            descriptions.add(embedder.data.reader)
            continue
        stored = source.signatures["vision" if from_features else "frames"]
        kind = f"{stored['precision']} vectors" if from_features else "frames"
        # The middles of equal segments include those of fewer segments only if their number is an odd multiple.
        exact = stored["count"] % (2 * wanted) == wanted
        descriptions.add(f"a store's {kind}, {stored['count']} a clip" + ("" if exact else ", the nearest of them"))
        if from_features and not exact:
            warn_once(f"{source.folder} has other frames than its files would be scored on, so scores will differ.")
        if clips.audio is not None and not clips.audio.stored:
            warn_once(f"{source.folder} lacks this model's audio features, so audio is read from the files.")
    return "; ".join(sorted(descriptions))
