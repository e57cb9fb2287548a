"""Data in object storage, against the same on a disk."""

import functools
import http.server
import io
import json
import os
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import freezeframe
from freezeframe.core.errors import ConfigError, DataError, MediaError, MediaErrorKind, RemoteError, StorageError
from freezeframe.core.remote import cache, objects, urls
from freezeframe.core.remote import clips as remote_clips
from freezeframe.core.remote.files import open_fetching
from freezeframe.core.remote.paths import RemotePath
from freezeframe.datasets.content import are_no_videos, file_probes
from freezeframe.datasets.prefetching import with_prefetching
from freezeframe.media.reading import Reader
from tests import apart, buckets, tiny, videos
from tests.sharding import as_parquet, losses_of, opened, pack, rows_of, write_shard
from tests.tiny import assert_same, last_weights

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture
def small_cache(monkeypatch):
    """Too small for any shard, so that all is read by ranges."""
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00005")


def cached_bytes():
    return sum(path.stat().st_size for path in Path("cache/objects").glob("[!.]*"))


def noise(path, frames=10, seed=0):
    """A clip of about 10 kB a frame."""
    pixels = np.random.default_rng(seed).integers(256, size=(frames, 96, 96, 3), dtype=np.uint8)
    return videos.write(path, pixels, options={"crf": "0", "preset": "ultrafast", "g": "5"})


def jpeg(number):
    file = io.BytesIO()
    Image.fromarray(videos.numbered(number)).save(file, "JPEG")
    return file.getvalue()


def as_table(clips, folder):
    return shutil.copytree(clips.parent, folder) / "captions.csv"


def as_pairs(clips, folder):
    (folder / "train").mkdir(parents=True)
    for file in clips.parent.glob("*.mp4"):
        shutil.copy(file, folder / "train" / f"é {file.name}")
        (folder / "train" / f"é {file.stem}.txt").write_text(file.stem)
    return folder


def as_ids(clips, folder):
    shutil.copytree(clips.parent, folder / "videos" / "deep", ignore=shutil.ignore_patterns("*.csv"))
    rows = [{"video_id": file.stem, "caption": file.stem} for file in sorted(clips.parent.glob("*.mp4"))]
    (folder / "captions.json").write_text(json.dumps(rows))
    return folder


@pytest.mark.parametrize("make", [as_table, pack, as_parquet, as_pairs, as_ids])
def test_each_format_gives_the_rows_and_scores_that_it_gives_on_a_disk(s3, clips, trained, make):
    local = make(clips, Path("data"))
    remote = s3.put("data", s3.url) + str(local)[len("data") :]
    assert rows_of(opened(remote)) == rows_of(opened(local))
    results, expected = (freezeframe.evaluate(trained, data) for data in (remote, local))
    assert results["t2v"] == expected["t2v"]
    assert results["protocol"]["data_content"] == expected["protocol"]["data_content"]


@pytest.mark.parametrize("gigabytes", ["1", "0.00005"])
def test_stores_give_the_weights_that_they_give_on_a_disk(s3, clips, monkeypatch, gigabytes):
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", gigabytes)
    freezeframe.make_stores(tiny.config(s3.put(clips.parent, f"{s3.url}/clips"), "run"), "stores")
    tiny.train("stores", "local")
    tiny.train(s3.put("stores", f"{s3.url}/stores"), "remote", {"data.workers": 1})
    assert_same(last_weights(Path("remote")), last_weights(Path("local")))


def test_odd_shards_are_read_by_ranges_as_on_a_disk(s3, clips, small_cache):
    clip = (clips.parent / "clip00.mp4").read_bytes()
    long_name = "x" * 1500
    members = [(f"{long_name}.mp4", clip + b"\0"), (f"{long_name}.txt", "a long name"), ("page.mp4", "<html>")]
    members += [("page.txt", "no video"), ("f.txt", "frames"), *((f"f.{n}.jpg", jpeg(n)) for n in range(3))]
    members += [("g.0.jpg", jpeg(7)), ("g.json", json.dumps({"caption": "far apart", "x": "y" * 20000}))]
    members += [("g.1.jpg", jpeg(8)), ("cut.txt", "cut short"), ("cut.mp4", noise(Path("noise.mp4")).read_bytes())]
    shard = write_shard(Path("data/0.tar"), members)
    os.truncate(shard, shard.stat().st_size - 30000)
    remote, local = opened(s3.put("data", s3.url)), opened("data")
    assert losses_of(remote) == losses_of(local)
    assert file_probes(remote).tolist() == file_probes(local).tolist()
    assert are_no_videos(remote).tolist() == are_no_videos(local).tolist()

    def read(catalogue, video):
        try:
            return videos.numbers_in(Reader().read(catalogue.path(video), [0.1, 0.9]))
        except MediaError as error:
            return error.reason

    outcomes = [read(remote, video) for video in range(5)]
    assert outcomes == [read(local, video) for video in range(5)]
    assert [0, 2] in outcomes
    assert [7, 8] in outcomes


