"""An optimizer's state by parameter name. Reading it changes nothing.

For a sharded parameter, an entry is one of three things:

  laid out as the parameter is, or a DTensor   sharded, and so loads at any world size
  a scalar or value that all ranks agree on    stored once
  anything else, such as block scales          per rank, beside the layout that it depends on
"""

import ast
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._abi import ROLE_OPTIMIZER
from .._describe import OWN
from .._tree import Box, Held, PerRank, items, join
from . import tensors
from .flat import Member, Slice, Unit
from .memory import dtype_named, name_of

LAYOUT = "_local_layout"

SlotPath = tuple[str | int, ...]


@dataclass
class Param:
    """What an optimizer holds: a whole or distributed tensor, a flat parameter, or a member."""

    tensor: torch.Tensor
    name: str
    unit: Unit | None = None
    member: Member | None = None
    prefix: str = ""

    @property
    def members(self) -> dict[str, Member]:
        if self.member:
            return {self.name: self.member}
        return {join(self.prefix, m.name): m for m in self.unit.members} if self.unit else {}

    @property
    def names(self) -> list[str]:
        return list(self.members) or [self.name]

    @property
    def is_sharded(self) -> bool:
        return self.unit.is_sharded if self.unit else isinstance(self.tensor, DTensor)

    @property
    def is_elsewhere(self) -> bool:
        """An original parameter with no element here gets no gradient here, and so no state."""
        return bool(self.member and not self.member.ours and all(self.member.shape))

    def slot_shape(self) -> tuple[int, ...]:
        if self.member:
            return (len(self.member.ours),)
        return tuple((self.unit.shard if self.unit else self.tensor).shape)

    def slices(self, slot: torch.Tensor, name: str, path: SlotPath) -> dict[str, Slice]:
        """A slot of slot_shape(), by member."""
        slot = tensors.plain(slot, name)
        return {
            member_name: Slice(
                member,
                slot if self.member else member.cut(slot),
                ".".join(map(str, (name, member.unit.name, *path))),
                ROLE_OPTIMIZER,
            )
            for member_name, member in self.members.items()
        }

    def layout(self) -> str:
        """Which elements this rank holds."""
        if self.members:
            return repr([(m.offset, m.ours.start, len(m.ours)) for m in self.members.values()])
        parts = tensors.hold(self.tensor, self.name)[0].parts
        return repr([(p.offset, tuple(p.array.shape)) for p in parts if isinstance(p, Box)])


def flatten(state: Any, path: SlotPath = ()) -> Iterator[tuple[SlotPath, Any]]:
    """The entries of a parameter's state, through nested dicts."""
    if (
        isinstance(state, dict)
        and (state or not path)
        and all(type(k) in (str, int) for k in state)
    ):
        for key, value in state.items():
            yield from flatten(value, (*path, key))
    else:
        yield path, state


def put(tree: dict[Any, Any], path: SlotPath, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, child in items(value) for tensor in _tensors_in(child)]


