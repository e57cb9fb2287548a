"""Backbones, losses and callbacks from outside the package, and the examples of docs/extending.md."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import freezeframe
from freezeframe.benchmarking.throughput import bench
from freezeframe.config.loading import load_config
from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.models import Features, Loss, VideoBackbone, register_backbone, register_loss
from freezeframe.models.building import build_model
from freezeframe.models.settings import ModelSettings
from tests import plugins, tiny
from tests.tiny import assert_same, history, last_weights

RUN, PLAIN = Path("run"), Path("plain")
ROOT = Path(__file__).parents[1]
# A large epsilon keeps AdamW from turning rounding noise into a whole step.
EXTERNAL = {
    "model.video": {"backbone": "frame-convnet", "options": {"channels": 8}},
    "model.text": {"backbone": "bag-of-words", "width": 8},
    "loss": {"kind": "weighted-infonce", "options": {"alignment": 0.5}},
    "train.eps": 1e-3,
    "train.lr": 1e-2,
    "train.epochs": 2,
}


def all_weights(run):
    state = load_file(str(max((run / "checkpoints").glob("step-*")) / "optimizer.safetensors"))
    return {**last_weights(run), "log_variances": state["loss/log_variances"]}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes tests/plugins.py an installed package's entry point, for child processes."""
    record = tmp_path / "site/mine-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    groups = [f"[freezeframe.{group}]\nmine = {plugins.__name__}\n" for group in ("backbones", "losses")]
    (record / "entry_points.txt").write_text("".join(groups))
    paths = [str(record.parent), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


def test_they_train_and_the_model_saves_and_loads(clips):
    changes = {**EXTERNAL, "train.epochs": 30, "train.validate_every": 30, "data.holdout": 0, "data.memory_frames": 2}
    tiny.train(clips, RUN, changes)
    assert freezeframe.evaluate(RUN, clips)["t2v"]["R5"] > 60  # Chance is 21.
    assert all_weights(RUN)["log_variances"].abs().min() > 1e-2
    terms = [history(RUN, f"loss/{name}") for name in ("t2v", "v2t", "alignment")]
    assert {step: sum(term[step] for term in terms) for step in terms[0]} == pytest.approx(
        history(RUN, "loss"), abs=1e-5
    )


def test_grad_cache_equals_one_large_batch(clips, device):
    tiny.train(clips, PLAIN, {**EXTERNAL, "train.batch_size": 8})
    tiny.train(clips, RUN, {**EXTERNAL, "train.batch_size": 2, "train.accumulation": 4, "train.cache_embeddings": True})
    assert_same(all_weights(RUN), all_weights(PLAIN), atol=1e-5)


@pytest.mark.parametrize("grad_cache", [False, True])
@pytest.mark.long
def test_two_ranks_equal_one_through_entry_points(clips, installed, grad_cache, two_devices):
    tiny.train(clips, PLAIN, {**EXTERNAL, "train.batch_size": 8})
    Path("job.yaml").write_text(yaml.safe_dump(tiny.config(clips, RUN)))
    cached = {"train.batch_size": 2, "train.accumulation": 2, "train.cache_embeddings": True} if grad_cache else {}
    tiny.torchrun("train", "job.yaml", *(f"{key}={json.dumps(value)}" for key, value in {**EXTERNAL, **cached}.items()))
    assert_same(all_weights(RUN), all_weights(PLAIN), atol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "ipu"])
def test_a_resumed_run_keeps_the_loss_parameters(rack, clips, backend):
    tiny.train(clips, PLAIN, {**EXTERNAL, "backend": "cpu", "ipu": {}})
    common = {**EXTERNAL, "backend": backend, "ipu": {}}
    tiny.train(clips, RUN, {**common, "train.max_steps": 3})
    with pytest.raises(ConfigError, match=r"loss\.options was"):
        tiny.train(clips, RUN, {**common, "loss": {"kind": "weighted-infonce"}}, resume=True)
    tiny.train(clips, RUN, common, resume=True)
    assert_same(all_weights(RUN), all_weights(PLAIN), atol=0 if backend == "cpu" else 1e-4)
    assert history(RUN, "loss/alignment") == pytest.approx(history(PLAIN, "loss/alignment"), abs=1e-4)


