"""Pickling objects, and reading the pickles that hold only data without trusting them.

The unpickler finds no real class or function. It gets stand-ins that note what was asked of them,
and the objects are made afterwards, from those notes, by the rules here.
"""

import collections
import datetime
import decimal
import enum
import io
import pathlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from . import _records
from ._errors import UnsupportedError
from ._tree import Opaque

# What torch.save writes, so that an object can go into such a file as it is.
_PROTOCOL = 2


def pickled(value: object, name: str) -> Opaque:
    class_name = f"{type(value).__module__}.{type(value).__qualname__}"
    try:
        return Opaque(class_name, pickle.dumps(value, _PROTOCOL))
    except Exception as error:
        raise UnsupportedError(
            f"'{name}' is a {class_name}, which is no tensor or plain value, has no state_dict() "
            f"and cannot be pickled ({error})"
        ) from error


class UntrustedError(Exception):
    """The pickle asks for more than data."""


class _Call:
    """An object that a pickle made by calling the global `name`."""

    name: str
    arguments: tuple[Any, ...]
    appended: list[Any]
    assigned: list[tuple[Any, Any]]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments, call.appended, call.assigned = arguments, [], []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, values: list[Any]) -> None:
        self.appended.extend(values)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assigned.append((key, value))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        return type("_Global", (_Call,), {"name": f"{module}:{name}"})


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    if encoding != "latin1":
        raise UntrustedError
    return text.encode("latin1")


# Constructors that only keep their arguments.
_DATA: dict[str, Callable[..., Any]] = {
    _records.class_name(kind): kind
    for kind in (
        *(set, frozenset, complex, slice, decimal.Decimal, pathlib.PosixPath, io.BytesIO),
        *(collections.OrderedDict, collections.Counter, collections.deque),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    )
} | {"_codecs:encode": _bytes, "builtins:bytes": _bytes, "builtins:bytearray": bytearray}


_TENSORS = ("torch._utils:_rebuild_tensor_v2", "torch._utils:_rebuild_tensor_v3")
_STORAGE, _GENERATOR = "torch.storage:_load_from_bytes", "torch._C:Generator"
_TORCH = ("torch:Size", "torch:device", _GENERATOR, _STORAGE, *_TENSORS)


def _make_torch(name: str, arguments: tuple[Any, ...], state: Any) -> Any:
    torch = sys.modules["torch"]
    if name == _STORAGE:
        return torch.load(io.BytesIO(arguments[0]), map_location="cpu", weights_only=True)
    if name not in _TENSORS:
        made = _records.find_class(name)(*arguments)
        if name == _GENERATOR:
            made.__setstate__(state)
        return made
    storage, offset, shape, stride, _, _, *rest = arguments
    dtype = rest.pop(0) if rest and isinstance(rest[0], torch.dtype) else storage.dtype
    if not isinstance(storage, torch.UntypedStorage | torch.TypedStorage) or any(rest):
        raise UntrustedError  # the rest says that it is conjugated or negated
    memory = getattr(storage, "_untyped_storage", storage)
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory).as_strided(shape, stride, offset)


class _Maker:
    def __init__(self, own: Any) -> None:
        self._own = own
        self._made: dict[int, tuple[Any, Any]] = {}

    def make(self, node: Any) -> Any:
        if id(node) not in self._made:
            self._made[id(node)] = node, self._make(node)
        return self._made[id(node)][1]

    def _make(self, node: Any) -> Any:
        if type(node) is dict:
            return {self.make(key): self.make(child) for key, child in node.items()}
        if type(node) in (list, tuple, set, frozenset):
            return type(node)(map(self.make, node))
        if isinstance(node, type) and issubclass(node, _Call):
            if not isinstance(dtype := _records.find_class(node.name), sys.modules["torch"].dtype):
                raise UntrustedError
            return dtype
        return self._call(node) if isinstance(node, _Call) else node

    def _call(self, call: _Call) -> Any:
        if call.name == "builtins:getattr":  # as Python 3.11 pickles an enum
            members = _records.find_class(call.arguments[0].name, self._own)
            if isinstance(members, enum.EnumMeta):
                return members.__members__[call.arguments[1]]
        arguments, state = self.make(call.arguments), self.make(call.state)
        if call.name in _DATA:
            return self._make_data(call, arguments, state)
        if call.name in _TORCH:
            return _make_torch(call.name, arguments, state)
        kind = _records.find_class(call.name, self._own)
        if isinstance(kind, enum.EnumMeta):
            known: Any = kind
            return next(m for m in known.__members__.values() if (m.value,) == arguments)
        if _records.is_named_tuple(kind) and len(arguments) == len(kind._fields):
            return tuple.__new__(kind, arguments)
        if not _records.is_plain_dataclass(kind) or arguments:
            raise UntrustedError
        if isinstance(state, list):  # frozen, with slots
            state = dict(zip(kind.__dataclass_fields__, state, strict=True))
        elif isinstance(state, tuple):  # with slots
            state = (state[0] or {}) | state[1]
        return _records.set_fields(object.__new__(kind), state or {})

    def _make_data(self, call: _Call, arguments: tuple[Any, ...], state: Any) -> Any:
        if call.name == "builtins:bytearray" and any(type(a) is not bytes for a in arguments):
            raise UntrustedError  # a size
        made = _DATA[call.name](*arguments)
        if isinstance(made, io.BytesIO):
            made.write(state[0])
            made.seek(state[1])
        for child in call.appended:
            made.append(self.make(child))
        for key, child in call.assigned:
            made[self.make(key)] = self.make(child)
        return made


def read(opaque: Opaque, own: Any = None) -> Any:
    """The object, or an UntrustedError. `own` is the one that it is to replace."""
    try:
        return _Maker(own).make(_Unpickler(io.BytesIO(opaque.data)).load())
    except Exception as error:
        raise UntrustedError(opaque) from error
