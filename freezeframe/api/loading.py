"""Loading a model for inference, on the back end that suits it."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from freezeframe.config import RunConfig
from freezeframe.config.loading import Overrides, config_of_run, load_config
from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import expand
from freezeframe.models.names import require_model
from freezeframe.models.revisions import pin_model
from freezeframe.runs.folder import run_of
from freezeframe.runs.remote import local_model

if TYPE_CHECKING:
    from freezeframe.backends.base import Backend
    from freezeframe.backends.settings import IpuSettings
    from freezeframe.inference.embedder import Embedder
    from freezeframe.inference.loaded import LoadedModel


def load(model: str | os.PathLike[str], overrides: Overrides = ()) -> LoadedModel:
    """An object with `encode_text(texts)` and `encode_video(paths)`, which give L2-normalised embeddings.

    `model` is a run folder, a model folder, a checkpoint, or a pretrained model's folder, hub name or `name@revision`.
    """
    model = local_model(model)
    config = inference_config(model, overrides, "load")
    from freezeframe.inference.loaded import LoadedModel

    name = pin_model(os.fspath(model))
    return LoadedModel(load_embedder(name, config), name)


def inference_config(model: str | os.PathLike[str], overrides: Overrides, command: str) -> RunConfig:
    config = load_config(None, overrides, command)
    if config.eval.is_sweep and command != "eval":
        raise ConfigError("A sweep is for scoring. Here, give one eval.frames, and model.image_size for another size.")
    if not os.fspath(model):
        raise ConfigError("The model's name is empty.")
    require_model(os.fspath(model))
    return config


def load_embedder(
    model: str | os.PathLike[str], config: RunConfig, is_scored: bool = False, for_paragraphs: bool = False
) -> Embedder:
    from freezeframe.inference.embedder import Embedder
    from freezeframe.models.building import build_model

    backend = inference_backend(config, is_scored, _ipu_section_of(model) if is_scored else None)
    built = build_model(config.model.model_copy(update={"init": os.fspath(model)}), config.seed)
    if for_paragraphs and config.model.max_tokens is None:
        built = built.for_paragraphs()
    return Embedder(built, backend, config.eval, config.data)


def _ipu_section_of(model: str | os.PathLike[str]) -> IpuSettings | None:
    """That of the run which `model` belongs to. A model can be scored even if its run's config cannot be read."""
    run = run_of(expand(model))
    with suppress(ConfigError):
        return config_of_run(run).ipu if run else None
    return None


def inference_backend(
    config: RunConfig, use_torchrun: bool, trained_with: IpuSettings | None = None, use_poprun: bool = False
) -> Backend:
    from freezeframe.backends.choosing import choose_backend

    if config.ipu and (config.ipu.compile_only or config.ipu.synthetic_data):
        raise ConfigError("ipu.compile_only and ipu.synthetic_data give no embeddings. They are for train and bench.")
    backend = choose_backend(config, use_torchrun=use_torchrun, trained_with=trained_with)
    if backend.name == "ipu" and backend.distributed.world_size > 1 and not use_poprun:
        raise ConfigError("This runs in one instance. Start it without poprun, and set ipu.replicas.")
    return backend
