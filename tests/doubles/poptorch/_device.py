"""What stands for the hardware: weights that the host cannot see, AdamW written out, and a rack of IPUs."""

import copy
import os

import torch


class Error(Exception):
    pass


class Rack:
    """Tests change these to have other hardware."""

    ipus = 16
    holder = None  # Programs cannot share IPUs.
    programs = []  # All that were compiled.


def over_instances(tensor):
    """The mean over the processes that the popdist double joined."""
    if "DOUBLE_INSTANCES" in os.environ:
        torch.distributed.all_reduce(tensor)
        tensor /= torch.distributed.get_world_size()
    return tensor


class Device:
    def __init__(self, module, replicas):
        # Old torch cannot compute in float16 on a CPU, so only the stored weights are rounded to it.
        self.dtypes = {name: value.dtype for name, value in module.named_parameters()}
        self.module = copy.deepcopy(module).float()
        self.parameters, self.replicas = dict(self.module.named_parameters()), replicas
        self.seed = 0
        self.wipe()

    def wipe(self):
        """All is lost when a program leaves the device."""
        for parameter in self.parameters.values():
            parameter.data.fill_(float("nan"))
        self.buffers, self.state, self.rates = None, {}, None

    def upload(self, weights):
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name].data)
        names = [name for name, _ in self.module.named_buffers()]
        self.buffers = [{name: weights[name].data.clone() for name in names} for _ in range(self.replicas)]

    def download(self, weights):
        for name, value in {**self.parameters, **self.buffers[0]}.items():  # Only the first replica's buffers.
            weights[name].data.copy_(value.data)

    def run(self, inputs, iterations, accumulation, update=None):
        """Each output, as (iterations, accumulation, replicas, ...)."""
        parts = iter(zip(*(tensor.chunk(iterations * accumulation * self.replicas) for tensor in inputs)))
        outputs = []
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(update is not None):
            torch.manual_seed(self.seed)
            for _ in range(iterations):
                for number in range(accumulation * self.replicas):
                    outputs.append(self._forward(next(parts), self.buffers[number % self.replicas]))
                    if update:
                        (outputs[-1][0] / (accumulation * self.replicas)).backward()
                if update:
                    update()
            self.seed = int(torch.randint(2**62, ()))
        return [torch.stack(one).detach().unflatten(0, (iterations, accumulation, -1)) for one in zip(*outputs)]

    def _forward(self, inputs, buffers):
        for name, buffer in self.module.named_buffers():
            buffer.data.copy_(buffers[name])
        output = self.module(*inputs)
        buffers.update({name: buffer.data.clone() for name, buffer in self.module.named_buffers()})
        return output if isinstance(output, tuple) else (output,)

    def adamw(self, groups, max_norm):
        """`groups` have `names`, `betas`, `eps` and `weight_decay`; their rates are the device's own."""
        gradients = {n: over_instances(self.parameters[n].grad) for group in groups for n in group["names"]}
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        for group, rate in zip(groups, self.rates):
            for name in group["names"]:
                weight, gradient = self.parameters[name].data, gradients[name] * min(1, max_norm / (norm + 1e-6))
                step = self.state[f"Step___{name}"] = self.state.get(f"Step___{name}", torch.zeros(())) + 1
                unbiased = []
                for order, beta in enumerate(group["betas"], 1):
                    key = f"Accl{order}___{name}"
                    self.state[key] = beta * self.state.get(key, 0) + (1 - beta) * gradient**order
                    unbiased.append(self.state[key] / (1 - beta ** float(step)))
                change = unbiased[0] / (unbiased[1].sqrt() + group["eps"]) + group["weight_decay"] * weight
                weight.copy_((weight - rate * change).to(self.dtypes[name]))
        self.module.zero_grad(set_to_none=True)
