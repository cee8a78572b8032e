"""The code of docs/save-and-resume.md, as it stands there."""

import os
import re

import pytest
import torch
from ranks import run
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from support import ROOT

GUIDE = (ROOT / "docs" / "save-and-resume.md").read_text()
LOOP, LOAD_WEIGHTS, PRUNE = re.findall(r"```python\n(.*?)```", GUIDE, re.S)


def make_trainer(place=lambda tensor: tensor):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(place(torch.arange(7.0)))
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-10)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 400, 0.5)

    def train_one_step():
        model.weight.grad = model.weight.detach().clone()
        optimizer.step()
        scheduler.step()

    return locals()


def train(ranks, total_steps):
    """Returns the path that it resumed from, its last weights, and those at that path."""

    def job(rank):
        mesh = init_device_mesh("cpu", (ranks,))
        names = make_trainer(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]))
        names["total_steps"] = total_steps
        exec(LOOP, names)
        exec(PRUNE, names)
        last = names["model"].weight.full_tensor().tolist()
        if names["path"]:
            exec(LOAD_WEIGHTS, names)
        return str(names["path"]), last, names["model"].weight.full_tensor().tolist()

    return run(ranks, job)[0]


@pytest.mark.filterwarnings("ignore::fsdp_ckpt.CheckpointWarning")
def test_a_run_resumes_on_more_ranks_as_if_it_had_not_stopped():
    reference, weights = make_trainer(), {}
    for step in range(1, 2001):
        reference["train_one_step"]()
        weights[step] = reference["model"].weight.tolist()
    assert train(2, 1200) == ("None", weights[1200], weights[1200])
    assert train(3, 2000) == ("run/step-1000", weights[2000], weights[1000])
    assert sorted(os.listdir("run")) == ["step-1000", "step-1500", "step-2000"]
