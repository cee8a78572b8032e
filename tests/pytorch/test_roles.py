"""What each tensor is said to be for, and which of them a lazy save may copy later."""

import copy

import pytest
import torch
from models import Net, build, train
from ranks import run

from fsdp_ckpt import _abi
from fsdp_ckpt._describe import Description, merge_signatures
from fsdp_ckpt._tree import Held, leaves

PARAMETER, OPTIMIZER, BUFFER = _abi.ROLE_PARAMETER, _abi.ROLE_OPTIMIZER, _abi.ROLE_BUFFER


def marks(state):
    description = Description(state)
    found = leaves(description.complete(merge_signatures([description.signatures])), Held)
    return {name: (held.role, held.steady) for name, held in found if isinstance(held, Held)}


@pytest.mark.parametrize("wrap", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_only_what_an_optimizer_steps_is_steady(wrap):
    def ranks(rank):
        state = train(build(wrap), [0])
        found = marks({**state, "ema": Net(), "other": torch.ones(2)})
        assert found["model.blocks.0.up.weight"] == (PARAMETER, True)
        assert found["model.blocks.0.calls"] == (BUFFER, False)
        assert found["ema.gain"] == (PARAMETER, False)
        assert found["other"] == (_abi.ROLE_UNKNOWN, False)
        assert {found[name] for name in found if "optim.state" in name} == {(OPTIMIZER, True)}
        assert marks({"model": state["model"]})["model.gain"] == (PARAMETER, False)

    run(2, ranks)


def test_frozen_weights_aliases_and_rates_are_not_steady():
    model = Net()
    model.gain.requires_grad_(False)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters(), torch.tensor(0.1))}
    found = marks({**state, "alias": model.module.bias.detach(), "copy": copy.copy(model.module)})
    assert found["model.gain"] == found["model.module.bias"] == (PARAMETER, False)
    assert found["model.module.weight"] == (PARAMETER, True)
    assert found["optim.param_groups.0.lr"] == (OPTIMIZER, False)
