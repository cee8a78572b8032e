"""DCP's byte items, which are pickles, to and from the values of a checkpoint."""

import contextlib
import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _pickles
from .._checkpoint import StoredTensor
from .._pickles import pickled
from .._records import is_record
from .._stored import Elsewhere, unwrap
from .._torch import subclasses
from .._tree import Opaque, is_stateful, items, join
from .._values import like

_RAW = "builtins.bytes"
"""The class of the opaque object for a byte item that the planner did not make with torch.save."""


def is_composite(node: Any) -> bool:
    return isinstance(node, torch.Tensor) and subclasses.is_composite(node)


def has_records(stored: Any) -> bool:
    stored = unwrap(stored)
    return is_record(stored) or any(has_records(child) for _, child in items(stored))


def _with_objects_whole(value: Any, name: str) -> Any:
    """Below the top level DCP pickles an object, whether or not it has a state_dict()."""
    if is_stateful(value):
        return pickled(value, name)
    if isinstance(value, Mapping):
        return {key: _with_objects_whole(child, name) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(
            _with_objects_whole(child, name) for child in value
        )
    return value


def unpack(data: io.BytesIO, name: str) -> Any:
    """The planner has made the bytes a moment ago, in this process."""
    if zipfile.is_zipfile(data):
        with zipfile.ZipFile(data) as archive:
            is_torch_s = any(name.endswith("/data.pkl") for name in archive.namelist())
        if is_torch_s:
            data.seek(0)
            return _with_objects_whole(torch.load(data, weights_only=False), name)
    return pickled(data.getvalue(), name)


def revive(stored: Any, own: Any, trust_pickle: bool) -> Any:
    """A checkpoint has plain values and tensors, so the state's own value gives the type.

    A pickle that may not run stays an Opaque.
    """
    stored = unwrap(stored)
    if isinstance(stored, dict | list | tuple):
        ours = dict(items(own))
        like_the_last = own[-1] if isinstance(own, list) and own else None
        children = {
            k: revive(c, ours.get(k, like_the_last), trust_pickle) for k, c in items(stored)
        }
        return like(own, children, stored)
    if isinstance(stored, Elsewhere):
        return own
    if isinstance(stored, StoredTensor):
        return stored[...] if isinstance(own, np.ndarray) else stored.to_torch()
    if isinstance(own, np.generic) and type(stored) is type(own.item()):
        with np.errstate(over="ignore"):
            typed: Any = np.array(stored).astype(type(own))[()]
        return typed if typed.item() == stored or stored != stored else np.array(stored)[()]
    if not isinstance(stored, Opaque):
        return stored
    if trust_pickle:
        return stored.unpickle()
    with contextlib.suppress(_pickles.UntrustedError):
        return _pickles.read(stored, own)
    return stored


def pickles_in(stored: Any, own: Any) -> list[Opaque]:
    """Those that hold more than data."""
    stored = unwrap(stored)
    if isinstance(stored, Opaque):
        is_data = stored.class_name != _RAW and revive(stored, own, False) is not stored
        return [] if is_data else [stored]
    ours = dict(items(own))
    return [found for key, child in items(stored) for found in pickles_in(child, ours.get(key))]


def pack(stored: Any, own: Any, trust_pickle: bool) -> io.BytesIO:
    """The planner unpickles what it gets, so it gets only a pickle that we have made, or trust."""
    if isinstance(stored, Opaque) and stored.class_name == _RAW:
        return io.BytesIO(stored.unpickle())
    return saved(revive(stored, own, trust_pickle))


def saved(value: Any) -> io.BytesIO:
    packed = io.BytesIO()
    torch.save(value, packed)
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
