"""Runs whose data and output are in a bucket, on hosts that share no disk."""

import itertools
import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

import freezeframe
from freezeframe.core.errors import RemoteError, TrainingError
from freezeframe.runs.remote import RemoteRunFolder
from tests import apart, buckets, tiny
from tests.sharding import pack
from tests.tiny import assert_same, history, last_weights

pytestmark = pytest.mark.xdist_group("s3")
RUN = {"train.epochs": 2, "train.checkpoint_every": 2}
_hosts = itertools.count()


def move_to_new_host(monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(Path(f"host-{next(_hosts)}").absolute()))


def downloaded(s3, url):
    folder = Path(f"download-{next(_hosts)}")
    s3.client.get(url, str(folder), recursive=True)
    return folder


class KillsAt(freezeframe.Callback):
    def __init__(self, step):
        self._step = step

    def on_step_end(self, run, losses):
        if run.step == self._step:
            os.killpg(0, signal.SIGKILL)


@pytest.fixture(scope="module")
def shards(clips, tmp_path_factory):
    return pack(clips, tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    tiny.train(shards, folder, RUN)
    return folder


@pytest.mark.long
def test_remote_shards_give_the_local_weights_across_a_kill_while_requests_fail(s3, shards, unbroken, monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00005")
    train = partial(tiny.train, s3.put(shards, f"{s3.url}/data"), f"{s3.url}/run", {**RUN, "data.workers": 2})
    s3.proxy.fail_one_in(20)
    assert apart.call(None, train, callbacks=[KillsAt(7)]) is None
    move_to_new_host(monkeypatch)
    results = apart.call(None, train, resume=True)
    assert s3.proxy.faults > 10
    assert (results["run"]["output"], results["run"]["skipped"]) == (f"{s3.url}/run", [])

    run = downloaded(s3, f"{s3.url}/run")
    assert_same(last_weights(run), last_weights(unbroken))
    assert history(run, "loss") == history(unbroken, "loss")
    files = [{str(path.relative_to(one)) for path in one.rglob("[!.]*") if path.is_file()} for one in (run, unbroken)]
    assert files[0] == files[1]
    everything = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert buckets.SECRET.encode() not in everything
    assert buckets.KEY.encode() not in everything

    s3.proxy.reset()
    scored = freezeframe.evaluate(f"{s3.url}/run", shards)
    assert scored["t2v"] == freezeframe.evaluate(unbroken, shards)["t2v"]
    assert scored["protocol"]["model"] == f"{s3.url}/run"
    compared = json.dumps(freezeframe.compare([f"{s3.url}/run", unbroken]))
    assert f"{s3.url}/run" in compared
    assert os.environ["FREEZEFRAME_CACHE"] not in compared


@pytest.mark.parametrize(
    ("lost", "passes", "resumed_step"),
    [
        ("step-00000002/optimizer.safetensors", 0, None),
        ("step-00000004/state.json", 0, 2),
        ("run/model/model.safetensors", 1, 8),
        ("run/model/model.json", 1, 8),
    ],
)
def test_what_was_half_uploaded_is_never_used(s3, shards, unbroken, monkeypatch, capsys, lost, passes, resumed_step):
    monkeypatch.setenv("FREEZEFRAME_RETRY_SECONDS", "0")
    url, settings = f"{s3.url}/run", {**RUN, "train.monitor": "t2v/R50"}  # Each validation then has the best model.
    uploads = itertools.count()
    is_down = []

    def spoil(method, path):
        if method == "PUT" and path.endswith(lost) and next(uploads) >= passes:
            is_down.append(True)
        return "503" if is_down else None

    s3.proxy.spoil = spoil
    with pytest.raises(RemoteError, match=f"Cannot .* {url}"):
        tiny.train(shards, url, settings)
    s3.proxy.reset()
    move_to_new_host(monkeypatch)
    if passes:
        freezeframe.load(url)  # The best model before it is still whole.
    capsys.readouterr()
    freezeframe.train(url, resume=True)
    assert (f"Resuming after step {resumed_step}." if resumed_step else "no checkpoint yet") in capsys.readouterr().err
    assert_same(last_weights(downloaded(s3, url)), last_weights(unbroken))
    assert not [key for key in s3.keys(url) if key.startswith(".model")]


def test_a_run_in_a_bucket_is_replaced_only_when_asked_and_others_files_stay(s3, shards, monkeypatch):
    url = f"{s3.url}/run"
    tiny.train(shards, url, RUN)
    s3.client.pipe({f"{url}/notes.txt": b"mine", f"{url}/model/notes.txt": b"mine"})
    move_to_new_host(monkeypatch)
    with pytest.raises(TrainingError, match=f"{url} already holds a run"):
        tiny.train(shards, url)
    tiny.train(shards, url, {"train.max_steps": 1}, overwrite=True)
    keys = s3.keys(url)
    assert {"notes.txt", "model/notes.txt"} < set(keys)
    assert {key.split("/")[1] for key in keys if key.startswith("checkpoints/")} == {"step-00000001"}


def test_a_job_stops_once_another_has_taken_over(s3, shards):
    url = f"{s3.url}/run"

    class TakesOver(freezeframe.Callback):
        def on_checkpoint(self, run, path):
            s3.client.pipe(f"{url}/.writer", b"another job")

    with pytest.raises(TrainingError, match="Another job has taken over"):
        tiny.train(shards, url, RUN, callbacks=[TakesOver()])
    assert not [key for key in s3.keys(url) if "step-00000004" in key]


def test_a_job_does_not_take_over_from_checkpoints_that_another_has_since_replaced(s3, shards, monkeypatch):
    url, real = f"{s3.url}/run", RemoteRunFolder.begin
    tiny.train(shards, url, {**RUN, "train.max_steps": 2})

    def begin_late(*arguments):
        monkeypatch.setattr(RemoteRunFolder, "begin", real)
        move_to_new_host(monkeypatch)
        tiny.train(shards, url, RUN, resume=True)
        real(*arguments)

    monkeypatch.setattr(RemoteRunFolder, "begin", begin_late)
    with pytest.raises(TrainingError, match="Another job is still writing"):
        tiny.train(shards, url, RUN, resume=True)
    assert "checkpoints/step-00000010/state.json" in s3.keys(url)


def test_an_output_that_cannot_be_written_is_refused_before_training(s3, shards):
    s3.proxy.spoil = lambda method, path: "403" if method == "PUT" else None
    with pytest.raises(RemoteError, match="access is denied"):
        tiny.train(shards, f"{s3.url}/run")
    assert not list(Path("cache").rglob("metrics.jsonl"))


ON_TWO_HOSTS = """
import os, sys
from freezeframe.cli import main
os.environ["FREEZEFRAME_CACHE"] += "-of-rank-" + os.environ["RANK"]
main(sys.argv[1:])
"""


@pytest.mark.long
def test_two_ranks_with_no_shared_disk_resume_one_processs_run(s3, shards):
    settings, url = {**RUN, "train.eps": 1e-3}, f"{s3.url}/run"
    tiny.train(s3.put(shards, f"{s3.url}/data"), url, {**settings, "train.max_steps": 3})
    Path("worker.py").write_text(ON_TWO_HOSTS)
    tiny.torchrun("train", url, "--resume", "train.max_steps=null", program=["worker.py"])
    tiny.train(shards, "one", settings)
    assert_same(last_weights(downloaded(s3, url)), last_weights(Path("one")), atol=2e-5)
