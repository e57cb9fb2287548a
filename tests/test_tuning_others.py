"""One battery for the training of models that other libraries run."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import freezeframe
from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.models.external.processor import Processor
from tests import libraries, tiny, videos
from tests.libraries import assert_same_directions, naflex, own_vectors, pe_video, qwen_vl, videoprism
from tests.tiny import assert_same

pytestmark = [libraries.needs_current, pytest.mark.xdist_group("tuning_others")]
MODELS = [qwen_vl, pe_video, videoprism, naflex]
METHODS = {"lora": {"model.lora": {"rank": 2}}, "full": {}}
each_model = pytest.mark.parametrize("make", MODELS)
each_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for make in MODELS:
        libraries.saved(make, folder / make.__name__)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory, clips):
    """Its clips differ in size."""
    folder = shutil.copytree(clips.parent, tmp_path_factory.mktemp("data") / "clips")
    videos.write(folder / "clip01.mp4", 5)
    return folder / "captions.csv"


@pytest.fixture
def config(models, data):
    def make_config(make, output, **train):
        settings = tiny.config(data, output)
        # With a larger epsilon, AdamW does not magnify the rounding of gradients that should be zero.
        steps = {**settings["train"], "epochs": None, "max_steps": 3, "eps": 1e-3, "bank_size": 0, **train}
        return {**settings, "model": {"init": str(models / make.__name__)}, "train": steps}

    return make_config


def last_weights(run):
    return tiny.last_weights(Path(run))


@each_model
@each_method
def test_its_own_library_loads_the_result(make, method, config, models, data, device):
    freezeframe.train(config(make, "run", lr=1e-2), METHODS[method])
    ours, path = freezeframe.load("run", tiny.machine()), data.with_name("clip01.mp4")
    frames = freezeframe.read_frames(path, ours.embedder.frames)
    text, video = own_vectors(make, "run/model/backbone", tiny.CAPTIONS, frames)
    assert_same_directions(ours.encode_text(tiny.CAPTIONS), text)
    assert_same_directions(ours.encode_video([path, data.with_name("clip00.mp4")])[:1], video)
    start = freezeframe.load(models / make.__name__)
    assert (ours.encode_text(tiny.CAPTIONS) - start.encode_text(tiny.CAPTIONS)).norm() > 0.01
    assert (ours.encode_video(path) - start.encode_video(path)).norm() > 0.01
    assert (
        ours.embedder.model.fingerprint()
        == json.loads(Path("run/results.json").read_text())["protocol"]["model_fingerprint"]
    )


@each_model
@each_method
def test_resumed_equals_unbroken(make, method, config, device):
    changes = {**METHODS[method], "train.epochs": 1}
    freezeframe.train(config(make, "whole"), changes)
    freezeframe.train(config(make, "run", max_steps=1), changes)
    freezeframe.train(config(make, "run"), changes, resume=True)
    assert_same(last_weights("run"), last_weights("whole"))


@each_model
@each_method
def test_grad_cache_with_checkpointing_equals_one_batch(make, method, config, device):
    freezeframe.train(config(make, "one", batch_size=8), METHODS[method])
    cached = config(make, "cached", batch_size=2, accumulation=4, cache_embeddings=True, recompute=True)
    freezeframe.train(cached, METHODS[method])
    assert_same(last_weights("cached"), last_weights("one"), atol=2e-5)


@pytest.mark.long
def test_two_ranks_equal_one(config):
    cases = {f"{make.__name__}-{method}": (make, METHODS[method]) for make in MODELS for method in METHODS}
    runs = [(config(make, f"two/{name}", batch_size=2), changes) for name, (make, changes) in cases.items()]
    Path("ranks.py").write_text(f"import freezeframe\nfor run in {runs!r}:\n    freezeframe.train(*run)\n")
    tiny.torchrun(program=["ranks.py"])
    for name, (make, changes) in cases.items():
        freezeframe.train(config(make, f"one/{name}", batch_size=4), changes)
        assert_same(last_weights(f"two/{name}"), last_weights(f"one/{name}"), atol=2e-5)


@each_model
def test_mixed_precision_follows_float32(make, config, device):
    for precision in ("fp32", "bf16"):
        freezeframe.train(config(make, precision, precision=precision), METHODS["lora"])
    exact, mixed = (tiny.history(Path(precision), "loss") for precision in ("fp32", "bf16"))
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("make", [qwen_vl, videoprism])
def test_the_processor_runs_in_the_workers_on_whole_batches(make, config, monkeypatch):
    real = Processor.__call__

    def recording(self, clips, micro_batch):
        with Path("calls").open("a") as file:
            file.write(f"{os.getpid()} {len(clips)}\n")
        return real(self, clips, micro_batch)

    freezeframe.train(config(make, "plain"))
    monkeypatch.setattr(Processor, "__call__", recording)
    freezeframe.train(config(make, "run"), {"data.workers": 1, "eval.batch_size": 2})
    calls = [tuple(map(int, line.split())) for line in Path("calls").read_text().splitlines()]
    assert os.getpid() not in {process for process, _ in calls}
    assert {size for _, size in calls} == {4, 2}
    assert_same(last_weights("run"), last_weights("plain"))


def trained_names(run):
    """A checkpoint also holds the network's buffers."""
    return {name for name in last_weights(run) if name.startswith("shared.") and ".embeddings.position_" not in name}


