"""The commands of an index."""

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.
from typing import List, Optional

import typer

from freezeframe.cli.commands import JSON, MODEL, OVERRIDES, app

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
) -> None:
    """Embed a folder of videos for searching. Run it again to resume, or to take in changes."""
    from freezeframe import api
    from freezeframe.cli import output

    output.require_writable(json_file)
    output.emit(
        api.make_index(model, folder, out, overrides or [], overwrite=overwrite), json_file, output.describe_index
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
) -> None:
    """Find the moments that fit a sentence. Each row has file, start, end and score."""
    from freezeframe import api
    from freezeframe.cli import output
    from freezeframe.core.errors import ConfigError
    from freezeframe.core.files import expand
    from freezeframe.core.user_text import read_text

    if [text, like, queries].count(None) != 2:
        raise ConfigError("Give one of: a sentence in quotes, --like FILE, or --queries FILE.")
    output.require_writable(json_file, inputs=[like, queries])
    opened = api.open_index(index, library=library, model=model, exact=exact, rescore=rescore, rerank=rerank)
    if queries is None:
        output.emit(
            opened.search(text or "", k) if like is None else opened.search_like(like, k),
            json_file,
            output.describe_hits,
        )
        return
    texts = [line.strip() for line in read_text(expand(queries)).split("\n") if line.strip()]
    found = [{"query": query, "hits": hits} for query, hits in zip(texts, opened.search_many(texts, k))]
    output.emit(found, json_file, output.describe_answers)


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
