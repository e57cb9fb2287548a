"""Filling stores."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import freezeframe
from freezeframe import make_stores
from freezeframe.config.loading import load_config
from freezeframe.core.errors import ConfigError, DataError, StorageError
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_split
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader
from freezeframe.models.layers import l2_normalize
from freezeframe.preprocess import Extractor, Settings, make_extractor, register_extractor
from freezeframe.preprocess.extractors import extractors
from freezeframe.storage import shards
from tests import pretrained, tiny, videos
from tests.tiny import assert_same

STORE = Path("store")
SMALL = {"count": 6, "short_side": 32}


def fill(table, changes=(), out=STORE):
    return make_stores(tiny.config(table, "run"), out, {"preprocess.extractors.frames": SMALL, **dict(changes)})


def counts(report):
    return tuple(report[key] for key in ("kept", "read", "written", "rejected"))


def rows_of(store):
    return sorted(pq.read_table(store / "train/frames").to_pylist(), key=lambda row: row["key"])


def test_stored_frames_are_the_files_own(tmp_path):
    path = videos.write(tmp_path / "a.mp4", 60)
    fill(videos.write_table(tmp_path / "t.csv", [("a.mp4", "x")]), {"preprocess.extractors.frames": {"count": 12}})
    store, middles = open_split(Source(path="store"), "train").source(0), uniform_positions(4)[0]
    assert videos.numbers_in(store.read(str(path), middles)) == videos.numbers_in(Reader().read(str(path), middles))
    assert videos.numbers_in(store.read(str(path), [0.0, 0.1, 0.999])) == [2, 7, 57]


def test_train_eval_and_check_need_only_the_store(table):
    fill(table, {"data.val": str(table)})
    shutil.rmtree(table.parent)
    results = tiny.train(STORE, "run", {"data.workers": 1, "data.allow_overlap": True})
    assert results["videos"] == 24
    assert results["protocol"]["reader"] == "a store's frames, 6 a clip"
    assert freezeframe.evaluate("run", STORE / "val")["t2v"] == results["t2v"]
    assert "data:image/webp" in Path("run/report.html").read_text()
    check = subprocess.run([sys.executable, "-m", "freezeframe", "check", "store"], capture_output=True, text=True)
    assert "24 readable videos" in check.stdout


def test_only_new_and_changed_files_are_read(table):
    assert counts(fill(table)) == (0, 24, 24, 0)
    assert counts(fill(table)) == (24, 0, 0, 0)
    videos.write(table.with_name("clip03.mp4"), 9)
    videos.write(table.with_name("new.mp4"), 9)
    table.write_text(table.read_text() + "new.mp4,a new one\nclip00.mp4,a third caption\n")
    assert counts(fill(table)) == (23, 2, 2, 0)
    fill(table, out=Path("fresh"))
    replaced, *current = rows_of(STORE)
    assert replaced["key"] == ""
    assert current == rows_of(Path("fresh"))
    assert len(open_split(Source(path="store"), "train").captions) == 50


def test_moved_files_keep_their_rows(table, tmp_path):
    fill(table)
    moved = table.parent.rename(tmp_path / "moved") / table.name
    assert counts(fill(moved)) == (24, 0, 0, 0)
    fill(moved, out=Path("fresh"))
    assert rows_of(STORE) == rows_of(Path("fresh"))


def test_a_folder_keeps_to_one_data_set(table, tmp_path):
    fill(table, {"data.val": str(table)})
    fill(table)
    assert open_split(Source(path="store"), "val") is None
    videos.write(tmp_path / "other.mp4", 3)
    with pytest.raises(StorageError, match="holds other videos"):
        fill(videos.write_table(tmp_path / "t.csv", [("other.mp4", "x")]))
    with pytest.raises(StorageError, match="is a store itself"):
        fill(table, out=STORE / "train")
    with pytest.raises(DataError, match="of each clip, not 7"):
        fill(STORE, {"preprocess.extractors.frames.count": 7}, Path("again"))


def test_rejected_clips_keep_their_reason_and_are_tried_again(table, trained):
    table.with_name("clip03.mp4").write_text("<html>")
    report = fill(table)
    (rejected,) = report["stores"]["train"]["tables"]["frames"]["rejected"]
    assert counts(report) == (0, 24, 23, 1)
    assert "web page" in rejected["reason"]
    assert freezeframe.evaluate(trained, STORE, {"eval.max_skipped": 1})["skipped"] == [rejected]
    with pytest.raises(DataError, match="clip03"):
        fill(table, {"data.strict": True})
    videos.write(table.with_name("clip03.mp4"), 9)
    assert counts(fill(table)) == (23, 1, 1, 0)
    assert freezeframe.evaluate(trained, STORE)["videos"] == 24


def test_other_settings_are_refused_with_the_difference(table, trained):
    fill(table)
    with pytest.raises(StorageError, match="short_side 32, not 64"):
        fill(table, {"preprocess.extractors.frames": {**SMALL, "short_side": 64}})
    with pytest.raises(DataError, match="32 pixels, and 48 are needed"):
        freezeframe.evaluate(trained, STORE, ["model.image_size=48"])
    with pytest.raises(DataError, match=r"6 frame\(s\) of each clip, not 8"):
        freezeframe.evaluate(trained, STORE, ["eval.offsets=4"])
    (STORE / "train/store.json").unlink()
    with pytest.raises(StorageError, match="is not a store"):
        fill(table)


def test_a_damaged_shard_is_made_again(table):
    fill(table)
    before = rows_of(STORE)
    shards.shards_in(STORE / "train/frames")[0].write_bytes(b"half")
    assert counts(fill(table)) == (0, 24, 24, 0)
    assert rows_of(STORE) == before


def test_a_full_disk_loses_nothing(table, trained, monkeypatch):
    fill(table, {"data.subsample": 10})

    def full(descriptor):
        if "part-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(os, "fsync", full)
        fill(table)
    assert freezeframe.evaluate(trained, STORE)["videos"] == 10
    assert counts(fill(table)) == (10, 14, 14, 0)


SLOWLY = """
import sys, time
from freezeframe.cli import main
from freezeframe.storage import shards
shards.SHARD_ROWS, write = 2, shards.pq.ParquetWriter.write_table
def write_slowly(*arguments, **options):
    print("writing", flush=True)
    time.sleep(0.03)
    write(*arguments, **options)
