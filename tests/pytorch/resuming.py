"""Checking that a run goes on bit for bit after a load, with tensors of over 1 MiB."""

import torch
import torch.distributed as dist
from models import FSDP1, fsdp2, whole
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdp_ckpt

WIDTH = 512


def wide(seed):
    """Each weight has 1.5 MiB."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 768), nn.Tanh(), nn.Linear(768, WIDTH))


def fsdp1(net, **options):
    return FSDP1(net, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), **options)


WRAPS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1-orig": lambda net: fsdp1(net, use_orig_params=True),
    "fsdp2": fsdp2,
}


def loss_of(model, step):
    """All ranks have the same batch, so that a world of 1, 2 or 4 gives the same gradients."""
    batch = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(step))
    loss = model(batch).float().square().mean()
    is_fsdp2 = any(isinstance(module, FSDPModule) for module in model.modules())
    # The gloo of torch 2.6 sums where FSDP2 asks for the average.
    return loss / dist.get_world_size() if is_fsdp2 and torch.__version__ < "2.7" else loss


def train(state, steps):
    for step in steps:
        loss_of(state["model"], step).backward()
        state["optim"].step()
        state["optim"].zero_grad()
    return state


def weights(state):
    model = getattr(state["model"], "_forward_module", state["model"])
    with FullyShardedDataParallel.summon_full_params(model):
        return [whole(param) for param in model.parameters()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def save_midway(make, path, train=train, weights=weights):
    """Gives the weights that the run ends with."""
    state = train(make(0), range(2))
    assert fsdp_ckpt.save(path, state).findings == []
    return weights(train(state, range(2, 4)))


def check_resume(make, path, expected, train=train, weights=weights, stepped=True, **options):
    """Into fresh objects, and then into the same ones, which have stepped by then."""
    state = make(1)
    for _ in range(1 + stepped):
        assert fsdp_ckpt.load(path, state, **options).findings == []
        assert_same(weights(train(state, range(2, 4))), expected)
    if dist.is_initialized():
        dist.barrier()
