"""Errors that a user can fix. The command line prints them without a traceback."""

from __future__ import annotations

import difflib
from contextlib import contextmanager
from enum import Enum
from typing import Iterable, Iterator


class FreezeframeError(Exception):
    """A problem with the input or the environment; the message names the cause and the fix."""


class ConfigError(FreezeframeError, ValueError):
    """A setting is unknown, out of range or at odds with another."""


class DataError(FreezeframeError, ValueError):
    """Captions, annotations or scores cannot be used."""


class ModelError(FreezeframeError):
    """Weights or a tokenizer are missing, damaged or of a kind that is not supported."""


class StorageError(FreezeframeError):
    """Something cannot be written, or was written in a form that cannot be read."""


class NewerFormatError(StorageError):
    """A later release wrote the file. It is not damaged, and must not be replaced."""


class RemoteError(FreezeframeError):
    """A store or a web server keeps failing, or refuses. That says nothing of the object itself."""


class TrainingError(FreezeframeError):
    """A run cannot start or continue."""


class DeviceError(FreezeframeError):
    """An accelerator or its software is missing, or refuses the work."""


class OutOfMemoryError(DeviceError):
    """The model or its batch does not fit the device."""


class MediaErrorKind(str, Enum):
    """Why a file cannot be read. Indexes and checkpoints store these values, so they must not change."""

    MISSING = "missing"  # It is absent or cannot be opened, as on a drive that is not mounted.
    TIMED_OUT = "timed out"
    CRASHED = "crashed"
    CORRUPT = "corrupt"  # It is damaged, or is not media that the reader knows.
    TOO_LARGE = "too large"

    @property
    def is_transient(self) -> bool:
        """Whether reading the same bytes again may succeed."""
        return self in (self.MISSING, self.TIMED_OUT, self.CRASHED)


class MediaError(FreezeframeError):
    """A video or picture cannot be read. `reason` is for people, and `kind` decides whether it is tried again."""

    def __init__(self, path: str, reason: str, kind: MediaErrorKind = MediaErrorKind.CORRUPT) -> None:
        super().__init__(path, reason, kind)
        self.path = path
        self.reason = reason
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or else all of them."""
    options = sorted(known)
    close = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(options)}."


def first_line(error: BaseException) -> str:
    """The first line of a library's error, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def reported_as(kind: type[FreezeframeError], problem: str, *causes: type[Exception]) -> Iterator[None]:
    """Turns a library's errors of those classes into one of ours, which quotes it. Our own pass as they are."""
    try:
        yield
    except FreezeframeError:
        raise
    except causes as error:
        raise kind(f"{problem} ({first_line(error)}).") from None


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Shortens a list for a message: `a, b and 7 more`."""
    names = [str(item) for item in items]
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest} more" if rest > 0 else "")
