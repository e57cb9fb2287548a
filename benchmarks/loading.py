"""Loading augmented clips (4 frames of 224 pixels) on one core: torchcodec and decord, against our ways.

It needs `pip install torchcodec`, and the FFmpeg libraries that torchcodec loads.

python -m benchmarks.loading captions.csv
python -m benchmarks.loading train.csv --accuracy
"""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from functools import partial
from typing import Any, Callable

import decord
import numpy as np
import torch
from torchcodec.decoders import VideoDecoder
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.timing import in_turn, print_ratios
from freezeframe import load, make_stores
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.catalogue import FrameSource
from freezeframe.datasets.clips import ClipDataset, TrainingSamples
from freezeframe.datasets.frame_cache import DiskFrames, automatic_count, frame_folder
from freezeframe.datasets.inputs import DecodedVideo, TokenizedText, read_clip
from freezeframe.datasets.loader import SampleKey
from freezeframe.datasets.opening import open_first
from freezeframe.datasets.settings import Augment
from freezeframe.datasets.transforms import TrainTransform
from freezeframe.inference.inputs import eval_transform
from freezeframe.media.frames import Shortcuts, random_positions
from freezeframe.media.reading import Reader
from freezeframe.models.tokenizer import Tokenizer, word_tokenizer

FRAMES, SIZE, EPOCHS = 4, 224, 10
SCORED_CLIPS, SCORED_CAPTIONS = 100, 5
SHORTCUTS = {
    "from the files": Shortcuts(),
    "data.skip_loop_filter=true": Shortcuts(skip_loop_filter=True),
    "data.keyframe_seconds=1": Shortcuts(1),
    "data.keyframe_seconds=0.5": Shortcuts(0.5),
    "data.keyframe_seconds=0.5 data.skip_loop_filter=true": Shortcuts(0.5, True),
    "data.keyframe_seconds=0": Shortcuts(0),
}


def with_torchcodec(catalogue: Catalogue, seek_mode: Any) -> Callable[[], object]:
    """With torchvision's transforms on bytes, as torchcodec advises. Like ours, it leaves normalising to the device."""
    transform = v2.Compose([v2.RandomResizedCrop(SIZE, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()])
    rng = np.random.default_rng(0)

    def epoch() -> None:
        for path in catalogue.paths.to_pylist():
            video = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
            transform(video.get_frames_at((random_positions(FRAMES, rng) * len(video)).astype(int).tolist()).data)

    return epoch


def with_decord(catalogue: Catalogue) -> Callable[[], object]:
    """The way of Frozen in Time, less its colour jitter of strength zero."""
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE, scale=(0.5, 1.0), antialias=True),
            transforms.RandomHorizontalFlip(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    rng = np.random.default_rng(0)

    def epoch() -> None:
        for path in catalogue.paths.to_pylist():
            video = decord.VideoReader(path, num_threads=1)
            frames = video.get_batch((random_positions(FRAMES, rng) * len(video)).astype(int)).asnumpy()
            transform((torch.from_numpy(frames).float() / 255).permute(0, 3, 1, 2))

    return epoch


def ours(catalogue: Catalogue, files: FrameSource) -> Callable[[], object]:
    """The trainer's own samples, captions included. They stay bytes: the device normalises them."""
    tokenizer = Tokenizer(word_tokenizer(catalogue.captions.to_pylist()), 0, 36)
    decoded = DecodedVideo(files, TrainTransform(SIZE, Augment()))
    samples = TrainingSamples(ClipDataset(catalogue, decoded, TokenizedText(tokenizer)))
    epochs = itertools.count()

    def epoch() -> None:
        number = next(epochs)
        for video in range(len(catalogue)):
            if samples[SampleKey(0, number, video, FRAMES)]["video_id"] != video:
                raise RuntimeError(f"{catalogue.path(video)} cannot be read")

    return epoch


def repeat(epoch: Callable[[], object]) -> None:
    for _ in range(EPOCHS):
        epoch()


def with_frame_cache(catalogue: Catalogue) -> None:
    """As a run does by default, from an empty cache to its removal."""
    with frame_folder("benchmark") as folder:
        cache = DiskFrames(Reader(), automatic_count(FRAMES), folder)
        cache.describe(catalogue, TrainTransform(SIZE, Augment()).decode_side)
        repeat(ours(catalogue, cache))


def print_accuracy(catalogue: Catalogue) -> None:
    """How well the frames that each way draws for training still show their captions, by zero-shot retrieval."""
    model = load("google/siglip2-base-patch16-224", {"eval.precision": "int8"}).embedder
    catalogue = catalogue.select(np.arange(len(catalogue)) < SCORED_CLIPS).first_captions(SCORED_CAPTIONS)
    videos = range(len(catalogue))
    texts = model.encode_text(catalogue.captions.to_pylist()).vector
    transform, rng = eval_transform(model.model), np.random.default_rng(0)
    positions = [random_positions(FRAMES, rng).tolist() for _ in videos]
    for name, shortcuts in SHORTCUTS.items():
        reader = Reader(shortcuts=shortcuts)
        clips = [transform(read_clip(reader, catalogue.path(video), positions[video], SIZE)) for video in videos]
        best = (texts @ model.encode_clips(torch.stack(clips)).vector.T).argmax(dim=1).numpy()
        print(f"{name:<60}R@1 {100 * np.mean(best == catalogue.video_of_caption):.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--accuracy", action="store_true", help="Score the frames instead of timing them.")
    arguments = parser.parse_args()
    if arguments.accuracy:
        print_accuracy(open_first(Source(path=arguments.table), ["train"])[0])
        return
    with tempfile.TemporaryDirectory() as store:
        make_stores({"data": {"train": arguments.table}}, store)
        # Decoder processes inherit this, so their time counts too.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        files, stored = (open_first(Source(path=path), ["train"])[0] for path in (arguments.table, store))
        rivals = {
            "torchcodec, approximate seeks": with_torchcodec(files, "approximate"),
            "torchcodec, exact seeks": with_torchcodec(files, "exact"),
            "decord, float transforms": with_decord(files),
            **{name: ours(files, Reader(shortcuts=shortcuts)) for name, shortcuts in SHORTCUTS.items()},
            "from a store": ours(stored, Reader()),
        }
        print_ratios(in_turn(rivals, arguments.rounds, untimed=1), len(files))
        runs = {
            f"torchcodec, {EPOCHS} epochs": partial(repeat, with_torchcodec(files, "approximate")),
            f"from the files through the frame cache, {EPOCHS} epochs": partial(with_frame_cache, files),
        }
        print_ratios(in_turn(runs, arguments.rounds, untimed=0), EPOCHS * len(files))


if __name__ == "__main__":
    main()
