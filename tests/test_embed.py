"""`freezeframe embed`, and `index` over the same sources."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import freezeframe
from freezeframe.core.errors import ConfigError, DataError, StorageError
from freezeframe.embedding.parts import Item, parts_of
from tests import tiny, videos
from tests.sharding import as_parquet, pack, write_shard
from tests.tiny import assert_same

QUIET = ["data.workers=0"]
DOCS = Path(__file__).parents[1] / "docs"


def embed(model, data, *overrides, out="vectors", **options):
    return freezeframe.embed(model, data, out, [*QUIET, *overrides], **options)


def rows_in(folder="vectors"):
    table = pq.read_table(folder)
    return table.sort_by([(name, "ascending") for name in table.column_names[:-1]]).to_pydict()


def assert_holds_each_clip_once(rows, model, names):
    assert sorted(video.rpartition("/")[2] for video in rows["video"]) == sorted(names)
    expected = freezeframe.load(model, QUIET).encode_video(rows["video"], rows.get("start"), rows.get("end"))
    assert_same(torch.tensor(rows["embedding"]), expected, atol=1e-5)


def names_in(table):
    return [path.name for path in table.parent.glob("*.mp4")]


def as_bare_table(clips, folder):
    shutil.copytree(clips.parent, folder / "footage")
    (folder / "lists").mkdir()
    rows = [(f"../footage/{name}",) for name in names_in(clips)]
    return videos.write_table(folder / "lists" / "t.csv", rows, header=["video"])


SOURCES = {
    "folder": lambda clips, folder: shutil.copytree(clips.parent, folder),
    "table": as_bare_table,
    "shards": pack,
    "bare shards": lambda clips, folder: pack(clips, folder, with_captions=False) / "{000..002}.tar",
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_is_embedded_and_indexed_without_captions(clips, trained, source):
    data = SOURCES[source](clips, Path("data"))
    assert embed(trained, data)["added"] == 24
    assert_holds_each_clip_once(rows_in(), trained, names_in(clips))
    assert [freezeframe.make_index(trained, data, "index", QUIET)[key] for key in ("added", "kept")] == [24, 24]
    index = freezeframe.open_index("index")
    (hit,) = index.search_like(clips.parent / "clip07.mp4", 1)
    assert hit["path"].endswith("/clip07.mp4")
    assert index.save_clip(hit, "hit.mp4").stat().st_size


@pytest.mark.xdist_group("s3")
@pytest.mark.parametrize("source", ["folder", "shards"])
def test_sources_and_vectors_may_be_in_a_bucket(s3, clips, trained, source):
    SOURCES[source](clips, Path("data"))
    data, out = s3.put("data", f"{s3.url}/data"), f"{s3.url}/vectors"
    assert [embed(trained, data, out=out)[key] for key in ("added", "kept")] == [24, 24]
    s3.client.get(out, "vectors", recursive=True)
    assert_holds_each_clip_once(rows_in(), trained, names_in(clips))
    assert [freezeframe.make_index(trained, data, "index", QUIET)[key] for key in ("added", "kept")] == [24, 24]
    (hit,) = freezeframe.open_index("index").search_like(clips.parent / "clip07.mp4", 1)
    assert re.fullmatch(f"{data}/(.*/)?clip07.mp4", hit["path"])


def test_the_server_sends_what_is_in_shards(clips, trained):
    from fastapi.testclient import TestClient

    from freezeframe.search.server import make_app

    Image.fromarray(videos.numbered(3)).save("still.png")
    members = [(path.name, path.read_bytes()) for path in (Path("still.png"), clips.parent / "clip00.mp4")]
    freezeframe.make_index(trained, write_shard(Path("data/0.tar"), members), "index", QUIET)
    with TestClient(make_app(freezeframe.open_index("index")), base_url="http://localhost") as client:
        hits = client.get("/api/search", params={"q": "a clip"}).json()
        assert {client.get(f"/api/media/{hit['id']}").content for hit in hits} == {content for _, content in members}
        assert not any(client.get(f"/api/file/{hit['id']}").json()["plain"] for hit in hits)


def test_pictures_segments_parquet_and_dotted_names(table, trained):
    Image.fromarray(videos.numbered(3)).save(table.with_name("clip03b.png"))
    embed(trained, table.parent)
    assert_holds_each_clip_once(rows_in(), trained, [*names_in(table), "clip03b.png"])

    segments = [("clip01.mp4", 0.1, 0.3), ("clip01.mp4", 0.2, ""), ("clip02.mp4", "", "")]
    embed(trained, videos.write_table(table.with_name("t.csv"), segments, ["video", "start", "end"]), out="segments")
    assert (rows_in("segments")["start"], rows_in("segments")["end"]) == ([0.1, 0.2, 0], [0.3, None, None])
    assert_holds_each_clip_once(rows_in("segments"), trained, [row[0] for row in segments])

    assert embed(trained, as_parquet(table, Path("parquet")), out="of parquet")["added"] == 24
    members = [(f"talk.{n}.mp4", table.with_name(f"clip0{n}.mp4").read_bytes()) for n in range(2)]
    embed(trained, write_shard(Path("talks.tar"), members), out="talks")
    embed(trained, write_shard(Path("talks.tar"), members[::-1]), out="talks")
    assert_holds_each_clip_once(rows_in("talks"), trained, ["talk.0.mp4", "talk.1.mp4"])


def test_windows_are_those_of_an_index(trained):
    Path("data").mkdir()
    videos.write("data/long.mp4", 50)
    Path("data/empty.mp4").touch()
    assert len(embed(trained, "data", "index.window=2", of="windows")["skipped"]) == 1
    freezeframe.make_index(trained, "data", "index", [*QUIET, "index.window=2"])
    rows, indexed = rows_in(), pq.read_table("index/windows").to_pydict()
    assert (rows["start"], rows["end"]) == (indexed["start"], indexed["end"])
    assert_same(torch.tensor(rows["embedding"]), torch.tensor(indexed["embedding"]), atol=1e-5)


@pytest.mark.parametrize("content", [("t.txt", "rain\r\n\r\na, b\nrain\n"), ("t.csv", 'text\nrain\n"a, b"\n')])
def test_texts(trained, content):
    Path(content[0]).write_text(content[1])
    embed(trained, content[0], of="texts")
    rows = rows_in()
    assert rows["text"] == ["a, b", "rain"]
    assert_same(torch.tensor(rows["embedding"]), freezeframe.load(trained).encode_text(rows["text"]), atol=1e-5)


def test_changes_cost_only_their_own_parts_and_nothing_is_dropped_unasked(table, trained, siglip, monkeypatch):
    monkeypatch.setattr("freezeframe.embedding.parts._SMALLEST_PART", 1)
    folder = table.parent
    embed(trained, folder)
    videos.write(folder / "clip04.mp4", 30)
    (folder / "new.mp4").write_bytes(b"<html>")
    result = embed(trained, folder)
    assert (result["added"], result["kept"]) == (1, 23)
    assert [Path(clip["path"]).name for clip in result["skipped"]] == ["new.mp4"]
    assert embed(trained, folder) == {**result, "added": 0, "kept": 24}
    (folder / "new.mp4").unlink()
    (folder / "clip09.mp4").unlink()
    before = rows_in()
    with pytest.raises(StorageError, match=r"1 item\(s\) that the data now lacks: .*clip09"):
        embed(trained, folder)
    with pytest.raises(StorageError, match="was made with weights"):
        embed(siglip, folder)
    assert rows_in() == before
    assert embed(trained, folder, prune=True)["skipped"] == []
    assert_holds_each_clip_once(rows_in(), trained, names_in(table))
    embed(siglip, folder, overwrite=True)
    assert_holds_each_clip_once(rows_in(), siglip, names_in(table))


def test_bad_requests_are_refused(clips, trained, table):
    with pytest.raises(StorageError, match="holds files that `embed` did not write"):
        embed(trained, clips.parent, out=table.parent)
    with pytest.raises(ConfigError, match="Did you mean 'windows'"):
        embed(trained, clips.parent, of="window")
    with pytest.raises(ConfigError, match="Pass --of windows"):
        embed(trained, clips.parent, "index.window=2")
    table.with_name("clip02.mp4").write_bytes(b"")
    with pytest.raises(DataError, match=r"clip02\.mp4: the file is empty"):
        embed(trained, table, "data.strict=true")


IS_KILLED = """
import os, signal, sys
from freezeframe.cli import main
from freezeframe.embedding.folder import EmbeddingFolder
real = EmbeddingFolder.write_part
def write_part(self, name, rows, errors):
    real(self, name, rows, errors)
    with open("written-by-" + os.environ["RANK"], "a") as file:
        print(name, file=file)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
