"""Shard orders and strided shards on three mesh dimensions, against full_tensor()."""

import itertools
import os

import pytest
import torch
from models import assert_exact, stored
from ranks import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, _dtensor_spec, distribute_tensor
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fsdp_ckpt

Spec = _dtensor_spec.DTensorSpec
needs_orders = pytest.mark.skipif(
    not hasattr(Spec, "use_strided_shard_as_shard_order"), reason="this torch has no shard orders"
)


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def strided(dim, factor):
    return _StridedShard(dim, split_factor=factor)


def order_of(**axes):
    return tuple(_dtensor_spec.ShardOrderEntry(int(dim[1:]), by) for dim, by in axes.items())


def laid_out(tensor, mesh, placements, **options):
    """torch decides what each rank gets."""
    whole = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    spec = Spec(mesh, tuple(placements), whole._spec.tensor_meta, **options)
    local = redistribute_local_tensor(tensor, whole._spec, spec)
    return DTensor(local.clone(), spec, requires_grad=False)


def check(world_size, make):
    """A native save, a file per rank, and a load from each."""

    def ranks(rank):
        state = make()
        fsdp_ckpt.save("native", state)
        os.makedirs("files", exist_ok=True)
        torch.save(state, f"files/rank_{rank}.pt")
        full = {name: tensor.full_tensor() for name, tensor in state.items()}
        torch.distributed.barrier()
        expected = {name: tensor.to_local().clone() for name, tensor in state.items()}
        for path in ("native", "files"):
            for tensor in state.values():
                tensor.to_local().fill_(-1)
            fsdp_ckpt.load(path, state)
            assert_exact({name: tensor.to_local() for name, tensor in state.items()}, expected)
        return full

    full = run(world_size, ranks)[0]
    assert_exact(full, {name: counting(*tensor.shape) for name, tensor in full.items()})
    assert_exact(stored("native"), full)
    assert_exact(stored("files"), full)


@needs_orders
def test_every_order_of_three_mesh_dimensions(cli):
    def make():
        mesh, state = init_device_mesh("cpu", (2, 2, 2)), {}
        plain = (Shard(0),) * 3
        for rows, axes in itertools.product((16, 13, 3), itertools.permutations(range(3))):
            tensor, order = counting(rows, 2), order_of(d0=axes)
            encoded = Spec._convert_shard_order_to_StridedShard(order, plain, mesh)
            state[f"ordered {rows} {axes}"] = laid_out(tensor, mesh, plain, shard_order=order)
            state[f"encoded {rows} {axes}"] = laid_out(tensor, mesh, encoded)
        grid, order = (Shard(1), Shard(0), Shard(1)), order_of(d0=(1,), d1=(2, 0))
        state["grid"] = laid_out(counting(701, 403), mesh, grid, shard_order=order)
        return state

    check(8, make)
    cli("verify", "files")


@needs_orders
def test_strided_shards_that_are_no_order(cli):
    literal = {"use_strided_shard_as_shard_order": False}

    def make():
        mesh, state = init_device_mesh("cpu", (2, 2, 2)), {}
        for rows in (48, 21, 9):
            tensor = counting(rows, 7)
            for name, placements, options in [
                ("like an order", (strided(0, 2), Shard(0), Replicate()), literal),
                ("like FSDP", (strided(0, 4), Shard(0), Shard(0)), literal),
                ("two dimensions", (strided(0, 3), Replicate(), strided(1, 2)), literal),
                (
                    "reordered",
                    (strided(0, 3), Shard(1), Shard(0)),
                    literal | {"shard_order": order_of(d0=(2, 0), d1=(1,))},
                ),
                ("unexplained", (Replicate(), Shard(1), strided(0, 3)), {}),
            ]:
                state[f"{name} {rows}"] = laid_out(tensor, mesh, placements, **options)
        cube = distribute_tensor(counting(4, 6, 2), mesh, [Shard(0), Shard(1), Replicate()])
        return state | {"view": cube.view(24, 2)}

    check(8, make)
    cli("verify", "files")


def test_fsdp_over_two_dimensions_of_tensor_parallelism():
    def make():
        mesh, state = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c")), {}
        is_recent = hasattr(Spec, "use_strided_shard_as_shard_order")
        cases = [(16, "c", ("a", "b"))]
        cases += [(13, "c", ("a", "b")), (16, ("b", "c"), "a"), (13, ("b", "c"), "a")] * is_recent
        for rows, inner, outer in cases:
            module, placements = nn.Module(), [Shard(0)] * mesh[inner].ndim
            weight = distribute_tensor(counting(rows, 3), mesh[inner], placements)
            module.weight = nn.Parameter(weight)
            state[f"{rows} {inner}"] = fully_shard(module, mesh=mesh[outer]).weight.detach()
        return state

    check(8, make)


@needs_orders
def test_a_place_that_cannot_be_known_is_refused_by_name(cli):
    def ranks(rank):
        mesh = init_device_mesh("cpu", (2, 2, 2))
        # It says that it is an order, but is cut literally, and some ranks' shapes fit both.
        placements = [strided(0, 4), Shard(0), Shard(0)]
        torn = distribute_tensor(counting(9, 2), mesh, placements, src_data_rank=None)
        with pytest.raises(fsdp_ckpt.UnsupportedError, match="'torn' has the local shape"):
            fsdp_ckpt.save("refused", {"torn": torn})
        odd = laid_out(counting(8, 2), mesh, [Shard(0)] * 3)
        vars(odd._spec)["shard_order"] = order_of(d0=(1, 0))
        with pytest.raises(fsdp_ckpt.UnsupportedError, match="'odd' has the shard order"):
            fsdp_ckpt.save("refused", {"odd": odd})
        torch.save({"torn": torn, "odd": odd}, f"files/rank_{rank}.pt")

    os.mkdir("files")
    run(8, ranks)
    assert "'torn'" in cli.refuses("merge", "files", "out.h5", "--exclude", "odd")
    assert "'odd'" in cli.refuses("merge", "files", "out.h5", "--exclude", "torn")
