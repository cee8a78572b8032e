"""Resuming with the real objects of accelerate, Fabric, mmengine and torchtitan."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import fsdp2, stored
from ranks import run
from resuming import WRAPS, check_resume, loss_of, save_midway, train, weights, wide
from torch.distributed.optim import ZeroRedundancyOptimizer

import fsdp_ckpt

pytestmark = pytest.mark.filterwarnings("ignore")


def need(module):
    return pytest.importorskip(module, reason=f"{module} is not installed")


def adamw(params, seed):
    return torch.optim.AdamW(params, lr=0.01 + seed, foreach=False)


def resumes(makers, **how):
    """Each resumes its own checkpoint on two ranks, and the last resumes all of them on one."""

    def two(rank):
        for name, make in makers.items():
            check_resume(make, name, expected := save_midway(make, name, **how), **how)
        return expected

    def one(rank):
        for name in makers:
            check_resume([*makers.values()][-1], name, expected, stepped=False, **how)

    expected = run(2, two)[0]
    run(1, one)


def test_accelerate():
    accelerate = need("accelerate")

    def maker(wrap):
        def make(seed):
            size, rank = str(dist.get_world_size()), str(dist.get_rank())
            os.environ.update(WORLD_SIZE=size, RANK=rank, LOCAL_RANK=rank, MASTER_ADDR="127.0.0.1")
            accelerator = accelerate.Accelerator(cpu=True)
            model = accelerator.prepare(wide(seed)) if wrap == "ddp" else WRAPS[wrap](wide(seed))
            optim = adamw(model.parameters(), seed)
            scheduler = torch.optim.lr_scheduler.ConstantLR(optim, 0.5)
            optim, scheduler = accelerator.prepare(optim, scheduler)
            assert type(optim).__name__ == "AcceleratedOptimizer"
            return {"model": model, "optim": optim, "scheduler": scheduler}

        return make

    resumes({wrap: maker(wrap) for wrap in WRAPS})


def test_fabric():
    fabric_module = need("lightning_fabric")
    from lightning_fabric.wrappers import _FabricModule

    def maker(wrap, zero=False):
        def make(seed):
            fabric, bare = fabric_module.Fabric(accelerator="cpu", devices=1), wide(seed)
            model = _FabricModule(WRAPS[wrap](bare), fabric.strategy, original_module=bare)
            optim = adamw(model.parameters(), seed)
            if zero:
                optim = ZeroRedundancyOptimizer(
                    model.parameters(), torch.optim.AdamW, lr=0.01 + seed
                )
            return {"model": model, "optim": fabric.setup_optimizers(optim)}

        return make

    resumes({"zero": maker("ddp", zero=True)} | {wrap: maker(wrap) for wrap in WRAPS})
    for wrap in WRAPS:
        assert {"model.0.weight", "optim.state.0.weight.exp_avg"} <= stored(wrap).keys()


def test_mmengine():
    optim = need("mmengine.optim")

    def maker(wrap, kind=torch.optim.AdamW, **options):
        def make(seed):
            model = WRAPS[wrap](wide(seed))
            wrapper = optim.OptimWrapper(kind(model.parameters(), lr=0.01 + seed, **options))
            return {"model": model, "optim": wrapper, "lr": optim.ExponentialLR(wrapper, 0.5)}

        return make

    def update(state, steps):
        for step in steps:
            state["optim"].update_params(loss_of(state["model"], step))
            state["lr"].step()
        return state

    zero = maker("ddp", optim.ZeroRedundancyOptimizer, optimizer_type="AdamW")
    resumes({"zero": zero} | {wrap: maker(wrap) for wrap in WRAPS}, train=update)


def test_mmengine_s_dict_of_wrappers_from_its_own_file():
    optim = need("mmengine.optim")

    def make(seed):
        model = wide(seed)
        wrappers = {
            key: optim.OptimWrapper(adamw([{"params": [p]} for p in layer.parameters()], seed))
            for key, layer in (("first", model[0]), ("last", model[2]))
        }
        return {"model": model, "optim": optim.OptimWrapperDict(**wrappers)}

    def update(state, steps):
        for step in steps:
            loss_of(state["model"], step).backward()
            for wrapper in state["optim"].values():
                wrapper.step()
                wrapper.zero_grad()
        return state

    expected = save_midway(make, "ckpt", update)
    torch.save({k: v.state_dict() for k, v in update(make(0), range(2)).items()}, "stock.pt")
    for path in ("ckpt", "stock.pt"):
        check_resume(make, path, expected, update)
    assert "optim.last.state.2.bias.exp_avg" in stored("ckpt")
    fsdp_ckpt.load("ckpt", state := make(1))
    assert state["optim"]["last"].get_lr() == {"base_lr": [0.01], "lr": [0.01, 0.01]}


def test_torchtitan():
    titan = need("torchtitan.components.optim.optimizer")
    from torchtitan.components.checkpointer.base import ModelWrapper

    def make(seed):
        model = fsdp2(wide(seed))
        configs = [
            titan.AdamW.Config(pattern=pattern, lr=lr + seed, fused=False)
            for pattern, lr in (("bias", 0.02), (".*", 0.01))
        ]
        config = titan.OptimizersContainer.Config(optimizers=configs)
        container = titan.OptimizersContainer(config, model_parts=[model])
        return {"model": ModelWrapper(model), "optim": container}

    def live(state):
        return {**state, "model": state["model"].model[0]}

    def plain(seed):
        model = fsdp2(wide(seed))
        groups = [{"params": [param]} for param in model.parameters()]
        return {"model": model, "optim": adamw(groups, seed)}

    how = {
        "train": lambda state, steps: train(live(state), steps) and state,
        "weights": lambda state: weights(live(state)),
    }

    def save(rank):
        dcp.save(how["train"](make(0), range(2)), checkpoint_id="stock")
        return save_midway(make, "ckpt", **how)

    def resume(rank):
        for path in ("ckpt", "stock"):
            check_resume(make, path, expected, **how)
            check_resume(plain, path, expected)

    expected = run(2, save)[0]
    run(2, resume)
    run(1, resume)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_s_loader_resumes_on_each_rank(workers):
    loaders = need("torchdata.stateful_dataloader")

    def ranks(rank):
        def make():
            data = range(100 * rank, 100 * rank + 40)
            return loaders.StatefulDataLoader(data, 2, shuffle=True, num_workers=workers)

        torch.manual_seed(rank)
        batches = iter(loader := make())
        for _ in range(3 + rank):
            next(batches)
        fsdp_ckpt.save("ckpt", {"loader": loader})
        assert fsdp_ckpt.load("ckpt", {"loader": (fresh := make())}).findings == []
        assert [batch.tolist() for batch in fresh] == [batch.tolist() for batch in batches]

    run(2, ranks)
