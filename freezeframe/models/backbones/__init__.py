"""The base classes of backbones, and their registry. Each built-in model family is one module of this package."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, ClassVar, Iterator, Mapping, NamedTuple, Type, TypeVar

from torch import Tensor, nn

from freezeframe.batch import Features, VideoProcessor
from freezeframe.batch import Text as Text
from freezeframe.core.errors import ModelError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.plugins import Registry, require_name, validate_options
from freezeframe.core.settings import Settings
from freezeframe.models.architecture import Architecture, BackboneConfig, PreprocessConfig, VideoConfig
from freezeframe.models.hub import Repository
from freezeframe.models.layers import Initializer, UsesKernels, freeze_batch_norms, l2_normalize
from freezeframe.models.shared import SharedNetwork
from freezeframe.models.tensors import fingerprint_tensors
from freezeframe.models.tokenizer import TOKENIZER_FILE, TextProcessor, Tokenizer

# `DualEncoder` attaches its heads to a backbone under these names, which saved weights have.
HEAD_NAMES = ("temporal", "adapter", "fusion")
_FAMILIES = [f"{__name__}.{family}" for family in ("frozen_in_time", "bert", "clip", "siglip", "open_clip", "external")]

video_backbones: Registry[type[VideoBackbone]] = Registry("video backbone", "freezeframe.backbones", _FAMILIES)
text_backbones: Registry[type[TextBackbone]] = Registry("text backbone", "freezeframe.backbones", _FAMILIES)


class Pretrained(NamedTuple):
    """A backbone as it was imported from another library's files."""

    config: Any  # A `VideoConfig` or a `TextConfig`.
    weights: dict[str, Tensor]  # By their names in a `DualEncoder`.
    new: tuple[str, ...] = ()  # Parameters with one of these in their name are not in the files, and start afresh.
    embed_dim: int | None = None  # Set if the files have a projection into a joint space.
    preprocess: PreprocessConfig | None = None  # Set for video.


class Backbone(UsesKernels):
    """An encoder from frames or tokens to `Features`. Subclass `VideoBackbone` or `TextBackbone`."""

    config_type: ClassVar[type[Settings]] = Settings  # The class of `self.options`.
    has_tokens: ClassVar[bool] = False  # Whether `forward` takes `with_tokens`, and for video `patch_dropout`.
    model_types: ClassVar[tuple[str, ...]] = ()  # The values of `model_type` in a config.json that it can import.
    has_static_shapes: ClassVar[bool] = True  # Whether its inputs can have one shape, as a compiler needs.

    def __init__(self, architecture: Architecture, config: BackboneConfig) -> None:
        super().__init__()
        self.family = config.family
        self.embed_dim = architecture.embed_dim
        self.options = validate_options(self.config_type, config.options, config.family)

    @classmethod
    def from_pretrained(cls, repository: Repository) -> Pretrained:
        """Imports a Hugging Face model of one of `model_types`."""
        raise NotImplementedError

    @classmethod
    def open_shared(cls, architecture: Architecture, folder: Path) -> SharedNetwork | None:
        """The network that both backbones of the model in `folder` run, if they share one."""
        return None

    def attach(self, shared: SharedNetwork) -> None:
        """Gives it that network, right after the constructor."""

    def init_weights(self, settings: Any, initializer: Initializer) -> None:
        """Runs after the constructor, for a backbone that trains from scratch. `settings` is its config section."""

    def no_weight_decay(self) -> set[str]:
        """The names of parameters that are exempt from weight decay, beside scalars and vectors, which always are."""
        return set()

    def stages(self) -> list[nn.Module]:
        """Its layers in the order that they run: the units of freezing, and of placement on a pipeline of IPUs."""
        stages: list[nn.Module] = []
        for name, child in self.named_children():
            if name not in HEAD_NAMES:
                stages += list(child) if isinstance(child, nn.ModuleList) else [child]
        return stages or [self]

    def parameters_without_heads(self) -> Iterator[nn.Parameter]:
        return (value for name, value in self.named_parameters() if name.partition(".")[0] not in HEAD_NAMES)

    @property
    def is_built_in(self) -> bool:
        """Whether it is made of our own layers, whose operators do not depend on the input's values."""
        return self.has_static_shapes and type(self).__module__ in _FAMILIES

    def is_frozen(self) -> bool:
        """Whether its features stay the same during training."""
        return not any(parameter.requires_grad for parameter in self.parameters_without_heads())

    def train(self, mode: bool = True) -> Any:
        """Frozen batch normalisation keeps its running statistics too."""
        super().train(mode)
        freeze_batch_norms(self, all_of_them=self.is_frozen())
        return self

    def fingerprint(self) -> str:
        """Of all that its features depend on. Stores hold this, so it must never change for the built-in families."""
        if type(self).__module__ not in _FAMILIES:
            own = {name: value for name, value in self.state_dict().items() if name.split(".")[0] not in HEAD_NAMES}
            return fingerprint_text([self.family, self.options.model_dump_json(), fingerprint_tensors(own)])
        weights: dict[str, Any] = dict(self.named_parameters(recurse=False))
        for number, stage in enumerate(self.stages()):
            weights.update(stage.state_dict(prefix=f"{number}."))
        return fingerprint_tensors(weights)

    def _require_shape(self, features: Features, leading: tuple[int, ...], with_tokens: bool) -> None:
        expected = (*leading, self.embed_dim)
        if not isinstance(features, Features):
            raise ModelError(f"The backbone '{self.family}' must return Features, not {type(features).__name__}.")
        if with_tokens and features.tokens is None:
            raise ModelError(f"The backbone '{self.family}' must fill Features.tokens when with_tokens is true.")
        if features.pooled.shape != expected:
            raise ModelError(
                f"The backbone '{self.family}' gave pooled features of shape {tuple(features.pooled.shape)}, "
                f"not {expected}. Their last axis must be model.embed_dim, and only a per_frame backbone returns "
                "a vector for each frame."
            )


