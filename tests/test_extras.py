"""A loss from outside the package that reads a table's other columns, the samples' ids and a store's rows."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import freezeframe
from freezeframe.benchmarking.throughput import bench
from freezeframe.config.loading import load_config
from freezeframe.core.errors import ConfigError, DataError, TrainingError
from freezeframe.datasets import Catalogue
from freezeframe.datasets.extras import Extras
from freezeframe.datasets.opening import open_whole
from freezeframe.datasets.settings import Source
from freezeframe.models import Loss, StoreColumn, TableColumn, register_loss
from freezeframe.preprocess import Extractor, register_extractor
from tests import column_loss, tiny
from tests.tiny import assert_same, last_weights

RUN, PLAIN = Path("run"), Path("plain")
# A large epsilon keeps AdamW from turning rounding noise into a whole step.
WEIGHTED = {"loss.kind": "weighted-by-column", "train.eps": 1e-3, "train.lr": 1e-2, "train.epochs": 2}


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def rows(table):
    """Those of `table`, which gains columns."""
    rows = list(csv.DictReader(table.read_text().splitlines()))
    for number, row in enumerate(rows):
        own = {"weight": number % 5 / 2, "speaker": f"person {number % 7}", "clean": number % 3 > 0}
        row.update(own, number=number, place=[number, -number])
    write(table, rows)
    return rows


@pytest.mark.long
def test_grad_cache_and_two_ranks_equal_one_batch(table, rows, two_devices):
    tiny.train(table, PLAIN, {**WEIGHTED, "train.batch_size": 8})
    cached = {**WEIGHTED, "train.batch_size": 2, "train.cache_embeddings": True}
    tiny.train(table, RUN, {**cached, "train.accumulation": 4})
    assert_same(last_weights(RUN), last_weights(PLAIN), atol=1e-5)
    Path("job.yaml").write_text(yaml.safe_dump(tiny.config(table, "ranks")))
    changes = {**cached, "train.accumulation": 2, "data.workers": 1}
    tiny.torchrun("train", "job.yaml", "--import", column_loss.__file__, *(f"{k}={v}" for k, v in changes.items()))
    assert_same(last_weights(Path("ranks")), last_weights(PLAIN), atol=1e-5)


@pytest.mark.parametrize(("backend", "grad_cache"), [("cpu", False), ("ipu", False), ("ipu", True)])
def test_a_resumed_run_equals_an_unbroken_one(rack, table, rows, backend, grad_cache):
    common = {**WEIGHTED, "ipu": {}, "train.accumulation": 2, "train.cache_embeddings": grad_cache}
    tiny.train(table, PLAIN, common)
    tiny.train(table, RUN, {**common, "backend": backend, "train.max_steps": 3})
    tiny.train(table, RUN, {**common, "backend": backend}, resume=True)
    assert_same(last_weights(RUN), last_weights(PLAIN), atol=0 if backend == "cpu" else 1e-4)


def test_each_spelling_of_an_accent_gets_one_code(table, rows):
    names = ["Zo\u00eb", "Zoe\u0308", "Ann"]
    write(table, [{**row, "speaker": name} for row, name in zip(rows, names)])
    extras = Extras({"speaker": TableColumn(str)}, open_whole(Source(path=str(table), columns=["speaker"]), 0))
    assert [extras.load(row)["extra/speaker"] for row in range(3)] == [1, 1, 0]


def test_a_changed_column_does_not_resume(table, rows):
    tiny.train(table, RUN, {**WEIGHTED, "train.max_steps": 1})
    write(table, [{**row, "weight": 2 * row["weight"]} for row in rows])
    with pytest.raises(TrainingError, match="the loss's 'weight' changed"):
        tiny.train(table, RUN, WEIGHTED, resume=True)
    write(table, [{**row, "number": 0} for row in rows])
    assert tiny.train(table, RUN, WEIGHTED, resume=True)["run"]["steps"] == 10


def test_bench_needs_no_data(table, rows):
    assert bench(load_config(tiny.config(table, RUN), WEIGHTED, "bench"), calls=1)["clips_per_second"] > 0


@register_extractor("file_size")
class FileSize(Extractor):
    width = 1

    def extract(self, items):
        return [{"bytes": Path(clip.path).stat().st_size} for clip in items]


@register_extractor("caption_length")
class CaptionLength(Extractor):
    subject = "caption"
    width = 1

    def extract(self, items):
        return [{"characters": np.array([len(caption)])} for caption in items]


@pytest.fixture
def spy():
    """A loss that needs what the test sets, and keeps its inputs."""

    @register_loss("spy")
    class Spy(Loss):
        wanted, seen = {}, []

        @classmethod
        def needs(cls, options):
            return cls.wanted

        def forward(self, inputs):
            self.seen.append(inputs)
            return {"t2v": inputs.t2v.similarity.mean()}

    return Spy


def rows_seen(spy, rows):
    """Checks each sample against the run's record of its clips, and gives it with its row of the table."""
    record = pq.read_table(RUN / "splits.parquet").to_pylist()
    clips = list(dict.fromkeys(Path(row["video"]).name for row in record if row["split"] == "train"))
    tokenizer = freezeframe.load(RUN).embedder.model.tokenizer
    assert spy.seen
    tokens_of_id = {}
    for inputs in spy.seen:
        assert {len(values) for values in inputs.extras.values()} == {len(inputs.text)}
        for sample, number in enumerate(inputs.extras["number"].tolist()):
            row, tokens = rows[number], tokenizer.encode(rows[number]["caption"])
            assert clips[inputs.video_id[sample]] == row["video"]
            assert tokens_of_id.setdefault(int(inputs.caption_id[sample]), tokens) == tokens
            yield {name: values[sample].tolist() for name, values in inputs.extras.items()}, row


