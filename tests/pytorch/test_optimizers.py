"""Optimizer state that is absent, or not shaped like its parameter."""

import pytest
import torch
from models import (
    FSDP1,
    WRAPS,
    Net,
    assert_exact,
    build,
    flattened,
    fsdp2,
    reference,
    stored,
    torch_state_dict,
    train,
    whole,
)
from ranks import run
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdp_ckpt


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.used, self.unused, self.frozen, self.retired = (nn.Linear(5, 5) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.retired(self.frozen(self.used(x)))


def unit_per_layer(model):
    """Within one unit, FSDP1 would give the unused layer gradients of zero."""
    return FSDP1(model, use_orig_params=True, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))


@pytest.mark.parametrize("wrap", [unit_per_layer, fsdp2])
def test_absent_state_stays_absent_and_groups_keep_their_settings(wrap):
    def make(lr):
        model = wrap(Uneven())
        named = list(model.named_parameters())
        groups = [
            {"params": [p for name, p in named if "weight" in name], "lr": lr},
            {"params": [p for name, p in named if "bias" in name], "betas": (lr, 0.9)},
        ]
        return {"model": model, "optim": torch.optim.Adam(groups, foreach=False)}

    def step(state):
        state["optim"].zero_grad()
        state["model"](torch.ones(2, 5)).square().sum().backward()
        state["optim"].step()

    def save(rank):
        state = make(0.25)
        step(state)
        state["model"].retired.requires_grad_(False)
        step(state)
        fsdp_ckpt.save("ckpt", state)
        return reference(state)

    def load(rank):
        state = make(0.5)
        for param in state["model"].unused.parameters():
            state["optim"].state[param] = {"step": torch.tensor(9.0)}
        assert fsdp_ckpt.load("ckpt", state).findings == []
        assert_exact(reference(state), expected)

        state["optim"] = torch.optim.Adam(state["model"].used.parameters(), lr=7)
        advice = r"'optim.param_groups.0' has 'used.weight' and 'used.bias'.*exclude='optim.\*'"
        with pytest.raises(fsdp_ckpt.MismatchError, match=advice):
            fsdp_ckpt.load("ckpt", state)
        report = fsdp_ckpt.load("ckpt", state, strict=False)
        assert report.missing == ["optim.param_groups.0"]
        assert "optim.state.retired.bias.exp_avg" in report.unexpected
        assert state["optim"].param_groups[0]["lr"] == 7

        flat = FSDP1(Uneven().requires_grad_())
        state = {"model": flat, "optim": torch.optim.Adam(flat.parameters())}
        with pytest.raises(fsdp_ckpt.MismatchError, match="'unused.weight' lacks it"):
            fsdp_ckpt.load("ckpt", state)

    expected = run(4, save)[0]
    owners = {name.split(".")[2] for name in expected if name.startswith("optim.state")}
    assert owners == {"used", "retired"}
    assert expected["optim.state.retired.bias.step"] == 1
    assert expected["optim.param_groups.1.betas"] == (0.25, 0.9)
    assert_exact(stored("ckpt"), expected)
    run(3, load)


def quantised_state(param, rank):
    """What an 8-bit optimizer might keep for this rank's part of a parameter."""
    local = param.to_local() if isinstance(param, DTensor) else param
    return {
        "step": 3,
        "moments": torch.randint(256, local.shape, dtype=torch.uint8),
        "rows": torch.rand(local.numel() + 1, 1),
        "columns": torch.rand(1, 2),
        "scales": torch.rand(1, dtype=torch.float64),
        "nested": {"peak": torch.tensor(rank + 0.5), 4: {"bits": 8, "code": "dynamic"}},
    }


@pytest.mark.parametrize("wrap", ["fsdp1", "fsdp1-orig", "fsdp2"])
def test_quantised_state_is_exact_or_refused_by_name(wrap):
    def make(wrap=wrap):
        model = WRAPS[wrap](Net())
        return {"model": model, "optim": torch.optim.SGD(model.parameters())}

    def round_trip(rank):
        state, fresh = make(), make()
        torch.manual_seed(rank)
        for param in state["model"].parameters():
            if param.numel():
                state["optim"].state[param] = quantised_state(param, rank)
        assert fsdp_ckpt.save("ckpt", state).findings == []
        assert fsdp_ckpt.load("ckpt", fresh).findings == []
        assert_exact(*(flattened(each["optim"].state_dict()) for each in (fresh, state)))

        other = make("fsdp2" if wrap != "fsdp2" else "fsdp1-orig")
        with pytest.raises(fsdp_ckpt.MismatchError, match=r"'optim\.state\."):
            fsdp_ckpt.load("ckpt", other)

    def reshard(rank):
        state = make()
        with pytest.raises(fsdp_ckpt.MismatchError, match=r"'optim\.state\..*each of 3 ranks"):
            fsdp_ckpt.load("ckpt", state, strict=False)
        assert fsdp_ckpt.load("ckpt", state, exclude="optim.state.*").findings == []

    run(3, round_trip)
    run(2, reshard)


def test_distributed_factors_reshard():
    factors = {"rows": torch.rand(11, 1), "columns": torch.rand(1, 6)}

    def save(rank):
        state = build("fsdp2")
        weight = state["model"].embed.weight
        state["optim"].state[weight] = {
            "step": torch.tensor(1.0),
            "rows": distribute_tensor(factors["rows"], weight.device_mesh, [Shard(0)]),
            "columns": distribute_tensor(factors["columns"], weight.device_mesh, [Replicate()]),
        }
        fsdp_ckpt.save("ckpt", state)

    def load(rank):
        state = build("fsdp2")
        fsdp_ckpt.load("ckpt", state)
        slots = state["optim"].state[state["model"].embed.weight]
        assert_exact({key: slots[key].full_tensor() for key in factors}, factors)
        with pytest.raises(fsdp_ckpt.MismatchError, match="'optim.state.embed.weight.rows'"):
            fsdp_ckpt.load("ckpt", build("fsdp1-orig"))

    run(2, save)
    run(3, load)


