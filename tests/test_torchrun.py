"""Two gloo ranks against one process."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import freezeframe
from freezeframe.config.loading import load_config
from tests import tiny
from tests.tiny import assert_same, history, last_weights, torchrun

RUN, ONE = Path("run"), Path("one")
# A large epsilon keeps AdamW from turning rounding noise in a gradient that should be zero into a whole step.
COMMON = {"train.eps": 1e-3, "train.epochs": 2, "loss.learn_temperature": True, "train.checkpoint_every": 2}


def job(table, changes):
    config = load_config(tiny.config(table, RUN), {**COMMON, **changes})
    Path("job.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return "job.yaml"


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
def test_two_ranks_give_one_ranks_weights(table, two, one):
    results = json.loads(torchrun("train", job(table, two), "--json", "-").stdout)
    expected = tiny.train(table, ONE, {**COMMON, **two, **one})
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)
    assert (results["t2v"], results["run"]["skipped"]) == (expected["t2v"], expected["run"]["skipped"])
    assert history(RUN, "loss") == pytest.approx(history(ONE, "loss"), rel=1e-3)


def test_each_sample_is_scored_once(table, trained):
    results, expected = (
        json.loads(torchrun("eval", str(trained), str(table), "--json", "-").stdout),
        freezeframe.evaluate(trained, table),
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


def test_a_restart_after_a_lost_worker_carries_on(clips):
    Path("worker.py").write_text(LOSES_A_WORKER)
    done = torchrun("train", job(clips, {"train.batch_size": 2}), "--overwrite", restarts=1, program=["worker.py"])
    assert "Resuming after step 6" in done.stderr
    tiny.train(clips, ONE, COMMON)
    assert_same(last_weights(RUN), last_weights(ONE), atol=2e-5)
    assert list(history(RUN, "loss")) == list(range(1, 11))
