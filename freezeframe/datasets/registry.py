"""The registry of dataset formats, and the detection of a path's format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Callable, Iterable, Optional, Sequence

from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, did_you_mean
from freezeframe.core.paths import expand
from freezeframe.core.plugins import load_plugins
from freezeframe.datasets.catalogue import SPLIT_VERSION, Catalogue
from freezeframe.datasets.settings import DataSettings, Source, SourceOptions, Split

Opener = Callable[[Source, Split], Optional[Catalogue]]
PLUGIN_GROUP = "freezeframe.datasets"
_COMMON_OPTIONS = {"kind", "split", "subsample", "queries"}


@dataclass(frozen=True)
class _Kind:
    open: Opener
    detect: Callable[[Path], bool] | None
    options: frozenset[str]
    detect_file: Callable[[Path], bool] | None


_kinds: dict[str, _Kind] = {}


def register_dataset(
    name: str,
    detect: Callable[[Path], bool] | None = None,
    options: Iterable[str] | None = None,
    detect_file: Callable[[Path], bool] | None = None,
) -> Callable[[Opener], Opener]:
    """Registers a function from (source, split) to a Catalogue, or to None if there is no such split.

    `detect` says whether a folder holds this dataset. Without it, the name itself serves as the path.
    `detect_file` says so of a file, which is otherwise read as a caption table.
    `options` are the fields of the source that the function reads, by default all. Setting another gets a warning.
    """
    read = frozenset(SourceOptions.model_fields if options is None else {*options, *_COMMON_OPTIONS})

    def register(opener: Opener) -> Opener:
        _kinds[name] = _Kind(opener, detect, read, detect_file)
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
    if not path.is_dir():
        for known, kind in _kinds.items():
            if kind.detect_file is not None and kind.detect_file(path):
                return known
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
    found = [known for known, kind in _kinds.items() if known != "table" and kind.detect and kind.detect(folder)]
    if len(found) > 1 and "store" not in found:
        warn_once(f"{folder} holds {' and '.join(found)}, and is read as {found[0]}. Set data.kind for another.")
    is_table = _kinds["table"].detect
    if found or (is_table and is_table(folder)):
        return (found or ["table"])[0]
    raise DataError(
        f"{folder} holds no store, no shards, no annotations of a known benchmark, and not exactly one caption table. "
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
                raise DataError(f"{catalogue.name} has no captions.")
            return catalogue, split
    raise DataError(
        f"{source.path} has no {' or '.join(wanted)} split. Check that its annotation files are all "
        "there, or choose with data.cut and data.split. data.kind=table reads a file as one plain table."
    )
