"""GradCache (Gao et al., 2021) on IPUs: one exact loss over all micro-batches, replicas and instances of a step.

IPUs have no all-gather, and swapping programs takes seconds. So one training program is called twice in a step:

1. With the optimizer held still, it returns the embeddings.
2. The host computes the loss over all pairs, and that loss's gradient for each embedding.
3. With the same random state, the program minimises the dot product of the embeddings with those gradients. By the
   chain rule, that gives every weight the gradient of the host's loss.
"""

from __future__ import annotations

import math
from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.learner import IpuLearner
from freezeframe.backends.ipu.programs import TrainingModule
from freezeframe.backends.settings import Placement
from freezeframe.batch import Batch, FlatBatch, Pairs, concatenate, map_tensors
from freezeframe.core.console import warn_once
from freezeframe.models.objective import Encoded, total_loss

_STEPS = "grad_cache/steps"  # A key of `Learner.state`.
MOST_DRIFT = 0.01  # Between the two passes, in a coordinate of a unit vector. Other dropout masks move one further.


class GradCacheModule(TrainingModule):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a batch's tensors and then a gradient for its outputs. Returns their dot product, and the outputs.

        The outputs are one row (1, N): the embeddings of captions, clips and any hard negatives, and then the loss's
        own parameters, such as the temperature. Those train here too, so that gradient clipping covers them.
        """
        objective = self.objective
        text, video, _, negatives = self.encode(inputs[:-1]).pairs
        outputs = [text, video, *([] if negatives is None else [negatives])]
        for parameter in objective.loss_parameters():
            cap = objective.cap if parameter is objective.network.logit_scale else None
            outputs.append(parameter.float() if cap is None else cap(parameter.float()))
        row = torch.cat([output.reshape(1, -1) for output in outputs], dim=1)
        return sdk.poptorch().identity_loss((row * inputs[-1]).sum(), "none"), row.detach()


class GradCacheLearner(IpuLearner):
    # PopART's own correction counts calls, and would count the first of each step too.
    _corrects_bias_on_device = False
    _steps = 0
    drift = 0.0  # The largest difference so far between the outputs of a step's two calls.

    def _new_module(self, keys: list[str], placement: Placement) -> TrainingModule:
        return GradCacheModule(self._host, keys, self._target.ipu, placement)

    def _options(self, memory_proportion: list[float] | None) -> Any:
        return self._target.training_options(self._settings.accumulation, memory_proportion, output_mode="All")

    def _example_inputs(self, batch: FlatBatch) -> list[Tensor]:
        return [*batch.values(), self._zero_gradient()]

    def _zero_gradient(self) -> Tensor:
        parameters = sum(parameter.numel() for parameter in self._host.loss_parameters())
        return torch.zeros(self._micro_batches, math.prod(self._embeddings_shape) + parameters)

    @property
    def _embeddings_shape(self) -> tuple[int, int, int]:
        """Of one micro-batch: (captions, clips and any hard negatives; B; E)."""
        return (
            3 if self._shape.has_negatives else 2,
            self._settings.batch_size,
            self._host.network.architecture.embed_dim,
        )

    def _step(self, batch: FlatBatch, seed: int, lr_factor: float) -> Tensor:
        inputs = [batch[key] for key in self._module.keys]
        self._hold_optimizer()
        _, outputs = self._call([*inputs, self._zero_gradient()], seed)
        outputs = outputs.clone()  # PopTorch may write the next call's outputs to the same memory.
        losses, gradient = self._loss_and_gradient(outputs, batch)
        self._steps += 1
        self._release_optimizer(lr_factor)
        _, repeated = self._call([*inputs, gradient], seed)
        self.drift = max(self.drift, (repeated - outputs).abs().max().item())
        if self.drift > MOST_DRIFT:
            warn_once("GradCache's two passes gave different embeddings, so its gradient is not exact on these IPUs.")
        return losses

    def _hold_optimizer(self) -> None:
        """Moving averages that decay at a rate of 1 stay as they are, and so do weights at a learning rate of 0."""
        for group in self._optimizer.param_groups:
            group.update(lr=0.0, betas=(1.0, 1.0))

    def _release_optimizer(self, lr_factor: float) -> None:
        """Folds Adam's bias correction into the settings, so that PopART's uncorrected update equals torch's."""
        settings = self._settings
        first, second = (1 - beta**self._steps for beta in settings.betas)
        correction = math.sqrt(second) / first
        for group, peak, decay in zip(self._optimizer.param_groups, self._peak_lrs, self._weight_decays):
            group["betas"] = tuple(settings.betas)
            group["lr"] = peak * lr_factor * correction
            group["eps"] = settings.eps * math.sqrt(second)
            group["weight_decay"] = decay / correction

    def _loss_and_gradient(self, outputs: Tensor, batch: FlatBatch) -> tuple[Tensor, Tensor]:
        """The loss followed by its terms, and the program's gradient input. Every instance computes the whole loss."""
        count = math.prod(self._embeddings_shape)
        parameters = self._host.loss_parameters()
        self._set_host_parameters(outputs[0, count:])
        embeddings = outputs[:, :count].reshape(-1, *self._embeddings_shape).requires_grad_()
        text, video, *negatives = (kind.flatten(0, 1) for kind in embeddings.unbind(dim=1))
        own = Pairs(text, video, Batch.from_flat(batch).targets, *negatives)
        terms = self._host.train()(Encoded(self._with_other_instances(own), {}), self._memory_bank)
        loss = total_loss(terms)
        gradients = torch.autograd.grad(loss, [embeddings, *parameters], allow_unused=True)
        of_embeddings, *of_parameters = (
            torch.zeros_like(value) if gradient is None else gradient
            for value, gradient in zip([embeddings, *parameters], gradients)
        )
        # The IPUs average over all micro-batches. Each holds a share of the embeddings, but all of the parameters.
        columns = [of_embeddings.flatten(1) * self._micro_batches * self._target.distributed.world_size]
        if parameters:
            columns.append(parameters_to_vector(of_parameters).expand(len(outputs), -1))
        return torch.stack([loss, *terms.values()]).detach(), torch.cat(columns, dim=1)

    def _set_host_parameters(self, values: Tensor) -> None:
        parameters = self._host.loss_parameters()
        for parameter, value in zip(parameters, values.split([parameter.numel() for parameter in parameters])):
            parameter.data.copy_(value.reshape(parameter.shape))
        self._host.clamp_logit_scale()

    def _with_other_instances(self, own: Pairs) -> Pairs:
        """A step's pairs, in the order that a single instance would have them."""
        distributed = self._target.distributed
        instances = distributed.all_gather_object(map_tensors(lambda tensor: tensor.detach().clone(), own))
        instances[distributed.rank] = own
        sizes = (distributed.world_size, self._settings.accumulation, -1)
        return map_tensors(lambda rows: rows.unflatten(0, sizes).transpose(0, 1).flatten(0, 2), concatenate(instances))

    def state(self) -> dict[str, Tensor]:
        return {**super().state(), _STEPS: torch.tensor(self._steps)}

    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        super()._load_state(state)
        self._steps = int(state[_STEPS])
