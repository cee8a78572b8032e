"""Finding the tensors and values in what a trainer calls its state."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._abi import ROLE_BUFFER, ROLE_OPTIMIZER, ROLE_UNKNOWN
from ._errors import ArgumentError, Error
from ._records import Record, is_dataclass, take_apart
from ._tree import Box, Held, PerRank, Refused, items, join

if TYPE_CHECKING:
    from ._torch.modules import ModuleView
    from ._torch.optimizers import OptimizerView
    from ._torch.scene import Scene

_MAX_DEPTH = 100

# Most of a large state, which needs no questions asked.
_PLAIN = frozenset((Held, str, int, float, bool, type(None)))

OWN = "own"
"""A rank's ballot on an entry that cannot be the same on all ranks."""
BY_SHARD = "by shard"
"""Its ballot on a sharded tensor of which it holds a subclass with inner tensors."""

Verdicts = dict[tuple[Any, ...], str]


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


class Within(NamedTuple):
    """What holds for all the entries of a subtree."""

    per_rank: bool = False
    role: int = ROLE_UNKNOWN
    steady: bool = False
    """It is an optimizer's state."""
    lent: bool = False
    """It is part of an object's state_dict(), whose containers are not ours to change, and which
    may have had other keys and sizes when it was saved."""


class Survey:
    """One look at a state. It tells tensors from values, and finds the ties among them."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) and not is_stateful(state):
            raise ArgumentError(f"the state must be a dict, not a {type(state).__name__}")
        self.scene: Scene | None = None
        if "torch" in sys.modules:
            from ._torch import scene

            self.scene = scene.Scene()
        objects = list(self._reach(state, "", 0))
        if self.scene:
            self.scene.meet(objects)
        self._ties: dict[object, Held] = {}
        self._maybe_stepped: list[tuple[Held, Any]] = []

    def _reach(self, node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        """Everything in the caller's own containers that is not a container."""
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"the state is over {_MAX_DEPTH} levels deep, or contains itself")
        if isinstance(node, PerRank):
            yield from self._reach(node.value, name, depth + 1)
        elif (children := node if is_container(node) else self.record_of(node)) is not None:
            for key, child in items(children):
                yield from self._reach(child, join(name, key), depth + 1)
        else:
            yield name, node

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """Calls of objects' state_dict() and load_state_dict() are made within this."""
        return self.scene.wrapped.watching() if self.scene else contextlib.nullcontext()

    def is_tensor(self, node: Any) -> bool:
        return _is_array(node) or bool(self.scene and self.scene.is_tensor(node))

    def has_places(self, node: Any) -> bool:
        """Whether anything in it is loaded in place."""
        if type(node) in _PLAIN:
            return False
        if isinstance(node, PerRank) or self.is_tensor(node) or is_stateful(node):
            return True
        if self.scene and (self.scene.is_generator(node) or node in self.scene.wrapped):
            return True
        children = node if is_container(node) else take_apart(node)
        return any(self.has_places(child) for _, child in items(children))

    def record_of(self, node: Any) -> Record | None:
        """The fields of a dataclass or a deque, unless a pickle will do for it."""
        if self.is_tensor(node) or is_container(node) or is_stateful(node):
            return None
        if is_dataclass(node) and "<locals>" in type(node).__qualname__:
            return take_apart(node)
        with contextlib.suppress(RecursionError):  # only a pickle can hold a cycle
            if (record := take_apart(node)) and self.has_places(record):
                return record
        return None

    def hold(self, tensor: Any, name: str, within: Within) -> Held:
        tie: object
        if self.scene and not isinstance(tensor, np.ndarray):
            held, tie = self.scene.hold(tensor, name)
        else:
            box = Box(tensor, (0,) * tensor.ndim)
            held, tie = Held(tensor, tensor.dtype.name, tensor.shape, [box], True), id(tensor)
        if within.per_rank and not held.whole:
            raise ArgumentError(f"'{name}' is sharded, so it cannot be in a PerRank")
        held.steady = True  # until finish()
        known = self._ties.setdefault((tie, within.per_rank), held)
        known.role = known.role or held.role or within.role
        if not within.steady:
            self._maybe_stepped.append((known, tensor))
        return known

    def holds(self, tensor: Any, name: str) -> bool:
        """Whether the state has that tensor under some name."""
        tie = self.scene and self.scene.hold(tensor, name)[1]
        return (tie, False) in self._ties or (tie, True) in self._ties

    def finish(self) -> None:
        """Once all optimizers are known. A tensor is steady only if it is so under each name."""
        for held, tensor in self._maybe_stepped:
            if self.scene and (role := self.scene.stepped_as(tensor)):
                held.role = role
                continue
            held.steady = False
            if self.scene and not held.role:
                held.role = self.scene.wrapped.role_of(tensor)


