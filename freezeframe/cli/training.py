"""The commands that train, and that prepare data for it."""

from typing import List, Optional

import typer

from freezeframe.cli import output
from freezeframe.cli.arguments import CONFIG, DATA, IMPORTS, JSON, OVERRIDES, REPLACE, VIDEOS, with_videos
from freezeframe.core.paths import expand

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.

commands = typer.Typer()


@commands.command(epilog="Example: freezeframe train own-clips data.train=clips/captions.csv output=runs/mine")
def train(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    resume: bool = typer.Option(False, "--resume", help="Resume from the run's newest checkpoint."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Replace the run in the output folder."),
    json_file: Optional[str] = JSON,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Train and validate into a run folder."""
    from freezeframe.api import training
    from freezeframe.config.loading import load_config
    from freezeframe.runs.folder import RunFolder

    run_config = load_config(config, overrides or [], "train", imports or [])
    runs = [RunFolder(one.output) for one in training.each_seed(run_config)]
    output.require_json_target(json_file, reserved=[path for run in runs for path in run.contents])
    output.emit(training.train_checked(run_config, resume, overwrite), json_file, output.describe_scores)


@commands.command(epilog="Example: freezeframe check clips/captions.csv")
def check(
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    list_rows: bool = typer.Option(False, "--list", help="Only print each row's video, caption and any times."),
    json_file: Optional[str] = JSON,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """List the unreadable clips, by decoding three frames of each.

    The status is 1 if no clip can be read or, with data.strict=true, if any cannot.
    """
    from freezeframe.config.loading import load_config
    from freezeframe.datasets.errors import check_clips
    from freezeframe.datasets.opening import open_whole
    from freezeframe.datasets.registry import warn_unread_options
    from freezeframe.datasets.settings import Source

    output.require_json_target(json_file, listing_of=data if list_rows else None)
    config = load_config(None, with_videos(overrides, videos), "check")
    warn_unread_options(config.data, [Source(path=data)])
    catalogue = open_whole(config.data.complete(Source(path=data)), config.split_seed)
    if list_rows:
        rows = []
        for row, video in enumerate(catalogue.video_of_caption):
            path, start, end = catalogue.clip(video)
            times = {"start": start, "end": end} if catalogue.has_segments else {}
            rows.append({"video": path, "caption": catalogue.caption(row), **times})
        output.emit(rows, json_file, output.describe_rows)
        return
    result = check_clips(catalogue, config.data)
    output.emit(result, json_file, output.describe_check)
    if not result["videos"] or ((result["skipped"] or result["lost"]) and config.data.strict):
        raise typer.Exit(1)


@commands.command(epilog="Example: freezeframe preprocess frozen-b32 data.train=clips/captions.csv --out stores/clips")
def preprocess(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="DIR", help="The folder for the train, val and test stores."),
    json_file: Optional[str] = JSON,
    prune: bool = typer.Option(
        False, "--prune", help="Drop the rows of videos and captions that are no longer listed."
    ),
    replace: bool = REPLACE,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Cache a config's decoded frames or extracted features in stores.

    train and eval take those as DATA. Run it again to resume, or to take in new and changed files.
    """
    from freezeframe.api import training
    from freezeframe.storage.manifest import SPLITS

    output.require_json_target(json_file, reserved=[expand(out) / name for name in (SPLITS, "train", "val", "test")])
    result = training.make_stores(config, out, overrides or [], prune=prune, replace=replace)
    output.emit(result, json_file, output.describe_stores)
