"""The life of a compiled model: every transfer happens when PopTorch's would, and at no other time."""

import copy

import torch

from ._device import Device, Error, Links, Rack
from ._ops import Trace
from ._options import OutputMode


class PoplarExecutor:
    def __init__(self, model, options, training, poptorch_version, optimizer=None, user_model=None):
        self._micro_batches, self._values = options._freeze(), dict(options.values)
        self._model, self._training, self._optimizer = model, training, optimizer
        self._device = self._signature = None
        self._seed = self._values.get("seed", 0)
        if not training and self._values["accumulation"] != 1:
            raise Error("inference takes no gradient accumulation")
        if Links.communicator is not None and options.processes != Links.communicator.size:
            raise Error("under poprun, options must come from popdist")
        if training:
            names = {parameter: name for name, parameter in model.named_parameters()}
            self._names = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
            self._settings = optimizer._settings()
            optimizer._fetch = self._fetch_optimizer

    def compile(self, *args, **kwargs):
        assert not kwargs and self._device is None
        assert all(len(tensor) % self._micro_batches == 0 for tensor in args), "not a combined batch"
        self._signature = [(tensor.shape, tensor.dtype) for tensor in args]
        self._example = [tensor[: len(tensor) // self._micro_batches] for tensor in args]
        probe = copy.deepcopy(self._model).float()
        self._trace = Trace.current = Trace()
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad(), self._trace.watching_gradients():
                probe(*self._example)
        finally:
            Trace.current = None
        changed = any(not torch.equal(a.float(), b.float()) for a, b in zip(probe.buffers(), self._model.buffers()))
        self._refuse_bad_graph(changed)
        self._device = Device(self._model, self._values["replicas"])
        Rack.programs.append(self)
        if "offline" not in self._values:
            self.attachToDevice()

    def _refuse_bad_graph(self, changes_buffers):
        values, ipus = self._values, self._trace.ipus or [0]
        stages = 1 + sum(a != b for a, b in zip([0, *ipus], ipus))
        count = (max(ipus) + 1) * values["replicas"]
        hardware = not values.get("emulated") and "offline" not in values
        faults = {
            "a training graph needs exactly one loss": self._training and self._trace.losses != 1,
            "too little accumulation for the pipeline": self._training and values["accumulation"] < 2 * stages - 1,
            "a pipeline stage is missing from the backward pass": self._training and self._trace.has_gap(),
            "clipping needs another schedule than Serial": self._training
            and self._optimizer.max_grad_norm < float("inf")
            and values.get("accumulateOuterFragmentSettings.schedule") == 1,
            "stages are out of order": ipus != sorted(ipus) and not values["strategy"]._may_return,
            "too few iterations for the pipeline": not self._training and values["iterations"] < stages,
            "buffers that change cannot be broadcast": changes_buffers
            and values["replicas"] > 1
            and values["broadcast"],
            "the IPU Model has no offline target": values.get("emulated") and "offline" in values,
            "the IPU Model is unproven with replicas": values.get("emulated") and values["replicas"] > 1,
            "not a power of two": hardware and count & (count - 1) and not values.get("round"),
            "Failed to acquire enough IPUs": hardware and count > Rack.ipus,
        }
        for fault, found in faults.items():
            if found:
                raise Error(fault)

    def __call__(self, *args, **kwargs):
        assert "offline" not in self._values, "an offline target cannot run"
        if self._device is None:
            self.compile(*args, **kwargs)
        if [(tensor.shape, tensor.dtype) for tensor in args] != self._signature:
            raise Error("the inputs differ from those it was compiled for")
        assert all(tensor.is_contiguous() for tensor in args), "PopTorch would copy the batch, and warn"
        if not self.isAttachedToDevice():
            self.attachToDevice()
        if any(tensor.requires_grad for tensor in args):
            raise Error("an input cannot require a gradient")
        self._meet("run")
        update = self._update if self._training else None
        outputs = self._device.run(args, self._values["iterations"], self._values["accumulation"], update)
        mode = self._values.get("output", OutputMode.Final if self._training else OutputMode.All)
        modes = {OutputMode.All: lambda each: each.flatten(0, 2), OutputMode.Sum: lambda each: each.sum((0, 1))}
        outputs = [modes.get(mode, lambda each: each[-1, -1])(output) for output in outputs]
        outputs = [output.flatten(0, 1) if output.ndim > 1 else output for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _update(self):
        self._device.adamw(self._names, self._optimizer.max_grad_norm, self._optimizer.bias_correction)

    def _meet(self, action):
        Links.meet(action, Rack.programs.index(self))

    def _compiled(self):
        if self._device is None:
            raise Error("not compiled")
        return self._device

    def _weights(self):
        return {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}

    def _fetch_optimizer(self):
        if self.isAttachedToDevice():
            settings = torch.tensor(self._device.settings, dtype=torch.float64)
            self._optimizer._saved = {"ipu_state": copy.deepcopy(self._device.state), "ipu_param": {"all": settings}}

    def isAttachedToDevice(self):
        return Rack.holder is self

    def attachToDevice(self):
        device = self._compiled()
        if Rack.holder is not None:
            raise Error("already attached" if Rack.holder is self else "Failed to acquire IPUs: a program holds them")
        self._meet("attach")
        Rack.holder, device.seed = self, self._seed
        device.upload(self._weights())
        if self._training:
            device.settings, saved = self._settings, self._optimizer._saved
            if saved["ipu_state"] is not None:  # Saved state brings its own settings, over any that were set since.
                device.state = copy.deepcopy(saved["ipu_state"])
                device.settings = saved["ipu_param"]["all"].tolist()

    def detachFromDevice(self):
        if not self.isAttachedToDevice():
            raise Error("not attached")
        if self._training:
            self.copyWeightsToHost()
            self._fetch_optimizer()
        Rack.holder, self._seed = None, self._device.seed
        self._device.wipe()

    def copyWeightsToHost(self):
        if not self.isAttachedToDevice():
            raise Error("not attached")
        self._meet("fetch the weights")
        self._device.download(self._weights())

    def copyWeightsToDevice(self):
        self._compiled().upload(self._weights())

    def setOptimizer(self, optimizer):
        assert optimizer is self._optimizer
        settings = optimizer._settings()
        if settings != self._settings and self.isAttachedToDevice():  # Only a change is sent.
            self._device.settings = settings
        self._settings = settings

    @property
    def rng_state(self):
        return [self._compiled().seed]

    @rng_state.setter
    def rng_state(self, state):
        self._seed = self._compiled().seed = state[0]

    def destroy(self):
        if self.isAttachedToDevice():
            self.detachFromDevice()
        self._device = None


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, True, "double", optimizer)


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options, False, "double")
