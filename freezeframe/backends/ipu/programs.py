"""The programs that PopTorch compiles: one to train, and one for each modality to embed. They take turns on the IPUs.

Each is compiled from a copy of the model. PopTorch changes the classes of what it wraps and fetches every weight when
one is touched, and 16 bits would lose the host's precision. So the host's model stays plain, and weights move only
when we say so.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from freezeframe.backends.base import (
    LOSS_STATE,
    Encoder,
    Learner,
    SampleShape,
    named_losses,
    parameter_groups,
    under_prefix,
    with_prefix,
)
from freezeframe.backends.costs import UNFUSED_KERNELS, layer_costs
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.placement import Pipeline, place_for_inference
from freezeframe.backends.settings import IpuSettings, StepSettings
from freezeframe.batch import Audio, Batch, Embeddings, Features, FlatBatch, Text
from freezeframe.core.console import logger
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.objective import Objective, total_loss

_SMALLEST_HALF_EPS = 1e-6  # BERT's 1e-12 is zero in float16.
_INPUT_KEYS = {"text": ("input_ids", "attention_mask"), "video": ("frames",)}
# Keys of `Learner.state`.
_OPTIMIZER_PARTS = ("ipu_state", "ipu_param")
_MEMORY_BANK = "queue/0/"
_LOGIT_SCALE = "cap/logit_scale"
_EXCESS = "cap/excess"


class TrainingModule(nn.Module):
    """An objective in the form that PopTorch trains: positional tensors in, and a marked loss out."""

    def __init__(self, objective: Objective, keys: list[str], ipu: IpuSettings, ipu_of_layer: Sequence[int]) -> None:
        """`keys` name the inputs of `forward` in a flat batch."""
        super().__init__()
        self.objective = copy.deepcopy(objective)
        self.memory_bank = objective.new_memory_bank()
        self.keys = keys
        network = self.objective.network
        _adapt_to_ipu(network, ipu)
        text_stages, video_stages = network.text.stages(), network.video.stages()
        _mark_pipeline_stages([*text_stages, *video_stages], ipu_of_layer)
        if ipu.recompute == "blocks" and ipu.ipus_per_replica > 1:
            for block in (*text_stages[1:-1], *video_stages[1:-1]):
                block.register_forward_hook(_checkpoint_output)
        self.train()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its terms stacked."""
        encoded = self.objective.encode(Batch.from_flat(dict(zip(self.keys, inputs))))
        terms = self.objective(encoded, self.memory_bank)
        return sdk.poptorch().identity_loss(total_loss(terms), "none"), torch.stack(list(terms.values())).detach()


class InferenceModule(nn.Module):
    """One modality of a dual encoder: its `_INPUT_KEYS` in, and embeddings (B, E) out."""

    def __init__(self, network: DualEncoder, modality: str, ipu: IpuSettings, ipu_of_layer: Sequence[int]) -> None:
        super().__init__()
        self.modality = modality
        unused = network.video if modality == "text" else network.text
        self.network = copy.deepcopy(network, {id(unused): None})
        _adapt_to_ipu(self.network, ipu)
        _mark_pipeline_stages(getattr(self.network, modality).stages(), ipu_of_layer)
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.modality == "text":
            return self.network.encode_text(Text(*inputs)).vector
        return self.network.encode_video(inputs[0]).vector


def _adapt_to_ipu(network: DualEncoder, ipu: IpuSettings) -> None:
    UNFUSED_KERNELS.install(network)
    if ipu.weights == "fp16":
        network.half()
        for module in network.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = max(module.eps, _SMALLEST_HALF_EPS)


def _mark_pipeline_stages(layers: Sequence[nn.Module], ipu_of_layer: Sequence[int]) -> None:
    """PopTorch's blocks last until the next begins, so only the first layer on each IPU is marked."""
    for number, (layer, ipu) in enumerate(zip(layers, ipu_of_layer)):
        if number == 0 or ipu != ipu_of_layer[number - 1]:
            sdk.poptorch().BeginBlock(layer, f"from layer {number}", ipu_id=ipu)


