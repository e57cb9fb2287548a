"""A run removes only what it wrote, and says truly what happened."""

import json
from pathlib import Path

import pytest

import freezeframe
from freezeframe.config.loading import load_config
from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.files import replacing
from freezeframe.core.records import with_checksum
from tests import videos
from tests.hub import serving
from tests.tiny import train

RUN = Path("run")
USERS_FILES = (
    *("NOTES.md", ".upload.partial", "model/NOTES.md", "model/.hidden", "model/speech/NOTES.md"),
    *("checkpoints/keep-best/model.safetensors", "checkpoints/best.txt", "checkpoints/step-00000001/scores.csv"),
    "tensorboard/plot.png",
)


@pytest.mark.parametrize("again", [{"overwrite": True}, {"resume": True}])
def test_the_users_files_outlast_a_run(clips, again):
    settings = {"train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    train(clips, RUN, {**settings, "train.max_steps": 1})
    for name in USERS_FILES:
        (RUN / name).parent.mkdir(exist_ok=True)
        (RUN / name).write_text(name)
    train(clips, RUN, {**settings, "train.max_steps": 3}, **again)
    assert [(RUN / name).read_text() for name in USERS_FILES] == list(USERS_FILES)
    assert [path.parent.name for path in RUN.glob("checkpoints/step-*/*.json") if path.stem == "state"] == [
        "step-00000003"
    ]
    assert [path.name for path in (RUN / "checkpoints/step-00000001").iterdir()] == ["scores.csv"]
    assert train(clips, RUN, settings, resume=True)["run"]["steps"] == 5


def test_the_users_files_outlast_a_kill_while_a_folder_is_replaced():
    for name in (".model.previous/ours", ".model.previous/theirs", "model/ours"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old")
    with replacing(Path("model"), ["ours"]) as draft:
        draft.mkdir()
        (draft / "ours").write_text("new")
    found = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    assert found == {"model/ours": "new", "model/theirs": "old"}


@pytest.mark.parametrize(
    ("settings", "chose"), [({}, False), ({"train.epochs": 2}, True), ({"train.validate_first": True}, True)]
)
def test_clips_chose_the_model_only_among_several(clips, settings, chose):
    assert train(clips, RUN, settings)["protocol"]["chose_the_model"] is chose


def test_an_older_checkpoint_of_two_processes_resumes_as_one(clips, capsys):
    train(clips, RUN, {"train.max_steps": 1})
    path = RUN / "checkpoints/step-00000001/state.json"
    state = json.loads(path.read_text())
    state["identity"]["number of rows in a step and in a call"] = [8, 8]  # As two processes leave it.
    del state["identity"]["number of rows in a loss"]
    path.write_text(json.dumps(with_checksum(state)))
    assert train(clips, RUN, resume=True)["run"]["steps"] == 2
    assert "2 micro-batch(es) of 4, through GradCache" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train.mine_negatives": 2}, "at most 10 videos, not 20"),
        ({"model.lora.rank": 2}, "no pretrained block"),
        ({"train.centre_heads": 0.5}, "needs model.heads"),
    ],
)
def test_what_cannot_train_is_refused_before_a_store_is_filled(clips, monkeypatch, settings, cause):
    monkeypatch.setattr(limits, "MINED_VIDEOS", 10)
    with pytest.raises(ConfigError, match=cause):
        train(clips, RUN, {**settings, "data.store": "store"})
    assert not Path("store").exists()


def test_a_store_answers_to_the_split_that_train_called_it(table):
    frames = {"preprocess.extractors.frames": {"count": 2, "short_side": 16}, "train.max_steps": 1}
    train(table, RUN, {**frames, "data.store": "held"})
    with pytest.raises(DataError, match=r"hold-out lies among its training clips.*splits\.parquet"):
        freezeframe.evaluate(RUN, "held", ["data.split=val"])
    val = videos.write_table(table.with_name("v.csv"), [("clip00.mp4", "a"), ("clip01.mp4", "b")])
    train(table, "other", {**frames, "data.store": "named", "data.val": str(val)})
    for data in ("named", "named/val"):
        assert freezeframe.evaluate(RUN, data, ["data.split=val"])["videos"] == 2


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as served:
        yield served


def test_a_run_keeps_the_commit_that_it_began_with(clips, siglip, hub):
    commit = hub.publish("acme/model", Path(siglip))
    settings = {"model.init": "acme/model", "data.train": str(clips), "data.store": "store", "output": "run"}
    settings.update({"train.batch_size": 4, "data.workers": 0})
    freezeframe.train("finetune-cached", {**settings, "train.max_steps": 1})
    assert hub.publish("acme/model", siglip) != commit
    freezeframe.train("finetune-cached", {**settings, "train.max_steps": 2}, resume=True)
    assert load_config(RUN).model.init == f"acme/model@{commit}"


@pytest.mark.parametrize(
    ("recipe", "flips"), [(None, False), ("own-clips", False), ("pod16-siglip2", False), ("pod16-msrvtt", True)]
)
def test_only_the_recipes_of_frozen_in_time_mirror_clips(recipe, flips):
    assert load_config(recipe).data.augment.flip is flips