def test_what_a_listing_saw_is_what_each_clip_would_say(clips):
    write_shard(pack(clips, Path("data")) / "bad.tar", [("page.mp4", "<html>"), ("page.txt", "no video")])
    listed = opened("data")
    unseen = type(listed).from_rows("", listed.paths, listed.captions)
    assert file_probes(listed).tolist() == file_probes(unseen).tolist()
    assert are_no_videos(listed).tolist() == are_no_videos(unseen).tolist()
    assert are_no_videos(listed).sum() == 1


def test_listing_and_an_epoch_fetch_little_more_than_the_data_through_a_bounded_cache(s3, monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.003")
    for shard in range(2):
        samples = [(f"{shard}{n}", noise(Path("clip.mp4"), 12, 8 * shard + n).read_bytes()) for n in range(8)]
        members = [member for key, clip in samples for member in ((f"{key}.mp4", clip), (f"{key}.txt", key))]
        write_shard(Path(f"data/{shard}.tar"), members)
    size = sum(path.stat().st_size for path in Path("data").iterdir())
    assert size > 3e6
    catalogue = opened(s3.put("data", s3.url))
    for video in np.random.default_rng(0).permutation(16):
        Reader().read(catalogue.path(video), [0.5])
        assert cached_bytes() <= 3e6
    assert size < s3.proxy.bytes_sent < 1.2 * size


def test_listings_are_shared_between_hosts(s3, clips, small_cache, monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_LISTINGS", f"{s3.url}/listings")
    url = s3.put(pack(clips, Path("data")), f"{s3.url}/data") + "/{000..002}.tar"
    first = opened(url)
    monkeypatch.setenv("FREEZEFRAME_CACHE", "another host")
    s3.proxy.reset()
    assert opened(url).paths == first.paths
    assert not [path for method, path in s3.proxy.requests if method == "GET" and path.endswith(".tar")]


def test_a_long_video_is_read_by_blocks_and_waiting_is_not_decoding(s3, monkeypatch):
    monkeypatch.setattr(remote_clips, "_MOST_BYTES_COPIED", 1 << 20)
    local = noise(Path("long.mp4"), 900)
    url = s3.put(local, f"{s3.url}/long.mp4")
    expected = freezeframe.read_frames(local, 2, 40, 41)
    urls.allow([url])
    objects.status(url)
    s3.proxy.delay = 0.8
    frames = Reader(deadline=2).read(f"{url}#t=40,41", [0.25, 0.75])
    assert np.array_equal(frames, expected.permute(0, 2, 3, 1))
    assert 2 << 20 < s3.proxy.bytes_sent < local.stat().st_size / 2

    s3.proxy.reset()
    s3.proxy.spoil = lambda method, path: "503"
    monkeypatch.setenv("FREEZEFRAME_RETRY_SECONDS", "0.1")
    with pytest.raises(RemoteError, match=r"long\.mp4"):
        Reader().read(url, [0.7])


def test_a_replaced_object_is_never_taken_from_the_cache(s3):
    url = f"{s3.url}/a.mp4"
    for first in (0, 100):
        s3.put(videos.write("a.mp4", [videos.numbered(first)] * 2), url)
        assert videos.numbers_in(freezeframe.read_frames(url, 1)) == [first]


def test_a_shard_that_is_repacked_during_a_run_gives_the_same_clips(s3, clips, small_cache):
    catalogue = opened(s3.put(pack(clips, Path("data"), 1), s3.url))
    members = [(file.name, file.read_bytes()) for file in sorted(clips.parent.glob("*.mp4"), reverse=True)[:-1]]
    s3.put(write_shard(Path("other.tar"), members), f"{s3.url}/000.tar")
    expected = Reader().read(str(clips.parent / "clip05.mp4"), [0.5])
    assert np.array_equal(Reader().read(catalogue.path(5), [0.5]), expected)
    with pytest.raises(MediaError, match="its shard has changed"):
        Reader().read(catalogue.path(0), [0.5])


@pytest.mark.parametrize("fault", [*buckets.FAULTS, "403"])
def test_a_lasting_fault_names_the_object_and_is_no_bad_clip(s3, clips, run, monkeypatch, fault):
    monkeypatch.setenv("FREEZEFRAME_RETRY_SECONDS", "0.1")
    url = s3.put(clips.parent, s3.url)
    s3.proxy.spoil = lambda method, path: fault if method == "GET" and path.endswith("clip07.mp4") else None
    status, output, messages = run("check", f"{url}/captions.csv")
    assert (status, output) == (1, "")
    assert f"Cannot read {url}/clip07.mp4" in messages
    assert "Traceback" not in messages


def test_a_missing_object_is_a_missing_clip(s3, table):
    (table.parent / "clip03.mp4").unlink()
    catalogue = opened(s3.put(table.parent, s3.url) + "/captions.csv")
    with pytest.raises(MediaError, match=r"clip03\.mp4: the file does not exist") as raised:
        Reader().read(catalogue.path(3), [0.5])
    assert raised.value.kind is MediaErrorKind.MISSING


@pytest.mark.parametrize("name", ["s3://clips/other/a.mp4", "../other/a.mp4", "s3://clips-2/a.mp4", "{own}x/a.mp4"])
def test_a_table_has_nothing_fetched_from_outside_its_folder_without_consent(s3, name):
    videos.write_table(Path("t.csv"), [(name.format(own=s3.url), "a caption")])
    url = s3.put("t.csv", f"{s3.url}/t.csv")
    with pytest.raises(DataError, match=r"only what you name is fetched.*data\.allow_urls=s3://clips"):
        opened(url)
    assert not [path for _, path in s3.proxy.requests if "a.mp4" in path or "other" in path]


def test_consent_lets_a_table_name_urls_and_a_remote_table_names_no_local_file(s3, clips):
    url = s3.put(clips.parent / "clip01.mp4", f"{s3.url}/a.mp4")
    videos.write_table(Path("t.csv"), [(url, "a caption")])
    with pytest.raises(DataError, match="only what you name"):
        opened("t.csv")
    with pytest.raises(MediaError, match="not one that was named"):
        Reader().read(url, [0.5])
    assert s3.proxy.requests == []
    assert rows_of(opened("t.csv", allow_urls=s3.url)) == [((clips.parent / "clip01.mp4").read_bytes(), "a caption")]

    videos.write_table(Path("t.csv"), [(str(clips.parent / "clip01.mp4"), "a caption")])
    with pytest.raises(DataError, match="names the local file"):
        opened(s3.put("t.csv", f"{s3.url}/t.csv"))


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter2@127.0.0.1/t.csv",
        "https://127.0.0.1/t.csv?X-Amz-Signature=hunter2",
        "s3://me:hunter2/+x@b/t.csv",
        "s3://b/t.csv?X-Amz-Signature=hunter2",
    ],
)
def test_a_url_with_a_secret_is_refused_without_showing_it(run, url):
    videos.write_table(Path("t.csv"), [(url.replace(".csv", ".mp4"), "a caption")])
    for arguments in ([url], ["t.csv"], ["t.csv", f"data.allow_urls={url}"], ["t.csv", f"data.videos={url}"]):
        status, output, messages = run("check", *arguments)
        assert status == 1
        assert "a password or a query" in messages
        assert "hunter2" not in output + messages


