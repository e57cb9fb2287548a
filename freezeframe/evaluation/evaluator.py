"""Scoring a model on every caption and video of a catalogue, at one setting or over a sweep."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from freezeframe.batch import Embeddings, Features, VideoInputs, select
from freezeframe.core.console import warn_once
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.core.version import __version__
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import clip_contents
from freezeframe.datasets.errors import SkippedClips, find_unreadable
from freezeframe.datasets.inputs import StoredVideo
from freezeframe.datasets.store import Store
from freezeframe.evaluation.gallery import LeftOut, readable_videos
from freezeframe.evaluation.moments import score_moments
from freezeframe.evaluation.scoring import (
    MOST_IN_A_BANK,
    NEAREST_FRAMES,
    Evaluation,
    MomentEvaluation,
    Rescoring,
    score_retrieval,
    with_full_results,
)
from freezeframe.inference.embedder import Embedder, encode_videos
from freezeframe.inference.rescoring import reranked_scorers
from freezeframe.inference.settings import EvalSettings, WindowSettings
from freezeframe.inference.windows import WindowEmbedder
from freezeframe.media.frames import uniform_positions
from freezeframe.models.weights import ResizedModel

_SECONDS_TIMED = 0.3
_MOST_TIMINGS = 5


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
            embedder.runtime.pause()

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

    def require_readable(self, catalogue: Catalogue) -> None:
        """Refuses now the smaller gallery that scoring would, by decoding the same frames. Every process calls it."""
        data, distributed = self.embedder.data, self.embedder.backend.distributed
        left_out = LeftOut.before_reading(catalogue, data.strict, self._settings.max_skipped)
        if left_out.accepts_any:
            return
        own = distributed.shard(list(range(len(catalogue))))
        positions = uniform_positions(self.embedder.frames, self._settings.offsets).ravel().tolist()
        found = find_unreadable(catalogue.select(np.isin(np.arange(len(catalogue)), own)), data, positions)
        shards = distributed.all_gather_object({own[number]: error for number, error in found.items()})
        left_out.require_accepted({video: error for shard in shards for video, error in shard.items()})

    def compile(self) -> None:
        """Compiles now what the first evaluation would."""
        self.embedder.runtime.compile("text", self.embedder.model.tokenizer.static_length())
        for embedder in self._sweep.embedders:
            embedder.runtime.compile("video", embedder.frames)

    def close(self) -> None:
        self._sweep.close()

    def evaluate(
        self,
        catalogue: Catalogue,
        about: dict[str, Any],
        bank: Tensor | None,
        windows: WindowSettings,
        may_skip: bool = False,
    ) -> Evaluation | MomentEvaluation:
        """`about` goes into the protocol. `bank` is the model's query bank, which `eval.bank` replaces.

        `windows` are those in which the queries of a moment benchmark are looked for. `may_skip` accepts any
        smaller gallery, whatever `eval.max_skipped` says; the results still list what was left out.
        """
        embedder, settings = self.embedder, self._settings
        skipped = LeftOut.before_reading(catalogue, embedder.data.strict, 1 if may_skip else settings.max_skipped)
        rescoring = Rescoring.of(
            settings,
            catalogue,
            embedder.model.temperature,
            None if bank is None else bank.numpy(),
            lambda captions: embedder.encode_query_bank(captions, MOST_IN_A_BANK).numpy(),
        )
        evaluation: Evaluation | MomentEvaluation
        if catalogue.queries == "moment":
            if not may_skip:  # A segment's faults would otherwise show only after every window has been embedded.
                self.require_readable(catalogue)
            evaluation = self._score_moments(catalogue, skipped, rescoring, windows)
        else:
            evaluation = self._score(catalogue, settings, skipped, rescoring, bank)
            if settings.time_order:
                evaluation.results["time_order"] = self._time_order(evaluation)
        scored = evaluation.catalogue
        truncated = embedder.model.tokenizer.count_truncated(scored.query_texts())
        protocol = {**about, **self._protocol(scored), **rescoring.protocol(evaluation.texts)}
        if protocol["rerank"] and embedder.model.architecture.query_scoring:
            has_bias = bank is not None and rescoring.method == "none"
            protocol["reranker"] = "query scoring" + (", with NNN over the model's query bank" if has_bias else "")
        # Only the main process's results are kept, so the others need not read every file again.
        contents = clip_contents(scored) if embedder.backend.distributed.is_main else [""] * len(scored)
        return with_full_results(evaluation, protocol, skipped, truncated, contents)

    def score(self, catalogue: Catalogue, bank: Tensor | None) -> Evaluation:
        """The ranks alone, without rescoring, among the clips that can be read."""
        skipped = SkippedClips(catalogue, self.embedder.data.strict, None)
        return self._score(catalogue, self._settings, skipped, Rescoring("none", 1.0), bank)

    def validate(self, catalogue: Catalogue, skipped: SkippedClips) -> dict[str, float]:
        """Metrics by name, such as `t2v/R1`, without rescoring. One `skipped` for all calls names a bad clip once."""
        skipped.errors.clear()  # Every clip is tried again, and only what fails now is left out.
        settings = self._settings.model_copy(update={"rescore": "none"})
        results = self._score(catalogue, settings, skipped, Rescoring("none", 1.0)).results
        self._sweep.pause()
        groups = {"t2v": results["t2v"], "v2t": results["v2t"]}
        if "first_stage" in results:
            groups["first_stage/t2v"] = results["first_stage"]["t2v"]
        for row in results.get("sweep", []):
            setting = f"sweep/{row['frames']}x{row['size']}"
            groups[f"{setting}/t2v"] = row["t2v"]
            groups[setting] = {"clips_per_second": row["clips_per_second"]}
        return {f"{group}/{name}": value for group, metrics in groups.items() for name, value in metrics.items()}

    def _shortlist_length(self, settings: EvalSettings) -> int:
        """How many of each query's best candidates the reranker reorders; 0 if it is not used."""
        if settings.rescore in ("none", "bank"):
            return self.embedder.shortlist_length(settings.rerank, "eval.rerank")
        if self.embedder.model.network.reranks and settings.rerank is None:
            warn_once(f"eval.rescore={settings.rescore} cannot be combined with reranking: the reranker is not used.")
        return 0

    def _score(
        self,
        catalogue: Catalogue,
        settings: EvalSettings,
        skipped: SkippedClips,
        rescoring: Rescoring,
        bank: Tensor | None = None,
    ) -> Evaluation:
        sweep, shortlist = self._sweep, self._shortlist_length(settings)
        sweep.refresh()
        embedded = encode_videos(sweep.embedders, catalogue, skipped.add, with_tokens=shortlist > 0)
        readable = readable_videos(catalogue, skipped)
        catalogue = catalogue.select(readable)
        kept = slice(None) if readable.all() else torch.from_numpy(readable)  # A slice makes no copy.
        sweep.pause()
        text = self.embedder.encode_captions(catalogue, catalogue.query_rows, with_tokens=shortlist > 0)

        def score(video: Embeddings) -> Evaluation:
            # Rescoring has corrected for hubness already.
            bias = self.embedder.rerank_bias(video, bank if shortlist and rescoring.method == "none" else None)
            rerank = partial(
                reranked_scorers, rerank=self.embedder.rerank, text=text, video=video, count=shortlist, bias=bias
            )
            vectors = text.vector.numpy(), video.vector.numpy()
            return score_retrieval(catalogue, *vectors, rescoring, rerank if shortlist else None)

        each = [score(select(videos, kept)) for videos, _ in embedded]
        results = dict(each[sweep.headline].results)
        if settings.is_sweep:
            sweep.pause()
            rows = [
                self._sweep_row(embedder, row, first_batch, with_tokens=shortlist > 0)
                for embedder, row, (_, first_batch) in zip(sweep.embedders, each, embedded)
            ]
            # Processes time different numbers of calls, and none may take its device away before all have finished.
            results["sweep"] = self.embedder.backend.distributed.all_gather_object(rows)[0]
        return replace(each[sweep.headline], results=results)

    def _score_moments(
        self, catalogue: Catalogue, skipped: SkippedClips, rescoring: Rescoring, windows: WindowSettings
    ) -> MomentEvaluation:
        embedder, settings = self.embedder, self._settings
        if settings.is_sweep or settings.time_order or settings.rerank or settings.offsets > 1:
            raise ConfigError("Moment retrieval takes no sweep, eval.offsets, eval.rerank or eval.time_order.")
        texts = embedder.encode_text(catalogue.query_texts()).vector.numpy()
        embed = partial(WindowEmbedder(embedder, with_tokens=False, with_cuts=True).embed_whole_files, settings=windows)
        with embedder.backend.session():
            distributed = embedder.backend.distributed
            evaluation = score_moments(catalogue, texts, embed, windows, rescoring, skipped, distributed)
        evaluation.results["protocol"].update(reader=embedder.data.reader, rerank=0)
        return evaluation

    def _protocol(self, catalogue: Catalogue) -> dict[str, Any]:
        embedder = self._sweep.embedders[self._sweep.headline]
        return {
            **embedder.spec.for_results(),
            "offsets": self._settings.offsets,
            **_describe_source(embedder, catalogue),
            "versions": {"freezeframe": __version__, "torch": str(torch.__version__)},
            "rerank": self._shortlist_length(self._settings),
        }

    def _sweep_row(
        self, embedder: Embedder, evaluation: Evaluation, batch: tuple[VideoInputs, int] | None, with_tokens: bool
    ) -> dict[str, Any]:
        return {
            "frames": embedder.frames,
            "size": embedder.model.architecture.video.size,
            **evaluation.results,
            "clips_per_second": 0.0 if batch is None else round(self._throughput(embedder, *batch, with_tokens), 3),
            "timed": "the layers above stored vectors"
            if batch and isinstance(batch[0], Features)
            else "the video tower",
            "reader": _describe_source(embedder, evaluation.catalogue)["reader"],
        }

    def _throughput(self, embedder: Embedder, batch: VideoInputs, views: int, with_tokens: bool) -> float:
        """Clips a second in this process. It is timed after the pass, in which decoders compete for the same cores."""
        seconds: list[float] = []
        with embedder.backend.session():
            clips = len(embedder.encode_clips(batch, None, with_tokens, views).vector)  # Loading an IPU is not timed.
            while sum(seconds) < _SECONDS_TIMED and len(seconds) < _MOST_TIMINGS:
                start = time.perf_counter()
                embedder.encode_clips(batch, None, with_tokens, views)
                seconds.append(time.perf_counter() - start)
        return clips / min(seconds)

    def _time_order(self, evaluation: Evaluation) -> float:
        """The percentage of captions that score their clip above the same clip played backwards."""

        def refuse(video: int, error: MediaError) -> None:
            raise DataError(f"{error.path} became unreadable during the evaluation: {error.reason}.")

        self._sweep.pause()
        embedder, catalogue = self._sweep.embedders[self._sweep.headline], evaluation.catalogue
        (backwards,) = encode_videos([embedder], catalogue, refuse, reverse=True)
        difference = evaluation.videos - backwards.embeddings.vector.numpy()
        margin = np.einsum(
            "ce,ce->c", evaluation.texts[catalogue.query_numbers], difference[catalogue.video_of_caption]
        )
        # A model that is blind to order differs from itself by rounding alone, and earns a half.
        return 100 * float(np.where(abs(margin) < 1e-6, 0.5, margin > 0).mean())


