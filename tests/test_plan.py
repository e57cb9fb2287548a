import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freezeframe.backends.base import SampleShape
from freezeframe.backends.costs import LayerCost, layer_costs, training_flops
from freezeframe.backends.ipu.placement import CAPACITY, balance
from freezeframe.cli import main
from freezeframe.config.loading import load_config, recipes
from freezeframe.core.errors import ConfigError
from freezeframe.models.dual_encoder import DualEncoder, Model
from freezeframe.models.tokenizer import Tokenizer
from freezeframe.training import task
from freezeframe.training.plan import plan
from tests import tiny
from tests.conftest import SHARED


@pytest.fixture
def b32(monkeypatch):
    """Every config gets a model of ViT-B/32's and DistilBERT's sizes, with no weights."""
    small = tiny.model()
    wide = {"width": 768, "heads": 12, "hidden": 3072}
    text = small.architecture.text.model_copy(update={**wide, "depth": 6, "vocabulary": 30522, "positions": 512})
    video = small.architecture.video.model_copy(update={**wide, "depth": 12, "patch": 32, "size": 224, "frames": 4})
    with torch.device("meta"):
        network = DualEncoder(small.architecture.model_copy(update={"text": text, "video": video, "embed_dim": 256}))

    def build_model(settings, seed, captions):
        return Model(network, Tokenizer(small.tokenizer.definition, 0, settings.max_tokens))

    monkeypatch.setattr(task, "build_model", build_model)
    return network


def test_costs_equal_a_count_by_hand(b32):
    costs = layer_costs(b32, 8, SampleShape(4, 224, 36))
    assert sum(layer.weights for layers in costs.values() for layer in layers) / 1e6 == pytest.approx(182.6, abs=0.1)
    tokens = 8 * 36
    assert costs["text"][1].flops == 2 * tokens * 12 * 768**2 + 4 * tokens * 36 * 768
    assert costs["video"][0].flops == 2 * 8 * 4 * 3 * 224**2 * 768
    forward = sum(layer.flops for layers in costs.values() for layer in layers)
    assert training_flops(costs) == 3 * forward - costs["video"][0].flops  # Pixels get no gradient.
    assert costs["video"][1].inputs == costs["video"][1].outputs == 8 * 197 * 768


@given(sizes=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5)), min_size=4, max_size=8), ipus=st.integers(1, 4))
def test_no_other_split_fits_better_or_runs_faster(sizes, ipus):
    layers = [LayerCost("", weights * CAPACITY // 6, 0, flops=flops) for flops, weights in sizes]

    def memory(part, ipu):
        return sum(layer.weights for layer in part)

    def cost(placement):
        parts = [[layer for layer, at in zip(layers, placement) if at == ipu] for ipu in range(ipus)]
        sizes = [memory(part, 0) for part in parts]
        slowest = max(sum(layer.flops for layer in part) for part in parts)
        return sum(max(0, size - CAPACITY) for size in sizes), slowest, max(sizes)

    cuts = itertools.combinations(range(1, len(layers)), ipus - 1)
    splits = [[sum(number >= cut for cut in chosen) for number in range(len(layers))] for chosen in cuts]
    found = balance(layers, ipus, memory)
    assert found in splits and cost(found) == min(map(cost, splits))


@pytest.mark.parametrize("name", [name for name in recipes() if name.startswith("pod")])
def test_pod_recipes_fit_their_pods(b32, name):
    config = load_config(name)
    result = plan(config)
    assert result["total_ipus"] == int(name[3:5]) and result["overflow"] is None and result["balance"] > 0.7
    assert result["rows_per_step"] == config.train.batch_size * 15 * result["total_ipus"] // 8
    assert result["negatives"] == config.train.batch_size - 1
    assert plan(load_config(name, {"ipu.placement": result["placement"]})) == result


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "frames", "batch"),
    [("webvid2m-8ipu-1f", 1, 32), ("webvid2m-8ipu-1f", 2, 14), ("webvid2m-8ipu-1f", 4, 8), ("msrvtt_8ipu_4f", 4, 8)],
)
def test_graphcores_layouts_are_accepted(b32, name, frames, batch):
    path = SHARED / f"data/layouts/configs/graphcore-{name}.json"
    changes = {"train.frames": frames, "train.batch_size": batch}
    theirs, ours = (plan(load_config(path, {**changes, **more})) for more in ({}, {"ipu.placement": None}))
    assert theirs["overflow"] is None and (theirs["stages"], theirs["rows_per_call"]) == (8, batch * 120)
    assert ours["efficiency"] >= theirs["efficiency"]


def test_each_saving_lowers_the_estimate(b32):
    def fullest(changes):
        placement = {"text": [0] * 8, "video": [0] * 3 + [1] * 11}
        result = plan(load_config("pod16-msrvtt", {"ipu.ipus": 2, "ipu.placement": placement, **changes}))
        return result["ipus"][0]["memory_mb"]["total"]

    for costly in ({"ipu.weights": "fp32"}, {"ipu.recompute": "none"}, {"train.batch_size": 16}):
        assert fullest(costly) > fullest({}), costly
    on_chip = {"ipu.optimizer_state": "on-chip"}
    assert fullest(on_chip) > fullest({**on_chip, "ipu.shard_optimizer": True}) > fullest({})
    assert fullest({}) > fullest({"train.freeze_text": 6})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.accumulation": 14}, r"train\.accumulation=15"),
        ({"ipu.ipus": 6}, "powers of two"),
        ({"ipu.ipus": 32, "train.accumulation": 63}, "22 layers"),
        ({"ipu.ipus": 2, "ipu.placement": {"text": [0, 1] * 4, "video": [1, 0] * 7}}, "21 stages"),
        ({"ipu.placement": {"text": [0] * 8, "video": [7] * 14}}, "each IPU from 0 to 7"),
        ({"ipu.memory_proportion": 7}, "at most 1"),
        ({"ipu.memory_proportion": [0.2, 0.2]}, "2 numbers for 8"),
        ({"ipu.inference_iterations": 7}, "8 or more"),
        ({"ipu.device_iterations": 0}, "greater than 0"),
        ({"ipu.loss_scaling": 1e6}, "65504"),
        ({"replicas": 2}, r"ipu\.replicas"),
    ],
)
def test_what_poptorch_would_refuse(b32, changes, message):
    with pytest.raises(ConfigError, match=message):
        plan(load_config("pod16-msrvtt", changes))


def test_the_command(b32, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["plan", "pod16-msrvtt", "ipu.ipus=1", "--json", "plan.json"])
    out, error = capsys.readouterr()
    assert stop.value.code == 1 and "Estimates" in out and "video blocks 0-11" in out and "IPU 0 needs" in error
    with open("plan.json") as file:  # noqa: PTH123
        assert json.load(file)["efficiency"] == 1