class OptimizerView:
    def __init__(self, optimizer: torch.optim.Optimizer, name: str, params: list[Param]) -> None:
        self.optimizer, self.name, self.params = optimizer, name, params
        packed = optimizer.state_dict()
        self.groups: list[dict[str, Any]] = packed["param_groups"]
        self.states: dict[Any, Any] = packed["state"]
        self.extras = {k: v for k, v in packed.items() if k not in ("state", "param_groups")}
        """What a subclass adds beside the two usual keys."""

    def _slots(self) -> Iterator[tuple[Param, SlotPath, Any]]:
        for index, param in enumerate(self.params):
            if not param.is_elsewhere:
                for path, value in flatten(self.states.get(index, {})):
                    yield param, path, value

    def shared_state(self) -> dict[Any, Any]:
        """Entries of the state that belong to no parameter."""
        return {key: value for key, value in self.states.items() if not isinstance(key, int)}

    def _is_elementwise(self, param: Param, value: Any) -> bool:
        if not param.unit:
            return False
        return isinstance(value, torch.Tensor) and tuple(value.shape) == param.slot_shape()

    def ballots(self, every_slot: bool) -> dict[str, str]:
        """With `every_slot`, also enough for a rank that has no state of a member to make some."""
        ballots = {}
        for param, path, value in self._slots():
            found = _tensors_in(value)
            if not param.is_sharded or any(isinstance(tensor, DTensor) for tensor in found):
                continue
            is_elementwise = self._is_elementwise(param, value)
            if (is_elementwise or path == ("step",)) and not (every_slot and param.member):
                continue
            if is_elementwise:
                ballot = repr(("slice", name_of(value.dtype), None))
            elif isinstance(value, torch.Tensor) and value.ndim == 0:
                ballot = repr(("scalar", name_of(value.dtype), repr(value.item())))
            else:
                ballot = OWN if found else repr(("value", None, repr(value)))
            ballots[json.dumps([self.name, param.name, *path])] = ballot
        return ballots

    def entries(self, tallied: dict[str, str]) -> dict[str, Any]:
        """As get_state_dict() has them. `tallied` is what came of all ranks' ballots."""
        verdicts: dict[tuple[Any, ...], str] = {}
        for entry, verdict in tallied.items():
            optimizer, *path = json.loads(entry)
            if optimizer == self.name:
                verdicts[tuple(path)] = verdict
        by_name = {param.name: param for param in self.params}
        state: dict[Any, Any] = {}
        for (owner, *path), verdict in verdicts.items():
            param = by_name.get(owner)
            if verdict == OWN:
                put(state, (owner, *path), PerRank(None))
                state[owner][LAYOUT] = PerRank(param.layout() if param else None)
            elif param and param.is_elsewhere:
                self._put_stand_in(state, param, tuple(path), verdict)
        for param, slot, value in self._slots():
            if verdicts.get((param.name, *slot)) == OWN:
                put(state, (param.name, *slot), PerRank(value))
            else:
                self._put_slot(state, param, slot, value)
        # In one order on all ranks, for a caller who gathers them one by one.
        names = (name for param in self.params for name in param.names if name in state)
        ordered = dict.fromkeys(names) | state | self.shared_state()
        return self._around(ordered, lambda param: param.names)

    def _put_slot(self, state: dict[Any, Any], param: Param, path: SlotPath, value: Any) -> None:
        if self._is_elementwise(param, value):
            for name, piece in param.slices(value, self.name, path).items():
                put(state, (name, *path), piece)
        elif param.unit and any(tensor.ndim for tensor in _tensors_in(value)):
            put(state, (param.name, *path), value)  # of an unsharded flat parameter as a whole
        else:
            for name in param.names:
                put(state, (name, *path), self._untied(value, name, path))

    def _untied(self, value: Any, name: str, path: SlotPath) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        held: Held = tensors.hold(value, ".".join(map(str, (self.name, "state", name, *path))))[0]
        held.steady, held.role = True, ROLE_OPTIMIZER
        return held

    def _put_stand_in(self, state: dict[Any, Any], param: Param, path: SlotPath, said: str) -> None:
        kind, dtype, text = ast.literal_eval(said)
        if kind == "slice":
            value = param.tensor.new_empty(0, dtype=dtype_named(dtype))
        else:
            try:
                value = float(text) if text in ("nan", "inf", "-inf") else ast.literal_eval(text)
            except (ValueError, SyntaxError):
                return  # an object, which the ranks that have it will save
            if kind == "scalar":
                value = torch.tensor(value, dtype=dtype_named(dtype), device="cpu")
        self._put_slot(state, param, path, value)

    def local_entries(self) -> dict[str, Any]:
        """The state as it lies, by the names of the tensors that the optimizer holds."""
        state: dict[Any, Any] = {}
        for param, path, value in self._slots():
            if param.unit and not param.member and self._is_elementwise(param, value):
                value = param.unit.as_flat(value)
            elif param.is_sharded and any(
                tensor.ndim and not isinstance(tensor, DTensor) for tensor in _tensors_in(value)
            ):
                value = PerRank(value)
            put(state, (param.name, *path), value)
        return self._around(state | self.shared_state(), lambda param: [param.name])

    def _around(self, state: Any, names_of: Callable[[Param], list[str]]) -> dict[str, Any]:
        groups = [
            {**group, "params": [n for at in group["params"] for n in names_of(self.params[at])]}
            for group in self.groups
        ]
        return {"state": state, "param_groups": groups, **self.extras}


def before_every_step(action: Callable[[], None]) -> Callable[[], None]:
    """Of any optimizer, since one outside the state may update a model in it. Gives the undo."""
    handle = register_optimizer_step_pre_hook(lambda *step: action())
    return lambda: handle.remove()