COLUMNS = {"number": TableColumn(int), "place": TableColumn(float, (2,)), "clean": TableColumn(bool)}


def from_a_store(table, rows):
    freezeframe.make_stores(tiny.config(table, RUN), "store", {"loss.kind": "spy"})
    return {"data.train": "store"}


def from_a_runs_record(table, rows):
    tiny.train(table, PLAIN, {"data.train.columns": list(COLUMNS), "train.max_steps": 1})
    return {"data.train": "plain/splits.parquet"}


def from_two_sets(table, rows):
    pq.write_table(pa.Table.from_pylist(rows[:24]), table.with_suffix(".parquet"))
    table.with_suffix(".json").write_text(json.dumps(rows[24:]))
    return {"data.train": [str(table.with_suffix(suffix)) for suffix in (".json", ".parquet")], "data.holdout": 2}


def with_unreadable_clips(table, rows):
    for row in rows[:8]:
        table.with_name(row["video"]).write_bytes(b"")
    return {}


@pytest.mark.parametrize(
    "changes",
    [
        {"train.accumulation": 2, "loss.queue": 6, "data.subsample": 0.75, "data.captions_per_clip": 1},
        {"train.accumulation": 2, "train.cache_embeddings": True, "train.mixup": {}, "model.reranker": {}},
        {"data.store": "store"},
        from_a_store,
        from_a_runs_record,
        from_two_sets,
        with_unreadable_clips,
    ],
)
def test_each_sample_has_the_values_of_its_row(table, rows, spy, changes):
    spy.wanted = {**COLUMNS, "speaker": TableColumn(str)} if changes is from_two_sets else COLUMNS
    tiny.train(table, RUN, {"loss.kind": "spy", **(changes(table, rows) if callable(changes) else changes)})
    for values, row in rows_seen(spy, rows):
        row = {**row, "speaker": int(row["speaker"][-1])}
        assert values == {name: row[name] for name in spy.wanted}


EXTRACTORS = {"preprocess.extractors": ["frames", "file_size", "caption_length"]}


def stored(store):
    size, length = (
        StoreColumn("file_size", "bytes", (), store),
        StoreColumn("caption_length", "characters", (1,), store),
    )
    return {"number": TableColumn(int), "size": size, "length": length}


@pytest.mark.parametrize("store", [None, "other"])
def test_each_sample_has_its_rows_of_a_store(table, rows, spy, store):
    spy.wanted = stored(store)
    if store:
        freezeframe.make_stores(tiny.config(table, RUN), store, EXTRACTORS)
    tiny.train(table, RUN, {"loss.kind": "spy", **({} if store else {**EXTRACTORS, "data.store": "own"})})
    for values, row in rows_seen(spy, rows):
        assert values["size"] == table.with_name(row["video"]).stat().st_size
        assert values["length"] == [len(row["caption"])]


def test_a_store_that_does_not_fit_is_refused(table, rows, spy):
    freezeframe.make_stores(tiny.config(table, RUN), "other", EXTRACTORS)

    def refused(need, message, **changes):
        spy.wanted = {"it": need}
        with pytest.raises(DataError, match=message):
            tiny.train(table, RUN, {"loss.kind": "spy", **changes}, overwrite=True)

    refused(StoreColumn("size", "bytes", (), "other"), "It has: frames, file_size, caption_length")
    refused(StoreColumn("file_size", "size", (), "other"), r"It has: bytes\.")
    refused(StoreColumn("file_size", "bytes", (2,), "other"), r"shape \(2,\).*shape \(\)")
    refused(StoreColumn("file_size", "bytes", ()), "Set data.store")
    refused(StoreColumn("size", "bytes", ()), "extractors has frames, file_size", **EXTRACTORS, **{"data.store": "own"})
    assert not Path("own").exists()
    write(table, [{**row, "caption": "new" if row["number"] % 2 else row["caption"]} for row in rows])
    refused(stored("other")["length"], "no row for new")
    for row in rows[2:]:
        table.with_name(row["video"]).write_bytes(table.with_name(row["video"]).read_bytes() + b"\0")
    refused(stored("other")["size"], "other content of")


