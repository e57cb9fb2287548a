"""Training on subtitles and transcripts."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.core.clips import ClipRef
from freezeframe.core.cues import Cue
from freezeframe.core.errors import DataError
from freezeframe.datasets.opening import open_for_scoring
from freezeframe.datasets.settings import Source
from freezeframe.datasets.sources.narrated import segments_of
from freezeframe.media.subtitles import read_subtitle_file
from freezeframe.search.manifest import IndexManifest
from freezeframe.storage.shards import ShardWriter
from tests import blocks, tiny, videos

COLOURS = list(blocks.COLOURS)


def test_cues_become_sentences_of_a_useful_length():
    cues = [
        (1, 2, "So."),
        (2, 5.5, ">> CHEF: First (sighs) we chop"),
        (5.5, 7, "the onions. [laughs]"),
        (7, 8, "- Then fry them"),
        (20, 24, "♪ la la ♪ （音楽）"),  # noqa: RUF001
        (25, 26, "[Music]"),
        (29, 33, "Done"),
        (31, 32, "This lies past the end"),
    ]
    assert segments_of([Cue(*cue) for cue in cues], 30) == [
        (1, 7, "So. First we chop the onions."),
        (5.5, 9.5, "Then fry them"),
        (26, 30, "Done"),
    ]


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 49), st.sampled_from(["a b", "c.", "d " * 90]))))
def test_every_word_is_in_one_segment_within_the_video(cues):
    cues = sorted(Cue(start, start + length, text) for start, length, text in cues)
    segments = segments_of(cues, 100)
    assert " ".join(one.text for one in segments).split() == " ".join(one.text for one in cues).split()
    assert all(0 <= start < end <= 100 for start, end, _ in segments)
    assert all(3.99 < end - start < 15.01 for start, end, _ in segments)
    assert all(len(text.split()) <= 40 for _, _, text in segments)


@pytest.fixture(scope="module")
def narrated(tmp_path_factory):
    """Six videos show each colour for 5 s. It is named in all but the last scene, in which another is."""
    folder = tmp_path_factory.mktemp("narrated")
    for number in range(6):
        shown = np.roll(COLOURS, number).tolist()
        pictures = [np.full((32, 32, 3), blocks.COLOURS[colour], np.uint8) for colour in shown]
        frames = [picture // 2 + 10 * number for picture in pictures for _ in range(50)]
        videos.write(folder / f"{number}.mp4", frames)
        said = [*shown[:3], shown[1]]
        videos.write_subtitles(
            folder / f"{number}.srt", [(5 * n, 5 * n + 5, f"take {c} away.") for n, c in enumerate(said)]
        )
    videos.write(folder / "silent.mp4", 5)
    return folder


def rows_of(data):
    catalogue = open_for_scoring(Source(path=str(data)), 0)
    return sorted(zip(catalogue.paths.take(catalogue.video_of_caption).to_pylist(), catalogue.captions.to_pylist()))


def settings(narrated, block_settings):
    model = {"model.init": block_settings["model.init"], "model.num_frames": 2}
    data = {"data.train": str(narrated), "data.holdout": 2, "data.relatedness": 0.7, "data.workers": 0}
    return {**model, **data, "backend": "cpu", "threads": 1, "train.batch_size": 4, "train.epochs": 2, "output": "run"}


def test_a_run_leaves_out_unrelated_segments_and_says_what_its_captions_are(narrated, block_settings, monkeypatch):
    results = freezeframe.train({}, settings(narrated, block_settings))
    rows = pq.read_table("run/splits.parquet").to_pylist()
    starts = {
        split: [ClipRef.from_key(row["video"]).start for row in rows if row["split"] == split]
        for split in ("train", "val")
    }
    assert sorted(starts["train"]) == sorted([0, 5, 10] * 4)
    assert sorted(starts["val"]) == sorted([0, 5, 10, 15] * 2)  # A model must not choose what it is scored on.
    assert (results["run"]["model_labelled"], results["protocol"]["model_labelled"]) == (12, True)

    monkeypatch.setattr("freezeframe.training.splitting.unrelated_segments", None)
    longer = {**settings(narrated, block_settings), "train.epochs": 3}
    assert freezeframe.train({}, longer, resume=True)["run"]["model_labelled"] == 12
    freezeframe.export("run", "onnx", "exported")
    assert "| Model-labelled captions | 12," in Path("exported/README.md").read_text()


def test_peoples_captions_are_never_left_out(narrated, block_settings, clips):
    freezeframe.train({}, {**settings(narrated, block_settings), "data.train": [str(narrated), str(clips)]})
    trained = {Path(row["video"]) for row in pq.read_table("run/splits.parquet").to_pylist()}
    assert len({path for path in trained if path.parent == clips.parent}) == 24


@pytest.mark.long
def test_two_ranks_leave_out_the_same(narrated, block_settings):
    overrides = [f"{key}={value}" for key, value in settings(narrated, block_settings).items()]
    Path("empty.yaml").write_text("seed: 0")
    tiny.torchrun("train", "empty.yaml", *overrides)
    assert pq.read_table("run/splits.parquet")["split"].to_pylist().count("train") == 12


def test_an_index_gives_its_subtitles_and_its_transcripts(narrated, trained):
    library = Path(shutil.copytree(narrated, "library")).absolute()
    freezeframe.make_index(trained, library, "index")
    assert rows_of("index") == rows_of(library)

    with closing(ShardWriter(Path("index/speech"), by_row=False)) as writer:
        for key in ("0.mp4", "silent.mp4"):
            writer.add(key, "digest", {"start": 0.0, "end": 0.4, "text": "heard", "track": 0})
    manifest = IndexManifest.read(Path("index"))
    manifest.signals.append("speech")
    manifest.write(Path("index"))
    assert rows_of("index") == [*rows_of(library), (f"{library}/silent.mp4#t=0,0.5", "heard")]

    videos.write(library / "silent.mp4", 7)
    assert rows_of("index") == rows_of(library)


def test_a_faulty_file_is_named_and_no_words_are_an_error(narrated, capsys):
    library = Path(shutil.copytree(narrated, "library"))
    (library / "0.srt").write_text("no times")
    assert len(rows_of(library)) == 20
    assert "0.srt" in capsys.readouterr().err
    for file in library.glob("*.srt"):
        videos.write_subtitles(file, [(0, 2, "[Music]")])
    with pytest.raises(DataError, match="has subtitles or a transcript"):
        rows_of(library)


def test_whispers_plain_transcripts_are_not_taken_for_captions(narrated):
    library = Path(shutil.copytree(narrated, "library"))
    expected = rows_of(library)
    for file in library.glob("*.srt"):
        file.with_suffix(".txt").write_text("\n".join(cue.text for cue in read_subtitle_file(str(file))))
    assert rows_of(library) == expected
    for file in library.glob("*.txt"):
        file.write_text("a colour")
    assert {caption for _, caption in rows_of(library)} == {"a colour"}
