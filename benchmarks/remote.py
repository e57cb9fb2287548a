"""Loading augmented clips (4 frames of 224 pixels) from shards in S3, against a disk and the webdataset library.

One core loads. The server, SeaweedFS on loopback, and the proxy that delays each request have the other, as they
would have other machines. The cache is kept far smaller than the data, so that every clip is fetched by its range.
It needs `weed` on the PATH, `pip install s3fs webdataset torchcodec`, and the FFmpeg libraries that torchcodec loads.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import torch

from benchmarks.timing import all_apart, apart, in_turn, print_ratios
from freezeframe.datasets import Catalogue, Source
from freezeframe.datasets.clips import ClipDataset, TrainingSamples, require_readable
from freezeframe.datasets.inputs import DecodedVideo, TokenizedText
from freezeframe.datasets.loader import SampleKey, load_batches
from freezeframe.datasets.opening import open_first
from freezeframe.datasets.settings import Augment, DataSettings
from freezeframe.datasets.transforms import TrainTransform
from freezeframe.media.frames import random_positions
from freezeframe.media.reading import Reader
from freezeframe.models.tokenizer import Tokenizer, word_tokenizer
from tests import buckets, sharding, tiny, videos

FRAMES, SIZE, BATCH = 4, 224, 16
CLIPS_PER_SHARD = 200
SERVER_CORE, LOADER_CORE = sorted(os.sched_getaffinity(0))[0], sorted(os.sched_getaffinity(0))[-1]


def on_loader_core(core: int) -> None:
    os.sched_setaffinity(0, {core})
    torch.set_num_threads(1)


def samples_of(catalogue: Catalogue) -> TrainingSamples:
    tokenizer = Tokenizer(word_tokenizer(catalogue.captions[:1000].to_pylist()), 0, 36)
    decoded = DecodedVideo(Reader(), TrainTransform(SIZE, Augment()))
    return TrainingSamples(ClipDataset(catalogue, decoded, TokenizedText(tokenizer)))


def load(samples: TrainingSamples, epoch: int, count: int | None = None) -> None:
    order = np.random.default_rng(epoch).permutation(len(samples))[:count].tolist()
    with load_batches(samples, [SampleKey(0, epoch, video, FRAMES) for video in order], BATCH, 0) as batches:
        for batch in batches:
            if require_readable(batch, samples.clips.catalogue)["error"].any():
                raise RuntimeError("a clip cannot be read")


@contextmanager
def ours(core: int, data: str) -> Iterator[Callable[[], None]]:
    on_loader_core(core)
    samples, epochs = samples_of(open_first(Source(path=data), ["train"])[0]), itertools.count()
    yield lambda: load(samples, next(epochs))


@contextmanager
def with_webdataset(core: int, urls: list[str]) -> Iterator[Callable[[], None]]:
    """It streams each shard in one request, and shuffles within a buffer."""
    import webdataset
    from torchcodec.decoders import VideoDecoder
    from torchvision.transforms import v2

    on_loader_core(core)
    transform, rng = v2.RandomResizedCrop(SIZE, scale=(0.5, 1.0)), np.random.default_rng(0)

    def decode(sample: dict[str, Any]) -> tuple[Any, str]:
        video = VideoDecoder(sample["mp4"], seek_mode="approximate", num_ffmpeg_threads=1)
        frames = video.get_frames_at((random_positions(FRAMES, rng) * len(video)).astype(int).tolist()).data
        return transform(frames), sample["txt"].decode()

    def epoch() -> None:
        for _ in webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(100).map(decode).batched(BATCH):
            pass

    yield epoch


@contextmanager
def peak_memory(core: int, data: str) -> Iterator[Callable[[], float]]:
    """Of listing the shards, drawing a hold-out and loading 2,000 clips, in MB."""

    def measure() -> float:
        on_loader_core(core)
        load(samples_of(tiny.open_splits(DataSettings.model_validate({"train": data})).train), 0, 2000)
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3

    yield measure


def write_shards(folder: Path, clips: list[tuple[bytes, str]], count: int, per_shard: int) -> int:
    """Returns their size. A trailing number makes each clip's content its own, so that none is merged as a copy."""
    for start in range(0, count, per_shard):
        members: list[tuple[str, Any]] = []
        for number in range(start, start + per_shard):
            content, caption = clips[number % len(clips)]
            members += [(f"{number:07d}.mp4", content + b"\0\0\0\x10free%08d" % number), (f"{number:07d}.txt", caption)]
        sharding.write_shard(folder / f"{start // per_shard:04d}.tar", members)
    return sum(path.stat().st_size for path in folder.iterdir())


def time_loading(scratch: Path, server: Any, proxy: Any, arguments: argparse.Namespace) -> None:
    table = open_first(Source(path=arguments.table), ["train"])[0]
    rows = ((table.path(video), table.caption_rows(video)[0]) for video in range(len(table)))
    clips = [(Path(path).read_bytes(), table.caption(row)) for path, row in rows]
    size = write_shards(scratch / "shards", clips, arguments.clips, CLIPS_PER_SHARD)
    url = server.put(scratch / "shards", f"s3://{buckets.BUCKET}/shards")
    os.environ["FREEZEFRAME_CACHE_GB"] = f"{size / 10 / 1e9:f}"
    start = time.perf_counter()
    with apart(ours, LOADER_CORE, url) as epoch:
        listed, seconds = proxy.bytes_sent, time.perf_counter() - start
        epoch()
    print(f"{arguments.clips:,} clips, {size / 1e6:.0f} MB. Starting and listing took {seconds:.0f} s, and fetched")
    print(f"{listed / size:.2f} times that. With the first epoch, {proxy.bytes_sent / size:.2f} times were fetched.")
    urls = [f"{proxy.endpoint}/{buckets.BUCKET}/shards/{key}" for key in server.keys(url)]
    makers = {
        "ours, from a disk": (ours, LOADER_CORE, str(scratch / "shards")),
        "ours, from S3": (ours, LOADER_CORE, url),
        "webdataset and torchcodec, from S3": (with_webdataset, LOADER_CORE, urls),
    }
    with all_apart(makers, warm_up=False) as rivals:
        print_ratios(in_turn(rivals, arguments.rounds, untimed=0), arguments.clips)


def measure_memory(scratch: Path, server: Any) -> None:
    clip = videos.write(scratch / "clip.mp4", 4).read_bytes()
    for count in (10_000, 100_000):
        size = write_shards(
            scratch / str(count), [(clip, "a caption of about the usual length")], count, CLIPS_PER_SHARD
        )
        url = server.put(scratch / str(count), f"s3://{buckets.BUCKET}/{count}")
        os.environ["FREEZEFRAME_CACHE_GB"] = f"{size / 10 / 1e9:f}"
        with apart(peak_memory, LOADER_CORE, url) as measure:
            print(f"{count:,} samples: {measure():.0f} MB at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", help="Its clips are repeated. Without one, memory is measured instead.")
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--delay", type=float, default=0.05, help="Seconds added to each request.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {SERVER_CORE})
    with tempfile.TemporaryDirectory() as folder, buckets.s3_server(Path(folder), is_public=True) as server:
        proxy = buckets.Proxy(server.port)
        proxy.delay = arguments.delay
        os.environ.update(buckets.environment(proxy.endpoint), FREEZEFRAME_CACHE=f"{folder}/cache")
        if arguments.table:
            time_loading(Path(folder), server, proxy, arguments)
        else:
            measure_memory(Path(folder), server)


if __name__ == "__main__":
    main()
