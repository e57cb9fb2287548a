"""What a config trains: its model, its loss and their shapes. `train`, `bench` and `plan` all set up through here."""

from __future__ import annotations

import math
from dataclasses import dataclass

from freezeframe.backends.base import SampleShape
from freezeframe.backends.settings import IPU_CAPABILITIES, Feature
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue, texts_of
from freezeframe.datasets.opening import open_first
from freezeframe.datasets.settings import Source
from freezeframe.datasets.splits import open_data_sets
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.objective import Objective
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.freezing import choose_trained_weights
from freezeframe.training.schedule import BatchLayout


@dataclass(frozen=True)
class Task:
    """A model with its loss, and the size of its samples and batches."""

    config: TrainConfig
    model: ModelBundle
    objective: Objective
    shape: SampleShape
    layout: BatchLayout

    @property
    def negatives(self) -> int:
        """How many the loss sees for each query, beside any from a `negative` column."""
        return self.layout.samples_per_loss - 1 + self.config.loss.queue

    @property
    def most_frames(self) -> int:
        """Of a sample, in any phase of the curriculum."""
        return max([self.shape.frames, *(phase.frames for phase in self.config.train.curriculum)])

    def describe_model(self) -> str:
        parameters = list(self.model.network.parameters())
        total = sum(parameter.numel() for parameter in parameters) / 1e6
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad) / 1e6
        return f"{self.model.network.video.describe()}, {total:.4g} M parameters, {trained:.4g} M trained"


def build_task(
    config: TrainConfig, layout: BatchLayout, catalogue: Catalogue, model: ModelBundle | None = None
) -> Task:
    """`catalogue` gives the vocabulary of a new text backbone. A resumed run brings its `model`."""
    train, mixup = config.train, config.train.mixup
    if model is None:
        model = build_model(config.model, config.seed, (caption.as_py() for caption in catalogue.captions))
        if config.loss.temperature is not None:
            model.network.logit_scale.data.fill_(-math.log(config.loss.temperature))
    if model.architecture.truncate_dim:
        raise ConfigError("model.truncate_dim is for a trained model. To train for it, set loss.matryoshka.")
    if config.loss.distill is None and not catalogue.is_captioned.all():
        raise ConfigError("Clips without captions can be learned only from a teacher. Set loss.distill.teacher.")
    if train.save == "trained" and not config.model.init:
        raise ConfigError(
            "train.save=trained takes what was not trained from model.init. Set that, or train.save=whole."
        )
    if layout.on_ipus:  # A rehearsal needs a pod's batches too.
        IPU_CAPABILITIES.require([] if model.network.has_static_shapes else [Feature.DYNAMIC_SHAPES])
    model = choose_trained_weights(model, config)
    network = model.network

    # Stored features of a backbone that mixes frames cannot be sampled from.
    frames = model.frames_for(
        None if network.video.mixes_frames and config.data.store else train.frames, "train.frames"
    )
    for phase in train.curriculum:
        model.frames_for(phase.frames, "train.curriculum's frames")
    temporal = (value for name, value in network.video.named_parameters() if name.endswith("temporal_table"))
    if frames > 1 and any(not (value.requires_grad or value.any()) for value in temporal):
        logger.warning(
            "train.freeze_video keeps the temporal embedding at zero, so the model cannot learn frame order."
        )
    if train.drop_patches and network.needs_video_tokens:
        raise ConfigError("The reranker takes whole frames of patches. Set train.drop_patches=0.")
    if train.drop_patches and network.video.focuses:
        raise ConfigError("Focus takes whole frames of patches. Set train.drop_patches=0.")
    if mixup and config.loss.distill:
        raise ConfigError("A teacher has not seen mixed clips. Choose one of train.mixup and loss.distill.")
    if train.drop_patches and not network.video.has_tokens:
        raise ConfigError(f"The backbone '{network.video.family}' has no patch dropout. Set train.drop_patches=0.")
    if mixup and mixup.modality != "video" and not model.architecture.audio:
        raise ConfigError(f"train.mixup.modality={mixup.modality} needs an audio encoder. Set model.audio={{}}.")

    if train.centre_heads and not network.architecture.heads:
        raise ConfigError("train.centre_heads needs model.heads=true.")

    mixes_features = mixup is not None and mixup.domain == "embedding" and mixup.modality != "audio"
    objective = Objective(network, config.loss, train.drop_patches, mixes_features, config.seed)
    has_negatives = catalogue.negatives is not None
    # A compiled program needs one length of text, which must hold the longest caption.
    columns = [catalogue.captions, catalogue.negatives] if layout.on_ipus else []
    tokens = model.tokenizer.static_length_for(text for column in filter(None, columns) for text in texts_of(column))
    shape = SampleShape(frames, model.architecture.video.size, tokens, mixup is not None, has_negatives)
    return Task(config, model, objective, shape, layout)


def synthetic_catalogue(size: int) -> Catalogue:
    return open_first(Source(path="synthetic", size=size), ["train"])[0]


def catalogue_for_shapes(config: TrainConfig) -> Catalogue:
    """The training data, whose hard negatives would double the text batch; or a stand-in, if it is not here."""
    if config.data.train and all(user_path(source.path).exists() for source in config.data.train):
        return open_data_sets(config.data, config.split_seed).whole.train
    return synthetic_catalogue(64)
