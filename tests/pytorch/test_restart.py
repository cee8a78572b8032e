"""The manual's loop, on several ranks, after its newest checkpoint has gone bad."""

import os
from pathlib import Path

import pytest
import torch
from ranks import run
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import fsdp_ckpt
from support import flip


def job(rank):
    """Returns the step that it started from and its last weights, or None if the load failed."""
    torch.manual_seed(0)
    model = torch.nn.Module()
    weight = distribute_tensor(torch.randn(1024, 1024), init_device_mesh("cpu", (2,)), [Shard(0)])
    model.weight = torch.nn.Parameter(weight)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters()), "step": 0}
    try:
        if path := fsdp_ckpt.latest("run"):
            fsdp_ckpt.load(path, state)
    except fsdp_ckpt.DamagedError:
        return None
    first = state["step"]
    while state["step"] < 2:
        model.weight.grad = model.weight.detach() * 2
        state["optim"].step()
        state["optim"].zero_grad()
        state["step"] += 1
        fsdp_ckpt.async_save(f"run/step-{state['step']}", state).result()
    return first, model.weight.to_local().detach().numpy().tobytes()


@pytest.mark.filterwarnings("ignore:passing over step-2")
def test_a_bit_that_only_one_rank_reads_costs_one_start():
    uninterrupted = run(2, job)
    flip(next(Path("run/step-2").glob("shard-00001-*")), 1_500_000)
    assert run(2, job) == [None, None]
    assert run(2, job) == [(1, weights) for _, weights in uninterrupted]
    assert os.listdir("run/set-aside") == ["step-2"]
    assert [saved.path.name for saved in fsdp_ckpt.prune("run", 1)] == ["step-1"]
