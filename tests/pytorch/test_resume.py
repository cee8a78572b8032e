"""Training, saving and resuming in new processes, in every kind of wrapping."""

from pathlib import Path

import pytest
import safetensors.torch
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
    torch_state_dict,
    train,
    whole,
)
from ranks import run
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fsdp_ckpt

MAIN = ["fsdp1", "fsdp1-orig", "fsdp2"]


def with_scheduler(state):
    state["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(state["optim"], [3, 7], 0.5)
    return state


@pytest.mark.parametrize("wrap", MAIN)
def test_a_fresh_optimizer_continues_bit_for_bit(wrap):
    def uninterrupted(rank):
        state = train(with_scheduler(build(wrap)), range(5), same_data=False)
        torch.manual_seed(rank)
        rng = fsdp_ckpt.PerRank(torch.get_rng_state())
        fsdp_ckpt.save("ckpt", {**state, "step": 5, "rng": rng})
        return reference(train(state, range(5, 10), same_data=False)), torch.rand(3).tolist()

    def resumed(rank):
        state = with_scheduler(build(wrap, seed=1))
        state |= {"step": 0, "rng": fsdp_ckpt.PerRank(torch.get_rng_state())}
        assert not state["optim"].state
        assert fsdp_ckpt.load("ckpt", state).findings == []
        torch.set_rng_state(state["rng"].value)
        train(state, range(state["step"], 10), same_data=False)
        return reference(state), torch.rand(3).tolist()

    for (expected, draws), (found, our_draws) in zip(
        run(3, uninterrupted), run(3, resumed), strict=True
    ):
        assert_exact(found, expected)
        assert our_draws == draws


def test_every_wrapping_saves_what_dcp_saves_and_loads_any_other(cli):
    def ranks(rank):
        for wrap in WRAPS:
            state = train(build(wrap), range(2))
            assert fsdp_ckpt.save(wrap, state).findings == [], wrap
            dcp.save(torch_state_dict(state), checkpoint_id=f"{wrap}.dcp")
        wraps = list(WRAPS)
        for wrap, source in zip(wraps, wraps[5:] + wraps[:5], strict=True):
            state = build(wrap, seed=1)
            fsdp_ckpt.load(source, state)
            assert_exact(reference(state), stored(source))

    run(4, ranks)
    for wrap in WRAPS:
        cli("diff", wrap, f"{wrap}.dcp")


@pytest.mark.parametrize("wrap", MAIN)
def test_another_world_size_gets_exactly_the_saved_state(wrap):
    def save(rank):
        state = train(build(wrap), range(3), same_data=False)
        fsdp_ckpt.save("sharded", state, compress="zstd")
        fsdp_ckpt.save("local", state, mode="local")
        fsdp_ckpt.save("full.h5", state, mode="full")
        dcp.save(torch_state_dict(state), checkpoint_id="dcp")
        return reference(state)

    def load(rank):
        alone = torch.distributed.get_world_size() == 1
        for path in ["sharded"] if alone else ["sharded", "local", "full.h5", "dcp"]:
            state = build(wrap, seed=1)
            assert fsdp_ckpt.load(path, state).findings == []
            assert_exact(reference(state), expected)
        # Ranks that hold nothing of a parameter must not bring back its old step.
        fsdp_ckpt.save("later", train(state, range(2)), overwrite=True, check_replicas=True)
        assert_exact(stored("later"), reference(state))

    expected = run(3, save)[0]
    run(2, load)
    run(1, load)


def test_a_model_built_on_the_meta_device_loads_after_to_empty():
    fsdp_ckpt.save("ckpt", {"model": Net()})

    def materialise(module):
        module.to_empty(device="cpu", recurse=False)

    def untied_on_meta():
        with torch.device("meta"):
            net = Net()
        net.head.weight = torch.nn.Parameter(net.embed.weight.clone())
        return net

    def load(rank):
        model = fsdp2(untied_on_meta())
        with pytest.raises(fsdp_ckpt.ArgumentError, match="'model.gain' is on the meta.*to_empty"):
            fsdp_ckpt.load("ckpt", {"model": model})
        for ready in (
            model.to_empty(device="cpu"),
            fsdp1(untied_on_meta(), param_init_fn=materialise),
        ):
            fsdp_ckpt.load("ckpt", {"model": ready})
            assert_exact(flattened(whole(get_model_state_dict(ready))), Net().state_dict())
            assert torch.equal(ready(torch.arange(4)), Net()(torch.arange(4)))

    run(2, load)


@pytest.mark.parametrize("wrap", MAIN)
def test_saving_changes_nothing_and_calls_no_collective(wrap):
    def both_runs(rank):
        plain = build(wrap)
        train(plain, range(4), same_data=False)
        rng = torch.get_rng_state()

        state = build(wrap)
        group = torch.distributed.group.WORLD
        for step in range(4):
            collectives = group._get_sequence_number_for_group()
            fsdp_ckpt.save(f"step-{step}", state)
            assert group._get_sequence_number_for_group() == collectives
            fsdp_ckpt.state_dict(state)
            assert step or not state["optim"].state
            train(state, [step], same_data=False)
            assert group._get_sequence_number_for_group() > collectives
        assert torch.equal(torch.get_rng_state(), rng)
        assert_exact(reference(state), reference(plain))

        fsdp_ckpt.load("step-0", state)
        assert not state["optim"].state
        assert_exact(reference(train(state, range(4), same_data=False)), reference(plain))

    run(2, both_runs)
    assert not [name for name in stored("step-0") if name.startswith("optim.state")]


def peak_mib():
    """The most memory that this process has had since the last call."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2])
def test_saves_and_loads_copy_no_tensor(wrap):
    def ranks(rank):
        model = wrap(torch.nn.utils.skip_init(torch.nn.Linear, 4096, 8192))  # 64 MiB a rank
        peak_mib()
        before = peak_mib()
        fsdp_ckpt.save("ckpt", model, threads=1)
        fsdp_ckpt.load("ckpt", model, threads=1)
        assert peak_mib() - before < 40

    run(2, ranks)


def test_a_plain_torch_save_and_a_safetensors_file_load_into_shards():
    plain = train(with_scheduler(build("plain")), range(2))
    torch.save({key: each.state_dict() for key, each in plain.items()}, "plain.pt")
    safetensors.torch.save_model(plain["model"], "model.safetensors")  # one name for the tie
    expected = reference(plain)

    def ranks(rank):
        for wrap in ("fsdp1-orig", "fsdp2"):
            state = with_scheduler(build(wrap, seed=1))
            fsdp_ckpt.load("plain.pt", state)
            assert_exact(reference(state), expected)
            assert state["scheduler"].state_dict() == plain["scheduler"].state_dict()
        with pytest.raises(fsdp_ckpt.MismatchError, match="'optim.param_groups.0' has '0'"):
            fsdp_ckpt.load("plain.pt", with_scheduler(build("fsdp1")))
        model = fsdp1(Net(1))
        assert fsdp_ckpt.load("model.safetensors", model).missing == []
        assert_exact(whole(get_model_state_dict(model)), plain["model"].state_dict())

    run(2, ranks)
