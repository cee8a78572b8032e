"""DCP's Metadata for a checkpoint of any format."""

import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as meta

from .._calls import Path
from .._checkpoint import StoredTensor
from .._stored import unwrap
from .._tree import Opaque, items
from . import memory


def _is_entered(node: Any) -> bool:
    """As DCP flattens: through dicts, and through lists that have a dict or a tensor."""
    node = unwrap(node)
    if isinstance(node, list):
        return any(isinstance(unwrap(c), StoredTensor) or _is_entered(c) for c in node)
    return isinstance(node, dict)


def flattened(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    node = unwrap(node)
    if not _is_entered(node):
        yield path, node
        return
    for key, child in items(node):
        yield from flattened(child, (*path, key if isinstance(node, list) else str(key)))


def metadata_of(node: Any) -> meta.TensorStorageMetadata | meta.BytesStorageMetadata:
    if not isinstance(node, StoredTensor):
        return meta.BytesStorageMetadata()
    size = torch.Size(node.shape)
    whole = meta.ChunkStorageMetadata(torch.Size([0] * node.ndim), size)
    properties = meta.TensorProperties(memory.dtype_named(node.dtype))
    return meta.TensorStorageMetadata(properties, size, [whole])


class _Record:
    """Stands for an object of any class, and keeps only its state."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = __init__

    def __getitem__(self, name: str) -> Any:
        return self.state.get(name) if isinstance(self.state, dict) else None


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so it runs nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        return type("Record", (_Record,), {})


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return not isinstance(value, _Record | type)


def recorded_by_dcp(path: Path, trust_pickle: bool) -> meta.Metadata | None:
    """What a directory's .metadata has. Unless trusted, only its storage_meta and planner_data, in
    which an Opaque stands for any value that has objects."""
    name = os.path.join(os.fsdecode(path), ".metadata")
    if not os.path.exists(name):
        return None
    with open(name, "rb") as file:
        found = pickle.load(file) if trust_pickle else _InertUnpickler(file).load()
    if isinstance(found, meta.Metadata):
        return found

    def plain(value: Any) -> Any:
        return value if _is_plain(value) else Opaque("planner_data, which needs trust_pickle", b"")

    data, ids = found["planner_data"], found["storage_meta"] or _Record()
    storage_meta = meta.StorageMeta(save_id=ids["save_id"])
    storage_meta.modules = ids["modules"] or []
    return meta.Metadata(
        {},
        {key: plain(value) for key, value in data.items()} if type(data) is dict else plain(data),
        storage_meta=storage_meta,
    )
