"""An update of an index or a store notices every change, and loses nothing: neither its own rows nor a user's files."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import freezeframe
from freezeframe import make_index, make_stores, open_index
from freezeframe.core import fingerprints
from freezeframe.core.errors import DataError, MediaError, StorageError
from freezeframe.datasets import Source
from freezeframe.datasets.catalogue import LostPart
from freezeframe.datasets.opening import open_split
from freezeframe.preprocess import table_builder
from freezeframe.preprocess.store_builder import StoreBuilder
from freezeframe.storage import shards
from freezeframe.storage.listing import ListedFile
from freezeframe.storage.shards import RowId
from tests import tiny, videos
from tests.hub import serving
from tests.test_library import FRAMES, LIBRARY, OUT, Target, all_hits, update_index, write_clip, write_library
from tests.test_search import windows_of

LARGE = LIBRARY / "large.mp4"


@pytest.fixture(params=["index", "store"])
def target(request, trained):
    return Target(request.param, trained)


def embedded(report):
    return report["added" if "added" in report else "written"]


@pytest.fixture
def large_file():
    """A clip of over 4 MiB, most of it a box that players skip."""
    write_clip(LARGE, 1)
    with LARGE.open("ab") as file:
        file.write((5 << 20).to_bytes(4, "big") + b"free" + bytes((5 << 20) - 8))
    os.utime(LARGE, (1e9, 1e9))


def edit_between_samples(keep_time=False):
    before = fingerprints.content_fingerprint(LARGE)
    with LARGE.open("rb+") as file:
        file.seek(140 << 10)
        file.write(b"edited")
    if keep_time:
        os.utime(LARGE, (1e9, 1e9))
    assert fingerprints.content_fingerprint(LARGE) == before


def copy_without_times():
    return shutil.copytree(LIBRARY, Path("copy"), copy_function=shutil.copyfile)


@pytest.mark.parametrize("keep_time", [False, True])
def test_an_edit_that_keeps_a_large_files_fingerprint_is_noticed_and_a_copy_is_not(target, large_file, keep_time):
    target.update(OUT)
    edit_between_samples(keep_time)
    assert embedded(target.update(OUT)) == 1
    assert embedded(target.update(OUT, copy_without_times())) == 0


def test_large_files_that_differ_between_samples_do_not_share_rows(target, large_file):
    shutil.copy(LARGE, LIBRARY / "original.mp4")
    edit_between_samples()
    target.update(OUT)
    assert len(set(pq.read_table(OUT / target.table)["stamp"].to_pylist())) == 2


def test_a_digest_covers_every_frame_of_a_folder():
    Path("frames").mkdir()
    for number in range(70):
        Path(f"frames/{number:02d}.jpg").write_text("same")
    before = fingerprints.content_digest("frames")
    Path("frames/01.jpg").write_text("else")
    assert fingerprints.content_digest("frames") != before


def test_a_hit_is_not_saved_from_a_large_file_that_was_edited_since(trained, large_file):
    update_index(trained, OUT)
    index = open_index(OUT)
    (hit,) = index.search("clip")
    edit_between_samples()
    with pytest.raises(MediaError, match="changed since it was indexed"):
        index.save_clip(hit, "saved")
    update_index(trained, OUT)
    assert open_index(OUT).search("clip")[0]["version"] != hit["version"]


def test_a_large_file_is_found_in_an_index_that_has_lost_its_listing(trained, large_file):
    update_index(trained, OUT)
    (OUT / "files.parquet").unlink()
    assert len(open_index(OUT).search("clip")) == 1


@pytest.mark.parametrize(("change", "expected"), [("none", 0), ("copied", 0), ("edited", 1)])
def test_version_2_rows_of_a_large_file_stay_unless_it_was_written_to(target, large_file, change, expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("freezeframe.core.clips.content_digest", fingerprints.content_fingerprint)
        target.update(OUT)
    (listing,) = OUT.rglob("files.parquet")
    pq.write_table(pq.read_table(listing).drop_columns(["digest", "edited"]), listing)
    library = copy_without_times() if change == "copied" else LIBRARY
    if change == "edited":
        edit_between_samples()
    assert embedded(target.update(OUT, library)) == expected
    assert pq.read_table(OUT / target.table)["stamp"].to_pylist() == [fingerprints.content_digest(LARGE)]


@pytest.mark.parametrize(
    ("readable", "settings"), [(0, {}), (1, {"data.max_skipped": 0.5}), (3, {"data.strict": True})]
)
def test_an_overwrite_that_fails_leaves_the_old_index(trained, siglip, readable, settings):
    write_library(LIBRARY, [1, 2])
    update_index(trained, OUT)
    before = all_hits(OUT)
    write_library(Path("other"), [4, 5, 7, 8])
    for number in range(readable, 4):
        Path(f"other/{number}.mp4").write_text(f"<html>{number}")
    with pytest.raises(DataError):
        make_index(siglip, "other", OUT, settings, overwrite=True)
    assert all_hits(OUT) == before
    assert update_index(trained, OUT)["kept"] == 2


def test_the_old_index_can_be_searched_during_an_overwrite(trained, siglip, monkeypatch):
    write_library(LIBRARY, [1, 2])
    update_index(trained, OUT)
    before, during, real = all_hits(OUT), [], shards.ShardWriter.add
    monkeypatch.setattr(shards.ShardWriter, "add", lambda *given: during.append(all_hits(OUT)) or real(*given))
    update_index(siglip, OUT, overwrite=True)
    assert during == [before, before]
    assert all_hits(OUT) != before
    assert sorted(path.name for path in OUT.iterdir()) == [
        ".lock",
        "files.parquet",
        "index.json",
        "lookup",
        "subtitles",
        "windows",
    ]


def test_no_update_removes_a_users_file(target):
    write_library(LIBRARY, [1, 2])
    target.update(OUT)
    folders = [OUT, *filter(Path.is_dir, OUT.rglob("*"))]
    mine = [folder / name for folder in folders for name in ("notes.txt", "part-0.parquet", ".mine.partial")]
    for path in mine:
        path.write_text("mine")
    write_library(LIBRARY, [4])
    for options in ({}, {"prune": True}, *([{"overwrite": True}] if target.is_index else [])):
        target.update(OUT, **options)
        assert [path.read_text() for path in mine] == ["mine"] * len(mine)


def test_saving_a_hit_again_replaces_nothing(trained):
    write_library(LIBRARY, [1])
    update_index(trained, OUT)
    index = open_index(OUT)
    (hit,) = index.search("clip")
    first = index.save_clip(hit, "saved")
    assert index.save_clip(hit, "saved") == first
    first.write_text("trimmed by its user")
    second = index.save_clip(hit, "saved")
    assert index.save_clip(hit, "saved") == second
    assert first.read_text() == "trimmed by its user"
    assert sorted(Path("saved").iterdir()) == [first, second]


def test_a_damaged_shard_is_kept_aside_until_pruning(target):
    write_library(LIBRARY, [1])
    target.update(OUT)
    (shard,) = shards.shards_in(OUT / target.table)
    damaged = shard.read_bytes()[:-1]
    shard.write_bytes(damaged)
    assert embedded(target.update(OUT)) == 1
    assert [path.read_bytes() for path in shard.parent.glob("_*")] == [damaged]
    target.update(OUT, prune=True)
    assert not list(shard.parent.glob("_*"))


def test_captions_that_leave_a_store_are_kept_until_they_return_or_are_pruned():
    def former_after(rows, **options):
        make_stores(tiny.config(videos.write_table(Path("t.csv"), rows), "run"), OUT, FRAMES, **options)
        path = OUT / "train/former-captions.parquet"
        return sorted(pq.read_table(path)["caption"].to_pylist()) if path.exists() else []

    write_library(LIBRARY, [1, 2])
    assert former_after([("library/0.mp4", "a"), ("library/0.mp4", "b"), ("library/1.mp4", "c")]) == []
    assert former_after([("library/0.mp4", "a")]) == ["b", "c"]
    LIBRARY.rename("moved")
    assert former_after([("moved/0.mp4", "a"), ("moved/1.mp4", "c")]) == ["b"]
    write_library(Path("moved"), [4])
    assert former_after([("moved/0.mp4", "another card"), ("moved/1.mp4", "c")]) == ["a", "b"]
    assert former_after([("moved/0.mp4", "another card")], prune=True) == []


def test_a_store_remembers_the_lost_parts_of_its_data(trained, monkeypatch):
    real, lost = StoreBuilder.run, (LostPart("00001.tar", "the file does not exist"),)

    def run_without_a_shard(self, *given):
        return real(replace(self, catalogue=replace(self.catalogue, lost=lost)), *given)

    write_library(LIBRARY, [1, 2])
    store = Target("store", trained)
    with monkeypatch.context() as patch:
        patch.setattr(StoreBuilder, "run", run_without_a_shard)
        store.update(OUT)
    with pytest.raises(DataError, match=r"00001\.tar"):
        freezeframe.evaluate(trained, OUT)
    store.update(OUT)
    assert open_split(Source(path=str(OUT)), "train").lost == ()


def test_links_to_folders_are_followed_once_and_never_outwards(trained):
    write_library(LIBRARY / "own", [1])
    write_library(Path("drive/trip"), [2])
    write_clip(Path("private/0.mp4"), 4)
    links = {
        "a": "drive/trip",
        "b": "drive",
        "c": "drive/trip",
        "again": "library/own",
        "own/up": "library",
        "out": ".",
    }
    for name, folder in links.items():
        (LIBRARY / name).symlink_to(Path(folder).absolute())
    Path("drive/trip/loop").symlink_to(Path("drive").absolute())
    update_index(trained, OUT)
    assert {key for key, *_ in windows_of(OUT)} == {"own/0.mp4", "a/0.mp4"}


def test_what_is_left_out_is_in_the_result_and_a_closed_folder_is_an_error_if_strict(trained, close_folder):
    write_library(LIBRARY, [1, 2], ["a.mp4", "closed/b.mp4"])
    (LIBRARY / "raw.braw").write_text("something")
    close_folder(LIBRARY / "closed")
    assert {Path(one["path"]).name for one in update_index(trained, OUT)["left_out"]} == {"raw.braw", "closed"}
    with pytest.raises(DataError, match=r"Cannot list .*closed"):
        make_index(trained, LIBRARY, OUT, {"data.strict": True})


@pytest.fixture
def moving_hub(siglip, tmp_path, monkeypatch):
    """Publishes acme/model, and gives its commit and a function that moves its main to other weights."""
    from safetensors.torch import load_file, save_file

    newer = shutil.copytree(siglip, tmp_path / "newer")
    weights = load_file(Path(siglip, "model.safetensors"))
    save_file({name: 1.5 * value for name, value in weights.items()}, newer / "model.safetensors")
    write_library(LIBRARY, [1, 2])
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub.publish("acme/model", siglip), lambda: hub.publish("acme/model", newer)


def test_an_index_keeps_to_its_commit_when_the_hubs_main_moves(moving_hub):
    commit, move_main = moving_hub
    update_index("acme/model", OUT)
    before = all_hits(OUT)
    newer = move_main()
    assert all_hits(OUT) == before
    assert open_index(OUT, model="acme/model").search("clip")
    write_clip(LIBRARY / "new.mp4", 4)
    assert update_index("acme/model", OUT)["added"] == 1
    assert json.loads((OUT / "index.json").read_text())["model"] == f"acme/model@{commit}"
    with pytest.raises(StorageError, match="made with weights"):
        update_index(f"acme/model@{newer}", OUT)
    update_index("acme/model", OUT, overwrite=True)
    assert json.loads((OUT / "index.json").read_text())["model"] == f"acme/model@{newer}"


def test_a_store_keeps_to_its_commit_when_the_hubs_main_moves(moving_hub):
    def fill(count):
        table = videos.write_table(Path("t.csv"), [(f"library/{n}.mp4", f"clip n{n}") for n in range(count)])
        return make_stores("finetune-cached", OUT, {"model.init": "acme/model", "data.train": str(table)})

    commit, move_main = moving_hub
    fill(1)
    move_main()
    assert fill(2)["stores"]["train"]["tables"]["vision"]["written"] == 1
    assert json.loads((OUT / "train/store.json").read_text())["models"] == [f"acme/model@{commit}"]
    assert freezeframe.evaluate("acme/model", OUT)["videos"] == 2


def test_a_store_that_a_run_fills_records_its_commit(moving_hub, clips):
    settings = {"model.init": "acme/model", "data.train": str(clips), "data.store": str(OUT), "data.holdout": 0}
    freezeframe.train("finetune-cached", {**settings, "train.batch_size": 4, "train.max_steps": 1, "output": "run"})
    assert json.loads((OUT / "train/store.json").read_text())["models"] == [f"acme/model@{moving_hub[0]}"]


NAMES, CONTENTS = st.sampled_from("abcde"), st.sampled_from(["1", "2", "3", "4", "5", ""])


@settings(max_examples=300)
@given(
    stored=st.lists(st.lists(st.tuples(NAMES | st.just(""), CONTENTS), unique=True, max_size=3), max_size=3),
    files=st.dictionaries(NAMES, st.tuples(st.sampled_from(["1:1", "1:1", ""]), CONTENTS)),
    prune=st.booleans(),
)
def test_passing_over_settled_keys_gives_the_plan_of_looking_at_all(stored, files, prune):
    ids = {Path(str(number)): [RowId(*one) for one in own] for number, own in enumerate(stored)}
    listing = {key: ListedFile(state, digest, digest=digest) for key, (state, digest) in files.items()}
    keys, policy = [key for key, file in listing.items() if file.state], table_builder.UpdatePolicy(prune)
    with mock.patch.object(table_builder, "_ids_by_shard", lambda folder, damaged: ids):
        plain = table_builder._Planner(keys, listing).plan(table_builder._entries(Path(), []), [], policy)
        assert table_builder.TableBuilder(Path(), None).prepare(keys, listing, policy) == plain
