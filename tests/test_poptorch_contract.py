"""The models against PopTorch's list of operators, and the double against its signatures and its rules."""

import enum
import inspect
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from freezeframe.models import layers
from tests import pretrained, tiny, videos
from tests.conftest import SHARED

# torch's own kernels for these call only the others, and PopTorch leaves them to do so.
DECOMPOSED = {"_to_copy": {"empty_strided", "copy_"}, "empty_like": {"empty_strided"}, "scalar_tensor": {"full"}}
# PopTorch intercepts these only to raise an error: they need a tensor's value on the host.
REFUSED = {"_local_scalar_dense", "item"}


@pytest.fixture(scope="module")
def api():
    return json.loads((SHARED / "ipu/poptorch-api.json").read_text())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.seen |= {"index by a mask"} if masks else DECOMPOSED.get(name, {name})
        return func(*args, **(kwargs or {}))


def unsupported_in_a_run(api, rack, clips, changes):
    """Traces the very modules that the back end hands to PopTorch."""
    if not torch.__version__.startswith(api["source"]["torch"]):
        pytest.skip("operators are traced on the torch that PopTorch is built for")
    tiny.train(clips, "run", {"backend": "ipu", "ipu.ipus": 2, "train.accumulation": 3, "loss.queue": 6, **changes})
    assert len(rack.programs) == 3
    with Operators() as trace:
        for program in rack.programs:
            program._model(*program._example)
    assert {"convolution", "_softmax", "embedding", "copy_"} <= trace.seen
    assert "gather" not in trace.seen, "it is supported, but fetches one element at a time"
    lists = (api["operators"][key] for key in ("aten_handlers", "aten_intercepted_before_decomposition"))
    listed = {name.partition(".")[0] for names in lists for name in names} - REFUSED
    # PopTorch rewrites an in-place operator as its plain form.
    return {name for name in trace.seen if not {name, name.rstrip("_")} & listed}


@pytest.mark.shared
@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
@pytest.mark.parametrize("kind", ["distilbert", "clip", "siglip"])
def test_only_supported_operators(api, rack, clips, tmp_path, kind, loss):
    pretrained.save(kind, tmp_path / kind)
    model = {"text": kind} if kind == "distilbert" else {"init": kind, "temporal_layers": 1, "max_tokens": None}
    changes = {"model": model, "loss.kind": loss, "loss.learn_temperature": True, "train.drop_patches": 0.5}
    assert unsupported_in_a_run(api, rack, clips, changes) == set()


@pytest.mark.shared
@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_mixup_needs_only_supported_operators(api, rack, clips, loss):
    assert unsupported_in_a_run(api, rack, clips, {"loss": {"kind": loss, "queue": 0}, "train.mixup": {}}) == set()


@pytest.mark.shared
@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_grad_cache_needs_only_supported_operators(api, rack, clips, loss):
    changes = {"loss.kind": loss, "loss.learn_temperature": True, "train.cache_embeddings": True}
    assert unsupported_in_a_run(api, rack, clips, changes) == set()


@pytest.mark.shared
def test_lora_and_hard_negatives_need_only_supported_operators(api, rack, clips, siglip, tmp_path):
    rows = [(clips.with_name(f"clip{n:02d}.mp4"), f"clip n{n}", "rain") for n in range(24)]
    table = videos.write_table(tmp_path / "t.csv", rows, ("video", "caption", "negative"))
    model = {"init": siglip, "max_tokens": None, "lora": {"rank": 2}}
    assert unsupported_in_a_run(api, rack, table, {"model": model}) == set()


@pytest.mark.shared
@pytest.mark.parametrize(
    ("planted", "name"),
    [(torch.nan_to_num, "nan_to_num"), (torch.tril, "tril"), (torch.sinc, "sinc")],
)
def test_a_planted_operator_is_found(api, rack, clips, monkeypatch, planted, name):
    monkeypatch.setitem(layers.ACTIVATIONS, "gelu", planted)
    assert unsupported_in_a_run(api, rack, clips, {}) == {name}