def test_a_datasets_row_has_no_url_fetched_and_no_variable_filled_in(s3, trained):
    with pytest.raises(DataError, match=r"\$AWS_SECRET_ACCESS_KEY/a.mp4, and only what you name"):
        freezeframe.load(trained).encode_video({"bytes": None, "path": f"{s3.url}/$AWS_SECRET_ACCESS_KEY/a.mp4"})
    assert s3.proxy.requests == []


def test_a_full_cache_is_no_missing_clip(s3, clips):
    url = s3.put(clips.parent / "clip01.mp4", f"{s3.url}/a.mp4")
    no_room = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
    error = apart.call(no_room, freezeframe.read_frames, url, 1)
    assert isinstance(error, StorageError)
    assert "Cannot write in the cache" in str(error)


def test_what_must_be_local_says_so(trained, clips):
    with pytest.raises(ConfigError, match="s3://b/index is a URL, and only a local path"):
        freezeframe.make_index(trained, clips.parent, "s3://b/index")
    with pytest.raises(ConfigError, match="needs two slashes, as in s3://b/run"):
        tiny.train(clips, Path("s3://b/run"))
    assert not Path("s3:").exists()


def test_parquet_that_cannot_fit_the_cache_is_refused_before_it_is_fetched(s3, clips, monkeypatch):
    url = s3.put(as_parquet(clips, Path("data")), s3.url)
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00001")
    with pytest.raises(StorageError, match="Raise FREEZEFRAME_CACHE_GB"):
        opened(url)


