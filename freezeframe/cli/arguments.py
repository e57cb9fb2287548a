"""The arguments and options that several commands take."""

from __future__ import annotations

import typer

from freezeframe.core.plugins import import_code

CONFIG = typer.Argument(..., metavar="CONFIG", help="A recipe's name, a run folder, or a YAML or JSON file.")
MODEL = typer.Argument(..., metavar="MODEL", help="A run or model folder, a hub name or an original checkpoint.")
DATA = typer.Argument(
    ...,
    metavar="DATA",
    help="A caption table, a dataset's folder or a store, as a path or a URL; or a built-in's name.",
)
OVERRIDES = typer.Argument(None, metavar="[KEY=VALUE]...", help="Settings, such as backend=cpu.")
JSON = typer.Option(None, "--json", metavar="FILE", help="Write the result as JSON; - is standard output.")
VIDEOS = typer.Option(None, metavar="DIR", help="The folder of the video files; the same as data.videos=DIR.")
REPLACE = typer.Option(False, "--replace", help="Drop the rows of replaced files now, instead of at a --prune.")
IMPORTS = typer.Option(
    None,
    "--import",
    metavar="FILE|MODULE",
    help="Import your own backbones, losses, datasets or extractors first; repeatable.",
    callback=lambda names: import_code(names or []),  # So a command that has this option need not read it.
)


def with_videos(overrides: list[str] | None, videos: str | None) -> list[str]:
    return [*(overrides or []), *([f"data.videos={videos}"] if videos else [])]