def _checkpoint_output(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return sdk.poptorch().recomputationCheckpoint(output)


class IpuLearner(Learner):
    def __init__(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: SampleShape,
        target: sdk.Target,
        state: Mapping[str, Tensor] | None,
    ) -> None:
        self.precision = target.ipu.weights
        self._host = objective
        self._new = new
        self._settings = settings
        self._target = target
        self._term_names = objective.term_names()
        self._compile(shape, state)

    def _compile(self, shape: SampleShape, state: Mapping[str, Tensor] | None) -> None:
        settings, target, ipu = self._settings, self._target, self._target.ipu
        self._shape = shape
        options = target.training_options(settings.accumulation)
        self._micro_batches = ipu.device_iterations * options.Training.gradient_accumulation * target.local_replicas
        example = shape.example_batch(self._micro_batches * settings.batch_size)
        costs = layer_costs(self._host.network, settings.batch_size, shape, self._host.patch_dropout)
        pipeline = Pipeline(costs, ipu, target.local_replicas)
        self._module = TrainingModule(self._host, list(example), ipu, pipeline.ipu_of_layer)

        groups = parameter_groups(self._module.objective, self._new, settings)
        self._peak_lrs = [group["lr"] for group in groups]
        self._optimizer = sdk.poptorch().optim.AdamW(
            # Restoring state also restores the old learning rates, and PopTorch sends new ones only if they differ
            # from these. No step's rate is zero, so the first is always sent.
            [{**group, "lr": 0.0} for group in groups],
            lr=0.0,
            betas=tuple(settings.betas),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            loss_scaling=ipu.loss_scaling or (1024.0 if ipu.weights == "fp16" else 1.0),
            accum_type=torch.float32,
            max_grad_norm=settings.clip_norm,
        )
        if state is not None:
            self._load_state(state)
        logger.info("Compiling the training step. The first time, that can take many minutes.")
        with sdk.explained("compiling the training step"):
            self._executor = sdk.poptorch().trainingModel(self._module, options, self._optimizer)
            self._executor.compile(*example.values())

    def train(self, batch: FlatBatch, seed: int, lr_factor: float) -> dict[str, float]:
        frames = batch["frames"].shape[1]
        if frames != self._shape.frames:  # The next phase of a curriculum is another program.
            self.sync()
            state = self.state()
            self.close()
            self._compile(replace(self._shape, frames=frames), state)
        executor = self._executor
        with sdk.explained("training"):
            # Attaching uploads the optimizer as it was, so the new learning rates must come after.
            if not executor.isAttachedToDevice():
                executor.attachToDevice()
            for group, peak in zip(self._optimizer.param_groups, self._peak_lrs):
                group["lr"] = peak * lr_factor
            executor.setOptimizer(self._optimizer)
            executor.rng_state = [seed]
            loss, terms = executor(*(batch[key] for key in self._module.keys))
        # Each output is a sum over micro-batches, for each replica.
        sums = [float(loss.float().sum()), *terms.float().reshape(-1, len(self._term_names)).sum(dim=0).tolist()]
        return named_losses(self._term_names, [total / self._micro_batches for total in sums])

    def sync(self) -> None:
        if not self._executor.isAttachedToDevice():
            return  # Nothing has changed since `pause`.
        with sdk.explained("fetching the weights"):
            self._executor.copyWeightsToHost()
        network, trained = self._host.network, self._module.objective
        fetched = trained.network.state_dict(keep_vars=True)
        for name, value in network.state_dict(keep_vars=True).items():
            # Frozen weights are left alone, since the copy's may have been rounded to 16 bits.
            if value.requires_grad or not isinstance(value, nn.Parameter):
                value.data.copy_(fetched[name].data)
        if trained.cap is not None:
            network.logit_scale.data.sub_(trained.cap.excess.data).clamp_(max=trained.cap.maximum)

    def pause(self) -> None:
        self.sync()
        if self._executor.isAttachedToDevice():
            with sdk.explained("giving up the device"):
                self._executor.detachFromDevice()

    def state(self) -> dict[str, Tensor]:
        trained, memory_bank = self._module.objective, self._module.memory_bank
        state = with_prefix(LOSS_STATE, trained.loss.state_dict(keep_vars=True))
        if trained.cap is not None:  # The host has only their difference, which would round otherwise.
            state[_LOGIT_SCALE] = trained.network.logit_scale
            state[_EXCESS] = trained.cap.excess
        if memory_bank is not None:  # PopTorch fetches the buffers of the first replica only.
            state.update(with_prefix(_MEMORY_BANK, dict(memory_bank.named_buffers())))
        state = {name: value.data.clone() for name, value in state.items()}
        with sdk.explained("fetching the optimizer"):
            saved = self._optimizer.state_dict()
        for part in _OPTIMIZER_PARTS:
            state.update(with_prefix(f"{part}/", saved[part] or {}))
        return state

    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        trained, memory_bank = self._module.objective, self._module.memory_bank
        parts = {part: under_prefix(f"{part}/", state) for part in _OPTIMIZER_PARTS}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), **parts})
        trained.loss.load_state_dict(under_prefix(LOSS_STATE, state))
        if memory_bank is not None:
            memory_bank.restore(under_prefix(_MEMORY_BANK, state))
        if trained.cap is not None and _EXCESS in state:
            trained.network.logit_scale.data.copy_(state[_LOGIT_SCALE])
            trained.cap.excess.copy_(state[_EXCESS])

    def close(self) -> None:
        # After a device error this fails too, and must not hide the first error.
        with suppress(sdk.poptorch().Error):
            self._executor.destroy()


