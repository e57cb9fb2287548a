"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

from typing import TYPE_CHECKING, Any, Dict, List, Optional

import typer
from typer.core import TyperGroup

from freezeframe import __version__
from freezeframe.cli import output
from freezeframe.cli.output import require_json_target
from freezeframe.core import limits
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, DataError, MediaError, did_you_mean
from freezeframe.core.host import Interrupted
from freezeframe.core.paths import expand

if TYPE_CHECKING:
    from freezeframe.search.index import Index

# ruff: noqa: FA100 - typer reads annotations at run time, on Python 3.8 too.


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Interrupted as stop:  # typer would treat it as a plain Ctrl-C and drop its message.
            logger.info(str(stop))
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
DATA = typer.Argument(..., metavar="DATA", help="A caption table, a dataset's folder, a store, or a built-in's name.")
OVERRIDES = typer.Argument(None, metavar="[KEY=VALUE]...", help="Settings, such as backend=cpu.")
JSON = typer.Option(None, "--json", metavar="FILE", help="Write the result as JSON; - is standard output.")
VIDEOS = typer.Option(None, metavar="DIR", help="The folder of the video files; the same as data.videos=DIR.")
REPLACE = typer.Option(False, "--replace", help="Accept a folder whose files have new content under their old names.")
INDEX = typer.Argument(..., metavar="INDEX", help="A folder that `freezeframe index` wrote.")
LIBRARY = typer.Option(None, metavar="DIR", help="Where the videos are now, if they have moved.")
MOVED_MODEL = typer.Option(None, "--model", metavar="MODEL", help="Where the index's model is now, if it has moved.")
EXACT = typer.Option(False, "--exact", help="Compare with every window, even if the index has FAISS.")
RESCORE = typer.Option("bank", metavar="bank|none", help="QB-Norm, if the model has a query bank, or plain cosines.")
RERANK = typer.Option(None, metavar="N", help="Windows that the model's reranker reorders. Default: 20, if it has one.")
COMPARED = typer.Argument(..., metavar="MODEL... [KEY=VALUE]...", help="Runs, models or results files, baseline first.")
DATASETS = typer.Option(None, "--data", metavar="DATA", help="Score on this; repeatable. Default: the runs' results.")
LABELS = typer.Option(None, metavar="NAME", help="A row's name: one for each MODEL, in order. Equal ones are seeds.")
BACKENDS = typer.Option(None, metavar="NAME", help="Only this back end; repeatable. Default: all that are found.")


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
    resume: bool = typer.Option(False, "--resume", help="Resume from the run's newest checkpoint."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Replace the run in the output folder."),
    json_file: Optional[str] = JSON,
) -> None:
    """Train and validate into a run folder."""
    from freezeframe import api
    from freezeframe.config.loading import load_config
    from freezeframe.training.run_folder import RunFolder

    job = load_config(config, overrides or [], "train")
    run = RunFolder(job.output)
    require_json_target(json_file, reserved=[path for path in run.contents if path != run.results])
    output.emit(api.train_checked(job, resume, overwrite), json_file, output.describe_scores)


