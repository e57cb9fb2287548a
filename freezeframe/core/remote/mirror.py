"""A local folder that stands for one in a bucket, for code that needs real files."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Collection, Iterable

from freezeframe.core.files import replacing, write_json
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.parallel import map_in_threads
from freezeframe.core.paths import cache_folder
from freezeframe.core.remote import cache, objects
from freezeframe.core.remote.files import Object

_RECORD = ".mirror.json"
_OWN_FILES = (_RECORD, ".lock")
_TRANSFERS_AT_ONCE = 8


class Mirror:
    """Files go by their keys, which are their paths within either folder."""

    def __init__(self, url: str, purpose: str) -> None:
        self.url = url
        self._name = fingerprint_text([purpose, ascii(url)])
        self.folder = cache_folder().absolute() / purpose / self._name / url.rpartition("/")[2]
        # By key: the object's version and the file's identity, when the two were last equal.
        self._equal: dict[str, list[str]] = {}

    def remote_keys(self) -> set[str]:
        objects.forget_about(self.url)
        start = len(self.url) + 1
        return {f"{folder}/{name}"[start:] for folder, _, names in objects.walk(self.url) for name in names}

    def local_keys(self) -> set[str]:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix() for path in files}.difference(_OWN_FILES)

    def pull(self, keys: Collection[str]) -> None:
        """Makes the local folder hold those objects, and nothing else."""
        with cache.turn(self._name):
            with suppress(OSError, ValueError):
                self._equal = json.loads((self.folder / _RECORD).read_text())
            for key in self.local_keys().difference(keys):
                (self.folder / key).unlink()
            for path in sorted(self.folder.rglob("*"), reverse=True):
                with suppress(OSError):
                    path.rmdir()
            self._equal = {key: equal for key, equal in self._equal.items() if key in keys}
            list(map_in_threads(self._download, self.unequal(keys), "downloading", _TRANSFERS_AT_ONCE))
            self._save()

    def _download(self, key: str) -> None:
        remote = Object.at(f"{self.url}/{key}")
        with replacing(self.folder / key) as draft, draft.open("wb") as file:
            file.writelines(remote.pieces(0, remote.status.size))
        self._equal[key] = [remote.status.version, self._identity(key)]

    def unequal(self, keys: Iterable[str]) -> list[str]:
        """Those that have changed on either side since they were last pulled or pushed."""
        return [key for key in keys if key not in self._equal or self._equal[key] != self._now(key)]

    def push(self, keys: Iterable[str]) -> None:
        list(map_in_threads(self._upload, self.unequal(keys), "uploading", _TRANSFERS_AT_ONCE))
        self._save()

    def _upload(self, key: str) -> None:
        """Frozen weights are one file with a link in each checkpoint, and so are uploaded only once."""
        identity, url = self._identity(key), f"{self.url}/{key}"
        linked = [
            other for other, (_, own) in list(self._equal.items()) if own == identity and self._are_one(other, key)
        ]
        twins = [other for other in linked if not self.unequal([other])]
        if twins:
            objects.copy(f"{self.url}/{twins[0]}", url)
        else:
            objects.upload(self.folder / key, url)
        self._equal[key] = [objects.status(url).version, identity]

    def _are_one(self, key: str, other: str) -> bool:
        return (self.folder / key).exists() and (self.folder / key).samefile(self.folder / other)

    def copy(self, key: str, target: str) -> None:
        objects.copy(f"{self.url}/{key}", f"{self.url}/{target}")

    def delete(self, keys: Iterable[str]) -> None:
        """From the bucket, in their order."""
        for key in keys:
            self._equal.pop(key, None)
            objects.delete(f"{self.url}/{key}")

    def _now(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [objects.status(f"{self.url}/{key}").version, self._identity(key)]
        return []

    def _identity(self, key: str) -> str:
        """Unlike a file's state, it stays when a link to the file is made."""
        with suppress(OSError):
            status = (self.folder / key).stat()
            return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
        return ""

    def _save(self) -> None:
        write_json(self.folder / _RECORD, self._equal)
