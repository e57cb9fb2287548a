"""The OpenVINO runtime against torch's, and the choice between them."""

import math
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import freezeframe
from freezeframe.backends import cpu_kernels, fastest_runtime, openvino_runtime
from freezeframe.batch import Features
from freezeframe.core.errors import ConfigError, ModelError
from tests import pretrained, tiny

has_openvino = find_spec("openvino") is not None
needs_openvino = pytest.mark.skipif(not has_openvino, reason="needs the openvino extra")


@pytest.fixture
def int8_wins(monkeypatch, tmp_path):
    """Gives a tiny model the int8 of a wide one."""
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu_kernels, "WIDE", 0)
    monkeypatch.setattr(cpu_kernels, "time_block", lambda names, _: {name: 1 + (name != "int8") for name in names})


def embedder(model, runtime, precision, **settings):
    return freezeframe.load(
        model, {"backend": "cpu", "eval.runtime": runtime, "eval.precision": precision, **settings}
    ).embedder


def mixed_footage():
    """Clips in which nothing, everything, a row and a corner change."""
    clips = torch.randint(256, (4, 4, 3, 48, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    clips[[0, 2, 3], :, :, 8:] = clips[[0, 2, 3], :1, :, 8:]
    clips[0] = clips[0, 0].clone()
    clips[3, :, :, :, 8:] = clips[3, :1, :, :, 8:].clone()
    return clips


@needs_openvino
@pytest.mark.parametrize("precision", ["fp32", "int8", "fast"])
def test_it_gives_torchs_vectors_whatever_the_batch(siglip, int8_wins, precision):
    clips = mixed_footage()
    theirs, ours = (embedder(siglip, name, precision, **{"model.image_size": 48}) for name in ("torch", "openvino"))
    vectors = ours.encode_clips(clips).vector
    assert (vectors * theirs.encode_clips(clips).vector).sum(dim=1).min() > (0.999999 if precision == "fp32" else 0.999)
    assert len(ours.runtime._graphs) == (2 if precision == "fast" else 1)
    tiny.assert_same(torch.cat([ours.encode_clips(clip).vector for clip in clips.split(1)]), vectors, atol=1e-6)
    assert ours.spec.for_store("vision") == theirs.spec.for_store("vision")


@needs_openvino
@pytest.mark.long
@pytest.mark.parametrize("kind", ["space-time", "clip", "focus"])
def test_it_runs_the_other_backbones_with_their_tokens(kind, trained, siglip):
    pretrained.save("clip", Path("clip"))
    model = {"space-time": trained, "clip": "clip", "focus": siglip}[kind]
    settings = {"model.focus": True, "model.num_frames": 4} if kind == "focus" else {}
    theirs, ours = (embedder(model, name, "fp32", **settings) for name in ("torch", "openvino"))
    side = ours.model.architecture.video.size
    clips = mixed_footage()[:, : ours.frames, :, :side, :side]
    for with_tokens in (False, True):
        features = [one.runtime.video_features(clips, with_tokens) for one in (ours, theirs)]
        tiny.assert_same(*features, atol=1e-4)


@needs_openvino
@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "openvino"), (0.99, "torch")])
def test_timing_chooses_once_and_never_for_a_model_in_training(siglip, clips, int8_wins, monkeypatch, seconds, chosen):
    timings = [{"torch": 1.0, "openvino": seconds}]
    monkeypatch.setattr(fastest_runtime, "time_runtimes", lambda *_: timings.pop())
    assert [embedder(siglip, None, "int8").spec.runtime for _ in range(2)] == [chosen] * 2
    assert embedder(siglip, None, "fp32").spec.runtime == "torch"
    results = tiny.train(clips, "run", {"eval.precision": "int8", "train.max_steps": 1})
    assert results["protocol"]["runtime"] == "torch"


@needs_openvino
@pytest.mark.parametrize("fault", [None, "inaccurate", "refused"])
def test_a_runtime_that_is_inaccurate_or_fails_is_not_timed(siglip, int8_wins, monkeypatch, fault):
    candidates = {name: embedder(siglip, name, "int8").runtime for name in ("torch", "openvino")}

    def faulty(frames, with_tokens):
        if fault == "refused":
            raise ModelError("OpenVINO cannot run this model")
        return Features(candidates["torch"].video_features(frames, with_tokens).pooled + 0.05)

    if fault:
        monkeypatch.setattr(candidates["openvino"], "video_features", faulty)
    seconds = fastest_runtime.time_runtimes(candidates["torch"].network, candidates)
    assert [math.isfinite(one) for one in seconds.values()] == [True, fault is None]


@needs_openvino
def test_its_failure_stops_only_a_user_who_asked_for_it(siglip, int8_wins, monkeypatch, capsys):
    monkeypatch.setattr(fastest_runtime, "time_runtimes", lambda *_: {"torch": 1.0, "openvino": 0.5})
    monkeypatch.setattr(openvino_runtime, "import_openvino", lambda: import_module("a_broken_install"))
    clips = mixed_footage()[..., :16, :16]
    chosen, plain = (embedder(siglip, name, "int8").encode_clips(clips) for name in (None, "torch"))
    tiny.assert_same(chosen, plain)
    assert "so torch does" in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"a_broken_install.*eval\.runtime=torch"):
        embedder(siglip, "openvino", "int8").encode_clips(clips)


WATCHED = """
import gc, os, signal, sys, torch, freezeframe
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect", "os.fork") and sys.exit(event))
models = [freezeframe.load(sys.argv[1], {"backend": "cpu", "eval.runtime": "openvino"}).embedder for _ in range(2)]
for model in models:
    model.encode_clips(torch.zeros(1, 1, 3, 16, 16, dtype=torch.uint8))
for model in models:
    model.close()
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("signalled"))
os.kill(os.getpid(), signal.SIGUSR1)
print(sys.modules["openvino_telemetry"], "openvino.tools.ovc" in sys.modules)
"""


@needs_openvino
def test_it_reports_nothing_to_its_makers_and_leaves_signals_working(siglip):
    printed = subprocess.run([sys.executable, "-c", WATCHED, siglip], check=True, capture_output=True, text=True)
    assert printed.stdout.split() == ["signalled", "None", "True"]


def test_without_the_extra_it_says_what_to_install(siglip, monkeypatch):
    monkeypatch.setattr("freezeframe.core.plugins.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[openvino\]"'):
        embedder(siglip, openvino_runtime.OpenVinoRuntime.name, "fp32")
