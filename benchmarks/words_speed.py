"""How fast words are read and found, each beside the plain way with the same library. It needs `piper-tts`.

python -m benchmarks.words_speed talk --minutes 60
python -m benchmarks.words_speed slides --minutes 60
python -m benchmarks.words_speed query --hours 100 1000
"""

from __future__ import annotations

import argparse
import resource
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.timing import apart
from benchmarks.worded_footage import FACT_SENTENCE, SAMPLE_RATE, Voice, facts, write_video
from freezeframe.core.host import cores, processor_name
from freezeframe.media.reading import Reader
from freezeframe.search import lookup
from freezeframe.search.manifest import SUBTITLES, VISION, IndexSettings
from freezeframe.search.ranking import Query, rank
from freezeframe.search.signals import signals_for
from freezeframe.search.words import fulltext, speech
from freezeframe.search.words.finder import WordFinder
from freezeframe.search.words.screen import ScreenReader
from freezeframe.storage.listing import ListedFile
from freezeframe.storage.shards import ShardWriter

SENTENCES = [FACT_SENTENCE.format(*words) for words in facts("val", 100)]
PEER_SECONDS = 120  # A peer gets only so much of the video.
SLIDE_SECONDS = 30
CUES_AN_HOUR, WORDS_A_CUE, VOCABULARY = 1000, 9, 50_000
WINDOWS_AN_HOUR, DIMENSIONS = 1800, 768


def seconds_for(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def report(ours: float, seconds: float, peer: str, theirs: float) -> None:
    print(f"{3600 * ours / seconds / 60:.1f} minutes for an hour: {theirs / PEER_SECONDS * seconds / ours:.1f}x {peer}")


def talk(video: Path, seconds: int) -> None:
    from faster_whisper import WhisperModel

    voice = Voice("val")
    said = np.concatenate([np.pad(voice.say(sentence), (0, 4000)) for sentence in SENTENCES[:40]])
    write_video(video, [Image.new("RGB", (64, 64))] * seconds, 1, np.resize(said, seconds * SAMPLE_RATE))
    model = IndexSettings().speech_model
    peer = WhisperModel(str(speech.converted(model)), "cpu", compute_type="int8", cpu_threads=cores())
    audio = Reader().read_audio(str(video), PEER_SECONDS)
    theirs = seconds_for(lambda: list(peer.transcribe(audio, word_timestamps=True)[0]))
    ours = seconds_for(lambda: speech.Transcriber(model, Reader(), cores()).read(str(video)))
    report(ours, seconds, "faster-whisper's defaults in int8", theirs)


def slides(video: Path, seconds: int) -> None:
    from rapidocr import RapidOCR

    frames = []
    for number in range(seconds // SLIDE_SECONDS):
        slide = Image.new("RGB", (1280, 720), "white")
        for line in range(5):
            text = SENTENCES[(5 * number + line) % len(SENTENCES)]
            ImageDraw.Draw(slide).text((90, 90 + 110 * line), text, "black", ImageFont.load_default(40))
        frames += [slide] * SLIDE_SECONDS
    write_video(video, frames, 1)
    peer, pixels = RapidOCR(params={"Global.log_level": "error"}), np.asarray(frames[0])
    theirs = PEER_SECONDS * min(seconds_for(lambda: peer(pixels)) for _ in range(3))
    reader = ScreenReader(Reader(), cores())
    report(seconds_for(lambda: reader.read(str(video))), seconds, "RapidOCR on a frame a second", theirs)
    print(f"{reader.frames_read} frames read, of {seconds // SLIDE_SECONDS} slides")


def words_by_zipfs_law(rng: np.random.Generator, count: int) -> list[str]:
    ranks = (VOCABULARY ** rng.random((count, WORDS_A_CUE))).astype(int)
    return [" ".join(f"w{rank}" for rank in cue) for cue in ranks.tolist()]


def listing_of(hours: int) -> dict[str, ListedFile]:
    return {f"{hour}.mp4": ListedFile("present", str(hour)) for hour in range(hours)}


def write_words(index: Path, hours: int) -> None:
    with closing(ShardWriter(index / SUBTITLES, by_row=False)) as writer:
        for hour, key in enumerate(listing_of(hours)):
            texts = words_by_zipfs_law(np.random.default_rng(hour), CUES_AN_HOUR)
            rows = [{"start": 3.6 * n, "end": 3.6 * n + 3, "text": text} for n, text in enumerate(texts)]
            writer.add(key, str(hour), *({**row, "track": 0, "fault": "", "has_subtitles": True} for row in rows))
    fulltext.refresh(fulltext.path_in(index), index, [SUBTITLES], listing_of(hours))


@contextmanager
def querying(index: Path, hours: int) -> Iterator[Callable[[], str]]:
    """The vectors are random, and a query's is given, so the text tower's time is not in it."""
    rng = np.random.default_rng(0)
    windows = np.zeros(hours * WINDOWS_AN_HOUR, lookup.WINDOW)
    windows["file"], windows["start"] = np.divmod(np.arange(len(windows)), WINDOWS_AN_HOUR)
    windows["start"] *= 2
    windows["end"] = windows["start"] + 4
    some = rng.standard_normal((100_003, DIMENSIONS), np.float32) / np.float32(DIMENSIONS**0.5)
    table = lookup.Lookup(list(listing_of(hours)), windows, np.resize(some, (len(windows), DIMENSIONS)))
    finder = WordFinder(index, [SUBTITLES], listing_of(hours), table, is_complete=True)
    said = words_by_zipfs_law(np.random.default_rng(0), CUES_AN_HOUR)
    texts = [" ".join(cue.split()[: 1 + number % 6]) for number, cue in enumerate(said[:30])]

    def search(text: str, signals: list[str]) -> None:
        pictured = signals_for(some[len(text)], table)
        words = finder.signal_for(text, signals, None, pictured[VISION])
        rank(Query(some[len(text)], pictured, words=words), table, 10, None, -np.inf, lambda file: False)

    def time_both(how: str) -> str:
        plain = statistics.median(seconds_for(lambda: search("", [])) for _ in range(5))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        fused = sorted(seconds_for(partial(search, text, [SUBTITLES])) for text in texts)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
        return (
            f"{hours:,} hours, {how}: the picture alone {plain:.3f} s; fused {statistics.median(fused):.3f} s in the "
            f"median and {fused[-1]:.3f} s at most, with {grown} MiB more at the peak"
        )

    def measure() -> str:
        exact = time_both("exact")
        table.ann_index = lookup.build_faiss(table.vectors)
        return f"{exact}\n{time_both('with FAISS')}"

    yield measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["talk", "slides", "query"])
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--hours", type=int, nargs="+", default=[100, 1000])
    arguments = parser.parse_args()
    print(f"{processor_name()}, {cores()} core(s)")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what != "query":
            {"talk": talk, "slides": slides}[arguments.what](Path(folder, "video.mp4"), 60 * arguments.minutes)
            return
        for hours in arguments.hours:
            write_words(Path(folder, str(hours)), hours)
            with apart(querying, Path(folder, str(hours)), hours) as measure:
                print(measure())


if __name__ == "__main__":
    main()
