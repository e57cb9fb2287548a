"""Results on standard output, for people or as JSON, and where `--json` may write."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

from freezeframe.core.console import printable
from freezeframe.core.files import write_json
from freezeframe.core.paths import expand
from freezeframe.core.remote.paths import user_path

_HIT_FORMATS = {"path": "{}", "start": "{:.1f}", "end": "{:.1f}", "score": "{:.3f}"}
_MOST_LOST_LISTED = 20
_MOST_GROUPS_LISTED = 8
# Each set of keys identifies one command's JSON result, or a row of it. No input file has all the keys of a set.
_RESULT_KEYS = (
    {"t2v", "protocol"},
    {"moments", "protocol"},
    {"rows", "datasets", "notes"},
    {"format_version", "run"},
    {"seeds", "runs"},
    {"videos", "captions", "skipped"},
    {"kept", "stores"},
    {"kept", "index"},
    {"kept", "embeddings"},
    {"clips_per_second", "steps_timed"},
    {"benchmarks"},
    {"estimate", "ipus"},
    {"compiled"},
    {"stages", "broke_at"},
)
_ROW_KEYS = ({"path", "start", "end", "score", "best"}, {"query", "hits"})


def emit(result: Any, json_file: str | None, describe: Callable[[Any], str]) -> None:
    if result == {}:  # Under DDP, only the main process has a result.
        return
    if json_file == "-":
        print(json.dumps(result, indent=2))
        return
    if isinstance(result, dict) and "compiled" in result:
        print(printable("Compiled into {cache} in {seconds:.0f} s. Nothing was run.".format(**result["compiled"])))
    elif text := describe(result):
        print(printable(text))
    if json_file is None:
        return
    path = expand(json_file)
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        path.write_text(json.dumps(result, indent=2) + "\n")
    else:
        write_json(path, result)


def describe_scores(results: Mapping[str, Any]) -> str:
    from freezeframe.evaluation.summary import (
        before_and_after,
        by_group,
        by_signal,
        columns_of,
        headline,
        tasks_in,
        verdict,
    )

    if "runs" in results:
        return _describe_seeds(results)
    lines = []
    columns = columns_of(results)
    if tasks_in(results):
        lines = [headline(results), " " * 14 + "".join(f"{label:>11}" for label in columns.values())]
    for task, label in tasks_in(results).items():
        bounds = results["intervals"][task].values()
        lines.append(f"{label:<14}" + "".join(f"{results[task][name]:>11.1f}" for name in columns))
        lines.append("  95% interval" + "".join(f"{f'{low:.1f}-{high:.1f}':>11}" for low, high in bounds))
    if "sweep" in results:
        lines.append("\nFrames    Size" + "".join(f"{label:>11}" for label in ("R@1", "R@5", "R@10", "clips/s")))
        for row in results["sweep"]:
            cells = (*(row["t2v"][f"R{k}"] for k in (1, 5, 10)), row["clips_per_second"])
            lines.append(f"{row['frames']:>6}{row['size']:>8}" + "".join(f"{cell:>11,.1f}" for cell in cells))
    if "signals" in results:
        lines += _grid("Signal", by_signal(results))
    if "groups" in results:
        rows = by_group(results)
        lines += _grid("Group", dict(islice(rows.items(), _MOST_GROUPS_LISTED)))
        if len(rows) > _MOST_GROUPS_LISTED:
            lines.append(f"The report and the JSON result have {len(rows) - _MOST_GROUPS_LISTED:,} smaller groups too.")
    if "zero_shot" in results:
        lines += _grid("", before_and_after(results))
    lines += filter(None, [verdict(results)])
    if "run" in results:
        run = results["run"]
        lines.append(f"Saved the model of step {run['best_step']} and report.html in {run['output']}")
    return "\n".join(lines)


def _grid(corner: str, rows: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A blank line, a header and the rows."""
    header = list(next(iter(rows.values())))
    grid = [[corner, *header], *([" ".join(name.split()), *cells.values()] for name, cells in rows.items())]
    width = max(14, *(len(row[0]) for row in grid))
    return ["", *(row[0].ljust(width) + "".join(f" {cell:>10}" for cell in row[1:]) for row in grid)]


def _describe_seeds(results: Mapping[str, Any]) -> str:
    from freezeframe.evaluation.paper_table import format_comparison
    from freezeframe.evaluation.summary import verdict

    lines = [format_comparison(results)] if "rows" in results else []
    return "\n".join([*lines, *(f"{run['run']['output']}: saved. {verdict(run)}".strip() for run in results["runs"])])


