"""Building an optimizer's state from a checkpoint, whether or not it has ever stepped."""

import dataclasses
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from .._abi import ROLE_OPTIMIZER
from .._checkpoint import StoredTensor
from .._errors import MismatchError
from .._report import Finding
from .._restore import Restorer
from .._stored import ABSENT, Elsewhere, unwrap
from .._tree import PerRank, items, join
from . import tensors
from .memory import dtype_named
from .optimizers import LAYOUT, OptimizerView, Param, SlotPath, flatten, put

# Names, which are compared or kept rather than loaded.
_NAME_KEYS = ("params", "param_names")


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, StoredTensor) and isinstance(b, StoredTensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.raw().tobytes() == b.raw().tobytes()
    return bool(a == b)


class OptimizerLoad:
    def __init__(self, restorer: Restorer, view: OptimizerView, stored: Any) -> None:
        self._restorer, self._view = restorer, view
        self._find = restorer.stored.find
        self._params = self._as_stored(stored)
        self._state_name = join(view.name, "state")
        self._stored_state = self._find(stored, "state", self._state_name)
        self._wanted_state: dict[Any, Any] = {}
        self._states: dict[Any, Any] = {}
        for index, param in enumerate(self._params):
            own = view.states.get(index, {})
            state = self._load_param(param, dict(flatten(own)))
            if state and not param.is_elsewhere:
                self._states[index] = state
        self._load_shared_state()
        wanted_groups, self._groups = self._load_groups(stored)
        extras = restorer.pair_children(view.extras, stored, view.name, True)
        self._extras = {key: pair.value for key, pair in extras.items()}
        self.wanted = {"state": self._wanted_state, "param_groups": wanted_groups}
        self.wanted |= {key: pair.wanted for key, pair in extras.items()}
        if stored is not ABSENT:
            restorer.actions.append(self._install)

    def _as_stored(self, stored: Any) -> list[Param]:
        """An optimizer's own state_dict() has positions where ours has names."""
        groups = self._find(stored, "param_groups", join(self._view.name, "param_groups"))
        params = self._view.params
        keys = [
            key
            for _, group in items(groups)
            if isinstance(group, dict)
            for _, key in items(group.get("params"))
        ]
        if keys != list(range(len(params))) or any(p.unit and not p.member for p in params):
            return params
        return [dataclasses.replace(param, name=str(at)) for at, param in enumerate(params)]

    def _name(self, owner: str, path: SlotPath) -> str:
        return ".".join(map(str, (self._state_name, owner, *path)))

    def _stored_slots(self, owner: str) -> dict[SlotPath, Any]:
        stored = unwrap(self._find(self._stored_state, owner, self._name(owner, ())))
        return dict(flatten(stored)) if isinstance(stored, dict) else {}

    def _load_param(self, param: Param, own: dict[SlotPath, Any]) -> dict[Any, Any]:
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
            if isinstance(stored, PerRank) or (
                stored is not ABSENT and param.name not in param.names
            ):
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
            for path, stored in slots.items():
                if not isinstance(stored, PerRank) or path == (LAYOUT,):
                    continue
                layout = slots.get((LAYOUT,), ABSENT)
                if isinstance(stored, Elsewhere):
                    why = f"each of {stored.ranks} ranks had its own"
                elif owner != param.name or (
                    layout is not ABSENT and layout.value != param.layout()
                ):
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
        # load_state_dict() moves a step to the device if the optimizer wants it there.
        device = None if path == ("step",) else param.tensor.device
        # FSDP1's optim_state_dict() ties the steps of a unit, and each parameter would count them.
        name = self._name(owner, path)
        wanted, value = self._restorer.adopt(stored, ABSENT, name, device, keep_ties=False)
        put(self._wanted_state, (owner, *path), wanted)
        return value

    def _load_slot(self, param: Param, path: SlotPath, slots: dict[str, Any], own: Any) -> Any:
        """`slots` has what is stored for each of the parameter's names."""
        first_name, first = next((n, slot) for n, slot in slots.items() if slot is not ABSENT)
        name = self._name(first_name, path)
        if lacking := [owner for owner, slot in slots.items() if slot is ABSENT]:
            self._refuse(name, f"'{lacking[0]}' lacks it, and they are now one flat parameter")
        shapes = [member.shape for member in param.members.values()] or [param.tensor.shape]
        if [getattr(slot, "shape", None) for slot in slots.values()] == shapes and path != (
            "step",
        ):
            return self._load_elementwise(param, path, slots, own)
        if isinstance(first, StoredTensor) and first.shape and (param.is_sharded or param.unit):
            return self._load_factor(param, path, first_name, first, own)
        if differing := [
            owner for owner, slot in slots.items() if slot is not first and not _same(slot, first)
        ]:
            self._refuse(
                name, f"it differs for '{differing[0]}', and they are now one flat parameter"
            )
        return [self._adopt(param, owner, path, slot) for owner, slot in slots.items()][0]

    def _load_elementwise(
        self, param: Param, path: SlotPath, slots: dict[str, Any], own: Any
    ) -> Any:
        is_usable = isinstance(own, torch.Tensor) and tuple(own.shape) == param.slot_shape()
        dtype = dtype_named(next(iter(slots.values())).dtype)
        if self._restorer.cast and dtype.is_floating_point and dtype.itemsize > 1:
            dtype = (param.unit.shard if param.unit else param.tensor).dtype
        if is_usable:
            slot = own
        elif param.unit:
            slot = param.unit.shard.new_zeros(param.slot_shape(), dtype=dtype)
        else:
            slot = torch.empty_like(param.tensor, dtype=dtype, requires_grad=False)
        places = param.slices(slot, self._view.name, path) if param.unit else {param.name: slot}
        for owner, place in places.items():
            self._want(owner, path, place, slots[owner])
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
        self._want(owner, path, own, stored)
        return own

    def _want(self, owner: str, path: SlotPath, place: Any, stored: Any) -> None:
        name = self._name(owner, path)
        held = tensors.hold(place, name)[0] if isinstance(place, torch.Tensor) else place.hold(name)
        held.role = ROLE_OPTIMIZER
        self._restorer.fit(held, stored, name)
        put(self._wanted_state, (owner, *path), held)

    def _load_shared_state(self) -> None:
        own = self._view.shared_state()
        pairs = self._restorer.pair_children(own, self._stored_state, self._state_name, True)
        for key, pair in pairs.items():
            self._wanted_state[key], self._states[key] = pair

    def _load_groups(self, stored: Any) -> tuple[dict[int, Any], list[dict[str, Any]]]:
        name = join(self._view.name, "param_groups")
        stored_groups = self._find(stored, "param_groups", name)
        wanted, groups = {}, []
        for index, own in enumerate(self._view.groups):
            theirs = unwrap(self._find(stored_groups, index, join(name, index)))
            wanted[index], group = self._load_group(own, theirs, join(name, index))
            groups.append(group)
        return wanted, groups

    def _load_group(
        self, own: dict[str, Any], stored: Any, name: str
    ) -> tuple[Any, dict[str, Any]]:
        """A setting that only one side has is kept: schedulers and new releases add some."""
        if not isinstance(stored, dict):
            return {"params": None}, own
        ours = {name for index in own["params"] for name in self._params[index].names}
        theirs = {str(param) for _, param in items(stored.get("params", sorted(ours)))}
        if ours != theirs:
            odd = min(ours ^ theirs)
            message = f"'{name}' has '{odd}' only in the {'state' if odd in ours else 'checkpoint'}"
            if self._restorer.strict:
                raise MismatchError(f"{message}; to keep this group's settings, pass strict=False")
            self._restorer.findings.append(Finding("missing", name, f"{message}, so it was left"))
            return {}, own
        wanted, group = {key: None for key in _NAME_KEYS if key in stored}, dict(own)
        for key, setting in stored.items():
            if key not in _NAME_KEYS:
                pair = self._restorer.pair(own.get(key, ABSENT), setting, join(name, key), True)
                wanted[key] = pair.wanted
                if pair.value is not ABSENT:
                    group[key] = pair.value
        return wanted, group

    def _install(self) -> None:
        optimizer = self._view.optimizer
        packed = {"state": self._states, "param_groups": self._groups, **self._extras}
        optimizer.load_state_dict(packed)
        # That casts every tensor to its parameter's dtype, and garbles strings.
        for index, param in enumerate(self._view.params):
            installed = optimizer.state.get(param.tensor, {})
            for key, value in self._states.get(index, {}).items():
                if key in installed and key != "step" and not isinstance(value, int | float):
                    installed[key] = value
