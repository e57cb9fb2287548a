"""Finding cuts, and moments that end at them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.inference.moments import moments_in_video, window_bounds
from freezeframe.media.cuts import cuts_in_video
from freezeframe.media.reading import Reader
from tests import blocks, videos

SCENES = {"red": 73, "green": 91, "blue": 66, "yellow": 110}  # In frames, of which a second has ten.


def panning(seed, count, speed=1):
    scenery = np.random.default_rng(seed).integers(256, size=(4, 400, 3), dtype=np.uint8).repeat(12, 0).repeat(12, 1)
    return [scenery[:, speed * number :][:, :96].copy() for number in range(count)]


def cuts_of(frames):
    path = str(videos.write(Path("video.mp4"), frames))
    return cuts_in_video(Reader(), path, len(frames) / 10).tolist()


@pytest.mark.parametrize("speed", [0, 1, 3])
def test_a_cut_is_found_to_the_frame(speed):
    assert cuts_of(panning(0, 23, speed) + panning(1, 18, speed) + panning(2, 30, speed)) == pytest.approx([2.3, 4.1])


def test_a_fast_pan_a_flash_and_animation_on_threes_are_no_cuts():
    still, flash = panning(0, 25, 0), np.full((48, 96, 3), 255, np.uint8)
    assert cuts_of(panning(0, 60, speed=12)) == []
    assert cuts_of([*still, flash, *still]) == []
    assert cuts_of([frame for frame in panning(0, 20, speed=12) for _ in range(3)]) == []


@given(
    scores=st.lists(st.integers(0, 9), min_size=1, max_size=30),
    cuts=st.sets(st.integers(1, 120)),
    stride=st.sampled_from([0.5, 2, 4]),
)
def test_moments_at_cuts_keep_their_peak_and_never_overlap(scores, cuts, stride):
    duration = 4 + stride * (len(scores) - 1)
    times = np.array(sorted(cut / 2 for cut in cuts if cut / 2 < duration))
    moments = moments_in_video(window_bounds(duration, 4, stride), np.array(scores, float), times)
    assert all(0 <= moment.start <= moment.best < moment.end <= duration for moment in moments)
    spans = sorted((moment.start, moment.end) for moment in moments)
    assert all(before[1] <= after[0] for before, after in zip(spans, spans[1:]))


def test_a_search_and_a_score_give_the_very_scene(block_settings):
    model, frames = block_settings["model.init"], []
    for colour, count in SCENES.items():
        frames += [np.full((blocks.SIDE, blocks.SIDE, 3), blocks.COLOURS[colour], np.uint8)] * count
    Path("library").mkdir()
    videos.write(Path("library/joined.mp4"), frames)
    freezeframe.make_index(model, "library", "index")
    cuts = {cut for own in pq.read_table("index/windows")["cuts"].to_pylist() for cut in own}
    assert sorted(cuts) == pytest.approx([7.3, 16.4, 23.0])

    def place():
        (hit,) = freezeframe.open_index("index").search("take blue away", 1)
        return hit["start"], hit["end"]

    assert place() == (16.4, 23.0)
    shutil.rmtree("index/lookup")
    assert place() == (16.4, 23.0)
    header = ["video", "caption", "start", "end"]
    table = videos.write_table(Path("moments.csv"), [("library/joined.mp4", "take blue away", 16.4, 23)], header)
    assert freezeframe.evaluate(model, table, ["data.queries=moment"])["moments"]["mAP"] == 100


@pytest.mark.parametrize(
    ("scores", "cut", "end", "time"), [([1] * 3 + [0] * 6, 1.4, 1, 0), ([0] * 6 + [1] * 3, 18.6, 2, 20)]
)
def test_a_moment_that_reaches_an_end_of_its_file_stays_there(scores, cut, end, time):
    assert moments_in_video(window_bounds(20, 4, 2), np.array(scores, float), np.array([cut]))[0][end] == time
