"""`eval` of an index: its fused searches, and each signal's part."""

import json
from pathlib import Path

import numpy as np
import pytest

import freezeframe
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.search.scoring import _outcome
from tests import blocks, videos

SAID = {"red": "bronze kettles", "green": "velvet trombones", "blue": "marble zeppelins"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, block_settings):
    """A video of each colour, in which something else is said from 2 s to 4 s; and an index of them."""
    folder = tmp_path_factory.mktemp("scored")
    (folder / "videos").mkdir()
    for colour, words in SAID.items():
        videos.write(folder / f"videos/{colour}.mp4", [np.full((32, 32, 3), blocks.COLOURS[colour], np.uint8)] * 60)
        videos.write_subtitles(folder / f"videos/{colour}.srt", [(2, 4, words)])
    freezeframe.make_index(block_settings["model.init"], folder / "videos", folder / "index")
    rows = [{"vid_name": name, "desc": f"take {name} away", "ts": [0, 6], "type": "v"} for name in SAID]
    rows += [{"vid_name": name, "desc": f'"{words}"', "ts": [2, 5], "type": "t"} for name, words in SAID.items()]
    lines = (json.dumps({**row, "desc_id": number}) for number, row in enumerate(rows))
    (folder / "tvr_val_release.jsonl").write_text("\n".join(lines))
    return folder


def test_each_signal_finds_its_own_half_of_tvr(folder, run):
    status, printed, _ = run("eval", folder / "index", folder, "--json", "scores.json")
    results = json.loads(Path("scores.json").read_text())
    assert status == 0
    assert results["t2v"]["R1"] == 100
    assert (results["corpus_moments"]["R1@0.5"], results["corpus_moments"]["R1@0.7"]) == (100, 50)
    assert {signal: own["share"] for signal, own in results["signals"].items()} == {"vision": 50, "subtitles": 50}
    # The other half have no hit, so the three videos tie; or they are all one unknown word to the model.
    assert [own["t2v"]["R1"] for own in results["signals"].values()] == pytest.approx([200 / 3] * 2)
    assert {group: own["queries"] for group, own in results["groups"].items()} == {"t": 3, "v": 3}
    assert "NOT the standard" in printed
    assert ["subtitles", "66.7", "100.0", "100.0", "50.0", "50.0", "0.0", "50.0"] in map(
        str.split, printed.splitlines()
    )
    (compared,) = freezeframe.compare(["scores.json", folder / "index"], folder, labels=["a", "b"])["datasets"]
    assert compared["scores"]["b"]["corpus_moments/R1@0.7"]["mean"] == 50


def test_only_the_datas_videos_are_searched_and_none_may_be_missing(folder):
    rows = [(str(folder / "videos/red.mp4"), '"velvet trombones" take red away')]
    assert freezeframe.evaluate(folder / "index", videos.write_table(Path("a.csv"), rows))["t2v"]["R1"] == 100
    table = videos.write_table(Path("b.csv"), [*rows, (str(videos.write(Path("new.mp4").absolute(), 5)), "new")])
    with pytest.raises(DataError, match=r"new\.mp4.*not in the index"):
        freezeframe.evaluate(folder / "index", table)
    for section in ("eval", "data"):
        assert len(freezeframe.evaluate(folder / "index", table, [f"{section}.max_skipped=0.5"])["skipped"]) == 1


@pytest.mark.parametrize("setting", ["index.window=2", "eval.rescore=bank", "model.num_frames=2"])
def test_a_setting_that_an_index_has_fixed_is_refused(folder, setting):
    with pytest.raises(ConfigError, match=f"{setting.partition('=')[0]} would have no effect"):
        freezeframe.evaluate(folder / "index", folder, [setting])


def test_hits_with_equal_scores_tie():
    hits = [{"id": file, "start": 0, "end": 2, "score": 1.0, "signals": ["subtitles"]} for file in "ab"]
    for right in "ab":
        outcome = _outcome(hits, {right: np.array([[0.0, 2.0]])}, {"a": 0, "b": 1, "c": 2})
        assert (outcome.files.hits(1)[0], outcome.moments["R1@0.7"], outcome.moments["R5@0.7"]) == (0.5, 0.5, 1)


def test_a_segment_beyond_its_video_is_refused(folder):
    row = (str(folder / "videos/red.mp4"), "take red away")
    table = videos.write_table(Path("a.csv"), [(*row, 0, 2), (*row, 100, 110)], ["video", "caption", "start", "end"])
    with pytest.raises(DataError, match="t=100,110"):
        freezeframe.evaluate(folder / "index", table)
