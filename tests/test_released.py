"""What was stored with a release still opens, and what was written against one still runs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import freezeframe
from freezeframe.core.errors import NewerFormatError
from freezeframe.core.records import read_versioned
from tests import interface, tiny
from tests.libraries import needs_current
from tests.released import make

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(params=sorted(path.name for path in RELEASED.glob("v*")))
def stored(request, tmp_path):
    folder = shutil.copytree(RELEASED / request.param, tmp_path / "stored")
    for entry in json.loads((folder / "index/lookup/about.json").read_text())["source"]:
        name, stamp = entry.split()  # Git keeps no times, and the index's cache goes by them.
        os.utime(folder / "index/windows" / name, ns=(0, int(stamp.split(":")[1])))
    return folder


def test_every_format_gives_what_it_gave(stored, tmp_path, capsys):
    expected, seen = json.loads((stored / "expected.json").read_text()), make.observe(stored, tmp_path / "scratch")
    assert seen.keys() == expected.keys()
    assert "Resuming after step 2" in (said := capsys.readouterr().err)
    assert "from its Parquet files" not in said
    for name, values in expected.items():
        # Versions of torch round resized pixels differently.
        np.testing.assert_allclose(seen[name], values, atol=2e-3, rtol=2e-3, err_msg=name)


@pytest.fixture
def bases_here(monkeypatch):
    """Models name their bases by the paths at which they were made, and checksums forbid editing those."""

    def read(path, newest):
        return json.loads(json.dumps(read_versioned(path, newest)).replace('"/data/', f'"{RELEASED}/'))

    monkeypatch.setattr("freezeframe.models.folder.read_versioned", read)


@pytest.mark.parametrize("name", ["trained", pytest.param("tuned", marks=needs_current)])
def test_the_further_forms_of_version_3_give_what_they_gave(name, bases_here):
    expected = json.loads((RELEASED / "forms-v3/expected.json").read_text())[name]
    np.testing.assert_allclose(make.observe_form(RELEASED / "forms-v3" / name), expected, atol=2e-3)


def test_a_model_with_focus_and_query_scoring_gives_what_it_gave():
    expected = json.loads((RELEASED / "focused-v3/expected.json").read_text())
    seen = make.observe_focused(RELEASED / "focused-v3")
    np.testing.assert_allclose(seen["vectors"], expected["vectors"], atol=2e-3)
    assert seen["t2v"] == pytest.approx(expected["t2v"])


@needs_current
def test_what_version_2_stored_with_an_external_model_opens(tmp_path, bases_here):
    stored = shutil.copytree(RELEASED / "external-v2", tmp_path / "stored")
    expected, model = json.loads((stored / "expected.json").read_text()), freezeframe.load(stored / "run")
    np.testing.assert_allclose(model.encode_text(["clip", "a red ball"]), expected["text"], atol=2e-3)
    np.testing.assert_allclose(model.encode_video(stored / "clips/3.mkv"), expected["video"], atol=2e-3)

    assert freezeframe.make_index(stored / "run", stored / "clips", stored / "index")["added"] == 0
    scores = [hit["score"] for hit in freezeframe.open_index(stored / "index").search("clip")]
    np.testing.assert_allclose(scores, expected["scores"], atol=2e-3)
    assert freezeframe.evaluate(stored / "run", stored / "store")["videos"] == 7
    moved = {"model.init": stored / "videoprism", "data.train": stored / "clips", "data.store": stored / "store"}
    assert freezeframe.make_stores(stored / "run", stored / "store", moved)["read"] == 0
    assert freezeframe.train(stored / "run", {**moved, "train.epochs": 2}, resume=True)["run"]["steps"] == 4

    # This run did not ask for frozen backbones, but that version had no others.
    heads = tiny.last_weights(stored / "unfrozen").keys()
    freezeframe.train(stored / "unfrozen", {**moved, "data.store": None, "train.epochs": 2}, resume=True)
    assert tiny.last_weights(stored / "unfrozen").keys() == heads


def test_an_index_opens_without_its_cache(stored):
    def hits():
        return freezeframe.open_index(stored / "index", library=stored / "clips", model=stored / "run").search("clip")

    before = hits()
    shutil.rmtree(stored / "index/lookup")
    assert hits() == before
    assert before[0].keys() >= {"path", "start", "end", "best", "score", "id"}


def test_results_keep_their_keys(stored):
    def keys(values):
        return {(key, *rest) for key, v in values.items() for rest in (keys(v) if isinstance(v, dict) else [()])}

    before = json.loads((stored / "run/results.json").read_text())
    now = freezeframe.train(stored / "run", {"data.train": str(stored / "clips/captions.csv")}, resume=True)
    assert keys(before) <= keys(now)


@pytest.mark.parametrize("moved", [False, True])
def test_an_index_and_a_store_are_brought_up_to_date_without_embedding(stored, moved):
    for row in pq.read_table(stored / "index/windows").to_pylist():
        if ":" in row["stamp"]:  # Version 1 knew a file by its size and time, and git keeps no times.
            os.utime(stored / "clips" / row["key"], ns=(0, int(row["stamp"].split(":")[1])))
    if moved:
        (stored / "clips/inner").mkdir()
        (stored / "clips/3.mkv").rename(stored / "clips/inner/three.mkv")
        table = stored / "clips/captions.csv"
        table.write_text(table.read_text().replace("3.mkv", "inner/three.mkv"))
    extractors = {"frames": {"count": 4, "short_side": 32}, "vision": {}, "text": {}}
    settings = {"model.init": stored / "heads", "data.train": stored / "clips", "preprocess.extractors": extractors}
    for _ in range(2):
        index = freezeframe.make_index(stored / "run", stored / "clips", stored / "index")
        store = freezeframe.make_stores("finetune-cached", stored / "store", settings)
        assert (index["kept"], index["added"], index["away"], store["kept"], store["read"]) == (7, 0, 0, 35, 0)
        for path in (stored / "clips").rglob("*.mkv"):  # From now on, the content is enough.
            path.touch()
    assert len(freezeframe.open_index(stored / "index").search("clip")) == 7
    assert freezeframe.evaluate(stored / "heads", stored / "store")["videos"] == 7


def test_an_index_takes_in_more_files(stored):
    report = freezeframe.make_index(stored / "run", stored / "clips", stored / "index")
    assert report["kept"] + report["added"] == report["windows"] == 7


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("run/model/model.json", lambda: freezeframe.load("stored/run")),
        ("store/train/store.json", lambda: freezeframe.evaluate("stored/run", "stored/store")),
        (
            "index/index.json",
            lambda: freezeframe.make_index("stored/run", "stored/clips", "stored/index", overwrite=True),
        ),
        (
            "run/checkpoints/step-00000002/state.json",
            lambda: freezeframe.train("stored/run", ["data.train=stored/clips/captions.csv"], resume=True),
        ),
    ],
)
def test_a_later_version_is_refused_and_left_alone(stored, name, use):
    later = json.dumps({**json.loads((stored / name).read_text()), "format_version": 99})
    (stored / name).write_text(later)
    with pytest.raises(NewerFormatError, match="Upgrade"):
        use()
    assert (stored / name).read_text() == later


def test_released_embeddings_are_kept_and_still_right():
    shutil.copytree(RELEASED / "embeddings-v3", "vectors")
    Path("t.txt").write_text("a red ball\nrain\n")
    assert freezeframe.embed(RELEASED / "v3/run", "t.txt", "vectors", of="texts")["kept"] == 2
    rows = pq.read_table("vectors").to_pydict()
    expected = freezeframe.load(RELEASED / "v3/run").encode_text(rows["text"])
    torch.testing.assert_close(torch.tensor(rows["embedding"]), expected)


def test_a_released_index_keeps_its_words_and_its_cuts():
    stored = shutil.copytree(RELEASED / "words-v3", Path("stored"))
    index = freezeframe.open_index(stored / "index", library=stored / "clips", model=RELEASED / "v3/run")
    assert index.signals == ["vision", "subtitles", "speech", "ocr"]
    assert [index.search(words, 1)[0]["signals"] for words in ('"zeppelins"', '"velvet"')] == [["subtitles"], ["ocr"]]
    assert index._lookup.cuts_of(0).tolist() == [5.3]


def test_the_interface_keeps_all_that_was_promised():
    promised, present = set((RELEASED / "interface.txt").read_text().splitlines()), set(interface.facts())
    assert not promised - present, "these would break users' programs"
    assert not present - promised, "if these are meant to be public, add them to interface.txt"