class VideoBackbone(Backbone):
    """Its `forward` takes frames (B, T, 3, S, S) with values from 0 to 255, for any T, and returns `Features`."""

    # A per-frame backbone sees each frame alone, and returns (B, T, E) in place of (B, E). Its features can be
    # stored, and heads can follow it.
    per_frame: ClassVar[bool] = False
    mixes_frames = False  # Whether each frame's vector depends on the clip's other frames after all.
    can_focus: ClassVar[bool] = False
    starts_graphs: ClassVar[bool] = False  # Whether it divides itself into graphs. If not, all of it is one.
    focuses = False  # Whether it fills `Features.focused`. `DualEncoder` sets it, if it can.
    processor: VideoProcessor | None = None  # It runs in the loader. Without one, clips are resized and stacked.

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture.video)
        self._side = architecture.video.size
        self.has_fixed_frames = self.fixed_frames(architecture.video) is not None

    def describe(self) -> str:
        return f"{self.family} at {self._side} pixels"

    @classmethod
    def fixed_frames(cls, config: VideoConfig) -> int | None:
        """The number of frames that it takes, if it takes no other."""
        return None

    def features(self, frames: Any, with_tokens: bool = False, patch_dropout: float = 0.0) -> Features:
        """Runs `forward`. The vectors of single frames are L2-normalised, so that each counts equally in a mean."""
        options = {"with_tokens": with_tokens, "patch_dropout": patch_dropout} if self.has_tokens else {}
        features = self(frames, **options)
        self._require_shape(features, tuple(frames.shape[:2]) if self.per_frame else (frames.shape[0],), with_tokens)
        pooled = l2_normalize(features.pooled) if self.per_frame else features.pooled
        focused = None if features.focused is None else l2_normalize(features.focused)
        return Features(pooled, features.tokens if with_tokens else None, focused=focused)

    @classmethod
    def resize(cls, weights: dict[str, Tensor], config: VideoConfig, size: int) -> None:
        """Replaces those of `weights` that depend on the resolution, for frames of `size` and not `config.size`.

        It changes `weights` in place, whose keys begin with `video.`. A new model has none, and only `size` is checked.
        """


class TextBackbone(Backbone):
    """Its `forward` takes `Text`, and returns `Features`."""

    always_pad: ClassVar[bool] = False  # Whether it attends to padding, and so needs captions at their full length.

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, architecture.text)

    @classmethod
    def open_processor(cls, folder: Path, settings: Mapping[str, Any], shared: Any) -> TextProcessor:
        """That of the model in `folder`, from its `TextProcessor.settings`, and any shared network."""
        return Tokenizer((folder / TOKENIZER_FILE).read_text(encoding="utf-8"), **settings)

    def token_embedding(self) -> nn.Parameter | None:
        return None

    def features(self, text: Any, with_tokens: bool = False) -> Features:
        features = self(text, with_tokens=with_tokens) if self.has_tokens else self(text)
        self._require_shape(features, (text.input_ids.shape[0],), with_tokens)
        if with_tokens:
            return Features(features.pooled, features.tokens, text.attention_mask)
        return Features(features.pooled)


BackboneClass = TypeVar("BackboneClass", bound=Type[Backbone])


def register_backbone(name: str) -> Callable[[BackboneClass], BackboneClass]:
    """Registers a class for `model.video.backbone` or `model.text.backbone`. Saved models find it by this name."""
    require_name(name, "register_backbone")

    def register(kind: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, TextBackbone):
            return text_backbones.register(name, kind, TextBackbone)
        return video_backbones.register(name, kind, VideoBackbone)

    return register
