"""The `train`, `preprocess` and `log` sections of a config, and the sections that a run needs, together."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from freezeframe.backends.settings import Feature, MachineSettings
from freezeframe.core.settings import Settings, a_name, a_path
from freezeframe.datasets.settings import DataSettings, MixupSettings
from freezeframe.inference.settings import EvalSettings, WindowSettings
from freezeframe.models.settings import LossSettings, ModelSettings

_UNTIL_DECIDED = {"batch_size": 64, "epochs": 50, "lr": 5e-5, "centre_heads": 0.8}
_MOST_SEEDS = 100


class CurriculumPhase(Settings):
    frames: PositiveInt
    share: float = Field(gt=0, lt=1)


class TrainSettings(Settings):
    batch_size: PositiveInt = 8
    """The micro-batch size: the pairs that are each other's in-batch negatives. It may be
    [`auto`](training.md#automatic-settings)."""
    accumulation: PositiveInt = 1
    """Gradient accumulation: micro-batches averaged into one step. Only `cache_embeddings` makes them negatives."""
    cache_embeddings: bool = False
    """GradCache: all of a step's pairs are negatives, in the memory of one micro-batch, at the cost of a second
    forward pass; on IPUs, of a second whole pass."""
    recompute: bool = False
    """Activation (gradient) checkpointing: keep only each block's input, and run it again in the backward pass."""
    frozen_batch: PositiveInt = 32
    """Samples that a wholly frozen backbone encodes at once, without gradients. On IPUs it takes the micro-batch."""
    frozen_cache_gb: float = Field(2.0, ge=0, le=100_000)
    """On a CPU, each process's memory for [the output of frozen blocks](scaling.md#keeping-frozen-blocks-output), so
    that an input which comes again skips them."""
    fsdp: bool = False
    """[Fully sharded data parallelism](scaling.md#fsdp): under torchrun, each process holds only its part of the
    backbones' weights, gradients and optimizer state."""
    compile: bool = False
    """Pass the model through `torch.compile`."""
    lr: float = Field(3e-5, ge=0)
    """AdamW's peak learning rate for pretrained weights. With [`auto`](training.md#automatic-settings),
    cross-validation on stored features chooses it."""
    lr_new: float | None = Field(None, ge=0)
    """The peak learning rate for new weights, the temperature and the loss's own parameters. Default: `lr`."""
    weight_decay: float = Field(0.05, ge=0)
    """Not applied to norms, biases, class tokens, position embeddings or the temperature."""
    betas: tuple[float, float] = (0.9, 0.98)
    """AdamW's decay rates for its two moments."""
    eps: float = Field(1e-6, gt=0)
    """AdamW's epsilon."""
    clip_norm: float | None = Field(1.0, gt=0)
    """Gradient clipping: the largest global norm. `null` turns it off."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "fast"] = "auto"
    """Mixed precision (autocast); weights stay float32. `auto` takes 16 bits where the device and the model gain.
    On CPUs, [`int8` and `fast`](scaling.md#training-in-int8) do less work.
    IPUs follow `ipu.weights` instead."""
    epochs: PositiveInt | None = 10
    """Passes over the videos, each with one of its captions. The schedule spans them; with `null`, it
    spans `max_steps`. It may be [`auto`](training.md#automatic-settings)."""
    max_steps: PositiveInt | None = None
    """Stop after this many weight updates. Raise it and resume to carry on as if never stopped."""
    max_minutes: float | None = Field(None, gt=0)
    """Stop this long after the command began, then validate and save."""
    samples_per_epoch: PositiveInt | None = None
    """Shorten each epoch to a fresh random choice of this many videos."""
    frames: PositiveInt | None = None
    """Frames of each training clip. Default: `model.num_frames`."""
    curriculum: list[CurriculumPhase] = []
    """A temporal curriculum: earlier phases, each with its fraction of the steps: `[{frames: 1, share: 0.6}]`."""
    drop_patches: float = Field(0.0, ge=0, lt=1)
    """Patch dropout: leave out this fraction of patch positions in training, the same in all frames of a clip."""
    mixup: MixupSettings | None = None
    """[Mixup](research.md#mixup): mix each clip with another of its micro-batch; `{}` takes the defaults."""
    warmup_steps: NonNegativeInt = 100
    """Steps of linear warm-up; a tenth of the schedule at most."""
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate schedule: how it falls to zero after warm-up."""
    freeze_video: int | Literal["all"] | None = None
    """Freeze the video backbone's embeddings and this many of its lowest blocks; with `-N`, all but its top N blocks;
    or all but what `model.heads`, `model.temporal_layers` and `model.audio` add."""
    freeze_text: int | Literal["all"] | None = None
    """The same for the text backbone."""
    freeze_token_embedding: bool | None = None
    """Freeze the text backbone's word table. Default: only SigLIP 2's, which has 197 M parameters."""
    centre_heads: float = Field(0.0, ge=0, le=1)
    """Start `model.heads` with this share of the training embeddings' mean direction taken out. `auto` is 0.8,
    unless cross-validation keeps the starting model."""
    mine_negatives: int | None = Field(None, ge=2, le=64)
    """[Hard-negative mining](training.md#hard-negatives): fill batches with groups of this many similar clips."""
    validate_every: PositiveInt = 1
    """Epochs between validations. The last step is always validated."""
    validate_first: bool = False
    """Also validate before training, so that the best model is never worse than the start."""
    zero_shot: bool = True
    """Score `model.init` first, so that the run can [say whether it helped](training.md#did-it-help)."""
    monitor: str = "t2v/GeoMean"
    """The validation metric that chooses the best model, such as `t2v/R1` or `v2t/MeanR`."""
    patience: PositiveInt | None = None
    """Early stopping: stop after this many validations in a row without a better score."""
    bank_size: NonNegativeInt = 8192
    """Training captions to embed as the model's query bank for QB-Norm; never more than the run trained on."""
    checkpoint_every: PositiveInt = 1000
    """Steps between checkpoints. One is also written at each validation, and on Ctrl-C or SIGTERM."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest to keep."""
    save: Literal["whole", "trained"] = "whole"
    """`trained` keeps [only what the run trained](models.md#a-model-that-holds-only-what-was-trained), and takes the
    rest from `model.init` whenever it is loaded."""
    self_check: bool = True
    """On IPUs and GPUs, [compare the first step with the CPU's](doctor.md#a-run-checks-itself), and stop if it
    differs."""

    _auto: frozenset[str] = frozenset()

    @property
    def auto(self) -> frozenset[str]:
        """The settings that were given as `auto`. They hold `_UNTIL_DECIDED` until a run has seen its data."""
        return self._auto

    @model_validator(mode="wrap")
    @classmethod
    def _noting_auto(cls, values: Any, handler: Any) -> Any:
        if not isinstance(values, dict):
            return handler(values)
        auto = {key: value for key, value in _UNTIL_DECIDED.items() if values.get(key) == "auto"}
        settings = handler({**values, **auto})
        settings._auto = frozenset(auto)
        return settings

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError("each must be at least 0 and below 1")
        return betas

    @field_validator("curriculum")
    @classmethod
    def _leaves_room(cls, phases: list[CurriculumPhase]) -> list[CurriculumPhase]:
        if sum(phase.share for phase in phases) >= 1:
            raise ValueError("the shares must add up to less than 1, to leave steps for train.frames")
        return phases

    @field_validator("monitor")
    @classmethod
    def _is_a_metric(cls, monitor: str) -> str:
        metrics = ("R1", "R5", "R10", "R50", "MedR", "MeanR", "GeoMean", "MRR", "nDCG@10")
        if monitor not in [f"{direction}/{metric}" for direction in ("t2v", "v2t") for metric in metrics]:
            raise ValueError(f"write t2v/ or v2t/ and then one of {', '.join(metrics)}")
        return monitor


class PreprocessSettings(Settings):
    extractors: dict[str, dict[str, Any]] = {}
    """Names, or names with their [settings](stores.md#extractors). Default: `frames`; or, with
    `train.freeze_video=all`, the features that the model trains on."""

    @field_validator("extractors", mode="before")
    @classmethod
    def _with_all_options(cls, value: Any) -> Any:
        from freezeframe.preprocess.extractors import extractor_options  # It imports torch, which `check` does without.

        if isinstance(value, (str, list, tuple)):
            value = dict.fromkeys(map(str, [value] if isinstance(value, str) else value))
        if not isinstance(value, dict):
            return value or {}
        return {name: extractor_options(name, options).model_dump(mode="json") for name, options in value.items()}


class LogSettings(Settings):
    every: PositiveInt = 10
    """Steps averaged into each row of `metrics.jsonl`."""
    tensorboard: bool = False
    """Also write TensorBoard events, into `tensorboard/` in the run folder."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""

    _named = field_validator("wandb")(a_name)


class TrainConfig(MachineSettings):
    output: str = "runs/run"
    """The run folder, which may be a [URL](remote.md#a-run-in-a-bucket). Default: `runs/` and the config's name."""
    imports: list[str] = []
    """Python files or modules to [import](extending.md#loading-your-code) first, for what they register."""
    seed: NonNegativeInt = 0
    """Decides new weights, order, augmentation and dropout. `data.split_seed` decides the hold-out. A list
    makes [a run for each](training.md#several-seeds)."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    preprocess: PreprocessSettings = PreprocessSettings()
    log: LogSettings = LogSettings()

    _not_empty = field_validator("output")(a_path)
    _seeds: tuple[int, ...] = ()

    @property
    def seeds(self) -> tuple[int, ...]:
        """Those of a list, of which `seed` is the first. It is empty if `seed` was one number."""
        return self._seeds

    @model_validator(mode="wrap")
    @classmethod
    def _noting_seeds(cls, values: Any, handler: Any) -> Any:
        given = values.get("seed") if isinstance(values, dict) else None
        if isinstance(given, str) and "," in given:
            raise ValueError(f"write a list of seeds in brackets, as seed=[{given}]")
        if not isinstance(given, (list, tuple)):
            return handler(values)
        if not 1 <= len(given) <= _MOST_SEEDS:
            raise ValueError(f"seed takes 1 to {_MOST_SEEDS} numbers")
        config, *others = (handler({**values, "seed": seed}) for seed in given)
        config._seeds = tuple(dict.fromkeys(one.seed for one in (config, *others)))
        return config

    def features(self, uses_store: bool = True) -> list[Feature]:
        """What training asks of a back end."""
        asked = {
            Feature.AUDIO: self.model.audio is not None,
            Feature.RERANKER: self.model.reranker is not None or self.model.query_scoring is True,
            Feature.FOCUS: self.model.focus is True,
            Feature.STORED_FEATURES: uses_store and self.data.store is not None and self.train.freeze_video == "all",
            Feature.FSDP: self.train.fsdp,
            Feature.COMPILE: self.train.compile,
            Feature.RECOMPUTE: self.train.recompute,
            Feature.AUTOCAST: self.train.precision not in ("auto", "fast"),
        }
        return [feature for feature, is_asked in asked.items() if is_asked]

    @property
    def split_seed(self) -> int:
        return self.data.split_seed or 0

    @property
    def windows(self) -> WindowSettings:
        """Those in which a moment benchmark is scored."""
        return WindowSettings()