shards.pq.ParquetWriter.write_table = write_slowly
main(sys.argv[1:])
"""


def job_file(table):
    config = {**tiny.config(table, "run"), "preprocess": {"extractors": {"frames": SMALL}}}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return "job.yaml"


@pytest.mark.long
def test_random_kills_give_the_same_rows_each_once(table, trained):
    command, rng = [sys.executable, "-c", SLOWLY, "preprocess", job_file(table), "--out", "store"], random.Random(0)
    for _ in range(3):
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
            assert process.stdout.readline()
            assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            os.killpg(process.pid, signal.SIGKILL)
    with pytest.raises(StorageError, match="not finished"):
        freezeframe.evaluate(trained, STORE)
    videos.write(table.with_name("new.mp4"), 9)
    table.write_text(table.read_text() + "new.mp4,a new one\n")
    assert fill(table)["kept"] >= 6
    fill(table, out=Path("fresh"))
    assert rows_of(STORE) == rows_of(Path("fresh"))
    assert not list(STORE.rglob("*.partial"))


def test_two_ranks_share_the_work(table):
    table.with_name("clip03.mp4").unlink()
    done = tiny.torchrun("preprocess", job_file(table), "--out", "store", "--json", "-")
    assert counts(json.loads(done.stdout)) == (0, 24, 23, 1)
    assert len(shards.shards_in(STORE / "train/frames")) == 2
    fill(table, out=Path("fresh"))
    assert rows_of(STORE) == rows_of(Path("fresh"))


@pytest.mark.parametrize("name", ["frames", "vision", "text", "audio"])
def test_a_config_round_trips_through_yaml(name):
    config = load_config({"preprocess": {"extractors": [name]}})
    Path("again.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert load_config("again.yaml").preprocess == config.preprocess
    assert config.preprocess.extractors[name]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("=[frams]", "Did you mean 'frames'"), (".frames.cuont=3", "Did you mean 'count'"), (".frames.count=0", "count")],
)
def test_a_mistaken_extractor(setting, message):
    with pytest.raises(ConfigError, match=message):
        load_config("demo", [f"preprocess.extractors{setting}"])


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_towers_extractors(clips, tmp_path, kind):
    pretrained.save(kind, tmp_path / kind)
    paths, model = sorted(clips.parent.glob("*.mp4"))[:3], freezeframe.load(kind)
    vision, text = make_extractor("vision", {"patches": True}, kind), make_extractor("text", {"tokens": True}, kind)
    assert vision.width == text.width == model.dim
    for extractor, items in ((vision, paths), (text, tiny.CAPTIONS)):
        for together, item in zip(extractor(items), items):
            assert_same(together, extractor(item), atol=1e-2, rtol=1e-3)
    row = vision(paths[0])
    assert row["patches"].shape == (4, 4 + (kind == "clip"), 32)
    assert text("a red ball")["tokens"].shape == (4, 32)
    assert_same(l2_normalize(torch.from_numpy(row["vectors"]).mean(0)), model.encode_video(paths[0])[0], atol=1e-5)
    assert_same(l2_normalize(torch.from_numpy(text("rain")["vector"])), model.encode_text("rain")[0], atol=1e-5)


def test_users_can_register_an_extractor(table, monkeypatch):
    monkeypatch.setattr(extractors, "_entries", dict(extractors.entries()))

    class Unit(Settings):
        scale: float = 1.0

    @register_extractor("length")
    class Length(Extractor):
        config_type, subject, width = Unit, "caption", 1

        def extract(self, items):
            return [{"length": np.array([len(item) * self.config.scale])} for item in items]

    fill(table, {"preprocess.extractors.length": {"scale": 2}})
    row = pq.read_table(STORE / "train/length").to_pylist()[0]
    assert row["length"] == [2 * len(row["key"])]
