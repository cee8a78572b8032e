"""Optimizers inside other objects, on master weights, across pipeline stages, with odd state."""

import collections
import copy
import dataclasses
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import stored
from ranks import run
from resuming import WRAPS, assert_same, check_resume, loss_of, save_midway, train, weights, wide
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import fsdp_ckpt

pytestmark = pytest.mark.filterwarnings("ignore")


def adamw(params, seed):
    return torch.optim.AdamW(params, lr=0.01 + seed, foreach=False)


class Wrapper:
    """It nests a copy of its optimizer's state dict, beside a count of its own."""

    __slots__ = ("inner", "steps")

    def __init__(self, optimizer):
        self.inner, self.steps = types.SimpleNamespace(all=[optimizer]), 0

    def step(self):
        self.steps += 1
        self.inner.all[0].param_groups[0]["eps"] = 1e-6 * self.steps
        self.inner.all[0].step()

    def zero_grad(self):
        self.inner.all[0].zero_grad()

    def state_dict(self):
        return {"inner": [copy.deepcopy(self.inner.all[0].state_dict())], "steps": self.steps}

    def load_state_dict(self, state):
        self.inner.all[0].load_state_dict(state["inner"][0])
        self.steps = state["steps"]


def wrapped(wrap):
    def make(seed):
        model = WRAPS[wrap](wide(seed))
        return {"model": model, "optim": Wrapper(adamw(model.parameters(), seed))}

    return make


def test_a_wrapped_optimizer_resumes_under_any_wrapping():
    def save(rank):
        return [save_midway(wrapped(wrap), wrap) for wrap in WRAPS][-1]

    def resume(rank):
        for wrap, source in zip(WRAPS, [*WRAPS][1:] + [*WRAPS], strict=False):
            check_resume(wrapped(wrap), source, expected)

    expected = run(2, save)[0]
    run(4, resume)


def test_a_wrapped_optimizer_that_is_stored_by_position_loads():
    def ranks(rank):
        state = train(wrapped("fsdp2")(0), range(2))
        fsdp_ckpt.save("ckpt", {**state, "optim": state["optim"].state_dict()})
        dcp.save(state, checkpoint_id="stock")
        fsdp_ckpt.save("alone", {"optim": state["optim"]})
        expected = weights(train(state, range(2, 4)))
        for wrap in ("fsdp2", "fsdp1-orig", "ddp"):
            for path in ("ckpt", "stock"):
                check_resume(wrapped(wrap), path, expected)
        fresh = wrapped("fsdp2")(1)
        fsdp_ckpt.load("ckpt", fresh["model"], select="model")
        fsdp_ckpt.load("alone", {"optim": fresh["optim"]})
        assert_same(weights(train(fresh, range(2, 4))), expected)
        with pytest.raises(fsdp_ckpt.ArgumentError, match="no module in the state"):
            fsdp_ckpt.save("refused", {"optim": wrapped("fsdp1")(0)["optim"]})

    run(2, ranks)
    assert "optim.inner.0.state.0.exp_avg" in stored("ckpt").keys() & stored("alone").keys()


def test_zero_needs_no_consolidation_and_reshards():
    def make(seed):
        model = WRAPS["ddp"](wide(seed))
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        groups[0]["lr"] = 0.02 + seed
        optim = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01 + seed)
        return {"model": model, "optim": optim}

    def save(rank):
        state = train(make(0), range(2))
        state["optim"].consolidate_state_dict()
        if rank == 0:
            entries = {"model": state["model"].module, "optim": state["optim"]}
            torch.save({key: each.state_dict() for key, each in entries.items()}, "stock.pt")
        return save_midway(make, "ckpt")

    def resume(rank):
        for path in ("ckpt", "stock.pt"):
            check_resume(make, path, expected)
        fsdp_ckpt.load("ckpt", state := make(1))
        assert "state_dict" not in vars(state["optim"])
        return len(state["optim"].optim.state)

    expected = run(2, save)[0]
    assert sum(run(2, resume)) == sum(run(4, resume)) == 4


class Masters:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return {"tensors": [tensor.detach() for tensor in self.tensors]}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("holder", [list, Masters])
def test_an_optimizer_of_master_copies(holder):
    def make(seed):
        model = WRAPS["fsdp2"](wide(seed).bfloat16())
        masters = [param.detach().float().requires_grad_() for param in model.parameters()]
        return {"model": model, "masters": holder(masters), "optim": adamw(masters, seed)}

    def step(state, steps):
        for _ in steps:
            pairs = [
                *zip(
                    state["model"].parameters(),
                    state["optim"].param_groups[0]["params"],
                    strict=True,
                )
            ]
            for param, master in pairs:
                master.grad = param.detach().float()
            state["optim"].step()
            for param, master in pairs:
                param.detach().copy_(master.detach())
        return state

    def save(rank):
        with pytest.raises(fsdp_ckpt.ArgumentError, match="master weights in the state"):
            fsdp_ckpt.save("refused", {**make(0), "masters": None})
        fsdp_ckpt.save("weights", {**make(0), "masters": None}, exclude="optim.*")
        return save_midway(make, "ckpt", step)

    expected = run(2, save)[0]
    run(3, lambda rank: check_resume(make, "ckpt", expected, step))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Kept:
    moment: torch.Tensor
    note: str


