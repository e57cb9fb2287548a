"""Logging and progress bars. The command line shows both on standard error, so standard output stays parseable."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import TracebackType
from typing import IO, Any, Iterator, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger("freezeframe")


class _StandardError:
    """Work must outlast whoever was reading about it, such as a `tee` that the same Ctrl-C has killed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            silence(sys.stderr)


def silence(stream: IO[str]) -> None:
    """Otherwise what it still holds fails again at exit, and changes the status."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


# Captions and file names pass through here, so nothing is read as markup.
_console = Console(file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15.0


def printable(text: str) -> str:
    """`text` without the control characters that would steer a terminal."""
    return _CONTROL.sub("\ufffd", text)


class _TerminalHandler(logging.Handler):
    """Prints through the console of the progress bars, so that a message appears above a bar and not across it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        style = "yellow" if record.levelno == logging.WARNING else None
        _console.print(printable(prefix + record.getMessage()), style=style)


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """For the command line. A program that imports the package configures `logging` itself."""
    before = (logger.handlers, logger.level, logger.propagate)
    logger.handlers, logger.propagate = [_TerminalHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)


@contextmanager
def quiet(active: bool = True, warnings: bool = False) -> Iterator[None]:
    """Holds back progress, and `warnings` too if asked, so that only the main process of several reports."""
    if not active:
        yield
        return
    before = logger.level
    logger.setLevel(max(logger.getEffectiveLevel(), logging.ERROR if warnings else logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(before)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """For a warning that would come again at every validation."""
    logger.warning(message)


class ProgressBar:
    """A progress bar on a terminal, and an occasional line in a log file."""

    _open = 0

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._done = label, total, done
        self._last_line = time.monotonic()
        self._progress = Progress(
            TextColumn(label, markup=False),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=_console,
            transient=True,
            redirect_stdout=False,
            # A refresh thread could hold a lock at the moment a loader forks its workers.
            auto_refresh=False,
            # Older versions of rich allow one live display at a time.
            disable=not _console.is_terminal or ProgressBar._open > 0 or not logger.isEnabledFor(logging.INFO),
        )
        self._task = self._progress.add_task(label, total=total, completed=done, note="")

    def __enter__(self) -> ProgressBar:
        ProgressBar._open += 1
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        ProgressBar._open -= 1
        if not self._progress.disable:
            self._progress.stop()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        quiet_for = time.monotonic() - self._last_line
        if quiet_for < (_SECONDS_BETWEEN_LINES if self._progress.disable else 0.1):
            return
        self._last_line = time.monotonic()
        if self._progress.disable:
            logger.info(f"{self._label} {self._done}/{self._total}  {note}".rstrip())
        else:
            self._progress.update(self._task, completed=self._done, note=note, refresh=True)
