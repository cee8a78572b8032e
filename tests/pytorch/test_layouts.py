"""Placements, names, ties and filters."""

import pytest
import torch
import torch.distributed as dist
from models import (
    FSDP1,
    Net,
    assert_exact,
    checkpointed,
    flattened,
    fsdp1,
    fsdp2,
    mesh_2d,
    stored,
    train,
    whole,
)
from ranks import run
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fsdp_ckpt

# torch 2.6 refuses uneven strided shards, and its FSDP2 cannot run a forward pass on a CPU.
IS_OLD = torch.__version__ < "2.7"


def counting(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def on_tp_then_fsdp(tensor, mesh):
    """Both axes split dim 0, in FSDP2's own way."""
    module = nn.Module()
    module.weight = nn.Parameter(distribute_tensor(tensor, mesh["tp"], [Shard(0)]))
    return fully_shard(module, mesh=mesh["dp"])


def test_two_dimensional_meshes_never_permute_rows():
    expected = {f"fsdp-tp-{rows}.weight": counting(rows, 3) for rows in (16, 5, 1)}
    placements = {
        "nested": [Shard(0), Shard(0)],
        "columns": [Shard(1), Shard(0)],
        "replicas": [Replicate(), Shard(0)],
        "strided": [_StridedShard(0, split_factor=2), Shard(0)],
        "interleaved": [Replicate(), _StridedShard(1, split_factor=3)],
    }
    expected |= {f"{kind}-{rows}": counting(rows, 7) for kind in placements for rows in (16, 5)}

    if IS_OLD:
        uneven = ("fsdp-tp-5", "fsdp-tp-1.", "strided-5", "interleaved")
        expected = {name: t for name, t in expected.items() if not name.startswith(uneven)}
    from_here = {} if IS_OLD else {"src_data_rank": None}

    def make(scale):
        mesh, odd = mesh_2d(("dp", "tp")), mesh_2d(("left", "right"))
        state = {}
        for name, tensor in expected.items():
            if name.startswith("fsdp"):
                state[name.removesuffix(".weight")] = on_tp_then_fsdp(tensor * scale, mesh)
            else:
                where = placements[name.split("-")[0]]
                state[name] = distribute_tensor(tensor * scale, odd, where, **from_here)
        return state

    def locals_of(state):
        return {name: getattr(held, "weight", held).to_local() for name, held in state.items()}

    def ranks(rank):
        state, blank = make(1), make(0)
        fsdp_ckpt.save("ckpt", state)
        assert_exact(flattened(fsdp_ckpt.state_dict(state, rank0_only=False)), expected)
        fsdp_ckpt.load("ckpt", blank)
        assert_exact(locals_of(blank), locals_of(state))

        line = init_device_mesh("cpu", (4,))
        summands = DTensor.from_local(torch.ones(2), line, [Partial()])
        with pytest.raises(fsdp_ckpt.UnsupportedError, match="'sum' has the placement Partial"):
            fsdp_ckpt.save("refused", {"sum": summands})
        ragged = DTensor.from_local(
            torch.ones(rank + 1), line, [Shard(0)], shape=(10,), stride=(1,)
        )
        with pytest.raises(fsdp_ckpt.UnsupportedError, match="'ragged' has the local shape"):
            fsdp_ckpt.save("refused", {"ragged": ragged})

    run(4, ranks)
    assert_exact(stored("ckpt"), expected)


@pytest.mark.skipif(IS_OLD, reason="this torch has no uneven strided shards")
def test_fsdp_over_uneven_tensor_parallelism_where_the_placements_mislead():
    def save(rank):
        fsdp_ckpt.save("ckpt", on_tp_then_fsdp(counting(9, 2), mesh_2d(("dp", "tp"))))

    run(8, save)
    assert_exact(stored("ckpt"), {"weight": counting(9, 2)})


def test_channels_last_weights_and_sharded_tensors():
    def conv(seed):
        torch.manual_seed(seed)
        return nn.Conv2d(3, 5, (2, 3)).to(memory_format=torch.channels_last)

    def rows_of(rank, tensor):
        shard = sharded_tensor.Shard.from_tensor_and_offsets(tensor, [2 * rank, 0], rank)
        return sharded_tensor.init_from_local_shards([shard], 6, 4)

    def ranks(rank):
        mine = counting(6, 4)[2 * rank : 2 * rank + 2].clone()
        fsdp_ckpt.save(
            "ckpt", {"flat": FSDP1(conv(0)), "bare": conv(0), "rows": rows_of(rank, mine)}
        )
        state = {"flat": FSDP1(conv(1)), "bare": conv(1), "rows": rows_of(rank, torch.zeros(2, 4))}
        fsdp_ckpt.load("ckpt", state)
        image = torch.rand(1, 3, 4, 4)
        assert torch.equal(state["flat"](image), conv(0)(image))
        assert torch.equal(state["bare"](image), conv(0)(image))
        assert torch.equal(state["rows"].local_tensor(), mine)
        copy = fsdp_ckpt.state_dict(state, "sharded")["rows"].local_tensor()
        assert torch.equal(copy, mine)
        assert copy.data_ptr() != state["rows"].local_tensor().data_ptr()

    run(3, ranks)
    weights = conv(0).state_dict()
    assert_exact(
        stored("ckpt"), flattened({"flat": weights, "bare": weights, "rows": counting(6, 4)})
    )


class Adapted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(5, 7).requires_grad_(False)
        self.lora_a = nn.Parameter(counting(3, 5) * (seed == 0))
        self.lora_b = nn.Parameter(counting(7, 3).flip(0) * (seed == 0))


@pytest.mark.parametrize("wrap", [lambda m: FSDP1(m, use_orig_params=True), fsdp2], ids=["1", "2"])
def test_adapters_alone_keep_every_rank_s_slice(wrap):
    def save(rank):
        model = wrap(Adapted(0))
        fsdp_ckpt.save("ckpt", {"model": model}, include="*lora_*")
        with pytest.raises(fsdp_ckpt.NotFoundError, match=r"'lora_\*' matches nothing"):
            fsdp_ckpt.save("refused", {"model": model}, include=["*lora_a", "lora_*"])
        with pytest.raises(fsdp_ckpt.NotFoundError, match="leave no tensor"):
            fsdp_ckpt.save("refused", {"model": model, "step": 1}, exclude="model.*")
        if wrap is not fsdp2:
            with pytest.raises(fsdp_ckpt.ArgumentError, match="only this rank's slice"):
                fsdp_ckpt.save("refused", dict(model.named_parameters()))

    def load(rank):
        model = wrap(Adapted(1))
        with pytest.raises(fsdp_ckpt.MismatchError, match="lacks 'model.base.weight'.*exclude="):
            fsdp_ckpt.load("ckpt", {"model": model})
        with pytest.raises(fsdp_ckpt.NotFoundError):
            fsdp_ckpt.load("ckpt", {"model": model}, include="*adapter*")
        assert fsdp_ckpt.load("ckpt", {"model": model}, include="*lora_*").findings == []
        report = fsdp_ckpt.load("ckpt", {"model": model}, strict=False)
        assert report.missing == ["model.base.weight", "model.base.bias"]
        assert_exact(whole(get_model_state_dict(model)), Adapted(1).state_dict() | adapters)

    adapters = {"lora_a": counting(3, 5), "lora_b": counting(7, 3).flip(0)}
    run(2, save)
    assert_exact(stored("ckpt"), flattened({"model": adapters}))
    run(3, load)


def test_ties_survive_and_equal_tensors_stay_apart(cli):
    def save(rank):
        for name, wrap in (("one", fsdp1), ("two", fsdp2)):
            state = {"model": wrap(Net()), "a": torch.ones(3), "b": torch.ones(3)}
            fsdp_ckpt.save(name, state)
            for mode in ("full", "sharded"):
                made = fsdp_ckpt.state_dict(state, mode, rank0_only=False)
                assert made["model"]["head.weight"] is made["model"]["embed.weight"]
                assert made["a"] is not made["b"]

    run(2, save)
    for name in ("one", "two"):
        cli("reshard", name, f"{name}-3", "--world-size", 3)
        cli("merge", f"{name}-3", f"{name}.h5")
        with fsdp_ckpt.open(f"{name}.h5") as checkpoint:
            assert checkpoint["model.head.weight"] is checkpoint["model.embed.weight"]
            assert checkpoint["a"] is not checkpoint["b"]
    cli("merge", "one", "exported.safetensors", "--select", "model")
    model = Net(1)
    assert fsdp_ckpt.load("exported.safetensors", model).conflicts == []
    assert model.head.weight is model.embed.weight
    assert_exact(model.state_dict(), Net().state_dict())

    model.head.weight = nn.Parameter(torch.zeros(11, 6))
    fsdp_ckpt.save("untied", model)
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="'head.weight' was not loaded"):
        assert fsdp_ckpt.load("untied", Net(1)).conflicts == ["head.weight"]