class IpuEncoder(Encoder):
    """It takes only frames and token ids, as `IPU_CAPABILITIES` says."""

    def __init__(self, network: DualEncoder, batch_size: int, target: sdk.Target) -> None:
        self._network = network
        self._batch_size = batch_size
        self._target = target
        self._programs: dict[tuple[str, SampleShape], tuple[InferenceModule, Any]] = {}
        self.precision = target.ipu.weights
        self.clips_per_call = self.texts_per_call = batch_size * target.ipu.iterations_to_embed * target.local_replicas

    def compile_text(self, tokens: int) -> None:
        self._attached("text", self._shape(tokens=tokens))
        self.pause()

    def compile_video(self, frames: int) -> None:
        self._attached("video", self._shape(frames=frames))
        self.pause()

    def encode_text(self, text: Text | Features, with_tokens: bool = False) -> Embeddings:
        assert isinstance(text, Text)
        return self._encode("text", self._shape(tokens=text.input_ids.shape[1]), list(text))

    def encode_video(
        self, video: Tensor | Features, audio: Audio | None = None, with_tokens: bool = False
    ) -> Embeddings:
        assert isinstance(video, Tensor)
        return self._encode("video", self._shape(frames=video.shape[1]), [video])

    def _shape(self, frames: int = 1, tokens: int = 1) -> SampleShape:
        return SampleShape(frames, self._network.architecture.video.size, tokens)

    def _encode(self, modality: str, shape: SampleShape, inputs: list[Tensor]) -> Embeddings:
        executor = self._attached(modality, shape)
        total, size = len(inputs[0]), self.clips_per_call
        vectors = []
        for start in range(0, total, size):
            # A short call is filled with its last sample, because zeros would be captions of no tokens.
            samples = torch.arange(start, start + size).clamp(max=total - 1)
            with sdk.explained(f"embedding {modality}"):
                output = executor(*(tensor[samples].contiguous() for tensor in inputs))
            vectors.append(output[: total - start].to(torch.float32, copy=True))
        return Embeddings(torch.cat(vectors))

    def _attached(self, modality: str, shape: SampleShape) -> Any:
        """The executor for such inputs, holding the device."""
        if (modality, shape) not in self._programs:
            self.pause()
            self._programs[modality, shape] = self._compile(modality, shape)
            return self._programs[modality, shape][1]
        module, executor = self._programs[modality, shape]
        if not executor.isAttachedToDevice():
            self.pause()
            # Attaching uploads the copy's weights, which training may have left behind.
            getattr(module.network, modality).load_state_dict(getattr(self._network, modality).state_dict())
            with sdk.explained("attaching to the device"):
                executor.attachToDevice()
        return executor

    def _compile(self, modality: str, shape: SampleShape) -> tuple[InferenceModule, Any]:
        ipu = self._target.ipu
        layers = layer_costs(self._network, self._batch_size, shape)[modality]
        module = InferenceModule(self._network, modality, ipu, place_for_inference(layers, ipu))
        example = shape.example_batch(self.clips_per_call)
        logger.info(f"Compiling the {modality} encoder.")
        with sdk.explained(f"compiling the {modality} encoder"):
            executor = sdk.poptorch().inferenceModel(module, self._target.inference_options())
            executor.compile(*(example[key] for key in _INPUT_KEYS[modality]))
        return module, executor

    def pause(self) -> None:
        for _, executor in self._programs.values():
            if executor.isAttachedToDevice():
                with sdk.explained("giving up the device"):
                    executor.detachFromDevice()

    def close(self) -> None:
        for _, executor in self._programs.values():
            with suppress(sdk.poptorch().Error):
                executor.destroy()
        self._programs.clear()
