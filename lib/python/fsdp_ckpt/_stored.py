"""A checkpoint's tree as one rank of a load sees it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ._checkpoint import Source, StoredTensor
from ._nodes import AllRanks
from ._tree import PerRank, is_value, items, join

ABSENT: Any = object()


@dataclass
class Elsewhere(PerRank[None]):
    """A per-rank entry of another world size."""

    ranks: int


def unwrap(node: Any) -> Any:
    return node.value if type(node) is PerRank else node


class Stored:
    """Some formats keep only dotted names, so where the nesting has no answer the name decides."""

    def __init__(self, source: Source, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self.keeps_keys = source.format in ("hdf5", "ranks", "torch")
        self.root = self._choose(source.read_tree())

    def _choose(self, node: Any) -> Any:
        if isinstance(node, AllRanks):
            if node.count != self._world_size:
                return Elsewhere(None, node.count)
            return PerRank(node.read(self._rank))
        if isinstance(node, dict):
            return {key: self._choose(child) for key, child in node.items()}
        return type(node)(map(self._choose, node)) if isinstance(node, list | tuple) else node

    def find(self, parent: Any, key: Any, name: str) -> Any:
        """The child of `parent` under `key`, whose dotted name is `name`; or ABSENT."""
        parent = unwrap(parent)
        if isinstance(parent, Elsewhere):
            return parent
        if isinstance(parent, dict) and key in parent:
            return parent[key]
        if isinstance(parent, list | tuple) and key in range(len(parent)):
            return ABSENT if is_value(parent, StoredTensor) else parent[key]
        return self._by_name.get(name, ABSENT)

    def saved_by_others(self, name: str) -> bool:
        """Whether, at this world size, only other ranks saved the entry or subtree of that name."""
        return False

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        prefixes: dict[str, dict[str, Any]] = {}

        def add(node: Any, name: str) -> None:
            for key, child in () if is_value(node, StoredTensor) else items(unwrap(node)):
                nodes.setdefault(join(name, key), child)
                add(child, join(name, key))
                parts = str(key).split(".")
                for cut in range(1, len(parts)):
                    under = prefixes.setdefault(join(name, ".".join(parts[:cut])), {})
                    under[".".join(parts[cut:])] = child

        add(self.root, "")
        return prefixes | nodes