def test_wrappers_leave_no_trace_in_names():
    def compiled(module):
        return torch.compile(module, backend="eager")

    def inner_compiled(net):
        net.blocks[1] = compiled(net.blocks[1])
        return net

    wraps = [
        lambda net: compiled(fsdp1(inner_compiled(checkpointed(net)), use_orig_params=True)),
        lambda net: fsdp1(inner_compiled(checkpointed(net))),
        lambda net: compiled(fsdp2(inner_compiled(checkpointed(net)))),
        lambda net: compiled(nn.parallel.DistributedDataParallel(checkpointed(net))),
    ]

    if IS_OLD:
        del wraps[2]

    def ranks(rank):
        for index, wrap in enumerate(wraps):
            states = []
            for seed in (0, 1):
                model = wrap(Net(seed))
                states.append({"model": model, "optim": torch.optim.Adam(model.parameters())})
            with torch.compiler.set_stance("force_eager"):
                fsdp_ckpt.save(str(index), train(states[0], [0]))
                fsdp_ckpt.load(str(index), states[1])
                outputs = [state["model"](torch.arange(5)) for state in states]
            assert torch.equal(*outputs)

    run(2, ranks)
    bare = Net()
    assert "module.weight" in bare.state_dict()
    for index in range(len(wraps)):
        with fsdp_ckpt.open(str(index)) as checkpoint:
            optim = checkpoint.tree["optim"]
            assert set(checkpoint.tree["model"]) == set(bare.state_dict())
            assert set(optim["state"]) == set(dict(bare.named_parameters()))
            assert set(optim["param_groups"][0]["params"]) == set(optim["state"])

    clash = nn.ModuleDict(
        {"a": nn.Linear(1, 1), "_orig_mod": nn.ModuleDict({"a": nn.Linear(1, 1)})}
    )
    with pytest.raises(fsdp_ckpt.ArgumentError, match="same name as another entry: 'm.a.weight'"):
        fsdp_ckpt.save("refused", {"m": clash})


def test_part_of_a_flat_unit_is_refused_and_pipeline_stages_unite():
    def ranks(rank):
        model = FSDP1(Net())
        for part in (model.blocks, model.module):
            with pytest.raises(fsdp_ckpt.ArgumentError, match="outermost module"):
                fsdp_ckpt.save("refused", {"model": part})

        def stage(seed):
            module = nn.ModuleDict({str(rank): Net(seed).blocks[rank]})
            return {"model": module, f"optim{rank}": torch.optim.SGD(module.parameters(), 0.1)}

        fsdp_ckpt.save("ckpt", stage(0))
        state = stage(1)
        assert fsdp_ckpt.load("ckpt", state).findings == []
        assert_exact(state["model"].state_dict(), stage(0)["model"].state_dict())
        dist.barrier()

    run(2, ranks)
    blocks = Net(1).blocks
    fsdp_ckpt.load("ckpt", blocks, select="model")
    assert_exact(blocks.state_dict(), Net().blocks.state_dict())
