"""Data as it is distributed at scale: tar shards, video2dataset's folders, the hub's layouts, and folders of frames."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import freezeframe
from freezeframe.core.errors import DataError, MediaError
from freezeframe.datasets import Source
from freezeframe.datasets.errors import check_clips
from freezeframe.datasets.opening import open_split
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.sources import shard_listings
from freezeframe.media.reading import Reader
from tests import tiny, videos
from tests.sharding import losses_of, opened, write_shard
from tests.tiny import assert_same, last_weights


@pytest.fixture
def samples(clips):
    """The name, bytes and captions of each of `clips`."""
    captions = {}
    for row in csv.DictReader(clips.read_text().splitlines()):
        captions.setdefault(row["video"], []).append(row["caption"])
    return [(name, (clips.parent / name).read_bytes(), own) for name, own in captions.items()]


def members_of(samples):
    for name, content, captions in samples:
        yield name.replace(".mp4", ".json"), json.dumps({"caption": captions}).encode()
        yield name, content


def checked(path, split="train", **options):
    result = check_clips(open_split(Source(path=str(path), **options), split), DataSettings())
    return result["videos"], result["captions"], [clip["reason"] for clip in result["skipped"]]


def test_shards_and_parquet_train_to_the_weights_of_loose_files_and_resume(clips, samples):
    for number in range(3):
        write_shard(Path(f"shards/{number:05d}.tar"), members_of(samples[8 * number : 8 * number + 8]))
    rows = [{"video": {"bytes": content, "path": name}, "text": one} for name, content, own in samples for one in own]
    pq.write_table(pa.Table.from_pylist(rows), "all.parquet")
    plain = tiny.train(clips, "plain")
    tiny.train("shards", "run", {"train.max_steps": 2, "data.workers": 1})
    resumed = tiny.train("shards", "run", resume=True)
    tiny.train("all.parquet", "parquet")
    for run in ("run", "parquet"):
        assert_same(last_weights(Path(run)), last_weights(Path("plain")))
    assert resumed["t2v"] == plain["t2v"]
    assert freezeframe.evaluate("plain", "shards/{00001..00002}.tar")["protocol"]["videos_trained_on"] in range(12, 17)
    assert freezeframe.make_stores({"data": {"train": "shards"}}, "store")["written"] == 24


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("strategy", ["buffered", "seeked", "scanned"])
def test_a_member_decodes_as_its_file(name, strategy, monkeypatch):
    videos.write(Path(name), 40)
    content = Path(name).read_bytes()
    write_shard(Path("odd, name:1.tar"), [("z.mp4", b"x" * 700), (name, content), ("a.txt", b"a"), ("b.mp4", content)])
    videos.force_strategy(strategy, monkeypatch)
    member = open_split(Source(path="odd, name:1.tar"), "train").path(0)
    np.testing.assert_array_equal(videos.decode(member, [0, 0.5, 0.99]), videos.decode(name, [0, 0.5, 0.99]))


def test_members_may_be_pictures_and_have_sound():
    videos.write_with_tones(Path("a.mp4"), 20)
    Image.fromarray(videos.numbered(5)).save("b.png")
    files = [(name, Path(name).read_bytes()) for name in ("a.mp4", "b.png")]
    write_shard(Path("s.tar"), [*files, ("a.txt", "\ufeffcafé\n".encode()), ("b.txt", b"b"), ("._a.mp4", b"junk")])
    catalogue = open_split(Source(path="s.tar"), "train")
    path_of = dict(zip(catalogue.captions.to_pylist(), catalogue.paths.to_pylist()))
    np.testing.assert_array_equal(Reader().read_audio(path_of["café"], 9), Reader().read_audio("a.mp4", 9))
    assert list(videos.numbers_in(Reader().read(path_of["b"], [0.5]))) == [5]


def test_damage_costs_only_the_damaged_members(samples):
    whole = write_shard(Path("whole.tar"), members_of(samples[:6]), tarfile.GNU_FORMAT).read_bytes()
    with tarfile.open("whole.tar") as shard:
        third = shard.getmember("clip02.mp4")
    Path("header.tar").write_bytes(whole[: third.offset] + b"\xff" * 512 + whole[third.offset + 512 :])
    assert checked("header.tar") == (5, 10, [])
    assert losses_of(opened("header.tar"))[0][1].startswith(f"it is damaged from byte {third.offset:,}")

    Path("data.tar").write_bytes(
        whole[: third.offset_data] + bytes(third.size) + whole[third.offset_data + third.size :]
    )
    assert checked("data.tar")[:2] == (5, 10)

    Path("short.tar").write_bytes(whole[: third.offset_data + 100])
    assert checked("short.tar") == (2, 4, [f"its shard is cut short, and holds 100 of its {third.size:,} bytes"])
    assert losses_of(opened("short.tar"))[0][1].startswith("it is cut short")

    Path("junk.tar").write_text("<html>Not found</html>")
    assert checked(".")[0] == 5 + 5 + 2 + 6
    assert ("junk.tar", "it is not a tar file") in losses_of(opened("."))


def test_a_shard_is_scanned_once_until_it_changes(samples, monkeypatch):
    write_shard(Path("s.tar"), members_of(samples[:2]))
    scans, scan = [], shard_listings._scan
    monkeypatch.setattr(shard_listings, "_scan", lambda *arguments: scans.append(1) or scan(*arguments))
    assert [len(open_split(Source(path="s.tar"), "train")) for _ in range(2)] == [2, 2]
    assert len(scans) == 1
    write_shard(Path("s.tar"), members_of(samples[:5]))
    assert len(open_split(Source(path="s.tar"), "train")) == 5


def test_what_cannot_be_read_in_place_is_named(samples):
    Path("s.tar.gz").write_bytes(b"")
    with pytest.raises(DataError, match="compressed"):
        kind_of(Source(path="s.tar.gz"))
    write_shard(Path("s.tar"), [("a.mp4", samples[0][1]), ("a.json", b'{"title": "x"}')])
    with pytest.raises(DataError, match=r"1 sample\(s\) have no caption: a. Set data.caption_column"):
        opened("s.tar")
    assert checked("s.tar", caption_column="title") == (1, 1, [])


def test_ids_may_have_dots_and_files_several_extensions():
    members = ["a_1.0.mp4", "a_1.0.txt", "a_1.5.mp4", "a_1.5.txt", "b.video.mp4", "b.caption.txt", "b.jpg"]
    write_shard(Path("hub/eval-0.tar"), [(name, name.encode()) for name in members])
    catalogue = open_split(Source(path="hub"), "test")
    pairs = zip(catalogue.names().to_pylist(), catalogue.captions.to_pylist())
    assert [name for pair in pairs for name in pair] == members[:-1]


def test_an_archive_beside_a_table_is_no_webdataset(table, samples):
    write_shard(table.parent / "videos.tar", [sample[:2] for sample in samples])
    assert kind_of(Source(path=str(table.parent))) == "table"


def test_video2datasets_folders(samples):
    for number, (_, content, captions) in enumerate(samples[:4]):
        stem = Path(f"out/{number // 2:05d}/{number:09d}")
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".mp4").write_bytes(content)
        stem.with_suffix(".txt").write_text(captions[0])
        stem.with_suffix(".json").write_text(json.dumps({"caption": captions[0], "status": "success"}))
    pq.write_table(pa.table({"url": ["x"], "caption": ["y"], "key": ["0"]}), "out/00000.parquet")
    assert checked("out") == (4, 4, [])


@pytest.mark.parametrize("layout", ["metadata in each", "one metadata", "parquet", "shards"])
def test_the_hubs_layouts_keep_their_splits(samples, layout):
    parts = {"train": samples[:4], "validation": samples[4:7], "test": samples[7:9]}
    for split, own in parts.items():
        folder = Path("hub", split)
        if layout == "shards":
            write_shard(folder / "0000.tar", members_of(own))
        elif layout == "parquet":
            Path("hub/data").mkdir(parents=True, exist_ok=True)
            rows = [{"video": {"bytes": content, "path": None}, "caption": texts} for _, content, texts in own]
            pq.write_table(pa.Table.from_pylist(rows), f"hub/data/{split}-00000-of-00001.parquet")
        else:
            folder.mkdir(parents=True)
            home, prefix = (folder, "") if layout == "metadata in each" else (folder.parent, f"{split}/")
            with (home / "metadata.jsonl").open("a") as file:
                for name, content, texts in own:
                    (folder / name).write_bytes(content)
                    print(json.dumps({"file_name": prefix + name, "text": texts}), file=file)
    assert [checked("hub", split) for split in ("train", "val", "test")] == [(4, 8, []), (3, 6, []), (2, 4, [])]


def test_a_folder_of_frames_is_read_in_numeric_order_and_a_store_sees_its_edits():
    Path("videos/kite").mkdir(parents=True)
    for number in range(12):
        Image.fromarray(videos.numbered(number)).save(f"videos/kite/frame{number}.png")
    assert list(videos.numbers_in(freezeframe.read_frames("videos/kite", 4))) == [1, 4, 7, 10]
    with pytest.raises(MediaError, match="no frame rate"):
        freezeframe.read_frames("videos/kite", 4, start=1)
    config = {"data": {"train": str(videos.write_table(Path("t.csv"), [("kite", "a kite")]))}}
    assert [freezeframe.make_stores(config, "store")["written"] for _ in range(2)] == [1, 0]
    shutil.copyfile("videos/kite/frame0.png", "videos/kite/frame4.png")
    assert freezeframe.make_stores(config, "store")["written"] == 1
