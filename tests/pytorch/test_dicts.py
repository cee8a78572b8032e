"""Full, sharded and local state dicts."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import assert_exact, build, flattened, reference, stored, torch_state_dict, train, whole
from ranks import run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.data import DataLoader

import fsdp_ckpt
from fsdp_ckpt import PerRank


def test_full_and_sharded_dicts_are_torch_s(cli):
    wraps = ["fsdp1", "fsdp1-orig", "fsdp1-hybrid", "fsdp2"]

    def ranks(rank):
        for wrap in wraps:
            state = train(build(wrap), [0], same_data=False)
            expected = reference(state)
            everywhere = fsdp_ckpt.state_dict(state, rank0_only=False, offload_to_cpu=False)
            on_first = fsdp_ckpt.state_dict({**state, "mine": PerRank(torch.tensor(rank))})
            sharded = fsdp_ckpt.state_dict(state, "sharded")
            if wrap == "fsdp1-orig":
                dcp.save(sharded, checkpoint_id="ours")
                dcp.save(torch_state_dict(state), checkpoint_id="theirs")
            train(state, [1])  # which the dicts must not follow
            assert on_first.pop("mine").value == rank
            assert_exact(flattened(on_first), expected if rank == 0 else {})
            assert_exact(flattened(everywhere), expected)
            assert_exact(flattened(whole(sharded)), expected)
            if wrap != "fsdp1-hybrid":
                rows = sharded["optim"]["state"]["embed.weight"]["exp_avg"].to_local()
                assert torch.equal(
                    rows, expected["optim.state.embed.weight.exp_avg"].chunk(4)[rank]
                )
        with pytest.raises(fsdp_ckpt.ArgumentError, match="rank0_only is for a full"):
            fsdp_ckpt.state_dict(state, "sharded", rank0_only=True)

    run(4, ranks)
    cli("diff", "ours", "theirs")


def test_a_local_dict_is_the_live_memory_unless_offloaded():
    def ranks(rank):
        state = train(build("fsdp1"), [0])
        local = fsdp_ckpt.state_dict(state, "local")
        copy = fsdp_ckpt.state_dict(state, "local", offload_to_cpu=True)
        model = state["model"]
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
            expected = whole(dict(model.state_dict()))
        layout = local["model"]["blocks.0._flat_layout"]
        assert layout[:2] == [("blocks.0.up.weight", 0, (12, 6)), ("blocks.0.up.bias", 72, (12,))]
        train(state, [1])
        assert_exact({k: v for k, v in whole(copy["model"]).items() if "layout" not in k}, expected)
        flat = model.blocks[0]._flat_param
        assert local["model"]["blocks.0._flat_param"].to_local().data_ptr() == flat.data_ptr()
        moment = local["optim"]["state"]["blocks.0._flat_param"]["exp_avg"].to_local()
        assert moment.data_ptr() == state["optim"].state[flat]["exp_avg"].data_ptr()

        state = build("fsdp2")
        fsdp_ckpt.state_dict(state, "local")["model"]["embed.weight"].to_local().zero_()
        assert not state["model"].embed.weight.full_tensor().any()

    run(3, ranks)


@pytest.mark.parametrize("has_gloo", [True, False], ids=["gloo", "store"])
def test_large_tensors_gather_through_gloo_or_else_the_store(has_gloo):
    expected = torch.arange(3 * 2**20, dtype=torch.int32).view(-1, 1024)

    def ranks(rank):
        line = init_device_mesh("cpu", (2,))
        state = {"w": distribute_tensor(expected, line, [Shard(0)])}
        state["blob"] = bytes(9 * 2**20)  # more than the store takes at once
        if has_gloo:
            gathered = fsdp_ckpt.state_dict(state, rank0_only=False)
            # A forked worker inherits the group, and must leave it alone.
            assert len(list(DataLoader(range(2), num_workers=1, timeout=60))) == 2
        else:
            del dist.ProcessGroupGloo
            with pytest.warns(fsdp_ckpt.CheckpointWarning, match="gloo cannot connect"):
                gathered = fsdp_ckpt.state_dict(state, rank0_only=False)
        assert not isinstance(gathered["w"], DTensor)
        assert_exact(gathered, {**state, "w": expected})
        fsdp_ckpt.save("full.safetensors", {"w": state["w"]}, mode="full")

    run(2, ranks)
    assert_exact(stored("full.safetensors"), {"w": expected})
