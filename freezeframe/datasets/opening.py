"""Opening one split of a dataset, under the options that every format takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence, get_args

from freezeframe.core.errors import DataError
from freezeframe.core.remote import urls
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue
from freezeframe.datasets.registry import kind_of, kinds
from freezeframe.datasets.settings import Source, Split


def open_split(source: Source, split: Split, seed: int = 0, version: int = SPLIT_VERSION) -> Catalogue | None:
    """One split of a dataset, subsampled if the source says so; None if it has no such split."""
    urls.allow(source.allow_urls or ())
    catalogue = kinds()[kind_of(source)].open(source, split)
    if not isinstance(catalogue, (Catalogue, type(None))):
        raise DataError(f"The dataset '{kind_of(source)}' must return a Catalogue or None, not {catalogue!r:.80}.")
    if catalogue is not None and source.queries is not None:
        catalogue = catalogue.with_queries(source.queries)
    if catalogue is None or source.subsample is None or source.subsample == 1:
        return catalogue
    files, _ = catalogue.files
    count = source.subsample * len(files) if source.subsample < 1 else source.subsample
    part = catalogue.select(catalogue.draw(max(1, round(count)), "subsample", seed, version))
    return replace(part, name=f"{catalogue.name}, {len(part.files[0])} of {len(files)} videos")


def open_first(
    source: Source, splits: Sequence[Split], seed: int = 0, version: int = SPLIT_VERSION
) -> tuple[Catalogue, Split]:
    """The first of `splits` that the dataset has, unless the source names its own."""
    wanted = [source.split] if source.split else splits
    for split in wanted:
        catalogue = open_split(source, split, seed, version)
        if catalogue is not None:
            if len(catalogue) == 0:
                raise DataError(f"{catalogue.name} has no {'captions' if source.needs_captions else 'clips'}.")
            return catalogue, split
    raise DataError(
        f"{source.path} has no {' or '.join(wanted)} split. Check that its annotation files are all "
        "there, or choose with data.cut and data.split. data.kind=table reads a file as one plain table."
    )


def open_for_scoring(source: Source, seed: int, version: int = SPLIT_VERSION) -> Catalogue:
    """A dataset's test split, or the nearest thing to one that it has, with its copies not yet merged."""
    return open_first(source, ["test", "val", "train"], seed, version)[0]


def open_whole(source: Source, seed: int) -> Catalogue:
    """All splits of a dataset on disk, unless the source names one. Of a generated dataset, only the test split."""
    is_generated = kinds()[kind_of(source)].detect is None
    if source.split or is_generated:
        return open_for_scoring(source, seed)
    parts = [part for split in get_args(Split) if (part := open_split(source, split, seed))]
    return Catalogue.join(parts) if parts else open_for_scoring(source, seed)
