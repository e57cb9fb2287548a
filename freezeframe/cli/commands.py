"""Arguments in, one call, output. Each command imports what it needs, so that `--help` is instant."""

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.
from typing import Any, List, Optional

import typer
from typer.core import TyperGroup

from freezeframe import __version__
from freezeframe.cli.json_files import require_json_target
from freezeframe.core.files import expand
from freezeframe.core.signals import Interrupted


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Interrupted as stop:  # Further out, typer would take it for any Ctrl-C and drop its message.
            from freezeframe.core.console import say

            say(str(stop))
            raise typer.Exit(128 + stop.number) from None


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

CONFIG = typer.Argument(..., metavar="CONFIG", help="A recipe's name, a run folder, or a YAML or JSON file.")
MODEL = typer.Argument(..., metavar="MODEL", help="A run or model folder, a hub name or an original checkpoint.")
DATA = typer.Argument(..., metavar="DATA", help="A caption table, a data set's folder, a store, or a built-in's name.")
OVERRIDES = typer.Argument(None, metavar="[KEY=VALUE]...", help="Settings, such as backend=cpu.")
JSON = typer.Option(None, "--json", metavar="FILE", help="Write the result as JSON; - is standard output.")
VIDEOS = typer.Option(None, metavar="DIR", help="The folder of the video files; the same as data.videos=DIR.")
REPLACE = typer.Option(False, "--replace", help="Accept a folder whose files have new content under their old names.")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"freezeframe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version."),
) -> None:
    """Train, evaluate and search with text-video retrieval models. Start with: freezeframe train demo"""


def _with_videos(overrides: Optional[List[str]], videos: Optional[str]) -> List[str]:
    return [*(overrides or []), *([f"data.videos={videos}"] if videos else [])]


@app.command(epilog="Example: freezeframe train own-clips data.train=clips/captions.csv output=runs/mine")
def train(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    resume: bool = typer.Option(False, "--resume", help="Carry on from the run's newest checkpoint."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Replace the run in the output folder."),
    json_file: Optional[str] = JSON,
) -> None:
    """Train and validate into a run folder."""
    from freezeframe import api
    from freezeframe.cli import output
    from freezeframe.config.loading import load_config
    from freezeframe.training.run_folder import RunFolder

    job = load_config(config, overrides or [], "train")
    run = RunFolder(job.output)
    require_json_target(json_file, reserved=[path for path in run.contents if path != run.results])
    output.emit(api.train_checked(job, resume, overwrite), json_file, output.describe_scores)


@app.command("eval", epilog="Example: freezeframe eval runs/demo shapes --report scores.html")
def evaluate(
    model: str = MODEL,
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    export: Optional[str] = typer.Option(None, metavar="DIR", help="Write embeddings and ranks as Parquet."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a self-contained HTML report."),
    json_file: Optional[str] = JSON,
) -> None:
    """Score a model on every caption and video."""
    from freezeframe import api
    from freezeframe.cli import output

    exported = [] if export is None else [f"{export}/captions.parquet", f"{export}/videos.parquet"]
    require_json_target(json_file, reserved=map(expand, filter(None, [report, *exported])))
    results = api.evaluate(model, data, _with_videos(overrides, videos), export=export, report=report)
    output.emit(results, json_file, output.describe_scores)


@app.command(epilog="Example: freezeframe check clips/captions.csv")
def check(
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    list_rows: bool = typer.Option(False, "--list", help="Only print video<TAB>caption rows, as they were read."),
    json_file: Optional[str] = JSON,
) -> None:
    """Name the clips that cannot be read, by decoding a little.

    The status is 1 if no clip can be read or, with data.strict=true, if any cannot.
    """
    from freezeframe.cli import output
    from freezeframe.config.loading import load_config
    from freezeframe.datasets import checking
    from freezeframe.datasets.registry import warn_unread_options
    from freezeframe.datasets.settings import Source

    require_json_target(json_file, listing_of=data if list_rows else None)
    config = load_config(None, _with_videos(overrides, videos), "check")
    warn_unread_options(config.data, [Source(path=data)])
    catalogue = checking.open_whole(config.data.complete(Source(path=data)), config.seed)
    if list_rows:
        rows = [
            {"video": catalogue.path(v), "caption": catalogue.caption(n)}
            for n, v in enumerate(catalogue.video_of_caption)
        ]
        output.emit(rows, json_file, output.describe_rows)
        return
    result = checking.check(catalogue, config.data)
    output.emit(result, json_file, output.describe_check)
    if not result["videos"] or (result["skipped"] and config.data.strict):
        raise typer.Exit(1)


@app.command(epilog="Example: freezeframe preprocess frozen-b32 data.train=clips/captions.csv --out stores/clips")
def preprocess(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="DIR", help="The folder for the train, val and test stores."),
    json_file: Optional[str] = JSON,
    prune: bool = typer.Option(
        False, "--prune", help="Drop the rows of videos and captions that are no longer listed."
    ),
    replace: bool = REPLACE,
) -> None:
    """Decode or encode a config's data once, into stores.

    train and eval take those as DATA. Run it again to resume, or to take in new and changed files.
    """
    from freezeframe import api
    from freezeframe.cli import output
    from freezeframe.store.manifest import SPLITS

    require_json_target(json_file, reserved=[expand(out) / name for name in (SPLITS, "train", "val", "test")])
    output.emit(
        api.make_stores(config, out, overrides or [], prune=prune, replace=replace), json_file, output.describe_stores
    )


@app.command(epilog="Example: freezeframe bench frozen-b32 train.precision=fp32")
def bench(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    steps: Optional[int] = typer.Option(
        None, min=1, help="Steps (on IPUs, calls) to time. Default: ten seconds' worth, 3 at least."
    ),
    json_file: Optional[str] = JSON,
) -> None:
    """Measure training throughput on synthetic data."""
    from freezeframe.cli import output
    from freezeframe.config.inputs import require_models
    from freezeframe.config.loading import load_config

    require_json_target(json_file)
    job = load_config(config, overrides or [], "bench")
    require_models(job)
    from freezeframe.training import bench as benchmark

    output.emit(benchmark.bench(job, steps), json_file, output.describe_bench)


@app.command(epilog="Example: freezeframe plan pod16-webvid-4f train.batch_size=12")
def plan(config: str = CONFIG, overrides: Optional[List[str]] = OVERRIDES, json_file: Optional[str] = JSON) -> None:
    """Estimate a config's placement, memory and batches on IPUs. It needs no SDK.

    The status is 1 if PopTorch would refuse the config, or an IPU is estimated not to fit.
    """
    from freezeframe.cli import output
    from freezeframe.config.inputs import require_models
    from freezeframe.config.loading import load_config
    from freezeframe.core.errors import ConfigError

    require_json_target(json_file)
    job = load_config(config, overrides or [], "plan")
    require_models(job)
    from freezeframe.training import plan as planning

    result = planning.plan(job)
    output.emit(result, json_file, output.describe_plan)
    if result["overflow"]:
        raise ConfigError(result["overflow"])