@pytest.fixture
def web(s3, tmp_path):
    """Python's own server for the test's folder, which knows no ranges and no ETags."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(tmp_path))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy = buckets.Proxy(server.server_port)
        yield proxy
        server.shutdown()


def test_a_web_server_serves_tables_and_shards_through_faults(web, table, monkeypatch):
    pack(table, Path("data"))
    web.fail_one_in(5)
    assert rows_of(opened(f"{web.endpoint}/clips/captions.csv")) == rows_of(opened(table))
    assert rows_of(opened(web.endpoint + "/{data,data}/{000..002}.tar"))[:24] == rows_of(opened("data"))
    assert web.faults > 5

    web.reset()
    os.truncate("data/000.tar", 9 << 20)
    objects.forget()
    with pytest.raises(RemoteError, match="does not answer requests for a range"):
        opened(f"{web.endpoint}/data/000.tar")

    objects.forget()
    web.spoil = lambda method, path: "503"
    monkeypatch.setenv("FREEZEFRAME_RETRY_SECONDS", "0.1")
    with pytest.raises(RemoteError, match=r"captions\.csv, after trying"):
        opened(f"{web.endpoint}/clips/captions.csv")


def test_the_cache_fills_an_entry_once_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE", "cache")
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00005")
    fetched = []

    def use(number):
        with cache.held(
            cache.path_of(str(number), 8192), lambda: fetched.append(number) or [bytes([number]) * 8192]
        ) as path:
            return path.read_bytes()[-1]

    threads = [threading.Thread(target=use, args=[0]) for _ in range(8)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert fetched == [0]
    with cache.held(cache.path_of("0", 8192), list) as held:
        assert [use(number) for number in range(1, 30)] == list(range(1, 30))
        assert held.stat().st_size == 8192
        assert cached_bytes() <= 50000
    os.truncate(held, 100)  # As a kill leaves it.
    assert use(0) == 0
    assert fetched.count(0) == 2


@given(st.binary(max_size=60), st.integers(1, 9), st.lists(st.tuples(st.integers(0, 70), st.integers(-1, 70))))
def test_a_fetching_file_reads_as_any_other(content, block, reads):
    def fetch(position, wanted):
        start = position - position % block
        return start, content[start : start + block]

    files = open_fetching("s3://b/a", len(content), fetch), io.BytesIO(content)
    for position, size in reads:
        ours, theirs = ((file.seek(position), file.read(size), file.tell()) for file in files)
        assert ours == theirs


@given(st.integers(0, 300), st.integers(1, 40), st.integers(0, 3))
def test_each_key_is_announced_once_to_its_own_worker_by_its_turn(count, batch_size, workers):
    _, keys = with_prefetching(type("Samples", (), {"is_remote": True}), range(count), batch_size, workers)
    announced = {}
    for position, (own, later) in enumerate(keys):
        worker = position // batch_size % max(1, workers)
        assert announced.keys().isdisjoint(later)
        announced.update(dict.fromkeys(later, worker))
        assert (own, announced[own]) == (position, worker)
    assert len(announced) == count


def test_a_url_is_a_path_in_all_but_the_file_system():
    path = RemotePath("https://host:8080/a/b.tar")
    assert (str(path.parent / "c"), path.suffix, str(path.relative_to(path.parents[1]))) == (
        "https://host:8080/a/c",
        ".tar",
        "a/b.tar",
    )
    with pytest.raises(ConfigError, match="only a local path"):
        os.stat(path)  # noqa: PTH116
