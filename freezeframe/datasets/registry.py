"""The registry of dataset formats, and the detection of a path's format."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Callable, Iterable, Optional, Sequence

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, did_you_mean, some_of
from freezeframe.core.plugins import HOW_TO_REGISTER, load_plugins
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url, is_web
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.settings import DataSettings, Source, SourceOptions, Split
from freezeframe.datasets.tables import TABLE_SUFFIXES
from freezeframe.media.frames import MEDIA_SUFFIXES

Opener = Callable[[Source, Split], Optional[Catalogue]]
PLUGIN_GROUP = "freezeframe.datasets"
_COMMON_OPTIONS = {"kind", "split", "subsample", "queries", "allow_urls"}
_COLUMN_OPTIONS = frozenset({"video_column", "caption_column", "group_column"})
# A folder of any kind may also pass for one of these, so they are tried last.
_GENERAL_KINDS = ("table", "folder", "narrated")
# Where one of these is not read, the data is still what the path names. All others would have chosen it.
_HARMLESS_OPTIONS = ("encoding", "size")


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
    `options` are the fields of the source that the function reads, by default all. Setting another is an error.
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
    if name not in kinds() and (source.kind or not user_path(source.path).exists()):
        load_plugins(PLUGIN_GROUP)
    if source.kind is not None:
        if source.kind not in _kinds:
            hint = did_you_mean(source.kind, _kinds)
            raise DataError(f"There is no dataset kind '{source.kind}'. {hint} {HOW_TO_REGISTER}")
        if _kinds[source.kind].open.__module__.startswith(__package__):  # A plugin may well read an address.
            _require_no_command(source.path)
        return source.kind
    built_in = built_in_names()
    if source.path in built_in:
        return source.path
    path = user_path(source.path)
    if not path.is_dir():
        for known, kind in _kinds.items():
            # A file with a named column is meant as a table, whichever benchmark's name it has.
            is_meant_as_table = any(getattr(source, name) for name in _COLUMN_OPTIONS - kind.options)
            if kind.detect_file is not None and kind.detect_file(path) and not is_meant_as_table:
                return known
    if path.is_file():
        return "table"
    if not path.is_dir():
        _require_no_command(source.path)
        if is_url(path):
            wildcards = (
                " In place of `*`, name the folder, or a range such as {000..099}.tar." if "*" in path.name else ""
            )
            raise DataError(f"{path} does not exist. Check its bucket or host, and its name.{wildcards}")
        hint = " Write several as [a.csv,b.csv]." if "," in source.path else ""
        raise DataError(
            f"{source.path} does not exist. Give a caption table, a dataset's folder, "
            f"or a built-in's name: {', '.join(built_in)}.{hint}"
        )
    load_plugins(PLUGIN_GROUP)
    return _kind_of_folder(user_path(source.metadata or source.path))


def _kind_of_folder(folder: Path) -> str:
    def holds(name: str) -> bool:
        detect = _kinds[name].detect
        return detect is not None and detect(folder)

    found = [name for name in _kinds if name not in _GENERAL_KINDS and holds(name)]
    if len(found) > 1 and "store" not in found:
        raise DataError(f"{folder} holds {' and '.join(found)}. Choose one with data.kind.")
    kind = found[0] if found else next(filter(holds, _GENERAL_KINDS), None)
    if kind is None:
        raise DataError(_why_no_dataset(folder))
    return kind


def _why_no_dataset(folder: Path) -> str:
    if is_web(str(folder)):
        return f"{folder} is on a web server, so not listed. Name a table, or shards as train-{{000..099}}.tar."
    if tables := tables_in(folder):
        return f"{folder} holds {len(tables)} tables: {some_of(table.name for table in tables)}. Name the one to read."
    files = (path for pattern in ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*") for path in folder.glob(pattern))
    if any(path.name.lower().endswith(MEDIA_SUFFIXES) for path in files):
        return (
            f"{folder} holds videos or pictures, but no captions. Give a table with the columns video and caption, or "
            "put each caption in a .txt file of its clip's name. Subtitles, or an index with `speech`, can stand in. "
            "`freezeframe index` and `embed` need no captions."
        )
    return (
        f"{folder} holds no caption table, store, shards or annotations of a known benchmark. "
        "Name the table itself, or set data.metadata to the folder of the annotations."
    )


def tables_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.~]*") if path.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"})


def _require_no_command(path: str) -> None:
    if path.startswith("pipe:"):  # It is not shown, because it may hold a password or a signature.
        raise DataError("The data is WebDataset's `pipe:`, and no command is run to read it. Give its URL alone.")


def warn_unread_options(data: DataSettings, sources: Sequence[Source]) -> None:
    """Names the options, set under `data` or on one source, that these kinds of dataset ignore.

    It is an error if the option was to choose the data, because other data would then be used in its place.
    """
    kind_names = [kind_of(data.complete(source)) for source in sources]
    for option in SourceOptions.model_fields:
        readers = [option in _kinds[name].options for name in kind_names]
        if getattr(data, option) is not None and not any(readers):
            # A recipe's cut stays behind when its training set is replaced.
            is_leftover = option == "cut" and bool(data.train)
            is_error = not is_leftover and any(_would_choose(option, name) for name in kind_names)
            _report_unread(f"a {kind_names[0]} dataset does not read data.{option}.", is_error)
        for source, name, reads in zip(sources, kind_names, readers):
            if getattr(source, option) is not None and not reads:
                message = f"{source.path} is a {name} dataset, which does not read {option}."
                _report_unread(message, _would_choose(option, name))


def _would_choose(option: str, kind: str) -> bool:
    """A store or generated data stands in for the dataset that a config's options were written for."""
    return option not in _HARMLESS_OPTIONS and kind != "store" and _kinds[kind].detect is not None


def _report_unread(message: str, is_error: bool) -> None:
    if is_error:
        raise DataError(f"An option would have no effect: {message} Remove it, or set it to null.")
    logger.warning(message)
