"""Loading a tensor subclass from the records of subclasses.py, in any layout that cuts its rows."""

import dataclasses
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._checkpoint import StoredTensor
from .._dtypes import dtype_named
from .._errors import mismatch
from .._records import CLASS, class_name, fields_of, is_dataclass, set_fields
from .._restorer import Pair, Restorer, same
from .._stored import ABSENT
from .._tree import Box, Held, Opaque, Shape, join
from .._walker import Within
from . import subclasses, tensors
from .subclasses import CONTEXT, NOTES, SHAPE, STRIDE, inner_of
from .tensors import local_of

DTYPE = "__dtype__"

# A quantisation block is far shorter than this many rows.
_MAX_BLOCK = 4096


def pair(restorer: Restorer, own: Any, stored: Any, name: str, within: Within) -> Pair:
    """For a tensor that the state has."""
    if stored is ABSENT:
        return Pair(None, own)
    if isinstance(stored, dict) and not subclasses.is_record(stored) and own is local_of(own):
        # A safetensors file has only the inner tensors.
        inner, fixed = inner_of(subclasses.take_apart(own, name)), within._replace(in_object=False)
        return Pair(restorer.pair_children(inner, stored, name, fixed).target, own)
    if isinstance(stored, StoredTensor):
        restorer.probe(stored)
    may_replace = within.in_object and not restorer.walker.is_of_model(own)
    if subclasses.is_record(stored):
        loaded = load(restorer, own, own, stored, name, within)
        found = local_of(loaded.value)
        if type(found) is type(local_of(own)) or may_replace or not subclasses.is_composite(found):
            return loaded
        kind = f"a {type(found).__name__}"
    elif may_replace and isinstance(stored, StoredTensor) and stored.shape == own.shape:
        plain = tensors.empty_like(own, dtype_named(stored.dtype))
        return Pair(restorer.walker.hold(plain, name, within), plain)
    else:
        kind = "a plain tensor" if isinstance(stored, StoredTensor) else "no tensor"
    ours = type(local_of(own)).__name__
    raise mismatch(name, f"it is {kind} in the checkpoint, but a {ours} in the state")


def load(restorer: Restorer, own: Any, like: Any, stored: Any, name: str, within: Within) -> Pair:
    """The value is laid out as `like`, or whole if that is None. It is `own` if that fits."""
    shape = tuple(stored[SHAPE])
    if like is not None and tuple(like.shape) != shape:
        why = f"it is {list(shape)} in the checkpoint, but {list(like.shape)} in the state"
        raise mismatch(name, why)
    by_shard, shards = subclasses.is_by_shard(stored), inner_of(stored)
    device = "cpu" if like is None else local_of(like).device
    load = _Load(restorer, name, within._replace(device=device))
    ours = local_of(own) if isinstance(own, torch.Tensor) else None
    if not by_shard:
        shards = {subclasses.shard_key(None, shape, name): load.flattened(stored, ours)}
    key = subclasses.shard_key(like, shape, name)
    target: dict[Any, Any] = {}
    if key is None:
        local = local_of(tensors.empty_like(like, like.dtype)) if ours is None else ours
    elif key in shards:
        target[key], local = load.whole(ours, shards[key], join(name, key) if by_shard else name)
    else:
        target, local = load.reshard(ours, shards, key)
    if not by_shard:
        inner = inner_of(next(iter(target.values()), {}))
        target = restorer.claim(stored) | inner
    value = own if local is ours or local is ABSENT else tensors.laid_out_as(like, local)
    return Pair({note: None for note in NOTES if note in stored} | target, value)


def _with_shape(context: Any, old: Shape, new: Shape) -> Any:
    if isinstance(context, tuple) and tuple(context) == old:
        return type(context)(new)
    if type(context) in (list, tuple):
        return type(context)(_with_shape(child, old, new) for child in context)
    if isinstance(context, dict):
        return {key: _with_shape(child, old, new) for key, child in context.items()}
    if is_dataclass(context):
        return set_fields(context, _with_shape(fields_of(context), old, new))
    return context


