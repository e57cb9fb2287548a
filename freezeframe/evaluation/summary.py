"""A result in words, for the terminal, pages, comparisons and model cards alike."""

from __future__ import annotations

from typing import Any, Mapping

from freezeframe.evaluation.scoring import NEAREST_FRAMES

SIGNIFICANCE = 0.05
TASKS = {"t2v": "Text to video", "v2t": "Video to text", "moments": "Moments"}
COLUMNS = {
    "R1": "R@1",
    "R5": "R@5",
    "R10": "R@10",
    "R50": "R@50",
    "MedR": "MedR",
    "MeanR": "MeanR",
    "MRR": "MRR",
    "nDCG@10": "nDCG@10",
}
MOMENT_COLUMNS = {name: name for name in ("R1@0.5", "R1@0.7", "mAP@0.5", "mAP@0.75", "mAP")}
CORPUS_DEPTHS, CORPUS_IOUS = (1, 5, 10, 100), (0.5, 0.7)  # Of TVR's recalls of moments among all videos.


def tasks_in(results: Mapping[str, Any]) -> dict[str, str]:
    return {task: label for task, label in TASKS.items() if task in results}


def columns_of(results: Mapping[str, Any]) -> dict[str, str]:
    return MOMENT_COLUMNS if "moments" in results else COLUMNS


def data_title(results: Mapping[str, Any]) -> str:
    """The data's name, and how its gallery falls short. Every table and page has it above the scores."""
    title, standard = results["protocol"]["data"], results.get("standard_size")
    if omissions := left_out(results):
        title += f", WITHOUT {omissions}"
    if standard is not None and any(count != results[key] for key, count in standard.items()):
        title += f", NOT the standard {standard['videos']:,} videos and {standard['queries']:,} queries"
    return title


def left_out(results: Mapping[str, Any]) -> str:
    """What the gallery lacks; empty if it is whole."""
    counts = {"unreadable clip(s)": len(results.get("skipped", [])), "lost part(s)": len(results.get("lost", []))}
    return " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def caveats(results: Mapping[str, Any]) -> list[str]:
    """What a reader must know before quoting the score."""
    protocol = results["protocol"]
    found = []
    if results.get("truncated"):
        limit = f" to {protocol['max_tokens']} tokens" if "max_tokens" in protocol else ""
        found.append(f"{results['truncated']:,} of the queries were truncated{limit}.")
    if omissions := left_out(results):
        found.append(f"{omissions} were left out, and a smaller gallery raises every score.")
    if protocol.get("model_labelled"):
        found.append("The queries are model-labelled: they are what is said, which need not be what is shown.")
    if protocol.get("chose_the_model"):
        found.append("These clips also chose the best of the run's models, so the score leans high.")
    if protocol.get("videos_trained_on"):
        found.append(f"{protocol['videos_trained_on']:,} of the videos were trained on.")
    if protocol.get("queries_in_bank"):
        found.append(f"{protocol['queries_in_bank']:,} of the queries are also in the query bank.")
    if NEAREST_FRAMES in protocol.get("reader", ""):
        found.append("The frames are a store's nearest to those that its files would be scored on.")
    return found


def headline(results: Mapping[str, Any]) -> str:
    """What was scored, and what a reader must know before quoting the score."""
    protocol = results["protocol"]
    queries = results.get("queries", results["captions"])  # Earlier releases wrote no such key, nor `truncated`.
    # A protocol's description begins with the name of its queries, unless they are plain captions.
    noun = "paragraphs" if protocol["queries"].startswith("paragraph") else "captions"
    if "moments" in results or queries != results["captions"]:
        noun = "queries"
    clips = f"segments of {results['files']:,} videos" if "files" in results else "videos"
    text = f"{data_title(results)}: {results['videos']:,} {clips}, {queries:,} {noun}."
    if "moments" in results:
        text += f" Each is looked for within its video, in windows of {protocol['window']:g} s."
    text = " ".join([text, *caveats(results)])
    if protocol["rescore"] != "none":
        text += f" Rescored by {protocol['rescore']}."
    if "signals" in results:
        text += f" Each is a search of the index, by {', '.join(results['signals'])}, and ranks whole files."
    if "first_stage" in results:
        before = results["first_stage"]["t2v"]["R1"]
        count = min(protocol["rerank"], results["videos"])
        text += f" Each caption's best {count} videos were reranked, from an R@1 of {before:.1f}."
    if "sweep" in results:
        text += f" The headline is at {protocol['frames']} frame(s) of {protocol['image_size']} pixels."
        timed = sorted({row["timed"] for row in results["sweep"]})
        text += f" Speed is that of {' or '.join(timed)}, without decoding."
    if "time_order" in results:
        text += f" A clip beats its reversed self {results['time_order']:.1f}% of the time."
    return text


