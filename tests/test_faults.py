"""Kills, signals, full disks, and machines that lack something."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml

import freezeframe
from freezeframe.cli import main
from freezeframe.core.errors import (
    ConfigError,
    DataError,
    DeviceError,
    MediaError,
    MediaErrorKind,
    ModelError,
    StorageError,
    TrainingError,
)
from freezeframe.datasets import loader
from freezeframe.datasets.clips import TrainingSamples
from freezeframe.media import reading
from freezeframe.storage import shards
from freezeframe.training.learners.torch_learner import TorchLearner
from tests import apart, tiny, videos
from tests.test_reading import FAULTY_DECODER
from tests.test_search import windows_of
from tests.tiny import assert_same, history, last_weights, train

RUN, INDEX = Path("run"), Path("index")


def assert_same_run(run, whole):
    assert_same(last_weights(run), last_weights(whole))
    assert history(run, "loss") == history(whole, "loss")
    assert (run / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()
    assert not list(run.rglob("*.partial"))


@pytest.mark.long
def test_twenty_random_kills_resume_to_the_weights_of_an_unbroken_run(clips):
    settings, rng = {"train.epochs": 8, "train.checkpoint_every": 1, "data.workers": 1}, random.Random(0)
    for _ in range(20):
        assert (
            apart.call(partial(apart.kill_at, RUN, rng.randint(1, 110)), train, clips, RUN, settings, resume=True)
            is None
        )
    assert max(history(RUN, "loss")) > 5, "the kills should also reach validations"
    train(clips, RUN, settings, resume=True)
    train(clips, "whole", settings)
    assert_same_run(RUN, Path("whole"))


@pytest.mark.parametrize("count", range(2, 12, 2))
def test_a_run_that_is_killed_as_it_begins_can_be_resumed(clips, count):
    assert apart.call(partial(apart.kill_at, RUN, count), train, clips, RUN) is None
    assert train(clips, RUN, {"train.max_steps": 1}, resume=True)["run"]["steps"] == 1


def test_a_full_disk_stops_a_run_and_costs_it_nothing(clips, trained):
    rng, settings = random.Random(0), {"train.epochs": 2, "train.checkpoint_every": 2}
    for _ in range(5):
        error = apart.call(
            partial(apart.fill_disk_at, RUN, rng.randint(5, 50)), train, clips, RUN, settings, resume=True
        )
        assert isinstance(error, StorageError)
        assert "No space left" in str(error)
    train(clips, RUN, settings, resume=True)
    assert_same_run(RUN, trained)


def index_in_small_shards(*arguments, **options):
    shards.SHARD_ROWS = 0.25
    return freezeframe.make_index(*arguments, **options)


@pytest.mark.parametrize("fault", [apart.kill_at, apart.fill_disk_at])
def test_an_index_outlasts_faults_while_its_library_changes(table, trained, fault):
    library, rng = table.parent, random.Random(0)
    apart.call(None, index_in_small_shards, trained, library, INDEX)
    for number in range(6):
        (library / f"clip{3 * number:02d}.mp4").unlink()
        videos.write(library / f"clip{3 * number + 1:02d}.mp4", 5 + number)
        videos.write(library / f"new{number}.mp4", 3)
        result = apart.call(partial(fault, INDEX, rng.randint(1, 20)), index_in_small_shards, trained, library, INDEX)
        assert result is None if fault is apart.kill_at else "No space left" in str(result)
        assert freezeframe.open_index(INDEX, unfinished=True).search("clip")
    assert freezeframe.make_index(trained, library, INDEX, prune=True)["kept"] >= 12
    freezeframe.make_index(trained, library, "fresh")
    assert pq.read_table(INDEX / "windows").num_rows == 24
    assert_same(windows_of(INDEX), windows_of(Path("fresh")), atol=1e-5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("command", ["train", "index", "preprocess"])
def test_a_signal_saves_the_work_and_ends_the_command(clips, trained, monkeypatch, capsys, request, command, number):
    # The tests may run under nohup, which a command respects.
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    Path("job.yaml").write_text(yaml.safe_dump(tiny.config(clips, RUN)))
    arguments, owner, method = {
        "train": (["job.yaml", "train.epochs=2", "--resume"], TorchLearner, "train"),
        "index": ([str(trained), str(clips.parent), "--out", "index"], shards.ShardWriter, "add"),
        "preprocess": (["job.yaml", "--out", "store"], shards.ShardWriter, "add"),
    }[command]
    real, calls = getattr(owner, method), []

    def signalled(*given):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(number)
        return real(*given)

    def status():
        with pytest.raises(SystemExit) as stop:
            main([command, *arguments, "--json", "-"])
        return stop.value.code

    monkeypatch.setattr(owner, method, signalled)
    assert status() == 128 + number
    assert "Stopped" in capsys.readouterr().err
    done = len(calls)
    assert status() == 0
    if command == "train":
        assert len(calls) == 10
        assert_same(last_weights(RUN), last_weights(trained))
    else:
        assert json.loads(capsys.readouterr().out)["kept"] == done < 24
        assert len(calls) == (48 if command == "index" else 24), "an index has windows and subtitles for each file"


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state.json", lambda data: data.replace(b'"step": 10', b'"step": 11')),
        ("state.json", lambda data: b""),
        ("optimizer.safetensors", lambda data: data[:-4] + b"oops"),
        ("model.safetensors", lambda data: data[: len(data) // 2]),
        ("tokenizer.json", lambda data: bytes(len(data))),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(clips, trained, capsys, name, damage):
    shutil.copytree(trained, RUN)
    path = RUN / "checkpoints/step-00000010" / name
    path.write_bytes(damage(path.read_bytes()))
    with (RUN / "metrics.jsonl").open("ab") as log:
        log.write(b'\0\0\xff{"step": 11}\n{"step": 12, "lo')  # What a power cut may leave.
    train(clips, RUN, {"train.epochs": 2}, resume=True)
    assert "Resuming after step 5" in capsys.readouterr().err
    assert_same_run(RUN, trained)


def test_damaged_weights_are_refused_and_a_lost_model_is_chosen_again(clips, trained, capsys):
    weights = shutil.copytree(trained, RUN) / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(ModelError, match=r"model\.safetensors is not as it was saved"):
        freezeframe.load(RUN)
    shutil.rmtree(RUN / "model")
    assert train(clips, RUN, {"train.epochs": 2}, resume=True)["run"]["best_step"] == 10
    assert "not as it was saved" not in capsys.readouterr().err


@pytest.mark.parametrize("damage", [lambda data: data[:-4] + b"oops", lambda data: data[:50]], ids=["bytes", "cut"])
def test_a_damaged_query_bank_is_named_and_never_used(clips, trained, capsys, damage):
    bank = shutil.copytree(trained, RUN) / "model/bank.safetensors"
    bank.write_bytes(damage(bank.read_bytes()))
    with pytest.raises(ConfigError, match="no query bank"):
        freezeframe.evaluate(RUN, clips, {"eval.rescore": "bank"})
    assert "bank.safetensors is damaged" in capsys.readouterr().err
    train(clips, RUN, {"train.epochs": 2}, resume=True)
    assert bank.read_bytes() == (trained / "model/bank.safetensors").read_bytes()


@pytest.mark.parametrize("step", [3, 5], ids=["in training", "in validation"])
def test_a_drive_that_is_unplugged_costs_no_step(table, monkeypatch, step):
    real, calls, settings = TorchLearner.train, [], {"train.epochs": 2}

    def unplugging(*given):
        calls.append(None)
        if len(calls) == step:
            table.parent.rename("away")
        return real(*given)

    monkeypatch.setattr(TorchLearner, "train", unplugging)
    with pytest.raises(DataError, match=f"Step {step} is saved"):
        train(table, RUN, settings)
    Path("away").rename(table.parent)
    assert train(table, RUN, settings, resume=True)["run"]["skipped"] == []
    assert len(calls) == 10
    train(table, "whole", settings)
    assert_same_run(RUN, Path("whole"))
    assert history(RUN, "val/t2v/MeanR") == history(Path("whole"), "val/t2v/MeanR")


def test_a_clip_that_comes_back_is_trained_on_again(table, monkeypatch):
    real, calls, clip = TorchLearner.train, [], table.with_name("clip03.mp4")

    def restoring(self, batch, *given):
        calls.append(3 in batch["video_id"])
        if len(calls) == 6:
            Path("away").rename(clip)
        return real(self, batch, *given)

    clip.rename("away")
    monkeypatch.setattr(TorchLearner, "train", restoring)
    assert train(table, RUN, {"train.epochs": 2, "data.holdout": 0})["run"]["skipped"] == []
    assert not any(calls[:6])
    assert any(calls[6:])


def fail_reads(monkeypatch, name, kind, times):
    """Makes the first reads of one file fail, and returns a list that grows with each attempt."""
    real, attempts = reading.Reader._ask, []

    def ask(self, task, clip, **request):
        if clip.path.endswith(name):
            attempts.append(request)
            if len(attempts) <= times:
                raise MediaError(clip.key, "a reason that names no kind", kind)
        return real(self, task, clip, **request)

    monkeypatch.setattr(reading.Reader, "_ask", ask)
    return attempts


@pytest.mark.parametrize("kind", [MediaErrorKind.TIMED_OUT, MediaErrorKind.CRASHED])
def test_a_validation_clip_that_fails_once_is_scored_in_later_epochs(clips, trained, monkeypatch, kind):
    held_out = pq.read_table(trained / "splits.parquet", filters=[("split", "=", "val")])["video"][0].as_py()
    fail_reads(monkeypatch, held_out, kind, times=1)
    train(clips, RUN, {"train.epochs": 2})
    ours, unbroken = history(RUN, "val/t2v/MeanR"), history(trained, "val/t2v/MeanR")
    assert ours[5] != unbroken[5]
    assert ours[10] == unbroken[10]


@pytest.mark.parametrize(
    ("kind", "failures", "expected_attempts", "skipped"),
    [("timed out", 1, 5, 0), ("crashed", 2, 5, 0), ("timed out", 99, 3, 1), ("corrupt", 1, 1, 1)],
)
def test_training_tries_a_clip_again_by_the_kind_of_its_error(
    clips, monkeypatch, kind, failures, expected_attempts, skipped
):
    attempts = fail_reads(monkeypatch, "clip03.mp4", MediaErrorKind(kind), failures)
    results = train(clips, RUN, {"train.epochs": 5, "data.holdout": 0})
    assert (len(attempts), len(results["run"]["skipped"])) == (expected_attempts, skipped)


def test_a_run_outlasts_whoever_reads_its_messages(clips, monkeypatch):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with os.fdopen(writing_end, "w") as broken, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", broken)
        assert train(clips, RUN)["run"]["steps"] == 5


def test_a_runs_config_may_be_copied_or_edited(trained):
    for name in ("project/model/net.py", "project/checkpoints/mine.pt"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("precious")
    shutil.copy(trained / "config.yaml", "project")
    with pytest.raises(TrainingError, match="no run wrote"):
        freezeframe.train("project/config.yaml", ["output=project"], overwrite=True)
    assert freezeframe.train("project/config.yaml", ["train.max_steps=1"])["run"]["output"] == "runs/config"
    config = shutil.copytree(trained, RUN) / "config.yaml"
    config.write_text(config.read_text().replace("  lr: 0.001", "  lr: 0.05"))
    with pytest.raises(ConfigError, match=r"train\.lr was 0\.001 and is now 0\.05"):
        freezeframe.train(RUN, resume=True)
    config.write_text(config.read_text() + "output: another\n")
    assert freezeframe.train(RUN, ["train.max_steps=1"], overwrite=True)["run"]["output"] == "another"


def test_no_result_replaces_an_input(table, trained, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(table), "--json", str(table)])
    assert "is an input" in capsys.readouterr().err
    for _ in range(2):
        freezeframe.evaluate(trained, table, export="vectors")
    pq.write_table(pq.read_table("vectors/captions.parquet").replace_schema_metadata(), "vectors/captions.parquet")
    with pytest.raises(StorageError, match="no export wrote"):
        freezeframe.evaluate(trained, table, export="vectors")


def test_a_run_goes_on_past_a_decoder_that_hangs_or_crashes(table, monkeypatch):
    videos.use_decoder(monkeypatch, FAULTY_DECODER)
    table.write_text(table.read_text() + "hangs.mp4,one\ncrashes.mp4,another\n")
    results = train(table, RUN, {"data.holdout": 0, "data.deadline": 2, "data.workers": 1, "train.batch_size": 2})
    assert {Path(clip["path"]).name for clip in results["run"]["skipped"]} == {"hangs.mp4", "crashes.mp4"}


def test_skipping_more_than_the_set_share_stops_any_command(table, trained):
    for number in range(13):
        table.with_name(f"clip{number:02d}.mp4").write_text("<html>")
    with pytest.raises(DataError, match=r"13 of 24 clips.*max_skipped=0\.5"):
        train(table, RUN, {"data.holdout": 0})
    commands = [
        partial(freezeframe.make_index, trained, table.parent, INDEX),
        partial(freezeframe.make_stores, tiny.config(table, RUN), "store"),
    ]
    for command in commands:
        with pytest.raises(DataError, match=r"7 of 24 clips.*max_skipped=0\.25"):
            command({"data.max_skipped": 0.25})
        assert json.dumps(command()).count("web page") == 13
    with pytest.raises(DataError, match=r"13 of the 24 clips.*eval\.max_skipped=0\.55"):
        freezeframe.evaluate(trained, table, {"data.max_skipped": 0.25})
    assert len(freezeframe.evaluate(trained, table, {"data.max_skipped": 0.6})["skipped"]) == 13


@pytest.mark.parametrize(("free", "warning"), [(0, "no loader workers"), (2 << 20, "through a pipe")])
def test_little_shared_memory_changes_no_step(clips, monkeypatch, capsys, free, warning):
    settings = {"data.workers": 2, "model.image_size": 192, "model.video.patch": 64, "train.mixup": {}}
    train(clips, "whole", settings)
    assert "/dev/shm" not in capsys.readouterr().err
    monkeypatch.setattr(loader, "free_shared_memory", lambda: free)
    train(clips, RUN, settings)
    assert warning in capsys.readouterr().err
    assert_same_run(RUN, Path("whole"))


@pytest.mark.long
def test_a_dev_shm_that_is_smaller_than_a_batch(clips):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    Path("job.yaml").write_text(yaml.safe_dump(tiny.config(clips, RUN)))
    settings = ["data.workers=2", "model.image_size=384", "model.video.patch=64"]
    command = [*mounted, sys.executable, "-m", "freezeframe", "train", "job.yaml", *settings]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "through a pipe" in done.stderr


def test_trouble_in_a_worker_is_one_sentence(clips, monkeypatch):
    def damaged(self, draw):
        raise shards.DamagedShardError("part-1.parquet", "a bad checksum")

    monkeypatch.setattr(TrainingSamples, "__getitem__", damaged)
    with pytest.raises(StorageError, match=r"^part-1\.parquet is damaged \(a bad checksum\)[^\n]+$"):
        train(clips, RUN, {"data.workers": 1})
    monkeypatch.setattr(TrainingSamples, "__getitem__", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(DeviceError, match=r"data\.workers"):
        train(clips, RUN, {"data.workers": 1}, overwrite=True)


def test_running_out_of_memory_names_the_settings(clips, monkeypatch):
    monkeypatch.setattr(TorchLearner, "train", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(DeviceError, match=r"Out of memory.*train\.batch_size"):
        train(clips, RUN)


WITHOUT_A_NETWORK = """
import freezeframe, huggingface_hub.utils._http as http
http.time.sleep = lambda seconds: None  # Between its retries.
for name in ("someone/whole", "someone/half", "someone/absent"):
    try:
        print(freezeframe.load(name, {"backend": "cpu"}).encode_text("rain").tolist())
    except freezeframe.FreezeframeError as error:
        print(error)
