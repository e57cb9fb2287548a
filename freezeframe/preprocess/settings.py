"""The `preprocess` section of a config."""

from __future__ import annotations

from typing import Any

from pydantic import field_validator

from freezeframe.core.settings import Settings


class PreprocessSettings(Settings):
    extractors: dict[str, dict[str, Any]] = {}
    """Names, or names with their [settings](stores.md#extractors). Default: `frames`; or, with
    `train.freeze_video=all`, the vectors that the model trains on."""

    @field_validator("extractors", mode="before")
    @classmethod
    def _checked(cls, value: Any) -> Any:
        from freezeframe.preprocess.extractor import checked_config  # It imports torch, which `check` does without.

        if isinstance(value, (str, list, tuple)):
            value = dict.fromkeys(map(str, [value] if isinstance(value, str) else value))
        if not isinstance(value, dict):
            return value or {}
        return {name: checked_config(name, options).model_dump(mode="json") for name, options in value.items()}