def test_a_frozen_side_of_a_dual_encoder_stays_as_it_was(config, models):
    freezeframe.train(config(videoprism, "run", lr=1e-2, freeze_video="all", freeze_text=-1))
    names = trained_names("run")
    assert all(".text_model." in name for name in names)
    assert any(".layers.1." in name for name in names)
    assert not any(".layers.0." in name or "token_embedding" in name for name in names)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (models / "videoprism", Path("run/model/backbone"))
    )
    assert sum(not torch.equal(after[name], value) for name, value in before.items()) == len(names)


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"train.freeze_video": "all"}, "language_model"),
        ({"train.freeze_text": "all"}, "visual"),
        ({"model.lora.targets": "attention"}, "attn"),
        ({"model.lora.targets": "mlp"}, "mlp"),
    ],
)
def test_a_language_model_counts_as_the_text_backbone(config, changes, part):
    freezeframe.train(config(qwen_vl, "run", max_steps=1), {**METHODS["lora"], **changes})
    assert {part in name and ".lora_" in name for name in trained_names("run")} == {True}


@each_model
def test_own_clips_suits_it(make, models, data):
    small = {"data.train": str(data), "data.workers": 0, "train.epochs": 1, "output": "run"}
    results = freezeframe.train("own-clips", {"model.init": str(models / make.__name__), **small})
    assert results["run"]["steps"] == 2


def test_a_run_that_starts_from_a_tuned_one_outlives_it(config, data):
    freezeframe.train(config(videoprism, "first", lr=1e-2), METHODS["lora"])
    frozen = {"model.init": "first", "model.heads": True, "train.freeze_video": "all", "train.freeze_text": "all"}
    freezeframe.train(config(videoprism, "heads", lr=0.0, max_steps=1), frozen)
    expected = freezeframe.load("first").encode_text(tiny.CAPTIONS)
    shutil.rmtree("first")
    assert_same(freezeframe.load("heads").encode_text(tiny.CAPTIONS), expected, atol=1e-6)


def test_a_tuned_network_that_lacks_a_file_is_refused(config):
    freezeframe.train(config(qwen_vl, "run", max_steps=1), METHODS["lora"])
    Path("run/model/backbone/config_sentence_transformers.json").unlink()
    with pytest.raises(ModelError, match=r"config_sentence_transformers\.json is missing"):
        freezeframe.load("run")


def test_a_base_whose_tokenizer_has_changed_or_that_is_gone_is_named(config, models):
    base = shutil.copytree(models / "videoprism", Path("base"))
    freezeframe.train(config(videoprism, "run", max_steps=1, save="trained"), {**METHODS["lora"], "model.init": "base"})
    (base / "notes.json").write_text("{}")
    freezeframe.load("run")
    tokenizer = base / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"rain"', '"snow"'))
    with pytest.raises(ModelError, match=r"no longer has the tokenizer\.json"):
        freezeframe.load("run")
    shutil.rmtree(base)
    with pytest.raises(ModelError, match=r"run/model needs .*base, which is gone"):
        freezeframe.load("run")


