"""Naming the settings that were typed, but that would change nothing."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

from freezeframe.config.run_config import RunConfig
from freezeframe.core.console import warn
from freezeframe.core.errors import ConfigError
from freezeframe.datasets.settings import SourceOptions
from freezeframe.training.settings import TrainSettings


def _under(section: str, names: Iterable[str]) -> list[str]:
    return [f"{section}.{name}" for name in names]


_MODEL = ["backend", "threads", "products", "ipu", "seed", "model"]
_EMBEDDING = _under("eval", ["frames", "sizes", "batch_size", "precision"])
_DECODING = _under("data", ["reader", "deadline", "workers"])
_BAD_CLIPS = _under("data", ["strict", "max_skipped"])
_DATA_SET = _under("data", SourceOptions.model_fields)
_RUN_ONLY = {
    *("epochs", "max_steps", "max_minutes", "samples_per_epoch", "curriculum", "warmup_steps", "decay", "monitor"),
    *("validate_every", "validate_first", "patience", "bank_size", "checkpoint_every", "keep_checkpoints"),
}
_STEP = ["loss", *_under("train", TrainSettings.model_fields.keys() - _RUN_ONLY)]

# The keys and whole sections that each command reads.
READ_BY = {
    "train": [name for name in RunConfig.model_fields if name != "index"],
    "eval": [*_MODEL, "eval", *_DATA_SET, *_DECODING, *_BAD_CLIPS],
    "load": [*_MODEL, *_EMBEDDING, "eval.offsets", *_DECODING],
    "index": [*_MODEL, "index", *_EMBEDDING, *_DECODING, *_BAD_CLIPS],
    "check": ["seed", *_DATA_SET, *_DECODING, "data.strict"],
    "preprocess": [
        *(*_MODEL, "preprocess", *_EMBEDDING, "eval.offsets", *_DATA_SET, *_DECODING, *_BAD_CLIPS),
        *("data.train", "data.val", "data.test", "train.freeze_video", "train.freeze_text"),
    ],
    "bench": [*_MODEL, *_STEP, *_EMBEDDING, "data.augment"],
    "plan": [*_MODEL, *_STEP],
}
# Where a MODEL is given, these would seem to choose another model or other data, so they are an error.
_FOR_TRAINING_ONLY = [
    *("train", "loss", "log", "output", "preprocess"),
    *_under("data", ["train", "val", "test", "holdout", "store"]),
    *_under("model", ["init", "video", "text", "embed_dim", "reranker"]),
]


def warn_unread(command: str, config: RunConfig, overrides: Iterable[tuple[str, Any]]) -> None:
    """A config file serves several commands, so only the overrides count."""
    typed = sorted({leaf for key, value in overrides for leaf in _leaves(key, value)})
    for setting in _FOR_TRAINING_ONLY:
        if command in ("eval", "load", "index") and any(_is_under(key, [setting]) for key in typed):
            raise ConfigError(f"'{setting}' is for training only. Embedding reads the eval, model and data settings.")
    unread = [key for key in typed if not _is_under(key, READ_BY[command])]
    if unread:
        warn(f"{command} does not read {' or '.join(unread)}.")
    needs = {
        "loss.min_temperature": (config.loss.learn_temperature, "loss.learn_temperature=true"),
        "eval.rescore_temperature": (config.eval.rescore != "none", "eval.rescore"),
        "preprocess": (command != "train" or config.data.store is not None, "data.store"),
    }
    for key in typed:
        for setting, (is_met, condition) in needs.items():
            if not is_met and key not in unread and _is_under(key, [setting]):
                warn(f"{command} does not read {key} without {condition}.")


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