KINDS = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in KINDS]
    + [("SGD", {"momentum": 0.9}), ("Adam", {"lr": torch.tensor(0.1), "amsgrad": True})],
)
def test_each_of_torch_s_optimizers_resumes(kind, options):
    def make(seed):
        model = Net(seed)
        optimizer = getattr(torch.optim, kind)(model.named_parameters(), **whole(options))
        return {"model": model, "optim": optimizer}

    state, resumed = train(make(0), range(2)), make(1)
    fsdp_ckpt.save("ckpt", state)
    fsdp_ckpt.load("ckpt", resumed)
    assert_exact(reference(train(resumed, [2, 3])), reference(train(state, [2, 3])))


def test_steps_that_a_file_ties_count_apart():
    """FSDP1's optim_state_dict() has one tensor for all the steps of a unit."""
    state, resumed = train(build("plain"), range(2)), build("plain", seed=1)
    saved = whole({key: each.state_dict() for key, each in state.items()})
    for slots in saved["optim"]["state"].values():
        slots["step"] = saved["optim"]["state"][0]["step"]
    torch.save(saved, "tied.pt")
    fsdp_ckpt.load("tied.pt", resumed)
    assert_exact(reference(train(resumed, [2])), reference(train(state, [2])))


def test_an_optimizer_of_several_modules_prefixes_their_keys():
    def make():
        state = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "t": nn.Parameter(torch.rand(()))}
        params = [*state["a"].parameters(), *state["b"].parameters(), state["t"]]
        return {**state, "optim": torch.optim.Adam(params)}

    state, fresh = make(), make()
    (state["a"](state["b"](torch.ones(2))).sum() * state["t"]).backward()
    state["optim"].step()
    fsdp_ckpt.save("ckpt", state)
    names = ["a.weight", "a.bias", "b.weight", "b.bias", "t"]
    assert stored("ckpt")["optim.param_groups.0.params"] == names
    fsdp_ckpt.load("ckpt", fresh)
    assert_exact(*(flattened(each["optim"].state_dict()) for each in (fresh, state)))
    with pytest.raises(fsdp_ckpt.ArgumentError, match="'optim' has 3 parameters that no module"):
        fsdp_ckpt.save("refused", {"a": state["a"], "optim": state["optim"]})


def test_rates_that_are_tensors_resume_under_a_sequence_of_schedulers():
    """Fresh groups and schedulers share tensors that a run has since replaced."""

    def make(seed):
        model, kinds = Net(seed), torch.optim.lr_scheduler
        groups = [{"params": [param]} for param in model.parameters()]
        optim = torch.optim.AdamW(groups, torch.tensor(0.01 + seed), foreach=False)
        phases = [kinds.LinearLR(optim, 0.1), kinds.CosineAnnealingLR(optim, 5)]
        return {"scheduler": kinds.SequentialLR(optim, phases, [1]), "model": model, "optim": optim}

    fsdp_ckpt.save("ckpt", state := train(make(0), range(2)))
    assert fsdp_ckpt.load("ckpt", resumed := make(1)).findings == []
    assert_exact(reference(train(resumed, [2, 3])), reference(train(state, [2, 3])))


def test_state_that_is_not_this_optimizer_s_is_refused_before_anything_changes():
    state = train(build("plain"), range(2))
    saved = {key: each.state_dict() for key, each in state.items()}
    torch.save(saved, "adam.pt")
    named = torch_state_dict(state)
    named["optim"]["state"] = {f"net.{k}": v for k, v in named["optim"]["state"].items()}
    torch.save(named, "renamed.pt")
    params = [*(model := Net(1)).parameters()]
    for path, optimizer, message in (
        ("adam.pt", torch.optim.AdamW(params[::-1]), r"exp_avg' is \[1, 6\].*parameter is \[6\]"),
        ("adam.pt", torch.optim.SGD(params, momentum=0.9), "with 'betas' and no 'momentum'"),
        ("renamed.pt", torch.optim.AdamW(params), "has 'optim.state.net"),
    ):
        with pytest.raises(fsdp_ckpt.MismatchError, match=message):
            fsdp_ckpt.load(path, {"model": model, "optim": optimizer})
        assert_exact(model.state_dict(), Net(1).state_dict())


def test_moments_that_the_save_left_out_are_reported():
    fsdp_ckpt.save("unstepped", state := build("plain"))
    fsdp_ckpt.save("ckpt", train(state, [0]), exclude="optim.state.*")
    assert fsdp_ckpt.load("unstepped", state).findings == []
    assert fsdp_ckpt.load("ckpt", state, exclude="optim.state.*").findings == []
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="no 'optim.state'"):
        assert fsdp_ckpt.load("ckpt", state).names("reset") == ["optim.state"]


@pytest.mark.parametrize("clean_names", [False, True])
def test_cleaning_names_keeps_the_moments(clean_names):
    state = train(build("plain"), range(2))
    saved = torch_state_dict(state)
    optim, (group,) = saved["optim"], saved["optim"]["param_groups"]
    optim["state"] = {f"_orig_mod.{name}": slots for name, slots in optim["state"].items()}
    group["params"] = [f"_orig_mod.{name}" for name in group["params"]]
    torch.save(saved, "ckpt.pt")
    assert (
        fsdp_ckpt.load("ckpt.pt", fresh := build("plain", 1), clean_names=clean_names).findings
        == []
    )
    assert_exact(reference(train(fresh, [2])), reference(train(state, [2])))
