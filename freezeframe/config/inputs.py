"""Refusing a mistyped path at once. Nothing here imports torch, which takes seconds."""

from __future__ import annotations

from freezeframe.config.run_config import RunConfig
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import Source
from freezeframe.models.formats.locating import require_model


def require_data(config: RunConfig) -> None:
    data = config.data
    for source in filter(None, (*data.train, data.val, data.test)):
        kind_of(data.complete(source))
    if config.eval.bank is not None:
        kind_of(Source(path=config.eval.bank))


def require_models(config: RunConfig) -> None:
    model = config.model
    names = [model.init] if model.init else [model.video, model.text]
    for name in (*names, model.tokenizer, model.audio and model.audio.model):
        if isinstance(name, str):
            require_model(name)
