"""Transforms, the order of samples, and batches."""

import gc
import multiprocessing
import os
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import transforms

from freezeframe.core.errors import MediaErrorKind
from freezeframe.datasets import Catalogue, Source, init_transform_dict, inputs
from freezeframe.datasets.clips import ClipDataset, TrainingSamples, errors_in
from freezeframe.datasets.loader import SampleKey, load_batches
from freezeframe.datasets.opening import open_split
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.transforms import EvalTransform, TrainTransform
from freezeframe.media.reading import Reader
from freezeframe.training.sampler import RunSampler, Shuffle
from tests import tiny


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [(40, 80), (96, 64)])
def test_the_inference_transform_is_torchvisions(size):
    clip = noise(2, 3, *size)
    theirs = transforms.Compose(
        [
            transforms.Resize(32, antialias=True),
            transforms.CenterCrop(32),
            transforms.Resize(28, antialias=True),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )(clip / 255)
    ours = init_transform_dict(input_res=28, center_crop=32)["inference"]
    tiny.assert_same(ours(clip / 255), theirs, atol=1e-5)
    tiny.assert_same(ours(clip), theirs, atol=0.04)  # Two grey levels.
    assert ours(clip[0]).shape == (3, 28, 28)


def test_the_training_transform_draws_once_for_a_clip():
    transform = init_transform_dict(input_res=16, color_jitter=(0.4, 0.4, 0.1))["training"]
    still = noise(1, 3, 30, 40).expand(4, -1, -1, -1)
    torch.manual_seed(0)
    first, second = transform(still), transform(still)
    assert first.shape == (4, 3, 16, 16)
    assert first.dtype == torch.float32
    assert all(torch.equal(frame, first[0]) for frame in first)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(transform(still), first)


@given(height=st.integers(1, 90), width=st.integers(1, 90), squash=st.booleans(), seed=st.integers(0, 99))
def test_transforms_of_any_frame_are_square_bytes(height, width, squash, seed):
    clip = noise(2, 3, height, width)
    trained = TrainTransform(8, Augment(crop_scale=(0.05, 1)), squash)(clip, np.random.default_rng(seed))
    for view in (trained, EvalTransform(8, 10, None if squash else 10, "bicubic")(clip)):
        assert view.shape == (2, 3, 8, 8)
        assert view.dtype == torch.uint8


def samples_of(catalogue):
    video = inputs.DecodedVideo(Reader(), TrainTransform(16, Augment(flip=True)))
    return TrainingSamples(ClipDataset(catalogue, video, inputs.TokenizedText(tiny.model().tokenizer)))


class BrightOnTheLeft:
    def read(self, path, positions, short_side=None):
        return np.broadcast_to(np.arange(250, 90, -10, dtype=np.uint8)[:, None], (len(positions), 16, 16, 3)).copy()


@pytest.mark.parametrize(
    ("caption", "flips"),
    [("a dog runs", True), ("a bright leftover", True), ("it turns Left", False), ("spins anticlockwise", False)],
)
def test_mirroring_never_makes_a_caption_false(caption, flips):
    catalogue = Catalogue.from_rows("one", ["a"], [caption], BrightOnTheLeft())
    samples = samples_of(catalogue)
    rows = [samples[SampleKey(0, epoch, 0, 1)]["frames"][0, 0, 0] for epoch in range(20)]
    assert any(row[0] < row[-1] for row in rows) == flips


@given(pictures=st.lists(st.booleans(), min_size=4, max_size=40), rows=st.integers(1, 4), start=st.integers(0, 30))
def test_the_order_of_a_run(pictures, rows, start):
    per_epoch = len(pictures) // rows
    whole, rest = (
        list(RunSampler(Shuffle(np.array(pictures), 0, rows, per_epoch), 4, range(s, 3 * per_epoch)))
        for s in (0, start)
    )
    assert rest == whole[start * rows :]
    for epoch in range(3):
        drawn = [key.video for key in whole if key.epoch == epoch]
        assert len(set(drawn)) == len(drawn) == per_epoch * rows
    for first in range(0, len(whole), rows):
        batch = whole[first : first + rows]
        assert {key.frames for key in batch} == {1 if all(pictures[key.video] for key in batch) else 4}


def batches_of(catalogue, workers):
    samples = samples_of(catalogue)
    keys = RunSampler(Shuffle(catalogue.is_picture, 0, 4, len(catalogue) // 4), 2, range(2 * (len(catalogue) // 4)))
    with load_batches(samples, keys, 4, workers) as batches:
        return list(batches)


def test_batches_do_not_depend_on_the_workers(clips):
    catalogue = open_split(Source(path=str(clips)), "train")
    alone = batches_of(catalogue, 0)
    tiny.assert_same(batches_of(catalogue, 2), alone)
    assert alone[0]["frames"].dtype == torch.uint8
    assert all(batch["attention_mask"][:, -1].any() for batch in alone), "text is padded to the longest caption only"


def test_a_bad_clip_is_replaced_together_with_its_caption(clips):
    paths = [str(clips.with_name(name)) for name in ("clip00.mp4", "gone.mp4", "clip01.mp4", "clip02.mp4")]
    tokenizer = tiny.model().tokenizer
    catalogue = Catalogue.from_rows("four", paths, tiny.CAPTIONS)
    for batch in batches_of(catalogue, 0):
        ((video, error),) = errors_in(batch, catalogue).items()
        assert (video, error.reason, error.kind) == (1, "the file does not exist", MediaErrorKind.MISSING)
        assert 1 not in batch["video_id"]
        assert batch["frames"].flatten(1).any(dim=1).all()
        for video, tokens, mask in zip(batch["video_id"], batch["input_ids"], batch["attention_mask"]):
            assert tokens[mask.bool()].tolist() == tokenizer.encode(tiny.CAPTIONS[video])


class CollectsGarbage:
    def __init__(self, garbage):
        self.garbage = garbage

    def __getitem__(self, key):
        gc.collect()
        return os.getpid(), self.garbage() is not None

    def collate(self, samples):
        return samples[0]


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="only forked workers inherit garbage")
def test_a_worker_leaves_its_parents_garbage_alone():
    cycle = CollectsGarbage(None)
    cycle.garbage = cycle
    dataset = CollectsGarbage(weakref.ref(cycle))
    gc.collect()  # It is now in the oldest generation, which is seldom collected.
    del cycle
    with load_batches(dataset, [0, 1], 1, workers=1) as batches:
        worker, survived = next(batches)
    assert worker != os.getpid()
    assert survived
