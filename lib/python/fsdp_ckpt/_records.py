"""Objects that are stored as a dict of their fields, beside the name of their class.

Putting one together imports nothing, and runs no code of its class.
"""

import dataclasses
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from ._errors import mismatch

CLASS = "__record__"
SEQUENCES = {"builtins:list": list, "builtins:tuple": tuple}


class Record(dict[Any, Any]):
    """A filter that names the object applies to all of its fields."""


def is_record(stored: Any) -> bool:
    return isinstance(stored, dict) and isinstance(stored.get(CLASS), str)


def is_dataclass(node: Any) -> bool:
    return hasattr(type(node), "__dataclass_fields__")


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, own: Any = None) -> Any:
    """What an imported module has under that name, or None. The class of `own` may have moved."""
    module, _, path = name.partition(":")
    if type(own).__qualname__ == path:
        return type(own)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_plain_dataclass(kind: Any) -> bool:
    """Whether its fields are all there is to an instance."""
    if not isinstance(kind, type) or not dataclasses.is_dataclass(kind):
        return False
    methods = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")
    return all(
        getattr(vars(base)[method], "__module__", "") == "dataclasses"
        for base in kind.__mro__[:-1]
        for method in methods
        if method in vars(base)
    )


def is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def fields_of(node: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
    return {name: getattr(node, name) for name in names} | getattr(node, "__dict__", {})


def set_fields(node: Any, fields: Mapping[Any, Any]) -> Any:
    """Past frozenness and properties."""
    slots = {name for base in type(node).__mro__ for name in vars(base).get("__slots__", ())}
    for name, value in fields.items():
        if name in slots:
            object.__setattr__(node, name, value)
        elif name != CLASS:
            vars(node)[name] = value
    return node


def take_apart(node: Any) -> Record | None:
    """One level of a dataclass, a deque, a list or a tuple."""
    fields: dict[Any, Any]
    if is_dataclass(node) and is_plain_dataclass(type(node)):
        fields = fields_of(node)
    elif type(node) is deque:
        fields = {"maxlen": node.maxlen, "items": list(node)}
    elif type(node) in (list, tuple) or is_named_tuple(type(node)):
        fields = dict(enumerate(node))
    else:
        return None
    return Record({CLASS: class_name(type(node)), **fields})


def put_together(record: Mapping[Any, Any], name: str, own: Any = None) -> Any:
    kind = find_class(record[CLASS], own)
    if is_plain_dataclass(kind):
        return set_fields(object.__new__(kind), record)
    if kind is deque:
        return deque(record.get("items", ()), record.get("maxlen"))
    if kind not in (list, tuple) and not is_named_tuple(kind):
        kind = record[CLASS].replace(":", ".")
        raise mismatch(name, f"it is a {kind}, and no imported module has that class")
    values = [record[key] for key in sorted(record.keys() - {CLASS}, key=int)]
    return values if kind is list else tuple.__new__(kind, values)
