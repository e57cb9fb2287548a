"""`index.json`: the library, the model and the settings that an index was made with."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from freezeframe.core.errors import StorageError
from freezeframe.core.files import write_json
from freezeframe.core.versions import read_record

FORMAT_VERSION = 1
NAME, WINDOWS = "index.json", "windows"
_ASKED = {"window", "stride", "features", "frames", "precision"}


@dataclass
class IndexManifest:
    library: str
    model: str
    model_stamp: str  # Of its files, to tell without loading it that nothing has changed.
    model_settings: dict[str, Any]
    asked: dict[str, Any]  # The settings as given, likewise.
    signature: dict[str, Any]  # All that the vectors depend on.
    rejected: dict[str, list[str]] = field(default_factory=dict)  # By file: its stamp, and why it has no windows.
    complete: bool = False
    faiss: bool = False

    @classmethod
    def read(cls, folder: Path) -> IndexManifest:
        if not (folder / NAME).is_file():
            raise StorageError(f"{folder} is not an index. Make one with `freezeframe index MODEL FOLDER --out INDEX`.")
        manifest = read_record(folder / NAME, FORMAT_VERSION, cls)
        if _ASKED - manifest.asked.keys() or any(len(entry) != 2 for entry in manifest.rejected.values()):
            raise StorageError(f"{folder / NAME} is damaged.")
        return manifest

    def write(self, folder: Path) -> None:
        write_json(folder / NAME, {"format_version": FORMAT_VERSION, **asdict(self)})
