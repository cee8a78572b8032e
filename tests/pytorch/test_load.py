"""What a load checks, and the objects and values that it restores."""

import argparse
import collections
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import (
    WRAPS,
    Net,
    assert_exact,
    build,
    flattened,
    fsdp1,
    fsdp2,
    reference,
    stored,
    train,
)
from ranks import run
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy

import fsdp_ckpt
from fsdp_ckpt import PerRank

TOKENS = torch.arange(5)
BF16 = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
MIXED = {
    "fsdp1": lambda net: fsdp1(net, mixed_precision=BF16),
    "fsdp1-orig": lambda net: fsdp1(net, mixed_precision=BF16, use_orig_params=True),
    "fsdp2": lambda net: fsdp2(net, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
}


def test_a_forward_pass_without_a_backward_hides_nothing():
    fsdp_ckpt.save("ckpt", Net(0))

    def ranks(rank):
        for wrap in ("fsdp1", "fsdp1-orig", "fsdp1-grad-op", "fsdp1-no-shard", "fsdp2"):
            for with_grad in (True, False):
                model = WRAPS[wrap](Net(1))
                with torch.set_grad_enabled(with_grad):
                    model(TOKENS)
                fsdp_ckpt.load("ckpt", model)
                assert torch.equal(model(TOKENS), Net(0)(TOKENS)), wrap
        for name, wrap in MIXED.items():
            model = wrap(Net(1)).eval()
            with torch.no_grad():
                assert model(TOKENS).dtype == torch.bfloat16
                fsdp_ckpt.save(name, model)
                model(TOKENS)
                fsdp_ckpt.load("ckpt", model)
                assert torch.equal(model(TOKENS), wrap(Net(0))(TOKENS)), name

        model = fsdp1(Net())
        with FullyShardedDataParallel.summon_full_params(model):
            for call in (fsdp_ckpt.save, fsdp_ckpt.load):
                with pytest.raises(fsdp_ckpt.BusyError, match="SUMMON_FULL_PARAMS"):
                    call("ckpt", {"model": model})

        model = fsdp1(Net(), use_orig_params=True)
        model.gain.data = torch.full_like(model.gain, 7)
        assert torch.all(fsdp_ckpt.state_dict(model, rank0_only=False)["gain"] == 7)

    run(2, ranks)
    for name in MIXED:
        found = stored(name)
        assert found["scale"].dtype == torch.float32
        masters = dict(Net(1).named_parameters())
        assert_exact({key: found[key] for key in masters}, masters)


def test_another_dtype_or_shape_is_refused_before_anything_changes():
    fsdp_ckpt.save("ckpt", {**train(build("plain"), [0]), "last": torch.ones(3), "step": 1})

    def ranks(rank):
        for wrap in (fsdp1, fsdp2):
            model = wrap(Net(1).bfloat16())
            state = {"model": model, "optim": torch.optim.AdamW(model.parameters()), "step": 0}
            state["last"] = torch.zeros(3)
            before = flattened(fsdp_ckpt.state_dict(state, rank0_only=False))
            with pytest.raises(
                fsdp_ckpt.MismatchError, match=r"'model\.\S+' is float32.*cast=True"
            ):
                fsdp_ckpt.load("ckpt", state)
            with pytest.raises(fsdp_ckpt.MismatchError, match=r"rank 1: 'last' is .*\[3\].*\[4\]"):
                fsdp_ckpt.load("ckpt", {**state, "last": torch.zeros(3 + rank)}, cast=True)
            assert_exact(flattened(fsdp_ckpt.state_dict(state, rank0_only=False)), before)

            fsdp_ckpt.load("ckpt", state, cast=True)
            found = reference(state)
            for name in ("model.embed.weight", "optim.state.gain.exp_avg"):
                assert_exact({name: found[name]}, {name: stored("ckpt")[name].bfloat16()})
            train(state, [1])

    run(2, ranks)


class Loader:
    """Its state has more to it once it has run."""

    def __init__(self, state=None):
        self.state = state or {"epoch": 0, "workers": {}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_per_rank_state_loads_at_its_own_size_and_is_reported_at_others():
    def own(seed):
        for module in (random, np.random):
            module.seed(seed)
        torch.manual_seed(seed)
        rng = {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
        return {"rng": PerRank({**rng, "python": random.getstate()}), "loader": PerRank(Loader())}

    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def progress(rank):
        return {"epoch": rank, "workers": {rank: {"seen": [1] * rank}}, "shuffled": True}

    def save(rank):
        state = train(build("fsdp2"), [0])
        fsdp_ckpt.save("ckpt", {**state, **own(rank), "loader": PerRank(Loader(progress(rank)))})
        return draws(), reference(state)

    def load(rank):
        state = {**build("fsdp2", seed=1), **own(99)}
        report = fsdp_ckpt.load("ckpt", state)
        assert_exact(reference(state), saved[0][1])
        rng = state["rng"].value
        torch.set_rng_state(rng["torch"])
        np.random.set_state(rng["numpy"])
        random.setstate(rng["python"])
        return draws(), state["loader"].value.state, report.skipped

    saved = run(2, save)
    assert run(2, load) == [(saved[rank][0], progress(rank), []) for rank in range(2)]
    own(99)
    untouched = draws()
    for size in (1, 4):
        for drawn, loader, skipped in run(size, load):
            assert (drawn, loader) == (untouched, Loader().state)
            assert {"rng.torch", "rng.python", "loader.epoch"} <= set(skipped)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("writer", ["ours", "dcp"])
def test_schedulers_keep_their_keys_and_classes(writer):
    def make(milestones):
        state = build("plain")
        schedulers = torch.optim.lr_scheduler
        parts = [
            schedulers.LambdaLR(state["optim"], lambda step: 0.5),
            schedulers.MultiStepLR(state["optim"], milestones),
        ]
        return {**state, "scheduler": schedulers.SequentialLR(state["optim"], parts, [1])}

    state, resumed = train(make([2, 25]), range(2)), make([4])
    if writer == "dcp":
        dcp.save({"scheduler": state["scheduler"]}, checkpoint_id="ckpt")
    else:
        fsdp_ckpt.save("ckpt", {"scheduler": state["scheduler"]})
    fsdp_ckpt.load("ckpt", {"scheduler": resumed["scheduler"]})
    assert resumed["scheduler"].state_dict() == state["scheduler"].state_dict()
    assert type(resumed["scheduler"]._schedulers[1].milestones) is collections.Counter
    fsdp_ckpt.save("again", resumed)
    with fsdp_ckpt.open("again") as checkpoint:
        assert checkpoint.tree["scheduler"]["_schedulers"][1]["milestones"] == {2: 1, 25: 1}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_objects_of_a_dcp_directory_need_trust():
    saved = {"args": argparse.Namespace(lr=1), "array": np.arange(3), "w": torch.ones(2)}
    dcp.save(saved, checkpoint_id="ckpt")
    state = {"args": None, "array": np.zeros(3, int), "w": torch.zeros(2)}
    with pytest.raises(fsdp_ckpt.MismatchError, match="argparse.Namespace.*trust_pickle.*exclude"):
        fsdp_ckpt.load("ckpt", state)
    assert (state["args"], state["array"].tolist(), state["w"].tolist()) == (None, [0] * 3, [0, 0])
    fsdp_ckpt.load("ckpt", state, exclude="args")
    assert (state["array"].tolist(), state["w"].tolist()) == ([0, 1, 2], [1, 1])
    fsdp_ckpt.load("ckpt", state, trust_pickle=True)
    assert (state["args"], state["array"].tolist()) == (saved["args"], [0, 1, 2])


class Hooked(nn.Module):
    """It has extra state, and a hook that stores its weight under another name, doubled."""

    def __init__(self, value):
        super().__init__()
        self.norm, self.notes = nn.BatchNorm1d(2), {"value": value}
        self.register_buffer("weight", torch.full((2,), float(value)))
        self.register_state_dict_post_hook(Hooked.pack)
        self.register_load_state_dict_pre_hook(Hooked.unpack)

    def pack(self, entries, prefix, _):
        entries[prefix + "packed"] = entries.pop(prefix + "weight") * 2

    def unpack(self, entries, prefix, *_):
        entries[prefix + "weight"] = entries.pop(prefix + "packed") / 2

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_a_module_s_own_hooks_and_extra_state_count():
    def ranks(rank):
        for index, wrap in enumerate((lambda net: net, fsdp1, fsdp2)):
            fsdp_ckpt.save(str(index), wrap(Hooked(3)))
            assert_exact(stored(str(index)), flattened(Hooked(3).state_dict()))
            model = wrap(Hooked(0))
            fsdp_ckpt.load(str(index), model)
            assert (model.notes, model.weight.tolist()) == ({"value": 3}, [3, 3])

    run(2, ranks)


def test_every_dtype_and_view_round_trips_and_widens_as_torch_does():
    names = "bfloat16 float16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    names += " float8_e8m0fnu uint16 int64 complex64"
    names = [name for name in names.split() if hasattr(torch, name)]  # 2.6 lacks float8_e8m0fnu
    patterns = torch.arange(2**16, dtype=torch.int32).to(torch.uint16)
    state = {name: patterns.clone().view(getattr(torch, name)) for name in names}
    grid = torch.arange(12.0).view(3, 4)
    state |= {"t": grid.t(), "gaps": grid[:, ::2], "empty": grid[:0], "flag": torch.tensor(True)}
    state["conj"] = torch.tensor([1 + 2j]).conj()
    fsdp_ckpt.save("ckpt", state)
    state["conj"] = torch.tensor([1 - 2j])
    assert_exact(stored("ckpt"), state)

    blank = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    assert not blank["t"].is_contiguous()
    fsdp_ckpt.load("ckpt", dict(blank))
    assert_exact(blank, state)
    with fsdp_ckpt.open("ckpt") as checkpoint:
        for name in names[:-3]:
            np.testing.assert_array_equal(checkpoint[name][:], state[name].float().numpy())
    with pytest.raises(fsdp_ckpt.UnsupportedError, match="'s' is a sparse"):
        fsdp_ckpt.save("refused", {"s": grid.to_sparse()})
