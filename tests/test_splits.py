"""Which videos and captions a run gets, whatever stores, other runs or renamed folders come between."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.core.errors import DataError, StorageError, TrainingError
from freezeframe.core.fingerprints import content_fingerprints
from freezeframe.core.paths import distinct_names
from freezeframe.core.records import with_checksum
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.content import merge_copies
from freezeframe.datasets.opening import open_for_scoring, open_split
from freezeframe.preprocess.store_builder import StoreBuilder
from freezeframe.runs.history import history_of
from freezeframe.training import splitting
from tests import tiny, videos
from tests.tiny import assert_same, last_weights, train

RUN = Path("run")
SMALL_STORE = {"preprocess.extractors.frames": {"count": 2, "short_side": 16}}


def recorded(run):
    rows = pq.read_table(Path(run, "splits.parquet")).to_pylist()
    return [(Path(row["video"]).name, row["caption"], row["split"]) for row in rows]


def two_sets(table, with_val):
    """Two tables over the clips. With `with_val`, the first has a validation split of its own."""
    rows = [(f"clip{n:02d}.mp4", f"clip n{n}", "val" if with_val and n < 3 else "train") for n in range(24)]
    header = ("video", "caption", "split")
    parts = {"x.csv": rows[:12], "y.csv": rows[12:]}
    return [str(videos.write_table(table.with_name(name), part, header)) for name, part in parts.items()]


@pytest.mark.parametrize("with_val", [True, False])
def test_a_store_never_changes_a_split(table, with_val):
    settings = {"data.train": two_sets(table, with_val), "data.holdout": 2, "train.max_steps": 1}
    train(table, "files", settings)
    train(table, "stored", {**settings, **SMALL_STORE, "data.store": "store"})
    train(table, "from-store", {**settings, "data.train": "store"})
    assert recorded("files") == recorded("stored") == recorded("from-store")
    assert [split for *_, split in recorded("files")].count("val") == (5 if with_val else 4)


def test_captions_per_clip_keeps_the_first_ones_and_spares_the_validation_set(table):
    def rows(rounds, clips):
        return [(f"clip{n:02d}.mp4", f"clip n{n} take {take}") for take in rounds for n in clips]

    videos.write_table(table, rows(range(3), range(20)))
    val = videos.write_table(table.with_name("val.csv"), rows(range(3), range(20, 24)))
    settings = {"data.val": str(val), "data.captions_per_clip": 2, "train.max_steps": 1}
    train(table, RUN, {**settings, **SMALL_STORE, "data.store": "store"})
    kept = {split: [row[:2] for row in recorded(RUN) if row[2] == split] for split in ("train", "val")}
    assert kept == {"train": rows(range(2), range(20)), "val": rows(range(3), range(20, 24))}
    with pytest.raises(StorageError, match="would take captions out of the store"):
        train(table, "fewer", {**settings, **SMALL_STORE, "data.store": "store", "data.captions_per_clip": 1})


def test_a_run_keeps_its_own_captions_when_another_fills_its_store(table, monkeypatch):
    rows = [(f"clip{n:02d}.mp4", f"clip n{n}", f"Film Nummer {n}") for n in range(24)]
    videos.write_table(table, rows, ("video", "en", "de"))
    settings = {**SMALL_STORE, "data.store": "auto", "data.caption_column": "en"}
    train(table, "alone", settings)
    real = StoreBuilder.run

    def fill_then_run_another(*given, **options):
        filled = real(*given, **options)
        monkeypatch.setattr(StoreBuilder, "run", real)
        train(table, "other", {**settings, "data.caption_column": "de", "data.subsample": 12})
        return filled

    monkeypatch.setattr(StoreBuilder, "run", fill_then_run_another)
    train(table, RUN, settings)
    assert recorded(RUN) == recorded("alone") != recorded("other")
    assert_same(last_weights(RUN), last_weights(Path("alone")))


@pytest.mark.parametrize("added", ["/data/extra/7.mp4", "/elsewhere/7.mp4"])
def test_a_duplicate_file_name_hardly_changes_a_subsample(added):
    def drawn(paths):
        catalogue = Catalogue.from_rows("t", paths, paths)
        return set(catalogue.select(catalogue.draw(20, "subsample", 0)).paths.to_pylist())

    paths = [f"/data/{number % 3}/{number}.mp4" for number in range(200)]
    assert len(drawn(paths) - drawn([*paths, added])) <= 2


@given(paths=st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map("/".join), min_size=1, unique=True))
def test_distinct_names_tell_all_paths_apart_wherever_they_lie(paths):
    names = distinct_names([f"/one/{path}" for path in paths])
    assert len(set(names)) == len(paths)
    assert all(map(str.endswith, paths, names))
    assert names == distinct_names([f"/quite/another/{path}" for path in paths])


def train_as(version, monkeypatch, *arguments):
    """Begins a run with the hold-out and the default flips of an earlier format version."""
    with monkeypatch.context() as patch:
        patch.setattr("freezeframe.training.run.SPLIT_VERSION", version)
        patch.setattr("freezeframe.training.run.open_run_data", lambda job, *_: splitting._split_by_names(job, version))
        table, output, settings = arguments
        train(table, output, {**settings, "data.augment.flip": True})


@pytest.mark.parametrize(("version", "stored"), [(1, False), (1, True), (2, False)])
def test_a_released_run_resumes_on_the_split_that_it_began_with(table, monkeypatch, version, stored):
    (table.parent / "more").mkdir()
    videos.write(table.parent / "more/clip00.mp4", 3)
    for number in range(1, 24):
        table.with_name(f"clip{number:02d}.mp4").rename(table.parent / f"more/clip{number:02d}.mp4")
    table.write_text(table.read_text().replace("\nclip", "\nmore/clip") + "clip00.mp4,a namesake\n")
    other = videos.write_table(table.with_name("other.csv"), [(f"{n}.mp4", f"number {n}") for n in range(8)])
    for number in range(8):
        videos.write(table.with_name(f"{number}.mp4"), number + 4)
    settings = {"data.train": [str(table), str(other)], "seed": 3}
    settings.update({**SMALL_STORE, "data.store": "store"} if stored else {})
    train_as(version, monkeypatch, table, "whole", settings)
    train_as(version, monkeypatch, table, RUN, {**settings, "train.max_steps": 2})
    state_file = RUN / "checkpoints/step-00000002/state.json"
    state = json.loads(state_file.read_text())
    if version == 1:
        del state["identity"]["version of the split rules"]
    state_file.write_text(json.dumps(with_checksum({**state, "format_version": version})))
    (RUN / "splits.parquet").unlink()  # The rules alone must find them.
    train(table, RUN, settings, resume=True)
    train(table, "new", {**settings, "train.max_steps": 1})
    assert recorded(RUN) == recorded("whole") != recorded("new")
    assert_same(last_weights(RUN), last_weights(Path("whole")))


@pytest.mark.parametrize("now", ["video,caption\nclip00.mp4,a\nclip01.mp4,b\n", "no,columns\nof,use\n"])
def test_a_released_run_whose_table_reads_differently_resumes_from_its_record(table, monkeypatch, capsys, now):
    train_as(2, monkeypatch, table, "whole", {})
    train_as(2, monkeypatch, table, RUN, {"train.max_steps": 2})
    table.write_text(now)
    train(table, RUN, resume=True)
    assert "goes on with those in its splits.parquet" in capsys.readouterr().err
    assert recorded(RUN) == recorded("whole")
    assert_same(last_weights(RUN), last_weights(Path("whole")))


def count_trained_on(table):
    return freezeframe.evaluate(RUN, table)["protocol"]["videos_trained_on"]


@pytest.mark.parametrize("make", [os.symlink, os.link, shutil.copyfile])
def test_training_videos_are_known_under_other_names(table, capsys, make):
    Path("test").mkdir()
    for number in range(24):
        make(table.with_name(f"clip{number:02d}.mp4"), f"test/{number}.mp4")
    test = videos.write_table(Path("test/t.csv"), [(f"{number}.mp4", f"other {number}") for number in range(24)])
    results = train(table, RUN, {"data.test": str(test), "data.allow_overlap": True, "train.max_steps": 1})
    assert results["protocol"]["videos_trained_on"] == count_trained_on(test) == 20
    assert "20 of the 24 videos" in capsys.readouterr().err


def as_version(version, run):
    """Rewrites a run's record of its clips."""
    record = pq.read_table(run / "splits.parquet").drop(["probe"]).replace_schema_metadata({})
    if version == 2:
        record = record.append_column("fingerprint", [content_fingerprints(record["video"].to_pylist())])
    pq.write_table(record, run / "splits.parquet")
    (run / "inherited.parquet").unlink(missing_ok=True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_training_videos_are_known_after_their_folder_is_renamed(table, version):
    train(table, RUN, {"train.max_steps": 1})
    if version < 3:
        as_version(version, RUN)
    moved = table.parent.rename("moved")
    assert count_trained_on(moved / table.name) == 20
    assert freezeframe.evaluate(RUN / "checkpoints/step-00000001", moved)["protocol"]["videos_trained_on"] == 20


def rows_of(table, name, numbers):
    return videos.write_table(table.with_name(name), [(f"clip{n:02d}.mp4", f"clip n{n}") for n in numbers])


@pytest.mark.parametrize("version", [2, 3])
def test_the_count_follows_the_starting_model(table, version):
    short = {"data.holdout": 0, "train.max_steps": 1}
    train(rows_of(table, "a.csv", range(5)), "a", short)
    train(rows_of(table, "b.csv", range(5, 11)), "b", {**short, "model.init": "a/model"})
    train(rows_of(table, "c.csv", range(11, 18)), RUN, {**short, "model.init": "b/checkpoints/step-00000001"})
    if version == 2:
        for run in ("a", "b", RUN):
            as_version(2, Path(run))
    else:  # The run has its own copy of their history.
        train(rows_of(table, "a.csv", range(20, 24)), "a", short, overwrite=True)
    assert history_of(RUN).clips_in(merge_copies(open_for_scoring(Source(path=str(table)), 0))).sum() == 18


@pytest.mark.parametrize(("make", "count"), [(os.symlink, 4), (shutil.copytree, None)])
def test_a_linked_starting_model_keeps_its_history_and_a_copied_one_gives_no_count(table, make, count):
    train(table, "all", {"data.holdout": 0, "train.max_steps": 1})
    make(Path("all/model").absolute(), "best")
    assert train(table, RUN, {"model.init": "best", "train.max_steps": 1})["protocol"].get("videos_trained_on") == count


def test_a_runs_record_gives_the_data_as_the_run_had_it(table):
    header = ("video", "caption", "negative", "group")
    rows = [(f"clip{n:02d}.mp4", f"clip n{n // 2}", "wrong", f"g{n // 4}") for n in range(24)]
    videos.write_table(table, [*rows, ("gone.mp4", "", "", "")], header)
    results = train(table, RUN, {"data.queries": "distinct", "train.max_steps": 1})
    again = freezeframe.evaluate(RUN, RUN / "splits.parquet")
    assert (again["queries"], again["t2v"]) == (2, results["t2v"])
    trained = open_split(Source(path="run/splits.parquet"), "train")
    assert set(trained.negatives.to_pylist()) == {"wrong"}
    assert len(trained.groups.unique()) == 5
    assert trained.lost
    with pytest.raises(TrainingError, match="its data"):
        train(RUN / "splits.parquet", RUN, overwrite=True)
    first, second = (Path(path) for path in open_split(Source(path="run/splits.parquet"), "val").paths.to_pylist()[:2])
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)
    with pytest.raises(DataError, match=r"2 file.* have other content"):
        freezeframe.evaluate(RUN, RUN / "splits.parquet")


