"""The torch objects that a pickle may hold without being trusted.

A rule gets a function that makes a part of the pickle, and the arguments and state of one call.
"""

import io
from collections.abc import Callable
from typing import Any

import torch

from .._pickles import UntrustedError
from .._records import find_class

Make = Callable[[Any], Any]


def constant(name: str) -> Any:
    found = find_class(name)
    if not isinstance(found, torch.dtype):
        raise UntrustedError
    return found


def _generator(make: Make, arguments: Any, state: Any) -> torch.Generator:
    generator = torch.Generator(*make(arguments))
    generator.__setstate__(make(state))
    return generator


def _storage(make: Make, arguments: Any, state: Any) -> Any:
    return torch.load(io.BytesIO(make(arguments[0])), map_location="cpu", weights_only=True)


def _tensor(make: Make, arguments: Any, state: Any) -> torch.Tensor:
    storage, offset, shape, stride, _, _, *rest = make(arguments)
    if not isinstance(storage, torch.UntypedStorage | torch.TypedStorage):
        raise UntrustedError
    dtype = rest.pop(0) if rest and isinstance(rest[0], torch.dtype) else storage.dtype
    if any(rest):
        raise UntrustedError  # it is conjugated or negated
    memory = getattr(storage, "_untyped_storage", storage)
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory).as_strided(shape, stride, offset)


RULES: dict[str, Callable[[Make, Any, Any], Any]] = {
    "torch:Size": lambda make, arguments, state: torch.Size(*make(arguments)),
    "torch:device": lambda make, arguments, state: torch.device(*make(arguments)),
    "torch._C:Generator": _generator,
    "torch.storage:_load_from_bytes": _storage,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "torch._utils:_rebuild_tensor_v3": _tensor,
}
