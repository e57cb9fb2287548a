"""Scoring what another library embeds: an object with `encode_text` and `encode_video`, or saved embeddings."""

from __future__ import annotations

import json
import os
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Iterator, NamedTuple, Protocol, Sequence, TypeVar, runtime_checkable

import numpy as np
import pyarrow as pa

from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.settings import DEFAULT_EMBEDDING_BATCH
from freezeframe.core.archives import Member, open_file
from freezeframe.core.clips import ClipRef
from freezeframe.core.console import ProgressBar
from freezeframe.core.errors import ConfigError, DataError, MediaError, MediaErrorKind, ModelError, first_line, some_of
from freezeframe.core.paths import distinct_names, unescape_name
from freezeframe.datasets.catalogue import Catalogue, texts_of
from freezeframe.datasets.errors import SkippedClips, find_unreadable
from freezeframe.datasets.settings import DataSettings
from freezeframe.evaluation.export import BANK, CAPTIONS, VIDEOS, clips_in, is_export
from freezeframe.evaluation.metrics import to_numpy
from freezeframe.evaluation.moments import MomentEvaluation, score_moments
from freezeframe.evaluation.scoring import (
    MOST_IN_A_BANK,
    Evaluation,
    Rescoring,
    full_results,
    readable_videos,
    retrieval_per_video,
    score_retrieval,
)
from freezeframe.inference.moments import WindowVectors, window_bounds
from freezeframe.inference.settings import EvalSettings, WindowSettings
from freezeframe.media.reading import Reader
from freezeframe.store.parquet import read_parquet

Scored = TypeVar("Scored", Evaluation, MomentEvaluation)
_DEFAULT_TEMPERATURE = 0.01  # CLIP's, which most models share.
_CAPTIONS_PER_CLIP = 8  # A batch has this many captions for each clip of `eval.batch_size`.
_ARRAY_NAMES = {
    "texts": ("texts", "text", "captions", "queries", "text_embeddings", "text_embeds", "text_features"),
    "videos": ("videos", "video", "video_embeddings", "video_embeds", "video_features"),
    "bank": ("query_bank",),
}
_SIGNS_OF_A_MODEL = ("config.yaml", "model.json", "config.json", "modules.json", "preprocessing.json")
_OWN_MODELS_ONLY = ("frames", "sizes", "offsets", "precision", "rerank", "time_order")


@runtime_checkable
class Encoder(Protocol):
    """Each method returns an array or a tensor (N, E), which need not be normalised."""

    def encode_text(self, texts: list[str]) -> Any: ...

    def encode_video(self, paths: list[str]) -> Any: ...


def evaluate_encoder(
    model: Encoder, catalogue: Catalogue, settings: EvalSettings, data: DataSettings, windows: WindowSettings
) -> Evaluation | MomentEvaluation:
    _refuse_own_settings(settings)
    encoder = _BatchedEncoder(model, settings.batch_size or DEFAULT_EMBEDDING_BATCH, Reader(data.reader, data.deadline))
    skipped = SkippedClips(catalogue, data.strict, data.max_skipped)

    def encode_bank(captions: Catalogue) -> np.ndarray:
        return encoder.texts(captions.captions.take(captions.sample_rows(MOST_IN_A_BANK)).to_pylist())

    rescoring = Rescoring.of(settings, _DEFAULT_TEMPERATURE, None, encode_bank)
    about = {"model": type(model).__qualname__, "reader": "the model's own"}
    if catalogue.queries == "moment":
        texts, embed = encoder.texts(catalogue.query_texts()), partial(encoder.windows, settings=windows)
        moments = score_moments(catalogue, texts, embed, windows, rescoring, skipped, DistributedContext())
        return _described(moments, skipped, rescoring, about, None)
    # Our own reader decides what is left out, so that every model gets the same gallery.
    for video, error in find_unreadable(catalogue, data).items():
        skipped.add(video, error)
    catalogue = catalogue.select(readable_videos(catalogue, skipped))
    texts = encoder.texts(catalogue.query_texts())
    videos = encoder.videos([catalogue.clip(video) for video in range(len(catalogue))])
    return _described(score_retrieval(catalogue, texts, videos, rescoring), skipped, rescoring, about, None)


def _refuse_own_settings(settings: EvalSettings) -> None:
    for name in _OWN_MODELS_ONLY:
        if getattr(settings, name) != getattr(EvalSettings(), name):
            raise ConfigError(f"eval.{name} is for models that freezeframe runs itself.")


