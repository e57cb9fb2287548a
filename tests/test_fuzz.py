"""Whatever our parsers are given, they answer with a result or with one of our errors.

Each test also reads its input undamaged, since a parser that refused everything would otherwise pass.
For a longer search with fresh seeds: pytest tests/test_fuzz.py --hypothesis-profile=long
"""

import json
import pickle
import random
import shutil
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.config.loading import load_config, recipes
from freezeframe.core.errors import FreezeframeError
from freezeframe.datasets.sources.msrvtt import _caption_index
from freezeframe.media.containers import inspect_file
from freezeframe.models.tensors import read_tensors
from tests import interface, test_compat, test_tables, videos
from tests.test_released import RELEASED
from tests.test_tables import COCO, COLUMNS, RECORDS, ROWS, delimited, rows_in

pytestmark = pytest.mark.long

NUMBERS = count()
SIGNS = [*"\0\t\r\n\"',;|\\/~$&*!%?:-[]{}<>#", "\ufeff", "é", "1e999", "!!int ", "!!bool ", "!!set ", "<<: ", "\\ud800"]
PIECES = st.sampled_from(SIGNS).map(str.encode) | st.binary(max_size=3)
SCALARS = st.one_of(
    st.sampled_from([None, True, -1, 0, 1, 3, 0.5, 10**30, "", "all", "~nobody/x", "$UNSET", "x" * 300, "\0", "1.2"]),
    st.floats(),
    st.text(max_size=4),
)
KEYS = st.sampled_from(["video", "caption", "path", "frames", "args", "type", "split"]) | st.text(max_size=2)
VALUES = st.recursive(
    SCALARS, lambda part: st.lists(part, max_size=3) | st.dictionaries(KEYS, part, max_size=3), max_leaves=6
)


LISTS = {name: list(column) for name, column in COLUMNS.items()}


def mutated(data, original):
    """Bytes with a few stretches replaced."""
    for _ in range(data.draw(st.integers(1, 4))):
        start = random.Random(data.draw(st.integers())).randint(0, len(original))  # Spread evenly, unlike a draw.
        piece = data.draw(PIECES)
        original = original[:start] + piece + original[start + data.draw(st.sampled_from([len(piece), 0, 1, 9])) :]
    return original


def altered(data, value):
    """A JSON value with one part of it replaced or left out."""
    if not isinstance(value, (dict, list)) or not value or data.draw(st.integers(0, 7)) == 7:
        return data.draw(VALUES)
    value = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 7)) == 7:
        del value[key]
    else:
        value[key] = altered(data, value[key])
    return value


def saved(content, suffix):
    path = Path(f"{next(NUMBERS)}{suffix}").absolute()  # A table is cached by its name and time.
    path.write_bytes(content)
    return path


def assert_rows_or_refusal(path):
    with suppress(FreezeframeError):
        assert all(caption and caption == caption.strip(" \t\r\n") for _, caption in rows_in(path))


@given(data=st.data(), encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]), delimiter=st.sampled_from(",;\t"))
def test_delimited_text(data, encoding, delimiter):
    text = delimited([("video", "caption"), *ROWS], delimiter=delimiter)
    assert rows_in(saved(text.encode(encoding), ".csv"))
    assert_rows_or_refusal(saved(mutated(data, text.encode(encoding)), ".csv"))


@given(data=st.data(), content=st.sampled_from([RECORDS, COCO, LISTS, {"a": ["x", "y"], "b": "z"}]))
def test_json_tables(data, content):
    assert rows_in(saved(json.dumps(content).encode(), ".json"))
    assert_rows_or_refusal(saved(json.dumps(altered(data, content)).encode(), ".json"))
    assert_rows_or_refusal(saved(mutated(data, json.dumps(content).encode()), ".json"))


