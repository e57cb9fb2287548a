"""Turning Ctrl-C, SIGTERM and a hang-up into a request to stop once the work in hand is saved."""

from __future__ import annotations

import signal
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A command saved its work and stopped because of a signal."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@dataclass
class StopRequest:
    signal: int = 0

    def honour(self) -> None:
        """For work that the same command takes up again."""
        if self.signal:
            raise Interrupted(self.signal, "Stopped. What was finished is kept; the same command carries on.")


def ignore_signals() -> None:
    """For a child process. A terminal or a scheduler signals them all, and a dead one would cost the checkpoint."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def deferred_signals(active: bool = True) -> Iterator[StopRequest]:
    """The first signal is only noted. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, frame: Any) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    # Python lets only the main thread set handlers.
    active = active and threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in _STOPPING if active and not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
