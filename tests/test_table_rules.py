"""The general rules by which any table becomes rows: lists, times, groups, and clips beside their captions."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freezeframe.core.errors import DataError
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_split, open_whole
from tests.conftest import SHARED

FORMATS = ["csv", "jsonl", "parquet", "xlsx"]


def opened(path, **options):
    return open_whole(Source(path=str(path), **options), 0)


def rows(path, **options):
    catalogue = opened(path, **options)
    names = [Path(catalogue.path(video)).name for video in catalogue.video_of_caption]
    return list(zip(names, catalogue.captions.to_pylist()))


def saved(records, suffix="jsonl"):
    """Lists go into CSV files and workbooks as Python prints them, as pandas has it."""
    path = Path(f"t{len(list(Path().glob('t*')))}.{suffix}")
    cells = [list(records[0]), *([str(value) for value in record.values()] for record in records)]
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    else:
        book = openpyxl.Workbook()
        for row in cells:
            book.active.append(row)
        book.save(path)
    return path


def one_row(fields, suffix="csv"):
    return saved([{"video": "a.mp4", "caption": "x", **fields}], suffix)


def written(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "fields",
    [
        {"start": 2, "duration": 3},
        {"offset": 2.0, "duration": "PT3S"},
        {"start": 2, "end": 5, "duration": 60},
        {"start_ms": 2000, "end_ms": 5000},
        {"Start (ms)": 2000, "Duration (ms)": 3000},
        {"startTimeMs": 2000, "endTimeMs": 5000},
        {"start_secs": 2, "end_secs": 5},
        {"sec_start": 2, "sec_end": 5},
        {"start_s": 2, "length_ms": 3000},
        {"start_time_in_seconds": 2, "end_time_in_seconds": 5},
        {"in": "0:02", "out": "0:05"},
        {"In Point": 2, "Out Point": 5},
        {"onset": 2, "offset": 5},
        {"from": 2, "to": 5},
        {"start_offset": 2, "end_offset": 5},
        {"start_frame": 50, "end_frame": 125, "fps": 25},
        {"frame_start": 60, "frame_end": 150, "frame_rate": "60/2"},
        {"start": 50, "end": 125, "fps": 25, "num_frames": 200},
        {"start": 50, "end": 125, "fps": 25, "duration": 8},
        {"start": 2, "end": 5, "fps": 25, "num_frames": 200},
        {"start": "0:02", "end": "0:05", "fps": 25},
        {"start": 2, "end": 5, "fps": 25, "duration": 3},
        {"begin_ms": "2.000E+03", "finish_ms": "5 000 ms"},
        {"start_timestamp": "00:00:02.00", "stop_timestamp": "00:00:05.00", "start_frame": 1, "stop_frame": 9},
        {"ts": [2, 5], "duration": 60},
        {"relevant_windows": [[2, 5]], "saliency_scores": [[1, 2]]},
        {"timestamps": [[50, 125]], "fps": 25, "num_frames": 200},
        {"span_ms": [2000, 5000]},
        {"segment": {"start": 2, "end": 5}},
        {"time": "0:02 - 0:05"},
        {"time_range": "00:00:02,000 --> 00:00:05,000"},
    ],
    ids=",".join,
)
def test_times_in_any_form(fields, suffix):
    assert rows(one_row(fields, suffix)) == [("a.mp4#t=2,5", "x")]


@pytest.mark.parametrize(
    "fields",
    [
        {"duration": 17},
        {"duration": "0:17", "fps": 25, "num_frames": 425},
        {"timestamp": "2024-01-02 10:00:00"},
        {"timestamp": 1700000000},
        {"start_date": "2024-01-02", "end_date": "2024-01-03"},
        {"from": "Oslo", "to": "Rome"},
        {"segment": 3},
        {"seconds": 12, "upload_time": "12:30"},
        {"resolution": [720, 1280], "aspect_ratio": "16:10"},
        {"frames": 120, "gender": 1, "weekend": 0},
        {"finished": 1, "beginner": 0, "stop_sign": 1, "endoscope": 3},
        {"times_viewed": 7, "aspect": "16:10", "len": "0:30", "utc_offset": "01:00", "hw": [720, 1280]},
        {"time_period": 1990},
        {"date": "2024-01-02", "time": "10:15"},
        {"probe": {"start_time": "0.000000", "duration": 17}},
    ],
    ids=",".join,
)
def test_what_is_no_segment_leaves_the_video_whole(fields):
    assert rows(one_row(fields)) == [("a.mp4", "x")]


@pytest.mark.parametrize(
    ("fields", "message", "options", "times"),
    [
        ({"start": 2}, "'start' looks like times", {"time_columns": ["start"]}, "#t=2"),
        ({"timestamp": 2.5}, "'timestamp' looks like times", {"time_columns": []}, ""),
        ({"t0": 2, "t1": 5}, "'t0', 't1' looks like", {"time_columns": ["t0", "t1"]}, "#t=2,5"),
        ({"Anfang": "0:02", "Schluss": "0:05"}, "looks like", {"time_columns": ["Anfang", "Schluss"]}, "#t=2,5"),
        ({"bounds": [2, 5]}, "'bounds' looks like", {"time_columns": ["bounds"]}, "#t=2,5"),
        (
            {"cue_start_ms": 2000, "cue_duration_ms": 3000},
            "looks like",
            {"time_columns": ["cue_start_ms", "cue_duration_ms"]},
            "#t=2,5",
        ),
        ({"start_us": 2e6, "end_us": 5e6}, "looks like", {"time_columns": []}, ""),
        ({"start": 1, "end": 9, "ts": [2, 5]}, r"\[start,end\] or \[ts\]", {"time_columns": ["ts"]}, "#t=2,5"),
        ({"start_frame": 50, "end_frame": 125}, r"data\.fps", {"fps": 25}, "#t=2,5"),
        ({"start_frame": 50, "end_frame": 125, "fps": 0}, "not a frame rate", {"fps": 25}, "#t=2,5"),
        ({"start": 50, "end": 125, "fps": 25}, r"data\.time_unit", {"time_unit": "frames"}, "#t=2,5"),
        ({"start_ms": 2000, "duration": 3}, r"data\.time_unit", {"time_unit": "seconds"}, "#t=2,5"),
        ({"start_ms": "2,000", "end_ms": 5000}, "not a time in milliseconds", {"time_columns": []}, ""),
        ({"start_ms": "2.000", "end_ms": 5000}, "thousands or decimals", {"time_columns": []}, ""),
        ({"ts": [10, 25], "fps": 5, "num_frames": 300}, r"data\.time_unit", {"time_unit": "frames"}, "#t=2,5"),
        ({"in": "00:00:02:00", "out": "00:00:05:00"}, "is not a time", {"time_columns": []}, ""),
        ({"st_sec": 2, "ed_sec": 5}, "looks like", {"time_columns": ["st_sec", "ed_sec"]}, "#t=2,5"),
        ({"mark_in": 2, "mark_out": 5}, "looks like", {"time_columns": ["mark_in", "mark_out"]}, "#t=2,5"),
        (
            {"first_frame": 4, "last_frame": 10},
            "looks like",
            {"time_columns": ["first_frame", "last_frame"], "fps": 2},
            "#t=2,5",
        ),
        ({"start_ns": 2 * 10**9, "end_ns": 5 * 10**9}, "looks like", {"time_columns": []}, ""),
        ({"tmin": 2, "tmax": 5}, "looks like", {"time_columns": ["tmin", "tmax"]}, "#t=2,5"),
        ({"trim_from": 2, "trim_to": 5}, "looks like", {"time_columns": ["trim_from", "trim_to"]}, "#t=2,5"),
        ({"range": "2-5"}, "looks like", {"time_columns": ["range"]}, "#t=2,5"),
        ({"range": "2.0,5.0"}, "looks like", {"time_columns": []}, ""),
        ({"interval": "2 5"}, "looks like", {"time_columns": []}, ""),
        ({"span": "2..5"}, "looks like", {"time_columns": []}, ""),
        ({"segment": {"start": 2, "duration": 3}}, "looks like", {"time_columns": []}, ""),
        ({"span": {"start_ms": 2000, "end_ms": 5000}}, "looks like", {"time_columns": []}, ""),
        ({"annotation": {"segment": [2, 5]}}, "looks like", {"time_columns": []}, ""),
        ({"times": "2 5"}, "looks like", {"time_columns": []}, ""),
        ({"ts": [2, 5, 7]}, "looks like", {"time_columns": []}, ""),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_times_that_are_not_understood_are_an_error_with_a_way_out(fields, message, options, times):
    path = one_row(fields)
    with pytest.raises(DataError, match=message):
        rows(path)
    assert rows(path, **options) == [(f"a.mp4{times}", "x")]


@pytest.mark.parametrize("times", [{"in": 2, "out": 5}, {"ts": [2, 5]}], ids=",".join)
def test_times_may_begin_far_down_a_table(times):
    whole = {"video": "a.mp4", "caption": "x", **dict.fromkeys(times, "")}
    assert rows(saved([whole] * 500 + [{**whole, **times}], "csv"))[-1] == ("a.mp4#t=2,5", "x")


def test_milliseconds_may_pass_the_limit_of_seconds():
    path = one_row({"start": 3_600_000, "end": 3_600_500})
    assert rows(path, time_unit="milliseconds") == [("a.mp4#t=3600,3600.5", "x")]


TWO_SEGMENTS = [("a.mp4#t=0,2", "it's one"), ("a.mp4#t=3,4.5", "two, then")]
TEXTS = [text for _, text in TWO_SEGMENTS]
STEPS = [{"id": 7, "start": 0, "end": 2.0, "text": TEXTS[0]}, {"id": 8, "start": 3, "end": 4.5, "text": TEXTS[1]}]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "times",
    [
        {"start": [0, 3], "end": [2, 4.5]},
        {"starts_ms": [0, 3000], "durations_ms": [2000, 1500]},
        {"timestamp": [["0:00:00.000", "0:00:02.000"], ["0:00:03.000", "0:00:04.500"]]},
    ],
    ids=",".join,
)
def test_parallel_lists_become_rows(times, suffix):
    assert rows(saved([{"video": "a.mp4", "caption": TEXTS, **times}], suffix)) == TWO_SEGMENTS


@pytest.mark.parametrize(
    "content",
    [
        {"a.mp4": {"start": [0, 3], "end": [2, 4.5], "text": TEXTS}},
        {"a.mp4": STEPS},
        {"id": "a.mp4", "segments": STEPS},
        [{"video": "a.mp4", "captions": STEPS}],
        {"version": 1, "database": {"a.mp4": {"duration": 9, "annotations": STEPS}}},
    ],
    ids=["lists by video", "objects by video", "one video", "objects as captions", "database"],
)
def test_json_layouts_of_segments(content):
    written({"t.json": json.dumps(content)})
    assert rows("t.json") == TWO_SEGMENTS


def test_objects_in_a_parquet_list_become_rows():
    assert rows(saved([{"video": "a.mp4", "segments": STEPS}], "parquet")) == TWO_SEGMENTS


def test_the_windows_of_one_caption_are_one_query():
    catalogue = opened(one_row({"windows": [[0, 1], [2, 3]]}, "jsonl"), queries="moment")
    assert (len(catalogue), len(catalogue.query_rows)) == (2, 1)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"caption": ["x", "y"], "ts": [[0, 1]]}, "2 for the caption, 1 for the start"),
        ({"caption": ["x"], "start": [0], "end": [1, 2]}, "differ in length"),
        ({"caption": "x", "ts": []}, "list of times is empty"),
        ({"caption": "x", "ts": "later"}, "neither a pair"),
        ({"caption": [["x"], ["y"]]}, "not one of texts"),
    ],
)
def test_lists_that_do_not_fit_name_their_row(record, message):
    first = {"video": "a.mp4", "caption": "x", **({"start": 0, "end": 1} if "start" in record else {"ts": [0, 1]})}
    with pytest.raises(DataError, match=rf"in a row of 'b\.mp4'.*{message}"):
        rows(saved([first, {"video": "b.mp4", **record}]))


@pytest.mark.parametrize(
    ("cell", "captions"),
    [("['x' 'y z']", ["x", "y z"]), ('["x", "y"]', ["x", "y"]), ("[music]", ["[music]"]), ("[1]", ["[1]"])],
)
def test_only_a_list_of_texts_is_several_captions(cell, captions):
    assert [caption for _, caption in rows(one_row({"caption": cell}))] == captions


def test_numbered_captions_become_rows_unless_one_is_named():
    path = saved([{"video": "a.mp4", "caption_1": "x", "caption_2": "", "caption_3": "z"}], "csv")
    assert rows(path) == [("a.mp4", "x"), ("a.mp4", "z")]
    assert rows(path, caption_column="caption_3") == [("a.mp4", "z")]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "turns",
    [
        {"conversations": [{"from": "human", "value": "<video>\nWhat?"}, {"from": "gpt", "value": "x"}]},
        {
            "messages": [
                {"role": role, "content": [{"type": "text", "text": text}]}
                for role, text in (("user", "?"), ("assistant", "x"))
            ]
        },
    ],
    ids=",".join,
)
def test_a_conversations_answer_is_its_caption(turns, suffix):
    assert rows(saved([{"id": 1, "video": "a.mp4", **turns}], suffix)) == [("a.mp4", "x")]


def workbook_of(start, end, number_format):
    book = openpyxl.Workbook()
    book.active.append(["video", "caption", "start", "end", "shot at"])
    book.active.append(["a.mp4", "x", start, end, datetime.time(9, 30)])
    book.active["C2"].number_format = book.active["D2"].number_format = number_format
    book.active["E2"].number_format = "h:mm"
    book.save("t.xlsx")
    return "t.xlsx"


@pytest.mark.parametrize("number_format", ["h:mm", "hh:mm", "[h]:mm", "h:mm AM/PM", "mm:ss"])
def test_a_workbooks_hours_and_minutes_are_ambiguous(number_format):
    with pytest.raises(DataError, match=r"D2 was typed as 1:02.*hours and minutes"):
        rows(workbook_of(datetime.time(0, 0), datetime.time(1, 2), number_format))


@pytest.mark.parametrize("number_format", ["h:mm:ss", "[h]:mm:ss", "mm:ss.0"])
def test_a_workbooks_times_with_seconds_are_read(number_format):
    assert rows(workbook_of(datetime.time(0, 0, 12), datetime.time(0, 2), number_format)) == [("a.mp4#t=12,120", "x")]


def test_kinetics_rows_find_the_clips_that_were_cut_for_them():
    header = "label,youtube_id,time_start,time_end,split,is_cc\n"
    clips = ["train/juggling/-a_b_000010_000020.mp4", "train/diving/-a_b_000030_000040.mp4"]
    table = "juggling,-a_b,10,20,train,0\ndiving,-a_b,30,40,train,0\nrowing,whole,1,11,train,0\n"
    written({"k.csv": header + table, "whole.mp4": "", **dict.fromkeys(clips, "")})
    catalogue = opened("k.csv")
    assert catalogue.paths.to_pylist() == [f"{Path.cwd()}/{name}" for name in (*clips, "whole.mp4#t=1,11")]
    assert catalogue.captions.to_pylist() == ["juggling", "diving", "rowing"]
    assert catalogue.groups.to_pylist() == ["-a_b", "-a_b", ""]


def test_epic_kitchens_is_read_with_its_videos_in_subfolders():
    header = "narration_id,participant_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,"
    row = "P02_03_0,P02,P02_03,00:00:02.100,00:00:01.50,00:00:04.25,90,255,lift the lid,lift,['lid']"
    written({"e.csv": f"{header}stop_frame,narration,verb,all_nouns\n{row}\n", "P02/videos/P02_03.MP4": ""})
    assert rows("e.csv") == [("P02_03.MP4#t=1.5,4.25", "lift the lid")]


def test_a_missing_video_is_not_replaced_by_its_namesake_in_another_folder():
    written({"t.csv": "video,caption\n1,x\n2,y\n", "1.mp4": "", "other/2.mp4": ""})
    assert opened("t.csv").path(1) == f"{Path.cwd()}/2"


def test_a_folder_of_clips_with_their_captions():
    clips = dict.fromkeys(["a.mp4", "a.jpg", "b.v2.MOV", "c.png", "d.mp4", "e.mp4", "poster.jpg"], "")
    texts = {"a.txt": "\ufeffa café\n", "b.v2.MOV.txt": "two", "c.txt": "three", "d.json": '{"caption": ["4", "5"]}'}
    others = {"gone.txt": "six", "README.txt": "about", "a.json": "{}"}
    written({f"clips/{name}": text for name, text in {**clips, **texts, **others}.items()})
    expected = [("a.mp4", "a café"), ("b.v2.MOV", "two"), ("c.png", "three"), ("d.mp4", "4"), ("d.mp4", "5")]
    assert rows("clips") == [*expected, ("gone", "six")]
    assert [part.reason for part in opened("clips").lost] == [f"1 video(s) have no caption: {Path.cwd()}/clips/e.mp4"]


def test_a_caption_file_gives_its_group_and_its_times_on_request():
    record = json.dumps({"caption": "x", "group": "ann", "start": 2, "end": 5})
    written({"d/a.mp4": "", "d/a.json": record, "d/more/b.mp4": "", "d/more/b.txt": "y"})
    with pytest.raises(DataError, match="where that was cut from"):
        rows("d", kind="folder")
    assert rows("d", kind="folder", time_columns=["start", "end"]) == [("a.mp4#t=2,5", "x"), ("b.mp4", "y")]
    assert opened("d", kind="folder", time_columns=[]).groups.to_pylist() == ["ann", ""]


def test_such_folders_may_be_named_for_their_splits():
    written({"d/train/a.mp4": "", "d/train/a.txt": "x", "d/test/b.mp4": "", "d/test/b.txt": "y"})
    found = {split: open_split(Source(path="d"), split) for split in ("train", "val", "test")}
    assert {split: part and part.captions.to_pylist() for split, part in found.items()} == {
        "train": ["x"],
        "val": None,
        "test": ["y"],
    }


def test_a_caption_file_has_a_limit():
    written({"d/a.mp4": "", "d/a.txt": "x" * 100_000})
    with pytest.raises(DataError, match=r"a\.txt is too long.*20,000"):
        opened("d")


@pytest.mark.parametrize("suffix", FORMATS)
def test_groups_come_from_their_column(suffix):
    path = saved([{"video": "a.mp4", "caption": ["x", "y"], "Group": 7, "day": "monday"}], suffix)
    assert opened(path).groups.to_pylist() == ["7", "7"]
    assert opened(path, group_column="day").groups.to_pylist() == ["monday", "monday"]
    assert opened(path, group_column="video").groups.to_pylist() == ["a.mp4", "a.mp4"]
    with pytest.raises(DataError, match=r"named 'person'.*data\.group_column"):
        opened(path, group_column="person")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pipe:curl https://127.0.0.1/0.tar"], "no command is run to read it"),
        (["nosuch://bucket/t.csv", "data.kind=table"], "nosuch:// cannot be read"),
        (["bare"], "holds videos or pictures, but no captions"),
        (["two"], "holds 2 tables: a.csv, b.csv"),
        (["t.csv", "data.cut=miech"], "does not read data.cut"),
        (["paired", "data.videos=bare"], "does not read data.videos"),
        (["paired", "data.group_column=day"], "has no JSON files with"),
    ],
)
def test_data_that_cannot_be_used_is_refused_with_its_cause(run, arguments, message):
    empty = ["bare/day 1/a.mp4", "two/a.csv", "two/b.csv", "paired/a.mp4"]
    written({"t.csv": "video,caption\na,x\n", "paired/a.txt": "x", **dict.fromkeys(empty, "")})
    status, _, error = run("check", *arguments, "--list")
    assert status != 0
    assert message in error


@pytest.mark.shared
@pytest.mark.parametrize(
    "name",
    [
        "benchmark_other_name",
        "howto_parallel_lists",
        "llava_conversations",
        "panda_csv",
        "relevant_windows",
        "tacos_frame_times",
        "tvr_ts_pair",
    ],
)
def test_tables_that_other_tools_write(run, name):
    case = json.loads((SHARED / "data/reported/expected.json").read_text())[name]
    arguments = ["check", SHARED / "data/reported" / name / case["data"], *case["settings"], "--json", "-"]
    listed = json.loads(run(*arguments, "--list")[1])
    assert [[Path(row["video"]).name, row["caption"], row.get("start"), row.get("end")] for row in listed] == case[
        "rows"
    ]
    checked = json.loads(run(*arguments)[1])
    assert (checked["videos"], checked["captions"]) == (case["videos"], case["captions"])
