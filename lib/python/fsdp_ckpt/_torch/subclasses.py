"""Tensor subclasses that are made of inner tensors, such as quantised weights and moments.

One is stored as a record of its inner tensors, and of the context that __tensor_flatten__() gives.
Nothing says how those follow from the whole, so a DTensor of them has such a record for each shard,
under a key that gives its indices, as "0:128,0:64".
"""

import pickle
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._pickles import pickled
from .._records import CLASS, Record, class_name, find_class
from .._tree import Shape, join
from .placements import boxes
from .tensors import inner_names, wrapped_name

SHAPE, STRIDE, CONTEXT = "__shape__", "__stride__", "__context__"
NOTES = (CLASS, SHAPE, STRIDE, CONTEXT)
_BY_SHARD = "shards"


def is_composite(tensor: Any) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    return type(local) is not torch.Tensor and bool(inner_names(local)) and not wrapped_name(local)


def is_record(stored: Any) -> bool:
    return isinstance(stored, dict) and CLASS in stored and SHAPE in stored


def is_by_shard(record: Any) -> bool:
    return bool(record[CLASS] == _BY_SHARD)


def find_subclass(name: str, own: Any = None) -> Any:
    kind = find_class(name, own)
    is_tensor = isinstance(kind, type) and issubclass(kind, torch.Tensor) and kind is not DTensor
    return kind if is_tensor and hasattr(kind, "__tensor_unflatten__") else None


def inner_of(record: dict[Any, Any]) -> dict[Any, Any]:
    return {field: child for field, child in record.items() if field not in NOTES}


def key_of(box: list[range]) -> str:
    return ",".join(f"{side.start}:{side.stop}" for side in box)


def box_of(key: str) -> list[range] | None:
    """None for a shard of several boxes."""
    sides = [side.partition(":") for side in key.split(",")]
    if all(first.isdecimal() and end.isdecimal() for first, _, end in sides):
        return [range(int(first), int(end)) for first, _, end in sides]
    return None


def shard_key(tensor: Any, shape: Shape, name: str) -> str | None:
    """Of what this rank holds of a tensor; None if that is nothing."""
    if not isinstance(tensor, DTensor):
        return key_of([range(size) for size in shape])
    places = boxes(tensor._spec, tuple(tensor._local_tensor.shape), name)
    keys = (
        key_of([range(at, at + side.stop - side.start) for at, side in zip(*place, strict=True)])
        for place in places
    )
    return "+".join(keys) if places else None


def take_apart(tensor: Any, name: str) -> Record:
    shape = tuple(tensor.shape)
    if isinstance(tensor, DTensor):
        key = shard_key(tensor, shape, name)
        shards = {} if key is None else {key: tensor._local_tensor}
        return Record({CLASS: _BY_SHARD, SHAPE: shape, **shards})
    names, context = tensor.__tensor_flatten__()
    notes = (
        class_name(type(tensor)),
        shape,
        tensor.stride(),
        pickled(context, join(name, CONTEXT)).data,
    )
    inner = {field: getattr(tensor, field) for field in names}
    return Record(dict(zip(NOTES, notes, strict=True)) | inner)


def put_together(record: Any) -> Any:
    """From a record that take_apart() made in this process. Any other node stays as it is, and so
    does the dict of a sharded tensor's shards."""
    if not is_record(record) or not (kind := find_subclass(record[CLASS])):
        return record
    context = pickle.loads(record[CONTEXT])
    return kind.__tensor_unflatten__(inner_of(record), context, record[SHAPE], record[STRIDE])