def _describe_source(embedder: Embedder, catalogue: Catalogue) -> dict[str, str]:
    """A protocol's `reader`, which says where frames come from; and for stored features, their `precision`."""
    clips = embedder.dataset(catalogue)
    from_features = isinstance(clips.video, StoredVideo)
    wanted = embedder.frames * embedder.settings.offsets
    descriptions: set[str] = set()
    precisions: set[str] = set()
    for source in catalogue.sources:
        if not isinstance(source, Store):
            descriptions.add(embedder.data.reader)
            continue
        stored = source.signatures["vision" if from_features else "frames"]
        kind = f"{stored['precision']} vectors" if from_features else "frames"
        precisions.add(stored.get("precision", ""))
        # The middles of equal segments include those of fewer segments only if their number is an odd multiple.
        exact = stored["count"] % (2 * wanted) == wanted
        descriptions.add(f"a store's {kind}, {stored['count']} a clip" + ("" if exact else f", {NEAREST_FRAMES}"))
        if clips.audio is not None and not clips.audio.stored:
            warn_once(f"{source.folder} lacks this model's audio features, so audio is read from the files.")
    reader = "; ".join(sorted(descriptions))
    return {"reader": reader, "precision": ", ".join(sorted(precisions))} if from_features else {"reader": reader}
