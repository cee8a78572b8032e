"""The torch objects of one state, and how they refer to each other."""

import contextlib
from functools import cached_property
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
from .._tree import Held, Shape, join
from . import generators, optimizer_casts, subclass_load, subclasses, tensors, zero
from .flat import Slice
from .memory import dtype_named, name_of
from .module_load import ModuleLoad
from .modules import ModuleView, Recast, clean_name
from .optimizer_load import OptimizerLoad
from .optimizers import OptimizerView, Param
from .wrapped import Wrapped

_TENSORS = (torch.Tensor, ShardedTensor, Slice, Recast)


class Scene:
    is_composite = staticmethod(subclasses.is_composite)

    def __init__(self) -> None:
        self.wrapped = Wrapped([])
        self._owners: list[tuple[str, Any]] = []
        self._modules: dict[nn.Module, ModuleView] = {}
        self._params: dict[tuple[int, str], dict[int, Param]] = {}
        self._stepped: dict[int, int] = {}

    def meet(self, objects: list[tuple[str, Any]]) -> None:
        """Takes all that is in the caller's own containers, by name."""
        self._owners = [(n, o) for n, o in objects if isinstance(o, nn.Module | torch.Tensor)]
        self.wrapped = Wrapped([node for _, node in objects if is_stateful(node)])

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

    def module(self, node: Any, name: str) -> ModuleView | None:
        if isinstance(node, nn.Module) and node not in self._modules:
            self._modules[node] = ModuleView(node, name)
        return self._modules[node] if isinstance(node, nn.Module) else None

    def _params_of(self, owner: Any, name: str, prefix: str) -> dict[int, Param]:
        view = self.module(owner, name)  # which also makes FSDP2 put its sharded parameters back
        if not view:
            return {id(owner): Param(owner, name)}
        if (id(owner), prefix) in self._params:
            return self._params[id(owner), prefix]
        params = self._params[id(owner), prefix] = {
            id(tensor): Param(tensor, join(prefix, clean_name(view.module, key)))
            for key, tensor in view.module.named_parameters()
        }
        for unit in view.units:
            flat = unit.param
            params[id(flat)] = Param(flat, join(prefix, unit.name), unit, None, prefix)
            for tensor, member in zip(flat._params or (), unit.members, strict=False):
                param = Param(tensor, join(prefix, member.name), unit, member, prefix)
                # Without sharding, an original parameter keeps its shape.
                params[id(tensor)] = param if unit.is_sharded else Param(tensor, param.name)
        return params

    def _index(self, owners: list[tuple[str, Any]]) -> dict[int, list[tuple[str, Any]]]:
        index: dict[int, list[tuple[str, Any]]] = {}
        for owner in owners:
            for tensor in self._params_of(owner[1], owner[0], ""):
                index.setdefault(tensor, []).append(owner)
        return index

    @cached_property
    def _owners_of(self) -> dict[int, list[tuple[str, Any]]]:
        """A plain tensor in the state gives its name only where no module or parameter does."""
        named = [owner for owner in self._owners if isinstance(owner[1], nn.Module | nn.Parameter)]
        return self._index(self._owners) | self._index(named)

    @cached_property
    def _wrapped_owners_of(self) -> dict[int, list[tuple[str, Any]]]:
        index: dict[int, list[tuple[str, Any]]] = {}
        for module in self.wrapped.modules:
            for tensor in module.parameters():
                index.setdefault(id(tensor), []).append(("", module))
        return index

    def _in_one(self, owners: list[tuple[str, Any]], held: list[int]) -> list[Param] | None:
        for name, owner in owners:
            params = self._params_of(owner, name, "")
            if all(tensor in params for tensor in held):
                return [params[tensor] for tensor in held]
        return None

    def _name(self, held: list[int]) -> list[Param] | None:
        """Parameters have their names in the one module that has them all. Failing that, each name
        starts with its module's key in the state. Last comes a module inside another object."""
        first = held[0] if held else 0
        if params := self._in_one(self._owners_of.get(first, []), held):
            return params
        if all(tensor in self._owners_of for tensor in held):
            owners = ((tensor, *self._owners_of[tensor][0]) for tensor in held)
            return [self._params_of(owner, name, name)[tensor] for tensor, name, owner in owners]
        return self._in_one(self._wrapped_owners_of.get(first, []), held)

    def optimizer(self, node: Any, name: str) -> OptimizerView | None:
        """If `node` is an optimizer's part of what state_dict() gave."""
        if node not in self.wrapped:
            return None
        optimizer, is_wrapped = self.wrapped.optimizer_of(node)
        held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if (params := self._name(list(map(id, held)))) is not None:
            return OptimizerView(optimizer, node, name, params)
        strangers = [tensor for tensor in held if id(tensor) not in self._owners_of]
        return OptimizerView.by_position(optimizer, node, name, strangers, is_wrapped)

    def restore(
        self, restorer: Restorer, own: Any, stored: Any, name: str, within: Within
    ) -> Pair | None:
        """For a module, an optimizer's state_dict(), a generator or a tensor with inner tensors."""
        if optimizer := self.optimizer(own, name):
            if stored is ABSENT:
                return Pair({"param_groups": {0: {"params": None}}}, own)
            return OptimizerLoad(restorer, optimizer, stored).pair
        if module := self.module(own, name):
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
            like = self._layout_for(restorer, name, stored[subclasses.SHAPE], must=True)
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
            like = self._layout_for(restorer, name, stored.shape, must=bool(was_sharded))
            if like is not None:
                return tensors.empty_like(like, dtype)
        return torch.empty(stored.shape, dtype=dtype, device=device or "cpu")

    @cached_property
    def _sharded(self) -> dict[Shape, list[tuple[str, Any]]]:
        """The sharded parameters, with their names, by shape."""
        found: dict[Shape, list[tuple[str, Any]]] = {}
        for name, owner in (*self._owners, *(("", module) for module in self.wrapped.modules)):
            params = owner.named_parameters() if isinstance(owner, nn.Module) else [(name, owner)]
            for key, param in params:
                if isinstance(param, DTensor):
                    clean = key if param is owner else clean_name(owner, key)
                    found.setdefault(tuple(param.shape), []).append((clean, param))
                elif tensors.is_flattened(param):
                    found.setdefault((-1,), [])
        return found

    def _layout_for(self, restorer: Restorer, name: str, shape: Shape, must: bool) -> Any:
        """The parameter that a new entry is laid out as: the one that it is named after, or any of
        its shape if they agree. None where it is to be whole."""
        alike = self._sharded.get(tuple(shape), [])
        if named := [
            (len(key), at) for at, (key, _) in enumerate(alike) if f".{key}." in f".{name}."
        ]:
            return alike[max(named)[1]][1]
        if not must or not self._sharded:
            return None
        if len({(param.device_mesh, param.placements) for _, param in alike}) == 1:
            return alike[0][1]
        raise restorer.mismatch(
            name, "it was sharded, and no parameter shows how; have its object make it first"
        )

    def drop_caches(self) -> None:
        """After a load: what tensor subclasses have derived from their old values."""
        owners = [owner for _, owner in self._owners]
        for owner in (*owners, *self._modules, *self.wrapped.modules):
            for tensor in owner.parameters() if isinstance(owner, nn.Module) else [owner]:
                tensors.drop_caches(tensor)
