"""Speech to text with Whisper, through faster-whisper, wherever its voice detector hears a voice."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np

from freezeframe.core.clips import ClipRef
from freezeframe.core.console import logger
from freezeframe.core.cues import Cue
from freezeframe.core.errors import ModelError, reported_as
from freezeframe.core.files import locked, replacing
from freezeframe.core.fingerprints import file_state, fingerprint_text
from freezeframe.core.paths import cache_folder, expand
from freezeframe.media.reading import Reader
from freezeframe.models.revisions import is_on_hub, split_revision

_CHUNK_SECONDS = 600  # Of audio in memory at a time.
_PAUSE_SECONDS, _MOST_WORDS = 0.8, 12  # Either ends a cue.
# The detector's defaults would join stretches of speech over two seconds of music, in which Whisper invents words.
_DETECTOR = {"min_silence_duration_ms": 500, "speech_pad_ms": 200}


class Transcriber:
    def __init__(self, model: str, reader: Reader, threads: int) -> None:
        """`model` is a Whisper in transformers' format: a folder, or a hub name with its commit."""
        from faster_whisper import WhisperModel

        self._reader = reader
        self._whisper = WhisperModel(str(converted(model)), "cpu", compute_type="int8", cpu_threads=threads)

    def read(self, path: str) -> list[Cue]:
        cues: list[Cue] = []
        for start in np.arange(0, self._reader.duration(path), _CHUNK_SECONDS).tolist():
            audio = self._reader.read_audio(ClipRef(path, start, start + _CHUNK_SECONDS).key, _CHUNK_SECONDS)
            cues += (Cue(start + cue.start, start + cue.end, cue.text) for cue in _cues_of(self._words_in(audio)))
        return cues

    def _words_in(self, audio: np.ndarray) -> Iterator[Any]:
        from faster_whisper.vad import VadOptions, get_speech_timestamps

        if not len(audio) or not get_speech_timestamps(audio, VadOptions(**_DETECTOR)):
            return
        segments, _ = self._whisper.transcribe(
            audio,
            beam_size=1,
            temperature=0.0,  # Sampling would give another transcript each time.
            condition_on_previous_text=False,  # One mistake could otherwise repeat to the file's end.
            word_timestamps=True,
            vad_filter=True,
            vad_parameters=_DETECTOR,
        )
        yield from (word for segment in segments for word in segment.words)


def _cues_of(words: Iterable[Any]) -> Iterator[Cue]:
    """Whisper's own segments may last half a minute, and span what the detector has cut out."""
    groups: list[list[Any]] = []
    for word in words:
        if not groups or len(groups[-1]) >= _MOST_WORDS or word.start - groups[-1][-1].end > _PAUSE_SECONDS:
            groups.append([])
        groups[-1].append(word)
    return (Cue(float(own[0].start), float(own[-1].end), "".join(word.word for word in own).strip()) for own in groups)


def converted(model: str) -> Path:
    """Its copy for CTranslate2, made once here, so that the weights come from their makers and nobody's conversion."""
    from ctranslate2.converters import TransformersConverter

    name, revision = split_revision(model) if is_on_hub(model) else (str(expand(model)), None)
    folder = cache_folder() / "whisper" / fingerprint_text([ascii(model), file_state(f"{name}/model.safetensors")])
    with locked(folder.parent):
        if not folder.is_dir():
            logger.info(f"Converting {model} for CTranslate2, once.")
            converter = TransformersConverter(
                name, revision=revision, copy_files=["tokenizer.json", "preprocessor_config.json"]
            )
            with reported_as(ModelError, f"{model} is not a Whisper model", Exception), replacing(folder) as draft:
                converter.convert(str(draft), quantization="int8")
    return folder
