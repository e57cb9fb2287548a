"""The runtime that runs the video backbone in OpenVINO, on a CPU. Captions and heads stay in torch.

Its int8 is that of `quantization`, and so needs no calibration. OpenVINO fuses the passes around each matmul, and gives
each core a frame of its own, which stays in that core's cache.
"""

from __future__ import annotations

import sys
import warnings
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Callable, Hashable, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.backends import quantization
from freezeframe.backends.devices import Device
from freezeframe.backends.runtime import RuntimeOptions, register_runtime
from freezeframe.backends.torch_runtime import TorchRuntime
from freezeframe.batch import Features, Processed
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, ModelError, first_line
from freezeframe.core.plugins import require
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import Kernels, Linear, Traceable

_SampleFunction = Callable[..., Tuple[Tensor, ...]]
_Wait = Callable[[], Tuple[Tensor, ...]]


def import_openvino() -> Any:
    """Its converter reports each import and conversion to an analytics service, unless that package is absent."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module("openvino")


@lru_cache(maxsize=None)
def _core() -> Any:
    """One for the whole process. Each swaps the stack that signals are handled on, and frees its own as it ends.

    If several ended out of order, the next signal would land on freed memory.
    """
    return import_openvino().Core()


@register_runtime("openvino")
class OpenVinoRuntime(TorchRuntime):
    precisions = ("fp32", "int8", "fast")

    def __init__(self, network: DualEncoder, options: RuntimeOptions, device: Device) -> None:
        require("openvino", "eval.runtime=openvino", extra="openvino")
        if device.name != "cpu":
            raise ConfigError("eval.runtime=openvino runs on a CPU. Set backend=cpu.")
        if not network.video.is_built_in:
            raise ConfigError(f"eval.runtime=openvino cannot run the backbone '{network.video.family}'. Unset it.")
        if options.precision == "auto":
            options = options._replace(precision="fp32")
        super().__init__(network, options, device)
        self._kernels = replace(self._kernels, start_graph=self._start_graph)
        self._threads = torch.get_num_threads()
        self._graphs: dict[Hashable, _Graph | None] = {}

    def video_features(self, frames: Tensor | Processed, with_tokens: bool) -> Features:
        if self.network.video.starts_graphs:
            return super().video_features(frames, with_tokens)
        function = self._with_tokens if with_tokens else self._pooled
        return self._run(lambda frames: Features(*self._start_graph(function, frames)()), frames)

    def _pooled(self, frames: Tensor) -> tuple[Tensor, ...]:
        return (self.network.video.features(frames).pooled,)

    def _with_tokens(self, frames: Tensor) -> tuple[Tensor, ...]:
        pooled, tokens, *_ = self.network.video.features(frames, with_tokens=True)
        assert tokens is not None
        return pooled, tokens

    def _start_graph(self, function: _SampleFunction, *inputs: Tensor) -> _Wait:
        key = (function, *((tensor.shape[1:], tensor.dtype) for tensor in inputs))
        if key not in self._graphs:
            self._graphs[key] = self._compile_if_possible(function, tuple(tensor[:1] for tensor in inputs))
        graph = self._graphs[key]
        return partial(function, *inputs) if graph is None else graph.start(inputs)

    def _compile_if_possible(self, function: _SampleFunction, example: tuple[Tensor, ...]) -> _Graph | None:
        """A user who did not ask for this runtime is not stopped by its failure."""
        try:
            return self._compile(function, example)
        except Exception as error:  # Its import, the converter and the compiler each have many errors of their own.
            problem = f"OpenVINO cannot run this model ({first_line(error)})"
        if self.options.name is not None:
            raise ModelError(f"{problem}. Set eval.runtime=torch.")
        logger.warning(f"{problem}, so torch does.")
        return None

    def _compile(self, function: _SampleFunction, example: tuple[Tensor, ...]) -> _Graph:
        backbone = self.network.video
        is_int8 = isinstance(self._kernels.linear, quantization.Int8Linear)
        with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
            warnings.simplefilter("ignore")  # They are of shapes being fixed, and each shape has its own graph.
            linear = _TracedInt8Linear(backbone) if is_int8 else F.linear
            Kernels(linear=linear, merged_tokens=self._kernels.merged_tokens).install(backbone)
            try:
                traced = torch.jit.trace(Traceable(backbone, function), example, check_trace=False)
            finally:
                self._kernels.install(backbone)
            return _Graph(traced, example, self._compiler_options())

    def _compiler_options(self) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": "bf16" if self._autocast_precision == "bf16" else "f32",
            "INFERENCE_NUM_THREADS": self._threads,
            "NUM_STREAMS": min(self._threads, self.clips_per_call),
            "ENABLE_CPU_PINNING": False,  # Other processes of the job would be pinned to the same cores.
        }

    def pause(self) -> None:
        super().pause()
        self._graphs.clear()

    def close(self) -> None:
        self._graphs.clear()


class _TracedInt8Linear:
    """`Int8Linear`, in the operators that OpenVINO turns into an int8 matmul."""

    def __init__(self, backbone: nn.Module) -> None:
        weights = (layer.weight for layer in backbone.modules() if isinstance(layer, Linear))
        self._weights = {weight: quantization.quantize_weight(weight) for weight in weights}
        self._rotations = {weight: quantization.rotation(weight.shape[1]) for weight in self._weights}
        self._levels = quantization.activation_levels()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if quantization.is_pooled(x):
            return F.linear(x, weight, bias)
        (values, weight_scales), rotation = self._weights[weight], self._rotations[weight]
        outputs, width = map(int, values.shape)
        rows = F.linear(x.reshape(-1, len(rotation)), rotation).reshape(-1, width)
        row_scales = rows.abs().amax(dim=1, keepdim=True) * (1 / self._levels) + quantization.TINY
        rounded = torch.fake_quantize_per_tensor_affine(rows / row_scales, 1.0, self._levels + 1, 0, 255)
        product = F.linear(rounded, values.float() * weight_scales) * row_scales
        return (product if bias is None else product + bias).reshape(int(x.shape[0]), -1, outputs)


class _Graph:
    """A function of one sample, compiled. Several samples run at once, each on its own share of the threads."""

    def __init__(self, traced: Any, example: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        openvino = import_openvino()
        model = openvino.convert_model(traced, example_input=example, input=[list(one.shape) for one in example])
        compiled = _core().compile_model(model, "CPU", options)
        self._requests = openvino.AsyncInferQueue(compiled, options["NUM_STREAMS"])
        self._requests.set_callback(_collect)

    def start(self, inputs: tuple[Tensor, ...]) -> _Wait:
        """It returns once the last sample has begun."""
        results: list[list[Tensor]] = [[] for _ in inputs[0]]
        for row, result in enumerate(results):
            self._requests.start_async([tensor[row : row + 1].contiguous().numpy() for tensor in inputs], result)

        def wait() -> tuple[Tensor, ...]:
            self._requests.wait_all()
            return tuple(torch.cat(rows) for rows in zip(*results))

        return wait


def _collect(request: Any, result: list[Tensor]) -> None:
    result += [torch.from_numpy(output.data.copy()) for output in request.output_tensors]
