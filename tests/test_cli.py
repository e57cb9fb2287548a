import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import yaml

from freezeframe.core.errors import TrainingError
from freezeframe.runs.settings import TrainSettings
from freezeframe.training.schedule import BatchLayout, Schedule
from tests import interface, tiny, videos

ROOT = Path(__file__).parents[1]


@pytest.fixture
def config(clips):
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny.config(clips, "run")))
    return "tiny.yaml"


def test_train_then_eval(run, config, clips):
    status, out, _ = run("train", config, "train.max_steps=2", "--json", "-")
    assert status == 0
    assert json.loads(out) == json.loads(Path("run/results.json").read_text())
    status, out, _ = run("eval", "run", clips, "model.num_frames=3", "--json", "scores.json")
    results = json.loads(Path("scores.json").read_text())
    assert status == 0
    assert f"{results['t2v']['MeanR']:.1f}" in out
    assert results["protocol"]["frames"] == 3
    assert {"R1", "R5", "R10", "R50", "MedR", "MeanR"} <= results["v2t"].keys()


def test_the_demo_recipe_runs(run):
    sizes = ["data.train.size=8", "data.val={path: shapes, size: 4}", "train.batch_size=4", "train.epochs=1"]
    status, out, _ = run("train", "demo", *sizes)
    assert status == 0
    assert "reversed self" in out


def test_check(run, clips):
    videos.write_table(Path("t.csv"), [("clip00.mp4", "a\tb"), ("clip00.mp4", "\x1b[2Jc"), ("gone.mp4", "d")])
    status, out, _ = run("check", "t.csv", "--videos", clips.parent, "--json", "-")
    result = json.loads(out)
    assert (status, result["videos"], result["captions"]) == (0, 1, 2)
    assert result["skipped"] == [{"path": str(clips.with_name("gone.mp4")), "reason": "the file does not exist"}]
    assert run("check", "t.csv", "data.strict=true", "--videos", clips.parent)[0] == 1
    listed = [line.split("\t") for line in run("check", "t.csv", "--list")[1].splitlines()]
    assert [caption for _, caption in listed] == ["a b", "\ufffd[2Jc", "d"]


def test_a_command_keeps_the_heap(run, clips, monkeypatch):
    kept_heap = MagicMock()
    monkeypatch.setattr("freezeframe.core.host.kept_heap", kept_heap)
    assert run("check", clips, "--list")[0] == 0
    kept_heap.return_value.__enter__.assert_called_once()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train dmeo", "Did you mean 'demo'"),
        ("train demo epochs", "key=value"),
        ("train demo model.init=other model.video.depth=9", "no effect"),
        ("train frozen-b32", "data.train"),
        ("train demo --resume --overwrite", "not both"),
        ("eval ./nothing synthetic", "./nothing does not exist"),
        ("eval ./nothing synthetic --json .", "Cannot write"),
        ("check nothing.csv", "nothing.csv does not exist"),
    ],
)
def test_a_mistake_is_one_message(run, arguments, message):
    status, out, error = run(*arguments.split())
    assert status == 1
    assert not out
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("index MODEL FOLDER --out i eval.offsets=4", "index does not read eval.offsets"),
        ("index MODEL FOLDER --out i data.subsample=0.5", "does not read data.subsample"),
        (
            "eval MODEL TABLE data.memory_frames=2 data.augment.flip=true",
            "read data.augment.flip or data.memory_frames",
        ),
        ("eval MODEL TABLE eval.rescore_temperature=0.1", "read eval.rescore_temperature without eval.rescore"),
        ("check TABLE model.num_frames=2", "check does not read model.num_frames"),
        ("bench tiny.yaml --steps 1 train.epochs=3", "bench does not read train.epochs"),
        ("preprocess tiny.yaml --out s data.holdout=2", "preprocess does not read data.holdout"),
        ("train tiny.yaml index.faiss=true", "train does not read index.faiss"),
        ("train tiny.yaml data.store=s data.memory_frames=2", "train does not read data.memory_frames"),
        ("train tiny.yaml data.train.size=4", "which does not read size"),
    ],
)
def test_a_setting_that_is_not_read_is_named(run, config, clips, trained, arguments, message):
    given = {"MODEL": trained, "TABLE": clips, "FOLDER": clips.parent}
    status, _, error = run(*(given.get(word, word) for word in arguments.split()))
    assert status == 0
    assert message in error
    assert error.count("does not read") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tiny.yaml eval.rescore=bank eval.bank=nope.csv", "nope.csv does not exist"),
        ("train tiny.yaml data.test=nope.csv", "nope.csv does not exist"),
        ("train own-clips data.train=TABLE model.init=./nope", "./nope does not exist"),
        ("preprocess tiny.yaml data.train=nope.csv --out s", "nope.csv does not exist"),
        ("eval MODEL nope.csv", "nope.csv does not exist"),
        ("eval MODEL TABLE --report t.md", "is an HTML page"),
        ("index MODEL nope --out i", "nope does not exist"),
        ("search nope dog", "nope is not an index"),
        ("search nope --queries queries.txt", "queries.txt, line 3: a query may have 2,000"),
    ],
)
def test_a_mistyped_path_is_named_before_torch_is_imported(config, clips, trained, arguments, message):
    Path("queries.txt").write_text(f"a dog\n\n{'long ' * 500}\n")
    words = arguments.replace("MODEL", str(trained)).replace("TABLE", str(clips)).split()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "freezeframe", *words], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert message in done.stderr
    assert "torch.nn" not in done.stderr