"""


def test_without_a_network_cached_models_load_and_others_are_named(siglip, tmp_path):
    commit = "a" * 40
    for name in ("whole", "half"):
        cached = tmp_path / f"hub/models--someone--{name}"
        shutil.copytree(siglip, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)
        (cached / ".no_exist" / commit).mkdir(parents=True)  # The hub said that it has none.
        (cached / ".no_exist" / commit / "tokenizer_config.json").touch()
    (tmp_path / f"hub/models--someone--half/snapshots/{commit}/preprocessor_config.json").unlink()
    with socket.socket() as deaf:  # It is ours, and takes no connections.
        deaf.bind(("127.0.0.1", 0))
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment.update(HF_HUB_OFFLINE="0", HF_HUB_CACHE=str(tmp_path / "hub"))
        environment.update(HF_ENDPOINT=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        done = subprocess.run(
            [sys.executable, "-c", WITHOUT_A_NETWORK], capture_output=True, text=True, env=environment
        )
    assert done.returncode == 0, done.stderr
    whole, half, absent = done.stdout.splitlines()
    assert whole.startswith("[["), whole
    assert_same(torch.tensor(json.loads(whole)), freezeframe.load(siglip).encode_text("rain"), atol=1e-6)
    assert "preprocessor_config.json" in half
    assert "config.json" in absent
    assert "network" in absent
