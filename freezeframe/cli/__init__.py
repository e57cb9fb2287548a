"""The `freezeframe` command."""

from __future__ import annotations

import sys
from typing import Sequence

from freezeframe.core.errors import FreezeframeError


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. A user's mistake is one message, not a traceback."""
    if hasattr(sys.stdout, "reconfigure"):  # A caption must not crash a terminal that cannot show it.
        no_locale = sys.stdout.encoding in ("ascii", "ANSI_X3.4-1968")  # As under cron.
        sys.stdout.reconfigure(encoding="utf-8" if no_locale else None, errors="backslashreplace")
    try:
        from freezeframe.core.console import logging_to_terminal
        from freezeframe.core.host import kept_heap

        with logging_to_terminal(), kept_heap():
            _run(arguments)
    except KeyboardInterrupt:  # Ctrl-C came during the imports, before typer could handle it.
        sys.exit(130)


def _run(arguments: Sequence[str] | None) -> None:
    from freezeframe.cli.commands import app
    from freezeframe.core.console import logger, silence

    try:
        app(args=arguments, prog_name="freezeframe")
    except BrokenPipeError:  # The reader has gone, as under `| head`.
        silence(sys.stdout)
        sys.exit(1)
    except MemoryError:
        logger.error("Out of memory.")
        sys.exit(1)
    except (FreezeframeError, OSError) as error:
        logger.error(f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error)
        sys.exit(1)