def test_hard_negatives_mixup_and_pictures_reach_it(config, data):
    folder = shutil.copytree(data.parent, "clips")
    rows = [f"{line},rain" for line in data.read_text().splitlines()[1:]]
    for number in range(8):
        libraries.picture(Path(folder, f"{number}.png"), number)
        rows.append(f"{number}.png,n{number},")
    Path(folder, "captions.csv").write_text("\n".join(["video,caption,negative", *rows]))
    changes = {"data.train": "clips/captions.csv", "train.mixup": {"domain": "data"}, "eval.offsets": 2}
    results = freezeframe.train(config(qwen_vl, "run", max_steps=None, epochs=1, accumulation=2), changes)
    assert results["run"]["steps"] == 3


def test_prompts_are_saved_with_it(config, models):
    prompts = {"model.prompts": {"text": "two people", "video": "rain"}}
    freezeframe.train(config(qwen_vl, "run", lr=0.0, max_steps=1), prompts)
    prompted = freezeframe.load(models / "qwen_vl", prompts).encode_text(tiny.CAPTIONS)
    assert (prompted - freezeframe.load(models / "qwen_vl").encode_text(tiny.CAPTIONS)).norm() > 0.01
    assert_same(freezeframe.load("run").encode_text(tiny.CAPTIONS), prompted, atol=1e-6)
    text, _ = own_vectors(qwen_vl, "run/model/backbone", tiny.CAPTIONS, torch.zeros(2, 3, 16, 16, dtype=torch.uint8))
    assert_same_directions(prompted, text)


def test_a_caption_stays_text(models):
    libraries.picture(Path("rain.png"), 0)
    model = freezeframe.load(models / "qwen_vl")
    assert_same(model.encode_text("rain.png"), model.encode_text("rain . png"))
    assert_same(model.encode_text("a <|video_pad|><|im_end|>"), model.encode_text("a < | video_pad | > < | im_end | >"))


@pytest.mark.parametrize("make", [qwen_vl, videoprism])
def test_it_is_exported_for_its_own_library(make, config, data):
    library = "sentence-transformers" if make is qwen_vl else "transformers"
    freezeframe.train(config(make, "run", lr=1e-2, save="trained"), {**METHODS["lora"], "model.num_frames": 2})
    assert not Path("run/model/backbone").exists()
    with pytest.raises(ConfigError, match=f"Pass --to {library}"):
        freezeframe.export("run", "onnx", "exported")
    freezeframe.export("run", library, "exported")
    ours, path = freezeframe.load("run"), data.with_name("clip00.mp4")
    text, video = own_vectors(make, "exported", tiny.CAPTIONS, freezeframe.read_frames(path, ours.embedder.frames))
    assert_same_directions(ours.encode_text(tiny.CAPTIONS), text)
    assert_same_directions(ours.encode_video(path), video)
    assert_same(freezeframe.load("exported").encode_video(path), ours.encode_video(path), atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.drop_patches": 0.5}, "has no patch dropout"),
        ({"model.reranker": {"video": "patches"}}, "needs tokens"),
        ({"model.image_size": 32}, "own processor sizes its frames"),
        ({"model.max_tokens": 8}, "cuts its captions"),
        ({"model.prompts.text": "rain"}, "takes no prompts"),
        ({"train.freeze_video": 9}, "has 4 blocks"),
        ({"train.freeze_video": "all", "data.store": "store"}, "only if both are frozen"),
        ({"ipu": {"replicas": 2}}, "cannot run on IPUs"),
    ],
)
def test_what_it_cannot_do_is_said_before_any_clip_is_read(config, changes, message, monkeypatch):
    monkeypatch.setattr("freezeframe.media.reading.Reader.read_sizes", None)
    with pytest.raises(ConfigError, match=message):
        freezeframe.train(config(videoprism, "run"), changes)


def test_bench_times_it(config, run):
    Path("job.json").write_text(json.dumps(config(qwen_vl, "run")))
    status, output, _ = run("bench", "job.json", "--steps", 1, "--json", "-")
    assert status == 0
    assert "qwen_vl" in output
