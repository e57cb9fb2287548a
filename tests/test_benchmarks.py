"""The standard benchmarks, each under its own protocol, and the parts that users' own tables share with them."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import freezeframe
from freezeframe.core.errors import DataError
from freezeframe.datasets import Source
from freezeframe.datasets.content import merge_copies
from freezeframe.datasets.opening import open_for_scoring, open_split, open_whole
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import DataSettings
from freezeframe.evaluation.summary import headline
from freezeframe.media.reading import Reader
from tests import tiny, videos
from tests.conftest import SHARED
from tests.tiny import open_splits

A, B, C, D = (letter * 11 for letter in "abcd")  # As long as YouTube's ids.


def folder_of(files, clips=()):
    """Writes text as it is, and anything else as JSON or a pickle. The clips look alike, but are no copies."""
    folder = Path("data").absolute()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pkl"):
            (folder / name).write_bytes(pickle.dumps(content, 2))
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for name in clips:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        padding = (8 + len(name)).to_bytes(4, "big") + b"free" + name.encode()  # A box that players skip.
        (folder / name).write_bytes(stand_in().read_bytes() + padding)
    return folder


def stand_in():
    path = Path("stand-in.mp4").absolute()
    if not path.exists():
        videos.write(path, 60)
    return path


def link_stand_ins(paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(stand_in())


def rows(catalogue):
    names = [Path(catalogue.path(video)).name for video in catalogue.video_of_caption]
    return list(zip(names, catalogue.captions.to_pylist()))


def scored(path, **options):
    return merge_copies(open_for_scoring(Source(path=str(path), **options), 0))


def lists(train, test):
    return {"train_list.txt": f"{train}\n", "test_list.txt": f"{test}\r\n\r\n"}


def didemo(video, *descriptions):
    return [{"num_segments": 6, "video": video, "description": text, "times": [[0, 1]]} for text in descriptions]


def activitynet(video):
    return {f"v_{video}": {"timestamps": [[0, 1], [1, 3]], "sentences": ["One.", "  Two."]}}


def youcook2(subset):
    return {"subset": subset, "annotations": [{"segment": [1, 2], "sentence": "chop"}]}


def qvhighlights(video):
    return json.dumps({"qid": 1, "vid": video, "query": "one", "relevant_windows": [[0, 2], [4, 6]]}) + "\n"


def tvr(video):
    return json.dumps({"vid_name": video, "duration": 9.1, "ts": [0, 2.29], "desc": "one", "type": "vt", "desc_id": 7})


def internvideo(name, test, caption):
    return {
        f"{name}_ret_train.json": [{"video": "x/a.avi", "caption": caption}],
        f"{name}_ret_{test}.json": [{"video": "x/b.avi", "caption": caption}],
    }


# Each layout's kind, annotation files, a training and a test clip, and its test rows.
LAYOUTS = {
    "msvd": (
        "msvd",
        {"captions_msvd.json": {"a": ["one"], "b": ["two", "three"]}, **lists("a", "b")},
        ["YouTubeClips/a.avi", "YouTubeClips/b.avi"],
        [("b.avi", "two"), ("b.avi", "three")],
    ),
    "msvd, CLIP4Clip": (
        "msvd",
        {
            "msvd_data/raw-captions.pkl": {f"{A}_1_2": [["a", "b"]], f"{B}_1_2": [["c", "d"]]},
            **{f"msvd_data/{name}": text for name, text in lists(f"{A}_1_2", f"{B}_1_2").items()},
        },
        [f"clips/{A}_1_2.avi", f"clips/{B}_1_2.avi"],
        [(f"{B}_1_2.avi", "c d")],
    ),
    "msvd, InternVideo": (
        "msvd",
        internvideo("msvd", "test", ["x", "y"]),
        ["a.avi", "b.avi"],
        [("b.avi", "x"), ("b.avi", "y")],
    ),
    "didemo": (
        "didemo",
        {"train_data.json": didemo("a.", "x"), "test_data.json": didemo("b.mpg", "one", "two")},
        ["videos/a.", "videos/b.mpg.mp4"],
        [("b.mpg.mp4#t=0,30", "one two")],
    ),
    "didemo, CLIP4Clip": (
        "didemo",
        {
            "train_data.json": didemo("a.mov", "x"),
            "test_data.json": didemo("b.mov", "one") + didemo("lost.mov", "two"),
            **lists("a.mov", "b.mov"),
        },
        ["a.mp4", "b.mp4"],
        [("b.mp4#t=0,30", "one")],
    ),
    "didemo, InternVideo": (
        "didemo",
        internvideo("didemo", "test", ["x", "y"]),
        ["train/a.mp4", "test/b.mp4"],
        [("b.mp4#t=0,30", "x y")],
    ),
    "activitynet": (
        "activitynet",
        {"train.json": activitynet(A), "val_1.json": activitynet(B)},
        [f"v1-3/v_{A}.mkv", f"v1-3/{B}.mp4"],
        [(f"{B}.mp4", "One. Two.")],
    ),
    "activitynet, InternVideo": (
        "activitynet",
        internvideo("anet", "val", ["x", "y"]),
        ["a.mp4", "b.mp4"],
        [("b.mp4", "x y")],
    ),
    "vatex": (
        "vatex",
        {
            "vatex_training_v1.0.json": [{"videoID": "a", "enCap": ["x"], "chCap": ["z"]}],
            "vatex_validation_v1.0.json": [{"videoID": name, "enCap": ["y"], "chCap": ["z"]} for name in "bc"],
            **lists("a", "b"),
        },
        ["a.mp4", "b.mp4"],
        [("b.mp4", "y")],
    ),
    "lsmdc": (
        "lsmdc",
        {
            "LSMDC16_annos_training.csv": "1_A_00.01.2-00.02.3\t1\t2\t1\t2\tx\n",
            "LSMDC16_challenge_1000_publictect.csv": '2_B_00.01.2-00.02.3\t1\t2\t1\t2\t"Go," SOMEONE says.\n',
        },
        ["1_A/1_A_00.01.2-00.02.3.avi", "2_B/2_B_00.01.2-00.02.3.avi"],
        [("2_B_00.01.2-00.02.3.avi", '"Go," SOMEONE says.')],
    ),
    "youcook2": (
        "youcook2",
        {"youcookii_annotations_trainval.json": {"database": {"a": youcook2("training"), "b": youcook2("validation")}}},
        ["raw_videos/training/101/a.mp4", "raw_videos/validation/101/b.webm"],
        [("b.webm#t=1,2", "chop")],
    ),
    "charades-sta": (
        "charades-sta",
        {"charades_sta_train.txt": "a 0.0 1.0##x\na 5.0 2.0##backwards\n", "charades_sta_test.txt": "b 1.5 3##y\n"},
        ["Charades_v1_480/a.mp4", "Charades_v1_480/b.mp4"],
        [("b.mp4#t=1.5,3", "y")],
    ),
    "qvhighlights": (
        "qvhighlights",
        {
            "highlight_train_release.jsonl": qvhighlights("a_0.0_6.0"),
            "highlight_val_release.jsonl": qvhighlights("b_0.0_6.0"),
        },
        ["videos/a_0.0_6.0.mp4", "videos/b_0.0_6.0.mp4"],
        [("b_0.0_6.0.mp4#t=0,2", "one"), ("b_0.0_6.0.mp4#t=4,6", "one")],
    ),
    "tvr": (
        "tvr",
        {"tvr_train_release.jsonl": tvr("s01e01_clip_00"), "tvr_val_release.jsonl": tvr("met_s01e01_clip_00")},
        ["videos/s01e01_clip_00.mp4", "videos/met_s01e01_clip_00.mp4"],
        [("met_s01e01_clip_00.mp4#t=0,2.29", "one")],
    ),
}


@pytest.mark.parametrize(("kind", "files", "clips", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_is_detected_from_its_folder_or_file(kind, files, clips, expected):
    folder = folder_of(files, clips)
    assert kind_of(Source(path=str(folder))) == kind
    splits = open_splits(DataSettings(train=[str(folder)], holdout=0), 0)
    assert rows(splits.test) == expected
    assert splits.val is None
    assert [part.files[0].to_pylist() for part in (splits.train, splits.test)] == [
        [str(folder / name)] for name in clips
    ]
    test_file = [name for name in files if "_list" not in name][-1]
    assert rows(scored(folder / test_file)) == expected


def test_a_test_video_never_trains(capsys):
    folder = folder_of({"captions_msvd.json": {"a": ["x"], "b": ["y"]}, **lists("a\nb", "b")}, ["a.avi", "b.avi"])
    assert rows(open_split(Source(path=str(folder)), "train")) == [("a.avi", "x")]
    assert "1 video(s) that are also in the test split: b" in capsys.readouterr().err
    folder_of({"test_data.json": didemo("b", "y")})
    with pytest.raises(DataError, match=r"no train split.*data.kind=table"):
        open_splits(DataSettings(train=[str(folder / "test_data.json")]), 0)


def test_a_benchmark_without_its_lists_is_refused_and_kind_table_reads_it_plainly():
    file = folder_of({"captions_msvd.json": {"a": ["x"], "b": ["y"]}}, ["a.avi", "b.avi"]) / "captions_msvd.json"
    with pytest.raises(DataError, match=r"MSVD needs train_list.txt"):
        scored(file)
    folder_of(lists("a", "b"))
    assert rows(scored(file, kind="table")) == [("a.avi", "x"), ("b.avi", "y")]


def test_a_users_file_with_a_benchmarks_name_is_a_table():
    folder = folder_of({"test_data.json": [{"video": "a.mp4", "caption": "x"}], "train.json": {"a.mp4": ["x"]}})
    assert {kind_of(Source(path=str(path))) for path in folder.glob("*.json")} == {"table"}


def test_a_damaged_annotation_file_is_named():
    with pytest.raises(DataError, match=r"charades_sta_test.txt is not in the format of Charades-STA"):
        scored(folder_of({"charades_sta_test.txt": "b 1.5##y\n"}))


def test_another_protocol_can_be_asked_for():
    folder = folder_of({"val_1.json": activitynet(B)}, [f"v_{B}.mp4"])
    assert rows(scored(folder, queries="caption")) == [(f"v_{B}.mp4", "One."), (f"v_{B}.mp4", "Two.")]
    assert rows(scored(folder, queries="moment")) == [(f"v_{B}.mp4#t=0,1", "One."), (f"v_{B}.mp4#t=1,3", "Two.")]
    assert scored(folder, queries="caption").standard_size is None


def test_users_tables_get_split_lists_paragraphs_and_keyed_json(capsys):
    entry = {"sentences": ["One.", "Two."], "timestamps": [[0, 1], [1, 2]]}
    folder = folder_of({"mine.json": {"a": entry, "b": entry, "c": entry}, **lists("a.mp4", "b")}, ["a.mp4", "b.mp4"])
    assert rows(scored(folder, queries="paragraph")) == [("b.mp4", "One. Two.")]
    assert "1 video(s) are in no split list" in capsys.readouterr().err
    assert rows(scored(folder, queries="moment")) == [("b.mp4#t=0,1", "One."), ("b.mp4#t=1,2", "Two.")]
    assert len(scored(folder, kind="table").files[0]) == 3


def test_split_lists_tell_folders_apart_and_paragraphs_follow_time():
    table = "video,caption,start,end\ncat/1.mp4,a,0,1\ndog/1.mp4,second,2,3\ndog/1.mp4,first,0,1\n"
    folder = folder_of({"t.csv": table, **lists("cat/1", "dog/1.mp4")})
    assert rows(scored(folder, queries="paragraph")) == [("1.mp4", "first second")]
    assert rows(scored(folder, split="train")) == [("1.mp4#t=0,1", "a")]


@pytest.mark.parametrize(("kind", "files", "clips", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layouts_file_is_read_under_another_name(kind, files, clips, expected):
    folder = folder_of(files, clips)
    original = folder / [name for name in files if "_list" not in name][-1]
    renamed = original.rename(original.with_name(f"my [test] copy{original.suffix}"))
    found = rows(scored(renamed, kind=kind))
    assert found[: len(expected)] == expected
    # Split lists choose among a file's rows only where the file has all splits.
    assert len(found) == len(expected) + ("test_data.json" in files and "test_list.txt" in files)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(didemo("a", "x", "y"), [("a#t=0,30", "x y")]), (activitynet(A), [(f"v_{A}", "One. Two.")])],
    ids=["DiDeMo", "ActivityNet"],
)
def test_an_unmistakable_file_needs_no_kind(content, expected):
    assert rows(scored(folder_of({"mine.json": content}) / "mine.json")) == expected


def test_activitynets_second_validation_file_is_a_test_split_too():
    file = folder_of({"val_1.json": activitynet(A), "val_2.json": activitynet(B)}) / "val_2.json"
    assert open_split(Source(path=str(file)), "val") is None
    assert rows(open_split(Source(path=str(file)), "test")) == [(f"v_{B}", "One. Two.")]


def test_a_file_in_no_format_of_its_kind_is_named():
    with pytest.raises(DataError, match=r"mine\.json is in none of the formats of DiDeMo"):
        scored(folder_of({"mine.json": {"a": 1}}) / "mine.json", kind="didemo")


def test_didemo_has_one_clip_for_each_video_and_reads_its_first_30_seconds():
    folder = folder_of({"test_data.json": didemo("a.mov", "one") + didemo("b.avi", "x") + didemo("a.mp4", "two")})
    for name, count in (("a.mov", 400), ("a.mp4", 400), ("b.avi", 100)):
        videos.write(folder / name, count)
    test = scored(folder)
    assert rows(test) == [("a.mov#t=0,30", "one two"), ("b.avi#t=0,30", "x")]
    last_frames = [videos.numbers_in(Reader().read(test.path(video), [0.999]))[0] for video in (0, 1)]
    assert last_frames == [299, 99]
    whole = scored(folder, time_columns=[])
    assert rows(whole) == [("a.mov", "one two"), ("b.avi", "x")]
    assert (whole.name, whole.standard_size) == ("DiDeMo (test), whole videos", None)


def test_didemo_as_folders_of_frames_cannot_be_trimmed():
    folder = folder_of({"test_data.json": didemo("a.mov", "one"), "frames/a/1.jpg": ""})
    with pytest.raises(DataError, match=r"folder of frames.*data\.time_columns"):
        scored(folder)


@pytest.mark.parametrize(
    ("files", "groups"),
    [
        (
            {"msvd_ret_test.json": [{"video": f"{n}.avi", "caption": "x"} for n in ("a_b_1_5", "a_b_7_9", "c_1_5")]},
            "aac",
        ),
        ({"vatex_en_ret_val.json": [{"video": f"{n}_000010_000020.mp4", "caption": "x"} for n in "ab"]}, "ab"),
        ({"highlight_val_release.jsonl": qvhighlights("a_60.0_210.0") + qvhighlights("a_210.0_360.0")}, "aaaa"),
        ({"lsmdc_ret_test_1000.json": [{"video": f"a_B_00.0{n}.2-00.09.3", "caption": "x"} for n in "12"]}, "aa"),
    ],
    ids=["MSVD", "VATEX", "QVHighlights", "LSMDC"],
)
def test_clips_of_one_source_video_are_a_group(files, groups):
    found = scored(folder_of(files)).groups.to_pylist()
    assert "".join(group[0] for group in found) == groups
    assert len(set(found)) == len(set(groups))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"captions_msvd.json": {"b": ["y"]}, **lists("a", "b\nc")}, "1 listed video(s) have no caption: c"),
        ({"t.csv": "video,caption\nb,y\n", **lists("a", "b\nc")}, "1 listed video(s) have no caption: c"),
        ({"charades_sta_test.txt": "b 1 3##y\nc 3 1##z\n"}, "1 row(s) do not end after they start: c"),
        ({"val_1.json": {**activitynet(A), "c": {"sentences": [], "timestamps": []}}}, "1 video(s) have no caption: c"),
    ],
)
def test_what_a_scored_split_lacks_is_recorded(files, reason):
    assert [part.reason for part in scored(folder_of(files)).lost] == [reason]


def test_split_lists_that_name_no_video_of_a_table_are_refused():
    with pytest.raises(DataError, match=r"name none of its videos.*data\.kind=table"):
        scored(folder_of({"t.csv": "video,caption\nx,y\n", **lists("a", "b")}))


def test_copies_of_a_video_in_two_folders_must_be_equal():
    folder = folder_of({"val_1.json": activitynet(A), f"clean/v_{A}.mp4": "1", f"other/v_{A}.mp4": "1"})
    assert scored(folder).path(0) == f"{folder}/clean/v_{A}.mp4"
    folder_of({f"other/v_{A}.mp4": "2"})
    with pytest.raises(DataError, match=r"differ.*data\.videos"):
        scored(folder)
    assert scored(folder, videos=str(folder / "other")).path(0) == f"{folder}/other/v_{A}.mp4"


def test_a_folder_of_two_benchmarks_needs_a_kind():
    folder = folder_of({"val_1.json": activitynet(A), "test_data.json": didemo("a", "x")})
    with pytest.raises(DataError, match=r"holds didemo and activitynet.*data\.kind"):
        scored(folder)
    assert scored(folder, kind="activitynet").name == "ActivityNet Captions (test)"


def test_a_query_may_have_several_right_videos(clips, trained):
    table = videos.write_table(Path("t.csv"), [(f"clip{n:02d}.mp4", f"clip n{n % 2}") for n in range(8)])
    options = {"data.videos": str(clips.parent), "data.queries": "distinct"}
    results = freezeframe.evaluate(trained, table, options, report="report.html", export="out")
    model = freezeframe.load(trained)
    scores = model.encode_text(["clip n0", "clip n1"]) @ model.encode_video(sorted(clips.parent.glob("*.mp4"))[:8]).T
    expected = freezeframe.retrieval_metrics(scores, [[n % 2 == query for n in range(8)] for query in range(2)])
    assert results["t2v"] == pytest.approx(expected["t2v"])
    assert results["v2t"] == pytest.approx(expected["v2t"])
    assert "8 videos, 2 queries" in headline(results)


def test_a_result_states_its_protocol_truncation_and_size(trained):
    test = didemo("a", "a long story", "that goes on and on and on") + didemo("b", "short")
    train = [row for name in "cdef" for row in didemo(name, name)]
    folder = folder_of({"test_data.json": test, "train_data.json": train}, [f"{name}.mp4" for name in "abcdef"])
    results = freezeframe.evaluate(trained, folder, report="report.html")
    title = "DiDeMo (test), NOT the standard 1,004 videos and 1,004 queries"
    assert headline(results) == f"{title}: 2 videos, 2 paragraphs. 1 of the queries were truncated to 8 tokens."
    assert f"{title}</h1>" in Path("report.html").read_text()
    freezeframe.make_stores({"data": {"train": str(folder)}}, "store")
    stored = freezeframe.evaluate(trained, "store")
    assert stored["protocol"]["queries"] == results["protocol"]["queries"]
    assert "NOT the standard" in headline(stored)


def test_a_moment_benchmark_trains_and_is_scored_on_moments():
    train = "".join(f"{name} {n} {n + 1}##clip n{n}\n" for name in "abcd" for n in range(2))
    files = {"charades_sta_train.txt": train, "charades_sta_test.txt": "e 0 4##clip n0\ne 0 4##clip n0\n"}
    results = tiny.train(folder_of(files, [f"{name}.mp4" for name in "abcde"]), "run", {"data.holdout": 2})
    assert (results["videos"], results["queries"], results["protocol"]["window"]) == (1, 2, 4)
    assert "t2v" not in results
    assert "mAP@0.5" in Path("run/report.html").read_text()


# The videos, clips and queries of each test split, from ../shared/data/benchmarks/README.md, and a clip's file name.
REAL = {
    "msvd": (670, 670, 27_763, "YouTubeClips/{}.avi"),
    "didemo": (1004, 1004, 1004, "videos/{}.mp4"),
    "activitynet": (4917, 4917, 4917, "videos/{}.mkv"),
    "youcook2": (436, 3349, 3350, "videos/{}.mp4"),
    "vatex": (12, 12, 36, "{}.mp4"),
    "lsmdc": (24, 24, 24, "movie/{}.avi"),
    "charades-sta": (1334, None, 3720, "Charades_v1_480/{}.mp4"),
    "qvhighlights": (1519, None, 1550, "videos/{}.mp4"),
}


@pytest.mark.shared
@pytest.mark.parametrize("name", REAL)
def test_the_real_annotations_give_the_standard_sizes(name):
    files, clips, queries, pattern = REAL[name]
    folder = Path(shutil.copytree(SHARED / "data/benchmarks" / name, "data", copy_function=shutil.copyfile)).absolute()
    folder.chmod(0o755)
    source = Source(path=str(folder))
    link_stand_ins(folder / pattern.format(Path(path).name) for path in open_whole(source, 0).files[0].to_pylist())
    test = merge_copies(open_for_scoring(source, 0))
    paths = test.files[0].to_pylist()
    assert (len(paths), len(test), len(test.query_rows)) == (files, clips or len(test), queries)
    assert all(Path(path).is_file() for path in paths)
    if name not in ("vatex", "lsmdc"):  # Those two are made up, and smaller.
        assert test.standard_size == (clips or files, queries)
        assert test.lost == ()
    for split in ("train", "val"):
        assert (part := open_split(source, split)) is None or set(part.files[0].to_pylist()).isdisjoint(paths)


@pytest.mark.parametrize("column", [{"caption_column": "desc"}, {"video_column": "vid_name"}])
def test_a_benchmarks_file_with_a_named_column_is_a_table(column):
    Path("tvr_val_release.jsonl").write_text("{}")
    assert kind_of(Source(path="tvr_val_release.jsonl")) == "tvr"
    assert kind_of(Source(path="tvr_val_release.jsonl", **column)) == "table"
