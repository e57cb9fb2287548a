"""The frame cache and frozen blocks' kept output, against doing the work in every epoch."""

import errno
import io
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import freezeframe
from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import cache_folder
from freezeframe.datasets import frame_cache
from freezeframe.datasets.frame_cache import DiskFrames, MemoryFrames, frame_folder
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.transforms import EvalTransform, TrainTransform
from freezeframe.media.frames import decode_jpegs, encode_jpeg
from freezeframe.media.reading import Reader
from freezeframe.models.backbones.transformer import PatchEmbed, TokenEmbedding
from freezeframe.models.frozen_outputs import FrozenOutputs, MemoryBudget
from freezeframe.training import reuse
from tests import pretrained, tiny

CACHED = {"data.cached_frames": 4, "train.epochs": 3}


def weights_of(run):
    return load_file(max(Path(run, "checkpoints").glob("step-*")) / "model.safetensors")


@pytest.fixture
def training_reads(monkeypatch):
    """The path of each read that this process makes for the frame cache."""
    paths, encode = [], DiskFrames._encode
    monkeypatch.setattr(
        DiskFrames, "_encode", lambda self, path, *rest: paths.append(path) or encode(self, path, *rest)
    )
    return paths


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_frames_in_memory_are_those_in_the_file(clips, monkeypatch, room):
    monkeypatch.setattr(frame_cache, "_MEMORY_BYTES", room)
    path, files, rng = str(clips.with_name("clip00.mp4")), Reader(), np.random.default_rng(0)
    kept = MemoryFrames(files, 3)
    for positions in rng.random((5, 2)):
        assert np.array_equal(kept.read(path, positions, 16), files.read(path, (positions * 3 // 1 + 0.5) / 3, 16))


def test_frames_on_disk_are_the_files_as_jpegs_whatever_became_of_their_entry(clips, tmp_path, training_reads):
    path, positions = str(clips.with_name("clip00.mp4")), [0.1, 0.9, 0.95]
    expected = decode_jpegs([encode_jpeg(frame, 90) for frame in Reader().read(path, [1 / 6, 5 / 6, 5 / 6])])
    assert np.array_equal(DiskFrames(Reader(), 3, None).read(path, positions), expected)
    cache = DiskFrames(Reader(), 3, tmp_path)
    cache.read(path, positions)
    (entry,) = tmp_path.glob("[!.]*")
    whole = entry.read_bytes()
    for content, reads in [(whole, 0), (b"", 1), (whole[:20], 1), (whole[:-9], 1), (bytes(len(whole)), 1)]:
        entry.write_bytes(content)
        training_reads.clear()
        assert np.array_equal(cache.read(path, positions), expected)
        assert len(training_reads) == reads
        assert entry.read_bytes() == whole


@given(height=st.integers(1, 90), width=st.integers(1, 90), side=st.none() | st.integers(4, 100))
def test_jpegs_decode_as_pillow_decodes_them(height, width, side):
    jpeg = encode_jpeg(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8), 90)
    image = Image.open(io.BytesIO(jpeg))
    image.draft("RGB", side and (side, side))
    assert np.array_equal(decode_jpegs([jpeg], side)[0], np.asarray(image))


def test_a_run_decodes_each_clip_once_says_the_size_and_leaves_nothing(clips, training_reads, capsys):
    tiny.train(clips, "run", CACHED)
    assert len(training_reads) == len(set(training_reads)) == 20
    assert "4 of each clip, decoded once: about 0.1 MB" in capsys.readouterr().err
    assert list((cache_folder() / "frames").iterdir()) == []


def test_weights_depend_on_no_room_worker_or_break(clips, monkeypatch, training_reads, capsys):
    tiny.train(clips, "whole", CACHED)
    tiny.train(clips, "broken", {**CACHED, "train.max_steps": 7, "data.workers": 1})
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00002")
    training_reads.clear()
    tiny.train(clips, "broken", CACHED, resume=True)
    assert "of the clips are kept" in capsys.readouterr().err
    assert len(training_reads) > len(set(training_reads))
    tiny.assert_same(weights_of("broken"), weights_of("whole"))


def test_it_stops_growing_at_its_limit(clips, monkeypatch, tmp_path):
    monkeypatch.setenv("FREEZEFRAME_CACHE_GB", "0.00002")
    cache = DiskFrames(Reader(), 2, tmp_path)
    for path in clips.parent.glob("*.mp4"):
        cache.read(str(path), [0.5])
    assert 1 < len(list(tmp_path.glob("[!.]*"))) <= math.ceil(20_000 / 4096)


def test_files_that_a_store_stands_in_for_need_none(clips):
    freezeframe.make_stores(tiny.config(clips, "run"), "store")
    results = tiny.train(clips, "run", {**CACHED, "data.train": [str(clips), "store"], "train.max_steps": 1})
    assert results["run"]["steps"] == 1


@pytest.mark.parametrize("crop", [None, 16])
def test_without_random_crops_training_sees_what_evaluation_does(crop):
    clip = torch.randint(256, (2, 3, 16, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    transform = TrainTransform(16, Augment(crop_scale=(1, 1)), squash=crop is None)
    assert torch.equal(transform(clip, np.random.default_rng(0)), EvalTransform(16, 16, crop)(clip))


@pytest.mark.parametrize("fault", ["full", "no folder"])
def test_a_disk_that_cannot_be_written_costs_only_time(clips, monkeypatch, training_reads, fault):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("file").touch()
    monkeypatch.setenv("FREEZEFRAME_CACHE", "cache" if fault == "full" else "file/cache")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert tiny.train(clips, "run", CACHED)["run"]["steps"] == 15
    assert len(training_reads) >= 60


KILLED = """
import os
from freezeframe.datasets.frame_cache import frame_folder
with frame_folder("killed") as folder:
    (folder / "entry").touch()
    os._exit(0)
"""


def test_a_folder_lasts_while_any_process_holds_it_and_a_killed_runs_is_removed(monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE", "cache")
    subprocess.run([sys.executable, "-c", KILLED], check=True)
    assert len(list(Path("cache/frames").glob("*/entry"))) == 1
    Path("cache/frames/mine").mkdir()
    with frame_folder("run") as folder:
        (folder / "entry").touch()
        with frame_folder("run") as of_another_rank, frame_folder("other") as of_another_run:
            assert of_another_rank == folder != of_another_run
        assert list(Path("cache/frames").absolute().glob("*/entry")) == [folder / "entry"]
        assert folder.stat().st_mode & 0o077 == 0
    assert os.listdir("cache/frames") == ["mine"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("settings", "is_cached"),
    [
        ({}, True),
        ({"train.epochs": 2}, False),
        ({"train.samples_per_epoch": 8}, False),
        ({"data.cached_frames": None}, False),
        ({"data.keyframe_seconds": 0}, False),
        ({"model.image_size": 8}, False),
    ],
)
def test_it_is_the_default_where_it_pays(clips, monkeypatch, training_reads, settings, is_cached):
    monkeypatch.setattr(reuse, "_SMALLEST_SIDE", 16)
    tiny.train(clips, "run", {"train.epochs": 3, "train.max_steps": 1, **settings})
    assert bool(training_reads) == is_cached


def test_a_run_that_began_without_it_resumes_without_it(clips, monkeypatch, training_reads):
    monkeypatch.setattr(reuse, "_SMALLEST_SIDE", 16)
    tiny.train(clips, "run", {"train.epochs": 2, "train.max_steps": 1})
    tiny.train(clips, "run", {"train.epochs": 3, "train.max_steps": 2}, resume=True)
    assert training_reads == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.cached_frames": 0}, "from 1 to 4,096"),
        ({"data.cached_frames": True}, "from 1 to 4,096"),
        ({"data.cached_frames": 4, "data.memory_frames": 4}, "set it to null"),
    ],
)
def test_bad_settings_are_refused(clips, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        tiny.train(clips, "run", settings)


def test_a_cached_store_has_few_frames_to_train_on_and_all_to_score(siglip, clips, monkeypatch):
    monkeypatch.setenv("FREEZEFRAME_CACHE", "cache")
    settings = {"model.init": siglip, "data.train": str(clips), "data.holdout": 8, "train.batch_size": 4}
    settings.update(
        {"eval.precision": "fp32", "train.epochs": 2, "train.mine_negatives": 2, "eval.offsets": 2, "output": "run"}
    )
    results = freezeframe.train("finetune-fast", settings)
    stores = [freezeframe.datasets.store.Store(folder) for folder in Path("cache/stores").iterdir()]
    assert {store.signatures["vision"]["count"]: len(store.catalogue()) for store in stores} == {1: 16, 8: 8}
    assert (
        freezeframe.evaluate("run", "run/splits.parquet", {"data.split": "val", "eval.offsets": 2})["t2v"]
        == results["t2v"]
    )


@given(batches=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), max_size=6), room=st.integers(0, 7))
def test_kept_outputs_are_the_functions_and_stay_within_their_budget(batches, room):
    computed = []

    def double(x):
        computed.extend(x[:, 0].tolist())
        return 2 * x, None

    kept = FrozenOutputs(1, MemoryBudget(16 * room), True)
    for batch in batches:
        x = torch.tensor(batch)[:, None].repeat(1, 2)
        doubled, nothing = kept(double, [x], "double")
        assert torch.equal(doubled, 2 * x)
        assert nothing is None
    distinct = list(dict.fromkeys(computed))
    assert len(kept._kept) <= room
    assert all(computed.count(value) == 1 for value in distinct[:room])
    assert kept(lambda x: (x,), [torch.ones(1, 2, dtype=torch.long)], "another function")[0].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("siglip", {"train.precision": "fp32"}),
        ("siglip", {"train.accumulation": 2, "train.cache_embeddings": True, "train.recompute": True}),
        ("siglip", {"train.precision": "fp32", "model.reranker": {"video": "patches", "text": "tokens"}}),
        ("clip", {"train.precision": "fp32"}),
    ],
)
def test_a_run_that_keeps_frozen_outputs_equals_one_that_does_not(clips, monkeypatch, kind, changes):
    pretrained.save(kind, Path("model"))
    pretrained.use_words_of(clips, Path("model"))
    pretrained.end_texts_with_last_token(Path("model"))
    embedded = {PatchEmbed: 0, TokenEmbedding: 0}
    for layer in embedded:

        def counting(self, inputs, layer=layer, forward=layer.forward):
            embedded[layer] += len(output := forward(self, inputs))
            return output

        monkeypatch.setattr(layer, "forward", counting)
    settings = {"model.init": "model", "data.train": str(clips), "data.holdout": 4, "data.workers": 0}
    settings.update({"train.freeze_video": -1, "train.freeze_text": -1, "train.batch_size": 4, "train.patience": None})
    settings.update({"model.image_size": 32, "model.num_frames": 2, "data.cached_frames": 2, "train.epochs": 4})
    settings.update({"eval.precision": "fp32", **changes})
    counts = []
    for name, gigabytes in (("plain", 0), ("kept", 1)):
        embedded.update(dict.fromkeys(embedded, 0))
        freezeframe.train("own-clips-fast", {**settings, "train.frozen_cache_gb": gigabytes, "output": name})
        counts.append(dict(embedded))
    tiny.assert_same(weights_of("kept"), weights_of("plain"), atol=1e-5)
    assert counts[1][PatchEmbed] < 0.4 * counts[0][PatchEmbed]
    assert counts[1][TokenEmbedding] < 0.8 * counts[0][TokenEmbedding]


@torch.no_grad()
def test_kept_outputs_serve_merged_tokens_and_reused_patches(siglip):
    embedder = freezeframe.load(siglip, {"backend": "cpu", "eval.precision": "fast", "model.image_size": 48}).embedder
    clips = torch.randint(256, (3, 4, 3, 48, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    clips[0, :, :, 8:] = clips[0, 0, :, 8:].clone()
    plain = embedder.encode_clips(clips).vector
    kept = embedder.model.network.video.frozen_outputs = FrozenOutputs(1, MemoryBudget(1 << 30), False)
    for chosen in ([1], [0, 1, 2], [2, 0]):
        tiny.assert_same(embedder.encode_clips(clips[chosen]).vector, plain[chosen], atol=1e-5)
    assert len(kept._kept) == 1 + 2 * 4
