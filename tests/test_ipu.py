"""The IPU back end against the CPU's.

Tests that take `ipu` run against the double and, under `pytest -m ipu`, against real PopTorch.
"""

import math
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import freezeframe
from freezeframe.backends.choosing import choose_backend
from freezeframe.benchmarking.throughput import bench
from freezeframe.config.loading import load_config
from freezeframe.core.errors import ConfigError, DeviceError, TrainingError
from freezeframe.models.losses import InfoNCELoss
from freezeframe.runs import folder as run_folder
from tests import pretrained, tiny, videos
from tests.tiny import assert_same, history, last_weights

RUN, CPU = Path("run"), Path("cpu")
# 20 training videos make two calls of 8 rows an epoch. A large epsilon keeps AdamW from turning rounding noise in
# a gradient that should be zero into a whole step.
STEPS = {"train.batch_size": 2, "train.epochs": 5, "train.eps": 1e-3, "train.lr_new": 3e-3, "eval.batch_size": 3}
PIPELINE = {**STEPS, "ipu.ipus": 2, "train.accumulation": 4, "ipu.executable_cache": "cache"}


class Sdk:
    def __init__(self, backend, slack):
        self.backend, self.slack = backend, slack

    def train(self, clips, changes, output=RUN, **options):
        return tiny.train(clips, output, {**PIPELINE, "backend": self.backend, **changes}, **options)

    def assert_trains_as_the_cpu(self, clips, changes):
        results = self.train(clips, changes)
        expected = self.train(clips, {**changes, "backend": "cpu"}, CPU)
        assert results["protocol"]["backend"] == self.backend
        assert results["videos"] == expected["videos"]
        assert history(RUN, "loss") == pytest.approx(history(CPU, "loss"), rel=10 * self.slack, abs=self.slack)
        assert history(RUN, "val/t2v/MeanR") == pytest.approx(history(CPU, "val/t2v/MeanR"), abs=100 * self.slack)
        assert_same(last_weights(RUN), last_weights(CPU), atol=self.slack)


@pytest.fixture(params=["double", *(pytest.param(name, marks=pytest.mark.ipu) for name in ("hardware", "emulator"))])
def ipu(request, monkeypatch):
    if request.param == "double":
        monkeypatch.delitem(sys.modules, "poptorch", raising=False)
        request.getfixturevalue("rack")
        return Sdk("ipu", 2e-5)
    import poptorch

    if request.param == "hardware" and not poptorch.ipuHardwareIsAvailable(4):
        pytest.skip("PopTorch finds no set of 4 IPUs")
    # An IPU's GELU is the tanh approximation, up to 5e-4 from torch's. Ten steps move weights by 1e-2.
    return Sdk("ipu" if request.param == "hardware" else "ipu-model", 2e-3)


@pytest.fixture
def double(rack):
    return Sdk("ipu", 2e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"ipu.ipus": 1, "train.accumulation": 1, "ipu.replicas": 2, "ipu.device_iterations": 2, "train.max_steps": 10},
        {"ipu.loader": "async", "loss.learn_temperature": True, "train.validate_first": True, "ipu.recompute": "none"},
        {"ipu.loader": "async-rebatched", "data.workers": 1, "loss.kind": "sigmoid", "train.freeze_text": 1},
        {"train.curriculum": [{"frames": 1, "share": 0.5}], "ipu.loader": "async", "loss.queue": 2},
        {"loss.queue": 5, "ipu.optimizer_state": "off-chip", "ipu.recompute": "stages"},
        {"train.mixup.domain": "data", "ipu.loader": "async-rebatched", "data.workers": 1},
        {"train.mixup.domain": "embedding", "train.batch_size": 3, "train.accumulation": 3},
        {"ipu.placement": {"text": [1] * 4, "video": [0, 0, 0, 1]}, "train.freeze_text": "all"},
    ],
    ids=[
        "pipeline",
        "replicas",
        "async",
        "rebatched",
        "curriculum",
        "queue",
        "split screen",
        "mixed features",
        "video first",
    ],
)
def test_ten_steps_equal_the_cpus(ipu, clips, changes):
    ipu.assert_trains_as_the_cpu(clips, changes)
    assert max(history(RUN, "loss")) == 10
    start = tiny.train(clips, "start", {"train.lr": 0, "train.max_steps": 1})["run"]["output"]
    moved = (
        last_weights(RUN)["video.blocks.0.mlp.up.weight"] - last_weights(Path(start))["video.blocks.0.mlp.up.weight"]
    )
    assert moved.abs().max() > 3 * ipu.slack, "the comparison must be able to fail"