def describe_check(result: Mapping[str, Any]) -> str:
    skipped = [f"{clip['path']}: {clip['reason']}" for clip in result["skipped"]]
    total = f"{result['videos']:,} readable videos with {result['captions']:,} captions; {len(skipped):,} unreadable."
    lost = [f"{part['path']}: {part['reason']}" for part in result["lost"][:_MOST_LOST_LISTED]]
    if lost:
        total += f" {len(result['lost']):,} part(s) of the data are lost, and their clips are not counted."
    return "\n".join([*skipped, *lost, f"{result['data']}: {total}"])


def describe_stores(result: Mapping[str, Any]) -> str:
    lines = []
    for store in result["stores"].values():
        for name, table in store["tables"].items():
            lines += [f"{item['path']}: {item['reason']}" for item in table["rejected"]]
            lines.append(
                f"{store['path']}, {name}: {table['read']:,} read = {table['written']:,} written + "
                f"{len(table['rejected']):,} rejected; {table['kept']:,} kept from before"
            )
            if table["removed"]:
                lines[-1] += f"; {table['removed']:,} pruned"
            if table["unlisted"]:
                lines[-1] += f"; {table['unlisted']:,} no longer listed, which --prune drops"
            if table.get("replaced"):
                lines[-1] += f"; {table['replaced']:,} replaced, which --prune drops"
    return "\n".join(lines)


def describe_index(result: Mapping[str, Any]) -> str:
    skipped = [f"{clip['path']}: {clip['reason']}" for clip in result["skipped"]]
    without_words = [f"{clip['path']} lacks some words: {clip['reason']}" for clip in result["words_left_out"]]
    total = "{index}: {added:,} file(s) added, {kept:,} kept, {removed:,} removed; {windows:,} windows".format(**result)
    lines = [*skipped, *without_words, f"{total}; {len(skipped):,} unreadable."]
    if result["away"]:
        lines.append(
            f"{result['away']:,} file(s) are away. They stay out of results until they are back; --prune drops them."
        )
    if result.get("replaced"):
        lines.append(
            f"The windows of {result['replaced']:,} replaced file(s) are kept in case they return; --prune drops them."
        )
    return "\n".join(lines)


def describe_embeddings(result: Mapping[str, Any]) -> str:
    faults = [f"{one['path']}: {one['reason']}" for one in (*result["lost"], *result["skipped"])]
    unit = {"texts": "text(s)", "windows": "file(s)"}.get(result["of"], "clip(s)")
    total = f"{result['embeddings']}: {result['added']:,} {unit} embedded, {result['kept']:,} kept"
    lost = f", and {len(result['lost']):,} part(s) of the data are lost" if result["lost"] else ""
    return "\n".join([*faults, f"{total}; {len(result['skipped']):,} unreadable{lost}."])


def describe_hits(hits: list[dict[str, Any]]) -> str:
    rows = [{key: form.format(hit[key]) for key, form in _HIT_FORMATS.items()} for hit in hits]
    for row, hit in zip(rows, hits):
        row.update({"words": "{signal}: {text}".format(**hit["words"][0])} if hit["words"] else {})
    return describe_rows(rows)


def describe_answers(answers: list[dict[str, Any]]) -> str:
    lines = []
    for answer in answers:
        query = " ".join(answer["query"].split())
        lines += [f"{query}\t{describe_hits([hit])}" for hit in answer["hits"]]
    return "\n".join(lines)


def describe_bench(result: Mapping[str, Any]) -> str:
    from freezeframe.benchmarking.table import describe_result, format_benchmarks

    return format_benchmarks(result) if "benchmarks" in result else describe_result(result)