@given(data=st.data())
def test_workbooks_and_parquet(data):
    if not Path("t.xlsx").exists():
        test_tables._workbook("t.xlsx")
        pq.write_table(pa.Table.from_pylist(RECORDS), "t.parquet", compression="none")
        assert rows_in(Path("t.xlsx").absolute())
        assert rows_in(Path("t.parquet").absolute())
    path = saved(b"", ".xlsx")
    with zipfile.ZipFile("t.xlsx") as whole, zipfile.ZipFile(path, "w") as broken:
        chosen = data.draw(st.sampled_from(["xl/worksheets/sheet2.xml", "xl/styles.xml", "xl/workbook.xml"]))
        for name in whole.namelist():
            broken.writestr(name, mutated(data, whole.read(name)) if name == chosen else whole.read(name))
    assert_rows_or_refusal(path)
    assert_rows_or_refusal(saved(mutated(data, Path("t.parquet").read_bytes()), ".parquet"))


def assert_config_or_refusal(*arguments):
    try:
        settings = load_config(*arguments).model_dump(mode="json")
    except FreezeframeError:
        return
    assert load_config(settings).model_dump(mode="json") == settings, "a run could not be resumed from its own config"


@given(data=st.data(), name=st.sampled_from(["demo", "pod16-webvid-1f", "finetune-cached"]))
def test_config_files(data, name):
    load_config(saved(recipes()[name].read_bytes(), ".yaml"))
    assert_config_or_refusal(saved(mutated(data, recipes()[name].read_bytes()), ".yaml"))


@given(
    key=st.sampled_from([*interface.config_keys(), "extends", "data.train.path"]),
    value=VALUES,
    text=st.lists(st.sampled_from(SIGNS), max_size=4),
)
def test_any_value_of_any_setting(key, value, text):
    assert load_config("demo", {"seed": 3}).seed == 3
    assert_config_or_refusal("demo", {key: value})
    assert_config_or_refusal("demo", [f"{key}={''.join(text)}"])
    assert_config_or_refusal({key.partition(".")[0]: value})


@given(data=st.data())
def test_ported_configs(data):
    theirs = json.loads(Path(test_compat.ported("MSRVTT")).read_text())
    load_config(saved(json.dumps(theirs).encode(), ".json"))
    assert_config_or_refusal(saved(json.dumps(altered(data, theirs)).encode(), ".json"))


@given(data=st.data(), name=st.sampled_from(["a.mp4", "a.mkv", "a.avi"]))
def test_container_headers(data, name):
    whole = (Path(name) if Path(name).exists() else videos.write(Path(name), 2)).read_bytes()
    inspect_file(name)
    with suppress(FreezeframeError):
        inspect_file(str(saved(mutated(data, whole[:64]) + whole[64:], ".mp4")))


@given(data=st.data(), protocol=st.integers(2, 4))
def test_pickles(data, protocol):
    index = pickle.dumps({"a": 1, "b": 2}, protocol)
    assert _caption_index(saved(index, ".pkl")) == {"a": 1, "b": 2}
    with suppress(FreezeframeError):
        assert isinstance(_caption_index(saved(mutated(data, index), ".pkl")), dict)

    torch.save({"weight": torch.ones(2)}, "a.pth", _use_new_zipfile_serialization=protocol > 2)
    assert read_tensors(Path("a.pth"))["weight"].tolist() == [1, 1]
    with suppress(FreezeframeError):
        tensors = read_tensors(saved(mutated(data, Path("a.pth").read_bytes()), ".pth"))
        assert all(map(torch.is_tensor, tensors.values()))


def assert_usable(name):
    """Uses the index, the store or the run that has this file."""
    if name.startswith("index"):
        assert freezeframe.open_index("v1/index", library="v1/clips", model="v1/run").search("clip")
    elif name.startswith("store"):
        assert freezeframe.evaluate("v1/heads", "v1/store", {"data.workers": 0})["videos"]
    else:
        assert freezeframe.load("v1/run").encode_text("clip").isfinite().all()


@pytest.mark.parametrize(
    "name", ["index/index.json", "index/lookup/about.json", "store/train/store.json", "run/model/model.json"]
)
@given(data=st.data())
def test_our_own_files(name, data):
    if not Path("v1").exists():
        shutil.copytree(RELEASED / "v1", "v1")
        assert_usable(name)
    Path("v1", name).write_text(json.dumps(altered(data, json.loads((RELEASED / "v1" / name).read_text()))))
    with suppress(FreezeframeError):
        assert_usable(name)