@pytest.mark.parametrize(
    "changes",
    [
        {"ipu.replicas": 2, "train.accumulation": 4},
        {"loss.kind": "sigmoid", "train.clip_norm": None, "loss.queue": 5, "train.freeze_text": "all"},
        {"train.mixup.domain": "embedding", "train.curriculum": [{"frames": 1, "share": 0.5}]},
    ],
    ids=["replicas", "sigmoid and queue", "mixup and curriculum"],
)
def test_grad_cache_equals_the_cpus(ipu, clips, changes):
    cached = {"train.cache_embeddings": True, "loss.learn_temperature": True, "train.weight_decay": 0.5}
    ipu.assert_trains_as_the_cpu(clips, {**cached, **changes})


def test_grad_cache_with_hard_negatives_equals_one_large_batch(ipu, clips, tmp_path):
    rows = [(clips.with_name(f"clip{n:02d}.mp4"), f"clip n{n}", f"rain n{n % 5}") for n in range(24)]
    table = videos.write_table(tmp_path / "t.csv", rows, ("video", "caption", "negative"))
    ipu.train(table, {"train.cache_embeddings": True})
    tiny.train(table, CPU, {**STEPS, "train.batch_size": 8})
    assert_same(last_weights(RUN), last_weights(CPU), atol=ipu.slack)


def test_grad_cache_repeats_its_dropout_or_stops(double, rack, clips, monkeypatch):
    changes = {"train.cache_embeddings": True, "train.drop_patches": 0.5, "train.max_steps": 2}
    assert double.train(clips, changes)["run"]["steps"] == 2
    monkeypatch.setattr(type(rack.programs[0]), "rng_state", None)  # A device that ignores the seed.
    with pytest.raises(DeviceError, match="two calls gave embeddings that differ"):
        double.train(clips, changes, overwrite=True)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_frame_wise_models_train_as_on_the_cpu(ipu, clips, tmp_path, kind):
    pretrained.save(kind, tmp_path / kind)
    model = {"init": kind, "temporal_layers": 1, "max_tokens": None}
    ipu.assert_trains_as_the_cpu(clips, {"model": model, "train.epochs": 2})


def test_16_bits_stay_near_the_cpus_32(ipu, clips):
    changes = {"ipu.weights": "fp16", "ipu.partials": "fp16", "ipu.loss_scaling": 128}
    ipu.train(clips, changes)
    ipu.train(clips, {**changes, "backend": "cpu"}, CPU)
    assert history(RUN, "loss") == pytest.approx(history(CPU, "loss"), rel=0.1)
    assert_same(last_weights(RUN), last_weights(CPU), atol=1e-2)


def test_each_replica_has_its_own_queue(ipu, clips):
    if ipu.backend == "ipu-model":
        pytest.skip("the IPU Model runs one replica")
    changes = {"loss.queue": 6, "ipu.replicas": 2, "train.accumulation": 3, "train.validate_every": 5}
    ipu.assert_trains_as_the_cpu(clips, changes)


@pytest.mark.parametrize(("weights", "grad_cache"), [("fp32", False), ("fp16", False), ("fp16", True)])
def test_a_resumed_run_equals_an_unbroken_one(ipu, clips, tmp_path, weights, grad_cache):
    pretrained.save("distilbert", tmp_path / "text")  # It has dropout.
    # The stop comes at the end of warm-up, so the rate then changes to the very one that the config names.
    changes = {"model.text": "text", "loss.queue": 3, "ipu.weights": weights, "train.decay": "constant"}
    changes["train.cache_embeddings"] = grad_cache
    ipu.train(clips, changes, Path("whole"))
    ipu.train(clips, {**changes, "train.max_steps": 1})
    ipu.train(clips, changes, resume=True)
    assert_same(last_weights(RUN), last_weights(Path("whole")), atol=ipu.slack / 10)
    assert {value.dtype for value in last_weights(RUN).values()} == {torch.float32}


