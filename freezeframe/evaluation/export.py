"""Embeddings, ranks and predicted moments as Parquet, for users' own analysis and for scoring again."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from freezeframe.core.clips import ClipRef
from freezeframe.core.errors import StorageError
from freezeframe.core.files import replacing, require_writable
from freezeframe.datasets.catalogue import Catalogue, texts_of, without_times
from freezeframe.evaluation.moments import MomentEvaluation
from freezeframe.evaluation.scoring import FORMAT_VERSION, Evaluation
from freezeframe.store.parquet import open_parquet, write_parquet

CAPTIONS, VIDEOS, BANK = "captions.parquet", "videos.parquet", "query_bank.npy"


def is_export(folder: Path) -> bool:
    return _was_exported(folder / CAPTIONS)


def _was_exported(path: Path) -> bool:
    with suppress(OSError, pa.ArrowException):
        return b"protocol" in (open_parquet(path).schema_arrow.metadata or {})
    return False


def require_replaceable(folder: Path) -> None:
    """`captions.parquet` is also a likely name for a user's own table."""
    for name in (CAPTIONS, VIDEOS, BANK):
        path = folder / name
        require_writable(path, lambda existing: True)
        if path.exists() and not (is_export(folder) if name == BANK else _was_exported(path)):
            raise StorageError(f"Exporting would replace {path}, which no export wrote. Choose another folder.")


def export(evaluation: Evaluation | MomentEvaluation, folder: Path) -> None:
    """Writes `captions.parquet`, and except for moments `videos.parquet` and any query bank that was used."""
    results = evaluation.results
    facts = {"format_version": FORMAT_VERSION, "protocol": results["protocol"], "truncated": results["truncated"]}
    bank = None
    if isinstance(evaluation, MomentEvaluation):
        tables = {CAPTIONS: _moments(evaluation)}
    else:
        tables = _embeddings(evaluation)
        facts["temperature"] = evaluation.rescoring.temperature
        bank = evaluation.rescoring.bank
    if bank is not None:
        facts["has_bank"] = True
    metadata = {name: json.dumps(value) for name, value in facts.items()}
    for name, columns in tables.items():
        write_parquet(folder / name, pa.table(columns, metadata=metadata))
    if bank is not None:
        with replacing(folder / BANK) as draft, draft.open("wb") as file:
            np.save(file, bank)
    if VIDEOS not in tables:
        (folder / VIDEOS).unlink(missing_ok=True)


def _embeddings(evaluation: Evaluation) -> dict[str, dict[str, Any]]:
    catalogue = evaluation.catalogue
    clips, queries = _clip_columns(catalogue), catalogue.query_numbers
    captions = {
        "caption": catalogue.captions,
        **{name: column.take(catalogue.video_of_caption) for name, column in clips.items()},
        "rank": evaluation.t2v.expected()[queries],
        "embedding": _vectors(evaluation.texts[queries]),
    }
    videos = {**clips, "rank": evaluation.v2t.expected(), "embedding": _vectors(evaluation.videos)}
    return {CAPTIONS: captions, VIDEOS: videos}


def _moments(evaluation: MomentEvaluation) -> dict[str, Any]:
    """A row for each query. `predicted` and `truth` are what `moment_metrics` takes."""
    catalogue = evaluation.catalogue
    rows = catalogue.query_rows
    return {
        "caption": catalogue.captions.take(rows),
        "video": without_times(catalogue.paths.take(catalogue.video_of_caption[rows])),
        "predicted": [moments.tolist() for moments in evaluation.predicted],
        "truth": [windows.tolist() for windows in evaluation.truth],
        "embedding": _vectors(evaluation.texts),
    }


def _clip_columns(catalogue: Catalogue) -> dict[str, pa.Array]:
    if not catalogue.has_segments:
        return {"video": catalogue.paths}
    _, starts, ends = zip(*map(ClipRef.from_key, texts_of(catalogue.paths)))
    times = {"start": pa.array(starts, pa.float64()), "end": pa.array(ends, pa.float64())}
    return {"video": without_times(catalogue.paths), **times}


def clips_in(table: pa.Table) -> list[ClipRef]:
    """The reverse of `_clip_columns`."""
    columns = [table[name].to_pylist() for name in ("video", "start", "end") if name in table.column_names]
    return [ClipRef(*row) for row in zip(*columns)]


def _vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
