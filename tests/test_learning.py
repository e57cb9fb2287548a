"""One weight update, and the schedule of many."""

import copy

import pytest
import torch

from freezeframe.backends.base import Arithmetic, Shape
from freezeframe.backends.choosing import choose_backend
from freezeframe.backends.parameter_groups import parameter_groups
from freezeframe.backends.settings import MachineSettings, StepSettings
from freezeframe.core.errors import ConfigError
from freezeframe.models.losses import Objective
from freezeframe.models.settings import LossSettings
from freezeframe.training.schedule import Schedule
from freezeframe.training.settings import TrainSettings
from tests import tiny

CUDA = pytest.mark.cuda


def learner_of(built, device="cpu", **settings):
    objective = Objective(built.network, LossSettings(learn_temperature=True))
    return choose_backend(MachineSettings(backend=device)).learner(
        objective, built.new, StepSettings(**settings), Shape(2, 16, 8)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
def test_steps_equal_a_loop_written_out_in_torch(device):
    settings = {"batch_size": 4, "accumulation": 2, "lr": 1e-2, "clip_norm": 0.5, "eps": 1e-3, "precision": "fp32"}
    built = tiny.model()
    plain = Objective(copy.deepcopy(built.network), LossSettings(learn_temperature=True))
    optimizer = torch.optim.AdamW(
        parameter_groups(plain.network, built.new, StepSettings(**settings)), betas=(0.9, 0.98), eps=1e-3
    )
    learner = learner_of(built, device, **settings)
    for step, rate in enumerate([1.0, 0.5, 0.25]):
        batch = tiny.batch(built, rows=8, seed=step)
        loss = sum(plain(**{k: v[start : start + 4] for k, v in batch.items()}) for start in (0, 4)) / 2
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * rate
        optimizer.step()
        assert learner.train(batch, step, rate) == pytest.approx(loss.item(), rel=1e-3)
    tiny.assert_same(built.network.cpu().state_dict(), plain.network.state_dict(), atol=1e-4)


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "bf16"), *(pytest.param("cuda", kind, marks=CUDA) for kind in ("auto", "fp16"))]
)
def test_16_bits_start_near_32_and_learn(device, precision):
    built = tiny.model()
    batch = tiny.batch(built)
    exact = Objective(built.network, LossSettings())(**batch).item()
    learner = learner_of(built, device, batch_size=4, lr=2e-3, precision=precision)
    losses = [learner.train(batch, step, 1.0) for step in range(30)]
    assert losses[0] != exact and losses[0] == pytest.approx(exact, rel=0.05) and losses[-1] < exact / 4
    assert {parameter.dtype for parameter in built.network.parameters()} == {torch.float32}


def test_cuda_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no GPU"):
        choose_backend(MachineSettings(backend="cuda"))


@pytest.mark.parametrize(("decay", "late"), [("cosine", 0.1464), ("linear", 0.25), ("constant", 1)])
def test_the_rate_warms_up_and_decays(decay, late):
    schedule = Schedule.of(TrainSettings(epochs=4, warmup_steps=4, decay=decay), Arithmetic(8), videos=95)
    assert (schedule.steps_per_epoch, schedule.last_step) == (11, 44)
    assert [schedule.rate(step) for step in (0, 3, 4, 34)] == pytest.approx([0.2, 0.8, 1, late], abs=1e-4)
