"""From the `model` section of a config to a model."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Mapping

from torch import Tensor

from freezeframe.core.console import warn_once
from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.core.paths import expand
from freezeframe.models.architecture import (
    DEFAULT_FRAMES,
    Architecture,
    Base,
    PreprocessConfig,
    TextConfig,
    VideoConfig,
)
from freezeframe.models.backbones import Pretrained, open_clip, text_backbones, video_backbones
from freezeframe.models.backbones.external import import_external
from freezeframe.models.backbones.frozen_in_time import import_checkpoint
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.external import library_of
from freezeframe.models.focus import FEWEST_FRAMES
from freezeframe.models.folder import has_former_token_limit, read_model
from freezeframe.models.hub import Repository
from freezeframe.models.names import find_model
from freezeframe.models.open_clip_config import CONFIG_FILE, WEIGHT_FILES, OpenClipConfig
from freezeframe.models.prompts import exported_text_settings, query_prompt
from freezeframe.models.revisions import is_on_hub, pin_model
from freezeframe.models.settings import ModelSettings, Prompts, Scratch, ScratchText, ScratchVideo
from freezeframe.models.speech import find_speech_model
from freezeframe.models.tensors import read_tensors
from freezeframe.models.tokenizer import USUAL_TOKENS, TextProcessor, Tokenizer, word_tokenizer
from freezeframe.models.weights import LoadedWeights

_CLIP_TOKENIZER = "openai/clip-vit-base-patch32"
_MAX_SCRATCH_TOKENS = 512  # A new text backbone gets no more positions than BERT, unless `model.max_tokens` asks.
_DEFAULT_IMAGE_SIZE = 224


def build_model(
    settings: ModelSettings, seed: int = 0, captions: Iterable[str] = (), mapped: bool = False
) -> ModelBundle:
    """`captions` are read only for the vocabulary and the length of a text backbone that trains from scratch.

    `mapped` is for a caller that uses few of the weights. They then stay in their file, and are read as they are used.
    """
    tokenizer: TextProcessor
    if settings.init:
        weights, tokenizer = _load_whole_model(settings.init, settings)
        if weights.base is None and weights.shared is None:
            weights.base = _base_of(settings)
            weights.inherit(weights.tensors)
    else:
        weights, tokenizer = _combine_backbones(settings, captions)
    if settings.prompts != Prompts() and (weights.shared is None or find_model(expand(str(settings.init)))):
        raise ConfigError(f"{weights.origin} takes no prompts, or keeps those it was saved with. Remove model.prompts.")
    if settings.quick_gelu not in (None, weights.architecture.video.activation == "quick_gelu"):
        warn_once(f"model.quick_gelu is only for open_clip checkpoints, and has no effect on {weights.origin}.")
    video = weights.architecture.video
    if video_backbones[video.family].fixed_frames(video):
        if settings.num_frames not in (None, video.frames):
            warn_once(f"model.num_frames has no effect: {weights.origin} takes {video.frames}.")
    elif settings.num_frames is not None:
        weights.set_frames(settings.num_frames, settings.grow_frames)
    if settings.image_size is not None:
        weights.set_image_size(settings.image_size)
    _add_heads(weights, settings)
    _add_focus(weights, settings.focus)
    _add_query_scoring(weights, settings.query_scoring)
    if (
        weights.architecture.query_scoring
        and "query_scoring" in settings.model_fields_set
        and not settings.query_scoring
    ):
        warn_once(f"{weights.origin} keeps its query scoring. eval.rerank=0 turns that off.")
    if settings.truncate_dim is not None:
        weights.truncate(settings.truncate_dim)
    return weights.build(_fit_tokenizer(tokenizer, weights, settings.max_tokens), seed, mapped)


def load_saved(folder: Path, verify: bool = True) -> ModelBundle:
    """A model folder or a checkpoint just as it was saved, with any LoRA adapters."""
    weights, tokenizer = read_model(folder, _open_base, verify)
    return weights.build(tokenizer)


def _base_of(settings: ModelSettings) -> Base:
    values = settings.model_dump(include=set(Base.model_fields))
    for key in ("init", "tokenizer"):
        if name := values[key]:
            values[key] = pin_model(name) if is_on_hub(name) else str(expand(name).resolve())
    return Base(**values)


def _open_base(base: Base) -> tuple[LoadedWeights, TextProcessor]:
    return _load_whole_model(base.init, ModelSettings(**base.model_dump()))


def _load_whole_model(name: str, settings: ModelSettings) -> tuple[LoadedWeights, TextProcessor]:
    path = expand(name)
    folder = find_model(path)
    if folder is not None:
        weights, tokenizer = read_model(folder, _open_base, accept_edits=settings.accept_edits)
        weights.merge_lora()
        if has_former_token_limit(folder, weights.architecture, tokenizer):
            tokenizer = tokenizer.with_max_tokens(weights.architecture.text.positions)
        return weights, tokenizer
    if path.is_file():
        return _load_checkpoint(path, settings)
    if (path / "config.yaml").is_file():
        newest = max(path.glob("checkpoints/step-*"), default=None)
        alternative = f", or name {newest}" if newest else ""
        raise ModelError(f"The run in {name} has saved no model yet. Resume it{alternative}.")

    if seed := min(path.glob("seed-*/config.yaml"), default=None):
        raise ModelError(f"{name} holds a run for each of several seeds. Name one, such as {seed.parent}.")

    repository = Repository(name)
    has_config = repository.file("config.json") is not None
    video_importers, text_importers = _importers(repository) if has_config else ({}, {})
    is_ours = has_config and repository.model_type in video_importers.keys() & text_importers.keys()
    if not is_ours and repository.file(CONFIG_FILE):
        file = next(filter(None, map(repository.file, WEIGHT_FILES)), None)
        if file is None:
            raise repository.no_weights(WEIGHT_FILES[0])
        return _load_open_clip(name, read_tensors(file), repository, settings)
    if library := library_of(repository, is_ours):
        if settings.tokenizer:
            raise ConfigError(f"{name} has a processor of its own. Set model.tokenizer=null.")
        return import_external(library, repository, settings.prompts)
    if not is_ours:
        raise ModelError(
            f"{name} is a '{repository.model_type}' model, which does not embed both text and pictures or video. "
            "A ViT goes in model.video and a BERT in model.text."
        )
    video = video_importers[repository.model_type].from_pretrained(repository)
    text_half = text_importers[repository.model_type].from_pretrained(repository)
    weights = _joined(name, video, text_half, text_half.embed_dim or settings.embed_dim)
    tokenizer_source = Repository(settings.tokenizer) if settings.tokenizer else repository
    return weights, _pretrained_tokenizer(tokenizer_source, text_half.config).with_settings(
        **_text_settings(repository)
    )


def _text_settings(repository: Repository) -> dict[str, Any]:
    """The `prompt` and `cleaning` of a model in transformers' layout."""
    settings: dict[str, Any] = {"prompt": query_prompt(repository)}
    if repository.file(CONFIG_FILE):  # open_clip trained it, and so on cleaned text.
        settings["cleaning"] = "whitespace"  # Its tokenizer's own files say whether it lower-cases.
    return {**settings, **exported_text_settings(repository)}


