"""Two instances, as real MPI processes over the double, against one process."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import freezeframe
from tests import tiny
from tests.conftest import DOUBLES
from tests.test_ipu import CPU, PIPELINE, RUN, STEPS
from tests.tiny import assert_same, history, last_weights

pytestmark = pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI's mpirun")
INSTANCES = {**PIPELINE, "backend": "auto", "ipu.replicas": 2, "train.accumulation": 3, "train.epochs": 4}

# The command line, with a record of the clips that it validates, and with whatever fault the test names.
WORKER = """
import os, signal, sys
from freezeframe.cli import main
from freezeframe.core.errors import DataError
from freezeframe.datasets.clips import EvalSamples
from freezeframe.training.trainer import Trainer
rank, fault = os.environ["OMPI_COMM_WORLD_RANK"], os.environ["FAULT"].split()
real_step, real_sample = Trainer._train_step, EvalSamples.__getitem__
def train_step(self, batch):
    if fault == ["signal", rank] and self.step == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    if fault == ["error", rank] and self.step == 1:
        raise DataError("the disk of instance one has gone")
    return real_step(self, batch)
def sample(self, video):
    with open(f"validated-{rank}", "a") as file:
        print(video, file=file)
    return real_sample(self, video)
Trainer._train_step, EvalSamples.__getitem__ = train_step, sample
main(sys.argv[1:])
"""


def poprun(*arguments, replicas=2, fault="", status=0, command="train"):
    Path("worker.py").write_text(WORKER)
    environment = {
        "DOUBLE_REPLICAS": str(replicas),
        "FAULT": fault,
        "PYTHONPATH": os.pathsep.join([str(DOUBLES), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }
    launcher = ["mpirun", "-np", "2", "--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
    # They talk through shared memory and loopback alone, and yield their cores while they wait.
    modules = {"btl": "self,vader", "pml": "ob1", "oob_tcp_if_include": "lo", "mpi_yield_when_idle": "1"}
    environment.update({f"OMPI_MCA_{name}": value for name, value in modules.items()})
    whole = [*launcher, sys.executable, "worker.py", command, *arguments, "--json", "-"]
    done = subprocess.run(whole, env={**os.environ, **environment}, capture_output=True, text=True, timeout=200)
    assert done.returncode == status, done.stderr
    return done


def test_grad_cache_on_two_instances_of_two_replicas_equals_one_large_batch_across_a_resume(clips):
    common = {"train.epochs": 10, "loss.learn_temperature": True, "data.holdout": 0, "train.validate_every": 10}
    job = tiny.job_file(clips, RUN, {**INSTANCES, **common, "ipu.replicas": 4, "train.cache_embeddings": True})
    assert "the loss sees 23 negatives" in poprun(job, "train.max_steps=5", replicas=4).stderr
    assert "Resuming after step 5" in poprun(job, "--resume", replicas=4).stderr
    tiny.train(clips, CPU, {**STEPS, **common, "train.batch_size": 24})
    assert history(RUN, "loss") == pytest.approx(history(CPU, "loss"), rel=1e-4)
    assert max(history(RUN, "loss")) == 10
    assert_same(last_weights(RUN), last_weights(CPU), atol=2e-5)
    assert abs(last_weights(RUN)["logit_scale"] - 2.9957) > 1e-2, "the temperature must have moved"


def test_a_signal_to_either_instance_saves_and_the_run_resumes_exactly(clips):
    job = tiny.job_file(clips, RUN, {**INSTANCES, "train.validate_every": 4})
    stopped = poprun(job, fault="signal 1", status=143)
    assert stopped.stderr.count("Back end") == 1
    assert (RUN / "checkpoints/step-00000002/state.json").is_file()
    shutil.move(RUN, "first")
    poprun(job, fault="signal 0", status=143)
    assert_same(last_weights(RUN), last_weights(Path("first")))
    assert json.loads(poprun(job, "--resume").stdout)["run"]["steps"] == 4
    poprun(job, "output=whole")
    assert_same(last_weights(RUN), last_weights(Path("whole")))
    tiny.train(clips, CPU, {**INSTANCES, "backend": "cpu"})
    assert_same(last_weights(RUN), last_weights(CPU), atol=2e-5)
    assert history(RUN, "loss") == pytest.approx(history(CPU, "loss"), rel=1e-4)


def test_each_validation_clip_is_scored_once_and_time_runs_out_for_both(table):
    # The first instance gets twelve clips of which it can read eight, so it has fewer calls to make than the second.
    for number in (0, 2, 4, 6):
        table.with_name(f"clip{number:02d}.mp4").write_text("<html>")
    changes = {
        **INSTANCES,
        "data.val": str(table),
        "data.allow_overlap": True,
        "eval.max_skipped": 1,
        "eval.batch_size": 1,
        "eval.frames": [1, 2],
    }
    results = json.loads(poprun(tiny.job_file(table, RUN, changes), "train.max_minutes=0.0001").stdout)
    first, second = (list(map(int, Path(f"validated-{rank}").read_text().split())) for rank in (0, 1))
    assert (first, second) == (2 * list(range(0, 24, 2)), 2 * list(range(1, 24, 2)))  # A validation, and the test.
    expected = tiny.train(table, CPU, {**changes, "backend": "cpu", "train.max_steps": 1})
    assert (results["run"]["steps"], results["videos"]) == (1, 20)
    assert all(results[key] == expected[key] for key in ("t2v", "v2t", "skipped"))


def test_an_instance_that_fails_ends_the_job_with_its_own_error(clips):
    start = time.monotonic()
    done = poprun(tiny.job_file(clips, RUN, INSTANCES), fault="error 1", status=1)
    assert "the disk of instance one has gone" in done.stderr
    assert "timed out" not in done.stderr
    assert time.monotonic() - start < 60


def test_two_instances_divide_the_clips_that_they_embed(clips, trained):
    poprun(str(trained), str(clips.parent), "--out", "vectors", "ipu.replicas=2", "eval.batch_size=2", command="embed")
    rows = pq.read_table("vectors").sort_by("video")
    files = sorted(map(str, clips.parent.glob("*.mp4")))
    assert rows["video"].to_pylist() == files
    expected = freezeframe.load(trained).encode_video(files)
    assert_same(torch.tensor(rows["embedding"].to_pylist()), expected, atol=5e-3)
    shares = [Path(f"validated-{rank}").read_text().split() for rank in (0, 1)]
    assert sorted(map(int, shares[0] + shares[1])) == list(range(24))
    assert all(shares)
