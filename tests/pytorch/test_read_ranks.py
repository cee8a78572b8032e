"""Files per rank that torch itself writes. One process plays the ranks in turn."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, debug, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

needs_local_splitting = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="this torch cannot split a tensor without other ranks"
)


def forget_meshes():
    """torch's cache would give the next rank the mesh of this one."""
    if torch.__version__ < "2.7":
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    else:
        debug._clear_sharding_prop_cache()


def save_ranks(shape, names, state_on):
    Path("ckpt").mkdir()
    world_size = torch.Size(shape).numel()
    for rank in range(world_size):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
        try:
            state = state_on(init_device_mesh("cpu", shape, mesh_dim_names=names))
            torch.save(state, f"ckpt/part{world_size - rank}.pt")
        finally:
            dist.destroy_process_group()
            forget_meshes()


def assert_merges_to(cli, expected, *options, source="ckpt"):
    assert "differs" not in cli("merge", source, "out.safetensors", "--force", *options).stderr
    torch.testing.assert_close(load_file("out.safetensors"), dict(expected), rtol=0, atol=0)


@needs_local_splitting
@pytest.mark.parametrize(("shape", "rows"), [((1, 2, 2), 16), ((1, 2, 2), 5), ((2, 3, 2), 10)])
def test_fsdp2_over_tensor_parallelism(cli, shape, rows):
    model = nn.Sequential(nn.Linear(7, rows), nn.Linear(rows, 7))

    def state_on(mesh):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        split = parallelize_module(copy.deepcopy(model), mesh["tp"], plan, src_data_rank=None)
        return fully_shard(split, mesh=mesh["copies", "dp"]).state_dict()

    save_ranks(shape, ("copies", "dp", "tp"), state_on)
    assert_merges_to(cli, model.state_dict())


@needs_local_splitting
def test_placements_and_sub_meshes(cli):
    whole = torch.randn(7, 5, 2)
    placements = {
        "twice": [Shard(0), Shard(0)],
        "grid": [Shard(1), Shard(0)],
        "few": [Replicate(), Shard(2)],
        "copies": [Replicate(), Replicate()],
    }

    def state_on(mesh):
        state = {
            name: distribute_tensor(whole, mesh, each, src_data_rank=None)
            for name, each in placements.items()
        }
        for name, part in {"inner": mesh["b"], "flattened": mesh._flatten()}.items():
            state[name] = distribute_tensor(whole, part, [Shard(1)], src_data_rank=None)
        return state | {"sum": DTensor.from_local(whole, mesh, [Partial(), Replicate()])}

    save_ranks((2, 3), ("a", "b"), state_on)
    assert "'sum': its placement, Partial" in cli.refuses("merge", "ckpt", "out.h5")
    expected = dict.fromkeys([*placements, "inner", "flattened"], whole)
    assert_merges_to(cli, expected, "--exclude", "sum")


def test_the_file_of_an_only_rank_is_whole(cli):
    model = nn.Linear(3, 2)
    save_ranks((1,), None, lambda mesh: fully_shard(copy.deepcopy(model), mesh=mesh).state_dict())
    assert_merges_to(cli, model.state_dict())
    assert_merges_to(cli, model.state_dict(), source="ckpt/part1.pt")


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_sharded_tensors_that_share_storage_on_every_rank_are_tied(cli):
    whole = torch.randn(4, 3)

    def state_on(mesh):
        rank = mesh.get_rank()
        places = [ShardMetadata([2 * r, 0], [2, 3], f"rank:{r}/cpu") for r in range(2)]

        def sharded(local):
            return ShardedTensor._init_from_local_shards_and_global_metadata(
                [LocalShard(local, places[rank])], ShardedTensorMetadata(places, whole.shape)
            )

        own = whole.chunk(2)[rank].clone()
        other = own if rank == 0 else -own
        locals_ = {"embed": own, "head": own.detach(), "copy": own.clone(), "half": other}
        return {name: sharded(local) for name, local in locals_.items()}

    save_ranks((2,), None, state_on)
    cli("merge", "ckpt", "out.pt")
    merged = torch.load("out.pt")
    expected = dict.fromkeys(["embed", "head", "copy"], whole)
    expected["half"] = torch.cat([whole[:2], -whole[2:]])
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    tied = [name for name in merged if merged[name].data_ptr() == merged["embed"].data_ptr()]
    assert tied == ["embed", "head"]