def test_a_per_frame_backbone_gets_heads_and_stores(clips):
    tiny.train(clips, PLAIN, EXTERNAL)
    changes = {"model.init": "plain", "data.train": str(clips), "train.batch_size": 8, "data.store": "store"}
    stored = freezeframe.train("finetune-cached", {**changes, "train.epochs": 2, "output": "run"})
    assert "store" in stored["protocol"]["reader"]
    assert freezeframe.evaluate(RUN, "run/splits.parquet")["t2v"] == stored["t2v"]


def test_a_model_whose_backbone_is_not_installed_says_so(clips):
    tiny.train(clips, RUN, {**EXTERNAL, "train.max_steps": 1})
    description = RUN / "model/model.json"
    description.write_text(description.read_text().replace("frame-convnet", "someone-elses"))
    with pytest.raises(ConfigError, match=r"no video backbone 'someone-elses'.*--import tests.plugins"):
        freezeframe.load(RUN)


@register_backbone("batch-normed")
class BatchNormed(plugins.FrameConvNet):
    def __init__(self, architecture):
        super().__init__(architecture)
        self.norm = torch.nn.BatchNorm2d(self.options.channels)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, frames):
        return super().forward(frames * self.gain.item())  # Meta tensors have no items.


BATCH_NORMED = {**EXTERNAL, "model.video": {"backbone": "batch-normed"}}


@pytest.mark.parametrize(("frozen", "moves"), [(None, True), (1, False), ("all", False)])
def test_frozen_batch_normalisation_keeps_its_statistics(clips, frozen, moves):
    tiny.train(clips, RUN, {**BATCH_NORMED, "train.freeze_video": frozen, "train.max_steps": 1})
    assert bool(last_weights(RUN)["video.norm.running_mean"].any()) == moves


def test_bench_counts_a_backbone_that_needs_values(clips):
    changes = [f"{key}={json.dumps(value)}" for key, value in BATCH_NORMED.items()]
    assert bench(load_config(tiny.config(clips, RUN), changes, "bench"), calls=1)["model_gflops"] > 0


def test_a_backbones_fingerprint_covers_its_buffers(clips):
    tiny.train(clips, RUN, {**BATCH_NORMED, "train.max_steps": 1})
    backbone = build_model(ModelSettings(init="run")).network.video
    before = backbone.fingerprint()
    backbone.gain += 1
    assert backbone.fingerprint() != before


@register_backbone("too-narrow")
class TooNarrow(VideoBackbone):
    def forward(self, frames):
        return Features(torch.zeros(len(frames), 3))


@register_loss("unnamed")
class Unnamed(Loss):
    def forward(self, inputs):
        return inputs.t2v.similarity.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.video": {"backbone": "frame-convnt"}}, "frame-convnet"),
        ({"model.video": {"backbone": "frame-convnet", "options": {"chanels": 2}}}, "no setting 'chanels'"),
        ({"model.video": {"backbone": "too-narrow"}}, r"shape \(4, 3\), not \(4, 16\)"),
        ({"loss": {"kind": "unnamed"}}, "must return a dict"),
        ({"loss": {"kind": "softmax", "options": {"margin": 1}}}, "no setting 'margin'"),
        ({"model.video": "frame-convnet"}, "model.video.backbone=frame-convnet"),
        ({"train.drop_patches": 0.5}, "no patch dropout"),
        ({"model.reranker": {"video": "patches"}}, "needs tokens"),
    ],
)
def test_mistakes_are_named(clips, changes, message):
    with pytest.raises((ConfigError, ModelError), match=message):
        tiny.train(clips, RUN, {**EXTERNAL, **changes})


