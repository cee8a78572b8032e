"""What a rank holds of a Tensor, a DTensor or a ShardedTensor."""

import copy
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.tensor import DTensor

from .._abi import ROLE_PARAMETER
from .._dtypes import dtype_named, name_of
from .._errors import ArgumentError, UnsupportedError
from .._tree import Box, Held, Run
from .placements import boxes


def plain(tensor: Any, name: str) -> torch.Tensor:
    """An ordinary tensor over the same memory, which stays valid if the trainer's is rebound."""
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if not (inner := wrapped_name(tensor)):
            raise UnsupportedError(
                f"'{name}' is a {type(tensor).__name__}, whose memory is not just its elements; "
                "put plain tensors in the state"
            )
        return plain(getattr(tensor, inner), name)
    if torch.nn.parameter.is_lazy(tensor):
        raise ArgumentError(f"'{name}' has no shape yet; run the lazy module once")
    if tensor.is_meta:
        raise ArgumentError(
            f"'{name}' is on the meta device and has no memory; call to_empty() on its module"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(f"'{name}' is a sparse, quantized or nested tensor; make it dense")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ArgumentError(f"the memory of '{name}' has been freed, as FSDP does after a gather")
    return tensor.detach()


def local_of(tensor: Any) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def inner_names(tensor: Any) -> list[str]:
    """The attributes that hold a subclass's inner tensors."""
    is_subclass = isinstance(tensor, torch.Tensor) and hasattr(tensor, "__tensor_flatten__")
    if not is_subclass or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return []
    return list(tensor.__tensor_flatten__()[0])


def wrapped_name(tensor: Any) -> str | None:
    """For a subclass that merely wraps its data, as float8 training's weights do, the attribute
    with that. Other inner tensors are derived from it if detach() drops them."""
    names = inner_names(tensor)
    kind = (tensor.shape, tensor.dtype)
    alike = [n for n in names if (getattr(tensor, n).shape, getattr(tensor, n).dtype) == kind]
    is_alone = len(alike) == 1 and (alike == names or alike == inner_names(tensor.detach()))
    return alike[0] if is_alone else None


def drop_caches(tensor: Any) -> None:
    local = local_of(tensor)
    if len(names := inner_names(local)) > 1 and (kept := wrapped_name(local)):
        for name in set(names) - {kept}:
            setattr(local, name, None)


def is_flattened(tensor: Any) -> bool:
    """Whether it is a flat parameter of FSDP1, or a slice of one."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def storage_of(tensor: Any) -> int | None:
    """The same for all views of one memory. None for what has none."""
    local = local_of(tensor)
    if names := inner_names(local):
        return storage_of(getattr(local, names[0]))
    if not isinstance(local, torch.Tensor) or isinstance(local, ShardedTensor):
        return None
    is_dense = not torch.nn.parameter.is_lazy(local) and local.layout == torch.strided
    return int(local.untyped_storage()._cdata) if is_dense else None


def laid_out_as(like: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor around this rank's part, if `like` is one."""
    if not isinstance(like, DTensor):
        return local
    spec = copy.copy(like._spec)
    spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local, spec, requires_grad=False)


def empty_like(like: Any, dtype: torch.dtype) -> torch.Tensor:
    """Of plain memory, unless `like` merely wraps its own."""
    local = local_of(like)
    if inner_names(local) and not wrapped_name(local):
        return laid_out_as(like, torch.empty(local.shape, dtype=dtype, device=local.device))
    return torch.empty_like(like, dtype=dtype, requires_grad=False)


def tie_of(tensor: Any, name: str) -> object:
    """Equal for two tensors that are one under two names, even where this rank's part is empty."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor)
    local = local_of(tensor)
    local = local if type(local) in (torch.Tensor, torch.nn.Parameter) else plain(local, name)
    view = (local.storage_offset(), local.shape, local.stride(), local.is_conj(), local.is_neg())
    memory = local.untyped_storage()._cdata, local.dtype, view
    return (memory, tensor.shape, tensor.placements) if isinstance(tensor, DTensor) else memory


def is_parameter(tensor: Any) -> bool:
    """As isinstance() says, which is slow for this class."""
    return issubclass(type(tensor), torch.nn.Parameter) or getattr(tensor, "_is_param", False)


def hold(tensor: Any, name: str, known: dict[Any, Any] | None = None) -> Held:
    """The parts of the tensor that this rank has.

    Moments of one shape share their spec, so a caller with many may keep their boxes in `known`.
    """
    parts: list[Box | Run]
    if isinstance(tensor, DTensor):
        local = plain(tensor._local_tensor, name)
        spec, known = tensor._spec, {} if known is None else known
        if (key := (id(spec), local.shape)) not in known:
            known[key] = boxes(spec, tuple(local.shape), name), spec
        places = known[key][0]
        parts = [Box(local[at] if len(places) > 1 else local, offset) for offset, at in places]
    elif isinstance(tensor, ShardedTensor):
        shards = tensor.local_shards()
        parts = [Box(plain(s.tensor, name), tuple(s.metadata.shard_offsets)) for s in shards]
    elif getattr(tensor, "_fsdp_flattened", False) and isinstance(tensor, torch.nn.Parameter):
        raise ArgumentError(
            f"'{name}' is only this rank's slice of an FSDP parameter. Put the outermost module "
            "in the state, and choose its parameters with include= or exclude="
        )
    else:
        local = plain(tensor, name)
        parts = [Box(local, (0,) * local.ndim)]
    held = Held(tensor, name_of(tensor.dtype), tuple(tensor.size()), parts)
    held.whole = not isinstance(tensor, (DTensor, ShardedTensor))
    if is_parameter(tensor):
        held.role = ROLE_PARAMETER
    return held


def take(held: Held, *, alias: bool, offload: bool) -> Any:
    """For a state dict: the tensor in the form that it has, over its own memory or a copy."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        device = "cpu" if offload else tensor.device
        return tensor.detach().to(device, dtype_named(held.dtype), copy=not alias)

    origin = held.origin
    if not isinstance(origin, ShardedTensor):
        return convert(origin if isinstance(origin, torch.Tensor) else held.parts[0].array)
    if alias:
        return origin
    if offload and any(not shard.tensor.is_cpu for shard in origin.local_shards()):
        return origin.cpu()
    shards = [Shard(convert(shard.tensor), shard.metadata) for shard in origin.local_shards()]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, origin.metadata(), process_group=origin._process_group
    )
