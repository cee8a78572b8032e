"""Letting an optimizer load in its own way, but without the harm that torch's base class does.

Optimizer.load_state_dict() casts every tensor to its parameter's dtype, which rounds float32
moments of bfloat16 weights and turns codes into floats. It also garbles strings, and fails on
named tuples. We undo just that, and never what a subclass or a hook has installed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .zero import params_of, shadowed


def _is_cast(key: Any, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and key != "step"


class _Load:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._set_state = optimizer, optimizer.__setstate__
        # Such an optimizer may give out other dtypes than it keeps, and count on the cast.
        self._converts = type(optimizer).state_dict is not Optimizer.state_dict or any(
            not getattr(hook, "__module__", "").startswith("fsdp_ckpt.")
            for hook in optimizer._optimizer_state_dict_post_hooks.values()
        )
        self._given: dict[Any, Any] = {}
        self._doubted: list[tuple[int, torch.Tensor, Any, torch.Tensor]] = []

    def before(self, optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        """Keeps from the base class what it would spoil."""
        state = dict(packed["state"])
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        self._given = {
            at: state[key] for at, key in enumerate(keys) if type(state.get(key)) is dict
        }
        for at, slots in self._given.items():
            state[keys[at]] = {
                key: None if self._is_withheld(key, value) else value
                for key, value in slots.items()
            }
        return {**packed, "state": state}

    def _is_withheld(self, key: Any, value: Any) -> bool:
        is_rebuilt = not isinstance(value, torch.Tensor | int | float)
        return is_rebuilt or (_is_cast(key, value) and not self._converts)

    def set_state(self, fields: dict[str, Any]) -> None:
        """The base class ends with this, so a subclass sees the values as they were given."""
        params = params_of(self._optimizer)
        for at, slots in self._given.items():
            installed = fields["state"][params[at]]
            for key, value in slots.items():
                if self._is_withheld(key, value):
                    installed[key] = value
                elif _is_cast(key, value) and installed[key].dtype != value.dtype:
                    self._doubted.append((at, installed[key], key, value))
        self._given = {}
        self._set_state(fields)

    def finish(self) -> None:
        """A cast was not target if state_dict() now gives its result as it is."""
        reported = self._optimizer.state_dict().get("state", {}) if self._doubted else {}
        params = params_of(self._optimizer)
        for at, cast, key, value in self._doubted:
            installed = self._optimizer.state[params[at]]
            if installed.get(key) is cast and reported.get(at, {}).get(key) is cast:
                installed[key] = value


@contextlib.contextmanager
def exact(optimizer: Optimizer) -> Iterator[None]:
    """Around whatever calls the optimizer's load_state_dict()."""
    load = _Load(optimizer)
    with (
        optimizer.register_load_state_dict_pre_hook(load.before),
        shadowed(optimizer, {"__setstate__": load.set_state}),
    ):
        yield
    load.finish()
