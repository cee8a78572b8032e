"""Plain torch tensors as memory that the C library can reach."""

import math
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray

from .._abi import lib
from .._calls import Handle, call
from .._errors import UnsupportedError
from .._report import warn
from .._tree import Shape

_CHECKED_AT_ONCE = 2**20  # elements


@cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, name, None)
    if dtype is None:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}")
    return dtype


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


def fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether all finite values are in the range of `dtype`; and for an integer, all are finite."""
    if tensor.dtype == dtype or torch.bool in (dtype, tensor.dtype) or not tensor.numel():
        return True
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    for part in real.reshape(-1).split(_CHECKED_AT_ONCE):
        if not dtype.is_floating_point and not dtype.is_complex:
            low, high = (part if part.dtype == torch.int64 else part.double()).aminmax()
            if (
                not torch.iinfo(dtype).min - 1
                < low.item()
                <= high.item()
                < torch.iinfo(dtype).max + 1
            ):
                return False
            continue
        # Some float8 types saturate. So go by what would round to the largest value.
        limits = torch.finfo(dtype)
        half_step = 2.0 ** math.floor(math.log2(limits.max)) * limits.eps / 2
        most = part.double().nan_to_num(0.0, 0.0, 0.0).abs().max().item()
        if most - limits.max >= half_step:
            return False
    return True


def from_numpy(array: NDArray[Any], dtype: str) -> torch.Tensor:
    """Over the same row-major bytes."""
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype_named(dtype), device="cpu")
    data = torch.from_numpy(array.reshape(-1).view("uint8"))
    return data.view(dtype_named(dtype)).view(array.shape)


def from_cuda(data: object, dtype: str, shape: Shape) -> torch.Tensor:
    """Over the bytes that `data` lends through the CUDA array interface."""
    return torch.as_tensor(data).view(dtype_named(dtype)).view(shape)
