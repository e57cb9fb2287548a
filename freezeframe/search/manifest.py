"""The `index` section of a config, and `index.json`, which records what an index was made with."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Mapping

from pydantic import Field, model_validator

from freezeframe.core.errors import MediaError, MediaErrorKind, StorageError
from freezeframe.core.files import write_json
from freezeframe.core.paths import unescape_name
from freezeframe.core.serialization import read_record
from freezeframe.core.settings import Settings
from freezeframe.store.manifest import LISTING, differences


class IndexSettings(Settings):
    window: float = Field(4.0, ge=0.1, le=3600)
    """Seconds of video that one vector stands for."""
    stride: float | None = Field(None, ge=0.05)
    """Seconds from one window's start to the next. Default: half a window."""
    faiss: bool = False
    """Also build an approximate FAISS index, which search then uses. It pays from about 100,000 windows."""

    features: bool = False
    """Also keep what the model's reranker takes, so that a search need not encode its shortlist again."""

    @model_validator(mode="after")
    def _no_gaps(self) -> IndexSettings:
        if self.step > self.window:
            raise ValueError("a stride longer than the window would leave moments that cannot be found")
        return self

    @property
    def step(self) -> float:
        return self.stride or self.window / 2


FORMAT_VERSION = 2
NAME, WINDOWS, LOOKUP = "index.json", "windows", "lookup"
CONTENTS = (NAME, WINDOWS, LOOKUP, LISTING)
_ASKED = {"window", "stride", "features", "frames", "precision"}
_LASTING = {kind.value for kind in MediaErrorKind if not kind.is_transient}


@dataclass
class IndexManifest:
    library: str
    model: str
    model_stamp: str  # Of its files, to tell without loading it that nothing has changed.
    model_settings: dict[str, Any]
    asked: dict[str, Any]  # The settings as given, likewise.
    signature: dict[str, Any]  # All that the vectors depend on.
    # By file: its stamp, why it has no windows, and since version 2 the kind of that error.
    rejected: dict[str, list[str]] = field(default_factory=dict)
    complete: bool = False
    faiss: bool = False
    overwriting: bool = False  # `--overwrite` began it and has not finished, so the same command may carry on.

    @classmethod
    def read(cls, folder: Path) -> IndexManifest:
        if not (folder / NAME).is_file():
            raise StorageError(f"{folder} is not an index. Make one with `freezeframe index MODEL FOLDER --out INDEX`.")
        manifest = read_record(folder / NAME, FORMAT_VERSION, cls, since_version_2=["overwriting"])
        if _ASKED - manifest.asked.keys() or any(len(entry) not in (2, 3) for entry in manifest.rejected.values()):
            raise StorageError(f"{folder / NAME} is damaged.")
        return manifest

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    def differences_from(self, signature: Mapping[str, Any]) -> str:
        """In words. Version 1 recorded fewer facts, and only those can be compared."""
        return differences(self.signature, {key: value for key, value in signature.items() if key in self.signature})

    def lasting_error(self, key: str, stamp: str) -> MediaError | None:
        """Why that content was rejected, unless another try might succeed."""
        rejected_stamp, reason, *kind = self.rejected.get(key, ["", ""])
        if not stamp or rejected_stamp != stamp or _LASTING.isdisjoint(kind):
            return None
        return MediaError(str(Path(self.library, unescape_name(key))), reason, MediaErrorKind(kind[0]))