def _described(
    evaluation: Scored, skipped: SkippedClips, rescoring: Rescoring, about: dict[str, Any], truncated: int | None
) -> Scored:
    scores = evaluation.results
    if isinstance(evaluation, Evaluation):
        scores = {**scores, "per_video": retrieval_per_video(evaluation)}
    protocol = {**about, **rescoring.protocol(evaluation.texts), "rerank": 0}
    return replace(evaluation, results=full_results(evaluation.catalogue, scores, protocol, skipped, truncated))


@contextmanager
def _evaluation_mode(model: Encoder) -> Iterator[None]:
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


class _BatchedEncoder:
    """Calls a user's encoder in batches, and checks and normalises what it returns."""

    def __init__(self, model: Encoder, batch_size: int, reader: Reader) -> None:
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
                bounds = window_bounds(self._reader.duration(path), settings.window, settings.effective_stride)
                yield WindowVectors(bounds, self.videos([ClipRef(path, *window) for window in bounds.tolist()]))
            except MediaError as error:
                yield error

    def _in_batches(self, modality: str, encode: Callable[[list[Any]], Any], items: list[Any], size: int) -> np.ndarray:
        parts = []
        with ProgressBar(f"embedding {modality}", len(items)) as bar, _evaluation_mode(self._model):
            for start in range(0, len(items), size):
                batch = items[start : start + size]
                parts.append(_normalised(encode(batch), f"The result of encode_{modality}", [len(batch)], self._width))
                self._width = parts[-1].shape[1]
                bar.advance(len(batch))
        return np.concatenate(parts)

    def _as_file(self, clip: ClipRef, temporary: Path) -> str:
        """Another library knows only files, so a segment or a shard's member becomes one."""
        if clip.start is not None:
            temporary = temporary.with_suffix(".mp4")
            temporary.touch()
            self._reader.transcode(clip.path, clip.start, clip.end_within(self._reader.duration(clip.path)), temporary)
        elif Member.of(clip.path) is not None:
            temporary = temporary.with_suffix(Path(clip.path).suffix)
            with open_file(clip.path) as member:
                temporary.write_bytes(member.read())
        else:
            return clip.path
        return str(temporary)


def _normalised(embeddings: Any, what: str, counts: Sequence[int] | None, width: int | None) -> np.ndarray:
    """float32 (N, E) of unit length, where N is one of `counts`."""
    try:
        listed = isinstance(embeddings, (list, tuple))
        array = (np.stack(list(map(to_numpy, embeddings))) if listed else to_numpy(embeddings)).astype(np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{what} must be an array or a tensor of numbers, not {embeddings!r:.60}.") from None
    if array.ndim != 2 or (counts and len(array) not in counts) or width not in (None, array.shape[1]):
        rows = " or ".join(map(str, dict.fromkeys(counts))) if counts else "N"
        raise ModelError(f"{what} has the shape {array.shape}, and must have ({rows}, {width or 'E'}).")
    lengths = np.linalg.norm(array, axis=1, keepdims=True)
    if broken := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0)).tolist():
        raise ModelError(f"{what} has a row, number {broken[0]}, that is all zeros or not finite.")
    # Unit vectors stay as they are, so that an export scores exactly as its model did.
    return (array / np.where(abs(lengths - 1) < 1e-5, 1, lengths)).astype(np.float32)


class _Saved(NamedTuple):
    texts: np.ndarray  # (Q, E), for the queries of the videos that it has
    videos: np.ndarray  # (V, E), likewise
    bank: np.ndarray | None
    about: dict[str, Any]


def holds_embeddings(path: Path) -> bool:
    """Whether a MODEL argument names saved embeddings, and not a model."""
    if path.is_dir():
        is_model = any((path / name).is_file() for name in _SIGNS_OF_A_MODEL)
        return is_export(path) or (any(path.glob("*.npy")) and not is_model)
    return path.suffix in (".npy", ".npz")


def evaluate_saved(path: Path, catalogue: Catalogue, settings: EvalSettings, data: DataSettings) -> Evaluation:
    _refuse_own_settings(settings)
    if catalogue.queries == "moment":
        raise ConfigError("Saved embeddings have no windows. Score moments with a model, or with moment_metrics.")

    def refuse_bank(captions: Catalogue) -> np.ndarray:
        raise ConfigError(f"Saved embeddings cannot embed eval.bank. Save its embeddings beside them, as {BANK}.")

    skipped = SkippedClips(catalogue, data.strict, data.max_skipped)
    saved = _read_export(path, catalogue, skipped) if is_export(path) else _read_arrays(path, catalogue)
    if settings.uses_bank and saved.bank is None:
        refuse_bank(catalogue)
    rescoring = Rescoring.of(settings, saved.about.pop("temperature", _DEFAULT_TEMPERATURE), saved.bank, refuse_bank)
    evaluation = score_retrieval(catalogue.select(readable_videos(catalogue, skipped)), *saved[:2], rescoring)
    truncated = saved.about.pop("truncated", None)
    return _described(evaluation, skipped, rescoring, {**saved.about, "model": os.fspath(path)}, truncated)


