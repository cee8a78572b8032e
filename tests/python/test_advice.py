"""A mismatch names the selection that makes the load fit, and a failed read says what it left."""

import re
from pathlib import Path

import numpy as np
import pytest

import fsdp_ckpt
from support import flip


def layers(value, *names):
    return {f"layers.{i}.{name}": np.full(2, value) for i in range(40) for name in names}


def everything(value):
    return {
        "ema": layers(-value, "weight"),
        "model": layers(value, "weight"),
        "optim": {"state": layers(value, "weight.exp_avg"), "lr": value},
        "step": value,
    }


def load_as_advised(state, **options):
    with pytest.raises(fsdp_ckpt.MismatchError) as caught:
        fsdp_ckpt.load("ckpt", state, **options)
    assert "strict" not in str(caught.value)
    advice = eval("dict(" + re.search(r"pass (\w+=('[^']*'|\[.*\]))", str(caught.value))[1] + ")")
    fsdp_ckpt.load("ckpt", state, **options | advice)
    return advice


def test_a_subtree_is_selected():
    fsdp_ckpt.save("ckpt", everything(1))
    state = layers(0, "weight")
    assert load_as_advised(state) == {"select": "model"}
    assert state["layers.39.weight"][0] == 1


def test_a_subtree_of_a_selection_is_selected():
    fsdp_ckpt.save("ckpt", {"app": everything(1)})
    assert load_as_advised(everything(0)) == {"select": "app"}
    assert load_as_advised(layers(0, "weight"), select="app") == {"select": "app.model"}


def test_what_only_one_side_has_is_excluded():
    fsdp_ckpt.save("ckpt", everything(1))
    state = {"model": layers(0, "weight", "lora[0].weight"), "step": 0, "scaler": {"scale": 2.0}}
    advice = load_as_advised(state, exclude="ema.*")
    assert advice == {"exclude": ["ema.*", "model.layers.*.lora?0].*", "scaler.*", "optim.*"]}
    assert (state["step"], state["model"]["layers.7.weight"][0]) == (1, 1)


def test_a_load_that_fails_midway_says_what_became_of_the_tensors():
    fsdp_ckpt.save("ckpt", {name: np.full(1 << 18, 7) for name in "abc"})
    flip(next(Path("ckpt").glob("shard*")), 3 << 20)
    with pytest.raises(fsdp_ckpt.DamagedError, match="tensors are partly overwritten"):
        fsdp_ckpt.load("ckpt", {name: np.full(1 << 18, 0) for name in "abc"})
    with pytest.raises(fsdp_ckpt.MismatchError) as caught:
        fsdp_ckpt.load("ckpt", {name: np.zeros(1, int) for name in "abc"})
    assert "overwritten" not in str(caught.value)


def test_another_key_is_not_excluded():
    fsdp_ckpt.save("ckpt", everything(1))
    state = everything(0)
    state["optimizer"] = state.pop("optim")
    with pytest.raises(
        fsdp_ckpt.MismatchError, match="'optimizer' seems to be 'optim', so use that key$"
    ):
        fsdp_ckpt.load("ckpt", state)
