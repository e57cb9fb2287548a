import torch


class AdamW:
    """Holds settings and a copy of the device's state. It has no `step`."""

    def __init__(
        self,
        params,
        lr=None,
        betas=None,
        eps=None,
        weight_decay=None,
        amsgrad=None,
        maximize=None,
        foreach=None,
        capturable=None,
        differentiable=None,
        fused=None,
        loss_scaling=None,
        bias_correction=None,
        accum_type=None,
        first_order_momentum_accum_type=None,
        second_order_momentum_accum_type=None,
        max_grad_norm=None,
    ):
        assert isinstance(betas, tuple) and not amsgrad and accum_type in (None, torch.float16, torch.float32)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self.param_groups = [{**defaults, **group} for group in params]
        self.loss_scaling, self.max_grad_norm = loss_scaling, max_grad_norm or float("inf")
        self.bias_correction = bias_correction is not False
        self._saved, self._fetch = {"ipu_state": None, "ipu_param": None}, lambda: None

    def _settings(self):
        rows = [[group["lr"], *group["betas"], group["eps"], group["weight_decay"]] for group in self.param_groups]
        assert all(isinstance(group["betas"], tuple) and group["eps"] > 0 for group in self.param_groups)
        assert min(map(min, rows)) >= 0
        return rows

    def state_dict(self):
        self._fetch()
        return {**self._saved, "state": {}, "param_groups": [{**group, "params": []} for group in self.param_groups]}

    def load_state_dict(self, state):
        if not {"ipu_state", "ipu_param"} <= state.keys():
            raise RuntimeError("not the state of an IPU optimizer")
        self._saved = {part: state[part] for part in self._saved}
        for group, saved in zip(self.param_groups, state["param_groups"]):
            group["lr"] = saved["lr"]
