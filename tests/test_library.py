"""Indexes and stores follow a library as it changes, and embed no content twice."""

import json
import os
import random
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import freezeframe
from freezeframe import make_index, make_stores, open_index
from freezeframe.core import fingerprints
from freezeframe.core.cues import Cue
from freezeframe.core.errors import StorageError
from freezeframe.core.fingerprints import content_fingerprint
from freezeframe.core.signals import Interrupted
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_split
from freezeframe.search.manifest import SIGNALS
from freezeframe.storage import shards
from tests import apart, pretrained, tiny, videos
from tests.test_search import windows_of
from tests.tiny import assert_same

LIBRARY, OUT = Path("library"), Path("out")
FRAMES = {"preprocess.extractors.frames": {"count": 2, "short_side": 16}}


def write_clip(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return videos.write(path, [np.roll(frame, number // 4, axis=0) for number in range(3 if seed % 3 else 50)])


def write_library(folder, seeds, names=None):
    for seed, name in zip(seeds, names or [f"{number}.mp4" for number in range(len(seeds))]):
        write_clip(folder / name, seed)


def update_index(model, out, library=LIBRARY, **options):
    return make_index(model, library, out, {"backend": "cpu"}, **options)


def update_store(model, out, library=LIBRARY, **options):
    rows = [(path.absolute(), f"the clip {path.name}") for path in sorted(library.rglob("*.mp4"))]
    return make_stores(tiny.config(videos.write_table(Path("t.csv"), rows), "run"), out, FRAMES, **options)


def all_hits(out):
    hits = open_index(out, rescore="none").search("clip n1", 1000)
    return {(hit["path"], hit["start"], hit["end"], hit["version"]): hit["score"] for hit in hits}


def stored_frames(out):
    catalogue = open_split(Source(path=str(out)), "train")
    paths = catalogue.paths.to_pylist()
    return {path: catalogue.source(0).read(path, [0.25, 0.75]).astype(int) for path in paths}


class Target:
    """An index or a store, behind one interface, so that a test can run on both."""

    def __init__(self, name, model):
        self.is_index = name == "index"
        self.update = partial(update_index if self.is_index else update_store, model)
        self.table = "windows" if self.is_index else "train/frames"

    def assert_as_fresh(self, library=LIBRARY, all_rows=False):
        shutil.rmtree("fresh", ignore_errors=True)
        self.update("fresh", library)
        observe = all_hits if self.is_index else stored_frames
        assert_same(observe(OUT), observe("fresh"), atol=1e-4)
        if all_rows:
            ours, fresh = (pq.read_table(Path(out, self.table), columns=["key", "stamp"]) for out in (OUT, "fresh"))
            assert sorted(map(str, ours.to_pylist())) == sorted(map(str, fresh.to_pylist()))


@pytest.fixture(params=["index", "store"])
def target(request, trained):
    return Target(request.param, trained)


def with_write_log(update, *arguments, **options):
    """Calls `update` with one shard for each file, and logs each file's fingerprint once its shard is written."""
    real = shards.ShardWriter.add

    def add(self, key, stamp, *rows):
        real(self, key, stamp, *rows)
        self.close()
        with Path("embedded.log").open("a") as log:
            log.write(f"{stamp}{self._folder.name if self._folder.name in SIGNALS else ''}\n")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards.ShardWriter, "add", add)
        return update(*arguments, **options)


def pop_write_log(with_words=False):
    """The fingerprints of the files that were embedded since the last call, and maybe of those read for words."""
    log = Path("embedded.log")
    found = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return [entry for entry in found if with_words or not entry.endswith(SIGNALS)]


def change_at_random(rng, new_seed):
    files = sorted(path for path in LIBRARY.rglob("*.mp4") if path.name != "always.mp4")
    folders = [LIBRARY, *(path for path in LIBRARY.iterdir() if path.is_dir())]
    somewhere = rng.choice(folders) / f"{rng.randrange(5)}.mp4"
    action = rng.choice(["add", "add", "edit", "copy", "rename", "swap", "touch", "delete", "mount", "mount"])
    if action == "mount":
        name = rng.choice("ab")
        here, away = LIBRARY / name, Path("unmounted", name)
        source, target = (here, away) if here.exists() else (away, here)
        source.rename(target)
    elif action == "add" or len(files) < 2:
        write_clip(somewhere, new_seed)
    else:
        one, other = rng.sample(files, 2)
        if action == "edit":
            write_clip(one, new_seed)
        elif action == "copy" and one != somewhere:
            shutil.copyfile(one, somewhere)
        elif action == "rename":
            one.replace(somewhere)
        elif action == "swap":
            for source, target in ((one, "held"), (other, one), ("held", other)):
                Path(source).rename(target)
        elif action == "touch":
            os.utime(one, (1e9 + new_seed * 1e5,) * 2)
        elif action == "delete":
            one.unlink()


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIBRARY_SEEDS", 2))))
@pytest.mark.long
def test_any_history_ends_as_a_fresh_one_and_embeds_nothing_twice(target, seed):
    rng = random.Random(seed)
    counts = Counter()
    kills = 0
    Path("unmounted").mkdir()
    write_library(LIBRARY, range(3), ["always.mp4", "a/always.mp4", "b/always.mp4"])
    for step in range(14):
        for change in range(rng.randint(1, 4)):
            change_at_random(rng, 10 * step + change + 3)
        if step % 3 == 1:
            result = apart.call(partial(apart.kill_at, OUT, rng.randint(3, 22)), with_write_log, target.update, OUT)
            assert not isinstance(result, Exception), result
            if result is None:
                kills += 1
        else:
            with_write_log(target.update, OUT)
        counts.update(pop_write_log())
        assert max(counts.values()) == 1, step
        if step % 6 == 5:
            target.assert_as_fresh()
    assert kills
    with_write_log(target.update, OUT, prune=True)
    assert not counts.keys() & set(pop_write_log())
    target.assert_as_fresh(all_rows=True)


class WordsFromContent:
    """In the place of Whisper and RapidOCR."""

    def __init__(self, *arguments):
        pass

    def read(self, path):
        return [Cue(0.1, 0.2, f"word {content_fingerprint(path)}")]


def update_every_signal(model, out, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("freezeframe.search.index_builder.require_extras", lambda signals: None)
        patch.setattr("freezeframe.search.words.speech.converted", lambda model: None)
        patch.setattr("freezeframe.search.words.speech.Transcriber", WordsFromContent)
        patch.setattr("freezeframe.search.words.screen.ScreenReader", WordsFromContent)
        settings = {"backend": "cpu", "index.signals": list(SIGNALS), "index.speech_model": str(model)}
        return make_index(model, LIBRARY, out, settings, **options)


def all_words(out):
    index = open_index(out)
    hits = index.search("word", 1000, signals="subtitles,speech,ocr")
    return {hit["path"]: (sorted(hit["signals"]), index.transcript(hit["id"])) for hit in hits}


def change_subtitles_at_random(rng, new_seed):
    file = rng.choice(sorted(LIBRARY.rglob("*.mp4"))).with_suffix(".srt")
    if file.exists() and rng.random() < 0.3:
        file.unlink()
    else:
        videos.write_subtitles(file, [(0.1, 0.2, f"word number {new_seed}")])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LIBRARY_SEEDS", 1))))
@pytest.mark.long
def test_any_history_ends_with_a_fresh_indexs_words_and_reads_nothing_twice(trained, seed):
    rng, counts, kills = random.Random(seed), Counter(), 0
    Path("unmounted").mkdir()
    write_library(LIBRARY, range(3), ["always.mp4", "a/always.mp4", "b/always.mp4"])
    for step in range(12):
        change_at_random(rng, step + 3)
        change_subtitles_at_random(rng, step)
        if step % 2 == 0:
            kill = partial(apart.kill_at, f"{OUT}/(subtitles|speech|ocr)", rng.randint(1, 6))
            result = apart.call(kill, with_write_log, update_every_signal, trained, OUT)
            assert not isinstance(result, Exception), result
            kills += result is None
        else:
            with_write_log(update_every_signal, trained, OUT)
        counts.update(pop_write_log(with_words=True))
        assert max(counts.values()) == 1, step
        if step % 4 == 3:
            update_every_signal(trained, f"fresh{step}")
            assert all_words(OUT) == all_words(f"fresh{step}")
    assert kills
    assert {tuple(signals) for signals, _ in all_words(OUT).values()} == {("ocr", "subtitles"), ("ocr", "speech")}


@pytest.mark.parametrize("way", ["emptied", "dangling links", "closed"])
def test_files_that_are_away_are_kept_and_come_back(trained, close_folder, monkeypatch, way):
    write_library(LIBRARY, [1, 2], ["here.mp4", "there/away.mp4"])
    if way == "dangling links":
        Path("drive").mkdir()
        (LIBRARY / "there/away.mp4").rename("drive/away.mp4")
        (LIBRARY / "there/away.mp4").symlink_to(Path("drive/away.mp4").absolute())
    drive = Path("drive") if way == "dangling links" else LIBRARY / "there"
    update_index(trained, OUT)
    before = all_hits(OUT)
    monkeypatch.delattr("freezeframe.search.index_builder.build_model")
    if way == "closed":
        close_folder(drive)
    else:
        drive.rename("unmounted")
    # A folder that cannot be listed says nothing about its files, so even pruning keeps them.
    report = update_index(trained, OUT, prune=way == "closed")
    assert [report[key] for key in ("kept", "away", "removed", "skipped")] == [1, 1, 0, []]
    assert [Path(path).name for path, *_ in all_hits(OUT)] == ["here.mp4"]
    if way == "closed":
        return
    Path("unmounted").rename(drive)
    assert update_index(trained, OUT)["kept"] == 2
    assert all_hits(OUT) == before
    shutil.rmtree(drive)
    assert update_index(trained, OUT, prune=True)["removed"] == 1
    assert {key for key, *_ in windows_of(OUT)} == {"here.mp4"}


def test_a_copy_without_its_times_and_with_other_names_is_recognised(target):
    write_library(LIBRARY / "2023", range(4))
    target.update(OUT)
    copy = shutil.copytree(LIBRARY, Path("copy"), copy_function=shutil.copyfile)
    for path in (copy / "2023").rename(copy / "old").iterdir():
        path.rename(path.with_name(f"renamed {path.name}"))
    assert with_write_log(target.update, OUT, copy)["kept"] == 4
    assert not pop_write_log()
    target.assert_as_fresh(copy, all_rows=True)


def test_another_file_with_the_same_name_size_and_time_is_not_mistaken_for_it(trained):
    def write_picture(colour):
        Image.new("RGB", (16, 16), colour).save(LIBRARY / "a.bmp")
        os.utime(LIBRARY / "a.bmp", (1e9, 1e9))

    LIBRARY.mkdir()
    for colour in ("red", "blue"):
        write_picture(colour)
        assert update_index(trained, OUT)["added"] == 1
    Target("index", trained).assert_as_fresh()


def test_a_large_files_fingerprint_covers_its_ends_and_its_middle(monkeypatch):
    monkeypatch.setattr(fingerprints, "_BLOCK_BYTES", 4)
    found = set()
    for changed in (slice(0), slice(0, 1), slice(-1, None), slice(500, 540)):
        data = np.zeros(1000, np.uint8)
        data[changed] = 1
        Path("a").write_bytes(data.tobytes())
        found.add(content_fingerprint("a"))
    assert len(found) == 4


@pytest.mark.parametrize("other_card", [[4, 5, 6], [4, 5], [4], [2, 1, 5], [4, 5, 6, 7]], ids=str)
def test_a_camera_card_that_is_swapped_out_keeps_its_rows_until_pruning(target, other_card):
    def mount(card):
        shutil.rmtree(LIBRARY / "card", ignore_errors=True)
        shutil.copytree(card, LIBRARY / "card")

    write_library(Path("first"), [1, 2, 3])
    write_library(Path("second"), other_card)
    write_clip(LIBRARY / "other.mp4", 9)
    for card in ("first", "second"):
        mount(card)
        target.update(OUT)
    target.assert_as_fresh()
    for card in ("first", "second", "first"):
        mount(card)
        with_write_log(target.update, OUT)
        assert not pop_write_log()
    target.assert_as_fresh()
    target.update(OUT, prune=True)
    target.assert_as_fresh(all_rows=True)


@pytest.mark.parametrize("option", ["prune", "replace"])
def test_replaced_rows_are_counted_while_they_stay_and_when_they_go(target, option):
    def counts(**options):
        report = target.update(OUT, **options)
        table = report if target.is_index else report["stores"]["train"]["tables"]["frames"]
        return table["replaced"], table["removed"]

    write_library(LIBRARY, [1, 2, 3])
    target.update(OUT)
    write_library(LIBRARY, [4, 5])
    assert counts() == (2, 0)
    assert counts() == (2, 0)
    assert counts(**{option: True}) == (0, 2)
    target.assert_as_fresh(all_rows=True)


@pytest.mark.parametrize("other_card", [[5, 6, 7], [5, 1]], ids=str)
def test_another_collection_in_another_place_is_refused(target, other_card):
    write_library(LIBRARY, [1, 2, 3, 4])
    target.update(OUT)
    before = {path: path.read_bytes() for path in OUT.rglob("*.*")}
    write_library(Path("card2"), other_card)
    with pytest.raises(StorageError, match=r"other videos|is the index of"):
        target.update(OUT, Path("card2"))
    assert {path: path.read_bytes() for path in OUT.rglob("*.*")} == before


def test_replacing_files_keeps_those_that_are_away(target):
    write_library(LIBRARY / "trip", [1, 2, 3])
    write_library(LIBRARY / "usb", [4, 5])
    target.update(OUT)
    (LIBRARY / "usb").rename("unmounted")
    write_library(LIBRARY / "trip", [6, 7, 8])
    target.update(OUT, replace=True)
    Path("unmounted").rename(LIBRARY / "usb")
    assert target.update(OUT)["kept"] == 5


def test_a_library_may_move_while_most_of_it_is_away(target):
    write_library(LIBRARY, [1, 2, 3], ["0.mp4", "card/0.mp4", "card/1.mp4"])
    target.update(OUT)
    (LIBRARY / "card").rename("unmounted")
    moved = LIBRARY.rename("moved")
    assert target.update(OUT, moved)["kept"] == 1
    Path("unmounted").rename(moved / "card")
    assert target.update(OUT, moved)["kept"] == 3


def test_a_copy_without_its_times_keeps_its_dates(trained):
    os.utime(write_clip(LIBRARY / "a.mp4", 1), (1.43e9, 1.43e9))
    update_index(trained, OUT)
    update_index(trained, OUT, shutil.copytree(LIBRARY, Path("copy"), copy_function=shutil.copyfile))
    assert len(open_index(OUT).search("clip", since="2015", until="2015")) == 1


KILLED_ONCE = """
import os, pathlib, signal
from freezeframe.media import decoding
real = decoding.decode
def decode(path, **request):
    killed = pathlib.Path(path).with_name(".killed")
    if path.endswith("1.mp4") and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return real(path, **request)
decoding.decode = decode
decoding.serve()
"""


def test_a_file_whose_decoder_was_killed_is_tried_on_the_next_run(target, monkeypatch):
    videos.use_decoder(monkeypatch, KILLED_ONCE)
    write_library(LIBRARY, [1, 2])
    assert "crashed (SIGKILL)" in json.dumps(target.update(OUT))
    assert "crashed" not in json.dumps(with_write_log(target.update, OUT))
    assert len(pop_write_log()) == 1


@pytest.mark.parametrize("overwrite_again", [True, False])
def test_a_stopped_overwrite_resumes(trained, siglip, monkeypatch, overwrite_again):
    write_library(LIBRARY, range(5))
    update_index(siglip, OUT)
    real = shards.ShardWriter.add
    added = []

    def stopping(*given):
        added.append(real(*given))
        if len(added) == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(shards.ShardWriter, "add", stopping)
    with pytest.raises(Interrupted, match="the same command carries on"):
        update_index(trained, OUT, overwrite=True)
    assert update_index(trained, OUT, overwrite=overwrite_again)["kept"] == 2
    assert len(added) == 5
    assert update_index(trained, OUT, overwrite=True)["added"] == 5


def test_system_folders_are_skipped_and_unknown_files_are_named(trained, close_folder, capsys):
    hidden = ["@eaDir/a.mp4/b.mp4", "#recycle/a.mp4", "$Recycle.Bin/S-1/a.mp4", "lost+found/a.mp4", "private/a.mp4"]
    write_library(LIBRARY, range(6), ["a.mp4", *hidden])
    for name in ("camcorder.MOD", "dvd.VOB"):
        videos.write(Path("made.mpg"), 5 + len(name), "mpeg2video").rename(LIBRARY / name)
    for name in ("raw.CR3", "notes.txt"):
        (LIBRARY / name).write_text("something")
    close_folder(LIBRARY / "lost+found")
    close_folder(LIBRARY / "private")
    update_index(trained, OUT)
    assert {key for key, *_ in windows_of(OUT)} == {"a.mp4", "camcorder.MOD", "dvd.VOB"}
    stderr = capsys.readouterr().err
    assert "1 .cr3." in stderr
    assert "private, which cannot be listed" in stderr
    assert "lost+found" not in stderr


def test_a_cached_stores_rows_are_reused_after_its_folder_is_renamed(table, monkeypatch, tmp_path):
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(tmp_path / "cache"))
    settings = {**FRAMES, "data.store": "auto", "train.max_steps": 1}
    tiny.train(table, "first", settings)
    with_write_log(tiny.train, table.parent.rename("renamed") / table.name, "second", settings)
    assert not pop_write_log()
    assert_same(tiny.last_weights(Path("first")), tiny.last_weights(Path("second")))


def test_a_video_that_moves_to_another_split_keeps_its_rows(table):
    for val in (range(4), range(2, 8)):
        rows = [(f"clip{n:02d}.mp4", f"clip n{n}", "val" if n in val else "train") for n in range(24)]
        report = make_stores(
            tiny.config(videos.write_table(table, rows, ("video", "caption", "split")), "run"), OUT, FRAMES
        )
    assert (report["kept"], report["read"]) == (24, 0)


def test_captions_that_were_stored_with_their_capitals_are_encoded_again(table, siglip, capsys):
    pretrained.use_cased_tokenizer(shutil.copytree(siglip, Path("siglip")))
    table.write_text(table.read_text().replace(",clip n", ",Clip n"))
    settings = {"model.init": "siglip", "data.train": str(table)}
    make_stores("finetune-cached", OUT, settings)
    pretrained.use_cased_tokenizer(Path("siglip"), do_lower_case=True)
    expected = freezeframe.evaluate("siglip", table)["t2v"]
    assert freezeframe.evaluate("siglip", OUT)["t2v"] == expected, "the stored text vectors are not used"
    tables = make_stores("finetune-cached", OUT, settings)["stores"]["train"]["tables"]
    assert (tables["vision"]["read"], tables["text"]["read"]) == (0, 48)
    assert "tokenized" in capsys.readouterr().err
    assert freezeframe.evaluate("siglip", OUT)["t2v"] == expected


def test_a_store_knows_its_animations_without_the_files(siglip, tmp_path):
    first, *rest = (Image.fromarray(videos.numbered(number)) for number in (0, 255, 4095, 7))
    first.save("a.webp", save_all=True, append_images=rest, lossless=True)
    first.save("b.webp")
    table = videos.write_table(tmp_path / "t.csv", [("a.webp", "moving"), ("b.webp", "still")])
    make_stores("finetune-cached", OUT, {"model.init": siglip, "data.train": str(table)})
    expected = freezeframe.load(siglip).encode_video(["a.webp", "b.webp"]).numpy()
    for name in ("a.webp", "b.webp"):
        Path(name).unlink()
    freezeframe.evaluate(siglip, OUT, export="export")
    np.testing.assert_allclose(pq.read_table("export/videos.parquet")["embedding"].to_pylist(), expected, atol=1e-5)