def describe_plan(plan: Mapping[str, Any]) -> str:
    kinds = list(plan["ipus"][0]["memory_mb"])
    lines = [
        "{model}; {frames} frame(s), {tokens} tokens".format(**plan),
        f"Estimates, not the compiler's figures. Memory is in MB, of {plan['capacity_mb']:.0f}; compute is one "
        "micro-batch's forward pass.\n",
        "IPU" + "".join(f"  {kind}" for kind in kinds) + "   GFLOP  layers",
    ]
    for number, ipu in enumerate(plan["ipus"]):
        memory = "".join(f"{ipu['memory_mb'][kind]:{len(kind) + 2}.0f}" for kind in kinds)
        # "video block 3, video block 4, video block 5" reads better as "video blocks 3-5".
        layers = re.sub(r"(\w+) block (\d+)(?:, \1 block (\d+))+", r"\1 blocks \2-\3", ", ".join(ipu["layers"]))
        lines.append(f"{number:3}{memory}{ipu['forward_gflop']:8.1f}  {layers}")
    lines.append(
        "\nPipeline: {stages} stage(s), about {efficiency:.0%} efficient ({balance:.0%} balanced, {fill:.0%} full)\n"
        "IPUs: {total_ipus} in {replicas} replica(s), from {least_instances} instance(s) or more\n"
        "Samples: {rows_per_step} a step ({micro_batch} x {accumulation} accumulated x {replicas} replica(s)); "
        "{rows_per_call} a call of {device_iterations} step(s)\n"
        "Largest train.batch_size: {largest_cautious_micro_batch} without a caution, "
        "and {largest_micro_batch} if the IPUs are filled\n"
        "Negatives: {negatives} for each pair".format(**plan)
    )
    if plan["hard_negatives"]:
        lines.append("Hard negatives: the data has them, which doubles the text backbone's batch")
    if plan["passes_per_step"] > 1:
        lines.append("GradCache: the program runs twice a step, which halves the throughput")
    lines.append(
        "Throughput, not measured: about {estimated_clips_per_second:,} clips/s, if an IPU sustains "
        "{assumed_tflops_per_ipu:g} TFLOP/s and never waits for a host or its optimizer".format(**plan)
    )
    known = " (Graphcore's)" if plan["is_graphcores_placement"] else ""
    lines.append(f"Placement{known}: 'ipu.placement={json.dumps(plan['placement'])}'")
    return "\n".join([*lines, *([f"Caution: {plan['caution']}"] if plan["caution"] else [])])


def describe_diagnosis(report: Mapping[str, Any]) -> str:
    lines = [", ".join(f"{package} {version}" for package, version in report["versions"].items())]
    lines += [f"{backend}: {devices}" for backend, devices in report["devices"].items()]
    for stage in report["stages"]:
        problem = f" ({stage['problem']})" if "problem" in stage else ""
        lines.append(f"\n{stage['name']}: {stage['status']}{problem}")
        for check in stage["checks"]:
            if "difference" in check:
                rate = f", {check['clips_per_second']:,.0f} clips/s" if check["clips_per_second"] else ""
                lines.append(
                    "  {name:<11} difference {difference:.1e} (limit {limit:g}), {seconds:.1f} s".format(**check) + rate
                )
    verdict = f"It broke at the stage '{report['broke_at']}'." if report["broke_at"] else "Every stage passed."
    if all(stage["settings"]["backend"] == "cpu" for stage in report["stages"]):
        verdict += " Only the CPU was checked."
    return "\n".join([*lines, "", verdict])


def describe_rows(rows: list[dict[str, Any]]) -> str:
    cells = (["" if value is None else str(value) for value in row.values()] for row in rows)
    # A tab or a line break inside a caption would start another column or row.
    return "\n".join("\t".join(re.sub(r"[\t\r\n]+", " ", cell) for cell in row) for row in cells)


def require_json_target(json_file: str | None, reserved: Iterable[Path] = (), listing_of: str | None = None) -> None:
    """Refuses a `--json` path that would replace anything but an earlier result.

    `listing_of` is the DATA of `check --list`, whose result is a caption table and may replace an earlier listing.
    """
    if json_file is None or json_file == "-":
        return
    from freezeframe.api.targets import require_target

    def is_earlier_result(path: Path) -> bool:
        with path.open("rb") as file, suppress(ValueError, RecursionError):
            if file.read(1) in (b"{", b"["):
                text = path.read_text(encoding="utf-8")
                content = json.loads(text)
                return _is_result(content) or (listing_of is not None and _is_listing(content, text, path, listing_of))
        return False

    require_target(expand(json_file), is_earlier_result, reserved)


def _is_result(content: Any) -> bool:
    if isinstance(content, dict):
        return any(content.keys() >= keys for keys in _RESULT_KEYS)
    return all(isinstance(row, dict) and any(row.keys() >= keys for keys in _ROW_KEYS) for row in content)


def _is_listing(content: Any, text: str, path: Path, data: str) -> bool:
    """Whether `check --list` wrote exactly this, and is not reading it now."""
    if user_path(data).resolve() in (path.resolve(), path.resolve().parent) or not isinstance(content, list):
        return False
    if not all(isinstance(row, dict) and list(row)[:2] == ["video", "caption"] for row in content):
        return False
    has_absolute_paths = all(str(row["video"]).startswith("/") for row in content)
    return has_absolute_paths and text == f"{json.dumps(content, indent=2)}\n"
