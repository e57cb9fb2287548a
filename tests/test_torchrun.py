"""Two gloo ranks against one process."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import freezeframe
from tests import tiny
from tests.tiny import assert_same, history, last_weights, torchrun

RUN, ONE = Path("run"), Path("one")
# A large epsilon keeps AdamW from turning rounding noise in a gradient that should be zero into a whole step.
COMMON = {"train.eps": 1e-3, "train.epochs": 2, "loss.learn_temperature": True, "train.checkpoint_every": 2}


def job(table, changes):
    return tiny.job_file(table, RUN, {**COMMON, **changes})


@pytest.fixture
def table(clips, tmp_path):
    """With one clip missing."""
    folder = shutil.copytree(clips.parent, tmp_path / "clips")
    (folder / "clip05.mp4").unlink()
    return folder / "captions.csv"


@pytest.mark.parametrize(
    ("two", "one"),
    [
        ({"train.batch_size": 2, "train.accumulation": 2, "loss.queue": 3}, {"train.batch_size": 4}),
        (
            {"train.batch_size": 2, "train.accumulation": 2, "train.cache_embeddings": True},
            {"train.batch_size": 8, "train.accumulation": 1},
        ),
        ({"train.batch_size": 2, "ipu.replicas": 2}, {}),
        (
            {"train.batch_size": 3, "train.mixup": {}, "model.reranker": {}, "eval.frames": [1, 2]},
            {"train.accumulation": 2, "train.cache_embeddings": True},
        ),
    ],
    ids=["gathered", "cached", "rehearsal", "mixup and reranker"],
)
def test_two_ranks_give_one_ranks_weights(table, two, one, two_devices):
    results = json.loads(torchrun("train", job(table, two), "--json", "-").stdout)
    expected = tiny.train(table, ONE, {**COMMON, **two, **one})
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)
    assert (results["t2v"], results["run"]["skipped"]) == (expected["t2v"], expected["run"]["skipped"])
    assert history(RUN, "loss") == pytest.approx(history(ONE, "loss"), rel=1e-3)


def test_each_sample_is_scored_once(table, trained):
    results, expected = (
        json.loads(torchrun("eval", str(trained), str(table), "eval.max_skipped=1", "--json", "-").stdout),
        freezeframe.evaluate(trained, table, ["eval.max_skipped=1"]),
    )
    assert (results["videos"], results["captions"]) == (23, 46)
    assert all(results[key] == expected[key] for key in ("t2v", "v2t", "skipped"))


LOSES_A_WORKER = """
import os, signal, sys
from freezeframe.cli import main
from freezeframe.training.trainer import Trainer
real = Trainer._train_step
def train_step(self, batch):
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], self.step) == ("1", "0", 7):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, batch)
Trainer._train_step = train_step
main(sys.argv[1:])
"""


@pytest.mark.long
def test_a_restart_after_a_lost_worker_carries_on(clips):
    Path("worker.py").write_text(LOSES_A_WORKER)
    done = torchrun("train", job(clips, {"train.batch_size": 2}), "--overwrite", restarts=1, program=["worker.py"])
    assert "Resuming after step 6" in done.stderr
    tiny.train(clips, ONE, COMMON)
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)
    assert list(history(RUN, "loss")) == list(range(1, 11))


FAILS_AS_UNDER_NCCL = """
import os, sys, time
import torch.distributed
from freezeframe.cli import main
from freezeframe.core.errors import DataError
from freezeframe.training.trainer import Trainer
real = Trainer._train_step
def train_step(self, batch):
    if self.step == 2:
        if os.environ["RANK"] == "1":
            open("failed", "w").close()
            raise DataError("the disk of rank one has gone")
        time.sleep(3600)  # Unlike gloo, NCCL does not notice that a peer has gone.
    return real(self, batch)
Trainer._train_step = train_step
torch.distributed.destroy_process_group = lambda: time.sleep(3600)  # It waits for the other rank.
main(sys.argv[1:])
"""


@pytest.mark.long
def test_a_rank_that_fails_ends_the_job_with_its_own_error(clips):
    Path("worker.py").write_text(FAILS_AS_UNDER_NCCL)
    done = torchrun("train", job(clips, {"train.batch_size": 2}), program=["worker.py"], status=1)
    assert "the disk of rank one has gone" in done.stderr
    assert time.time() - Path("failed").stat().st_mtime < 60


@pytest.fixture
def two_hosts():
    """The names of two network namespaces, joined only by a cable between their `wire` interfaces."""
    names = [f"freezeframe-{os.getpid()}-{node}" for node in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for node, name in enumerate(names):
        commands += [f"-n {name} address add 192.0.2.{node + 1}/24 dev wire"]
        commands += [f"-n {name} link set {interface} up" for interface in ("wire", "lo")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.long
def test_two_nodes_give_one_processs_weights(two_hosts, clips):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=192.0.2.1"]
    command = ["-m", "freezeframe", "train", job(clips, {"train.batch_size": 2})]
    nodes = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *launcher, f"--node_rank={node}", *command],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "wire"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for node, host in enumerate(two_hosts)
    ]
    try:
        messages = [node.communicate(timeout=200)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], messages
    tiny.train(clips, ONE, COMMON)
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)


@pytest.mark.long
def test_two_ranks_cross_validate_as_one_does(block_settings):
    settings = {**block_settings, "train.eps": 1e-3, "train.lr": 3e-4, "train.epochs": 8}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    results = json.loads(torchrun("train", "finetune", *arguments, "output=run", "--json", "-").stdout)
    expected = freezeframe.train("finetune", {**settings, "output": "one"})
    assert results["cross_validation"]["rows"] == expected["cross_validation"]["rows"]
    assert results["zero_shot"]["t2v"] == expected["zero_shot"]["t2v"]
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)