def test_another_teachers_store_does_not_resume(table, rows, spy, siglip):
    def fill(frames):
        shutil.rmtree("teacher", ignore_errors=True)
        changes = {"model.init": siglip, "preprocess.extractors": {"vision": {"count": frames}}}
        freezeframe.make_stores({"data": {"train": str(table)}, "backend": "cpu"}, "teacher", changes)

    width = freezeframe.load(siglip).encode_text(["a"]).shape[1]
    spy.wanted = {"teacher": StoreColumn("vision", "vectors", (1, width), "teacher")}
    fill(1)
    tiny.train(table, RUN, {"loss.kind": "spy", "train.max_steps": 1})
    fill(3)
    with pytest.raises(TrainingError, match="the loss's 'teacher' changed"):
        tiny.train(table, RUN, {"loss.kind": "spy"}, resume=True)


def test_an_absent_column_is_named_with_those_that_there_are(table, rows, spy):
    spy.wanted = {"weight": TableColumn()}
    freezeframe.make_stores(tiny.config(table, RUN), "store", {"loss.kind": "spy"})
    spy.wanted = {"wait": TableColumn()}
    with pytest.raises(DataError, match=r"named 'wait'.*caption, weight, speaker"):
        tiny.train(table, RUN, {"loss.kind": "spy"})
    with pytest.raises(DataError, match=r"no column 'wait'.*columns are: weight"):
        tiny.train("store", RUN, {"loss.kind": "spy"})
    spy.needs = ["weight"]
    with pytest.raises(ConfigError, match="must be a classmethod"):
        tiny.train(table, RUN, {"loss.kind": "spy"})


def test_only_columns_that_are_asked_for_are_kept_and_keep_their_roles(table, rows):
    write(table, [{**row, "start": 0, "end": 0.5} for row in rows])
    train = tiny.open_splits(load_config(tiny.config(table, RUN), ["data.train.columns=[end]"]).data).train
    assert list(train.columns) == ["end"]
    assert train.clip(0).end == 0.5


def parsed(need, cells):
    catalogue = Catalogue.from_rows("t", [f"{n}.mp4" for n in range(len(cells))], cells, columns={"x": cells})
    extras = Extras({"x": need}, catalogue)
    return [value.tolist() for row in range(len(cells)) for value in extras.load(row).values()]


@pytest.mark.parametrize(
    ("need", "cells", "values"),
    [
        (TableColumn(), ["0.5", "-2", "+5E-1", ".25", "1.500", "3."], [0.5, -2, 0.5, 0.25, 1.5, 3]),
        (TableColumn(), ["0,5", "1,500", "2"], [0.5, 1.5, 2]),
        (TableColumn(empty=1), ["", "0"], [1, 0]),
        (TableColumn(float, (2,), empty=0), ["", ""], [[0, 0], [0, 0]]),
        (TableColumn(int), ["007", "-3", "2.0", "999999999"], [7, -3, 2, 999999999]),
        (TableColumn(bool), ["TRUE", "no", "1", "False"], [True, False, True, False]),
        (TableColumn(str, empty=-1), ["b", "7", "", "007", "b"], [2, 1, -1, 0, 2]),
        (TableColumn(float, (2,)), ["[1, 2.5]", '["3", "4"]', "(5,6)"], [[1, 2.5], [3, 4], [5, 6]]),
        (TableColumn(int, (2, 2)), ["[[1 2]\n [3 4]]"], [[[1, 2], [3, 4]]]),
    ],
)
def test_cells_are_read_as_their_kind(need, cells, values):
    assert parsed(need, cells) == values


@pytest.mark.parametrize(
    ("need", "cells", "message"),
    [
        (TableColumn(), ["1", ""], "Fill it in"),
        (TableColumn(empty=0), ["", "n/a"], "needs a number"),
        (TableColumn(), ["1", "NaN"], "needs a number"),
        (TableColumn(), ["1", "1e39"], "too large"),
        (TableColumn(), ["2", "1,500"], "thousands"),
        (TableColumn(), ["0,5", "1.500"], "thousands"),
        (TableColumn(int), ["1", "1.5"], "whole number"),
        (TableColumn(int), ["1", "3000000000"], "nine digits"),
        (TableColumn(bool), ["1", "2"], "true, false"),
        (TableColumn(float, (2,)), ["[1, 2]", "[1, 2, 3]"], "list of 2"),
        (TableColumn(float, (2,)), ["[1, 2]", "[x, 2]"], "needs a number"),
    ],
)
def test_a_bad_cell_is_named_with_its_clip(need, cells, message):
    with pytest.raises(DataError, match=rf"'x' of 1\.mp4 is .*{message}"):
        parsed(need, cells)


def test_a_kind_that_no_tensor_holds_is_refused():
    with pytest.raises(ConfigError, match="float, int, bool or str"):
        TableColumn(torch.float16)
