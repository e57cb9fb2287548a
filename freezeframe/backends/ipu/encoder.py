"""Embedding on IPUs. There is a program for each backbone and shape of input, and they take turns on the IPUs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from freezeframe.backends.base import Encoder, SampleShape
from freezeframe.backends.costs import layer_costs
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.placement import place_for_inference
from freezeframe.backends.ipu.programs import InferenceModule
from freezeframe.batch import Audio, Embeddings, Features, Text
from freezeframe.core.console import logger
from freezeframe.models.dual_encoder import DualEncoder

_INPUT_KEYS = {"text": ("input_ids", "attention_mask"), "video": ("frames",)}


class ProgramKey(NamedTuple):
    """It names the same program in every instance."""

    encoder: int  # Encoders are numbered as they are made.
    modality: str
    shape: SampleShape


class InferencePrograms:
    """All of a back end's, of which one at most holds the IPUs.

    Under poprun a program spans the instances, and a call waits until each has made it. Their shares of the work
    differ, if only by an unreadable clip. So an instance joins the others' calls, with inputs that mean nothing,
    whenever it would wait for them.
    """

    def __init__(self, target: sdk.Target) -> None:
        self.target = target
        self._encoders: list[IpuEncoder] = []
        self._compiled: dict[ProgramKey, tuple[InferenceModule, Any]] = {}

    def register(self, encoder: IpuEncoder) -> int:
        self._encoders.append(encoder)
        return len(self._encoders) - 1

    def run(self, key: ProgramKey, inputs: list[Tensor]) -> Tensor:
        self.join_others(until=key)
        return self._call(key, inputs)

    def join_others(self, until: ProgramKey | None = None) -> None:
        """Makes the other instances' calls, until it is the turn of that program, or else until they have none left."""
        while True:
            wanted = self.target.distributed.all_gather_object(until)
            turn = next(filter(None, wanted), None)
            if turn == until:
                return
            assert turn is not None
            self._call(turn, self._example_inputs(turn))

    def _call(self, key: ProgramKey, inputs: list[Tensor]) -> Tensor:
        executor = self.attached(key)
        with sdk.explained(f"embedding {key.modality}"):
            return executor(*inputs)

    def attached(self, key: ProgramKey) -> Any:
        """That program's executor, holding the IPUs."""
        if key not in self._compiled:
            self.detach()
            self._compiled[key] = self._compile(key)
            return self._compiled[key][1]
        module, executor = self._compiled[key]
        if not executor.isAttachedToDevice():
            self.detach()
            # Attaching uploads the copy's weights, which training may have left behind.
            current = getattr(self._encoders[key.encoder].network, key.modality)
            getattr(module.network, key.modality).load_state_dict(current.state_dict())
            with sdk.explained("attaching to the device"):
                executor.attachToDevice()
        return executor

    def _compile(self, key: ProgramKey) -> tuple[InferenceModule, Any]:
        encoder, ipu = self._encoders[key.encoder], self.target.ipu
        layers = layer_costs(encoder.network, encoder.batch_size, key.shape)[key.modality]
        module = InferenceModule(encoder.network, key.modality, ipu, place_for_inference(layers, ipu))
        name = "text" if key.modality == "text" else f"video-{key.shape.frames}x{key.shape.side}"
        logger.info(f"Compiling the {key.modality} encoder.")
        with sdk.explained(f"compiling the {key.modality} encoder"):
            executor = sdk.poptorch().inferenceModel(module, self.target.inference_options(name))
            executor.compile(*self._example_inputs(key))
        return module, executor

    def _example_inputs(self, key: ProgramKey) -> list[Tensor]:
        example = key.shape.example_batch(self._encoders[key.encoder].clips_per_call)
        return [example[name] for name in _INPUT_KEYS[key.modality]]

    def detach(self) -> None:
        for _, executor in self._compiled.values():
            if executor.isAttachedToDevice():
                with sdk.explained("giving up the device"):
                    executor.detachFromDevice()

    def destroy(self, encoder: int) -> None:
        for key in [key for key in self._compiled if key.encoder == encoder]:
            self.target.destroy(self._compiled.pop(key)[1])


class IpuEncoder(Encoder):
    """It takes only frames and token ids, as `IPU_CAPABILITIES` says."""

    def __init__(self, network: DualEncoder, batch_size: int, programs: InferencePrograms) -> None:
        self.network = network
        self.batch_size = batch_size
        self._programs = programs
        self._number = programs.register(self)
        target = programs.target
        self.precision = target.ipu.weights
        self.clips_per_call = self.texts_per_call = batch_size * target.ipu.iterations_to_embed * target.local_replicas

    def compile_text(self, tokens: int) -> None:
        self._programs.attached(self._key("text", tokens=tokens))
        self.pause()

    def compile_video(self, frames: int) -> None:
        self._programs.attached(self._key("video", frames=frames))
        self.pause()

    def encode_text(self, text: Text | Features, with_tokens: bool = False) -> Embeddings:
        assert isinstance(text, Text)
        return self._encode(self._key("text", tokens=text.input_ids.shape[1]), list(text))

    def encode_video(
        self, video: Tensor | Features, audio: Audio | None = None, with_tokens: bool = False
    ) -> Embeddings:
        assert isinstance(video, Tensor)
        return self._encode(self._key("video", frames=video.shape[1]), [video])

    def _key(self, modality: str, frames: int = 1, tokens: int = 1) -> ProgramKey:
        return ProgramKey(self._number, modality, SampleShape(frames, self.network.architecture.video.size, tokens))

    def _encode(self, key: ProgramKey, inputs: list[Tensor]) -> Embeddings:
        total, size = len(inputs[0]), self.clips_per_call
        vectors = []
        for start in range(0, total, size):
            # A short call is filled with its last sample, because zeros would be captions of no tokens.
            samples = torch.arange(start, start + size).clamp(max=total - 1)
            output = self._programs.run(key, [tensor[samples].contiguous() for tensor in inputs])
            vectors.append(output[: total - start].to(torch.float32, copy=True))
        return Embeddings(torch.cat(vectors))

    def pause(self) -> None:
        self._programs.detach()

    def close(self) -> None:
        self._programs.destroy(self._number)
