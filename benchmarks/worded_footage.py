"""Generated videos in which things are said and written, over real clips that have nothing to do with them.

`train` is for choosing the fusion, and `val` for judging it. They share no clip, fact or voice. The chatter is other
clips' captions, so it has the very words that visual queries use.
"""

from __future__ import annotations

import csv
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import av
import numpy as np
import pysubs2
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from freezeframe.core.cues import Cue
from freezeframe.media.frames import uniform_positions
from freezeframe.media.reading import Reader

RATE, SIZE = 2, (480, 360)
SCENE_SECONDS, SCENES_PER_VIDEO, SCENES = 8, 10, 90
FACT, CHATTER = (0.5, 4.0), (4.3, 7.8)  # When each comes in a scene.
CAPTIONS_PER_SCENE = 5
SIGNALS = ("subtitles", "speech", "ocr")  # The videos take turns to have their facts in each.
VOICES = {"train": "ljspeech", "val": "john"}
SAMPLE_RATE = 22_050
# A fact has one word from each line, so every word comes in about nine facts.
_WORDS = {
    "train": (
        "council committee airline hospital university museum ministry factory charity orchestra",
        "approved delayed cancelled announced reviewed rejected doubled published ordered explained",
        "budget contract pension survey merger schedule licence payment strategy warning",
        "Norway Brazil Egypt Canada Japan Kenya Spain Texas Berlin Sydney",
    ),
    "val": (
        "senate company railway library academy theatre agency village union laboratory",
        "proposed postponed reduced defended measured accepted expanded reported checked discussed",
        "tariff treaty salary harvest election mortgage lecture refund deadline vaccine",
        "Sweden Mexico India Portugal Vietnam Morocco Poland Alaska Paris Chicago",
    ),
}
FACT_SENTENCE = "The {0} {1} the {2} in {3}."
_QUERIES = {
    "as it is": FACT_SENTENCE,
    "other order and endings": "{3} {2}s {1} by {0}",
    "with other words": "{4} the {0} {1} a {2} in {3}",
}
_OTHER_WORDS = {
    "train": ("the part where", "when she says that", "someone mentions that", "news that"),
    "val": ("the bit where", "when he explains that", "a speaker claims that", "a statement that"),
}
_NOT_THINGS = {"about", "and", "are", "for", "from", "her", "his", "how", "into", "some", "the", "there", "with"}


class Answer(NamedTuple):
    """A query of one word has several. A visual one is a word of the chatter, which a scene's captions often have."""

    kind: str  # A signal, or `vision`.
    form: str
    query: str
    video: str
    start: float
    end: float


