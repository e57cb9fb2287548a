"""Fully sharded data parallelism (FSDP2): each process holds a part of every weight of the backbones."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from freezeframe.backends.base import Backend
from freezeframe.backends.distributed import TorchDistributed
from freezeframe.backends.weights import Weights
from freezeframe.models.backbones import HEAD_NAMES
from freezeframe.models.dual_encoder import DualEncoder

_NO_UNIT = -1


def is_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_shard(whole: Tensor, like: Any) -> Tensor:
    """From a tensor that every process has."""
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def whole_on_main_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Every process calls it, and the others get nothing. A device has room for only one whole tensor at a time."""
    whole = {}
    for name, tensor in tensors.items():
        gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if torch.distributed.get_rank() == 0:
            whole[name] = gathered.cpu()
    return whole


class ShardedWeights(Weights):
    """Shards a network in place, block by block, so that it never has to fit one device.

    A backbone gathers each block's weights as it comes to it, which all processes must do together. In training they
    do. In scoring each has other clips, so they first agree on the block, and those that do not need it join in.
    """

    def __init__(self, network: DualEncoder, backend: Backend) -> None:
        plain = backend.distributed
        assert isinstance(plain, TorchDistributed)
        super().__init__(network, plain)
        backend.distributed = replace(plain, before_gathering=partial(self._join_others_until, _NO_UNIT))
        self._device = backend.device.torch_device
        mesh = init_device_mesh(self._device.type, (plain.world_size,))
        is_shared = network.shared.library is not None
        roots: list[Any] = [network.shared] if is_shared else [network.text, network.video]
        heads = {getattr(root, name) for root in roots for name in HEAD_NAMES if hasattr(root, name)}
        # FSDP cannot shard a scalar, and the heads run outside their backbone's `forward`.
        whole = {weight for weight in network.parameters() if weight.ndim == 0}
        whole.update(weight for head in heads for weight in head.parameters())
        blocks = [block for root in roots for block in _blocks_in(root, heads)]
        for unit in (*blocks, *roots):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        network.shared.forget_parameters()
        network.to(self._device)
        self._units: list[Any] = [*roots, *blocks]
        for number, unit in enumerate(self._units):
            unit.register_forward_pre_hook(partial(self._before_unit, number), prepend=True)
        if is_shared:
            register_fsdp_forward_method(network.shared, "encode")
            roots[0].encode = partial(self._in_turn, roots[0].encode)

    def _before_unit(self, number: int, *_: object) -> None:
        if not self.network.training:
            self._join_others_until(number)

    def _in_turn(self, encode: Callable[..., Tensor], *arguments: Any) -> Tensor:
        self._before_unit(0)
        return encode(*arguments)

    def _join_others_until(self, own: int) -> None:
        """Blocks have higher numbers than backbones. So a backbone's turn comes only once nobody is inside one."""
        while (wanted := self.distributed.all_reduce_max([own])[0]) != own:
            self._units[wanted].unshard()
            self._units[wanted].reshard()

    @contextmanager
    def whole_in_main(self, to_change: bool = False) -> Iterator[bool]:
        """Whole tensors on the host stand in for the shards, so that a model is saved as any other is."""
        self._join_others_until(_NO_UNIT)
        named = self.network.named_parameters(remove_duplicate=False)
        shards: dict[str, Any] = {name: weight for name, weight in named if is_shard(weight)}
        state: Any = get_model_state_dict(
            self.network, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        is_main = self.distributed.is_main
        # By shard, so that tied weights stay one.
        stand_ins = {shard: nn.Parameter(state[name], shard.requires_grad) for name, shard in shards.items() if is_main}
        with self._replaced({name: stand_ins[shard] for name, shard in shards.items()} if is_main else {}):
            yield is_main
        if to_change:
            self._scatter(shards, stand_ins)

    @contextmanager
    def _replaced(self, weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
        before = {name: self.network.get_parameter(name) for name in weights}
        try:
            _set_parameters(self.network, weights)
            yield
        finally:
            _set_parameters(self.network, before)

    @torch.no_grad()
    def _scatter(self, shards: Mapping[str, Any], whole: Mapping[Tensor, Tensor]) -> None:
        for shard in shards.values():
            source = whole[shard].detach() if whole else torch.empty(shard.shape, dtype=shard.dtype)
            shard.copy_(distribute_tensor(source, shard.device_mesh, shard.placements, src_data_rank=0))
        for name, value in self.network.state_dict().items():
            if name not in shards:
                torch.distributed.broadcast(value, 0)


def _blocks_in(module: nn.Module, heads: set[nn.Module]) -> Iterator[nn.Module]:
    """The members of its outermost lists of layers, which in a transformer are the blocks."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (block for block in child if type(block).forward is not nn.Module.forward)
        elif child not in heads:
            yield from _blocks_in(child, heads)


def _set_parameters(network: nn.Module, weights: Mapping[str, nn.Parameter]) -> None:
    for name, weight in weights.items():
        owner, _, own_name = name.rpartition(".")
        setattr(network.get_submodule(owner), own_name, weight)
