"""oneDNN, int8 quantization, token merging and frame reuse, against torch's float32; and the choice among kernels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.backends import cpu_kernels, matmul, quantization, torch_runtime
from freezeframe.core import host
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.models.architecture import TransformerConfig
from freezeframe.models.layers import ACTIVATIONS, Block, Kernels
from freezeframe.models.token_merging import MergedTokens, merge_counts, merge_most_similar, run_with_token_merging
from freezeframe.runs.folder import RunFolder
from tests import tiny, videos
from tests.test_models import gradients

needs_int8 = pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch has no int8 kernel")


@pytest.fixture
def block_times(monkeypatch, tmp_path):
    """Treats every model as wide, and lets a test say how long each candidate takes. Others take a second."""
    times = {}
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_kernels, "WIDE", 0)
    monkeypatch.setattr(cpu_kernels, "time_block", lambda names, training: {name: times.get(name, 1) for name in names})
    return times


def test_onednns_gradients_equal_the_plain_paths(monkeypatch):
    if torch.__version__ < "2.1":
        with pytest.raises(ConfigError, match="products=torch"):
            cpu_kernels.float32_kernels(32, ["onednn"], training=True)
        return
    monkeypatch.setattr(matmul, "_SMALL_MATMUL", 0)
    built = tiny.model()
    built.network.video.blocks[1].mlp.requires_grad_(False)
    plain = gradients(built, tiny.batch(built))
    cpu_kernels.float32_kernels(32, ["onednn"], training=True).install(built.network)
    tiny.assert_same(gradients(built, tiny.batch(built)), plain, atol=1e-4, rtol=1e-4)


def test_a_library_must_win_clearly_and_the_choice_is_kept(block_times, monkeypatch):
    def chosen(training):
        return cpu_kernels.describe(cpu_kernels.float32_kernels(768, None, training))

    block_times.update({"onednn,onednn,torch": 0.8, "onednn,torch,torch": 0.98})
    assert (chosen(training=True), chosen(training=False)) == ("onednn,onednn,torch", "torch")
    block_times.clear()
    assert chosen(training=True) == "onednn,onednn,torch"
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert chosen(training=True) == "torch"


@pytest.mark.parametrize(("first_seconds", "later_choice"), [(1.3, "int8"), (20, "torch")])
def test_only_a_clear_loss_of_int8_is_kept(block_times, first_seconds, later_choice):
    block_times["int8"] = first_seconds
    assert cpu_kernels.describe(cpu_kernels.int8_kernels(768, ["torch"], training=False)) == "torch"
    block_times["int8"] = 0.5
    assert cpu_kernels.describe(cpu_kernels.int8_kernels(768, ["torch"], training=False)) == later_choice


def test_bfloat16_is_not_chosen_when_onednn_may_not_use_its_instructions(monkeypatch):
    monkeypatch.setattr(host, "_cpu_info", lambda: {"flags": "avx2 avx512_bf16"})
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    assert host.has_bf16()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert not host.has_bf16()


def test_the_timed_block_runs_backward_and_survives_a_missing_kernel(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_TIMED_TOKENS", (1, 2))
    backward_passes = []

    def watched(x, weight, bias):
        output = F.linear(x, weight, bias)
        output.register_hook(backward_passes.append)
        return output

    candidates = {"watched": Kernels(linear=watched), "missing": Kernels(linear=lambda *_: torch.ops.no.such())}
    with torch.inference_mode():
        seconds = cpu_kernels.time_block(candidates, training=True)
    assert backward_passes
    assert seconds["watched"] < seconds["missing"] == float("inf")


def test_a_run_that_was_given_openblas_resumes_with_torch(clips, tmp_path):
    tiny.train(clips, "run", {"products": "torch", "train.max_steps": 1})
    stored = tmp_path / "run/config.yaml"
    stored.write_text(stored.read_text().replace("products:\n- torch", "products:\n- openblas"))
    assert "openblas" in stored.read_text()
    assert freezeframe.train("run", {"train.max_steps": 2}, resume=True)["run"]["products"] == "torch"


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_faster_activations_equal_the_plain_ones(name):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e15, 1e15])])
    tiny.assert_same(cpu_kernels._activate_without_tanh(name, x), ACTIVATIONS[name](x), atol=1e-6, rtol=1e-6)
    tiny.assert_same(cpu_kernels._gelu_inplace(name, x[:-2].clone()), ACTIVATIONS[name](x[:-2]), atol=5e-4)


@needs_int8
@given(width=st.integers(1, 96), outlier=st.sampled_from([1, 100]), seed=st.integers(0, 1000))
def test_int8_is_close_for_any_width_and_with_outliers(width, outlier, seed):
    generator = torch.Generator().manual_seed(seed)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 5, width), (24, width), (24,)))
    x[..., 0] *= outlier
    x[1, 1] = 0
    error = quantization.Int8Linear()(x, weight, bias) - F.linear(x, weight, bias)
    is_rotated = width % 16 == 0
    assert error.norm() < (0.03 if is_rotated else 0.08) * F.linear(x, weight).norm()
    assert not error[1, 1].any()


@needs_int8
@given(seed=st.integers(0, 1000), magnitude=st.sampled_from([1e-3, 1, 1e4]))
def test_int8_between_bfloat16_layers_is_close_and_never_wraps_around(seed, magnitude):
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(shape, generator=generator) for shape in ((2, 200, 32), (24, 32)))
    x = (magnitude * x).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = quantization.Int8Linear(torch.bfloat16)(x, weight, None)
    errors = (found - F.linear(x.float(), weight)).norm(dim=2) / F.linear(x.float(), weight).norm(dim=2)
    assert found.dtype == torch.bfloat16
    assert errors.max() < 0.05


@needs_int8
def test_int8_does_not_overflow_at_full_scale():
    x = (torch.ones(4, 16) @ quantization._hadamard(16)).view(1, 1, 64).repeat(2, 32, 1)
    tiny.assert_same(quantization.Int8Linear()(x, x[0], None), F.linear(x, x[0]), rtol=1e-4)


@needs_int8
def test_int8_stays_close_and_follows_the_weights(siglip, clips, block_times):
    block_times["int8"] = 0.5
    paths = sorted(clips.parent.glob("*.mp4"))[:4]
    exact, rough = (freezeframe.load(siglip, {"eval.precision": name, "backend": "cpu"}) for name in ("fp32", "int8"))
    for _ in range(2):
        cosines = (rough.encode_video(paths) * exact.encode_video(paths)).sum(dim=1)
        assert 0.999 < cosines.min() < 1 - 1e-6
        for model in (exact, rough):
            tiny.shaken(model.embedder.model)
            model.embedder.runtime.pause()
    tiny.assert_same(rough.encode_video(paths[:1]), rough.encode_video(paths)[:1], atol=1e-3)


@pytest.mark.parametrize("cause", ["no fast int8", "width 32"])
def test_int8_gives_way_to_float32_where_it_would_be_slower(siglip, clips, block_times, monkeypatch, capsys, cause):
    block_times["int8"] = 27
    if cause == "width 32":
        monkeypatch.setattr(cpu_kernels, "WIDE", 256)
    exact, asked = (freezeframe.evaluate(siglip, clips, {"eval.precision": name}) for name in ("fp32", "int8"))
    assert asked["t2v"] == exact["t2v"]
    assert asked["protocol"]["products"] == "torch"
    assert cause in capsys.readouterr().err


@given(length=st.integers(3, 20), data=st.data())
def test_merging_keeps_the_weighted_sum_and_each_sequence_to_itself(length, data):
    count = data.draw(st.integers(1, length // 2))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
    x = torch.randn(3, length, 4, generator=generator)
    sizes = torch.randint(1, 5, (3, length, 1), generator=generator).float()
    merged = merge_most_similar(MergedTokens(x, sizes), count)
    assert merged.x.shape == (3, length - count, 4)
    tiny.assert_same((merged.x * merged.sizes).sum(dim=1), (x * sizes).sum(dim=1), atol=1e-4)
    alone = merge_most_similar(MergedTokens(x[2:], sizes[2:]), count)
    tiny.assert_same(alone.x, merged.x[2:], atol=1e-6)


@torch.no_grad()
@pytest.mark.parametrize("share", [0, 0.4])
def test_merging_equal_tokens_changes_nothing(share):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.nn.ModuleList(Block(TransformerConfig(width=16, hidden=32, heads=2, depth=2)) for _ in range(2))
    for parameter in blocks.parameters():
        parameter.normal_(std=0.3, generator=generator)
    x = torch.randn(2, 3, 16, generator=generator)[:, [0, *[1] * 6, *[2] * 13]]
    merged = run_with_token_merging(blocks, merge_counts(20, 2, share), MergedTokens(x))
    assert merged.x.shape[1] == 20 * (1 - share)
    sizes = merged.sizes if share else 1
    tiny.assert_same((merged.x * sizes).sum(dim=1), blocks[1](blocks[0](x)).sum(dim=1), atol=1e-4)


def test_of_two_equally_close_pairs_the_lighter_one_merges():
    x, sizes = torch.tensor([[0.0, 1, 10, 11], [4, 4, 1, 1]]).view(2, 1, 4, 1)
    assert merge_most_similar(MergedTokens(x, sizes), 1).x.flatten().tolist() == [0, 1, 10.5]


def test_siglip_pools_the_same_when_nothing_is_merged(siglip):
    model = freezeframe.load(siglip).embedder.model
    network = model.network
    frames = torch.randint(256, (2, 2, 3, 16, 16), generator=torch.Generator().manual_seed(0))
    text = model.tokenizer.encode_batch(tiny.CAPTIONS)
    plain = network(frames, text)
    with Kernels(merged_tokens=1e-3).applied_to(network):
        tiny.assert_same(network(frames, text), plain, atol=1e-5)


def test_fast_is_close_and_does_not_depend_on_the_batch(siglip, clips, device):
    paths = sorted(clips.parent.glob("*.mp4"))[:4]
    settings = {**tiny.machine(), "model.image_size": 48}
    exact, fast = (freezeframe.load(siglip, {**settings, "eval.precision": name}) for name in ("fp32", "fast"))
    vectors = fast.encode_video(paths)
    assert 0.95 < (vectors * exact.encode_video(paths)).sum(dim=1).min() < 1 - 1e-6
    tiny.assert_same(fast.encode_video(paths[1:2]), vectors[1:2], atol=1e-4 if device == "cpu" else 2e-2)


@needs_int8
@pytest.mark.parametrize("has_bf16", [False, True])
def test_fast_has_bfloat16_between_its_int8_matmuls(siglip, trained, clips, block_times, monkeypatch, has_bf16):
    block_times["int8"] = 0.5
    monkeypatch.setattr(torch_runtime, "has_bf16", lambda: has_bf16)
    paths, captions = sorted(clips.parent.glob("*.mp4"))[:2], ["rain", "a red ring moves left"]
    for model in (siglip, trained):
        exact, fast = (freezeframe.load(model, {"backend": "cpu", "eval.precision": name}) for name in ("fp32", "fast"))
        runtime = fast.embedder.runtime
        assert (runtime.precision, runtime.matmul_library) == ("fast", "int8")
        assert runtime._run(torch.mm, torch.eye(2), torch.eye(2)).dtype == (
            torch.bfloat16 if has_bf16 else torch.float32
        )
        assert (fast.encode_video(paths) * exact.encode_video(paths)).sum(dim=1).min() > 0.95
        assert (fast.encode_text(captions) * exact.encode_text(captions)).sum(dim=1).min() > 0.99


def test_a_fast_index_embeds_a_still_scene_once(siglip, tmp_path, monkeypatch):
    from freezeframe.models.backbones.siglip import SiglipVision

    (tmp_path / "films").mkdir()
    videos.write(tmp_path / "films/scenes.mp4", videos.scenes(3, 80))
    counts, forward = [], SiglipVision.forward

    def counted(self, frames, **options):
        counts.append(frames.shape[:2].numel())
        return forward(self, frames, **options)

    monkeypatch.setattr(SiglipVision, "forward", counted)
    frames, scores = [], []
    for name in ("fp32", "fast"):
        freezeframe.make_index(siglip, "films", name, {"eval.precision": name})
        frames.append(sum(counts))
        scores.append([hit["score"] for hit in freezeframe.open_index(name).search("rain", 3)])
        counts.clear()
    assert frames == [24, 3]
    np.testing.assert_allclose(*scores, atol=2e-3)


def test_an_index_keeps_to_fast_embedding_or_away_from_it(siglip, clips, tmp_path):
    first, second = sorted(clips.parent.glob("*.mp4"))[:2]
    (tmp_path / "films").mkdir()
    shutil.copy(first, "films")
    for name, other in (("fast", "fp32"), ("fp32", "fast")):
        freezeframe.make_index(siglip, "films", name, {"eval.precision": name})
        with pytest.raises(StorageError, match="precision=fast"):
            freezeframe.make_index(siglip, "films", name, {"eval.precision": other})
    shutil.copy(second, "films")
    freezeframe.make_index(siglip, "films", "fast")
    freezeframe.make_index(siglip, "films", "whole", {"eval.precision": "fast"})
    updated, whole = (
        [hit["score"] for hit in freezeframe.open_index(name).search("rain", 9)] for name in ("fast", "whole")
    )
    np.testing.assert_allclose(updated, whole, atol=1e-6)


def test_scores_from_fast_features_say_so(siglip, clips):
    settings = {"model.init": siglip, "data.train": str(clips), "data.store": "store", "data.holdout": 0}
    freezeframe.train("finetune-fast", {**settings, "train.batch_size": 4, "train.max_steps": 1, "output": "run"})
    assert freezeframe.evaluate("run", "store/train")["protocol"]["precision"] == "fast"


@needs_int8
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("gradient_size", [1, 1e-12])
def test_int8_gradients_are_close_and_follow_a_trained_weight(is_frozen, gradient_size):
    generator, linear = torch.Generator().manual_seed(0), quantization.Int8TrainingLinear()
    x, weight, bias, gradient = (
        torch.randn(shape, generator=generator) for shape in ((2, 9, 32), (48, 32), (48,), (2, 9, 48))
    )
    inputs = [tensor.requires_grad_() for tensor in ([x] if is_frozen else [x, weight, bias])]
    for _ in range(2):
        outputs = [function(x, weight, bias) for function in (linear, F.linear)]
        found, expected = ([one, *torch.autograd.grad(one, inputs, gradient_size * gradient)] for one in outputs)
        assert all((ours - plain).norm() < 0.03 * plain.norm() for ours, plain in zip(found, expected))
        if not is_frozen:
            weight.data.neg_()


@needs_int8
@pytest.mark.parametrize("precision", ["int8", "fast"])
def test_int8_training_follows_float32_and_resumes_exactly(siglip, clips, block_times, precision, monkeypatch):
    monkeypatch.setattr("freezeframe.backends.devices.has_bf16", lambda: False)
    block_times["int8"] = 0.5
    tuning = {
        "model.init": siglip,
        "model.lora": {},
        "model.image_size": 48,
        "model.max_tokens": None,
        "train.epochs": 2,
    }
    tiny.train(clips, "plain", tuning)
    results = tiny.train(clips, "whole", {**tuning, "train.precision": precision})
    assert (results["run"]["precision"], results["run"]["products"]) == ("int8", "int8")
    plain, rough = (RunFolder(name).read_metrics()[0]["loss"] for name in ("plain", "whole"))
    assert 0 < abs(rough - plain) < 0.1 * plain
    tiny.train(clips, "broken", {**tuning, "train.precision": precision, "train.max_steps": 3})
    tiny.train(clips, "broken", {**tuning, "train.precision": precision}, resume=True)
    tiny.assert_same(tiny.last_weights(Path("broken")), tiny.last_weights(Path("whole")), atol=0)


def test_int8_training_is_refused_with_other_kernels(clips):
    with pytest.raises(ConfigError, match="has its own kernels"):
        tiny.train(clips, "run", {"train.precision": "int8", "train.compile": True})
