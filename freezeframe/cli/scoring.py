"""The commands that take trained models: to score, compare and export them."""

from typing import List, Optional

import typer

from freezeframe.cli import output
from freezeframe.cli.arguments import DATA, IMPORTS, JSON, MODEL, OVERRIDES, VIDEOS, with_videos
from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.paths import expand
from freezeframe.core.remote.urls import is_url

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.

commands = typer.Typer()

COMPARED = typer.Argument(..., metavar="MODEL... [KEY=VALUE]...", help="Runs, models or results files, baseline first.")
DATASETS = typer.Option(None, "--data", metavar="DATA", help="Score on this; repeatable. Default: the runs' results.")
LABELS = typer.Option(None, metavar="NAME", help="A row's name: one for each MODEL, in order. Equal ones are seeds.")


@commands.command("eval", epilog="Example: freezeframe eval runs/demo shapes --report scores.html")
def evaluate(
    model: str = typer.Argument(..., metavar="MODEL", help=f"{MODEL.help} Or an index, an export or .npy embeddings."),
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    export: Optional[str] = typer.Option(None, metavar="DIR", help="Write embeddings and ranks as Parquet."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a self-contained HTML report."),
    json_file: Optional[str] = JSON,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Evaluate retrieval (R@K, MedR, MRR, nDCG) or moment retrieval (R1, mAP), zero-shot or after training."""
    from freezeframe.api import scoring
    from freezeframe.evaluation.export import FILES

    exported = [] if export is None else [f"{export}/{name}" for name in FILES]
    output.require_json_target(json_file, reserved=map(expand, filter(None, [report, *exported])))
    results = scoring.evaluate(model, data, with_videos(overrides, videos), export=export, report=report)
    output.emit(results, json_file, output.describe_scores)


@commands.command(epilog="Example: freezeframe compare runs/baseline-* runs/mixup-* --format latex")
def compare(
    arguments: List[str] = COMPARED,
    data: Optional[List[str]] = DATASETS,
    label: Optional[List[str]] = LABELS,
    metrics: str = typer.Option("", metavar="LIST", help="Such as R@1,MRR,v2t/R@1. Default: R@1,R@5,R@10,MedR."),
    form: str = typer.Option("text", "--format", metavar="text|markdown|latex|csv", help="The table's format."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a page with the table and the curves."),
    json_file: Optional[str] = JSON,
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Print a paper's table: mean and deviation over seeds, and a paired significance test.

    Given what `bench --json` wrote, it sets the speeds side by side instead.
    """
    from freezeframe.api import comparing
    from freezeframe.benchmarking.table import format_benchmarks, is_benchmark
    from freezeframe.evaluation.paper_table import format_comparison
    from freezeframe.evaluation.tables import FORMAT_NAMES

    if form not in FORMAT_NAMES:
        raise ConfigError(f"There is no format '{form}'. {did_you_mean(form, FORMAT_NAMES)}")
    inputs = [expand(one) for one in (*filter(None, [report]), *arguments) if not is_url(one)]
    output.require_json_target(json_file, reserved=inputs)
    overrides = [one for one in arguments if "=" in one and not (is_url(one) or expand(one).exists())]
    models = [one for one in arguments if one not in overrides]
    comparison = comparing.compare(models, data or (), overrides, labels=label or (), metrics=metrics, report=report)
    describe = format_benchmarks if is_benchmark(comparison) else format_comparison
    output.emit(comparison, json_file, lambda table: describe(table, form))


@commands.command("export", epilog="Example: freezeframe export runs/finetune --to onnx --out exported")
def export_model(
    model: str = MODEL,
    overrides: Optional[List[str]] = OVERRIDES,
    to: str = typer.Option(..., metavar="onnx|transformers|sentence-transformers", help="What is to run it."),
    out: str = typer.Option(..., metavar="DIR", help="A new or empty folder."),
    data: Optional[str] = typer.Option(None, "--data", metavar="DATA", help="Score it on this, for its model card."),
    query_bank: bool = typer.Option(
        False, "--query-bank", help="Add the query bank. Anyone can test guesses of training captions against it."
    ),
    imports: Optional[List[str]] = IMPORTS,
) -> None:
    """Write a model so that it runs without freezeframe, with a model card."""
    from freezeframe.api import exporting

    result = exporting.export(model, to, out, overrides or (), data=data, query_bank=query_bank)
    output.emit(result, None, lambda done: f"Wrote {', '.join(done['files'])} in {done['exported']}")