class Nesting(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1
        self.state.setdefault("totals", {"scale": torch.ones(())})["scale"] *= 0.5
        for p in self.param_groups[0]["params"]:
            if p.grad is None:
                continue
            own, zeros = self.state[p], lambda p=p: torch.zeros_like(p)
            if not own:
                own["history"], own["list"] = collections.deque(maxlen=2), [zeros(), 3, (zeros(),)]
                own["pair"], own["kept"] = Pair(zeros(), 0.5), Kept(zeros(), "text")
            assert own["kept"].note == "text"
            own["history"].append(p.grad.clone())
            moments = (own["list"][0], own["list"][2][0], own["pair"].first, own["kept"].moment)
            for moment in moments:
                moment.mul_(own["pair"].second).add_(p.grad, alpha=own["list"][1])
            size = self.param_groups[0]["lr"] * self.state["totals"]["scale"].item()
            p.sub_(sum((*own["history"], *moments)), alpha=size / self.state["count"])


def test_state_in_any_container_and_under_other_keys():
    def maker(wrap):
        def make(seed):
            model = WRAPS[wrap](wide(seed))
            return {"model": model, "optim": Nesting(model.parameters(), 0.1 + seed)}

        return make

    def resume(rank):
        for wrap, source in zip(WRAPS, [*WRAPS][1:] + [*WRAPS], strict=False):
            check_resume(maker(wrap), source, expected)

    expected = run(2, lambda rank: [save_midway(maker(wrap), wrap) for wrap in WRAPS][0])[0]
    run(4, resume)
    with fsdp_ckpt.open("fsdp2") as checkpoint:
        assert type(checkpoint.tree["optim"]["state"]["0.weight"]["list"][2]) is tuple


def test_lbfgs_resumes():
    def make(seed):
        model = wide(seed)
        return {"model": model, "optim": torch.optim.LBFGS(model.parameters(), max_iter=2)}

    def step(state, steps):
        def closure():
            state["optim"].zero_grad()
            (loss := loss_of(state["model"], 0)).backward()
            return loss

        for _ in steps:
            state["optim"].step(closure)
        return state

    check_resume(make, "ckpt", save_midway(make, "ckpt", step), step)


def test_param_names_decide_over_positions():
    def make(seed, order=reversed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        named = [(f"module._orig_mod.{name}", p) for name, p in model.named_parameters()]
        optim = adamw(named, seed) if order is iter else adamw([p for _, p in order(named)], seed)
        return {"model": model, "optim": optim}

    def flat(seed):
        model = WRAPS["fsdp1"](make(seed)["model"])
        return {"model": model, "optim": adamw(model.parameters(), seed)}

    state = train(make(0, iter), range(2))
    saved = {key: each.state_dict() for key, each in state.items()}
    torch.save(saved, "stock.pt")
    saved["optim"]["param_groups"][0]["param_names"] = ["0.weight", "0.bias", "1.weight", "other"]
    torch.save(saved, "misnamed.pt")
    expected = weights(train(state, range(2, 4)))
    check_resume(make, "stock.pt", expected)
    run(2, lambda rank: check_resume(flat, "stock.pt", expected))
    with pytest.raises(fsdp_ckpt.MismatchError, match="'1.bias' only in the state"):
        fsdp_ckpt.load("misnamed.pt", make(1))


def test_stored_names_may_have_a_wrapper_s_prefix():
    def make(seed):
        model = wide(seed)
        return {"model": model, "optim": adamw(model.parameters(), seed)}

    state = train(make(0), range(2))
    outer = nn.ModuleDict({"_forward_module": state["model"]})
    fsdp_ckpt.save("ckpt", {**state, "optim": get_state_dict(outer, state["optim"])[1]})
    assert "optim.state._forward_module.0.bias.step" in stored("ckpt")
    check_resume(make, "ckpt", weights(train(state, range(2, 4))))


def test_pipeline_stages_share_a_key_and_resume_on_another_split():
    def stage(seed, layers=None):
        size = 4 // dist.get_world_size()
        model = nn.ModuleDict()
        for layer in layers or range(4)[size * dist.get_rank() :][:size]:
            torch.manual_seed(layer + 10 * seed)
            model[str(layer)] = nn.Linear(600, 600)
        groups = [
            {"params": [layer.weight for layer in model.values()], "lr": torch.tensor(0.1 + seed)}
        ]
        if "0" in model:
            groups.append({"params": [model["0"].bias], "betas": (0.5 + seed / 4, 0.9)})
        return {"model": model, "optim": adamw(groups, seed)}

    def step(state, steps):
        for _ in steps:
            sum(p.square().sum() for p in state["model"].parameters()).backward()
            state["optim"].step()
            state["optim"].zero_grad()
        return state

    def save(rank):
        save_midway(stage, "staged", step)
        fsdp_ckpt.save("whole", whole := step(stage(0, range(4)), range(2)))
        dcp.save(
            dict(zip(whole, get_state_dict(*whole.values()), strict=True)), checkpoint_id="stock"
        )

    def resume(rank):
        expected = weights(step(stage(0), range(4)))
        for path in ("staged", "whole", "stock"):
            check_resume(stage, path, expected, step)

    run(2, save)
    assert stored("staged")["optim.param_groups.0.bias.betas"] == (0.5, 0.9)
    for size in (1, 2, 4):
        run(size, resume)


def test_many_optimizers_cost_linear_time():
    """In function calls, which unlike seconds do not depend on the machine."""

    def calls(count):
        model = nn.ParameterList(torch.ones(2) for _ in range(count))
        optimizers = [Wrapper(adamw([param], 0)) for param in model]
        sum(model).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        state, counter = {"model": model, "optim": optimizers}, collections.Counter()
        sys.setprofile(lambda frame, event, argument: counter.update([event]))
        try:
            fsdp_ckpt.save(str(count), state)
            fsdp_ckpt.load(str(count), state)
        finally:
            sys.setprofile(None)
        return counter.total()

    assert calls(200) < 10.5 * calls(20)


class Momentum(torch.optim.Optimizer):
    """Keeps float32 momentum, whatever the dtype of its parameters."""

    def __init__(self, params):
        super().__init__(params, {})

    def encode(self, values):
        return values

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            old = self.state[p].get("m", torch.zeros(()))
            self.state[p]["m"] = self.encode(old.float() * 0.9 + p.grad.float() * 1e4)


class WithNote(Momentum):
    def state_dict(self):
        return {**super().state_dict(), "note": 1}


class Widened(Momentum):
    """Keeps bfloat16 and gives out float32. The base class's cast undoes that."""

    def encode(self, values):
        return values.bfloat16()

    def state_dict(self):
        packed = super().state_dict()
        return packed | {"state": {at: {"m": s["m"].float()} for at, s in packed["state"].items()}}


class Coded(Widened):
    def encode(self, values):
        return values.clamp(-127, 127).to(torch.int8)

    def __setstate__(self, state):
        super().__setstate__(state)
        for slots in self.state.values():
            slots["m"] = self.encode(slots["m"])


class Restored(Momentum):
    def load_state_dict(self, packed):
        super().load_state_dict(packed)
        for slots in self.state.values():
            slots["m"] = slots["m"].float()


@pytest.mark.parametrize("kind", [Momentum, WithNote, Widened, Coded, Restored])
def test_an_optimizer_ends_up_with_the_state_that_it_had(kind):
    def make(seed):
        model = wide(seed).bfloat16()
        for param in model.parameters():
            param.grad = torch.randn_like(param) / 300
        return {"model": model, "optim": kind(model.parameters())}

    state, fresh, stepped = make(0), make(1), make(2)
    state["optim"].step()
    stepped["optim"].step()
    fsdp_ckpt.save("ckpt", state)
    for other in (fresh, stepped):
        fsdp_ckpt.load("ckpt", other)
        assert_same(*(list(each["optim"].state.values()) for each in (other, state)))
        assert copy.deepcopy(other["optim"]).state


def test_an_expert_that_never_stepped_gets_no_other_rank_s_moments():
    def make(seed):
        torch.manual_seed(seed)
        experts = nn.ModuleList(nn.Linear(600, 600, bias=False) for _ in range(2))
        return {"model": experts, "optim": adamw(experts.parameters(), 0)}

    def ranks(rank):
        state, fresh = make(rank), make(9)
        sum(expert.weight.square().sum() for expert in state["model"][: rank + 1]).backward()
        state["optim"].step()
        fsdp_ckpt.save("ckpt", state)
        assert fsdp_ckpt.load("ckpt", fresh).findings == []
        assert_same(*(each["optim"].state_dict()["state"] for each in (fresh, state)))

    run(2, ranks)