class Voice:
    """Piper's, from the package `piper-tts`."""

    def __init__(self, split: str) -> None:
        from piper import PiperVoice

        name = f"en/en_US/{VOICES[split]}/medium/en_US-{VOICES[split]}-medium.onnx"
        self._voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))

    def say(self, text: str) -> np.ndarray:
        """float32 (n,)"""
        return np.concatenate([chunk.audio_float_array for chunk in self._voice.synthesize(text)])

    def track(self, cues: Sequence[Cue], seconds: float) -> np.ndarray:
        audio = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
        for start, end, text in cues:
            own = audio[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
            said = self.say(text)[: len(own)]
            own[: len(said)] = said
        return audio


def facts(split: str, count: int) -> Iterator[list[str]]:
    """The words of each. No two of a hundred share more than two."""
    lines = [line.split() for line in _WORDS[split]]
    for number in np.random.default_rng(0).permutation(100)[:count].tolist():
        row, column = divmod(number, 10)
        yield [line[place % 10] for line, place in zip(lines, (row, column, row + column, row + 3 * column))]


def captions_by_clip(table: Path) -> dict[str, list[str]]:
    captions: dict[str, list[str]] = {}
    with table.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            captions.setdefault(row["video"], []).append(row["caption"])
    return captions


def generate(split: str, msrvtt: Path, folder: Path) -> list[Answer]:
    rng, voice = np.random.default_rng(0), Voice(split)
    training = captions_by_clip(msrvtt / "train.csv")
    captions = training if split == "train" else captions_by_clip(msrvtt / "val.csv")
    unseen = list(training.values())[-2 * SCENES :][split == "val" :: 2]
    chatter = (min(own[:CAPTIONS_PER_SCENE], key=lambda caption: abs(len(caption) - 45)) for own in unseen)
    scenes = list(zip(captions, facts(split, SCENES), chatter))
    spoken = {word for _, _, chat in scenes for word in chat.split() if len(word) > 2 and not word.endswith("ing")}
    answers = []
    folder.mkdir(parents=True)
    for number, first in enumerate(range(0, len(scenes), SCENES_PER_VIDEO)):
        name, signal = f"{number}.mp4", SIGNALS[number % len(SIGNALS)]
        frames: list[Image.Image] = []
        said: list[Cue] = []
        for clip, words, chat in scenes[first : first + SCENES_PER_VIDEO]:
            start = len(frames) / RATE
            fact = Cue(start + FACT[0], start + FACT[1], FACT_SENTENCE.format(*words))
            frames += _frames_of(msrvtt / clip, fact.text if signal == "ocr" else "")
            said += [*([] if signal == "ocr" else [fact]), Cue(start + CHATTER[0], start + CHATTER[1], chat)]
            parts = [*words, _OTHER_WORDS[split][round(start / SCENE_SECONDS) % len(_OTHER_WORDS[split])]]
            answers += [Answer(signal, form, text.format(*parts), name, *fact[:2]) for form, text in _QUERIES.items()]
            answers += [Answer(signal, "one word", word, name, *fact[:2]) for word in (words[0], words[2], words[3])]
            for word in sorted(spoken - _NOT_THINGS):
                if sum(word in caption.split() for caption in captions[clip]) >= len(captions[clip]) / 4:
                    answers.append(Answer("vision", "one word", word, name, start, start + SCENE_SECONDS))
            visual = rng.permutation(captions[clip])[:CAPTIONS_PER_SCENE].tolist()
            answers += [Answer("vision", "caption", text, name, start, start + SCENE_SECONDS) for text in visual]
        write_video(folder / name, frames, RATE, voice.track(said, len(frames) / RATE) if signal == "speech" else None)
        if signal != "speech":
            events = [{"start": start, "end": end, "text": text} for start, end, text in said]
            pysubs2.load_from_whisper(events).save(str(folder / f"{number}.srt"))
    return answers


def _frames_of(clip: Path, text: str) -> list[Image.Image]:
    """The whole clip, sped up to a scene's length, with the text as a lower third."""
    pixels = Reader().read(str(clip), uniform_positions(RATE * SCENE_SECONDS)[0])
    frames = [Image.fromarray(frame).resize(SIZE) for frame in pixels]
    for frame in frames[round(FACT[0] * RATE) : round(FACT[1] * RATE)] if text else ():
        ImageDraw.Draw(frame).rectangle((0, 290, SIZE[0], 325), "#1d2b45")
        ImageDraw.Draw(frame).text((10, 297), text, "white", ImageFont.load_default(17))
    return frames


def write_video(out: Path, frames: Sequence[Image.Image], rate: float, audio: np.ndarray | None = None) -> None:
    with av.open(str(out), "w") as container:
        video: Any = container.add_stream("libx264", Fraction(rate), options={"preset": "veryfast", "g": "20"})
        video.width, video.height = frames[0].size
        sound: Any = None if audio is None else container.add_stream("aac", SAMPLE_RATE, layout="mono")
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = number, 1 / Fraction(rate)
            container.mux(video.encode(frame))
            if audio is not None:
                first, last = (round(place / rate * SAMPLE_RATE) for place in (number, number + 1))
                samples = av.AudioFrame.from_ndarray(audio[None, first:last], format="fltp", layout="mono")
                samples.sample_rate, samples.pts = SAMPLE_RATE, first
                container.mux(sound.encode(samples))
        for stream in filter(None, (video, sound)):
            container.mux(stream.encode(None))
