"""The torch objects of one state, and how they refer to each other."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._abi import ROLE_OPTIMIZER, ROLE_PARAMETER, ROLE_RNG, ROLE_UNKNOWN
from .._checkpoint import StoredTensor
from .._describe import Within, is_stateful
from .._records import Record
from .._restore import Pair, Restorer
from .._stored import ABSENT
from .._tree import Held
from . import generators, optimizer_casts, subclass_load, subclasses, tensors, zero
from .flat import Slice
from .memory import dtype_named, name_of
from .module_load import ModuleLoad
from .modules import Recast
from .optimizer_load import OptimizerLoad
from .optimizers import OptimizerView
from .owners import Owners
from .wrapped import Wrapped

_TENSORS = (torch.Tensor, ShardedTensor, Slice, Recast)


class Scene:
    is_composite = staticmethod(subclasses.is_composite)

    def __init__(self) -> None:
        self.wrapped = Wrapped([])
        self.owners = Owners([], [])
        self._stepped: dict[int, int] = {}

    def meet(self, objects: list[tuple[str, Any]]) -> None:
        """Takes all that is in the caller's own containers, by name."""
        self.wrapped = Wrapped([node for _, node in objects if is_stateful(node)])
        self.owners = Owners(objects, self.wrapped.modules)

    def is_tensor(self, node: Any) -> bool:
        return isinstance(node, _TENSORS)

    def is_sharded(self, tensor: Any) -> bool:
        return isinstance(tensor, DTensor | ShardedTensor | Slice)

    def is_generator(self, node: Any) -> bool:
        return isinstance(node, torch.Generator)

    def hold(self, tensor: Any, name: str) -> tuple[Held, object]:
        if isinstance(tensor, Slice):
            return tensor.hold(name), (id(tensor.member), tensor.unit_name)
        if not isinstance(tensor, Recast):
            return tensors.hold(tensor, name)
        held, tie = tensors.hold(tensor.tensor, name)
        held.dtype = name_of(tensor.dtype)
        return held, tie

    def take_generator_apart(self, generator: torch.Generator) -> tuple[Record, int]:
        return generators.take_apart(generator), ROLE_RNG

    def take_composite_apart(self, tensor: torch.Tensor, name: str) -> tuple[Record, int]:
        role = ROLE_PARAMETER if isinstance(tensor, nn.Parameter) else self.stepped_as(tensor)
        return subclasses.take_apart(tensor, name), role

    def stepped_as(self, tensor: Any) -> int:
        """Its role, if it is what an optimizer in the state steps, or that optimizer's state."""
        key = id(tensor.member.param if isinstance(tensor, Slice) else tensor)
        return self._stepped.get(key, ROLE_UNKNOWN)

    def state_dict(self, node: Any, within: Within) -> tuple[Any, list[Optimizer]]:
        """Of an object, and the optimizers that have a part in it."""
        entries, optimizers = self.wrapped.state_dict(node, unwrap=not within.per_rank)
        is_own = entries in self.wrapped
        for optimizer in optimizers or [node] * is_own:
            params = (param for group in optimizer.param_groups for param in group["params"])
            self._stepped |= {id(param): ROLE_PARAMETER for param in params if param.requires_grad}
            for slots in () if is_own else optimizer.state.values():
                if isinstance(slots, dict):
                    self._stepped |= dict.fromkeys(map(id, slots.values()), ROLE_OPTIMIZER)
        return entries, optimizers

    def load_state_dict(self, node: Any, entries: Any, optimizers: list[Optimizer]) -> None:
        with contextlib.ExitStack() as stack:
            for optimizer in {id(each): each for each in optimizers}.values():
                if not zero.is_zero(optimizer):
                    stack.enter_context(optimizer_casts.exact(optimizer))
            node.load_state_dict(entries)

    def optimizer(self, node: Any, name: str) -> OptimizerView | None:
        """If `node` is an optimizer's part of what state_dict() gave."""
        if node not in self.wrapped:
            return None
        optimizer, is_wrapped = self.wrapped.optimizer_of(node)
        held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if (params := self.owners.name(list(map(id, held)))) is not None:
            return OptimizerView(optimizer, node, name, params)
        strangers = [tensor for tensor in held if tensor not in self.owners]
        return OptimizerView.by_position(optimizer, node, name, strangers, is_wrapped)

    def restore(
        self, restorer: Restorer, own: Any, stored: Any, name: str, within: Within
    ) -> Pair | None:
        """For a module, an optimizer's state_dict(), a generator or a tensor with inner tensors."""
        if optimizer := self.optimizer(own, name):
            if stored is ABSENT:
                return Pair({"param_groups": {0: {"params": None}}}, own)
            return OptimizerLoad(restorer, optimizer, stored).pair
        if module := self.owners.module(own, name):
            return Pair(ModuleLoad(restorer, module, stored, name).wanted, own)
        if self.is_generator(own):
            return generators.load(restorer, own, stored, name)
        if isinstance(own, torch.Tensor) and subclass_load.is_needed(own, stored):
            return subclass_load.fill(restorer, own, stored, name, within)
        return None

    def adopt(self, restorer: Restorer, stored: Any, name: str, within: Within) -> Pair | None:
        """For the record of a generator or of a tensor, where the state has none."""
        if generators.is_record(stored):
            return generators.load(restorer, None, stored, name)
        if not subclasses.is_record(stored):
            return None
        like = None
        if within.lent and subclasses.is_by_shard(stored):
            like = self.owners.layout_for(restorer, name, stored[subclasses.SHAPE], must=True)
        return subclass_load.load(restorer, None, like, stored, name, within)

    def is_weight(self, tensor: Any) -> bool:
        """Whether its shape is the model's business, and not the checkpoint's."""
        is_fixed = isinstance(tensor, nn.Parameter | Recast) or self.is_sharded(tensor)
        return is_fixed or self.wrapped.role_of(tensor) == ROLE_PARAMETER

    def allocate(
        self, restorer: Restorer, stored: StoredTensor, name: str, device: Any, within: Within
    ) -> torch.Tensor:
        """Room for a tensor that the state lacks. An object gets a shard where it had one."""
        dtype = dtype_named(stored.dtype)
        was_sharded = restorer.was_sharded(stored)
        if within.lent and was_sharded is not False:
            like = self.owners.layout_for(restorer, name, stored.shape, must=bool(was_sharded))
            if like is not None:
                return tensors.empty_like(like, dtype)
        return torch.empty(stored.shape, dtype=dtype, device=device or "cpu")

    def drop_caches(self) -> None:
        """After a load: what tensor subclasses have derived from their old values."""
        for tensor in self.owners.tensors():
            tensors.drop_caches(tensor)