class Recorder(freezeframe.Callback):
    def __init__(self, stop_in=None):
        self.calls, self.rows, self._stop_in = [], [], stop_in

    def _record(self, hook, run):
        self.calls.append((hook, run.step))
        if (hook, run.step) == self._stop_in:
            run.request_stop()

    def on_train_start(self, run):
        self._record("start", run)

    def on_step_end(self, run, losses):
        self._record("step", run)

    def on_log(self, run, metrics):
        self.rows.append({"step": run.step, **metrics})

    def on_validation_end(self, run, metrics):
        self._record("validation", run)

    def on_checkpoint(self, run, path):
        assert_same(dict(run.network.state_dict()), load_file(str(path / "model.safetensors")))
        self._record("checkpoint", run)

    def on_train_end(self, run):
        self._record("end", run)


def test_callbacks_are_called_in_order_and_change_nothing(clips, trained):
    recorder = Recorder()
    tiny.train(clips, RUN, {"train.epochs": 2}, callbacks=[recorder])
    epochs = [
        [*(("step", last - n) for n in range(4, -1, -1)), ("validation", last), ("checkpoint", last)]
        for last in (5, 10)
    ]
    assert recorder.calls == [("start", 0), *epochs[0], *epochs[1], ("end", 10)]
    assert recorder.rows == [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
    assert_same(last_weights(RUN), last_weights(trained))


@pytest.mark.parametrize("stop_in", [("start", 0), ("step", 3), ("checkpoint", 4), ("validation", 5)])
def test_a_callback_stops_a_run_that_then_resumes_exactly(clips, trained, stop_in, device):
    changes = {"train.epochs": 2, "train.checkpoint_every": 4}
    results = tiny.train(clips, RUN, changes, callbacks=[Recorder(stop_in)])
    assert results["run"]["steps"] == results["run"]["best_step"] == stop_in[1]
    tiny.train(clips, RUN, changes, resume=True)
    assert_same(last_weights(RUN), last_weights(trained))


def test_what_is_not_a_callback_is_refused(clips):
    class Mistyped(freezeframe.Callback):
        def on_validation_ends(self, run, metrics): ...

    for wrong, message in ((Recorder, "instances"), (print, "instances"), (Mistyped(), "on_validation_end'")):
        with pytest.raises(ConfigError, match=message):
            tiny.train(clips, RUN, callbacks=[wrong])


def test_the_examples_in_the_docs_run(clips):
    shutil.copytree(clips.parent, "clips", ignore=shutil.ignore_patterns("*.csv"))
    for row in csv.DictReader(clips.read_text().splitlines()):
        Path("clips", row["video"]).with_suffix(".txt").write_text(row["caption"])
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    # They run in another process, so that what they register stays there.
    done = subprocess.run([sys.executable, "-c", "\n".join(examples)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = Path("runs/extended")
    assert list(history(run, "loss/triplet")) == [2], "the callback stops it after one epoch"
    assert last_weights(run)["video.stem.weight"].shape[0] == 16


UNTOUCHED = """
import ctypes, logging, os, random, signal, sys, warnings
# What these libraries do as they are imported is their own affair.
import huggingface_hub, numpy, pyarrow.parquet, rich.progress, tokenizers, torch, torchvision.transforms.v2

def state():
    root, own = logging.getLogger(), logging.getLogger("freezeframe")
    return {
        "environment": dict(os.environ),
        "logging": (root.level, root.handlers[:], own.level, own.handlers[:], own.propagate),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_float32_matmul_precision()),
    }

symbols = []
sys.addaudithook(lambda event, arguments: symbols.append(arguments[1]) if event == "ctypes.dlsym" else None)
before = state()
import freezeframe
model = freezeframe.load(sys.argv[1], {"threads": 1})
model.encode_text("a clip"), model.encode_video(sys.argv[2])
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
assert "mallopt" not in symbols
"""


def test_importing_and_embedding_change_no_process_wide_state(trained, clips):
    command = [sys.executable, "-c", UNTOUCHED, trained, clips.with_name("clip00.mp4")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
