"""Plain torch tensors as memory that the C library can reach."""

from functools import cache

import torch

from .._abi import lib
from .._calls import Handle, call
from .._dtypes import dtype_named, name_of
from .._errors import UnsupportedError
from .._report import warn


@cache
def _gpu(ordinal: int) -> Handle | None:
    """One for each GPU, since it owns a ring of pinned buffers."""
    device = Handle(lib.fsdp_device_free)
    try:
        call(lib.fsdp_device_from_cuda, device.out, ordinal, _stream(ordinal))
    except UnsupportedError as error:
        warn(f"GPU tensors go through whole copies in host memory, because {error}")
        return None
    return device


def _stream(ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def follow_stream(ordinal: int) -> None:
    lib.fsdp_device_set_stream(_gpu(ordinal), _stream(ordinal))


def reachable(
    tensor: torch.Tensor, dtype: str, ordinal: int | None
) -> tuple[torch.Tensor, Handle | None]:
    """The tensor itself if its memory will do, or else a copy; and its GPU, if it is on one.

    A state has memory on one GPU at most, which is `ordinal` if that is decided.
    """
    is_ours = tensor.is_cuda and not torch.version.hip and ordinal in (None, tensor.device.index)
    gpu = _gpu(tensor.device.index) if is_ours else None
    if not (gpu or tensor.is_cpu) or name_of(tensor.dtype) != dtype:
        tensor = tensor.to(tensor.device if gpu else "cpu", dtype_named(dtype))
    return tensor.resolve_conj().resolve_neg().contiguous(), gpu
