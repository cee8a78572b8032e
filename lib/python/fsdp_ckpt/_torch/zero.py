"""ZeroRedundancyOptimizer, each of whose ranks has the whole state of some parameters."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def owned(zero: Any) -> list[int]:
    """The positions of the parameters that this rank steps, in the order of its local optimizer."""
    positions = {id(param): at for at, param in enumerate(params_of(zero))}
    return [positions[id(param)] for param in params_of(zero.optim)]


def _state_dict(zero: Any) -> dict[str, Any]:
    local, positions = zero.optim.state_dict(), dict(enumerate(owned(zero)))
    counter = itertools.count()
    groups = [
        {**group, "params": [next(counter) for _ in group["params"]]} for group in zero.param_groups
    ]
    state = {positions.get(key, key): slots for key, slots in local["state"].items()}
    return {**local, "state": state, "param_groups": groups}


def _load_state_dict(zero: Any, packed: dict[str, Any]) -> None:
    positions = owned(zero)
    counter = itertools.count()
    groups = []
    for ours, local, loaded in zip(
        zero.param_groups, zero.optim.param_groups, packed["param_groups"], strict=True
    ):
        ours.update({key: value for key, value in loaded.items() if key != "params"})
        groups.append({**loaded, "params": [next(counter) for _ in local["params"]]})
    state = {key: value for key, value in packed["state"].items() if type(key) is not int}
    state |= {
        at: packed["state"][key] for at, key in enumerate(positions) if key in packed["state"]
    }
    zero.optim.load_state_dict({**packed, "state": state, "param_groups": groups})


@contextlib.contextmanager
def unconsolidated(zero: Any, note: Callable[[Any, Any], None]) -> Iterator[None]:
    """Meanwhile its state dict has only this rank's state, whoever asks, and gathers nothing."""

    def state_dict() -> dict[str, Any]:
        zero._check_overlap_initialized()
        note(zero, packed := _state_dict(zero))
        return packed

    methods = {
        "state_dict": state_dict,
        "load_state_dict": lambda packed: _load_state_dict(zero, packed),
        "consolidate_state_dict": lambda to=0: None,
    }
    with shadowed(zero, methods):
        yield


@contextlib.contextmanager
def shadowed(node: Any, methods: dict[str, Any]) -> Iterator[None]:
    """Gives one object other methods for a while."""
    before = {name: vars(node)[name] for name in methods if name in vars(node)}
    vars(node).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(node)[name]
        vars(node).update(before)
