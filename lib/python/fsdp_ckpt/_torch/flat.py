"""FSDP1's flat parameters, read and written where they lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor, Shard

from .._abi import ROLE_PARAMETER
from .._dtypes import name_of
from .._errors import UnsupportedError
from .._tree import Box, Held, Run, Shape, join
from .placements import boxes, chunk
from .tensors import plain


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor | ShardedTensor | Slice)


def _split(shape: Shape, first: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """The offsets and extents of the boxes that make up a range of row-major elements."""
    while first < end:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        offset = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(d for d, step in enumerate(strides) if first % step == 0 and step <= end - first)
        count = min((end - first) // strides[dim], shape[dim] - offset[dim])
        yield offset, (1,) * dim + (count,) + shape[dim + 1 :]
        first += count * strides[dim]


class Unit:
    """One FSDP instance's flat parameter. `prefix` leads to its module in the state."""

    def __init__(self, fsdp: Any, prefix: str) -> None:
        self._fsdp, self._handle = fsdp, fsdp._handle
        self.param = param = self._handle.flat_param
        self.name = join(prefix, "_flat_param")
        self.is_sharded = bool(self._handle.uses_sharded_strategy)
        self._meshes: dict[str, DeviceMesh] = {}
        self._adopt_rebound_params()

        # After a forward pass, the parameter itself may be the gathered or low-precision copy.
        self.shard = plain(getattr(param, "_local_shard", param), self.name)
        self.size: int = param._unpadded_unsharded_size.numel()
        sizes = param._numels_with_padding
        ends = torch.tensor(sizes, device="cpu").cumsum(0).tolist()
        offsets = [
            e - n for e, n, pad in zip(ends, sizes, param._is_padding_mask, strict=True) if not pad
        ]
        first = self._handle.rank * len(self.shard) if self.is_sharded else 0
        self.members = [
            Member(self, index, offset, range(first - offset, first - offset + len(self.shard)))
            for index, offset in enumerate(offsets)
        ]

    def _adopt_rebound_params(self) -> None:
        """What is assigned to an original parameter reaches the flat one only at the next pass."""
        flat = self.param
        if flat._params is None or any(flat._param_extensions):
            return
        address = flat.untyped_storage().data_ptr()
        rebound = any(p.numel() and p.untyped_storage().data_ptr() != address for p in flat._params)
        if rebound and not self._handle._skipped_use_sharded_views:
            self._handle._writeback_orig_params()
            self._handle._use_sharded_views()

    def registered(self) -> Iterator[torch.Tensor]:
        """What stands for the unit among its modules' parameters: itself, or views of it."""
        yield self.param
        for info in (*self.param._param_infos, *self.param._shared_param_infos):
            if (view := info.module._parameters.get(info.param_name)) is not None:
                yield view

    def drop_gathered(self) -> None:
        """A forward pass leaves a gathered copy for the backward, which the next would reuse."""
        if not hasattr(self.param, "_local_shard"):
            return
        _reshard(self._fsdp, self._handle, self.is_sharded)
        for field in ("_full_param_padded", "_full_prec_full_param_padded"):
            if (gathered := getattr(self.param, field, None)) is not None:
                gathered.untyped_storage().resize_(0)

    def chunked(self, local: torch.Tensor, shape: Shape) -> Any:
        """Our chunk of the rows of a tensor, as a DTensor over the unit's ranks."""
        if not self.is_sharded or not shape:
            return local
        kind = local.device.type
        if kind not in self._meshes:
            self._meshes[kind] = DeviceMesh.from_group(self._handle.process_group, kind)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local, self._meshes[kind], [Shard(0)], shape=torch.Size(shape), stride=stride
        )

    def rows(self, count: int) -> int:
        if not self.is_sharded:
            return count
        return len(chunk(count, self._handle.world_size, self._handle.rank))

    def as_flat(self, shard: torch.Tensor) -> Any:
        """For a local state dict: without the padding that only evens out the ranks."""
        return self.chunked(shard.detach()[: self.rows(self.size)], (self.size,))


class Member:
    """One original parameter in a flat one. `window` is our shard, in the member's elements."""

    def __init__(self, unit: Unit, index: int, offset: int, window: range) -> None:
        flat = unit.param
        self.unit, self.offset = unit, offset
        self.param = flat if flat._params is None else flat._params[index]
        """What an optimizer holds for it."""
        self.name = ""
        self.flattened_shape: Shape = tuple(flat._shapes[index])
        self.strides = None if flat._contiguities[index] else flat._strides[index]
        self.spec = flat._param_extensions[index]
        """Under tensor parallelism, what FSDP flattened is itself a part of the tensor."""
        if self.spec is not None and not hasattr(self.spec, "placements"):
            raise UnsupportedError(f"'{flat._fqns[index]}' was flattened by an unknown extension")
        self.shape: Shape = self.flattened_shape if self.spec is None else tuple(self.spec.shape)
        self.ours = range(flat._numels[index])[max(window.start, 0) : max(window.stop, 0)]
        self._at = self.ours.start - window.start if self.ours else 0

    def cut(self, shard: torch.Tensor) -> torch.Tensor:
        """Our elements of it, in the unit's shard or in a slot of that layout."""
        return shard[self._at : self._at + len(self.ours)]


@dataclass
class Slice:
    """This rank's elements of a member, or of an optimizer's slot for it."""

    member: Member
    elements: torch.Tensor
    unit_name: str
    role: int = ROLE_PARAMETER

    def hold(self, name: str) -> Held:
        member = self.member
        parts: list[Box | Run]
        if not member.shape or (member.strides is None and member.spec is None):
            place = (member.ours.start, member.offset, self.unit_name, member.unit.size)
            parts = [Run(self.elements, *place)]
        else:
            parts = list(self._boxes(name))
        return Held(self, name_of(self.elements.dtype), member.shape, parts, role=self.role)

    def _boxes(self, name: str) -> Iterator[Box]:
        """FSDP flattens a channels-last weight in the order of its memory."""
        member, shape = self.member, self.member.flattened_shape
        origins = [(0,) * len(shape)]
        if member.spec is not None:
            origins = [offset for offset, _ in boxes(member.spec, shape, name)]
        if len(origins) > 1:
            raise UnsupportedError(f"'{name}' is a strided shard inside a flat parameter")
        strides = member.strides or range(len(shape), 0, -1)
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        inverse = [order.index(dim) for dim in range(len(shape))]
        done = 0
        for offset, extent in _split(
            tuple(shape[d] for d in order), member.ours.start, member.ours.stop
        ):
            view = self.elements[done : done + math.prod(extent)].view(extent).permute(inverse)
            done += view.numel()
            yield Box(
                view, tuple(offset[at] + o for at, o in zip(inverse, origins[0], strict=True))
            )

    def new_chunk(self, offload: bool) -> Any:
        """Room for our chunk of its rows, as a sharded state dict has it."""
        unit, shape = self.member.unit, self.member.shape
        local_shape = (unit.rows(shape[0]), *shape[1:]) if shape else ()
        device = "cpu" if offload else self.elements.device
        return unit.chunked(self.elements.new_empty(local_shape, device=device), shape)
