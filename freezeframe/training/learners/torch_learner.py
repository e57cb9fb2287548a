"""Training steps in plain torch: gradient accumulation, DDP, GradCache, mixed precision and AdamW."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sized

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from freezeframe.backends import cpu_kernels
from freezeframe.backends.base import Backend
from freezeframe.backends.devices import Device
from freezeframe.backends.distributed import DistributedContext, TorchDistributed
from freezeframe.batch import Batch, Features, FlatBatch, concatenate, map_tensors, split
from freezeframe.datasets.loader import Samples, load_batches, load_in_pieces
from freezeframe.models.layers import Kernels
from freezeframe.models.losses import LossTerms
from freezeframe.models.objective import Encoded, Objective, total_loss
from freezeframe.models.token_merging import FAST_SHARE
from freezeframe.torch_internals import GROWTH_TRACKER, clip_in_fused_step
from freezeframe.training.learners.base import (
    LOSS_STATE,
    Learner,
    PairVectors,
    PendingLosses,
    State,
    parameter_groups,
    trained_vectors,
    under_prefix,
    with_prefix,
)
from freezeframe.training.task import Task

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class _Encode(nn.Module):
    """`Objective.encode` as a module's `forward`, which is what DDP and `torch.compile` wrap."""

    def __init__(self, objective: Objective, device: Device, precision: str, frozen_batch_size: int) -> None:
        super().__init__()
        self.objective = objective
        self._device = device
        self._precision = precision
        self._frozen_batch_size = frozen_batch_size

    def forward(self, batch: Batch) -> Encoded:
        with self._device.autocast(self._precision):
            return self.objective.encode(batch, self._frozen_batch_size)


class ParallelModel(NamedTuple):
    forward: Callable[..., Any]
    no_sync: Callable[[], ContextManager[object]]  # Within it, a backward pass leaves gradients with their process.


def parallelize(model: nn.Module, distributed: DistributedContext, compiles: bool) -> ParallelModel:
    """Spreads a finished model over the processes, and then compiles it, so that the compiler sees DDP's buckets."""
    no_sync: Any = nullcontext
    if distributed.world_size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        no_sync = model.no_sync
    return ParallelModel(torch.compile(model) if compiles else model, no_sync)


