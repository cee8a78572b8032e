"""Modules that load in their own way: hooks, extra state, and buffers that change size."""

import pytest
import torch
from ranks import run
from resuming import WIDTH, WRAPS, assert_same, weights, wide
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fsdp_ckpt

pytestmark = pytest.mark.filterwarnings("ignore")


class Fused(nn.Linear):
    """An earlier version had its weight in two halves, no bias, and a cache."""

    def _load_from_state_dict(self, entries, prefix, metadata, *rest):
        if metadata.get("version") is None and prefix + "top" in entries:
            halves = [entries.pop(prefix + half) for half in ("top", "bottom")]
            entries[prefix + "weight"] = torch.cat(halves)
            entries.setdefault(prefix + "bias", torch.full((self.out_features,), 0.5))
            del entries[prefix + "cache"]
        super()._load_from_state_dict(entries, prefix, metadata, *rest)


def fused():
    return nn.Sequential(Fused(WIDTH, 1202), nn.Linear(3, 3))


def old_entries():
    torch.manual_seed(0)
    halves = {f"0.{half}": torch.randn(601, WIDTH) for half in ("top", "bottom")}
    return halves | {"0.cache": torch.ones(1), "1.weight": torch.eye(3), "1.bias": torch.ones(3)}


def test_hooks_convert_old_entries_under_any_wrapping():
    torch.save({"model": old_entries()}, "old.pt")
    (expected := fused()).load_state_dict(old_entries())

    def ranks(rank):
        for wrap in WRAPS.values():
            net = fused()
            net[0] = checkpoint_wrapper(net[0])
            for state in ({"model": wrap(fused())}, {"model": wrap(net)}):
                assert fsdp_ckpt.load("old.pt", state).findings == []
                assert_same(weights(state), weights({"model": expected}))

    run(2, ranks)


def test_a_hook_may_reshape_a_parameter():
    def repeat(module, entries, prefix, *_):
        entries[prefix + "weight"] = entries[prefix + "weight"].repeat(2, 1)

    fsdp_ckpt.save("ckpt", nn.Sequential(saved := nn.Linear(WIDTH, 601, bias=False)))

    def ranks(rank):
        for wrap in WRAPS.values():
            (net := nn.Linear(WIDTH, 1202, bias=False)).register_load_state_dict_pre_hook(repeat)
            fsdp_ckpt.load("ckpt", model := wrap(nn.Sequential(net)))
            assert_same(weights({"model": model}), [saved.weight.repeat(2, 1)])

    run(2, ranks)


def test_weight_norm_s_own_hook_takes_its_old_names():
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(WIDTH, 600)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 600)))
    fsdp_ckpt.save("ckpt", old)
    assert fsdp_ckpt.load("ckpt", new).findings == []
    assert_same(new(torch.ones(WIDTH)), old(torch.ones(WIDTH)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.other": torch.ones(1)}, "has '0.other'"),
        ({"1.bias": None}, "lacks '1.bias'"),
        ({"0.bottom": None}, "lacks '0.weight'"),
        ({"0.top": torch.ones(2, WIDTH)}, "lacks '0.weight'"),
    ],
)
def test_what_hooks_do_not_mend_is_refused_before_anything_changes(change, message):
    fsdp_ckpt.save("ckpt", {k: v for k, v in (old_entries() | change).items() if v is not None})
    model = fused()
    before = weights({"model": model})
    with pytest.raises(fsdp_ckpt.MismatchError, match=message):
        fsdp_ckpt.load("ckpt", model)
    assert_same(weights({"model": model}), before)


def test_an_entry_that_the_module_does_not_take_back_is_an_error():
    def double(module, entries, prefix, _):
        entries["doubled"] = entries.pop("weight") * 2

    def rename(module, entries, prefix, _):
        entries["alias"] = entries.pop("weight")

    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    with saved.register_state_dict_post_hook(double), model.register_state_dict_post_hook(double):
        fsdp_ckpt.save("doubled", saved)
        with pytest.raises(fsdp_ckpt.MismatchError, match="'doubled'.*unexpected.*partly overwr"):
            fsdp_ckpt.load("doubled", model)
        report = fsdp_ckpt.load("doubled", model, strict=False)
        assert (report.missing, report.unexpected) == (["weight"], ["doubled"])
    with saved.register_state_dict_post_hook(rename), model.register_state_dict_post_hook(rename):
        fsdp_ckpt.save("renamed", saved)
        assert fsdp_ckpt.load("renamed", model).findings == []
    assert_same(model.weight, saved.weight)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.notes = nn.Linear(WIDTH, 2), {"recipe": torch.zeros(0), "seen": []}
        self.register_buffer("queue", torch.zeros(0, WIDTH))
        self.register_buffer("last", None)

    def forward(self, x):
        self.queue, self.last = torch.cat([self.queue, x]), x[-1]
        self.notes = {"recipe": x[0].to(torch.uint8), "seen": [*self.notes["seen"], x[1]], "n": 1}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_buffers_and_extra_state_come_back_at_their_stored_size():
    def grown(count):
        torch.manual_seed(count)
        net = Growing()
        for _ in range(count):
            net(torch.rand(600, WIDTH) * 9)
        return net

    def ranks(rank):
        for name, wrap in WRAPS.items():
            fsdp_ckpt.save(name, wrap(nn.Sequential(saved := grown(2))))
            for count in (0, 1, 3):
                report = fsdp_ckpt.load(name, wrap(nn.Sequential(net := grown(count))))
                resized = {"0.queue", "0._extra_state.seen"} if count else set()
                assert {found.name for found in report.findings} == resized
                assert_same(*([m.queue, m.last, m.notes] for m in (net, saved)))

    run(2, ranks)


def test_an_observer_resizes_itself_and_a_batch_norm_does_not():
    saved, fresh = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    saved(torch.rand(5, 3))
    fsdp_ckpt.save("observer", saved)
    fsdp_ckpt.load("observer", fresh)
    assert_same(fresh.state_dict(), saved.state_dict())
    fsdp_ckpt.save("norm", nn.BatchNorm1d(3, affine=False))
    with pytest.raises(fsdp_ckpt.MismatchError, match=r"'running_mean' is .*\[3\].*\[4\]"):
        fsdp_ckpt.load("norm", nn.BatchNorm1d(4, affine=False))


def test_a_scripted_module_loads():
    saved, fresh = (torch.jit.script(nn.Sequential(nn.BatchNorm1d(2))) for _ in range(2))
    saved(torch.rand(3, 2))
    fsdp_ckpt.save("ckpt", saved)
    assert fsdp_ckpt.load("ckpt", fresh).findings == []
    assert_same(fresh.state_dict(), saved.state_dict())


def test_fsdp1_s_members_may_be_stored_with_fabric_s_prefix():
    entries = wide(0).state_dict()
    prefixes = ("_forward_module.", "_original_module.")
    fsdp_ckpt.save("ckpt", {"model": {p + k: v for p in prefixes for k, v in entries.items()}})

    def ranks(rank):
        assert fsdp_ckpt.load("ckpt", state := {"model": WRAPS["fsdp1"](wide(1))}).findings == []
        assert_same(weights(state), [*entries.values()])

    run(2, ranks)
