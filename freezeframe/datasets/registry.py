"""The registry of dataset formats, and the detection of a path's format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Callable, Iterable, Optional, Sequence

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.paths import expand
from freezeframe.core.plugins import load_plugins
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue
from freezeframe.datasets.settings import DataSettings, Source, SourceOptions, Split

Opener = Callable[[Source, Split], Optional[Catalogue]]
PLUGIN_GROUP = "freezeframe.datasets"
_COMMON_OPTIONS = {"kind", "split", "subsample"}


@dataclass(frozen=True)
class _Kind:
    open: Opener
    detect: Callable[[Path], bool] | None
    options: frozenset[str]


_kinds: dict[str, _Kind] = {}


def register_dataset(
    name: str, detect: Callable[[Path], bool] | None = None, options: Iterable[str] | None = None
) -> Callable[[Opener], Opener]:
    """Registers a function from (source, split) to a Catalogue, or to None if there is no such split.

    `detect` says whether a folder holds this dataset. Without it, the name itself serves as the path.
    `options` are the fields of the source that the function reads, by default all. Setting another gets a warning.
    """
    read = frozenset(SourceOptions.model_fields if options is None else {*options, *_COMMON_OPTIONS})

    def register(opener: Opener) -> Opener:
        _kinds[name] = _Kind(opener, detect, read)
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
            raise DataError(f"There is no dataset kind '{source.kind}'. {did_you_mean(source.kind, _kinds)}")
        return source.kind
    built_in = built_in_names()
    if source.path in built_in:
        return source.path
    path = expand(source.path)
    if path.is_file():
        return "table"
    if not path.is_dir():
        hint = " Write several as [a.csv,b.csv]." if "," in source.path else ""
        raise DataError(
            f"{source.path} does not exist. Give a caption table, a dataset's folder, "
            f"or a built-in's name: {', '.join(built_in)}.{hint}"
        )
    load_plugins(PLUGIN_GROUP)
    folder = expand(source.metadata or source.path)
    # Any folder with one table in it passes for a table, so that kind is tried last.
    for known, kind in sorted(_kinds.items(), key=lambda item: item[0] == "table"):
        if kind.detect is not None and kind.detect(folder):
            return known
    raise DataError(
        f"{folder} holds no store, no annotations of MSR-VTT or WebVid, and not exactly one caption table. "
        "Name the table itself, or set data.metadata to the folder of the annotations."
    )


def warn_unread_options(data: DataSettings, sources: Sequence[Source]) -> None:
    """Warns of options, set under `data` or on one source, that these kinds of dataset ignore."""
    kind_names = [kind_of(data.complete(source)) for source in sources]
    for option in SourceOptions.model_fields:
        readers = [option in _kinds[name].options for name in kind_names]
        if getattr(data, option) is not None and not any(readers):
            logger.warning(f"a {kind_names[0]} dataset does not read data.{option}.")
        for source, name, reads in zip(sources, kind_names, readers):
            if getattr(source, option) is not None and not reads:
                logger.warning(f"{source.path} is a {name} dataset, which does not read {option}.")


def open_split(source: Source, split: Split, seed: int = 0, version: int = SPLIT_VERSION) -> Catalogue | None:
    """One split of a dataset, subsampled if the source says so; None if it has no such split."""
    catalogue = kinds()[kind_of(source)].open(source, split)
    if not isinstance(catalogue, (Catalogue, type(None))):
        raise DataError(f"The dataset '{kind_of(source)}' must return a Catalogue or None, not {catalogue!r:.80}.")
    if catalogue is None or source.subsample is None or source.subsample == 1:
        return catalogue
    count = source.subsample * len(catalogue) if source.subsample < 1 else source.subsample
    part = catalogue.select(catalogue.draw(max(1, round(count)), "subsample", seed, version))
    return replace(part, name=f"{catalogue.name}, {len(part)} of {len(catalogue)} videos")


def open_first(
    source: Source, splits: Sequence[Split], seed: int = 0, version: int = SPLIT_VERSION
) -> tuple[Catalogue, Split]:
    """The first of `splits` that the dataset has, unless the source names its own."""
    wanted = [source.split] if source.split else splits
    for split in wanted:
        catalogue = open_split(source, split, seed, version)
        if catalogue is not None:
            if len(catalogue) == 0:
                raise DataError(f"{catalogue.name} has no captions.")
            return catalogue, split
    raise DataError(
        f"{source.path} has no {' or '.join(wanted)} split. Check that its annotation files are all "
        "there, or choose with data.cut and data.split."
    )
