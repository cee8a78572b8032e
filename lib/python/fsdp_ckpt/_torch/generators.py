"""A torch.Generator, which is stored as the tensor of its state."""

from functools import partial
from typing import Any

import torch

from .._abi import ROLE_RNG
from .._checkpoint import StoredTensor
from .._records import CLASS, Record
from .._restorer import Pair, Restorer
from .._stored import ABSENT
from .._tree import Opaque
from .._walker import Within

_CLASS = "torch:Generator"


def is_record(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.get(CLASS) == _CLASS


def take_apart(generator: torch.Generator) -> Record:
    return Record({CLASS: _CLASS, "device": generator.device.type, "state": generator.get_state()})


def load(restorer: Restorer, own: torch.Generator | None, stored: Any, name: str) -> Pair:
    """Also from a pickled generator, or from what get_state() gave."""
    generator = torch.Generator(stored.get("device", "cpu")) if own is None else own
    record, within = take_apart(generator), Within(role=ROLE_RNG)
    state, target = record["state"], None
    if isinstance(stored, Opaque):
        loaded = restorer.adopt(stored, ABSENT, name, within).value
        if not isinstance(loaded, torch.Generator):
            return Pair(None, generator if loaded is ABSENT else loaded)
        state = loaded.get_state()
    elif isinstance(stored, StoredTensor):
        target = restorer.pair(state, stored, name, within).target
    else:
        kept = record if is_record(stored) or not isinstance(stored, dict) else {"state": state}
        target = restorer.pair_children(kept, stored, name, within).target
    restorer.actions.append(partial(generator.set_state, state))
    return Pair(target, generator)
