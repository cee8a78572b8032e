"""Which indices of a DTensor a rank holds.

As in torch's DTensorSpec and its redistribution, which full_tensor() follows. A _StridedShard has
two meanings, which agree if all sizes are even:

- Taken literally, it cuts a dimension into `split_factor` chunks, and takes a rank's chunk of each.
  This is so if use_strided_shard_as_shard_order is False, as after a view.
- Otherwise it is a plain shard that cuts after some later mesh axes, as FSDP2 does after tensor
  parallelism. If no order explains the split factors, torch takes them literally.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._errors import UnsupportedError
from .._tree import Shape

Runs = list[range]
"""Indices along one dimension, in the order of the local tensor."""
Cut = tuple[int, int, int]
"""One mesh axis's sharding: its split factor, its count of ranks, and its number."""
Cuts = tuple[tuple[Cut, ...], ...]
"""For each dimension of a tensor, in the order in which they are made."""
Place = tuple[Shape, tuple[slice, ...]]
"""A box: its offset in the whole tensor, and its index in the local one."""


def chunk(size: int, count: int, index: int) -> range:
    each = -(-size // count)
    return range(size)[index * each : (index + 1) * each]


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _chunk_of(runs: Runs, count: int, index: int) -> Runs:
    part = chunk(_length(runs), count, index)
    starts = itertools.accumulate(map(len, runs), initial=0)
    cut = (
        run[max(part.start - start, 0) : max(part.stop - start, 0)]
        for run, start in zip(runs, starts, strict=False)
    )
    return [run for run in cut if run]


def _runs(size: int, cuts: Sequence[Cut], coordinate: Shape | Mapping[int, int]) -> Runs:
    runs = [range(size)]
    for factor, count, axis in cuts:
        splits = [_chunk_of(runs, factor, split) for split in range(factor)]
        runs = [run for split in splits for run in _chunk_of(split, count, coordinate[axis])]
    return runs


def _as_order(cuts: Cuts) -> Cuts | None:
    """Each strided shard as a plain one, behind the cuts whose counts multiply to its factor."""
    decoded = []
    for given in cuts:
        order: list[Cut] = []
        for factor, count, axis in reversed(given):
            passed = list(itertools.accumulate((n for _, n, _ in order), operator.mul, initial=1))
            if factor not in passed:
                return None
            order.insert(passed.index(factor), (1, count, axis))
        decoded.append(tuple(order))
    return tuple(decoded)


def _lengths_tell(size: int, one: Sequence[Cut], other: Sequence[Cut]) -> bool:
    """Whether each rank either has the same indices both ways, or another number of them."""
    axes = [axis for _, _, axis in one]
    for place in itertools.product(*(range(count) for _, count, _ in one)):
        a, b = (_runs(size, cuts, dict(zip(axes, place, strict=True))) for cuts in (one, other))
        if _length(a) == _length(b) and [*itertools.chain(*a)] != [*itertools.chain(*b)]:
            return False
    return True


def _placed(runs: Runs) -> list[tuple[int, slice]]:
    starts = itertools.accumulate(map(len, runs), initial=0)
    return [(r.start, slice(at, at + len(r))) for r, at in zip(runs, starts, strict=False) if r]


def _fit(shape: Shape, cuts: Cuts, coordinate: Shape, local: Shape) -> list[Place] | None:
    runs = [_runs(size, cut, coordinate) for size, cut in zip(shape, cuts, strict=True)]
    expected = tuple(map(_length, runs))
    if expected != local and not (0 in expected and 0 in local):
        return None
    return [
        (tuple(start for start, _ in sides), tuple(place for _, place in sides))
        for sides in itertools.product(*map(_placed, runs))
    ]


@lru_cache(maxsize=1024)  # a model has many tensors, but few shapes
def _find(
    shape: Shape, cuts: Cuts, as_order: bool, coordinate: Shape, local: Shape
) -> list[Place] | None:
    """distribute_tensor() takes strided shards literally, whatever the spec then says. Only the
    local shape shows that, so it is believed only if it cannot mislead any of the ranks."""
    ordered = _as_order(cuts) if as_order else None
    if ordered is not None:
        places = _fit(shape, ordered, coordinate, local)
        if places is not None or not all(map(_lengths_tell, shape, cuts, ordered)):
            return places
    return _fit(shape, cuts, coordinate, local)


def _cuts_of(spec: Any, name: str) -> tuple[Cuts, bool]:
    """Also whether the split factors stand for an order. Older releases have neither attribute."""
    cuts: list[list[Cut]] = [[] for _ in spec.shape]
    for axis, placement in enumerate(spec.placements):
        if type(placement) in (Shard, _StridedShard):
            factor = 1 if type(placement) is Shard else int(placement.split_factor)
            cuts[placement.dim].append((factor, spec.mesh.size(axis), axis))
        elif not isinstance(placement, Replicate):
            raise UnsupportedError(
                f"'{name}' has the placement {placement!r}; redistribute it to Shard or Replicate"
            )
    as_order = _StridedShard in map(type, spec.placements)
    as_order = as_order and getattr(spec, "use_strided_shard_as_shard_order", None) is not False
    for dim, axes in () if as_order else getattr(spec, "shard_order", None) or ():
        by_axis = {cut[2]: cut for cut in cuts[dim]}
        if sorted(axes) != sorted(by_axis):
            raise UnsupportedError(
                f"'{name}' has the shard order {spec.shard_order}, which does not fit "
                f"{spec.placements}, so its place in the whole is unknown"
            )
        cuts[dim] = [by_axis[axis] for axis in axes]
    return tuple(map(tuple, cuts)), as_order


def boxes(spec: Any, local_shape: Shape, name: str) -> list[Place]:
    """Those that this rank holds of the tensor that a DTensorSpec describes."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    shape = tuple(spec.shape)
    places = _find(shape, *_cuts_of(spec, name), tuple(coordinate), local_shape)
    if places is None:
        raise UnsupportedError(
            f"'{name}' has the local shape {local_shape}, which is not what {spec.placements} "
            f"leaves of {shape}, so its place in the whole is unknown"
        )
    return places