@app.command("eval", epilog="Example: freezeframe eval runs/demo shapes --report scores.html")
def evaluate(
    model: str = typer.Argument(..., metavar="MODEL", help=f"{MODEL.help} Or saved embeddings: .npy, or an export."),
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    export: Optional[str] = typer.Option(None, metavar="DIR", help="Write embeddings and ranks as Parquet."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a self-contained HTML report."),
    json_file: Optional[str] = JSON,
) -> None:
    """Evaluate retrieval (R@K, MedR, MRR, nDCG) or moment retrieval (R1, mAP), zero-shot or after training."""
    from freezeframe import api

    exported = [] if export is None else [f"{export}/captions.parquet", f"{export}/videos.parquet"]
    require_json_target(json_file, reserved=map(expand, filter(None, [report, *exported])))
    results = api.evaluate(model, data, _with_videos(overrides, videos), export=export, report=report)
    output.emit(results, json_file, output.describe_scores)


@app.command(epilog="Example: freezeframe compare runs/baseline-* runs/mixup-* --format latex")
def compare(
    arguments: List[str] = COMPARED,
    data: Optional[List[str]] = DATASETS,
    label: Optional[List[str]] = LABELS,
    metrics: str = typer.Option("", metavar="LIST", help="Such as R@1,MRR,v2t/R@1. Default: R@1,R@5,R@10,MedR."),
    form: str = typer.Option("text", "--format", metavar="text|markdown|latex|csv", help="The table's format."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a page with the table and the curves."),
    json_file: Optional[str] = JSON,
) -> None:
    """Print a paper's table: mean and deviation over seeds, and a paired significance test.

    Given what `bench --json` wrote, it sets the speeds side by side instead.
    """
    from freezeframe import api
    from freezeframe.benchmarking.table import format_benchmarks, is_benchmark
    from freezeframe.evaluation.paper_table import format_comparison
    from freezeframe.evaluation.tables import FORMAT_NAMES

    if form not in FORMAT_NAMES:
        raise ConfigError(f"There is no format '{form}'. {did_you_mean(form, FORMAT_NAMES)}")
    require_json_target(json_file, reserved=map(expand, [*filter(None, [report]), *arguments]))
    overrides = [one for one in arguments if "=" in one and not expand(one).exists()]
    models = [one for one in arguments if one not in overrides]
    comparison = api.compare(models, data or (), overrides, labels=label or (), metrics=metrics, report=report)
    describe = format_benchmarks if is_benchmark(comparison) else format_comparison
    output.emit(comparison, json_file, lambda table: describe(table, form))


@app.command("export", epilog="Example: freezeframe export runs/finetune --to onnx --out exported")
def export_model(
    model: str = MODEL,
    overrides: Optional[List[str]] = OVERRIDES,
    to: str = typer.Option(..., metavar="onnx|transformers|sentence-transformers", help="What is to run it."),
    out: str = typer.Option(..., metavar="DIR", help="A new or empty folder."),
    data: Optional[str] = typer.Option(None, "--data", metavar="DATA", help="Score it on this, for its model card."),
) -> None:
    """Write a model so that it runs without freezeframe, with a model card."""
    from freezeframe import api

    result = api.export(model, to, out, overrides or (), data=data)
    output.emit(result, None, lambda done: f"Wrote {', '.join(done['files'])} in {done['exported']}")


@app.command(epilog="Example: freezeframe check clips/captions.csv")
def check(
    data: str = DATA,
    overrides: Optional[List[str]] = OVERRIDES,
    videos: Optional[str] = VIDEOS,
    list_rows: bool = typer.Option(False, "--list", help="Only print each row's video, caption and any times."),
    json_file: Optional[str] = JSON,
) -> None:
    """List the unreadable clips, by decoding three frames of each.

    The status is 1 if no clip can be read or, with data.strict=true, if any cannot.
    """
    from freezeframe.config.loading import load_config
    from freezeframe.datasets.errors import check_clips, open_whole
    from freezeframe.datasets.registry import warn_unread_options
    from freezeframe.datasets.settings import Source

    require_json_target(json_file, listing_of=data if list_rows else None)
    config = load_config(None, _with_videos(overrides, videos), "check")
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
    """Cache a config's decoded frames or extracted features in stores.

    train and eval take those as DATA. Run it again to resume, or to take in new and changed files.
    """
    from freezeframe import api
    from freezeframe.store.manifest import SPLITS

    require_json_target(json_file, reserved=[expand(out) / name for name in (SPLITS, "train", "val", "test")])
    result = api.make_stores(config, out, overrides or [], prune=prune, replace=replace)
    output.emit(result, json_file, output.describe_stores)


@app.command(epilog="Example: freezeframe bench frozen-b32 'train.batch_size=[4,8,16]' --report sweep.html")
def bench(
    config: str = CONFIG,
    overrides: Optional[List[str]] = OVERRIDES,
    steps: Optional[int] = typer.Option(
        None, min=1, help="Steps (on IPUs, calls) to time. Default: ten seconds' worth, 3 at least."
    ),
    json_file: Optional[str] = JSON,
    synthetic: bool = typer.Option(False, "--synthetic", help="Time only the step, even if the config has data."),
    largest_batch: bool = typer.Option(False, "--largest-batch", help="Find the largest batch, and time its step."),
    profile: Optional[str] = typer.Option(None, metavar="FILE", help="Write a torch profiler trace, for Perfetto."),
    report: Optional[str] = typer.Option(None, metavar="FILE", help="Write a page with the table and its plots."),
) -> None:
    """Measure training throughput: of the step, and if the config has data, of the loader and the whole loop.

    A list for train.batch_size, train.frames, model.num_frames, train.precision, eval.precision, threads or
    data.workers makes a sweep.
    """
    from freezeframe.benchmarking.table import join_benchmarks, write_benchmarks
    from freezeframe.config import require_models
    from freezeframe.config.sweeps import has_data_to_time, load_sweep
    from freezeframe.evaluation.pages import require_report_target

    require_json_target(json_file, reserved=map(expand, filter(None, [profile, report])))
    if report is not None:
        require_report_target(expand(report))
    if profile is not None:
        output.require_trace_target(expand(profile), reserved=map(expand, filter(None, [report])))
    jobs = load_sweep(config, overrides or [])
    job, is_sweep = next(iter(jobs.values())), "" not in jobs
    if is_sweep and (profile or largest_batch or (job.ipu and job.ipu.compile_only)):
        raise ConfigError("--profile, --largest-batch and ipu.compile_only take one config, not a sweep.")
    with_data = not (synthetic or largest_batch) and has_data_to_time(job)
    require_models(job)
    from freezeframe.benchmarking import sweep, throughput

    def publish(result: Dict[str, Any]) -> None:
        output.emit(result, json_file, output.describe_bench)
        if report is not None and result and "compiled" not in result:
            write_benchmarks(expand(report), result if is_sweep else join_benchmarks([(config, result)]))

    trace = None if profile is None else expand(profile)
    if is_sweep:
        try:
            publish(sweep.sweep(jobs, steps, with_data))
        except sweep.SweepInterrupted as interrupted:
            publish(interrupted.result)
            raise
    elif largest_batch:
        publish(sweep.bench_largest_batch(job, steps, trace))
    else:
        publish(throughput.bench(job, steps, with_data=with_data, trace=trace))


@app.command(epilog="Example: freezeframe plan pod16-webvid-4f train.batch_size=12")
def plan(config: str = CONFIG, overrides: Optional[List[str]] = OVERRIDES, json_file: Optional[str] = JSON) -> None:
    """Estimate a config's placement, memory and batches on IPUs. It needs no SDK.

    The status is 1 if PopTorch would refuse the config, or an IPU is estimated not to fit.
    """
    from freezeframe.config import require_models
    from freezeframe.config.loading import load_config

    require_json_target(json_file)
    job = load_config(config, overrides or [], "plan")
    require_models(job)
    from freezeframe.training import plan as planning

    result = planning.plan(job)
    output.emit(result, json_file, output.describe_plan)
    if result["overflow"]:
        raise ConfigError(result["overflow"])


@app.command(epilog="Example: freezeframe doctor --backend ipu")
def doctor(
    backend: Optional[List[str]] = BACKENDS,
    timeout: float = typer.Option(900, min=1, metavar="SECONDS", help="How long one stage may take."),
    json_file: str = typer.Option("doctor.json", "--json", metavar="FILE", help="The report; - is standard output."),
) -> None:
    """Check new hardware: train, resume and embed with a tiny model on each back end, and compare with the CPU.

    It downloads nothing. The status is 1 if a stage fails.
    """
    require_json_target(json_file)
    from freezeframe.doctor import diagnose

    report = diagnose(backend or (), timeout)
    output.emit(report, json_file, output.describe_diagnosis)
    if json_file != "-":
        logger.info(f"The report is in {json_file}. Please attach it to any bug report.")
    if report["broke_at"]:
        raise typer.Exit(1)


@app.command(epilog="Example: freezeframe index google/siglip-base-patch16-224 ~/Videos --out indexes/videos")
def index(
    model: str = MODEL,
    folder: str = typer.Argument(..., metavar="FOLDER", help="A folder of videos and pictures, or shapes or montage."),
    overrides: Optional[List[str]] = OVERRIDES,
    out: str = typer.Option(..., metavar="INDEX", help="The index's folder."),
    overwrite: bool = typer.Option(False, "--overwrite", help="Rebuild it from scratch, as for another model."),
    json_file: Optional[str] = JSON,
    prune: bool = typer.Option(
        False, "--prune", help="Drop the files that are missing, instead of keeping them in case they return."
    ),
    replace: bool = REPLACE,
) -> None:
    """Embed a folder of videos for searching. Run it again to resume, or to take in changes."""
    from freezeframe import api
    from freezeframe.search.manifest import CONTENTS

    require_json_target(json_file, reserved=[expand(out) / name for name in CONTENTS])
    result = api.make_index(model, folder, out, overrides or [], overwrite=overwrite, prune=prune, replace=replace)
    output.emit(result, json_file, output.describe_index)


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
    save: Optional[str] = typer.Option(None, metavar="DIR", help="Save each hit there, as a clip with its audio."),
) -> None:
    """Find the moments that fit a sentence. Each row has file, start, end and score."""
    from freezeframe import api
    from freezeframe.search.library import Filters

    if [text, like, queries].count(None) != 2:
        raise ConfigError("Give one of: a sentence in quotes, --like FILE, or --queries FILE.")
    require_json_target(json_file)
    filters: Dict[str, Any] = {"folder": folder, "since": since, "until": until, "min_score": min_score}
    Filters.of(**filters)  # Reports a bad filter before the model is loaded.
    texts = [text or ""] if queries is None else _read_queries(queries)
    opened = api.open_index(index, library=library, model=model, exact=exact, rescore=rescore, rerank=rerank)
    found = opened.search_many(texts, k, **filters) if like is None else [opened.search_like(like, k, **filters)]
    all_saved = save is None or _save_clips(opened, [hit for hits in found for hit in hits], save)
    if not any(found):
        logger.info("Nothing matches.")
    if queries is None:
        output.emit(found[0], json_file, output.describe_hits)
    else:
        answers = [{"query": query, "hits": hits} for query, hits in zip(texts, found)]
        output.emit(answers, json_file, output.describe_answers)
    if not all_saved:
        raise typer.Exit(1)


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
    from freezeframe.core.serialization import read_text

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
    from freezeframe.core.plugins import require

    for package in ("fastapi", "uvicorn"):
        require(package, "freezeframe serve", "fastapi uvicorn")
    from freezeframe.search import server

    opened = api.open_index(index, library=library, model=model, exact=exact, rescore=rescore, rerank=rerank)
    server.serve(opened, host, port)
