"""Nine standard benchmarks, in their authors' layouts and in those of CLIP4Clip and InternVideo."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

from freezeframe.core.errors import DataError, reported_as
from freezeframe.core.pickles import DataUnpickler
from freezeframe.core.text import read_json, read_text
from freezeframe.datasets.catalogue import Size
from freezeframe.datasets.locating import CUT_CLIP
from freezeframe.datasets.settings import Split
from freezeframe.datasets.sources.layouts import Benchmark, Layout, Row
from freezeframe.datasets.tables import read_table
from freezeframe.datasets.tables.columns import CAPTION, VIDEO
from freezeframe.datasets.tables.times import TimeOptions


def _records(path: Path) -> list[Any]:
    content = read_json(path)
    return content if isinstance(content, list) else [content]  # JSON Lines may have just one line.


def _lines(path: Path) -> list[str]:
    return [line for line in read_text(path).split("\n") if line.strip()]


def _all_splits(glob: str) -> dict[Split, str]:
    return {"train": glob, "val": glob, "test": glob}


def _read_internvideo(path: Path, split: Split) -> Iterator[Row]:
    return ((row["video"], row["caption"]) for row in _records(path))


def _internvideo(name: str, test: str = "test") -> Layout:
    files: dict[Split, str] = {"train": f"{name}_ret_train.json", "test": f"{name}_ret_{test}.json"}
    if not test.startswith("val"):
        files["val"] = f"{name}_ret_val.json"
    return Layout(files, _read_internvideo)


def _read_keyed_json(path: Path, split: Split) -> Iterator[Row]:
    return read_json(path).items()


def _read_msvd_pickle(path: Path, split: Split) -> Iterator[Row]:
    # Damaged pickles raise nearly anything.
    with reported_as(DataError, f"{path} is not a readable pickle", Exception), path.open("rb") as file:
        captions = DataUnpickler(file, encoding="latin1").load()
    return ((video, [" ".join(words) for words in own]) for video, own in captions.items())


Benchmark(
    "MSVD",
    [
        Layout(_all_splits("captions_msvd.json"), _read_keyed_json, needs_lists=True),
        # Other datasets have a pickle of this name, but not these ids: a YouTube id, a start and an end.
        Layout(_all_splits("raw-captions.pkl"), _read_msvd_pickle, rb"[\w-]{11}_\d{1,4}_\d", needs_lists=True),
        _internvideo("msvd"),
    ],
    Size(670, 27_763),
    own_folders=("msvd_data",),
    source_pattern=CUT_CLIP,
).register("msvd")


def _read_didemo(path: Path, split: Split) -> Iterator[Row]:
    return ((row["video"], row["description"]) for row in _records(path))


Benchmark(
    "DiDeMo",
    [
        Layout(
            {"train": "train_data.json", "val": "val_data.json", "test": "test_data.json"},
            _read_didemo,
            rb'"num_segments"|"dl_link"',
        ),
        _internvideo("didemo"),
    ],
    Size(1004, 1004),  # Its test file has 1,037 names, because it gives 33 videos under two extensions.
    queries="paragraph",
    annotated_seconds=30,
    hallmark=rb'(?s)^(?=.*"num_segments")(?=.*"description")(?=.*"times")',
).register("didemo")


def _read_activitynet(path: Path, split: Split) -> Iterator[Row]:
    for video, entry in read_json(path).items():
        if len(entry["sentences"]) != len(entry["timestamps"]):
            raise ValueError(f"the sentences and timestamps of {video} differ in number")
        if not entry["sentences"]:
            yield video, "", 0, 0  # So that it is reported.
        for sentence, (start, end) in zip(entry["sentences"], entry["timestamps"]):
            yield video, sentence, max(0, start), end


Benchmark(
    "ActivityNet Captions",
    [
        # `val_2` has the videos of `val_1` again, so it cannot serve for validation.
        Layout({"train": "train.json", "test": "val_1.json"}, _read_activitynet, rb'^\W*v_[\w-]{11}"\s*:\s*\{'),
        _internvideo("anet", "val_1"),
        _internvideo("anet", "val"),
    ],
    Size(4917, 4917),
    queries="paragraph",
    spellings=lambda video: [video, video[2:], f"v_{video}"],
    hallmark=rb'(?s)^(?=.*"timestamps")(?=.*"sentences")\W*v_[\w-]{11}"\s*:\s*\{',
).register("activitynet")


def _read_vatex(path: Path, split: Split) -> Iterator[Row]:
    return ((row["videoID"], row["enCap"]) for row in _records(path) if "enCap" in row)


Benchmark(
    "VATEX",
    [
        Layout(_all_splits("*vatex_*_v1.*.json"), _read_vatex, needs_lists=True),
        Layout(_all_splits("vatex_data.json"), _read_keyed_json, needs_lists=True),
        _internvideo("vatex_en", "val"),
    ],
    Size(1500, 15_000),
    source_pattern=CUT_CLIP,
).register("vatex")


def _read_lsmdc(path: Path, split: Split) -> Iterator[Row]:
    for line in _lines(path):
        clip, _, _, _, _, sentence = line.split("\t", 5)  # The times are in the movie, and clips come cut.
        yield clip, sentence


Benchmark(
    "LSMDC",
    [
        Layout(
            {
                "train": "*LSMDC16_annos_training.csv",
                "val": "*LSMDC16_annos_val.csv",
                "test": "*LSMDC16_challenge_1000_publictect.csv",
            },
            _read_lsmdc,
        ),
        _internvideo("lsmdc", "test_1000"),
    ],
    Size(1000, 1000),
    source_pattern=r"(.+)_[\d.]+-[\d.]+$",  # The movie.
).register("lsmdc")


def _read_mil_nce(path: Path, split: Split) -> Iterator[Row]:
    table = read_table(path, [VIDEO, CAPTION], times=TimeOptions(("start", "end")))
    return zip(*(table[role].to_pylist() for role in ("video", "caption", "start", "end")))


def _read_youcook2(path: Path, split: Split) -> Iterator[Row]:
    for video, entry in read_json(path)["database"].items():
        if entry["subset"] == {"train": "training", "test": "validation"}[split]:
            yield from ((video, step["sentence"], *step["segment"]) for step in entry["annotations"])


Benchmark(
    "YouCook2",
    [
        Layout({"test": "validation_youcook.csv"}, _read_mil_nce, cut="mil-nce", test_size=Size(3349, 3350)),
        Layout(dict.fromkeys(("train", "test"), "youcookii_annotations_trainval.json"), _read_youcook2, cut="official"),
    ],
    Size(3492, 3492),
    has_segments=True,
).register("youcook2")


def _read_charades_sta(path: Path, split: Split) -> Iterator[Row]:
    for line in _lines(path):
        segment, sentence = line.split("##", 1)
        video, start, end = segment.split()
        yield video, sentence, start, end


Benchmark(
    "Charades-STA",
    [Layout({"train": "charades_sta_train.txt", "test": "charades_sta_test.txt"}, _read_charades_sta)],
    Size(1334, 3720),
    queries="moment",
    has_segments=True,
).register("charades-sta")


def _read_qvhighlights(path: Path, split: Split) -> Iterator[Row]:
    for row in _records(path):
        windows = row["relevant_windows"] or [(0, 0)]  # A query with none is reported, as one with an empty window is.
        yield from ((row["vid"], row["query"], start, end, row["qid"]) for start, end in windows)


Benchmark(
    "QVHighlights",
    [Layout({"train": "highlight_train_release.jsonl", "test": "highlight_val_release.jsonl"}, _read_qvhighlights)],
    Size(1519, 1550),
    queries="moment",
    has_segments=True,
    source_pattern=CUT_CLIP,
).register("qvhighlights")


def _read_tvr(path: Path, split: Split) -> Iterator[Row]:
    for row in _records(path):
        moment = row["vid_name"], row["desc"], *row["ts"], row["desc_id"]
        # Scores are given for each type of query. In training, a group would be held out whole.
        yield (*moment, row["type"]) if split == "test" else moment


Benchmark(
    "TVR",
    [Layout({"train": "tvr_train_release.jsonl", "test": "tvr_val_release.jsonl"}, _read_tvr)],
    Size(2179, 10_895),
    queries="moment",
    has_segments=True,
).register("tvr")
