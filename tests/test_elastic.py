"""Resuming on another number of processes or replicas, and sharded runs, against one unbroken process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.training.schedule import BatchLayout
from tests import libraries, tiny
from tests.tiny import assert_same, history, last_weights

# A large epsilon keeps AdamW from turning rounding noise in a gradient that should be zero into a whole step.
COMMON = {"train.eps": 1e-3, "train.epochs": 2, "loss.learn_temperature": True, "train.clip_norm": 0.5}
BROKEN = {"train.max_steps": 3}
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a current torch")

# Starting torchrun takes longer than several tiny runs. Each job also notes what its rank holds.
JOBS = """
import json, os, sys
import freezeframe

def held(tensors):
    local = [getattr(tensor, "to_local", lambda: tensor)() for tensor in tensors]
    return sum(tensor.untyped_storage().nbytes() for tensor in local)

class Weighs(freezeframe.Callback):
    def on_train_end(self, run):
        moments = [value for state in run.learner._optimizer.state.values() for value in state.values()]
        with open(f"{run.task.config.output}-held-{os.environ['RANK']}", "w") as file:
            json.dump([held(run.network.parameters()), held(moments)], file)

for config, overrides, resume in json.loads(sys.argv[1]):
    freezeframe.train(config, overrides, resume=resume, callbacks=[Weighs()])
