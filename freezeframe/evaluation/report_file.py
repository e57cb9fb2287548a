"""Where a report may be written. It imports no torch, so that a wrong path is refused at once."""

from __future__ import annotations

from pathlib import Path

from freezeframe.core.errors import ConfigError
from freezeframe.core.files import require_writable

# The report's Content-Security-Policy. It also identifies reports of earlier releases, so it must not change.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OTHER_FORMATS = ".md .txt .rst .tex .csv .tsv .json .yaml .xlsx .docx .pdf .png .svg".split()  # noqa: SIM905


def require_report_target(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ConfigError(f"A report is an HTML page, so it cannot be called {path.name}. Name it {path.stem}.html.")
    require_writable(path, _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(512)
    return head.startswith(b"<!doctype html>") and POLICY.encode() in head