def names_and_defaults(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    shown = [
        f"{type(p.default).__name__}.{p.default.name}" if isinstance(p.default, enum.Enum) else repr(p.default)
        for p in parameters
    ]
    return [(p.name, None if p.default is p.empty else text) for p, text in zip(parameters, shown)]


@pytest.mark.shared
def test_the_double_has_poptorchs_signatures(api, rack):
    import poptorch

    def expected(parameters):
        return [(parameter["name"], parameter.get("default")) for parameter in parameters]

    public = {name: getattr(poptorch, name) for name in poptorch.__all__ if name != "optim"}
    groups = {
        name: type(getattr(poptorch.Options(), group))
        for group, name in api["option_groups"].items()
        if group not in ("Distributed", "Jit")
    }
    for name, ours in {**public, **groups, "optim.AdamW": poptorch.optim.AdamW}.items():
        if inspect.isfunction(ours):
            assert names_and_defaults(ours) == expected(api["functions"][name]), name
        elif issubclass(ours, enum.Enum):
            assert {member.name: member.value for member in ours}.items() <= api["enums"][name].items(), name
        else:
            theirs = api["classes"][name]
            for member, value in vars(ours).items():
                if isinstance(value, property):
                    assert member in [*theirs["properties"], *api["option_defaults"]["Training"]], (name, member)
                elif not member.startswith("_") or member in ("__init__", "__call__"):
                    assert names_and_defaults(value) == expected(theirs["methods"][member]), (name, member)


class Line(torch.nn.Module):
    def __init__(self, poptorch):
        super().__init__()
        self.first, self.second = (poptorch.BeginBlock(torch.nn.Linear(1, 1), str(n), n) for n in (0, 1))

    def forward(self, x):
        import poptorch

        return poptorch.identity_loss(self.second(self.first(x)), "sum")


def test_the_double_enforces_the_contract(rack):
    import poptorch

    def wrap(accumulation):
        model, options = Line(poptorch), poptorch.Options()
        options.Training.gradientAccumulation(accumulation)
        optimizer = poptorch.optim.AdamW([{"params": list(model.parameters())}], 0.0, (0.9, 0.9), 1e-8, 0.0)
        return model, options, optimizer, poptorch.trainingModel(model, options, optimizer)

    with pytest.raises(poptorch.Error, match="too little accumulation"):
        wrap(2)[-1](torch.ones(2, 1))
    with pytest.raises(poptorch.Error, match="too few iterations"):
        poptorch.inferenceModel(Line(poptorch), poptorch.Options())(torch.ones(1, 1))
    model, options, optimizer, executor = wrap(3)
    with pytest.raises(AttributeError, match="frozen"):
        options.deviceIterations(2)
    with pytest.raises(AssertionError, match="combined batch"):
        executor(torch.ones(4, 1))

    start = model.second.bias.item()
    optimizer.param_groups[0]["lr"] = 0.5
    executor(torch.ones(3, 1))
    executor.copyWeightsToHost()
    assert model.second.bias.item() == start, "a rate arrives only through setOptimizer"
    executor.setOptimizer(optimizer)
    executor(torch.ones(3, 1))
    assert model.second.bias.item() == start, "weights are stale until copied"
    executor.copyWeightsToHost()
    assert model.second.bias.item() == pytest.approx(start - 0.5, abs=1e-6)
    with pytest.raises(poptorch.Error, match="differ"):
        executor(torch.ones(6, 1))
    with pytest.raises(poptorch.Error, match="acquire"):
        wrap(3)[-1](torch.ones(3, 1))


class Counter(torch.nn.Module):
    def __init__(self, poptorch, trained):
        super().__init__()
        self.layers = torch.nn.ModuleList(poptorch.BeginBlock(torch.nn.Linear(1, 1), str(n), n) for n in range(3))
        for number, layer in enumerate(self.layers):
            layer.requires_grad_(number in trained)
        self.register_buffer("floats", torch.zeros(()))
        self.register_buffer("integers", torch.zeros((), dtype=torch.int32))

    def forward(self, x):
        import poptorch

        self.floats.add_(1)
        self.integers.add_(1)
        first, second, third = (layer(x) for layer in self.layers)
        return poptorch.identity_loss(first * second * third, "sum")


def test_the_double_refuses_a_gap_in_the_backward_pass_and_freezes_integer_buffers(rack):
    import poptorch

    def run(trained):
        model, options = Counter(poptorch, trained), poptorch.Options()
        options.Training.gradientAccumulation(5)
        options.autoRoundNumIPUs(True)
        group = {"params": [parameter for parameter in model.parameters() if parameter.requires_grad]}
        executor = poptorch.trainingModel(model, options, poptorch.optim.AdamW([group], 0.0, (0.9, 0.9), 1e-8, 0.0))
        executor(torch.ones(5, 1))
        executor.destroy()
        return model.floats.item(), model.integers.item()

    assert run(trained=[1, 2]) == (5, 0)
    with pytest.raises(poptorch.Error, match="missing from the backward pass"):
        run(trained=[0, 2])
