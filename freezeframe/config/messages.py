"""pydantic's findings as sentences that name the key and the fix."""

from __future__ import annotations

import difflib
from typing import Any, Iterator

from pydantic import BaseModel, ValidationError

from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.config.run_config import RunConfig
from freezeframe.core.errors import did_you_mean


def explain(error: ValidationError) -> str:
    return "\n".join(dict.fromkeys(_sentence(finding) for finding in error.errors()[:10]))


def _sentence(finding: Any) -> str:
    # A location also names the members of unions that were tried.
    place = [str(part) for part in finding["loc"] if isinstance(part, str) and part.isidentifier() and part != "str"]
    if finding["type"] == "unknown_key":
        return _unknown(place, finding["ctx"]["key"], finding["ctx"]["known"])
    message = finding["msg"].replace("Value error, ", "").replace("Input should", "it should")
    if finding["type"] == "model_type":
        message = "it should be a section of `key: value` settings"
    given = "" if isinstance(finding["input"], dict) else f" is {finding['input']!r:.80}, but"
    if finding["type"] == "value_error" or not given:
        return f"{'.'.join(place)}{': ' if place else ''}{message.rstrip('.')}."
    return f"{'.'.join(place)}{given} {message[0].lower()}{message[1:]}."


def _unknown(place: list[str], key: str, known: list[str]) -> str:
    full, known = ".".join([*place, key]), known if place else [*known, "extends"]
    if "." in key:
        return (
            f"Unknown setting '{full}'. In a file, nest it: `{': {'.join(key.split('.'))}: ...{'}' * key.count('.')}`."
        )
    elsewhere = [name for name in _keys(RunConfig(ipu=IpuSettings()), "") if name.rpartition(".")[2] == key]
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.6 if not elsewhere else 0.9)
    options = [".".join([*place, name]) for name in close] or elsewhere
    hint = f"Did you mean {' or '.join(map(repr, options))}?" if options else did_you_mean(key, known)
    return f"Unknown setting '{full}'. {hint}"


def _keys(section: BaseModel, prefix: str) -> Iterator[str]:
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"
