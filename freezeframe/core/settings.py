"""The base of every settings section."""

from __future__ import annotations

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError


def a_name(value: str | None) -> str | None:
    """Validates a setting that takes a name. Someone who writes `false` means to turn it off, not that name."""
    if value is not None and value.lower() in ("true", "false", "yes", "no", "on", "off", "none"):
        raise ValueError(f"'{value}' would be taken for a name. Give a real one, or null for none")
    return value


def a_path(value: str) -> str:
    """Validates a path. pydantic's `min_length` cannot serve, because it refuses names that are not UTF-8."""
    if not value:
        raise ValueError("it should not be empty")
    return value


class Settings(BaseModel):
    """Typed, immutable settings in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                # The context lets the config reader suggest a key from this very section.
                context = {"key": str(key), "known": list(cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown setting '{key}'", context)
        return {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in values.items()}
