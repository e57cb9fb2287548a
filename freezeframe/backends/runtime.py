"""The base class of runtimes, which run a network for inference, and their registry."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, Callable, ClassVar, ContextManager, NamedTuple, Sequence, Type, TypeVar

import torch
from torch import Tensor

from freezeframe.backends.devices import Device
from freezeframe.batch import (
    Audio,
    Embeddings,
    Features,
    Processed,
    Text,
    TextInputs,
    VideoInputs,
    concatenate,
    map_tensors,
    split,
)
from freezeframe.core.errors import ConfigError
from freezeframe.core.plugins import Registry, require_name
from freezeframe.models.dual_encoder import DualEncoder


class RuntimeOptions(NamedTuple):
    batch_size: int  # The most clips in a call.
    precision: str  # The `eval.precision` setting.
    name: str | None = None  # The `eval.runtime` setting.
    merged_tokens: float = 0.0  # The share of a frame's tokens to merge, which only `fast` asks for.
    matmul_libraries: Sequence[str] | None = None  # The `products` setting.


class Runtime(ABC):
    """Runs a network's backbones, after which torch runs the heads. Inputs are on the host, and may have any size."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)  # Those that it has. `auto` takes the first.

    def __init__(self, network: DualEncoder, options: RuntimeOptions, device: Device) -> None:
        self.network = network.to(device.torch_device)
        self.device = device
        self.options = options
        self.matmul_library = self.name
        self.precision = self.precisions[0] if options.precision == "auto" else options.precision
        if self.precision not in self.precisions:
            known = " or ".join(self.precisions)
            raise ConfigError(f"The runtime '{self.name}' has no {self.precision}. Set eval.precision to {known}.")
        # The batch sizes at which it is efficient. Captions are far cheaper than clips.
        self.clips_per_call = options.batch_size
        self.texts_per_call = 8 * options.batch_size

    @property
    def arithmetic(self) -> str:
        """As a store records it. Runtimes that differ only by rounding have the same."""
        return f"{self.precision} on {self.name}"

    @property
    def sees_frames_alone(self) -> bool:
        """Whether a frame that several clips share needs to be seen only once."""
        return self.network.video.per_frame and not self.network.video.mixes_frames

    @abstractmethod
    def text_features(self, text: Text | Processed, with_tokens: bool) -> Features:
        """What `network.text.features` gives, on the host or on the device."""

    @abstractmethod
    def video_features(self, frames: Tensor | Processed, with_tokens: bool) -> Features:
        """What `network.video.features` gives for uint8 (B, T, 3, S, S), on the host or on the device."""

    def encode_text(self, text: TextInputs, with_tokens: bool = False) -> Embeddings:
        """On the host. `with_tokens` adds what a reranker needs, if the network has one."""
        features = self._features(self.text_features, text, with_tokens and self.network.needs_text_tokens)
        return map_tensors(Tensor.cpu, self._run(self.network.encode_text, features, with_tokens))

    def encode_video(self, video: VideoInputs, audio: Audio | None = None, with_tokens: bool = False) -> Embeddings:
        batches = []
        for clips, sound in split(_Clips(video, audio), self.clips_per_call):
            features = self._features(self.video_features, clips, with_tokens and self.network.needs_video_tokens)
            batches.append(map_tensors(Tensor.cpu, self._run(self.network.encode_video, features, sound, with_tokens)))
        return concatenate(batches)

    def _features(self, extract: Callable[[Any, bool], Features], inputs: Any, with_tokens: bool) -> Features:
        """Those from a store skip the backbone."""
        features = inputs if isinstance(inputs, Features) else extract(inputs, with_tokens)
        if not isinstance(features, Features):
            raise ConfigError(f"The runtime '{self.name}' must return Features, not {type(features).__name__}.")
        if with_tokens and features.tokens is None:
            raise ConfigError(f"The runtime '{self.name}' gives no tokens for the reranker. Set eval.rerank=0.")
        return features

    def _run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a part of the network in torch, on the device."""
        self.network.eval()
        with torch.no_grad(), self._arithmetic():
            return method(*map(self.device.upload, arguments))

    def _arithmetic(self) -> ContextManager[object]:
        return nullcontext()

    def compile(self, modality: str, length: int) -> None:  # noqa: B027
        """Compiles now what the first call would: for `text` of so many tokens, or for `video` of so many frames."""

    def pause(self) -> None:  # noqa: B027
        """Frees the device. In training, the next call must take up whatever weights the network then has."""

    def close(self) -> None:  # noqa: B027
        """Releases the device for good."""


class _Clips(NamedTuple):
    video: VideoInputs
    audio: Audio | None


Kind = TypeVar("Kind", bound=Type[Runtime])

_BUILT_IN = ["freezeframe.backends.torch_runtime", "freezeframe.backends.openvino_runtime"]
runtimes: Registry[type[Runtime]] = Registry("runtime", "freezeframe.runtimes", _BUILT_IN)


def register_runtime(name: str) -> Callable[[Kind], Kind]:
    """Registers a subclass of `Runtime`, which `eval.runtime` then selects."""
    require_name(name, "register_runtime")

    def register(kind: Kind) -> Kind:
        runtimes.register(name, kind, Runtime).name = name
        return kind

    return register
