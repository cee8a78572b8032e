"""The torch objects of one state, and how they refer to each other."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from .._abi import ROLE_BUFFER
from .._errors import ArgumentError
from .._restore import Restorer
from .._stored import ABSENT
from .._tree import Held, Shape, join, leaves
from . import tensors
from .flat import Slice
from .memory import dtype_named, name_of
from .modules import ModuleView, Recast, clean_name
from .optimizer_load import OptimizerLoad
from .optimizers import OptimizerView, Param

_TENSORS = (torch.Tensor, ShardedTensor, Slice, Recast)


class Scene:
    def __init__(self, objects: list[tuple[str, Any]]) -> None:
        self._owners = [(n, o) for n, o in objects if isinstance(o, nn.Module | nn.Parameter)]
        self._modules: dict[nn.Module, ModuleView] = {}
        self._stepped: set[int] = set()

    def is_tensor(self, node: Any) -> bool:
        return isinstance(node, _TENSORS)

    def hold(self, tensor: Any, name: str) -> tuple[Held, object]:
        if isinstance(tensor, Slice):
            return tensor.hold(name), (id(tensor.member), tensor.unit_name)
        if not isinstance(tensor, Recast):
            return tensors.hold(tensor, name)
        held, tie = tensors.hold(tensor.tensor, name)
        held.dtype = name_of(tensor.dtype)
        return held, tie

    def is_stepped(self, tensor: Any) -> bool:
        """Whether an optimizer in the state steps it."""
        return id(tensor.member.param if isinstance(tensor, Slice) else tensor) in self._stepped

    def allocate(self, dtype: str, shape: Shape, device: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype_named(dtype), device=device or "cpu")

    def module(self, node: Any, name: str) -> ModuleView | None:
        if isinstance(node, nn.Module) and node not in self._modules:
            self._modules[node] = ModuleView(node, name)
        return self._modules[node] if isinstance(node, nn.Module) else None

    def _params_of(self, owner: Any, name: str, prefix: str) -> dict[int, Param]:
        view = self.module(owner, name)  # which also makes FSDP2 put its sharded parameters back
        if not view:
            return {id(owner): Param(owner, name)}
        params = {
            id(tensor): Param(tensor, join(prefix, clean_name(owner, key)))
            for key, tensor in owner.named_parameters()
        }
        for unit in view.units:
            flat = unit.param
            params[id(flat)] = Param(flat, join(prefix, unit.name), unit, None, prefix)
            for tensor, member in zip(flat._params or (), unit.members, strict=False):
                param = Param(tensor, join(prefix, member.name), unit, member, prefix)
                # Without sharding, an original parameter keeps its shape.
                params[id(tensor)] = param if unit.is_sharded else Param(tensor, param.name)
        return params

    def optimizer(self, node: Any, name: str) -> OptimizerView | None:
        """Its parameters have their names in the one module that has them all. Failing that, each
        name starts with its module's key in the state."""
        if not isinstance(node, torch.optim.Optimizer):
            return None
        held = [id(tensor) for group in node.param_groups for tensor in group["params"]]
        self._stepped.update(
            id(p) for group in node.param_groups for p in group["params"] if p.requires_grad
        )
        known: dict[int, Param] = {}
        for key, owner in self._owners:
            params = self._params_of(owner, key, "")
            if params.keys() >= set(held):
                return OptimizerView(node, name, [params[tensor] for tensor in held])
            known = self._params_of(owner, key, key) | known
        if strangers := set(held) - known.keys():
            raise ArgumentError(
                f"'{name}' has {len(strangers)} parameters that no module in the state has, so "
                "they have no names. Put the model itself in the state (exclude= can leave its "
                "tensors out), and make the optimizer after sharding it and after to_empty()"
            )
        return OptimizerView(node, name, [known[tensor] for tensor in held])

    def restore(self, restorer: Restorer, own: Any, stored: Any, name: str) -> Any:
        """For a module or an optimizer, what a load is to fill. Otherwise None."""
        if optimizer := self.optimizer(own, name):
            return OptimizerLoad(restorer, optimizer, stored).wanted
        module = self.module(own, name)
        if not module:
            return None
        module.prepare_load()
        pairs = restorer.pair_children(module.entries, stored, name, True)
        if stored is not ABSENT:
            loaded = {key: pair.value for key, pair in pairs.items()}
            restorer.actions.append(partial(module.finish_load, loaded))
        for key in filter(module.is_buffer, pairs):
            for _, held in leaves(pairs[key].wanted, Held):
                if isinstance(held, Held):
                    held.role = held.role or ROLE_BUFFER
        return {key: pair.wanted for key, pair in pairs.items()}
