"""Finding the tensors and values in what a trainer calls its state."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._abi import ROLE_BUFFER, ROLE_OPTIMIZER, ROLE_PARAMETER, ROLE_UNKNOWN
from ._errors import ArgumentError
from ._tree import Box, Held, PerRank, items, join

if TYPE_CHECKING:
    from ._torch.optimizers import OptimizerView
    from ._torch.scene import Scene

_MAX_DEPTH = 100

# Most of a large state, which needs no questions asked.
_PLAIN = frozenset((Held, str, int, float, bool, type(None)))

OWN = "own"
"""A rank's ballot on an entry that cannot be the same on all ranks."""


def is_stateful(node: Any) -> bool:
    methods = (getattr(type(node), name, None) for name in ("state_dict", "load_state_dict"))
    if all(map(callable, methods)):
        return True
    own = getattr(node, "__dict__", {})
    return not isinstance(node, type) and "state_dict" in own and "load_state_dict" in own


def is_container(node: Any) -> bool:
    return isinstance(node, Mapping | list | tuple) and not is_stateful(node)


def _is_array(node: Any) -> bool:
    """Arrays of strings or objects are pickled instead, and so are those with a mask."""
    if type(node) not in (np.ndarray, np.memmap):
        return False
    return bool(node.dtype.kind in "biufc" and node.dtype.char not in "gG")


def _reach(node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Everything in the caller's own containers that is not a container."""
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"the state is over {_MAX_DEPTH} levels deep, or contains itself")
    if isinstance(node, PerRank):
        yield from _reach(node.value, name, depth + 1)
    elif is_container(node):
        for key, child in items(node):
            yield from _reach(child, join(name, key), depth + 1)
    else:
        yield name, node


class Within(NamedTuple):
    """What holds for all the entries of a subtree."""

    per_rank: bool = False
    role: int = ROLE_UNKNOWN
    steady: bool = False
    """It is an optimizer's state."""


class Survey:
    """One look at a state. It tells tensors from values, and finds the ties among them."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) and not is_stateful(state):
            raise ArgumentError(f"the state must be a dict, not a {type(state).__name__}")
        objects = list(_reach(state, "", 0))
        self.scene: Scene | None = None
        if "torch" in sys.modules:
            from ._torch import scene

            self.scene = scene.Scene(objects)
        self._ties: dict[object, Held] = {}
        self._maybe_stepped: list[tuple[Held, Any]] = []

    def is_tensor(self, node: Any) -> bool:
        return _is_array(node) or bool(self.scene and self.scene.is_tensor(node))

    def hold(self, tensor: Any, name: str, within: Within) -> Held:
        tie: object
        if self.scene and not isinstance(tensor, np.ndarray):
            held, tie = self.scene.hold(tensor, name)
        else:
            box = Box(tensor, (0,) * tensor.ndim)
            held, tie = Held(tensor, tensor.dtype.name, tensor.shape, [box], True), id(tensor)
        if within.per_rank and not held.whole:
            raise ArgumentError(f"'{name}' is sharded, so it cannot be in a PerRank")
        held.steady = True  # until mark_steady()
        known = self._ties.setdefault((tie, within.per_rank), held)
        known.role = known.role or held.role or within.role
        if not within.steady:
            self._maybe_stepped.append((known, tensor))
        return known

    def mark_steady(self) -> None:
        """Once all optimizers are known. A tensor is steady only if it is so under each name."""
        for held, tensor in self._maybe_stepped:
            if self.scene and self.scene.is_stepped(tensor):
                held.role = ROLE_PARAMETER
            else:
                held.steady = False


class Description:
    """A state as a tree of Held and values, for a save or a state dict.

    A rank cannot tell alone which of an optimizer's entries are its own. So the ranks cast
    `ballots`, and the tree is complete once settle() has had their tally().
    """

    def __init__(self, state: Any, *, local: bool = False, every_slot: bool = False) -> None:
        self.survey = Survey(state)
        self.ballots: dict[str, str] = {}
        self._local, self._every_slot = local, every_slot
        self._optimizers: list[tuple[OptimizerView, dict[str, Any]]] = []
        self.tree: dict[Any, Any] = self._describe(state, "", Within())
        if not isinstance(self.tree, dict):
            raise ArgumentError("the state must be a dict, or have one for its state_dict()")

    def _describe(self, node: Any, name: str, within: Within) -> Any:
        scene = self.survey.scene
        if type(node) in _PLAIN:
            return node
        if type(node) is dict:
            return {key: self._describe(c, join(name, key), within) for key, c in node.items()}
        if isinstance(node, PerRank):
            value = self._describe(node.value, name, within._replace(per_rank=True))
            return value if within.per_rank else PerRank(value)
        if self.survey.is_tensor(node):
            return self.survey.hold(node, name, within)
        if scene and (module := scene.module(node, name)):
            entries = module.local_entries() if self._local else module.entries
            buffer = within._replace(role=ROLE_BUFFER)
            return {
                key: self._describe(c, join(name, key), buffer if module.is_buffer(key) else within)
                for key, c in entries.items()
            }
        if scene and (optimizer := scene.optimizer(node, name)):
            if self._local or within.per_rank:
                return self._describe_optimizer(optimizer.local_entries(), name, within)
            self.ballots.update(optimizer.ballots(self._every_slot))
            self._optimizers.append((optimizer, {}))
            return self._optimizers[-1][1]
        if is_stateful(node):
            return self._describe(node.state_dict(), name, within)
        if not is_container(node):
            return node
        children = {key: self._describe(c, join(name, key), within) for key, c in items(node)}
        if isinstance(node, Mapping):
            return children
        return list(children.values()) if isinstance(node, list) else tuple(children.values())

    def _describe_optimizer(self, entries: dict[str, Any], name: str, within: Within) -> Any:
        """Not its groups, but only its state is steady: a scheduler may write to a tensor there."""
        return {
            key: self._describe(
                child, join(name, key), Within(within.per_rank, ROLE_OPTIMIZER, key == "state")
            )
            for key, child in entries.items()
        }

    def settle(self, tallied: dict[str, str]) -> dict[Any, Any]:
        for optimizer, place in self._optimizers:
            entries = optimizer.entries(tallied)
            place.update(self._describe_optimizer(entries, optimizer.name, Within()))
        self.survey.mark_steady()
        return self.tree


def tally(ballots_by_rank: list[dict[str, str]]) -> dict[str, str]:
    """For each entry, what all ranks that have it say of it; or OWN if they differ."""
    tallied: dict[str, str] = {}
    for ballots in ballots_by_rank:
        for entry, ballot in ballots.items():
            if tallied.setdefault(entry, ballot) != ballot:
                tallied[entry] = OWN
    return tallied
