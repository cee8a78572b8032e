"""Finding the tensors and values in what a trainer calls its state."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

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

    def is_tensor(self, node: Any) -> bool:
        return _is_array(node) or bool(self.scene and self.scene.is_tensor(node))

    def hold(self, tensor: Any, name: str, per_rank: bool = False) -> Held:
        tie: object
        if self.scene and not isinstance(tensor, np.ndarray):
            held, tie = self.scene.hold(tensor, name)
        else:
            box = Box(tensor, (0,) * tensor.ndim)
            held, tie = Held(tensor, tensor.dtype.name, tensor.shape, [box], True), id(tensor)
        if per_rank and not held.whole:
            raise ArgumentError(f"'{name}' is sharded, so it cannot be in a PerRank")
        known = self._ties.setdefault((tie, per_rank), held)
        known.steady &= held.steady
        return known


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
        self.tree: dict[Any, Any] = self._describe(state, "", False)
        if not isinstance(self.tree, dict):
            raise ArgumentError("the state must be a dict, or have one for its state_dict()")

    def _describe(self, node: Any, name: str, per_rank: bool) -> Any:
        scene = self.survey.scene
        if type(node) in _PLAIN:
            return node
        if type(node) is dict:
            return {key: self._describe(c, join(name, key), per_rank) for key, c in node.items()}
        if isinstance(node, PerRank):
            value = self._describe(node.value, name, True)
            return value if per_rank else PerRank(value)
        if self.survey.is_tensor(node):
            return self.survey.hold(node, name, per_rank)
        if scene and (module := scene.module(node, name)):
            return self._describe(
                module.local_entries() if self._local else module.entries, name, per_rank
            )
        if scene and (optimizer := scene.optimizer(node, name)):
            if self._local or per_rank:
                return self._describe(optimizer.local_entries(), name, per_rank)
            self.ballots.update(optimizer.ballots(self._every_slot))
            self._optimizers.append((optimizer, {}))
            return self._optimizers[-1][1]
        if is_stateful(node):
            return self._describe(node.state_dict(), name, per_rank)
        if not is_container(node):
            return node
        children = {key: self._describe(c, join(name, key), per_rank) for key, c in items(node)}
        if isinstance(node, Mapping):
            return children
        return list(children.values()) if isinstance(node, list) else tuple(children.values())

    def settle(self, tallied: dict[str, str]) -> dict[Any, Any]:
        for optimizer, place in self._optimizers:
            place.update(self._describe(optimizer.entries(tallied), optimizer.name, False))
        return self.tree


def tally(ballots_by_rank: list[dict[str, str]]) -> dict[str, str]:
    """For each entry, what all ranks that have it say of it; or OWN if they differ."""
    tallied: dict[str, str] = {}
    for ballots in ballots_by_rank:
        for entry, ballot in ballots.items():
            if tallied.setdefault(entry, ballot) != ballot:
                tallied[entry] = OWN
    return tallied
