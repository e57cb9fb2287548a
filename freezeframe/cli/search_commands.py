"""The commands of an index."""

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.
from typing import TYPE_CHECKING, Any, Dict, List, Optional

import typer

from freezeframe.cli.commands import JSON, MODEL, OVERRIDES, REPLACE, app
from freezeframe.cli.json_files import require_json_target
from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, DataError, MediaError
from freezeframe.core.files import expand

if TYPE_CHECKING:
    from freezeframe.search.index import Index

INDEX = typer.Argument(..., metavar="INDEX", help="A folder that `freezeframe index` wrote.")
LIBRARY = typer.Option(None, metavar="DIR", help="Where the videos are now, if they have moved.")
MOVED_MODEL = typer.Option(None, "--model", metavar="MODEL", help="Where the index's model is now, if it has moved.")
EXACT = typer.Option(False, "--exact", help="Compare with every window, even if the index has FAISS.")
RESCORE = typer.Option("bank", metavar="bank|none", help="Use the model's query bank, if it has one, or plain cosines.")
RERANK = typer.Option(None, metavar="N", help="Windows that the model's reranker reorders. Default: 20, if it has one.")


@app.command(epilog="Example: freezeframe index google/siglip-base-patch16-224 ~/Videos --out indexes/videos")
def index(
    model: str = MODEL,
    folder: str = typer.Argument(..., metavar="FOLDER", help="A folder of videos and pictures, or shapes or montage."),
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="INDEX", help="The index's folder."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Make it afresh, as for another model."),
    json_file: Optional[str] = JSON,
    prune: bool = typer.Option(
        False, "--prune", help="Drop the files that are away, instead of keeping them for their return."
    ),
    replace: bool = REPLACE,
) -> None:
    """Embed a folder of videos for searching. Run it again to resume, or to take in changes."""
    from freezeframe import api
    from freezeframe.cli import output
    from freezeframe.search.manifest import CONTENTS

    require_json_target(json_file, reserved=[expand(out) / name for name in CONTENTS])
    output.emit(
        api.make_index(model, folder, out, overrides or [], overwrite=overwrite, prune=prune, replace=replace),
        json_file,
        output.describe_index,
    )


@app.command(epilog='Example: freezeframe search indexes/videos "a dog runs into the waves" -k 5')
def search(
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
    save: Optional[str] = typer.Option(None, metavar="DIR", help="Save each hit there, as a clip with its sound."),
) -> None:
    """Find the moments that fit a sentence. Each row has file, start, end and score."""
    from freezeframe import api
    from freezeframe.cli import output
    from freezeframe.core.console import say
    from freezeframe.search.filters import Filters

    if [text, like, queries].count(None) != 2:
        raise ConfigError("Give one of: a sentence in quotes, --like FILE, or --queries FILE.")
    require_json_target(json_file)
    filters: Dict[str, Any] = {"folder": folder, "since": since, "until": until, "min_score": min_score}
    Filters.of(**filters)  # A mistake in one is named before the model is loaded.
    texts = [text or ""] if queries is None else _read_queries(queries)
    opened = api.open_index(index, library=library, model=model, exact=exact, rescore=rescore, rerank=rerank)
    found = opened.search_many(texts, k, **filters) if like is None else [opened.search_like(like, k, **filters)]
    all_saved = save is None or _save_clips(opened, [hit for hits in found for hit in hits], save)
    if not any(found):
        say("Nothing matches.")
    if queries is None:
        output.emit(found[0], json_file, output.describe_hits)
    else:
        answers = [{"query": query, "hits": hits} for query, hits in zip(texts, found)]
        output.emit(answers, json_file, output.describe_answers)
    if not all_saved:
        raise typer.Exit(1)


def _save_clips(index: "Index", hits: List[Dict[str, Any]], folder: str) -> bool:
    """Gives each hit its `clip`, and says whether all have one. One that fails does not cost the others theirs."""
    from freezeframe.core.console import say, warn

    expand(folder).mkdir(parents=True, exist_ok=True)  # It is a folder, whatever its name ends in.
    for hit in hits:
        try:
            hit["clip"] = str(index.save_clip(hit, folder))
            say(f"Saved {hit['clip']}")
        except (MediaError, ConfigError) as error:
            warn(f"a hit was not saved: {error}")
    return all("clip" in hit for hit in hits)


def _read_queries(file: str) -> List[str]:
    from freezeframe.core.user_text import read_text

    lines = [line.strip() for line in read_text(expand(file)).split("\n")]
    for number, line in enumerate(lines, 1):
        if len(line) > limits.QUERY_CHARACTERS:
            raise DataError(
                f"{file}, line {number}: a query may have {limits.QUERY_CHARACTERS:,} characters, not {len(line):,}."
            )
    return [line for line in lines if line]


@app.command(epilog="Example: freezeframe serve indexes/videos --port 8080")
def serve(
    index: str = INDEX,
    host: str = typer.Option("127.0.0.1", help="The address to listen on. There is no password."),
    port: int = typer.Option(8000, help="0 takes a free one."),
    library: Optional[str] = LIBRARY,
    model: Optional[str] = MOVED_MODEL,
    exact: bool = EXACT,
    rescore: str = RESCORE,
    rerank: Optional[int] = RERANK,
) -> None:
    """Search an index in a browser, or through a JSON API."""
    from freezeframe import api
    from freezeframe.core.optional import require

    for package in ("fastapi", "uvicorn"):
        require(package, "freezeframe serve", "fastapi uvicorn")
    from freezeframe.search import server

    server.serve(
        api.open_index(index, library=library, model=model, exact=exact, rescore=rescore, rerank=rerank), host, port
    )