class Description:
    """A state as a tree of Held and values, for a save or a state dict.

    A rank cannot tell alone which of an optimizer's entries are its own. So the ranks cast
    `ballots`, and the tree is complete once settle() has had their tally(). What cannot be saved
    is Refused, which is an error only if no filter takes it out.
    """

    def __init__(
        self, state: Any, *, local: bool = False, every_slot: bool = False, stored: bool = True
    ) -> None:
        """Unless it is to be `stored`, dataclasses, deques and generators stay as they are."""
        self.survey = Survey(state)
        self.ballots: dict[str, str] = {}
        self._local, self._every_slot, self._stored = local, every_slot, stored
        self._optimizers: list[tuple[OptimizerView, dict[str, Any]]] = []
        with self.survey.watching():
            self.tree: dict[Any, Any] = self._describe(state, "", Within())
        if isinstance(self.tree, Refused):
            raise self.tree.error
        if not isinstance(self.tree, dict):
            raise ArgumentError("the state must be a dict, or have one for its state_dict()")

    def _describe(self, node: Any, name: str, within: Within) -> Any:
        scene = self.survey.scene
        if type(node) in _PLAIN:
            return node
        if type(node) is dict and not (scene and node in scene.wrapped):
            return self._children(node, name, within)
        if isinstance(node, PerRank):
            value = self._describe(node.value, name, within._replace(per_rank=True))
            return value if within.per_rank else PerRank(value)
        if self.survey.is_tensor(node):
            return self._describe_tensor(node, name, within)
        if scene:
            try:
                module, optimizer = scene.owners.module(node, name), scene.optimizer(node, name)
            except Error as error:
                return Refused(error, is_subtree=True)
            if module:
                return self._describe_module(module, name, within)
            if optimizer:
                return self._describe_optimizer(optimizer, within)
            if self._stored and scene.is_generator(node):
                record, role = scene.take_generator_apart(node)
                return Record(self._children(record, name, Within(within.per_rank, role)))
        if is_stateful(node):
            entries = scene.state_dict(node, within)[0] if scene else node.state_dict()
            return self._describe(entries, name, within)
        if not is_container(node):
            fields = self._stored and self.survey.record_of(node)
            return Record(self._children(fields, name, within)) if fields else node
        children = self._children(node, name, within)
        if isinstance(node, Mapping):
            return children
        return list(children.values()) if isinstance(node, list) else tuple(children.values())

    def _children(self, node: Any, name: str, within: Within) -> dict[Any, Any]:
        return {key: self._describe(child, join(name, key), within) for key, child in items(node)}

    def _describe_tensor(self, tensor: Any, name: str, within: Within) -> Any:
        scene = self.survey.scene
        try:
            if not scene or not scene.is_composite(tensor):
                return self.survey.hold(tensor, name, within)
            if scene.is_sharded(tensor):
                self.ballots[json.dumps([None, name])] = BY_SHARD
            return self._describe_composite(tensor, name, within)
        except Error as error:
            return Refused(error)

    def _describe_composite(self, tensor: Any, name: str, within: Within) -> Record:
        """Its inner tensors are never steady: they have no version counters of their own."""
        assert self.survey.scene
        record, role = self.survey.scene.take_composite_apart(tensor, name)
        return Record(self._children(record, name, Within(within.per_rank, role or within.role)))

    def _describe_module(self, module: "ModuleView", name: str, within: Within) -> Any:
        entries = module.local_entries() if self._local else module.entries
        buffer = within._replace(role=ROLE_BUFFER)
        return {
            key: self._describe(child, join(name, key), buffer if module.is_buffer(key) else within)
            for key, child in entries.items()
        }

    def _describe_optimizer(self, optimizer: "OptimizerView", within: Within) -> Any:
        if self._local or within.per_rank:
            return self._describe_entries(optimizer.local_entries(), optimizer.name, within)
        self.ballots.update(optimizer.ballots(self._every_slot))
        self._optimizers.append((optimizer, {}))
        return self._optimizers[-1][1]

    def _describe_entries(self, entries: dict[str, Any], name: str, within: Within) -> Any:
        """Of an optimizer's, only the state is steady: a scheduler may write to the groups."""
        return {
            key: self._describe(
                child, join(name, key), Within(within.per_rank, ROLE_OPTIMIZER, key == "state")
            )
            for key, child in entries.items()
        }

    def settle(self, tallied: dict[str, str]) -> dict[Any, Any]:
        verdicts: dict[str | None, Verdicts] = {}
        for entry, verdict in tallied.items():
            subject, *path = json.loads(entry)
            verdicts.setdefault(subject, {})[tuple(path)] = verdict
        with self.survey.watching():
            for optimizer, place in self._optimizers:
                try:
                    entries = optimizer.entries(verdicts.get(optimizer.name, {}))
                except Error as error:
                    place["state"] = Refused(error, is_subtree=True)
                else:
                    place.update(self._describe_entries(entries, optimizer.name, Within()))
        for optimizer, place in self._optimizers:
            if refusal := optimizer.check_saved(self.survey):
                place["state"] = Refused(refusal, is_subtree=True)
        if None in verdicts:
            self._store_by_shard(self.tree, "", verdicts[None])
        self.survey.finish()
        return self.tree

    def _store_by_shard(self, node: Any, name: str, verdicts: Verdicts) -> None:
        """An optimizer may quantise the shards of some ranks only. All store theirs alike."""
        for key, child in list(items(node)):
            if not isinstance(child, Held):
                self._store_by_shard(child, join(name, key), verdicts)
            elif (join(name, key),) in verdicts and not child.whole and isinstance(node, dict):
                within = Within(role=child.role)
                node[key] = self._describe_composite(child.origin, join(name, key), within)


def tally(ballots_by_rank: list[dict[str, str]]) -> dict[str, str]:
    """For each entry, what all ranks that have it say of it; or OWN if they differ."""
    tallied: dict[str, str] = {}
    for ballots in ballots_by_rank:
        for entry, ballot in ballots.items():
            if tallied.setdefault(entry, ballot) != ballot:
                tallied[entry] = OWN
    return tallied