def _load_checkpoint(path: Path, settings: ModelSettings) -> tuple[LoadedWeights, Tokenizer]:
    tensors = read_tensors(path)
    if open_clip.has_openai_names(tensors):
        return _load_open_clip(str(path), tensors, Repository(str(path.parent)), settings)
    weights = import_checkpoint(path, tensors)
    text = weights.architecture.text
    usual = "google-bert/bert-base-uncased" if text.pooler else str(ModelSettings().text)
    if settings.tokenizer:
        return weights, _pretrained_tokenizer(Repository(settings.tokenizer), text)
    return weights, _usual_tokenizer(usual, weights)


def _usual_tokenizer(name: str, weights: LoadedWeights) -> Tokenizer:
    """For a checkpoint that names none. Only the size of its vocabulary shows whether this is the one."""
    config = weights.architecture.text
    tokenizer = _pretrained_tokenizer(Repository(name), config)
    if tokenizer.vocabulary != config.vocabulary:
        raise ModelError(
            f"{weights.origin} knows {config.vocabulary} tokens, so its tokenizer is not the usual one, {name}. "
            "Set model.tokenizer to the one that it was trained with."
        )
    return tokenizer


def _load_open_clip(
    origin: str, tensors: Mapping[str, Tensor], beside: Repository, settings: ModelSettings
) -> tuple[LoadedWeights, Tokenizer]:
    """`beside` may hold its config and its tokenizer."""
    if beside.adapter is not None:
        raise ModelError(
            f"{origin} has a peft adapter beside it. Merge that with merge_and_unload, and save the model."
        )
    config = OpenClipConfig(origin, beside.json(CONFIG_FILE, required=False))
    architecture, renamed = open_clip.import_open_clip(origin, tensors, config, settings.quick_gelu)
    weights = LoadedWeights(origin, architecture, renamed, ["logit_bias"])
    # CLIP4Clip's temporal embedding has 77 rows, of which training reached only as many as it had frames.
    weights.set_frames(settings.num_frames or architecture.video.frames, settings.grow_frames)
    if settings.tokenizer:
        tokenizer = _pretrained_tokenizer(Repository(settings.tokenizer), architecture.text)
    elif beside.file("tokenizer.json"):
        tokenizer = _pretrained_tokenizer(beside, architecture.text)
    elif name := config.text.get("hf_tokenizer_name"):
        tokenizer = _pretrained_tokenizer(Repository(name), architecture.text)
    else:
        tokenizer = _usual_tokenizer(_CLIP_TOKENIZER, weights)
    # We pool a text's last token. open_clip pools the one that has `eos_id`, or else the highest id.
    pooled = config.text.get("eos_id") if config.text.get("pool_type") == "eos" else tokenizer.vocabulary - 1
    if tokenizer.encode("a")[-1] != pooled:
        raise ModelError(
            f"{origin} pools the token {pooled}, with which its tokenizer does not end a text. "
            "Set model.tokenizer to one that does."
        )
    return weights, tokenizer.with_settings(cleaning=config.cleaning)


