"""A run's record of its clips, `splits.parquet`. As DATA, it gives each split as the run had it."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError, NewerFormatError, reported_as, some_of
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue, strings, texts_of
from freezeframe.datasets.content import changed_files
from freezeframe.datasets.locating import require_allowed
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.splits import Splits
from freezeframe.storage.parquet import open_parquet, parquet_writer, read_parquet

FORMAT_VERSION = 3
_FACTS = b"freezeframe.splits"  # Versions 1 and 2 wrote none, and their records are read as plain tables.


def write_record(path: Path, splits: Splits, probes_of: Callable[[Catalogue], np.ndarray]) -> pa.Table:
    """Returns the rows of the training split. `probes_of` gives uint64 (F,) for a split's files."""
    roles = list(dict.fromkeys(role for _, part in splits.items() for role in part.optional))
    tables = [_rows_of(split, part, roles, probes_of(part)) for split, part in splits.items()]
    facts: dict[str, Any] = {
        split: {"queries": part.queries, "standard_size": part.standard_size, "lost": part.lost}
        for split, part in splits.items()
    }
    facts["train"]["content"] = _content_of(tables[0])
    metadata = {b"format_version": str(FORMAT_VERSION), _FACTS: json.dumps(facts)}
    with parquet_writer(path, tables[0].schema.with_metadata(metadata), compression="zstd") as file:
        for table in tables:
            file.write_table(table)
    return tables[0]


def _rows_of(split: Split, part: Catalogue, roles: Sequence[str], probes: np.ndarray) -> pa.Table:
    videos = part.video_of_caption
    nothing = pa.nulls(len(videos), pa.large_string())
    return pa.table(
        {
            "video": part.paths.take(videos),
            "caption": part.captions,
            "split": strings(pa.repeat(split, len(videos))),
            **{role: part.optional.get(role, nothing) for role in roles},
            "probe": probes[part.files[1][videos]],
        }
    )


def _content_of(rows: pa.Table) -> str:
    digest = hashlib.blake2b(rows["probe"].to_numpy().tobytes(), digest_size=8)
    for caption in texts_of(strings(rows["caption"])):
        digest.update(caption.encode() + b"\0")
    return digest.hexdigest()


def _facts_in(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, pa.ArrowException), open_parquet(path) as file:
        metadata = file.schema_arrow.metadata or {}
        facts = json.loads(metadata[_FACTS])
        if int(metadata[b"format_version"]) > FORMAT_VERSION:
            raise NewerFormatError(f"A later release wrote {path}. Upgrade freezeframe.")
        return facts
    return None


def _is_record(path: Path) -> bool:
    return path.suffix == ".parquet" and _facts_in(path) is not None


def training_content(path: Path) -> str | None:
    """A fingerprint of the clips and captions that the run trained on, if its record has one."""
    facts = _facts_in(path)
    return facts["train"]["content"] if facts else None


@register_dataset("splits", detect=lambda folder: False, options=[], detect_file=_is_record)
def open_record(source: Source, split: Split) -> Catalogue | None:
    path = user_path(source.path)
    facts = _facts_in(path)
    if facts is None:
        raise DataError(f"{path} is not the splits.parquet of a run.")
    if split not in facts:
        return None
    with reported_as(DataError, f"{path} is damaged", OSError, KeyError, pa.ArrowException):
        rows = read_parquet(path)
        rows = rows.filter(pc.equal(rows["split"], split))
        catalogue = Catalogue.from_rows(f"{source.path} ({split})", rows["video"], rows["caption"])
        require_allowed(catalogue.name, catalogue.paths)
        _require_same_content(catalogue, rows)
    filled = {role: rows[role] for role in rows.column_names if not rows[role].null_count}
    own = facts[split]
    return catalogue.with_optional(filled).restored(own["queries"], own["standard_size"], own["lost"])


def recorded_splits(path: Path) -> Splits | None:
    """The videos and captions in a record of any version; None if it is missing or damaged."""
    with suppress(OSError, KeyError, pa.ArrowException):
        record = read_parquet(path)
        parts = {}
        for split in pc.unique(record["split"]).to_pylist():
            rows = record.filter(pc.equal(record["split"], split))
            parts[split] = Catalogue.from_rows(f"{path} ({split})", rows["video"], rows["caption"])
        return Splits(parts["train"], parts.get("val"), parts.get("test"))
    return None


def _require_same_content(catalogue: Catalogue, rows: pa.Table) -> None:
    _, first_rows = np.unique(catalogue.files[1][catalogue.video_of_caption], return_index=True)
    if len(changed := changed_files(catalogue, rows["probe"].to_numpy()[first_rows])):
        raise DataError(
            f"{len(changed):,} file(s) of {catalogue.name} have other content than the run had: {some_of(changed, 3)}. "
            "Put them back, or set data.kind=table to read them as they are."
        )