"""


def on_two_ranks(table, *jobs):
    """Each job is an output, settings, and whether it resumes."""
    Path("jobs.py").write_text(JOBS)
    listed = [(tiny.config(table, output), {**COMMON, **settings}, resume) for output, settings, resume in jobs]
    return tiny.torchrun(json.dumps(listed), program=["jobs.py"])


def on_one(table, output, settings, **options):
    return tiny.train(table, output, {**COMMON, **settings}, **options)


def assert_same_run(run, expected):
    assert_same(last_weights(Path(run)), last_weights(Path(expected)), atol=2e-5)
    assert history(Path(run), "loss") == pytest.approx(history(Path(expected), "loss"), rel=1e-3)


def test_two_ranks_resume_as_one_and_one_as_two(clips, two_devices):
    accumulated = {"train.accumulation": 2, "loss.queue": 3}
    cached = {**accumulated, "train.cache_embeddings": True}
    cases = {"plain": {}, "accumulated": accumulated, "cached": cached}
    for name, settings in cases.items():
        on_one(clips, f"{name}-unbroken", settings)
        on_one(clips, f"{name}-grown", {**settings, **BROKEN})
    halves = {name: {**settings, "train.batch_size": 2} for name, settings in cases.items()}
    growing = [(f"{name}-grown", settings, True) for name, settings in cases.items()]
    on_two_ranks(clips, *growing, *((f"{name}-shrunk", {**half, **BROKEN}, False) for name, half in halves.items()))
    shutil.copytree("plain-shrunk", "plain-retyped")
    on_one(clips, "plain-retyped", {}, resume=True)
    assert_same_run("plain-retyped", "plain-unbroken")
    for name, half in halves.items():
        on_one(clips, f"{name}-shrunk", half, resume=True)
        assert_same_run(f"{name}-shrunk", f"{name}-unbroken")
        assert_same_run(f"{name}-grown", f"{name}-unbroken")


@pytest.mark.parametrize("cached", [False, True])
def test_a_rehearsal_resumes_on_other_replicas(clips, cached):
    settings = {"train.batch_size": 2, "train.cache_embeddings": cached, "ipu.replicas": 2}
    on_one(clips, "unbroken", settings)
    on_one(clips, "run", {**settings, **BROKEN})
    with pytest.raises(TrainingError, match=r"3 replicas cannot share evenly\. Resume on 1, 2"):
        on_one(clips, "run", {**settings, "ipu.replicas": 3}, resume=True)
    on_one(clips, "run", {**settings, "ipu.replicas": 1}, resume=True)
    assert_same_run("run", "unbroken")


def test_settings_that_change_the_global_batch_are_refused_and_others_keep_the_negatives(clips):
    on_one(clips, "run", BROKEN)
    with pytest.raises(ConfigError, match=r"train\.batch_size was 4 and is now 2, which changes the global batch"):
        on_one(clips, "run", {"train.batch_size": 2}, resume=True)
    on_one(clips, "run", {"train.batch_size": 2, "train.accumulation": 2}, resume=True)
    on_one(clips, "unbroken", {})
    assert_same_run("run", "unbroken")


@given(*[st.integers(1, 8)] * 4, st.booleans(), st.booleans())
def test_a_layout_that_is_spread_anew_keeps_its_sizes(size, accumulation, before, after, cached, on_ipus):
    old, asked = (BatchLayout(size, accumulation, count, 1, cached, on_ipus) for count in (before, after))
    new = asked.spreading(old.samples_per_step, old.samples_per_loss)
    if new is None:
        assert before % after
        return
    assert (new.samples_per_step, new.samples_per_loss) == (old.samples_per_step, old.samples_per_loss)
    assert (new.replicas, new.accumulation % new.cached_losses) == (after, 0)
    assert new.micro_batch <= size


@needs_fsdp
def test_sharded_ranks_equal_one_process_hold_half_and_share_its_checkpoints(clips, siglip, two_devices):
    # Five clips validate, so that one rank has a batch more than the other.
    uneven = {"data.holdout": 5, "eval.batch_size": 2}
    lora = {"model": {"init": siglip, "image_size": None, "max_tokens": None, "lora": {"rank": 2}, "heads": True}}
    cached = {"train.accumulation": 2, "train.cache_embeddings": True, "train.recompute": True}
    cases = {"whole": uneven, "lora": {**uneven, **lora, **cached}}
    sharded = {name: {**settings, "train.fsdp": True, "train.batch_size": 2} for name, settings in cases.items()}
    expected = {name: on_one(clips, f"{name}-one", settings) for name, settings in cases.items()}
    on_one(clips, "into-fsdp", {**uneven, **BROKEN})
    jobs = [(name, settings, False) for name, settings in sharded.items()]
    jobs += [("into-fsdp", sharded["whole"], True), ("from-fsdp", {**sharded["whole"], **BROKEN}, False)]
    on_two_ranks(clips, *jobs)
    on_one(clips, "from-fsdp", uneven, resume=True)

    for name in ("into-fsdp", "from-fsdp"):
        assert_same_run(name, "whole-one")
    for name in cases:
        assert_same_run(name, f"{name}-one")
        assert json.loads(Path(name, "results.json").read_text())["t2v"] == expected[name]["t2v"]
        models = [freezeframe.load(run).module.state_dict() for run in (name, f"{name}-one")]
        assert_same(*models, atol=2e-5)
    whole = sum(4 * weight.numel() for weight in last_weights(Path("whole")).values())
    for rank in (0, 1):
        weights, moments = json.loads(Path(f"whole-held-{rank}").read_text())
        assert (weights / whole, moments / whole / 2) == pytest.approx((0.5, 0.5), abs=0.02)


@needs_fsdp
@libraries.needs_current
@pytest.mark.long
def test_other_libraries_models_train_sharded(clips):
    cases = {}
    for make, lora in ((libraries.videoprism, None), (libraries.qwen_vl, {"rank": 2})):
        name = make.__name__
        libraries.saved(make, Path(f"{name}-start"))
        model = {"init": f"{name}-start", "image_size": None, "max_tokens": None, "lora": lora}
        cases[name] = {"model": model, "data.holdout": 5, "train.epochs": 1, "eval.batch_size": 2}
        on_one(clips, f"{name}-one", cases[name])
    sharded = {"train.fsdp": True, "train.batch_size": 2}
    on_two_ranks(clips, *((name, {**settings, **sharded}, False) for name, settings in cases.items()))
    files = sorted(clips.parent.glob("*.mp4"))[:2]
    for name in cases:
        assert_same_run(name, f"{name}-one")
        assert_same(*(freezeframe.load(run).encode_video(files) for run in (name, f"{name}-one")), atol=1e-4)