@pytest.mark.parametrize("ipus", [1, 4])
def test_every_sample_is_embedded_by_each_tower_alone(ipu, clips, trained, ipus):
    settings = {"backend": ipu.backend, "ipu.ipus": ipus, "ipu.executable_cache": None, "eval.batch_size": 5}
    paths, texts = sorted(clips.parent.glob("*.mp4"))[:23], [f"clip n{n}" + " more" * (n % 3) for n in range(23)]
    ours, cpu = freezeframe.load(trained, settings), freezeframe.load(trained, {"backend": "cpu"})
    for _ in range(2):  # The second time, each backbone has to take the device back.
        assert_same(ours.encode_text(texts), cpu.encode_text(texts), atol=ipu.slack)
        assert_same(ours.encode_video(paths), cpu.encode_video(paths), atol=ipu.slack)
    ours.close()
    results = freezeframe.evaluate(trained, clips, settings)
    assert (results["videos"], results["captions"]) == (24, 48)


@pytest.mark.parametrize("steps", [{"ipu.device_iterations": 2}, {"train.cache_embeddings": True}], ids=str)
def test_a_learned_temperature_stays_within_its_bound(ipu, clips, steps):
    # A model that can tell its pairs apart sharpens its softmax, and at this rate is past the bound within two steps.
    tiny.train(clips, "start", {"train.epochs": 30, "train.validate_every": 30, "data.holdout": 0})
    changes = {"model.init": "start", "loss.temperature": 0.55, "loss.min_temperature": 0.5, "train.lr": 1e-5}
    changes.update({"loss.learn_temperature": True, "train.lr_new": 0.1, "train.max_steps": 10})
    changes.update({"ipu.ipus": 1, "train.accumulation": 1, "train.batch_size": 4, **steps})
    ipu.assert_trains_as_the_cpu(clips, changes)
    for run in (RUN, CPU):
        protocol = freezeframe.evaluate(run, clips, {"eval.rescore": "bank", "backend": "cpu"})["protocol"]
        assert protocol["rescore_temperature"] == pytest.approx(0.5, abs=1e-5)
    ipu.train(clips, {**changes, "train.max_steps": 6}, "broken")
    ipu.train(clips, changes, "broken", resume=True)
    assert_same(last_weights(Path("broken")), last_weights(RUN))


def test_a_temperature_that_starts_at_its_bound_can_leave_it(ipu, clips):
    # In float16 the bound rounds up, so the parameter starts beyond it. An untrained model wants a softer softmax.
    changes = {"loss.learn_temperature": True, "loss.temperature": 0.01, "ipu.weights": "fp16", "train.lr_new": 0.01}
    ipu.train(clips, {**changes, "train.max_steps": 4})
    assert last_weights(RUN)["logit_scale"] < math.log(100) - 0.02


def test_dual_softmax_scores_a_model_that_has_a_reranker(double, clips):
    tiny.train(clips, RUN, {"model.reranker": {}, "train.max_steps": 1})
    settings = {"eval.rescore": "dual-softmax"}
    on_ipus, on_cpu = (freezeframe.evaluate(RUN, clips, {**settings, "backend": name}) for name in ("ipu", "cpu"))
    assert on_ipus["protocol"]["rerank"] == 0
    assert on_ipus["t2v"] == on_cpu["t2v"]


def test_compiling_for_an_offline_target(ipu, clips):
    result = ipu.train(clips, {"backend": "ipu", "ipu.compile_only": True})
    assert result["compiled"]["cache"] == "cache"
    assert not RUN.exists()


def test_the_ipu_model_takes_replicas_in_turn(rack, clips):
    rack.ipus = 0
    Sdk("ipu-model", 2e-5).assert_trains_as_the_cpu(clips, {"ipu.ipus": 3, "ipu.replicas": 2, "train.accumulation": 5})


def test_settings_reach_the_compiler(double, rack, clips):
    settings = {
        "placement": {"text": [0, 0, 1, 1], "video": [1, 0, 0, 0]},
        "replicas": 2,
        "weights": "fp16",
        "partials": "fp16",
        "memory_proportion": [0.2, 0.4],
        "optimizer_state": "off-chip",
        "shard_optimizer": True,
        "synthetic_data": True,
        "floating_point_exceptions": True,
    }
    config = load_config(
        tiny.config(clips, RUN), {**PIPELINE, "backend": "ipu", "train.accumulation": 5, "ipu": settings}
    )
    result = bench(config, calls=1)
    assert (result["rows_per_step"], result["precision"]) == (20, "fp16")
    program = rack.programs[0]
    values = program._values
    assert (program._trace.ipus, program._trace.checkpoints, program._optimizer.loss_scaling) == ([0, 1, 0], 4, 128)
    assert values["optimizer_location"].values == {"on_chip": False, "sharded": True}
    assert (values["memory"], values["partials"]) == ({"IPU0": 0.2, "IPU1": 0.4}, torch.half)
    assert Path(values["cache"]).parent == Path("cache")
    assert values["stochastic_rounding"]
    assert values["synthetic"]
    assert values["exceptions"]
    assert not values["emulated"]
    assert values["accumulateOuterFragmentSettings.schedule"] == 3
    assert values["engineOptions"] == {"target.syncReplicasIndependently": "true"}
    assert program._signature[0][1] == torch.uint8
    assert rack.holder is None


