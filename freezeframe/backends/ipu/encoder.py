"""Embedding on IPUs: each tower is a program of its own, and they take turns on the device."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from freezeframe.backends.base import Encoder, Shape
from freezeframe.backends.costs import measure
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.options import Target
from freezeframe.backends.ipu.placement import place_alone
from freezeframe.backends.ipu.staging import Alone
from freezeframe.core.console import logger
from freezeframe.models.dual_encoder import DualEncoder


class IpuEncoder(Encoder):
    def __init__(self, network: DualEncoder, batch_size: int, target: Target) -> None:
        self._network, self._batch_size, self._target = network, batch_size, target
        self.precision = target.ipu.weights
        self.clips_per_call = self.texts_per_call = batch_size * target.ipu.iterations_to_embed * target.local_replicas
        self._programs: dict[tuple[str, Shape], tuple[Alone, Any]] = {}

    def text(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self._embed("text", self._text_shape(tokens.shape[1]), tokens, mask)

    def video(self, frames: Tensor, *sound: Tensor) -> Tensor:
        return self._embed("video", self._video_shape(frames.shape[1]), frames)

    def prepare(self, tower: str, shape: Shape) -> None:
        self._attached(tower, self._text_shape(shape.tokens) if tower == "text" else self._video_shape(shape.frames))
        self.pause()

    def _text_shape(self, tokens: int) -> Shape:
        return Shape(1, self._network.architecture.video.size, tokens)

    def _video_shape(self, frames: int) -> Shape:
        return Shape(frames, self._network.architecture.video.size, 1)

    def _embed(self, tower: str, shape: Shape, *inputs: Tensor) -> Tensor:
        executor, size, vectors = self._attached(tower, shape), self.clips_per_call, []
        for part in zip(*(tensor.split(size) for tensor in inputs)):
            # A short call is filled with its last row: zeros would be captions of no tokens.
            rows = torch.arange(size).clamp(max=len(part[0]) - 1)
            with sdk.explained(f"embedding {tower}"):
                output = executor(*(tensor[rows].contiguous() for tensor in part))
            vectors.append(output[: len(part[0])].to(torch.float32, copy=True))
        return torch.cat(vectors)

    def _attached(self, tower: str, shape: Shape) -> Any:
        module, executor = self._programs.get((tower, shape), (None, None))
        if executor is not None and executor.isAttachedToDevice():
            return executor
        self.pause()
        if module is None or executor is None:
            return self._compile(tower, shape)
        # Attaching uploads the copy's weights, which training may have left behind.
        module.tower.load_state_dict(getattr(self._network, tower).state_dict())
        with sdk.explained("attaching to the device"):
            executor.attachToDevice()
        return executor

    def _compile(self, tower: str, shape: Shape) -> Any:
        ipu = self._target.ipu
        layers = measure(self._network, self._batch_size, shape, training=False)[tower]
        module = Alone(getattr(self._network, tower), ipu, place_alone(layers, ipu))
        example = shape.blank(self.clips_per_call)
        logger.info(f"Compiling the {tower} tower for embedding.")
        with sdk.explained(f"compiling the {tower} tower"):
            executor = sdk.poptorch().inferenceModel(module, self._target.inference_options())
            executor.compile(*(example[name] for name in (("tokens", "mask") if tower == "text" else ("video",))))
        self._programs[tower, shape] = module, executor
        return executor

    def pause(self) -> None:
        for _, executor in self._programs.values():
            if executor.isAttachedToDevice():
                with sdk.explained("giving up the device"):
                    executor.detachFromDevice()

    def close(self) -> None:
        while self._programs:
            with suppress(sdk.poptorch().Error):
                self._programs.popitem()[1][1].destroy()
