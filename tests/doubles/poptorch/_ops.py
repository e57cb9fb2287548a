"""Marks on a model. They do nothing but note themselves while it is being compiled."""

from contextlib import contextmanager

import torch

from ._device import Error


class Trace:
    current = None

    def __init__(self):
        self.ipus, self.losses, self.checkpoints = [], 0, 0
        self.with_backward = set()  # The blocks, by number, in which something is kept for a backward pass.

    @contextmanager
    def watching_gradients(self):
        def keep(tensor):
            self.with_backward.add(len(self.ipus) - 1)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            yield

    def has_gap(self):
        """PopART numbers the backward stages too, and every number must have an operator."""
        changes = [after != before for before, after in zip([None, *self.ipus], self.ipus)]
        stages = {sum(changes[: block + 1]) for block in self.with_backward}
        return bool(stages) and stages != set(range(min(stages), sum(changes) + 1))


class _Mark:
    def __init__(self, ipu):
        self.ipu = ipu

    def __call__(self, module, inputs):
        if Trace.current:
            Trace.current.ipus.append(self.ipu)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    assert isinstance(ipu_id, int) and ipu_id >= 0 and isinstance(user_id, str)
    if any(isinstance(hook, _Mark) for hook in layer_to_call._forward_pre_hooks.values()):
        raise Error("the module already begins a block")
    layer_to_call.register_forward_pre_hook(_Mark(ipu_id))
    return layer_to_call


def recomputationCheckpoint(*tensors):
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("only tensors can be kept")
    if Trace.current:
        Trace.current.checkpoints += 1
    return tensors[0] if len(tensors) == 1 else tensors


def identity_loss(x, reduction):
    if Trace.current:
        Trace.current.losses += 1
    return {"none": x, "mean": x.mean(), "sum": x.sum()}[reduction]