EmbeddingFolder.write_part = write_part
main(sys.argv[1:])
"""


@pytest.mark.long
def test_two_ranks_that_are_killed_and_run_again_embed_every_clip_once(table, trained):
    for name in names_in(table):
        for copy in range(5):
            os.link(table.with_name(name), table.with_name(f"{copy}-{name}"))
    Path("worker.py").write_text(IS_KILLED)
    arguments = ["embed", str(trained), str(table.parent), *QUIET, "--out", "vectors", "--overwrite", "--json", "-"]
    result = json.loads(tiny.torchrun(*arguments, restarts=1, program=["worker.py"]).stdout)
    assert 0 < result["kept"] < 144 == result["kept"] + result["added"]
    assert_holds_each_clip_once(rows_in(), trained, names_in(table))
    written = [Path(f"written-by-{rank}").read_text().split() for rank in (0, 1)]
    assert all(written)
    assert len(set(written[0] + written[1])) == len(written[0] + written[1])


@given(st.sets(st.text(min_size=1, max_size=6), min_size=1, max_size=200), st.integers(1, 20))
def test_parts_hold_each_item_once_and_one_more_item_leaves_those_before_it(keys, size):
    items = [Item(number, key) for number, key in enumerate(sorted(keys))]
    parts = list(parts_of(items, size, ""))
    assert np.concatenate([part.indices for part in parts]).tolist() == list(range(len(items)))
    assert max(len(part.indices) for part in parts) <= 4 * size
    fewer = [part.name for part in parts_of(items[:-1], size, "")][:-1]
    assert fewer == [part.name for part in parts[: len(fewer)]]


def test_the_manuals_faiss_example_gives_our_ranking(clips, trained, capsys):
    shutil.copytree(trained, "runs/finetune")
    embed("runs/finetune", clips.parent)
    (example,) = [
        code
        for code in re.findall(r"```python\n(.*?)```", (DOCS / "embedding.md").read_text(), re.S)
        if "faiss" in code
    ]
    exec(example, found := {})
    model, files = freezeframe.load(trained), sorted(map(str, clips.parent.glob("*.mp4")))
    scores = model.scores(model.encode_text([found["query"]]), model.encode_video(files))[0]
    printed = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert printed == [files[number] for number in scores.topk(10).indices]


def test_a_lost_shard_leaves_the_folder_incomplete_and_a_damaged_file_is_made_again(clips, trained, run):
    shards = pack(clips, Path("data")) / "{000..003}.tar"
    with pytest.raises(DataError, match=r"003\.tar: it does not exist\. How many"):
        embed(trained, shards, "data.max_skipped=0.1")
    assert "1 part(s) of the data are lost" in run("embed", trained, shards, "--out", "vectors", *QUIET)[1]
    assert not json.loads(Path("vectors/_embeddings.json").read_text())["complete"]
    os.truncate(next(Path("vectors").glob("*.parquet")), 1)
    assert embed(trained, "data")["added"]
    assert json.loads(Path("vectors/_embeddings.json").read_text())["complete"]
    assert_holds_each_clip_once(rows_in(), trained, names_in(clips))
