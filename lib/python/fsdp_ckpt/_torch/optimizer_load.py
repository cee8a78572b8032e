"""Building an optimizer's state from a checkpoint, whether or not it has ever stepped."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from .._abi import ROLE_OPTIMIZER
from .._checkpoint import StoredTensor
from .._dtypes import dtype_named
from .._errors import MismatchError
from .._records import is_record, put_together
from .._report import Finding
from .._restorer import Pair, Restorer, same
from .._stored import ABSENT, Elsewhere, unwrap
from .._tree import PerRank, items, join, strays
from .._walker import Within
from . import subclass_load, subclasses, tensors
from .modules import LOAD_HOOKS
from .optimizer_groups import WITHIN, Groups
from .optimizers import LAYOUT, OptimizerView
from .slots import Kind, Param, SlotPath, flatten, put

# Each of torch's elementwise optimizers keeps one of these, in its parameter's shape.
_MOMENTS = {"exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax"}


class OptimizerLoad:
    """`pair` has what the optimizer's load_state_dict() is to get."""

    def __init__(self, restorer: Restorer, view: OptimizerView, stored: Any) -> None:
        self._restorer, self._view = restorer, view
        self._find = restorer.stored.find
        self._groups = Groups(restorer, view, stored)
        self._state_name = join(view.name, "state")
        self._stored_state = unwrap(self._find(stored, "state", self._state_name))
        if self._stored_state is ABSENT and restorer.stored.keeps_keys:
            if not restorer.selection.filters and self._groups.owners:
                said = f"the checkpoint has no '{self._state_name}', so the moments start afresh"
                restorer.findings.append(Finding("reset", self._state_name, said))
        hooked = any(vars(view.optimizer).get(f"_optimizer{hooks}") for hooks in LOAD_HOOKS)
        self._is_torch_s = type(view.optimizer).__module__.startswith("torch.optim.") and not hooked
        self._target_state: dict[Any, Any] = {}
        self._states: dict[Any, Any] = {}
        for index in view.owned:
            param, own = view.params[index], view.states.get(index, {})
            state = self._load_param(param, dict(flatten(own)))
            if state and not param.is_elsewhere:
                self._states[index] = self._closed(state, own, self._name(param.name, ()))
        self._load_shared_state()
        target = {"state": self._target_state, "param_groups": self._groups.target}
        packed = {"state": self._states, "param_groups": self._groups.load()}
        extras = restorer.pair_children(view.extras, stored, view.name, WITHIN)
        pair = Pair(target | extras.target, packed | extras.value)
        self.pair = restorer.add_entries(pair, strays(pair.value, stored), view.name, WITHIN)

    def _key(self, owner: str) -> str:
        return self._groups.keys.get(owner, owner)

    def _name(self, owner: str, path: SlotPath) -> str:
        return ".".join(map(str, (self._state_name, self._key(owner), *path)))

    def _put_target(self, owner: str, path: SlotPath, target: Any) -> None:
        put(self._target_state, (self._key(owner), *path), target)

    def _stored_slots(self, owner: str) -> dict[SlotPath, Any]:
        if self._groups.keys and owner not in self._groups.keys:
            return {}
        stored = unwrap(self._find(self._stored_state, self._key(owner), self._name(owner, ())))
        return dict(flatten(stored)) if isinstance(stored, dict) else {}

    def _closed(self, node: Any, own: Any, name: str) -> Any:
        """With the containers that flatten() has opened."""
        if type(node) is not dict:
            return node
        ours = own if isinstance(own, dict) else {}
        node = {key: self._closed(c, ours.get(key), join(name, key)) for key, c in node.items()}
        return put_together(node, name, own) if is_record(node) else node

    def _is_another_s(self, param: Param) -> bool:
        """Ranks may have their own experts under one name, and ours may never have stepped."""
        stored = self._restorer.stored
        if param.is_sharded or not stored.saved_by_others(self._name(param.name, ())):
            return False
        return stored.differs(self._view.owners.full_name(param.tensor))

    def _load_param(self, param: Param, own: dict[SlotPath, Any]) -> dict[Any, Any]:
        if self._is_another_s(param):
            return {}
        by_owner = {name: self._stored_slots(name) for name in {*param.names, param.name}}
        self._check_own_entries(param, by_owner)
        # What a filter hides stays as it is. All else that the checkpoint lacks was absent.
        takes = self._restorer.selection.takes
        loaded = {
            path: value
            for path, value in own.items()
            if not any(takes(self._name(name, path)) for name in param.names)
        }
        for path in dict.fromkeys(path for name in sorted(by_owner) for path in by_owner[name]):
            stored = by_owner[param.name].get(path, ABSENT)
            is_flat = stored is not ABSENT and param.name not in param.names
            if is_flat or isinstance(stored, PerRank):
                value = self._adopt(param, param.name, path, stored)
                if path == (LAYOUT,) or (value is None and isinstance(stored, PerRank)):
                    continue
            else:
                slots = {name: by_owner[name].get(path, ABSENT) for name in param.names}
                value = self._load_slot(param, path, slots, own.get(path))
            if value is not ABSENT:
                loaded[path] = value
        state: dict[Any, Any] = {}
        for path, value in loaded.items():
            put(state, path, value)
        return state

    def _check_own_entries(self, param: Param, by_owner: dict[str, dict[SlotPath, Any]]) -> None:
        for owner, slots in by_owner.items():
            layout = slots.get((LAYOUT,))
            for path, stored in slots.items():
                if not isinstance(stored, PerRank) or path == (LAYOUT,):
                    continue
                if isinstance(stored, Elsewhere):
                    why = f"each of {stored.ranks} ranks had its own"
                elif owner != param.name or (layout and layout.value != param.layout()):
                    why = "it belongs to another part of the parameter than this rank now holds"
                else:
                    continue
                self._refuse(self._name(owner, path), f"{why}, and it cannot be resharded")

    def _refuse(self, name: str, why: str) -> None:
        raise MismatchError(
            f"cannot load '{name}': {why}. Resume with the layout that it was saved in, or leave "
            f"the optimizer's state out with exclude='{self._state_name}.*'"
        )

    def _adopt(self, param: Param, owner: str, path: SlotPath, stored: Any) -> Any:
        if type(stored) is Kind:
            return stored
        # load_state_dict() moves a step to the device if the optimizer wants it there.
        device = None if path == ("step",) else param.tensor.device
        # FSDP1's optim_state_dict() ties the steps of a unit, and each parameter would count them.
        within = Within(role=ROLE_OPTIMIZER, device=device, keeps_ties=False)
        within = within._replace(in_object=not isinstance(stored, PerRank | StoredTensor))
        target, value = self._restorer.adopt(stored, ABSENT, self._name(owner, path), within)
        self._put_target(owner, path, target)
        return value

    def _load_slot(self, param: Param, path: SlotPath, slots: dict[str, Any], own: Any) -> Any:
        """`slots` has what is stored for each of the parameter's names."""
        first_name, first = next((n, slot) for n, slot in slots.items() if slot is not ABSENT)
        name = self._name(first_name, path)
        if lacking := [owner for owner, slot in slots.items() if slot is ABSENT]:
            self._refuse(name, f"'{lacking[0]}' lacks it, and they are now one flat parameter")
        if subclasses.is_record(first) and not self._restorer.selection.excludes(name):
            return self._load_composite(param, path, first, own)
        shapes = [member.shape for member in param.members.values()] or [param.tensor.shape]
        found = [getattr(slot, "shape", None) for slot in slots.values()]
        if found == shapes and path != ("step",):
            return self._load_elementwise(param, path, slots, own)
        if self._is_torch_s and path[0] in _MOMENTS and None not in found:
            raise MismatchError(
                f"'{name}' is {list(first.shape)} in the checkpoint, but its parameter is "
                f"{list(shapes[0])}. Give the optimizer the parameters that it had, in their "
                f"order, or leave its state out with exclude='{self._state_name}.*'"
            )
        if isinstance(first, StoredTensor) and first.shape and (param.is_sharded or param.unit):
            return self._load_factor(param, path, first_name, first, own)
        if odd := [owner for owner, slot in slots.items() if not same(slot, first)]:
            self._refuse(name, f"it differs for '{odd[0]}', and they are now one flat parameter")
        return [self._adopt(param, owner, path, slot) for owner, slot in slots.items()][0]

    def _load_composite(self, param: Param, path: SlotPath, stored: Any, own: Any) -> Any:
        """A tensor subclass with inner tensors."""
        name = self._name(param.name, path)
        like = own if isinstance(own, DTensor) else param.tensor
        if tuple(stored[subclasses.SHAPE]) != like.shape or param.unit:
            if param.is_sharded or len(param.names) > 1:
                self._refuse(name, "a tensor subclass cannot be cut into this parameter's shards")
            like = None
        target, value = subclass_load.load(self._restorer, own, like, stored, name, WITHIN)
        self._put_target(param.name, path, target)
        return value

    def _load_elementwise(self, param: Param, path: SlotPath, slots: Any, own: Any) -> Any:
        is_usable = isinstance(own, torch.Tensor) and tuple(own.shape) == param.slot_shape()
        is_usable = is_usable and not subclasses.is_composite(own)
        first = next(iter(slots.values()))
        if not self._is_torch_s:
            self._restorer.probe(first)
        dtype = dtype_named(first.dtype)
        if self._restorer.cast and dtype.is_floating_point and dtype.itemsize > 1:
            dtype = (param.unit.shard if param.unit else param.tensor).dtype
        if is_usable:
            slot = own
        elif param.unit:
            slot = param.unit.shard.new_zeros(param.slot_shape(), dtype=dtype)
        else:
            slot = tensors.empty_like(param.tensor, dtype)
        places = param.slices(slot, self._view.name, path) if param.unit else {param.name: slot}
        for owner, place in places.items():
            self._add_target(owner, path, place, slots[owner])
        return slot

    def _load_factor(self, param: Param, path: SlotPath, owner: str, stored: Any, own: Any) -> Any:
        """A whole tensor of another shape than its sharded parameter, such as Adafactor's rows."""
        whole = param.tensor
        if not isinstance(own, DTensor):
            broadcasts = len(stored.shape) == whole.ndim and all(
                size in (1, full) for size, full in zip(stored.shape, whole.shape, strict=True)
            )
            if not isinstance(whole, DTensor) or not broadcasts:
                why = f"its shape {stored.shape} does not say which part of it a rank needs"
                self._refuse(self._name(owner, path), why)
            local = torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device=whole.device)
            mesh = whole.device_mesh
            own = DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim)
        self._add_target(owner, path, own, stored)
        return own

    def _add_target(self, owner: str, path: SlotPath, place: Any, stored: Any) -> None:
        name = self._name(owner, path)
        held = tensors.hold(place, name) if isinstance(place, torch.Tensor) else place.hold(name)
        held.role = ROLE_OPTIMIZER
        self._restorer.fit(held, stored, name)
        self._put_target(owner, path, held)

    def _load_shared_state(self) -> None:
        """As with a parameter's state, what the checkpoint lacks was absent."""
        restorer, own = self._restorer, self._view.shared_state()
        pair = Pair(self._target_state, self._states)
        for key, value in own.items():
            name = join(self._state_name, key)
            stored = self._find(self._stored_state, key, name)
            if stored is not ABSENT or not restorer.selection.takes(name):
                pair.target[key], pair.value[key] = restorer.pair(value, stored, name, WITHIN)
        owners = self._groups.owners
        new = {
            key: stored
            for key, stored in strays({*own, *(owners or ())}, self._stored_state).items()
            if not str(key).endswith("_flat_param") and (owners or not isinstance(stored, dict))
        }
        if any(at not in self._states for at in self._view.owned):
            # Moments under a name that no group has are a parameter's, and so unexpected.
            new = {k: c for k, c in new.items() if _MOMENTS.isdisjoint(dict(items(c)))}
        if owners is not None or not restorer.selection.filters:
            restorer.add_entries(pair, new, self._state_name, WITHIN)
