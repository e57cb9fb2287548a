"""`splits.parquet`: a run's record of which clips played which part. It is a caption table itself."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freezeframe.core.files import replacing
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.splits import Splits
from freezeframe.datasets.texts import strings

NAME = "splits.parquet"


def write_record(run: Path, splits: Splits) -> None:
    schema = pa.schema([(name, pa.large_string()) for name in ("video", "caption", "split")], {"format_version": "1"})
    with replacing(run / NAME) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as file:
        for split in ("train", "val", "test"):
            if part := getattr(splits, split):
                labels = strings(pa.repeat(split, len(part.captions)))
                file.write_table(
                    pa.table([part.paths.take(part.video_of_caption), part.captions, labels], schema=schema)
                )


def trained_on(run: Path, catalogue: Catalogue) -> int | None:
    """How many of the catalogue's videos the run trained on; None if `run` has no such record."""
    try:
        videos = pq.read_table(run / NAME, columns=["video"], filters=[("split", "=", "train")])["video"]
    except (OSError, pa.ArrowException):
        return None
    return pc.is_in(catalogue.paths, value_set=strings(videos)).true_count
