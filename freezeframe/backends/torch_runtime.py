"""The runtime for CPUs and GPUs: torch itself, with this machine's fastest kernels."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar, Iterator

from torch import Tensor

from freezeframe.backends import cpu_kernels
from freezeframe.backends.devices import DTYPES, Device
from freezeframe.backends.quantization import Int8Linear
from freezeframe.backends.runtime import Runtime, RuntimeOptions, register_runtime
from freezeframe.batch import Features, Processed, Text
from freezeframe.core.host import has_bf16
from freezeframe.models.dual_encoder import DualEncoder


@register_runtime("torch")
class TorchRuntime(Runtime):
    # The device refuses those that it lacks.
    precisions: ClassVar[tuple[str, ...]] = ("auto", "fp32", "bf16", "fp16", "int8", "fast")

    def __init__(self, network: DualEncoder, options: RuntimeOptions, device: Device) -> None:
        super().__init__(network, options, device)
        width, is_fast = network.architecture.video.width, options.precision == "fast"
        precision = device.resolve_precision(device.fastest_precision if is_fast else options.precision, width)
        kernels = device.kernels(precision, width, options.matmul_libraries, training=False)
        if is_fast and isinstance(kernels.linear, Int8Linear) and has_bf16():
            precision = "bf16"  # Between the int8 matmuls. On a CPU, torch's fused attention gains nothing from it.
            kernels = replace(kernels, linear=Int8Linear(DTYPES[precision]), fused_attention=False)
        self._autocast_precision = precision
        self._kernels = replace(kernels, merged_tokens=options.merged_tokens, reuses_patches=device.reuses_patches)
        self.precision = "fast" if is_fast else precision
        self.matmul_library = cpu_kernels.describe(kernels)

    @property
    def arithmetic(self) -> str:
        return self.precision if self.name in ("torch", "openvino") else super().arithmetic

    def text_features(self, text: Text | Processed, with_tokens: bool) -> Features:
        return self._run(self.network.text.features, text, with_tokens)

    def video_features(self, frames: Tensor | Processed, with_tokens: bool) -> Features:
        return self._run(self.network.video.features, frames, with_tokens)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with self.device.autocast(self._autocast_precision), self._kernels.applied_to(self.network):
            yield

    def pause(self) -> None:
        if isinstance(self._kernels.linear, Int8Linear):
            self._kernels.linear.clear_cache()
