"""`splits.parquet`: a run's record of which clips played which part. It is a caption table itself."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.content import content_fingerprints
from freezeframe.core.names import escape_name, unescape_name
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.splits import Splits
from freezeframe.datasets.texts import file_names, strings, texts_of
from freezeframe.store.parquet import parquet_writer, read_parquet

NAME = "splits.parquet"
# Reading a little of every file of a larger training set would hold up the start of a run.
MOST_FINGERPRINTED = 20_000
_COLUMNS = ("video", "caption", "split", "fingerprint")


def write_record(run: Path, splits: Splits) -> None:
    schema = pa.schema([(name, pa.large_string()) for name in _COLUMNS], {"format_version": "2"})
    with parquet_writer(run / NAME, schema, compression="zstd") as file:
        for split, part in splits.items():
            labels = strings(pa.repeat(split, len(part.captions)))
            fingerprinted = split == "train" and len(part) <= MOST_FINGERPRINTED
            fingerprints = strings(_fingerprints(part) if fingerprinted else pa.repeat("", len(part)))
            rows = part.video_of_caption
            file.write_table(
                pa.table([part.paths.take(rows), part.captions, labels, fingerprints.take(rows)], schema=schema)
            )


def trained_on(run: Path, catalogue: Catalogue) -> int | None:
    """How many of the catalogue's videos the run trained on, under any name; None if `run` has no such record."""
    try:
        record = read_parquet(run / NAME)
    except (OSError, pa.ArrowException):
        return None
    record = record.filter(pc.equal(record["split"], "train"))
    paths = strings(record["video"])
    theirs = _recorded_fingerprints(record)
    ours = strings(_fingerprints(catalogue))
    targets = strings([escape_name(os.path.realpath(catalogue.path(video))) for video in range(len(catalogue))])
    seen = _among(catalogue.paths, paths) | _among(targets, paths) | _among(ours, theirs)

    # Where either side's content is unknown, a video with the same file name and caption is taken to be the same.
    rows = catalogue.video_of_caption
    our_pairs = _name_and_caption(catalogue.paths.take(rows), catalogue.captions)
    their_pairs = _name_and_caption(paths, strings(record["caption"]))
    ours_unknown = pc.equal(ours, "").to_numpy(zero_copy_only=False)[rows]
    alike = _among(our_pairs, their_pairs.filter(pc.equal(theirs, "")))
    alike |= ours_unknown & _among(our_pairs, their_pairs)
    seen[rows[alike]] = True
    return int(seen.sum())


def _fingerprints(catalogue: Catalogue) -> list[str]:
    return content_fingerprints([catalogue.path(video) for video in range(len(catalogue))])


def _recorded_fingerprints(record: pa.Table) -> pa.Array:
    """One for each row. Version 1 recorded none, but its files may still be where they were."""
    if "fingerprint" in record.column_names:
        return strings(record["fingerprint"])
    videos = strings(record["video"]).dictionary_encode()
    if len(videos.dictionary) > MOST_FINGERPRINTED:
        return strings(pa.repeat("", len(record)))
    fingerprints = content_fingerprints([unescape_name(path) for path in texts_of(videos.dictionary)])
    return strings(fingerprints).take(videos.indices)


def _name_and_caption(paths: pa.Array, captions: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(file_names(paths), captions, pa.scalar("/", pa.large_string()))


def _among(values: pa.Array, others: pa.Array) -> np.ndarray:
    """(N,) bool. An empty text is never among the others."""
    found = pc.and_(pc.is_in(values, value_set=others), pc.not_equal(values, ""))
    return found.to_numpy(zero_copy_only=False)