def p_text(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def verdict(results: Mapping[str, Any]) -> str:
    """Whether a run's training helped; empty if it has no starting model to say that by."""
    folds = results.get("cross_validation")
    if folds and folds["kept_the_start"]:
        return (
            f"Training did not help. In cross-validation on {folds['videos']:,} training clips, no setting beat both "
            "the starting model and chance, so the run kept the start."
        )
    sentences = []
    if "zero_shot" in results:
        metric = "mAP" if "moments" in results else "MRR"
        gain = results["zero_shot"]["gain"][metric]
        if gain["p"] >= SIGNIFICANCE:
            finding = f"These {results['videos']:,} clips do not show that training helped"
        else:
            finding = "Training helped" if gain["difference"] > 0 else "Training did harm"
        sentences.append(f"{finding}: {_describe_gain(metric, gain)}.")
    if folds:
        sentences.append(
            f"In cross-validation on {folds['videos']:,} training clips, which chose {folds['chosen']}, "
            f"{_describe_gain('MRR', folds['gain']['MRR'])}."
        )
    run = results.get("run", {})
    if sentences and run.get("steps", 0) < run.get("planned_steps", 0):
        sentences.append(f"The run stopped after step {run['steps']:,} of {run['planned_steps']:,}.")
    return " ".join(sentences)


def _describe_gain(metric: str, gain: Mapping[str, Any]) -> str:
    low, high = gain["interval"]
    return (
        f"{metric} changed by {gain['difference']:+.1f} (95% interval {low:.1f} to {high:.1f}, p {p_text(gain['p'])})"
    )


def before_and_after(results: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """A run's scores beside its starting model's, as text, by row and by column."""
    task, start = "moments" if "moments" in results else "t2v", results["zero_shot"]
    labels = {metric: label for metric, label in columns_of(results).items() if metric in start["gain"]}
    stages = {"Before": start, "Not reranked": results.get("first_stage"), "After": results}
    return {
        **{
            stage: {label: f"{scores[task][metric]:.1f}" for metric, label in labels.items()}
            for stage, scores in stages.items()
            if scores
        },
        "Gain": {label: f"{start['gain'][metric]['difference']:+.1f}" for metric, label in labels.items()},
        "p, paired": {label: p_text(start["gain"][metric]["p"]) for metric, label in labels.items()},
    }


def by_group(results: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Likewise for each group, with the starting model's first metric if a run has that."""
    before = results.get("zero_shot", {}).get("groups", {})
    rows = {}
    for group, scores in results["groups"].items():
        labels = {metric: label for metric, label in columns_of(results).items() if metric in scores}
        labels.update({metric: metric for metric in ("R1@0.5", "R1@0.7") if metric in scores})
        rows[group] = {"Queries": f"{scores['queries']:,}", **{labels[one]: f"{scores[one]:.1f}" for one in labels}}
        if group in before:
            first = next(iter(labels))
            rows[group][f"{labels[first]} before"] = f"{before[group][first]:.1f}"
    return rows


def by_signal(results: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Likewise for an index's signals, together and alone, with each one's share of the right first hits."""
    rows = {}
    for name, own in {"fused": results, **results["signals"]}.items():
        moments = own.get("corpus_moments", {})
        rows[name] = {
            **{COLUMNS[metric]: f"{own['t2v'][metric]:.1f}" for metric in ("R1", "R5", "R10")},
            **{metric: f"{moments[metric]:.1f}" for metric in ("R1@0.5", "R10@0.5", "R1@0.7") if moments},
            "Share": f"{own['share']:.1f}" if "share" in own else "",
        }
    return rows
