"""From the `model` section of a config to a model."""

from __future__ import annotations

from typing import Any, Iterable

from torch import Tensor

from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.core.paths import expand
from freezeframe.models import resizing
from freezeframe.models.architecture import Architecture, Pixels, TextSpec, VideoSpec
from freezeframe.models.assembly import Draft, assemble
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.folder import read_model
from freezeframe.models.formats.locating import find_model
from freezeframe.models.formats.original import import_checkpoint
from freezeframe.models.formats.pretrained import DEFAULT_FRAMES, import_image_text, import_text, import_vit
from freezeframe.models.formats.repository import Repository
from freezeframe.models.settings import ModelSettings, Scratch
from freezeframe.models.speech import find_speech_model
from freezeframe.models.tokenizer import Tokenizer, word_tokenizer

_DEFAULT_TOKENS = 64
_DEFAULT_SIZE = 224


def build_model(settings: ModelSettings, seed: int = 0, captions: Iterable[str] = ()) -> Model:
    """`captions` are read only for the vocabulary of a new text tower."""
    draft, tokenizer = _whole(settings.init, settings) if settings.init else _from_towers(settings, captions)
    if settings.num_frames is not None:
        resizing.set_frames(draft, settings.num_frames, settings.grow_frames)
    if settings.image_size is not None:
        resizing.set_size(draft, settings.image_size)
    if settings.temporal_layers is not None:
        resizing.set_temporal_layers(draft, settings.temporal_layers)
    _add_heads(draft, settings)
    tokenizer = _fitted(tokenizer, draft, settings.max_tokens)
    network, new = assemble(draft, seed)
    return Model(network, tokenizer, new, tuple(draft.speech_files), draft.bank)


def _add_heads(draft: Draft, settings: ModelSettings) -> None:
    if (settings.heads or settings.audio) and draft.architecture.video.family == "space-time":
        raise ConfigError("model.heads and model.audio are for SigLIP and CLIP. Set model.init to one of those.")
    if settings.heads and not draft.architecture.heads:
        draft.may_be_new.append(".adapter.")
        draft.architecture = draft.architecture.model_copy(update={"heads": True})
    if settings.audio is not None:
        sound, draft.speech_files = find_speech_model(settings.audio)
        if draft.architecture.sound is None:
            draft.may_be_new.append(".fusion.")
        elif draft.architecture.sound != sound:
            raise ConfigError(f"{draft.origin} was trained on other audio features. Remove model.audio.")
        draft.architecture = draft.architecture.model_copy(update={"sound": sound})
    if settings.reranker is not None:
        if draft.architecture.reranker is None:
            draft.may_be_new.append("reranker.")
        elif draft.architecture.reranker != settings.reranker:
            raise ConfigError(f"{draft.origin} was trained with another reranker. Remove model.reranker.")
        draft.architecture = draft.architecture.model_copy(update={"reranker": settings.reranker})


def _whole(name: str, settings: ModelSettings) -> tuple[Draft, Tokenizer]:
    path = expand(name)
    folder = find_model(path)
    if folder is not None:
        return read_model(folder)
    if path.is_file():
        draft = import_checkpoint(path)
        usual = "google-bert/bert-base-uncased" if draft.architecture.text.pooler else ModelSettings().text
        return draft, _tokenizer(Repository(settings.tokenizer or str(usual)), draft.architecture.text)
    if (path / "config.yaml").is_file():
        other = "".join(f", or name {newest}" for newest in sorted(path.glob("checkpoints/step-*"))[-1:])
        raise ModelError(f"The run in {name} has saved no model yet. Resume it{other}.")
    source = Repository(name)
    draft = import_image_text(source)
    return draft, _tokenizer(Repository(settings.tokenizer) if settings.tokenizer else source, draft.architecture.text)


def _tokenizer(source: Repository, spec: TextSpec) -> Tokenizer:
    length = min(spec.positions, _DEFAULT_TOKENS) if spec.family == "bert" else spec.positions
    return Tokenizer(*source.tokenizer(), length, always_pad=spec.family == "siglip")


def _fitted(tokenizer: Tokenizer, draft: Draft, max_tokens: int | None) -> Tokenizer:
    spec = draft.architecture.text
    if tokenizer.vocabulary > spec.vocabulary:
        raise ModelError(
            f"{draft.origin} knows {spec.vocabulary} tokens, but the tokenizer has {tokenizer.vocabulary}. "
            "Set model.tokenizer to the one that it was trained with."
        )
    if max_tokens is None or max_tokens == tokenizer.max_tokens:
        return tokenizer
    if tokenizer.always_pad:
        raise ConfigError(f"SigLIP needs its text padded to {spec.positions} tokens. Remove model.max_tokens.")
    if max_tokens > spec.positions:
        raise ConfigError(f"model.max_tokens={max_tokens}, but the text tower has {spec.positions} positions.")
    return Tokenizer(tokenizer.definition, tokenizer.pad_id, max_tokens)


def _stack(sizes: Scratch) -> dict[str, Any]:
    return {"width": sizes.width, "depth": sizes.depth, "heads": sizes.head_count, "hidden": 4 * sizes.width}


def _from_towers(settings: ModelSettings, captions: Iterable[str]) -> tuple[Draft, Tokenizer]:
    weights: dict[str, Tensor] = {}
    may_be_new = ["logit_", "head.projection", ".time_", "temporal_table"]
    # With a zero temporal table, a new tower sees a picture exactly as its ViT did.
    table_std = {"video.embed.temporal_table": 0.0}
    if isinstance(settings.video, str):
        video, pixels, weights = import_vit(Repository(settings.video))
    else:
        size, patch = settings.image_size or _DEFAULT_SIZE, settings.video.patch
        if size % patch:
            raise ConfigError(f"model.image_size={size} is not a multiple of the patch size, {patch}.")
        video = VideoSpec(family="space-time", patch=patch, size=size, frames=DEFAULT_FRAMES, **_stack(settings.video))
        pixels = Pixels.frozen_in_time(size)
        may_be_new.append("video.")
        table_std = {"video": settings.video.position_std}
    if isinstance(settings.text, str):
        source = Repository(settings.text)
        text, text_weights = import_text(source)
        tokenizer = _tokenizer(Repository(settings.tokenizer) if settings.tokenizer else source, text)
        weights.update(text_weights)
    else:
        words = Repository(settings.tokenizer).tokenizer() if settings.tokenizer else (word_tokenizer(captions), 0)
        tokenizer = Tokenizer(*words, settings.max_tokens or _DEFAULT_TOKENS)
        text = TextSpec(
            family="bert",
            vocabulary=tokenizer.vocabulary,
            positions=tokenizer.max_tokens,
            **_stack(settings.text),
        )
        may_be_new.append("text.")
        table_std.update({"text": settings.text.position_std, "text.embed.words": settings.text.word_std})
    architecture = Architecture(text=text, video=video, pixels=pixels, embed_dim=settings.embed_dim)
    gain = 1.0 if isinstance(settings.video, str) else settings.video.attention_gain
    return Draft("the model", architecture, weights, may_be_new, table_std, gain), tokenizer