def _importers(repository: Repository) -> tuple[dict[str, Any], dict[str, Any]]:
    """The video and the text backbones, by the model types that they import. Plugins load only if they are needed."""
    for with_plugins in (False, True):
        video = {name: kind for kind in video_backbones.entries(with_plugins).values() for name in kind.model_types}
        text = {name: kind for kind in text_backbones.entries(with_plugins).values() for name in kind.model_types}
        if repository.model_type in video or repository.model_type in text:
            break
    return video, text


def require_no_backbone_names(settings: ModelSettings) -> None:
    """A registered name in the place of weights would be looked for on the hub."""
    for modality, registry in (("video", video_backbones), ("text", text_backbones)):
        name = getattr(settings, modality)
        if isinstance(name, str) and name in registry.entries() and not expand(name).exists():
            raise ConfigError(f"model.{modality} names pretrained weights. Set model.{modality}.backbone={name}.")


def _combine_backbones(settings: ModelSettings, captions: Iterable[str]) -> tuple[LoadedWeights, Tokenizer]:
    require_no_backbone_names(settings)
    if isinstance(settings.video, str):
        video = _import_backbone("video", Repository(settings.video))
    else:
        video = _new_video_backbone(settings.video, settings.image_size or _DEFAULT_IMAGE_SIZE)
    if isinstance(settings.text, str):
        repository = Repository(settings.text)
        text = _import_backbone("text", repository)
        tokenizer_source = Repository(settings.tokenizer) if settings.tokenizer else repository
        tokenizer = _pretrained_tokenizer(tokenizer_source, text.config)
    else:
        text, tokenizer = _new_text_backbone(settings.text, settings, captions)
    weights = _joined("the model", video, text, settings.embed_dim)
    weights.may_be_new.append("logit_")
    for modality, section in (("video", settings.video), ("text", settings.text)):
        if isinstance(section, Scratch):
            weights.from_scratch[modality] = section
    return weights, tokenizer


def _import_backbone(modality: str, repository: Repository) -> Pretrained:
    video_importers, text_importers = _importers(repository)
    own, other = (video_importers, text_importers) if modality == "video" else (text_importers, video_importers)
    usable = [model_type for model_type in own if model_type not in other]
    if repository.model_type not in usable:
        raise ModelError(
            f"model.{modality}: {repository.name} is a '{repository.model_type}' model. Use one of these: "
            f"{', '.join(usable)}. A SigLIP or CLIP model goes in model.init."
        )
    return own[repository.model_type].from_pretrained(repository)


def _scratch_sizes(settings: Scratch) -> Mapping[str, Any]:
    return {
        "width": settings.width,
        "depth": settings.depth,
        "heads": settings.head_count,
        "hidden": 4 * settings.width,
        "options": settings.options,
    }


def _new_video_backbone(settings: ScratchVideo, size: int) -> Pretrained:
    sizes = _scratch_sizes(settings)
    config = VideoConfig(family=settings.backbone, patch=settings.patch, size=size, frames=DEFAULT_FRAMES, **sizes)
    video_backbones[settings.backbone].resize({}, config, size)  # This refuses a size that the backbone cannot take.
    return Pretrained(config, {}, new=("video.",), preprocess=PreprocessConfig.frozen_in_time(size))


def _new_text_backbone(
    settings: ScratchText, model: ModelSettings, captions: Iterable[str]
) -> tuple[Pretrained, Tokenizer]:
    always_pad = text_backbones[settings.backbone].always_pad
    fits_captions = not (model.max_tokens or always_pad)
    if model.tokenizer:
        file, pad_id = Repository(model.tokenizer).tokenizer()
        definition = Tokenizer(file, pad_id, USUAL_TOKENS).definition
    else:
        captions = list(captions) if fits_captions else captions  # They are read twice.
        definition, pad_id = word_tokenizer(captions), 0
    length = model.max_tokens or USUAL_TOKENS
    if fits_captions:
        length = Tokenizer(definition, pad_id, _MAX_SCRATCH_TOKENS).static_length_for(captions)
    tokenizer = Tokenizer(definition, pad_id, length, always_pad)
    sizes = _scratch_sizes(settings)
    config = TextConfig(family=settings.backbone, vocabulary=tokenizer.vocabulary, positions=length, **sizes)
    return Pretrained(config, {}, new=("text.",)), tokenizer


