"""Which weights a run trains: frozen layers, the token embedding, and LoRA adapters in place of the rest."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from freezeframe.core.errors import ConfigError
from freezeframe.models.architecture import LoraConfig
from freezeframe.models.backbones import Backbone
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import Initializer
from freezeframe.models.lora import attach_lora
from freezeframe.models.settings import LoraSettings
from freezeframe.training.settings import Job

_MULTILINGUAL_VOCABULARY = 100_000  # SigLIP has 32,000 tokens, and SigLIP 2 has 256,000.


def choose_trained_weights(model: Model, job: Job) -> Model:
    """Freezes what the job does not train. The model that comes back has any new adapters."""
    network, train = model.network, job.train
    _freeze(network.video, train.freeze_video, "train.freeze_video")
    _freeze(network.text, train.freeze_text, "train.freeze_text")
    _freeze_token_embedding(model, train.freeze_token_embedding)
    if job.model.lora is None:
        return model
    if model.architecture.lora is None:  # A resumed run has its adapters.
        model = _with_lora(model, job.model.lora, job.seed)
    in_backbones = {*network.video.parameters_without_heads(), *network.text.parameters_without_heads()}
    for name, parameter in network.named_parameters():
        if parameter in in_backbones and name not in model.new_parameters:
            parameter.requires_grad_(False)
    return model


def _freeze(backbone: Backbone, blocks: int | str | None, setting: str) -> None:
    """The first stage embeds the input, the last is the projection, and those between are the blocks."""
    if blocks == "all":
        for parameter in backbone.parameters_without_heads():
            parameter.requires_grad_(False)
    elif isinstance(blocks, int) and backbone.is_external:
        raise ConfigError(f"{setting}={blocks}, but a model that another library runs stays frozen. Use `finetune`.")
    elif isinstance(blocks, int):
        stages = backbone.stages()
        depth = max(0, len(stages) - 2)
        if blocks > depth:
            raise ConfigError(f"{setting}={blocks}, but that backbone has {depth} blocks.")
        for stage in stages[: 1 + blocks]:
            stage.requires_grad_(False)


def _freeze_token_embedding(model: Model, setting: bool | None) -> None:
    name, config = "text.embed.words", model.architecture.text
    table = dict(model.network.named_parameters()).get(name)
    if setting and table is None:
        raise ConfigError(f"train.freeze_token_embedding is for the built-in text backbones, not '{config.family}'.")
    is_siglip_2 = config.family == "siglip" and config.vocabulary > _MULTILINGUAL_VOCABULARY
    by_default = is_siglip_2 and name not in model.new_parameters
    if table is not None and (by_default if setting is None else setting):
        table.requires_grad_(False)


def _with_lora(model: Model, settings: LoraSettings, seed: int) -> Model:
    """Adapters go on the pretrained linear layers of the blocks that are not frozen."""
    network = model.network
    blocks = [block for backbone in (network.video, network.text) for block in backbone.stages()[1:-1]]
    in_blocks = {module for block in blocks for module in block.modules()}
    layers = [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
        and layer in in_blocks
        and layer.weight.requires_grad
        and f"{name}.weight" not in model.new_parameters
        and (settings.targets == "all" or settings.targets in name)
    ]
    if not layers:
        raise ConfigError(
            "model.lora found no pretrained block to adapt. It needs one of our own backbones with pretrained weights, "
            "and train.freeze_video or train.freeze_text below that backbone's depth."
        )
    config = LoraConfig(rank=settings.rank, scale=(settings.alpha or settings.rank) / settings.rank, layers=layers)
    attach_lora(network, config)
    network.architecture = network.architecture.model_copy(update={"lora": config})
    adapters = frozenset(f"{layer}.{part}" for layer in layers for part in ("lora_down", "lora_up"))
    Initializer(network, seed).fill_marked(adapters)
    return replace(model, new_parameters=model.new_parameters | adapters)
