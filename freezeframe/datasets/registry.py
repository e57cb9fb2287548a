"""Data sets by name, and the choice of one for a path."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Callable, Optional, Sequence

from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.files import expand
from freezeframe.core.plugins import load_plugins
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.settings import Source, Split

Opener = Callable[[Source, Split], Optional[Catalogue]]
PLUGIN_GROUP = "freezeframe.datasets"


@dataclass(frozen=True)
class _Kind:
    open: Opener
    detect: Callable[[Path], bool] | None


_kinds: dict[str, _Kind] = {}


def register_dataset(name: str, detect: Callable[[Path], bool] | None = None) -> Callable[[Opener], Opener]:
    """Registers a function from (source, split) to a Catalogue, or to None if there is no such split.

    `detect` says whether a folder holds this data set. Without it, the name itself serves as the path.
    """

    def register(opener: Opener) -> Opener:
        _kinds[name] = _Kind(opener, detect)
        return opener

    return register


def kinds() -> dict[str, _Kind]:
    import_module("freezeframe.datasets.sources")
    return _kinds


def built_in_names() -> list[str]:
    return [name for name, kind in kinds().items() if kind.detect is None]


def kind_of(source: Source) -> str:
    name = source.kind or source.path
    if name not in kinds() and (source.kind or not expand(source.path).exists()):
        load_plugins(PLUGIN_GROUP)
    if source.kind is not None:
        if source.kind not in _kinds:
            raise DataError(f"There is no data set kind '{source.kind}'. {did_you_mean(source.kind, _kinds)}")
        return source.kind
    built_in = built_in_names()
    if source.path in built_in:
        return source.path
    path = expand(source.path)
    if path.is_file():
        return "table"
    if not path.is_dir():
        raise DataError(
            f"{source.path} does not exist. Give a caption table, a data set's folder, "
            f"or a built-in's name: {', '.join(built_in)}."
            + (" Write several as [a.csv,b.csv]." * ("," in source.path))
        )
    load_plugins(PLUGIN_GROUP)
    folder = expand(source.metadata or source.path)
    # Any folder with one table in it passes for a table, so that kind is asked last.
    for known, kind in sorted(_kinds.items(), key=lambda item: item[0] == "table"):
        if kind.detect is not None and kind.detect(folder):
            return known
    raise DataError(
        f"{folder} holds no store, no annotations of MSR-VTT or WebVid, and not exactly one caption table. "
        "Name the table itself, or set data.metadata to the folder of the annotations."
    )


def open_split(source: Source, split: Split, seed: int = 0) -> Catalogue | None:
    """One split of a data set, subsampled if the source says so; None if it has no such split."""
    catalogue = kinds()[kind_of(source)].open(source, split)
    if catalogue is None or source.subsample in (None, 1):
        return catalogue
    assert source.subsample is not None
    count = source.subsample * len(catalogue) if source.subsample < 1 else source.subsample
    part = catalogue.select(catalogue.draw(max(1, round(count)), "subsample", seed))
    return replace(part, name=f"{catalogue.name}, {len(part)} of {len(catalogue)} videos")


def open_first(source: Source, splits: Sequence[Split], seed: int = 0) -> tuple[Catalogue, Split]:
    """The first of `splits` that the data set has, unless the source names its own."""
    wanted = [source.split] if source.split else splits
    for split in wanted:
        catalogue = open_split(source, split, seed)
        if catalogue is not None:
            if len(catalogue) == 0:
                raise DataError(f"{catalogue.name} has no captions.")
            return catalogue, split
    raise DataError(
        f"{source.path} has no {' or '.join(wanted)} split. Check that its annotation files are all "
        "there, or choose with data.cut and data.split."
    )
