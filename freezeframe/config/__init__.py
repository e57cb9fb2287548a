"""A whole config: every section together, with the checks that no one section can make."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping

from pydantic import model_validator

from freezeframe.backends.settings import IPU_CAPABILITIES, require_full_pipeline
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError
from freezeframe.core.paths import expand
from freezeframe.core.remote import objects
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import Source, SourceOptions
from freezeframe.models.names import find_model, require_model
from freezeframe.runs.settings import TrainConfig, TrainSettings
from freezeframe.search.manifest import IndexSettings


def _keys_in(section: str, names: Iterable[str]) -> list[str]:
    return [f"{section}.{name}" for name in names]


_MODEL = ["backend", "threads", "tf32", "products", "ipu", "seed", "model"]
_EMBEDDING = _keys_in("eval", ["frames", "sizes", "batch_size", "precision", "runtime"])
_WINDOWS = ["index.window", "index.stride"]
_DECODING = _keys_in("data", ["reader", "deadline", "workers"])
_BAD_CLIPS = _keys_in("data", ["strict", "max_skipped"])
_DATASET = _keys_in("data", [*SourceOptions.model_fields, "split_seed"])
_SCHEDULE = {
    *("epochs", "max_steps", "max_minutes", "samples_per_epoch", "curriculum", "warmup_steps", "decay", "monitor"),
    *("validate_every", "validate_first", "patience", "bank_size", "checkpoint_every", "keep_checkpoints"),
    *("zero_shot", "frozen_cache_gb"),
}
_TRAINING_STEP = ["loss", *_keys_in("train", TrainSettings.model_fields.keys() - _SCHEDULE)]

# The keys and whole sections that each command reads.
READ_BY = {
    "train": [*TrainConfig.model_fields, *_WINDOWS],
    "eval": [*_MODEL, "eval", *_WINDOWS, *_DATASET, *_DECODING, *_BAD_CLIPS],
    "load": [*_MODEL, *_EMBEDDING, "eval.offsets", *_DECODING],
    "export": ["seed", "model"],
    "index": [*_MODEL, "index", *_EMBEDDING, *_DATASET, *_DECODING, *_BAD_CLIPS],
    "embed": [*_MODEL, *_WINDOWS, *_EMBEDDING, "eval.offsets", *_DATASET, *_DECODING, *_BAD_CLIPS],
    "check": [*_DATASET, *_DECODING, "data.strict"],
    "preprocess": [
        *(*_MODEL, "preprocess", *_EMBEDDING, "eval.offsets", *_DATASET, *_DECODING, *_BAD_CLIPS),
        *("data.train", "data.val", "data.test", "data.uncaptioned", "data.captions_per_clip"),
        *("train.freeze_video", "train.freeze_text"),
    ],
    "bench": [*_MODEL, *_TRAINING_STEP, *_EMBEDDING, "data", "preprocess"],
    "plan": [*_MODEL, *_TRAINING_STEP, "data"],
}
# A command that takes a MODEL refuses these, because they would seem to choose another model or other data.
_FOR_TRAINING_ONLY = [
    *("train", "loss", "log", "output", "preprocess"),
    *_keys_in("data", ["train", "val", "test", "uncaptioned", "holdout", "store"]),
    *_keys_in("model", ["init", "video", "text", "embed_dim", "reranker", "lora"]),
]


class RunConfig(TrainConfig):
    index: IndexSettings = IndexSettings()

    @property
    def windows(self) -> IndexSettings:
        return self.index

    @model_validator(mode="after")
    def _sections_agree(self) -> RunConfig:
        train = self.train
        if train.epochs is None and train.max_steps is None:
            raise ValueError("set train.epochs or train.max_steps, or the run would never end")
        if train.batch_size < 2 and not (train.cache_embeddings and train.accumulation > 1):
            raise ValueError("train.batch_size must be 2 or more: a batch of one gives the loss no negatives")
        if self.eval.bank and not self.eval.uses_bank:
            raise ValueError("eval.bank has no effect without eval.rescore=bank")
        if self.eval.uses_bank and not (train.bank_size or self.eval.bank):
            raise ValueError("eval.rescore=bank needs a train.bank_size above 0, or eval.bank")
        if self.eval.rerank and self.eval.rescore in ("dual-softmax", "centred-bank"):
            raise ValueError(f"eval.rerank adds to cosines, which eval.rescore={self.eval.rescore} changes. Choose one")
        if self.backend == "cpu" and "fp16" in (train.precision, self.eval.precision):
            raise ValueError("fp16 needs a GPU; with backend=cpu use bf16, fp32 or auto")
        if train.precision == "int8" and (train.compile or train.fsdp):
            raise ValueError("train.precision=int8 has its own kernels: unset train.compile and train.fsdp")
        if self.backend.startswith("ipu"):
            IPU_CAPABILITIES.require(self.features(uses_store=False))
            if self.eval.precision not in ("auto", "fp32"):
                raise ValueError("IPUs take their precision from ipu.weights, not eval.precision")
            if self.ipu and "train" in self.model_fields_set:
                require_full_pipeline(self.ipu, train.accumulation)
        if self.ipu and self.ipu.compile_only and self.backend not in ("auto", "ipu"):
            raise ValueError(f"ipu.compile_only compiles for hardware, so it needs backend=ipu, not {self.backend}")
        return self

    @model_validator(mode="after")
    def _mixup_can_work(self) -> RunConfig:
        train, mixup = self.train, self.train.mixup
        if mixup is None:
            return self
        if train.batch_size < 2:
            raise ValueError("train.mixup takes partners from the micro-batch, so train.batch_size must be 2 or more")
        if self.loss.queue:
            raise ValueError(
                "loss.queue (the memory bank) keeps one video for each entry, but train.mixup mixes two. Choose one"
            )
        # A saved model may have an audio encoder of its own, which shows only when it is loaded.
        if mixup.modality != "video" and not (self.model.audio or find_model(expand(self.model.init or "-"))):
            raise ValueError(f"train.mixup.modality={mixup.modality} needs an audio encoder. Set model.audio={{}}")
        extractors = self.preprocess.extractors
        stores_frames = "frames" in extractors if extractors else train.freeze_video != "all"
        if mixup.mixes_pixels and self.data.store and not stores_frames:
            raise ValueError(
                "train.mixup.domain=data mixes pixels, but data.store will hold only features. Set domain=embedding, "
                "or add frames to preprocess.extractors"
            )
        return self


def require_data(config: RunConfig) -> None:
    """Checks that each dataset exists, before anything slow is imported or loaded."""
    objects.forget()
    data = config.data
    for source in filter(None, (*data.train, data.val, data.test)):
        kind_of(data.complete(source))
    if config.eval.bank is not None:
        kind_of(Source(path=config.eval.bank))


def require_models(config: RunConfig) -> None:
    model = config.model
    names = [model.init] if model.init else [model.video, model.text]
    teacher = config.loss.distill and config.loss.distill.teacher
    names += [teacher] if teacher and not expand(teacher).exists() else []  # It may be a folder of embeddings.
    for name in (*names, model.tokenizer, model.audio and model.audio.model):
        if isinstance(name, str):
            require_model(name)


def warn_unread(command: str, config: RunConfig, overrides: Iterable[tuple[str, Any]]) -> None:
    """Warns of overrides that `command` ignores. A config file is not checked, because it serves several commands."""
    given = sorted(set(dotted_keys(overrides)))
    for setting in _FOR_TRAINING_ONLY:
        if command in ("eval", "load", "export", "index", "embed") and any(_is_under(key, [setting]) for key in given):
            raise ConfigError(f"'{setting}' is for training only. Embedding reads the eval, model and data settings.")
    if command != "train" and "seed" in given and len(config.seeds) > 1:
        raise ConfigError(f"Only train takes several seeds. Give {command} one.")
    unread = [key for key in given if not _is_under(key, ["imports", *READ_BY[command]])]
    if unread:
        logger.warning(f"{command} does not read {' or '.join(unread)}.")
    needs = {
        "loss.min_temperature": (config.loss.learn_temperature, "loss.learn_temperature=true"),
        "eval.rescore_temperature": (config.eval.rescore != "none", "eval.rescore"),
        "preprocess": (command != "train" or config.data.store is not None, "data.store"),
    }
    for key in given:
        for setting, (is_met, condition) in needs.items():
            if not is_met and key not in unread and _is_under(key, [setting]):
                logger.warning(f"{command} does not read {key} without {condition}.")


def dotted_keys(settings: Iterable[tuple[str, Any]], prefix: str = "") -> Iterator[str]:
    """The full key of each setting, from pairs of a key and a value that may be a nested section."""
    for key, value in settings:
        if isinstance(value, Mapping) and value:
            yield from dotted_keys(value.items(), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
