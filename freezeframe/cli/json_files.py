"""Where `--json` may write."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

from freezeframe.core.files import expand
from freezeframe.core.outputs import require_writable

# Keys that between them mark the result of some command, or each row of it, and none of our inputs.
_RESULTS = (
    {"t2v", "protocol"},
    {"format_version", "run"},
    {"videos", "captions", "skipped"},
    {"kept", "stores"},
    {"kept", "index"},
    {"clips_per_second", "steps_timed"},
    {"estimate", "ipus"},
    {"compiled"},
)
_ROWS = ({"path", "start", "end", "score", "best"}, {"query", "hits"})


def require_json_target(json_file: str | None, reserved: Iterable[Path] = (), listing_of: str | None = None) -> None:
    """`listing_of` is the DATA of `check --list`, whose result is a caption table and may replace an earlier one."""
    if json_file is None or json_file == "-":
        return

    def is_earlier_result(path: Path) -> bool:
        with path.open("rb") as file, suppress(ValueError, RecursionError):
            if file.read(1) in (b"{", b"["):
                text = path.read_text(encoding="utf-8")
                content = json.loads(text)
                return _is_result(content) or (listing_of is not None and _is_listing(content, text, path, listing_of))
        return False

    require_writable(expand(json_file), is_earlier_result, reserved)


def _is_result(content: Any) -> bool:
    if isinstance(content, dict):
        return any(content.keys() >= keys for keys in _RESULTS)
    return all(isinstance(row, dict) and any(row.keys() >= keys for keys in _ROWS) for row in content)


def _is_listing(content: Any, text: str, path: Path, data: str) -> bool:
    """Whether `check --list` wrote exactly this, and is not reading it now."""
    if expand(data).resolve() in (path.resolve(), path.resolve().parent) or not isinstance(content, list):
        return False
    rows_fit = all(isinstance(row, dict) and list(row) == ["video", "caption"] for row in content)
    return (
        rows_fit
        and all(str(row["video"]).startswith("/") for row in content)
        and text == f"{json.dumps(content, indent=2)}\n"
    )