def _is_flat(stored: Any) -> bool:
    is_record = subclasses.is_record(stored)
    return is_record and all(type(inner) is StoredTensor for inner in inner_of(stored).values())


@dataclasses.dataclass
class _Load:
    restorer: Restorer
    name: str
    within: Within

    def _class_of(self, record: Any, own: Any) -> Any:
        if kind := subclasses.find_subclass(record[CLASS], own):
            return kind
        why = f"it is a {record[CLASS].replace(':', '.')}, which is not imported"
        raise mismatch(self.name, why)

    def _context(self, record: Any, name: str) -> Any:
        stored = Opaque("tensor's context", record.get(CONTEXT, b""))
        return self.restorer.adopt(stored, ABSENT, join(name, CONTEXT), self.within).value

    def _empty(self, stored: StoredTensor, rows: int | None = None) -> torch.Tensor:
        shape = stored.shape if rows is None else (rows, *stored.shape[1:])
        return torch.empty(shape, dtype=dtype_named(stored.dtype), device=self.within.device)

    def flattened(self, record: Any, own: Any) -> Any:
        """A file of torch.save() has all of a subclass's attributes, and no context."""
        if DTYPE not in record:
            return record
        shape, stride, dtype = record[SHAPE], record[STRIDE], dtype_named(record[DTYPE])
        blank = torch.Tensor._make_wrapper_subclass(
            self._class_of(record, own), shape, stride, dtype=dtype, device=self.within.device
        )
        for field, child in inner_of(record).items():
            if isinstance(child, StoredTensor):
                vars(blank)[field] = self._empty(child)
            elif field != DTYPE:
                name = join(self.name, field)
                vars(blank)[field] = self.restorer.adopt(child, None, name, self.within).value
        fields = subclasses.take_apart(blank, self.name)
        return fields | {field: record[field] for field in inner_of(fields)}

    def whole(self, own: Any, stored: Any, name: str) -> Pair:
        """From a shard, or the whole, with just the indices of `own`."""
        restorer = self.restorer
        if isinstance(stored, StoredTensor):
            fits = isinstance(own, torch.Tensor) and not subclasses.is_composite(own)
            if not fits or (own.shape, own.dtype) != (stored.shape, dtype_named(stored.dtype)):
                own = self._empty(stored)
            return Pair(restorer.walker.hold(own, name, self.within), own)
        if not subclasses.is_record(stored):
            raise mismatch(name, "it is no tensor, or a filter hides a part of it")
        if subclasses.is_by_shard(stored):
            return load(restorer, own, own, stored, name, self.within)
        kind = self._class_of(stored, own)
        ours = subclasses.take_apart(own, name) if type(own) is kind else {}
        target, inner = dict.fromkeys(NOTES), {}
        for field, child in inner_of(stored).items():
            sides = ours.get(field), child, join(name, field)
            is_sharded = isinstance(ours.get(field), DTensor)
            pair = restorer.pair(*sides, self.within) if is_sharded else self.whole(*sides)
            target[field], inner[field] = pair
        if inner.keys() == inner_of(ours).keys() and all(inner[f] is ours[f] for f in inner):
            if ours[CONTEXT] == stored.get(CONTEXT):
                return Pair(target, own)
        elif ours and restorer.walker.is_of_model(own):
            raise mismatch(name, "its inner tensors differ, as with another block size")
        if (context := self._context(stored, name)) is ABSENT:
            return Pair(target, ABSENT)
        made = kind.__tensor_unflatten__(inner, context, stored[SHAPE], stored[STRIDE])
        return Pair(target, made)

    def _refuse(self, why: str) -> Exception:
        why = f"it was saved in other shards, and {why}. Resume in the layout that saved it"
        return mismatch(self.name, why)

    def reshard(self, own: Any, shards: dict[Any, Any], key: str) -> Pair:
        """An inner tensor is either cut in proportion to the rows, or the same for all of them."""
        box = subclasses.box_of(key)
        boxes = {theirs: subclasses.box_of(theirs) or [] for theirs in shards}
        if not box or not all(theirs and theirs[1:] == box[1:] for theirs in boxes.values()):
            raise self._refuse("only its rows can be cut anew")
        rows, shape = box[0], tuple(map(len, box))
        spans = {
            at: b[0] for at, b in boxes.items() if b[0].start < rows.stop > rows.start < b[0].stop
        }
        records = [shards[at] for at in spans]
        if not all(map(_is_flat, records)) or len({record[CLASS] for record in records}) != 1:
            raise self._refuse("they are not all of one class")
        first, kind = records[0], self._class_of(records[0], own)
        if (context := self._context(first, self.name)) is ABSENT:
            return Pair({at: self.restorer.claim(shards[at]) for at in spans}, ABSENT)
        own, of_rows = own if type(own) is kind else None, first[SHAPE][0]
        sample = own if own is not None and len(own) != of_rows else None
        sample = self._some_rows(kind, first, context) if sample is None else sample
        target: dict[Any, Any] = {at: dict.fromkeys(NOTES) for at in spans}
        inner = {}
        for field, stored in inner_of(first).items():
            sampled = tuple(getattr(sample, field).shape)
            size = None
            if is_cut := sampled != stored.shape:
                size = self._portion(stored, of_rows, len(rows))
                if sampled != (self._portion(stored, of_rows, len(sample)), *stored.shape[1:]):
                    raise self._refuse(f"its '{field}' does not follow its rows")
            ours, new = getattr(own, field, None), self._empty(stored, size)
            fits = ours is not None and (ours.shape, ours.dtype) == (new.shape, new.dtype)
            inner[field] = ours if fits else new
            for at, span in spans.items():
                theirs, cut = shards[at][field], span if is_cut else None
                if not is_cut and not same(theirs, stored):
                    raise self._refuse(f"each has its own '{field}'")
                target[at][field] = self._target(inner[field], theirs, rows, cut)
        if own is not None and all(getattr(own, field) is inner[field] for field in inner):
            return Pair(target, own)
        context = _with_shape(context, tuple(first[SHAPE]), shape)
        made = kind.__tensor_unflatten__(inner, context, shape, first[STRIDE])
        if made.shape != shape:
            raise self._refuse(f"a {class_name(kind)} cannot be made in another shape")
        return Pair(target, made)

    def _some_rows(self, kind: Any, record: Any, context: Any) -> Any:
        """The subclass's own slice of a blank one, which shows what depends on the rows."""
        inner = {field: self._empty(stored) for field, stored in inner_of(record).items()}
        blank = kind.__tensor_unflatten__(inner, context, record[SHAPE], record[STRIDE])
        for rows in range(1, min(len(blank), _MAX_BLOCK)):
            try:
                if type(some := torch.ops.aten.slice.Tensor(blank, 0, 0, rows)) is kind:
                    return some
            except Exception:  # it cannot be cut there
                continue
        raise self._refuse(f"a {kind.__name__} cannot be sliced")

    def _portion(self, stored: StoredTensor, of_rows: int, rows: int) -> int:
        """How much of an inner tensor goes with so many rows."""
        size, rest = divmod(len(stored) * rows, of_rows)
        if rest:
            raise self._refuse("this rank's would cut through a block")
        return size

    def _target(self, inner: Any, stored: StoredTensor, rows: range, span: range | None) -> Held:
        """What a stored shard with the rows `span` adds to an inner tensor of ours."""
        place, offset = inner.detach(), [0] * inner.ndim
        if span:
            first, end = max(rows.start, span.start), min(rows.stop, span.stop)
            offset[0], at, count = (
                self._portion(stored, len(span), size)
                for size in (first - span.start, first - rows.start, end - first)
            )
            place = place[at : at + count]
        parts = [Box(place, tuple(offset))]
        return Held(inner, stored.dtype, stored.shape, list(parts), role=self.within.role)
