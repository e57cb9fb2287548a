"""Embeddings and ranks as Parquet, for users' own analysis."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from freezeframe.core.errors import StorageError
from freezeframe.core.files import require_writable
from freezeframe.evaluation.evaluator import FORMAT_VERSION, Evaluation
from freezeframe.store.parquet import open_parquet, write_parquet


def require_replaceable(folder: Path) -> None:
    """`captions.parquet` is also a likely name for a user's own table."""
    for path in (folder / "captions.parquet", folder / "videos.parquet"):
        require_writable(path, lambda existing: True)
        if not path.exists():
            continue
        with suppress(OSError, pa.ArrowException):
            if b"protocol" in (open_parquet(path).schema_arrow.metadata or {}):
                continue
        raise StorageError(f"Exporting would replace {path}, which no export wrote. Choose another folder.")


def export(evaluation: Evaluation, folder: Path) -> None:
    """Writes `captions.parquet` and `videos.parquet`, with a row for each query."""
    catalogue = evaluation.catalogue
    tables = {
        "captions": {
            "caption": catalogue.captions,
            "video": catalogue.paths.take(catalogue.video_of_caption),
            "rank": evaluation.t2v.expected(),
            "embedding": _vectors(evaluation.texts),
        },
        "videos": {
            "video": catalogue.paths,
            "rank": evaluation.v2t.expected(),
            "embedding": _vectors(evaluation.videos),
        },
    }
    metadata = {"format_version": str(FORMAT_VERSION), "protocol": json.dumps(evaluation.results["protocol"])}
    for name, columns in tables.items():
        write_parquet(folder / f"{name}.parquet", pa.table(columns, metadata=metadata))


def _vectors(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
