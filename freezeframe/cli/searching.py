"""The commands that embed, index and search a library."""

import inspect
from typing import TYPE_CHECKING, Any, Dict, List, Optional

import typer

from freezeframe.api.searching import make_index, open_index
from freezeframe.cli import output
from freezeframe.cli.arguments import IMPORTS, JSON, MODEL, OVERRIDES, REPLACE
from freezeframe.core import limits
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.core.host import rare_garbage_collection
from freezeframe.core.paths import expand
from freezeframe.core.plugins import require
from freezeframe.core.text import read_text

if TYPE_CHECKING:
    from freezeframe.search.index import Index

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.

commands = typer.Typer()

CLIPS = typer.Argument(..., metavar="DATA", help="A folder, table or shards, as a path or a URL. It needs no captions.")
INDEX = typer.Argument(..., metavar="INDEX", help="A folder that `freezeframe index` wrote.")
LIBRARY = typer.Option(None, metavar="DIR", help="Where the videos are now, if they have moved.")
MOVED_MODEL = typer.Option(None, "--model", metavar="MODEL", help="Where the index's model is now, if it has moved.")
EXACT = typer.Option(False, "--exact", help="Compare with every window, even if the index has FAISS.")
RESCORE = typer.Option(
    "none", metavar="none|bank", help="Order by cosine, or by QB-Norm if the model has a query bank."
)
UNFINISHED = typer.Option(False, "--unfinished", help="Search an index that still lacks some of its files.")
BACKEND = typer.Option("auto", metavar="auto|cpu|cuda|mps", help="The device that embeds the queries.")
ALLOW_HOST = typer.Option(None, metavar="NAME", help="Another name that clients reach it by. They then need the token.")
RERANK = typer.Option(None, metavar="N", help="Windows that the model's reranker reorders. Default: 20, if it has one.")