def test_a_bank_without_captions_is_refused_before_training(run, config):
    Path("bank.csv").write_text("a,b\n1,2\n")
    status, _, error = run("train", config, "eval.rescore=bank", "eval.bank=bank.csv")
    assert status == 1
    assert "bank.csv has no columns named" in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.json",
            '[{"a": "x.mp4", "b": "a dog"}]',
            "has no fields named 'video' and 'caption'. Its fields are: a, b.",
        ),
        ("t.jsonl", '{"video": "a.mp4", "caption": "x"}\n{"video": "b.mp4", "caption": "\\ud83d"}', "t.jsonl, row 2"),
    ],
)
def test_a_mistake_in_json_is_named_in_its_terms(run, name, content, message):
    Path(name).write_text(content)
    status, _, error = run("check", name)
    assert status == 1
    assert message in error
    assert "header" not in error


def test_too_large_a_step_under_torchrun_names_no_ipu_setting():
    settings = TrainSettings(batch_size=8)
    with pytest.raises(TrainingError, match=r"lower train\.batch_size \(8\) or the number of processes \(4\)\.$"):
        Schedule(settings, BatchLayout.of(settings, None, world_size=4), videos=20)


def test_help_and_check_import_no_more_than_they_need(clips):
    def imports(*arguments):
        command = [sys.executable, "-X", "importtime", str(ROOT / "run_inference.py"), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert imports("--help") & {"typer", "torch", "numpy", "pydantic"} == {"typer"}
    assert imports("check", str(clips)) & {"pyarrow", "torch"} == {"pyarrow"}


@pytest.mark.parametrize("name", interface.commands())
def test_each_commands_help_has_an_example_that_parses(run, name):
    status, out, _ = run(name, "--help")
    program, command, *arguments = shlex.split(out.partition("Example:")[2].replace("-\n  ", "-"))
    assert (status, program, command) == (0, "freezeframe", name)
    interface.commands()[name].make_context(name, arguments)


def test_sigterm_saves_and_a_second_run_is_kept_out(run, config, clips):
    settings = ["train.epochs=9999", "data.workers=1"]
    command = [sys.executable, str(ROOT / "run_train.py"), config, *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            assert "Another run" in run("train", config, "--overwrite")[2]
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    stop = f"train.max_steps={max(tiny.history(Path('run'), 'loss')) + 2}"
    assert run("train", config, *settings, stop, "--resume")[0] == 0
    tiny.train(clips, "whole", [*settings, stop])
    tiny.assert_same(tiny.last_weights(Path("run")), tiny.last_weights(Path("whole")))
