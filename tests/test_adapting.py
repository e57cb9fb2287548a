"""LoRA, hard negatives, centred heads and the frozen token embedding."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import freezeframe
from freezeframe.core.errors import ConfigError
from freezeframe.models.objective import Objective
from freezeframe.models.settings import LossSettings
from freezeframe.runs.folder import RunFolder
from freezeframe.training import freezing
from freezeframe.training.checkpoints import load_newest
from freezeframe.training.sampler import Shuffle
from tests import pretrained, tiny, videos
from tests.tiny import assert_same, last_weights

RUN, PLAIN = Path("run"), Path("plain")
STEADY = {"train.eps": 1e-3, "train.lr": 1e-2, "train.epochs": 2}  # AdamW then makes no step out of rounding noise.


def adapt(start, table, output, changes=(), **options):
    config = {**tiny.config(table, output), "model": {"init": str(start)}}
    return freezeframe.train(config, {**STEADY, **dict(changes)}, **options)


def test_lora_trains_only_adapters_resumes_exactly_and_merges(trained, clips, device):
    lora = {"model.lora.rank": 2, "model.lora.alpha": 4, "train.freeze_text": 1, "data.holdout": 0}
    adapt(trained, clips, PLAIN, lora)
    adapt(trained, clips, RUN, {**lora, "train.max_steps": 3})
    adapt(trained, clips, RUN, lora, resume=True)
    adapters = last_weights(RUN)
    assert_same(adapters, last_weights(PLAIN))
    assert all(".lora_" in name and value.any() for name, value in adapters.items())
    assert not any(name.startswith("text.blocks.0.") for name in adapters)

    merged, start = freezeframe.load(RUN).module, freezeframe.load(trained).module
    changed = {name for name, value in merged.state_dict().items() if not torch.equal(value, start.state_dict()[name])}
    assert changed == {name.rpartition(".")[0] + ".weight" for name in adapters}
    unmerged = load_newest(RunFolder("run")).model
    batch = tiny.batch(unmerged)
    inputs = batch["frames"], freezeframe.load(RUN).tokenize(tiny.CAPTIONS)
    assert_same(merged(*inputs), unmerged.network(*inputs), atol=1e-5)
    assert_same(freezeframe.load(max(RUN.glob("checkpoints/step-*"))).module.state_dict(), merged.state_dict())


def test_a_lora_runs_results_are_those_of_its_saved_model(trained, clips):
    results = adapt(trained, clips, RUN, {"model.lora": {"targets": "attention"}})
    again = freezeframe.evaluate(RUN, "run/splits.parquet")
    assert (again["t2v"], again["protocol"]["model_fingerprint"]) == (
        results["t2v"],
        results["protocol"]["model_fingerprint"],
    )
    assert not any(".mlp." in name for name in last_weights(RUN))


def test_lora_needs_pretrained_blocks(clips):
    with pytest.raises(ConfigError, match="no pretrained block"):
        tiny.train(clips, RUN, {"model.lora": {}})


@pytest.fixture
def with_negatives(clips):
    """Two rows in three have the caption of another clip, or a text of their own, as a negative."""
    rows = [
        (clips.with_name(f"clip{n:02d}.mp4"), f"clip n{n}", ["", f"clip n{n - 1}", f"here is n{n} not"][n % 3])
        for n in range(24)
    ]
    return videos.write_table(Path("negatives.csv").absolute(), rows, ("video", "caption", "negative"))


def test_the_loss_with_hard_negatives_equals_it_written_out():
    built = tiny.model()
    batch = tiny.batch(built)
    negatives = {key: batch[key].roll(1, dims=0) for key in ("input_ids", "attention_mask", "caption_id")}
    negatives["caption_id"][2] = -1
    objective = Objective(built.network, LossSettings())
    actual = tiny.loss(objective, {**batch, **{f"negative_{key}": value for key, value in negatives.items()}})
    video, text = built.network(batch["frames"], freezeframe.models.Text(batch["input_ids"], batch["attention_mask"]))
    logits = video @ text.T * built.network.logit_scale.exp()
    further = logits.roll(1, dims=1).clone()
    further[:, 2] = further[[3, 0, 2], [0, 1, 3]] = -torch.inf  # One is absent, and each other is some clip's caption.
    own = torch.arange(4)
    assert_same(
        actual, F.cross_entropy(logits.T, own) + F.cross_entropy(torch.cat([logits, further], 1), own), atol=1e-4
    )


@pytest.mark.parametrize("way", ["GradCache", "IPU", "two ranks"])
@pytest.mark.long
def test_lora_and_both_kinds_of_hard_negatives_train_alike_everywhere(trained, with_negatives, way, request):
    common = {"model.lora.rank": 2, "train.mine_negatives": 2, "train.batch_size": 4}
    adapt(trained, with_negatives, PLAIN, common)
    if way == "two ranks":
        config = {**tiny.config(with_negatives, RUN), "model": {"init": str(trained)}}
        Path("job.json").write_text(json.dumps(config))
        tiny.torchrun(
            "train",
            "job.json",
            *(f"{key}={value}" for key, value in {**STEADY, **common, "train.batch_size": 2}.items()),
        )
    elif way == "IPU":
        request.getfixturevalue("rack")
        adapt(trained, with_negatives, RUN, {**common, "backend": "ipu", "ipu.weights": "fp32"})
    else:
        cached = {"train.batch_size": 2, "train.accumulation": 2, "train.cache_embeddings": True}
        adapt(trained, with_negatives, RUN, {**common, **cached})
    assert_same(last_weights(RUN), last_weights(PLAIN), atol=1e-4)


def test_negatives_are_stored_and_change_the_run(with_negatives, siglip, clips):
    pretrained.use_words_of(clips, shutil.copytree(siglip, Path("siglip")))
    heads = {"model.heads": True, "train.freeze_video": "all", "train.freeze_text": "all"}
    adapt("siglip", with_negatives, "first", {**heads, "data.store": "store"})
    adapt("siglip", "store", "second", heads)
    assert_same(last_weights(Path("first")), last_weights(Path("second")))
    with_negatives.write_text(with_negatives.read_text().replace("caption,negative", "caption,other"))
    adapt("siglip", with_negatives, "without", {**heads, "data.store": "store"})
    name = "text.adapter.correction.weight"
    assert not torch.allclose(last_weights(Path("first"))[name], last_weights(Path("without"))[name])


def test_a_negative_is_a_caption(run):
    videos.write_table(Path("t.csv"), [("a.mp4", "a", "b.mp4")], ("video", "caption", "negative"))
    assert "takes a wrong caption for the row's video, not 'b.mp4'" in run("check", "t.csv")[2]


def test_mined_batches_hold_neighbours_and_every_clip_once():
    neighbours = np.array(
        [[other for other in range(video // 4 * 4, video // 4 * 4 + 4) if other != video] for video in range(24)]
    )
    sampler = Shuffle(np.zeros(24, bool), 0, 8, 3, neighbours=neighbours, group_size=4)
    first, second = sampler.epoch(0), sampler.epoch(1)
    assert sorted(first.ravel()) == list(range(24))
    assert (first != second).any()
    assert all(len(set(batch // 4)) == 2 for batch in first)


def test_a_run_with_mining_and_centred_heads_resumes_exactly(siglip, clips, device):
    changes = {"model.heads": True, "train.centre_heads": 0.5, "train.mine_negatives": 3}
    adapt(siglip, clips, PLAIN, changes)
    adapt(siglip, clips, RUN, {**changes, "train.max_steps": 3})
    results = adapt(siglip, clips, RUN, changes, resume=True)
    assert_same(last_weights(RUN), last_weights(PLAIN))
    assert freezeframe.evaluate(RUN, "run/splits.parquet", tiny.machine())["t2v"] == results["t2v"]


def test_the_finetune_recipe_starts_from_centred_heads(siglip, clips):
    changes = {
        "model.init": siglip,
        "data.train": str(clips),
        "data.holdout": 0,
        "train.batch_size": 8,
        "output": "run",
    }
    still = {"train.lr": 0, "train.epochs": 1, "model.num_frames": 2, "eval.precision": "fp32"}
    freezeframe.train("finetune", {**changes, **still})
    paths = sorted(clips.parent.glob("*.mp4"))
    before = freezeframe.load(siglip, {"model.num_frames": 2}).encode_video(paths)
    mean = F.normalize(before.mean(dim=0), dim=0)
    expected = F.normalize(before - 0.8 * (before @ mean)[:, None] * mean)
    assert_same(freezeframe.load(RUN).encode_video(paths), expected, atol=1e-5)
    freezeframe.train("finetune", {**changes, **still, "model.init": "run", "output": "again"})
    assert_same(freezeframe.load("again").encode_video(paths), expected, atol=1e-5)


@pytest.mark.parametrize(("setting", "trains"), [(None, False), (False, True)])
def test_siglip_2s_word_table_is_frozen_and_saved_once(siglip, clips, monkeypatch, setting, trains):
    monkeypatch.setattr(freezing, "_MULTILINGUAL_VOCABULARY", pretrained.WORDS - 1)
    monkeypatch.setattr("freezeframe.models.folder._WORTH_SHARING", 1000)
    adapt(siglip, clips, RUN, {"train.freeze_token_embedding": setting, "train.epochs": 1})
    checkpoint = max(RUN.glob("checkpoints/step-*"))
    assert ("text.embed.words" in last_weights(RUN)) == trains
    assert ("exp_avg/text.embed.words" in load_file(str(checkpoint / "optimizer.safetensors"))) == trains
    assert trains or (checkpoint / "frozen.safetensors").samefile(RUN / "model/frozen.safetensors")