@commands.command(epilog="Example: freezeframe embed runs/finetune 's3://clips/train-{000..099}.tar' --out vectors")
def embed(
    model: str = MODEL,
    data: str = CLIPS,
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="DIR", help="The folder or URL for the Parquet files."),
    of: str = typer.Option("clips", metavar="clips|windows|texts", help="What gets a vector."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Start afresh, as for another model."),
    prune: bool = typer.Option(False, "--prune", help="Drop the vectors of what the data no longer has."),
    json_file: Optional[str] = JSON,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Write plain vectors as Parquet files. Run it again to resume, or to take in changes."""
    from freezeframe.api import embedding
    from freezeframe.core.remote.paths import user_path

    output.require_json_target(json_file, reserved=[user_path(out)])
    result = embedding.embed(model, data, out, overrides or [], of=of, overwrite=overwrite, prune=prune)
    output.emit(result, json_file, output.describe_embeddings)


@commands.command(epilog="Example: freezeframe index google/siglip-base-patch16-224 ~/Videos --out indexes/videos")
@rare_garbage_collection()
def index(
    model: str = MODEL,
    folder: str = CLIPS,
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="INDEX", help="The index's folder."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Rebuild it from scratch, as for another model."),
    json_file: Optional[str] = JSON,
    prune: bool = typer.Option(
        False, "--prune", help="Drop missing and replaced files, instead of keeping them in case they return."
    ),
    replace: bool = REPLACE,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Embed a folder of videos for searching. Run it again to resume, or to take in changes."""
    from freezeframe.search.manifest import CONTENTS

    output.require_json_target(json_file, reserved=[expand(out) / name for name in CONTENTS])
    result = make_index(model, folder, out, overrides or [], overwrite=overwrite, prune=prune, replace=replace)
    output.emit(result, json_file, output.describe_index)


@commands.command(epilog='Example: freezeframe search indexes/videos "a dog runs into the waves" -k 5')
@rare_garbage_collection()
def search(
    context: typer.Context,
    index: str = INDEX,
    text: Optional[str] = typer.Argument(None, metavar="[TEXT]", help="A sentence."),
    k: int = typer.Option(10, "-k", help="How many moments."),
    like: Optional[str] = typer.Option(None, metavar="FILE", help="Search by a picture or a clip instead."),
    queries: Optional[str] = typer.Option(None, metavar="FILE", help="Search for each line of a text file instead."),
    library: Optional[str] = LIBRARY,
    model: Optional[str] = MOVED_MODEL,
    exact: bool = EXACT,
    rescore: str = RESCORE,
    rerank: Optional[int] = RERANK,
    json_file: Optional[str] = JSON,
    folder: Optional[str] = typer.Option(None, metavar="DIR", help="Only files under this folder of the library."),
    since: Optional[str] = typer.Option(
        None, metavar="DATE", help="Only files recorded from 2024, 2024-06 or 2024-06-30 on."
    ),
    until: Optional[str] = typer.Option(None, metavar="DATE", help="Only files recorded up to the end of that date."),
    min_score: Optional[float] = typer.Option(None, metavar="SCORE", help="Only hits with at least this score."),
    signals: Optional[str] = typer.Option(
        None, metavar="NAMES", help="Only by these, such as subtitles,speech. Default: by all that the index has."
    ),
    save: Optional[str] = typer.Option(None, metavar="DIR", help="Save each hit there, as a clip with its audio."),
    timeline: Optional[str] = typer.Option(
        None, metavar="FILE", help="Write the hits in videos as an editor's .otio, .fcpxml or .edl."
    ),
    unfinished: bool = UNFINISHED,
    backend: str = BACKEND,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Find the moments that fit a sentence. Each row has file, start, end, score and any words that matched."""
    from freezeframe.search import timelines
    from freezeframe.search.filters import Filters

    if [text, like, queries].count(None) != 2:
        raise ConfigError("Give one of: a sentence in quotes, --like FILE, or --queries FILE.")
    if like is not None and signals is not None:
        raise ConfigError("--like compares pictures, so it takes no --signals.")
    output.require_json_target(json_file)
    if timeline is not None:
        timelines.require_target(expand(timeline))
    filters: Dict[str, Any] = {"folder": folder, "since": since, "until": until, "min_score": min_score}
    Filters.of(**filters)  # Reports a bad filter before the model is loaded.
    texts = [text or ""] if queries is None else _read_queries(queries)
    opened = _open_index(context)
    if like is None:
        found = opened.search_many(texts, k, signals=signals, **filters)
    else:
        found = [opened.search_like(like, k, **filters)]
    all_saved = save is None or _save_clips(opened, [hit for hits in found for hit in hits], save)
    if not any(found):
        logger.info("Nothing matches.")
    if queries is None:
        output.emit(found[0], json_file, output.describe_hits)
    else:
        answers = [{"query": query, "hits": hits} for query, hits in zip(texts, found)]
        output.emit(answers, json_file, output.describe_answers)
    if timeline is not None:
        in_videos = [hit for hits in found for hit in hits if hit["end"]]
        logger.info(f"Saved {opened.save_timeline(in_videos, timeline)}")
    if not all_saved:
        raise typer.Exit(1)


def _open_index(context: typer.Context) -> "Index":
    """`search` and `serve` take every argument of `open_index`, under its own name."""
    return open_index(**{name: context.params[name] for name in inspect.signature(open_index).parameters})


def _save_clips(index: "Index", hits: List[Dict[str, Any]], folder: str) -> bool:
    """Saves each hit and sets its `clip` to the file, going on after a failure. Returns whether all were saved."""
    expand(folder).mkdir(parents=True, exist_ok=True)  # `save_clip` takes a path that does not exist for a file name.
    for hit in hits:
        try:
            hit["clip"] = str(index.save_clip(hit, folder))
            logger.info(f"Saved {hit['clip']}")
        except (MediaError, ConfigError) as error:
            logger.warning(f"a hit was not saved: {error}")
    return all("clip" in hit for hit in hits)


def _read_queries(file: str) -> List[str]:
    lines = [line.strip() for line in read_text(expand(file)).split("\n")]
    for number, line in enumerate(lines, 1):
        if len(line) > limits.QUERY_CHARACTERS:
            raise DataError(
                f"{file}, line {number}: a query may have {limits.QUERY_CHARACTERS:,} characters, not {len(line):,}."
            )
    return [line for line in lines if line]


@commands.command(epilog="Example: freezeframe serve indexes/videos --port 8080")
def serve(
    context: typer.Context,
    index: str = INDEX,
    host: str = typer.Option("127.0.0.1", help="The address to listen on. Off loopback, clients need the token."),
    port: int = typer.Option(8000, help="0 takes a free one."),
    library: Optional[str] = LIBRARY,
    model: Optional[str] = MOVED_MODEL,
    exact: bool = EXACT,
    rescore: str = RESCORE,
    rerank: Optional[int] = RERANK,
    unfinished: bool = UNFINISHED,
    backend: str = BACKEND,
    allow_host: Optional[List[str]] = ALLOW_HOST,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Search an index in a browser, or through a JSON API."""
    for package in ("fastapi", "uvicorn"):
        require(package, "freezeframe serve", "fastapi uvicorn")
    from freezeframe.search import server

    server.serve(_open_index(context), host, port, allow_host or [])