def _read_arrays(path: Path, catalogue: Catalogue) -> _Saved:
    """Texts come in the order of the captions. Videos come once each in order of appearance, or once a caption."""
    arrays = _load_arrays(path)
    found = {role: next((name for name in names if name in arrays), None) for role, names in _ARRAY_NAMES.items()}
    is_unused = path.suffix == ".npy" and path.stem not in found.values()
    if found["texts"] is None or found["videos"] is None or is_unused:
        raise DataError(
            f"{path}: give a folder with texts.npy and videos.npy, or an .npz file with texts and videos, and not "
            f"{path.name if is_unused else some_of(arrays)}. freezeframe.retrieval_metrics takes a similarity matrix."
        )
    captions, queries = len(catalogue.captions), catalogue.query_rows
    texts = _normalised(arrays[found["texts"]], f"{path}: {found['texts']}", [len(queries), captions], None)
    width = texts.shape[1]
    videos = _normalised(arrays[found["videos"]], f"{path}: {found['videos']}", [len(catalogue), captions], width)
    if len(videos) != len(catalogue):
        videos = videos[np.unique(catalogue.video_of_caption, return_index=True)[1]]
    bank = _normalised(arrays[found["bank"]], f"{path}: {BANK}", None, width) if found["bank"] else None
    return _Saved(texts if len(texts) == len(queries) else texts[queries], videos, bank, {})


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        if path.suffix == ".npz" and path.is_file():
            with np.load(path) as archive:
                return dict(archive)
        path.stat()
        files = sorted((path if path.is_dir() else path.parent).glob("*.npy"))
        return {file.stem: np.load(file, mmap_mode="r") for file in files}
    except Exception as error:  # Damaged archives raise nearly anything.
        raise DataError(f"{path} holds no readable arrays of numbers ({first_line(error)}).") from None


def _read_export(folder: Path, catalogue: Catalogue, skipped: SkippedClips) -> _Saved:
    """Captions are matched by their text and videos by their names, so the data may have moved, or be a subset."""
    try:
        captions, videos = read_parquet(folder / CAPTIONS), read_parquet(folder / VIDEOS)
        text_vectors, video_vectors = (np.stack(table["embedding"].to_numpy()) for table in (captions, videos))
        row_of_text = {text: row for row, text in enumerate(captions["caption"].to_pylist())}
        rows = _match_clips([clip.key for clip in clips_in(videos)], list(texts_of(catalogue.paths)))
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        raise DataError(f"The export {folder} is damaged, or is one of moments ({first_line(error)}).") from None
    if all(row is None for row in rows):
        raise DataError(f"The export {folder} has none of the videos of {catalogue.name}.")
    for video in (video for video, row in enumerate(rows) if row is None):
        skipped.add(video, MediaError(catalogue.path(video), "the export has no row for it", MediaErrorKind.MISSING))
    queries = catalogue.select(readable_videos(catalogue, skipped)).query_texts()
    if absent := [text for text in queries if text not in row_of_text]:
        raise DataError(f"The export {folder} lacks {len(absent):,} of the queries, such as {absent[0]!r:.120}.")

    metadata = captions.schema.metadata
    protocol = json.loads(metadata[b"protocol"])
    about = {key: protocol[key] for key in ("model_fingerprint", "frames", "image_size", "reader") if key in protocol}
    with suppress(KeyError):  # Earlier releases recorded neither.
        about["temperature"] = json.loads(metadata[b"temperature"])
        if set(queries) == row_of_text.keys():
            about["truncated"] = json.loads(metadata[b"truncated"])
    bank = _load_arrays(folder / BANK)["query_bank"] if b"has_bank" in metadata else None
    texts = text_vectors[[row_of_text[text] for text in queries]]
    return _Saved(texts, video_vectors[[row for row in rows if row is not None]], bank, about)


def _match_clips(saved: list[str], wanted: list[str]) -> list[int | None]:
    """The row in `saved` of each wanted key: by the whole key if any matches so, and else by its name."""
    if set(saved).isdisjoint(wanted):
        saved, wanted = (distinct_names([unescape_name(key) for key in keys]) for keys in (saved, wanted))
    row_of = {key: row for row, key in enumerate(saved)}
    return [row_of.get(key) for key in wanted]
