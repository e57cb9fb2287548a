"""What stands for the hardware: weights that the host cannot see, AdamW written out, and a rack of IPUs."""

import copy
import time

import torch


class Error(Exception):
    pass


class Rack:
    """Tests change these to have other hardware."""

    ipus = 16
    holder = None  # Programs cannot share IPUs.
    programs = []  # All that were compiled.


class Links:
    """What joins the IPUs of poprun's instances."""

    communicator = None

    @classmethod
    def meet(cls, *action):
        """A program spans all instances, so each must do the same to it at the same time."""
        if cls.communicator is None:
            return
        arrival, deadline = cls.communicator.Ibarrier(), time.monotonic() + 60
        while not arrival.Test():
            if time.monotonic() > deadline:
                raise Error(f"Host sync timed out: another instance never came to {action}")
            time.sleep(0.001)
        if len(set(actions := cls.communicator.allgather(action))) > 1:
            raise Error(f"instances are out of step: {actions}")

    @classmethod
    def mean(cls, gradients):
        if cls.communicator is None:
            return gradients
        each = cls.communicator.allgather({name: value.numpy() for name, value in gradients.items()})
        return {name: sum(torch.as_tensor(one[name]) for one in each) / len(each) for name in gradients}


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
        self.buffers, self.state, self.settings = None, {}, None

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
        # An integer buffer is compiled as a constant, and what is written to it is lost.
        buffers.update({name: b.data.clone() for name, b in self.module.named_buffers() if b.is_floating_point()})
        return output if isinstance(output, tuple) else (output,)

    def adamw(self, names_of_groups, max_norm, corrects_bias):
        """Each group's `lr`, `betas`, `eps` and `weight_decay` are those that the device was last sent."""
        gradients = Links.mean({name: self.parameters[name].grad for names in names_of_groups for name in names})
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        for names, (rate, *betas, eps, decay) in zip(names_of_groups, self.settings):
            for name in names:
                weight, gradient = self.parameters[name].data, gradients[name] * min(1, max_norm / (norm + 1e-6))
                if corrects_bias:  # Every call counts, whatever its learning rate.
                    self.state[f"Step___{name}"] = self.state.get(f"Step___{name}", torch.zeros(())) + 1
                moments = []
                for order, beta in enumerate(betas, 1):
                    key = f"Accl{order}___{name}"
                    self.state[key] = beta * self.state.get(key, 0) + (1 - beta) * gradient**order
                    correction = 1 - beta ** float(self.state[f"Step___{name}"]) if corrects_bias else 1
                    moments.append(self.state[key] / correction)
                change = moments[0] / (moments[1].sqrt() + eps) + decay * weight
                weight.copy_((weight - rate * change).to(self.dtypes[name]))
        self.module.zero_grad(set_to_none=True)