def scale_the_loss(monkeypatch, factor, plain=InfoNCELoss.forward):
    """As when a user edits their own loss, which changes no setting."""

    def forward(self, inputs):
        return {name: factor * term for name, term in plain(self, inputs).items()}

    monkeypatch.setattr(InfoNCELoss, "forward", forward)


@pytest.mark.parametrize(
    ("first", "second", "factor"),
    [
        ({"model.lora.alpha": 2}, {"model.lora.alpha": 32}, 1.0),
        ({"loss.min_temperature": 0.05, "train.lr_new": 0}, {"loss.min_temperature": 0.01, "train.lr_new": 0}, 1.0),
        ({}, {}, 3.0),
        ({}, {}, torch.tensor(3.0)),
    ],
    ids=["LoRA's alpha", "the least temperature", "a number in a loss", "a tensor in a loss"],
)
def test_the_executable_cache_gives_no_program_with_other_constants(
    double, clips, trained, monkeypatch, first, second, factor
):
    scale_the_loss(monkeypatch, factor / factor)
    common = {"model": {"init": str(trained)}, "loss.learn_temperature": True, "loss.temperature": 0.02}
    common["train.max_steps"] = 2
    double.train(clips, {**common, **first}, "first")
    scale_the_loss(monkeypatch, factor)
    double.assert_trains_as_the_cpu(clips, {**common, **second})
    assert history(RUN, "loss")[2] != pytest.approx(history(Path("first"), "loss")[2], rel=1e-3)


def test_the_executable_cache_serves_other_weights_and_rates(double, clips):
    double.train(clips, {"train.max_steps": 1})
    compiled = set(Path("cache").rglob("*.*"))
    double.train(clips, {"train.max_steps": 1, "seed": 1, "data.split_seed": 0, "train.lr": 0.01}, "other")
    assert len(compiled) == 3
    assert set(Path("cache").rglob("*.*")) == compiled


def test_each_program_has_a_folder_of_popvision_reports(double, rack, clips):
    double.train(clips, {"ipu.profile": "reports", "train.max_steps": 1})
    engines = [program._values["engineOptions"] for program in rack.programs]
    assert [one["autoReport.directory"] for one in engines] == [
        "reports/text",
        "reports/video-2x16",
        "reports/training",
    ]
    assert all("target.syncReplicasIndependently" in one for one in engines)
    assert not any("cache" in program._values for program in rack.programs)


@pytest.mark.parametrize(
    ("available", "given", "expected"),
    [
        (16, {}, (2, 2, "fp16")),
        (2, {}, (2, 1, "fp16")),
        (1, {}, (1, 1, "fp16")),
        (16, {"ipu.ipus": 4, "ipu.weights": "fp32"}, (4, 2, "fp32")),
    ],
)
def test_eval_takes_a_runs_ipu_section(double, rack, clips, available, given, expected):
    double.train(clips, {"ipu.replicas": 2, "ipu.weights": "fp16", "train.max_steps": 1})
    rack.ipus = available
    precision = freezeframe.evaluate(RUN, clips, given)["protocol"]["precision"]
    program = rack.programs[-1]
    assert (len(program._trace.ipus), program._values["replicas"], precision) == expected
    rack.ipus = 0
    assert freezeframe.evaluate(RUN, clips)["protocol"]["backend"] in ("cpu", "cuda")


def test_norms_get_an_epsilon_that_16_bits_can_hold(double, rack, clips, tmp_path):
    pretrained.save("distilbert", tmp_path / "text")
    double.train(clips, {"model.text": "text", "ipu.weights": "fp16", "train.max_steps": 1})
    norms = [m for program in rack.programs for m in program._model.modules() if isinstance(m, torch.nn.LayerNorm)]
    assert len(rack.programs) == 3
    assert all(torch.tensor(norm.eps).half() > 0 for norm in norms)
    assert freezeframe.load(RUN, {"backend": "cpu"}).embedder.model.architecture.text.eps == 1e-12


