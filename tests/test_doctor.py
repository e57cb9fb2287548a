import json
from pathlib import Path

import pytest
import torch

from freezeframe import doctor
from freezeframe.backends.torch_runtime import TorchRuntime
from freezeframe.core.errors import DeviceError, FreezeframeError
from freezeframe.core.signals import StopRequest
from freezeframe.doctor import checks
from freezeframe.doctor.stages import Stage, survey
from freezeframe.training.learners.torch_learner import TorchLearner

IPU_STAGES = [
    *("one IPU", "a pipeline of IPUs", "IPU replicas"),
    *("IPUs in float16", "GradCache on IPUs", "GradCache on IPUs in float16, with dropout", "memory bank on IPUs"),
]


def verdicts(stage):
    checks.examine(stage)
    return {check["name"]: check["passed"] for check in json.loads(Path(checks.CHECKS_FILE).read_text())}


def test_the_command_checks_a_device_and_writes_a_report(run, device, monkeypatch):
    monkeypatch.setattr("freezeframe.doctor.stages.has_bf16", lambda: False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Other tests are using the other cores.
    status, out, _ = run("doctor", "--backend", device)
    report = json.loads(Path("doctor.json").read_text())
    assert status == 0
    assert "Every stage passed" in out
    assert report["versions"]["torch"] in torch.__version__
    steps, resume, embeddings = report["stages"][0]["checks"]
    assert steps["clips_per_second"] > 0
    assert embeddings["clips_per_second"] > 0
    assert resume["difference"] < 1e-3
    status, _, error = run("doctor", "--backend", "ipu")
    assert status == 1
    assert "nothing to check for ipu" in error
    assert "not installed" in error


@pytest.mark.parametrize("name", IPU_STAGES[3:])
def test_the_ipu_stages_pass_on_the_double(rack, name):
    assert all(verdicts(next(stage for stage in survey().stages if stage.name == name)).values())


def test_a_device_that_does_not_replay_its_dropout_fails(rack, monkeypatch):
    monkeypatch.setattr("poptorch.PoplarExecutor.rng_state", None)
    with pytest.raises(DeviceError, match="two calls"):
        verdicts(next(stage for stage in survey().stages if "dropout" in stage.name))


@pytest.mark.parametrize("check", ["steps", "embeddings", "replay"])
@pytest.mark.long
def test_nan_passes_no_check(rack, check):
    stage = next(stage for stage in survey().stages if stage.name == "GradCache on IPUs")
    examination = checks.Examination(stage)
    if check == "embeddings":
        examination.run("steps")
    rack.miscompute = lambda layer, output: output * float("nan") if layer.endswith("mlp") else output
    with pytest.raises(FreezeframeError, match=r"finite|nan"):
        examination.run(check)


@pytest.mark.long
def test_each_check_can_fail(monkeypatch):
    real_train, real_encode = TorchLearner.train, TorchRuntime.encode_video

    def train(self, batch, seed, lr_factor):
        return real_train(self, batch, seed, lr_factor * (1.1 if Path("whole").exists() else 1))

    def encode_video(self, *arguments):
        output = real_encode(self, *arguments)
        return output._replace(vector=output.vector + 0.01 * (self.clips_per_call - 1))

    monkeypatch.setattr(TorchLearner, "train", train)
    monkeypatch.setattr(TorchLearner, "_load_state", lambda self, state: None)
    monkeypatch.setattr(TorchRuntime, "encode_video", encode_video)
    found = verdicts(Stage("broken", {"backend": "cpu", "threads": 1}))
    assert found == {"steps": False, "resume": False, "embeddings": False}


def test_it_says_at_which_stage_a_pod_broke(rack, run, monkeypatch):
    def run_stage(stage, timeout, stop):
        return {"status": "failed" if stage.name == "IPU replicas" else "passed", "checks": []}

    monkeypatch.setattr(doctor, "run_stage", run_stage)
    status, out, _ = run("doctor", "--backend", "ipu", "--json", "report.json")
    stages = json.loads(Path("report.json").read_text())["stages"]
    assert status == 1
    assert "broke at the stage 'IPU replicas'" in out
    assert [s["name"] for s in stages] == IPU_STAGES
    assert [stage["status"] for stage in stages] == ["passed", "passed", "failed", *["skipped"] * 3, "passed"]
    for rack.ipus, count in ((2, 6), (1, 5), (0, 1)):
        assert sum("IPU" in stage.name for stage in survey().stages) == count


def test_an_error_and_a_hang_are_reported():
    failed = doctor.run_stage(Stage("wrong", {"backend": "cpu", "loss.kind": "nothing"}), 100, StopRequest())
    assert failed["status"] == "failed"
    assert failed["problem"].startswith("steps: ")
    assert "nothing" in failed["problem"]
    assert "no result within" in doctor.run_stage(Stage("slow", {"backend": "cpu"}), 0.1, StopRequest())["problem"]
    assert "interrupted" in doctor.run_stage(Stage("slow", {"backend": "cpu"}), 100, StopRequest(15))["problem"]
