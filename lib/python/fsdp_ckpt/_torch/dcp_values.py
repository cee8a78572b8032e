"""DCP's byte items, which are pickles, to and from the values of a checkpoint."""

import copy
import io
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._checkpoint import StoredTensor
from .._describe import is_stateful
from .._errors import UnsupportedError
from .._stored import Elsewhere, unwrap
from .._tree import Opaque, items, join
from . import tensors

_RAW = "builtins.bytes"
"""The class of the opaque object for a byte item that the planner did not make with torch.save."""


def is_wrapper(tensor: Any) -> bool:
    """Whether a rank's part of it is a tensor subclass with inner tensors."""
    return hasattr(getattr(tensor, "_local_tensor", tensor), "__tensor_flatten__")


def is_encoded(tensor: Any) -> bool:
    """Whether it is such a subclass, and its memory is not just its elements."""
    try:
        if is_wrapper(tensor):
            tensors.plain(getattr(tensor, "_local_tensor", tensor), "")
    except UnsupportedError:
        return True
    return False


def _pickled(value: Any) -> Opaque:
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", pickle.dumps(value, 2))


def _with_objects_whole(value: Any) -> Any:
    """Below the top level DCP pickles an object, whether or not it has a state_dict()."""
    if is_stateful(value):
        return _pickled(value)
    if isinstance(value, Mapping):
        return {key: _with_objects_whole(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_with_objects_whole, value))
    return value


def unpack(data: io.BytesIO) -> Any:
    """The planner has made the bytes a moment ago, in this process."""
    if zipfile.is_zipfile(data):
        with zipfile.ZipFile(data) as archive:
            is_torch_s = any(name.endswith("/data.pkl") for name in archive.namelist())
        if is_torch_s:
            data.seek(0)
            return _with_objects_whole(torch.load(data, weights_only=False))
    return _pickled(data.getvalue())


class _BufferUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = {
            "BytesIO": io.BytesIO,
            "encode": lambda text, _: text.encode("latin1"),
            "bytes": lambda: b"",
        }
        if name not in known:
            raise UnsupportedError(f"a pickled BytesIO names {module}.{name}")
        return known[name]


def _like(own: Any, stored: Any, children: dict[Any, Any]) -> Any:
    """A container of the stored kind, and of our own class if it has one."""
    if isinstance(stored, dict):
        made = copy.copy(own) if isinstance(own, dict) else {}
        made.clear()
        for key, child in children.items():
            made[key] = child
        return made
    values = type(stored)(children.values())
    if isinstance(stored, tuple) and len(getattr(own, "_fields", ())) == len(values) > 0:
        return type(own)(*values)
    return torch.Size(values) if isinstance(own, torch.Size) else values


def revive(stored: Any, own: Any, trust_pickle: bool = True) -> Any:
    """A checkpoint has plain values and tensors, so the state's own value gives the type."""
    stored = unwrap(stored)
    if isinstance(stored, dict | list | tuple):
        ours = dict(items(own))
        like_the_last = own[-1] if isinstance(own, list) and own else None
        children = {
            k: revive(c, ours.get(k, like_the_last), trust_pickle) for k, c in items(stored)
        }
        return _like(own, stored, children)
    if isinstance(stored, Elsewhere):
        return own
    if isinstance(stored, Opaque) and stored.class_name == "_io.BytesIO":
        return _BufferUnpickler(io.BytesIO(stored.data)).load()
    if isinstance(stored, StoredTensor):
        return stored[...] if isinstance(own, np.ndarray) else stored.to_torch()
    if isinstance(own, np.generic) and type(stored) is type(own.item()):
        return np.array(stored)[()] if type(own)(stored).item() != stored else type(own)(stored)
    return stored.unpickle() if trust_pickle and isinstance(stored, Opaque) else stored


def pickles_in(stored: Any, own: Any) -> list[Opaque]:
    """Those that pack() would run."""
    stored = unwrap(stored)
    if isinstance(stored, Opaque):
        return [stored] * (stored.class_name != "_io.BytesIO")
    ours = dict(items(own))
    return [found for key, child in items(stored) for found in pickles_in(child, ours.get(key))]


def pack(stored: Any, own: Any) -> io.BytesIO:
    """The planner unpickles what it gets, so it gets only a pickle that we have made, or trust."""
    if isinstance(stored, Opaque) and stored.class_name == _RAW:
        return io.BytesIO(stored.unpickle())
    packed = io.BytesIO()
    torch.save(revive(stored, own), packed)
    packed.seek(0)
    return packed


class Given:
    """The values of a state dict as the caller gave it.

    DCP's planner starts by setting each object of a type that it does not know to None, in the
    caller's own dicts. We need their types, and a load that fails or skips one must leave it.
    """

    def __init__(self, state: Any) -> None:
        self._by_name: dict[str, Any] = {}
        self._slots: list[tuple[dict[Any, Any], Any, Any]] = []
        self._note(state, "")

    def _note(self, node: Any, name: str) -> bool:
        """Whether it has a meta tensor, which the planner replaces for good reason."""
        self._by_name[name] = node
        has_meta = isinstance(node, torch.Tensor) and node.device.type == "meta"
        for key, child in items(node):
            if self._note(child, join(name, key)):
                has_meta = True
            elif isinstance(node, dict):
                self._slots.append((node, key, child))
        return has_meta

    def put_back(self) -> None:
        for container, key, value in self._slots:
            if isinstance(value, list | tuple) or container.get(key, value) is None:
                container[key] = value

    def get(self, name: Any, planner: Any) -> Any:
        planned = getattr(planner, "state_dict", {}).get(name)
        return (
            planned if isinstance(planned, torch.Tensor) else self._by_name.get(str(name), planned)
        )
