"""The `index` section of a config, and `index.json`, which records what an index was made with."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Mapping

from pydantic import field_validator

from freezeframe.core.errors import MediaError, MediaErrorKind, StorageError
from freezeframe.core.files import write_json
from freezeframe.core.paths import unescape_name
from freezeframe.core.records import read_record
from freezeframe.core.remote.paths import as_path
from freezeframe.inference.settings import WindowSettings
from freezeframe.storage import cues
from freezeframe.storage.listing import LISTING
from freezeframe.storage.manifest import differences

FORMAT_VERSION = 3
# Of what `eval.precision=fast` leaves out. Raise it when that changes, and indexes will embed their files again.
FAST_VERSION = 2
NAME, WINDOWS, LOOKUP, STAGING = cues.INDEX_MANIFEST, "windows", "lookup", ".next-index"
# Each but the first is also the folder of its table.
VISION, SUBTITLES, SPEECH, OCR = SIGNALS = ("vision", cues.SUBTITLES, cues.SPEECH, "ocr")
CONTENTS = (NAME, WINDOWS, LOOKUP, LISTING, STAGING, SUBTITLES, SPEECH, OCR)
_REQUIRED_SETTINGS = {"window", "stride", "features", "frames", "precision"}
_PERMANENT_ERRORS = {kind.value for kind in MediaErrorKind if not kind.is_transient}


class IndexSettings(WindowSettings):
    faiss: bool = False
    """Approximate nearest neighbour (ANN) search: also build a FAISS index. It pays from about 100,000 windows."""
    features: bool = False
    """Reranker features: also store them for each window, so that a search need not encode its shortlist again.
    Under `model.query_scoring`, the default is true."""
    signals: list[Literal["vision", "subtitles", "speech", "ocr"]] = ["vision", "subtitles"]
    """[What is searched](words.md): the picture, subtitles, `speech` where there are none, and text on the screen."""
    speech_model: str = "openai/whisper-base"
    """The Whisper model for `speech`, as a hub name or a folder in transformers' format."""

    @field_validator("signals")
    @classmethod
    def _has_vision(cls, signals: list[str]) -> list[str]:
        if VISION not in signals:
            raise ValueError("it must have vision, whose windows the others are placed in. `search --signals` narrows")
        return [signal for signal in SIGNALS if signal in signals]


@dataclass
class IndexManifest:
    library: str
    model: str  # A path, or a hub name with its commit.
    model_stamp: str  # The size and mtime of its weight files, to tell without loading it that it is unchanged.
    model_settings: dict[str, Any]
    asked: dict[str, Any]  # The settings that can be compared without the model. `precision` is the one that ran.
    signature: dict[str, Any]  # Everything that the embeddings depend on.
    # By file: its digest, why it has no windows, and since version 2 the kind of that error.
    rejected: dict[str, list[str]] = field(default_factory=dict)
    complete: bool = False
    faiss: bool = False
    overwriting: bool = False  # Version 2's `--overwrite` began it, in place, and has not finished.
    ran_with: list[dict[str, str]] = field(default_factory=list)  # Each `EmbeddingSpec.ran_with` that embedded.
    signals: list[str] | None = None  # None for an index that was made when there was only the picture.
    speech_model: str | None = None  # That of its transcripts, with its commit.

    @classmethod
    def read(cls, folder: Path) -> IndexManifest:
        if not (folder / NAME).is_file():
            raise StorageError(f"{folder} is not an index. Make one with `freezeframe index MODEL FOLDER --out INDEX`.")
        manifest = read_record(
            folder / NAME, FORMAT_VERSION, cls, added_later=["overwriting", "ran_with", "signals", "speech_model"]
        )
        has_malformed_entry = any(len(entry) not in (2, 3) for entry in manifest.rejected.values())
        if has_malformed_entry or not manifest.asked.keys() >= _REQUIRED_SETTINGS:
            raise StorageError(f"{folder / NAME} is damaged.")
        return manifest

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    @property
    def word_signals(self) -> list[str]:
        return [signal for signal in self.signals or () if signal != VISION]

    @property
    def is_fast(self) -> bool:
        return self.asked["precision"] == "fast"

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier `fast` made it, which gave different frames one vector."""
        return self.is_fast and self.signature.get("fast") != FAST_VERSION

    def has_same_job(self, other: IndexManifest) -> bool:
        same_origin = (self.library, self.asked, self.is_outdated) == (other.library, other.asked, other.is_outdated)
        return same_origin and not self.differences_from(other.signature)

    def differences_from(self, signature: Mapping[str, Any]) -> str:
        """Describes them for a message. Version 1 recorded fewer keys, and only those can be compared."""
        return differences(self.signature, {key: value for key, value in signature.items() if key in self.signature})

    def permanent_error(self, key: str, digest: str) -> MediaError | None:
        """The error with which that content was rejected; None if it was not, or if a retry might succeed."""
        rejected_digest, reason, *kind = self.rejected.get(key, ["", ""])
        if not digest or rejected_digest != digest or _PERMANENT_ERRORS.isdisjoint(kind):
            return None
        return MediaError(str(as_path(self.library) / unescape_name(key)), reason, MediaErrorKind(kind[0]))