def _joined(origin: str, video: Pretrained, text: Pretrained, embed_dim: int) -> LoadedWeights:
    assert video.preprocess is not None
    architecture = Architecture(text=text.config, video=video.config, preprocess=video.preprocess, embed_dim=embed_dim)
    return LoadedWeights(origin, architecture, {**video.weights, **text.weights}, [*video.new, *text.new])


def _add_heads(weights: LoadedWeights, settings: ModelSettings) -> None:
    """Adds the heads that the settings ask for and the model lacks. One that it has must be the same."""
    before = weights.architecture
    layers = before.video.temporal_layers
    if settings.temporal_layers not in (None, layers):
        if layers:
            raise ConfigError(
                f"model.temporal_layers={settings.temporal_layers}, but {weights.origin} was trained with {layers}."
            )
        weights.update_video(temporal_layers=settings.temporal_layers)
        weights.may_be_new.append("video.temporal.")
    if settings.heads and not before.heads:
        weights.update(heads=True, head_bias=settings.head_bias)
        weights.may_be_new.append(".adapter.")
    if settings.audio is not None:
        audio, weights.speech_files = find_speech_model(settings.audio)
        if before.audio is None:
            weights.update(audio=audio)
            weights.may_be_new.append(".fusion.")
        elif before.audio != audio:
            raise ConfigError(f"{weights.origin} was trained on other audio features. Remove model.audio.")
    if settings.reranker is not None:
        if before.reranker is None:
            weights.update(reranker=settings.reranker)
            weights.may_be_new.append("reranker.")
        elif before.reranker != settings.reranker:
            raise ConfigError(f"{weights.origin} was trained with another reranker. Remove model.reranker.")


def _add_focus(weights: LoadedWeights, setting: bool | str) -> None:
    video = weights.architecture.video
    if video.focus and video.temporal_layers:
        raise ConfigError(f"{weights.origin} has focus, which weighs its frames itself. Remove model.temporal_layers.")
    if video.focus or not setting:
        return
    if video_backbones[video.family].can_focus and not video.temporal_layers and video.frames >= FEWEST_FRAMES:
        weights.update_video(focus=True)
        weights.may_be_new.append("frame_weights.")
        weights.added.add("focus")
    elif setting != "auto":
        raise ConfigError(
            f"model.focus needs a SigLIP model, {FEWEST_FRAMES} frames or more, and no model.temporal_layers."
        )


def _add_query_scoring(weights: LoadedWeights, setting: bool | str) -> None:
    architecture = weights.architecture
    if architecture.query_scoring and architecture.reranker:
        weights.update(query_scoring=False)  # A new reranker takes its place.
    if architecture.query_scoring or not setting:
        return
    if video_backbones[architecture.video.family].per_frame and not architecture.reranker:
        weights.update(query_scoring=True)
        weights.added.add("query_scoring")
    elif setting != "auto":
        raise ConfigError("model.query_scoring needs a per-frame model such as SigLIP or CLIP, and no model.reranker.")


def _pretrained_tokenizer(repository: Repository, config: TextConfig) -> Tokenizer:
    file, pad_id = repository.tokenizer()
    return Tokenizer(file, pad_id, config.positions, text_backbones[config.family].always_pad)


def _fit_tokenizer(tokenizer: TextProcessor, weights: LoadedWeights, max_tokens: int | None) -> TextProcessor:
    config = weights.architecture.text
    if not isinstance(tokenizer, Tokenizer):
        if max_tokens:
            raise ConfigError(f"The processor of {weights.origin} cuts its captions. Set model.max_tokens=null.")
        return tokenizer
    if tokenizer.vocabulary > config.vocabulary:
        raise ModelError(
            f"{weights.origin} knows {config.vocabulary} tokens, but the tokenizer has {tokenizer.vocabulary}. "
            "Set model.tokenizer to the one that it was trained with."
        )
    if max_tokens is None or max_tokens == tokenizer.max_tokens:
        return tokenizer
    if tokenizer.always_pad:
        raise ConfigError(f"This model needs its text padded to {config.positions} tokens. Set model.max_tokens=null.")
    if max_tokens > config.positions:
        raise ConfigError(f"model.max_tokens={max_tokens}, but the text backbone has {config.positions} positions.")
    return tokenizer.with_settings(max_tokens=max_tokens)