def test_runs_on_other_training_data_are_not_seeds(table):
    test = str(rows_of(table, "test.csv", range(20, 24)))
    for seed, count in enumerate([8, 8, 16]):
        settings = {"seed": seed, "data.test": test, "data.holdout": 0, "train.max_steps": 1}
        train(rows_of(table, "t.csv", range(count)), f"run{seed}", settings)
    assert freezeframe.compare(["run0", "run1", "run2"])["rows"] == ["run*", "run2"]


def test_a_released_run_keeps_its_hard_negatives_though_its_table_now_seems_to_have_times(table, monkeypatch):
    def write(last_column):
        rows = [(f"clip{n:02d}.mp4", f"clip n{n}", "wrong", "10:15") for n in range(24)]
        videos.write_table(table, rows, ("video", "caption", "negative", last_column))

    write("upload")
    train_as(2, monkeypatch, table, "whole", {})
    train_as(2, monkeypatch, table, RUN, {"train.max_steps": 2})
    write("time")
    train(table, RUN, resume=True)
    assert_same(last_weights(RUN), last_weights(Path("whole")))


@pytest.mark.parametrize("change", [{"seed": 1}, {"data.split_seed": 1}])
def test_a_run_validates_on_nothing_that_its_starting_model_knows(table, change):
    train(table, "first", {"train.max_steps": 1})
    results = train(table, RUN, {**change, "model.init": "first", "train.max_steps": 1})
    assert recorded(RUN) == recorded("first")
    assert results["protocol"]["videos_trained_on"] == 0


def test_other_videos_of_the_same_names_are_not_counted(table):
    train(table, RUN, {"train.max_steps": 1})
    Path("other").mkdir()
    for number in range(24):
        videos.write(Path(f"other/clip{number:02d}.mp4"), number + 1)
    assert count_trained_on(shutil.copy(table, "other")) == 0


@pytest.mark.parametrize("recorded_as_typed", [False, True])
def test_a_run_resumes_from_another_folder_into_the_same_store(table, siglip, monkeypatch, tmp_path, recorded_as_typed):
    shutil.copytree(siglip, "siglip")
    settings = {"model.init": "siglip", "data.train": "clips/captions.csv", "data.store": "store", "output": "run"}
    freezeframe.train("finetune-cached", {**settings, "train.batch_size": 4, "train.max_steps": 1})
    config = RUN / "config.yaml"
    if recorded_as_typed:  # As version 1 did.
        config.write_text(config.read_text().replace(str(tmp_path / "store"), "store"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert freezeframe.train("../run", ["train.max_steps=2"], resume=True)["run"]["steps"] == 2
    assert not list(Path().iterdir())
    assert list(tiny.history(tmp_path / RUN, "loss")) == [1, 2]