class TorchLearner(Learner[Backend]):
    optimizer_format = "torch"

    def __init__(self, task: Task, backend: Backend, frames: int, state: State | None) -> None:
        settings, device, width = task.config.train, backend.device, task.model.architecture.video.width
        is_fast = settings.precision == "fast"
        wanted: str = settings.precision
        if is_fast:  # The compiler and FSDP have no int8.
            wanted = "auto" if settings.compile or settings.fsdp else device.fastest_for_training()
        self.precision = precision = device.resolve_precision(wanted, width)
        kernels = self._choose_kernels(task, backend)
        if is_fast and backend.runs_on_host:  # An accelerator's first step is checked against the plain one.
            kernels = replace(kernels, merged_tokens=FAST_SHARE)
        if settings.recompute:
            kernels = replace(kernels, run_block=partial(checkpoint, use_reentrant=False))
        self.matmul_library = cpu_kernels.describe(kernels)
        self._device = device
        self._distributed = backend.distributed
        self._layout = task.layout
        self._objective = objective = task.objective.to(device.torch_device)
        self._kernels = kernels
        self._clip_norm = settings.clip_norm
        self._frozen_batch_size = settings.frozen_batch
        encode = _Encode(objective, device, precision, settings.frozen_batch)
        self._model = self._parallelize(encode, settings.compile)

        groups = self._parameter_groups(task)
        self._peak_lrs = [group["lr"] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        fused = self._device.has_fused_adamw or None
        self._optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused)
        self._steps_when_loaded = 0
        self._embeddings: list[PairVectors] = []
        self._scaler = _grad_scaler(enabled=precision == "fp16")

        # When it rehearses a pod, one process stands for several replicas, and each has a memory bank.
        replicas = 1 if self._layout.gathers_negatives else self._layout.replicas // self._distributed.world_size
        banks = (objective.new_memory_bank() for _ in range(replicas))
        self._memory_banks = [bank.to(self._device.torch_device) for bank in banks if bank is not None]
        if state is not None:
            self._load_state(state)

    def _choose_kernels(self, task: Task, backend: Backend) -> Kernels:
        if task.config.train.compile:  # The compiler chooses its own matmuls.
            return Kernels()
        return backend.device.kernels(
            self.precision, task.model.architecture.video.width, backend.settings.products, True
        )

    def _parallelize(self, encode: nn.Module, compiles: bool) -> ParallelModel:
        return parallelize(encode, self._distributed, compiles)

    def _parameter_groups(self, task: Task) -> list[dict[str, Any]]:
        return parameter_groups(self._objective, task.model.new_parameters, task.config.train)

    @staticmethod
    def batches(
        task: Task, backend: Backend, samples: Samples, keys: Sized, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        size = task.layout.samples_per_call // backend.distributed.world_size
        if backend.capabilities.static_shapes and size > task.layout.micro_batch:
            return load_in_pieces(samples, keys, size, task.layout.micro_batch, workers)
        return load_batches(samples, keys, size, workers, backend.device.pins_memory)

    def train(self, batch: FlatBatch, seed: int, lr_factor: float) -> PendingLosses:
        self._objective.train()
        self._embeddings.clear()
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs):
            group["lr"] = peak * lr_factor
        micro_batches = split(Batch.from_flat(batch), self._layout.micro_batch)
        # Every micro-batch of every rank gets a seed of its own.
        world_size, rank = self._distributed.world_size, self._distributed.rank
        seeds = [seed + number * world_size + rank for number in range(len(micro_batches))]
        per_step = len(micro_batches) // self._layout.steps_per_call
        losses = []
        with self._kernels.applied_to(self._objective):
            for start in range(0, len(micro_batches), per_step):
                step = slice(start, start + per_step)
                terms = self._backward(micro_batches[step], seeds[step])
                gradient_norm = self._update()
                # The trainer checks only the loss, so a gradient that is not finite must show there.
                loss = total_loss(terms).masked_fill(~gradient_norm.isfinite(), torch.nan)
                losses.append(torch.stack([loss, *terms.values()]))
        return PendingLosses(list(terms), self._device.download(torch.stack(losses).mean(dim=0)))

    def _backward(self, micro_batches: list[Batch], seeds: list[int]) -> LossTerms:
        """Gradient accumulation over a step's losses. Returns the mean of each term."""
        count = self._layout.cached_losses if self._layout.grad_cache else len(micro_batches)
        size = len(micro_batches) // count
        all_terms = []
        for number in range(count):
            own, ends_step = slice(number * size, (number + 1) * size), number == count - 1
            if size > 1:
                terms = self._backward_grad_cache(micro_batches[own], seeds[own], count, ends_step)
            else:
                with self._gradient_sync(ends_step):
                    terms = self._loss_terms(self._encode(micro_batches[number], seeds[number]), number)
                    self._scaler.scale(total_loss(terms) / count).backward()
            all_terms.append({name: term.detach() for name, term in terms.items()})
        return _mean_terms(all_terms)

    def _backward_grad_cache(
        self, micro_batches: list[Batch], seeds: list[int], losses: int, ends_step: bool
    ) -> LossTerms:
        """GradCache (Gao et al., 2021): one loss over all micro-batches, in the memory of one.

        It encodes all without a graph, and takes the loss's gradient for each output. Then it encodes each again,
        and passes that gradient on into the model. A frozen backbone runs only once. It is one of a step's `losses`.
        """
        with torch.no_grad():
            micro_batches = [self._with_frozen_features(*pair) for pair in zip(micro_batches, seeds)]
            cached = [self._encode(micro_batch, seed) for micro_batch, seed in zip(micro_batches, seeds)]
        outputs = [output.requires_grad_() for encoded in cached for output in _outputs(encoded)]
        pairs = concatenate([encoded.pairs for encoded in cached])
        terms = self._loss_terms(Encoded(pairs, _mean_terms([encoded.local_terms for encoded in cached])), 0)
        # The loss also uses some parameters directly, such as the temperature and any of its own.
        loss = self._scaler.scale(total_loss(terms) / losses)
        gradients = torch.autograd.grad(loss, [*outputs, *self._parameters], allow_unused=True)
        per_micro_batch = len(outputs) // len(micro_batches)
        for number, (micro_batch, seed) in enumerate(zip(micro_batches, seeds)):
            is_last = number == len(micro_batches) - 1
            with self._gradient_sync(is_last and ends_step):
                values = _outputs(self._encode(micro_batch, seed))
                if is_last:  # Those parameters get their gradient once, in the pass in which DDP reduces it.
                    values += self._parameters
                own_gradients = gradients[number * per_micro_batch :]
                products = [(value * grad).sum() for value, grad in zip(values, own_gradients) if grad is not None]
                torch.stack(products).sum().backward()
        return terms

    def _encode(self, micro_batch: Batch, seed: int) -> Encoded:
        """The same seed gives the same dropout, and drops the same patches."""
        self._device.manual_seed(seed)
        encoded = self._model.forward(self._device.upload(micro_batch))
        if torch.is_grad_enabled():  # GradCache's first pass is repeated.
            self._embeddings.append(PairVectors(encoded.pairs.text.detach(), encoded.pairs.video.detach()))
        return encoded

    def _with_frozen_features(self, micro_batch: Batch, seed: int) -> Batch:
        network = self._objective.network
        if not (network.text.is_frozen() or network.video.is_frozen()):
            return micro_batch
        self._device.manual_seed(seed)
        uploaded = self._device.upload(micro_batch)
        with self._device.autocast(self.precision):
            extracted = self._objective.with_frozen_features(uploaded, self._frozen_batch_size)
        # Frames stay on the host until they are needed, since a whole step's would fill a GPU.
        return extracted if isinstance(extracted.video, Features) else extracted._replace(video=micro_batch.video)

    def _loss_terms(self, encoded: Encoded, micro_batch_number: int) -> LossTerms:
        if self._layout.gathers_negatives and isinstance(self._distributed, TorchDistributed):
            encoded = encoded._replace(pairs=map_tensors(partial(self._gather, self._distributed), encoded.pairs))
        banks = self._memory_banks
        return self._objective(encoded, banks[micro_batch_number % len(banks)] if banks else None)

    def _gather(self, distributed: TorchDistributed, own: Tensor) -> Tensor:
        """All samples of a loss, in the order in which one process would have them, and a memory bank keep them."""
        gathered = distributed.all_gather_with_grad(own)
        size = self._layout.micro_batch * self._layout.replicas // distributed.world_size
        return gathered.unflatten(0, (distributed.world_size, -1, size)).transpose(0, 1).flatten(0, 2)

    def _gradient_sync(self, enabled: bool) -> ContextManager[object]:
        """DDP reduces gradients only in a step's last backward pass."""
        return nullcontext() if enabled else self._model.no_sync()

    def _update(self) -> Tensor:
        """Clips the gradients and steps the optimizer. Returns their norm, or 0 where that says nothing."""
        norm = torch.zeros((), device=self._device.torch_device)
        if self._scaler.is_enabled():  # An overflow is then routine: the scaler skips the step and lowers its scale.
            self._scaler.unscale_(self._optimizer)
            if self._clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        elif self._clip_norm is not None and self._device.has_fused_adamw:
            gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
            norm = clip_in_fused_step(self._optimizer, gradients, self._clip_norm)
        elif self._clip_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._objective.clamp_logit_scale()
        self._optimizer.zero_grad(set_to_none=True)
        return norm

    def last_embeddings(self) -> PairVectors:
        return map_tensors(Tensor.cpu, concatenate(self._embeddings))

    def count_updates(self) -> int:
        return self._optimizer_steps() - self._steps_when_loaded

    def _optimizer_steps(self) -> int:
        return max((int(moments["step"]) for moments in self._optimizer.state.values()), default=0)

    def state_dict(self) -> dict[str, Tensor]:
        state = with_prefix(LOSS_STATE, self._objective.loss.state_dict())
        for name, parameter in self._objective.trainable_parameters():
            if moments := self._optimizer.state.get(parameter):
                state.update({f"{key}/{name}": moments[key] for key in _ADAM_STATE})
        for number, bank in enumerate(self._memory_banks):
            state.update(with_prefix(f"queue/{number}/", bank.state()))
        if scaler := self._scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaler["scale"], scaler[GROWTH_TRACKER]], dtype=torch.float64)
        return state

    def _load_state(self, state: State) -> None:
        self._objective.loss.load_state_dict(under_prefix(LOSS_STATE, state))
        names = {parameter: name for name, parameter in self._objective.trainable_parameters()}
        moments = {}
        for number, parameter in enumerate(self._parameters):
            if f"step/{names[parameter]}" in state:
                saved = {key: state[f"{key}/{names[parameter]}"] for key in _ADAM_STATE}
                moments[number] = {key: self._own_part(value, parameter) for key, value in saved.items()}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})
        self._steps_when_loaded = self._optimizer_steps()
        for number, bank in enumerate(self._memory_banks):
            bank.restore(under_prefix(f"queue/{number}/", state))
        if "loss_scale" in state and self._scaler.is_enabled():
            scale, streak = state["loss_scale"].tolist()
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": scale, GROWTH_TRACKER: int(streak)})

    def _own_part(self, saved: Tensor, parameter: Tensor) -> Tensor:
        """What this process keeps of one of a parameter's moments, or of its count of steps."""
        return saved.clone()

    def close(self) -> None:
        self._optimizer.state.clear()


def _outputs(encoded: Encoded) -> list[Tensor]:
    """The tensors through which a gradient reaches the model."""
    return [*trained_vectors(encoded.pairs), *encoded.local_terms.values()]


def _mean_terms(all_terms: list[LossTerms]) -> LossTerms:
    return {name: torch.stack([terms[name] for terms in all_terms]).mean() for name in all_terms[0]}


def _grad_scaler(enabled: bool) -> Any:
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cuda", enabled=enabled)
    return torch.cuda.amp.GradScaler(enabled=enabled)