def test_only_weights_move_between_back_ends(double, clips):
    double.train(clips, {"train.max_steps": 1})
    with pytest.raises(TrainingError, match=r"optimizer format.*model\.init"):
        double.train(clips, {"backend": "cpu"}, resume=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"train.accumulation": 2}, ConfigError, r"train\.accumulation=3"),
        ({"train.accumulation": 2, "backend": "auto"}, ConfigError, r"train\.accumulation=3"),
        ({"ipu.replicas": 3}, ConfigError, "powers of two"),
        ({"ipu.replicas": 64}, ConfigError, "poprun"),
        ({"ipu.replicas": 16}, DeviceError, "32 IPU"),
        ({"ipu.device_iterations": 3}, TrainingError, r"20 training video.*call needs 24.*device_iterations"),
        ({"ipu.placement": {"text": [0, 0, 0], "video": [1, 1, 1, 1]}}, ConfigError, "needs 4"),
        ({"ipu.synthetic_data": True}, ConfigError, "bench"),
        ({"train.precision": "bf16", "backend": "auto"}, ConfigError, r"ipu\.weights"),
        ({"model.image_size": 1024, "train.batch_size": 4}, ConfigError, "IPU . needs an estimated"),
        ({"train.precision": "bf16"}, ConfigError, r"ipu\.weights"),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(double, rack, clips, changes, error, message):
    with pytest.raises(error, match=message):
        double.train(clips, changes)
    assert not rack.programs
    assert not RUN.exists()


def test_poptorchs_errors_come_with_a_remedy(double, rack, clips):
    rack.holder = "another user's job"
    with pytest.raises(DeviceError, match=r"(?s)compiling the text encoder.*gc-monitor"):
        double.train(clips, {})


@pytest.mark.parametrize(
    ("ipus", "gpu", "section", "name", "reason"),
    [
        (4, True, None, "ipu", "finds IPUs"),
        (0, True, {}, "cuda", "finds a GPU"),
        (0, False, {}, "ipu-model", "has IPU settings"),
        (0, False, None, "cpu", "finds no IPU"),
    ],
)
def test_auto_says_what_it_took_and_why(rack, monkeypatch, ipus, gpu, section, name, reason):
    rack.ipus = ipus
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    backend = choose_backend(load_config({"ipu": section}))
    assert backend.name == name
    assert reason in backend.summary()


def test_without_the_sdk(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "not installed" in choose_backend(load_config("ipu-tiny")).summary()
    assert "PopTorch" not in choose_backend(load_config()).summary()
    for name in ("ipu", "ipu-model"):
        with pytest.raises(DeviceError, match=r"Poplar SDK.*backend=cpu"):
            choose_backend(load_config("ipu-tiny", {"backend": name}))


def test_the_tiny_recipe_runs(rack):
    rack.ipus = 0
    results = freezeframe.train("ipu-tiny", {"backend": "ipu-model"})
    assert (results["run"]["steps"], results["videos"]) == (20, 32)


def test_an_instance_does_not_resume_from_a_copy_of_the_folder(trained, monkeypatch):
    monkeypatch.setattr(run_folder, "_SECONDS_TO_WAIT_FOR_MAIN", 0)
    with pytest.raises(TrainingError, match="same folder"):
        run_folder.RunFolder(str(trained)).join_main()


def test_a_rehearsal_checkpoints_every_replicas_queue(clips):
    changes = {**PIPELINE, "ipu.replicas": 2, "train.accumulation": 3, "loss.queue": 4}
    tiny.train(clips, CPU, changes)
    tiny.train(clips, RUN, {**changes, "train.max_steps": 2})
    state = load_file(str(RUN / "checkpoints/step-00000002/optimizer.safetensors"))
    assert set(state["queue/0/video_id"].tolist()).isdisjoint(state["queue/1/video_id"].tolist())
    tiny.train(clips, RUN, changes, resume=True)
    assert_same(last_weights(RUN), last_weights(CPU))


def test_matryoshka_and_distillation_equal_the_cpus(ipu, clips, trained):
    freezeframe.evaluate(trained, clips, {"backend": "cpu"}, export="teacher")
    ipu.assert_trains_as_the_cpu(clips, {"loss.matryoshka": [8], "loss.distill.teacher": "teacher"})
