"""Other matmul libraries and int8 quantization, against torch's float32."""

import json

import pytest
import torch

import freezeframe
from freezeframe.backends import matmul
from freezeframe.core.errors import ConfigError
from freezeframe.models.layers import Kernels
from tests import tiny
from tests.test_models import gradients


@pytest.mark.parametrize("library", ["onednn", "openblas"])
def test_gradients_equal_the_plain_paths(library, monkeypatch):
    if library == "onednn" and torch.__version__ < "2.1":
        with pytest.raises(ConfigError, match="products=torch"):
            matmul.choose_libraries([library])
        return
    monkeypatch.setattr(matmul, "_SMALL_MATMUL", 0)
    built = tiny.model()
    built.network.video.blocks[1].mlp.requires_grad_(False)
    plain = gradients(built, tiny.batch(built))
    Kernels(linear=matmul.choose_libraries([library])).install(built.network)
    tiny.assert_same(gradients(built, tiny.batch(built)), plain, atol=1e-4, rtol=1e-4)


def test_the_choice_is_measured_once_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(tmp_path))
    monkeypatch.setattr(matmul, "time_libraries", lambda **_: {"torch": [100, 100, 100], "onednn": [150, 105, 50]})
    assert matmul.choose_libraries(None).names == ("onednn", "torch", "torch")
    monkeypatch.delattr(matmul, "time_libraries")
    assert matmul.choose_libraries(None).names == ("onednn", "torch", "torch")


def test_a_run_records_its_matmul_libraries(clips, tmp_path):
    tiny.train(clips, "run", {"products": "openblas,onednn,torch", "train.max_steps": 1})
    assert json.loads((tmp_path / "run/results.json").read_text())["run"]["products"] == "openblas,onednn,torch"


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch has no int8 matmul")
def test_int8_stays_close_and_follows_the_weights(siglip, clips, monkeypatch):
    monkeypatch.setattr(matmul, "_FEWEST_INT8_TOKENS", 2)
    paths = sorted(clips.parent.glob("*.mp4"))[:4]
    exact, rough = (freezeframe.load(siglip, {"eval.precision": name, "backend": "cpu"}) for name in ("fp32", "int8"))
    for _ in range(2):
        cosines = (rough.encode_video(paths) * exact.encode_video(paths)).sum(dim=1)
        assert 0.999 < cosines.min() < 1 - 1e-6
        for model in (exact, rough):
            tiny.shaken(model.embedder.model)
            model.embedder.encoder.pause()
    tiny.assert_same(rough.encode_video(paths[:1]), rough.encode_video(paths)[:1], atol=1e-3)
