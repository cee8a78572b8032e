"""dcp.Writer and dcp.Reader under DCP's options, against FileSystemWriter and FileSystemReader."""

import collections
import dataclasses
import hashlib
import inspect
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import fsdp_ckpt
from fsdp_ckpt.dcp import Reader, Writer
from support.package import ENVIRONMENT

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

PAIRS = {
    "stock": (dcp.FileSystemWriter, dcp.FileSystemReader),
    "ours": (Writer, Reader),
    "mixed": (dcp.FileSystemWriter, Reader),
}


def has_option(function, name):
    return name in inspect.signature(function).parameters


def needs(function, name):
    return pytest.mark.skipif(not has_option(function, name), reason=f"this torch has no {name}")


def shown(node):
    """Comparable, with every type."""
    if isinstance(node, dict):
        return type(node), {key: shown(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node), [*map(shown, node)]
    if isinstance(node, DTensor):
        return shown(node.to_local())
    if isinstance(node, torch.Tensor | np.ndarray):
        return (
            type(node),
            node.dtype,
            node.shape,
            hashlib.sha256(np.asarray(node).tobytes()).hexdigest(),
        )
    return type(node), node.getvalue() if isinstance(node, io.BytesIO) else node


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        assert shown(found[key]) == shown(expected[key]), key


def sample(n):
    state = {
        "weight": torch.arange(300_000.0).view(600, 500) * n,
        "step": 7 * n,
        "model": collections.OrderedDict([("a.b", torch.full((2,), n)), ("scale", np.float32(n))]),
        "optim": {"state": {0: {"m": torch.ones(3) * n}}, "groups": [{"betas": (0.5 * n, 1)}]},
        "array": np.arange(6).reshape(2, 3) * n,
        "arrays": [np.full(2, n), np.full(1, n / 3)],
        "rng": np.random.RandomState(n).get_state(),
        "mixed": [torch.ones(1) * n, n, [n, n]],
        "tuples": [(torch.ones(2) * n, (n, "y")), torch.Size([n])],
        "buffer": io.BytesIO(b"abc" * n),
    }
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        state["weight"] = distribute_tensor(state["weight"], mesh, [Shard(0)])
    return state


def round_trips(label, saving=dict, loading=dict, make=sample):
    """What each pair makes of a state. The options are made anew for each, as planners must be."""
    results = {}
    for name, (writer, reader) in PAIRS.items():
        _save_state_dict(make(1), writer(f"{label}-{name}"), **saving())
        state = make(2)
        _load_state_dict(state, reader(f"{label}-{name}"), **loading())
        results[name] = state
    assert_same(results["ours"], results["stock"])
    assert_same(results["mixed"], results["stock"])
    return shown(results["stock"])


def planners(save, load):
    return (
        lambda: {"planner": dcp.DefaultSavePlanner(**save)},
        lambda: {"planner": dcp.DefaultLoadPlanner(**load)},
    )


def test_planner_options_and_coordinators():
    def ranks(rank):
        expected = shown(sample(1))
        assert round_trips("default") == expected
        for option in ("flatten_state_dict", "flatten_sharded_tensors"):
            # Otherwise an unflattened load puts its values into a copy of the state.
            both = {option: False, "flatten_sharded_tensors": False}
            assert round_trips(option, *planners(both, both)) == expected
        unflattened = planners({"flatten_state_dict": False}, {"flatten_state_dict": False})
        round_trips("copied", *unflattened, lambda n: {"a": {"b": [n]}, "w": torch.ones(2) * n})
        assert round_trips("lowest", *planners({"dedup_save_to_lowest_rank": True}, {})) == expected
        second = {"coordinator_rank": 1}
        assert round_trips("coordinator", second.copy, second.copy) == expected
        partial = round_trips(
            "partial",
            *planners({}, {"allow_partial_load": True}),
            lambda n: sample(n) | {f"only {n}": {"a": n, "b": torch.ones(1)}},
        )
        assert partial[1]["only 2"][1]["a"] == (int, 2)

    run(2, ranks)
    for label in ("default", "flatten_state_dict", "lowest", "coordinator"):
        with fsdp_ckpt.open(f"{label}-ours") as checkpoint:
            assert (checkpoint.step, checkpoint["optim.groups.0.betas"]) == (7, (0.5, 1))


@needs(dcp.DefaultSavePlanner, "enable_plan_caching")
def test_cached_plans_with_old_and_new_writers():
    def ranks(rank):
        planner, writer = dcp.DefaultSavePlanner(enable_plan_caching=True), Writer()
        for n in range(1, 6):
            extra = {"own": torch.tensor([rank, n])} | ({"late": n} if n > 3 and rank else {})
            writer = writer if n % 2 else Writer()
            dcp.save(
                sample(n) | extra, checkpoint_id=str(n), storage_writer=writer, planner=planner
            )
            state = sample(9) | {key: value * 0 for key, value in extra.items()}
            dcp.load(state, checkpoint_id=str(n), storage_reader=Reader())
            assert_same(state, sample(n) | extra)

    run(2, ranks)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this DCP needs rank 0 in every group")
def test_process_groups_need_not_be_repeated():
    def ranks(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        options = {"process_group": groups[rank % 2]}
        cases = {"group": options, "alone": {"no_dist": True}}
        if has_option(dcp.save, "use_collectives"):
            cases["apart"] = options | {"use_collectives": False}
        for label, saving in cases.items():
            path = f"{label}-{rank if label == 'alone' else rank % 2}"
            saved, state = ({"step": n, "w": torch.ones(2) * n} for n in (rank % 2 + 1, 0))
            _save_state_dict(saved, Writer(path, timeout=20), **saving)
            loading = {key: saving[key] for key in saving.keys() - {"use_collectives"}}
            _load_state_dict(state, Reader(path), **loading)
            assert_same(state, saved)
        dist.barrier()  # rank 0 hosts the store

    run(4, ranks)


def test_copies_that_the_planner_takes_for_equal_are_kept():
    def state_of(rank):
        torch.manual_seed(rank)
        return {
            "expert": torch.rand(600, 500),
            "shared": torch.ones(600, 500),
            "position": 10 * rank,
            "rng": torch.get_rng_state(),
            "step": 3,
        }

    def save(rank):
        dcp.save(state_of(rank), storage_writer=Writer("ckpt"))
        lowest = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save(state_of(rank), storage_writer=Writer("lowest"), planner=lowest)
        for reader, whose in [
            (Reader("ckpt"), rank),
            (Reader("ckpt", take_rank=1), 1),
            (Reader("lowest"), 0),
        ]:
            state = state_of(5)
            dcp.load(state, storage_reader=reader)
            own_rng = {"rng": state_of(rank)["rng"]} if reader.take_rank else {}
            assert_same(state, state_of(whose) | own_rng)

    run(2, save)
    assert 3 < sum(file.stat().st_size for file in os.scandir("ckpt")) / 1_200_000 < 3.5
    state = state_of(5)
    with pytest.raises(dcp.CheckpointException, match="'expert'.*take_rank"):
        dcp.load(state, storage_reader=Reader("ckpt"))
    assert_same(state, state_of(5))
    del state["expert"]
    reader = Reader("ckpt")
    with pytest.warns(fsdp_ckpt.CheckpointWarning):
        dcp.load(state, storage_reader=reader)
    assert (reader.report.conflicts, reader.report.skipped) == (["position"], ["rng"])
    assert state["position"] == 0
    assert torch.equal(state["rng"], state_of(5)["rng"])


def test_one_rank_s_pickle_stops_every_rank_before_any_change():
    def ranks(rank):
        dcp.save({"w": torch.ones(2), f"own{rank}": [1, range(2)][rank]}, checkpoint_id="ckpt")
        state = {"w": torch.zeros(2), f"own{rank}": range(5)}
        with pytest.raises(dcp.CheckpointException, match="'own1'.*trust_pickle"):
            _load_state_dict(state, Reader("ckpt"))
        assert_same(state, {"w": torch.zeros(2), f"own{rank}": range(5)})

    run(2, ranks)


def test_the_empty_planner_and_empty_states():
    saved = {k: v for k, v in sample(1).items() if k in ("weight", "step", "optim", "mixed")}
    for keys in (None, {"optim.state", "step"}):
        loaded = {name: {} for name in PAIRS}
        for name, (writer, reader) in PAIRS.items():
            dcp.save(saved, storage_writer=writer(name, overwrite=True))
            planner = _EmptyStateDictLoadPlanner(keys)
            _load_state_dict(loaded[name], reader(name), planner=planner, no_dist=True)
        assert shown(loaded["ours"]) == shown(loaded["mixed"]) == shown(loaded["stock"])
        assert loaded["ours"]["step"] == 7
    dcp.save({}, storage_writer=Writer("empty"))
    dcp.load({}, storage_reader=Reader("empty"))


def test_storage_meta():
    seen = set()
    for name, (writer_class, reader_class) in PAIRS.items():
        writer, reader = writer_class("unused"), reader_class("unused")
        for path in (f"{name}-1", f"{name}-2"):
            returned = dcp.save({"w": torch.ones(1)}, checkpoint_id=path, storage_writer=writer)
            reader.reset(path)
            found = reader.read_metadata().storage_meta
            assert str(found.checkpoint_id) == str(reader.checkpoint_id) == path
            assert found.save_id == writer.save_id == returned.storage_meta.save_id
            assert found.load_id == reader.load_id
            seen |= {found.save_id, found.load_id}
    assert len(seen) == 12


class Halving(dcp.DefaultSavePlanner):
    """Renames, casts, drops an item, has its own bytes, and leaves a note for the load."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        renamed = {f"x_{key}": value for key, value in state_dict.items()}
        super().set_up_planner(renamed, storage_meta, is_coordinator)

    def create_global_plan(self, all_plans):
        wanted = [[i for i in plan.items if i.index.fqn != "x_dropped"] for plan in all_plans]
        plans = [dataclasses.replace(p, items=i) for p, i in zip(all_plans, wanted, strict=True)]
        plans, metadata = super().create_global_plan(plans)
        metadata.planner_data["note"] = {"scale": 2}
        return plans, metadata

    def transform_object(self, write_item, value):
        return io.BytesIO(value.encode()) if isinstance(value, str) else value.half() / 2


class Doubling(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        assert "x_dropped" not in metadata.state_dict_metadata
        self.target, self.scale = state_dict, metadata.planner_data["note"]["scale"]
        self.room = torch.empty(2, dtype=torch.half)
        renamed = {f"x_{key}": value for key, value in state_dict.items()}
        super().set_up_planner(renamed, metadata, is_coordinator)

    def load_bytes(self, read_item, value):
        self.target[read_item.dest_index.fqn[2:]] = value.read().decode()

    def resolve_tensor(self, read_item):
        return self.room

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(tensor * self.scale)


def test_planners_of_the_user_s_own():
    def ranks(rank):
        saved = {"a": torch.ones(2), "b": torch.arange(2.0), "text": "é"}
        for writer, reader in [
            (dcp.FileSystemWriter("stock"), dcp.FileSystemReader("stock")),
            (Writer("ours"), Reader("ours", trust_pickle=True)),
        ]:
            dcp.save(saved | {"dropped": "z"}, storage_writer=writer, planner=Halving())
            state = {"a": torch.zeros(2), "b": torch.zeros(2), "text": ""}
            dcp.load(state, storage_reader=reader, planner=Doubling())
            assert_same(state, saved)

    run(2, ranks)
    dcp.save({"a": torch.ones(2)}, checkpoint_id="noted", planner=Halving())
    assert Reader("noted").read_metadata().planner_data["note"] == {"scale": 2}
    with pytest.raises(dcp.CheckpointException, match="'x_text'.*trust_pickle"):
        dcp.load({"x_text": ""}, storage_reader=Reader("ours"))


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_objects_in_dcp_s_metadata_are_not_run():
    dcp.save({"w": torch.ones(1)}, checkpoint_id="ckpt")
    metadata = dcp.FileSystemReader("ckpt").read_metadata()
    metadata.planner_data["note"] = [Marker()]
    with open("ckpt/.metadata", "wb") as file:
        pickle.dump(metadata, file)
    assert isinstance(Reader("ckpt").read_metadata().planner_data["note"], fsdp_ckpt.Opaque)
    assert not os.path.exists("ran")
    Reader("ckpt", trust_pickle=True).read_metadata()
    assert os.path.exists("ran")


def test_an_object_below_the_top_level_comes_back_as_an_object():
    dcp.save({"deep": {"layer": torch.nn.Linear(2, 3)}}, storage_writer=Writer("ckpt"))
    state = {"deep": {"layer": None}}
    dcp.load(state, storage_reader=Reader("ckpt", trust_pickle=True))
    assert state["deep"]["layer"].out_features == 3


@dataclasses.dataclass
class Progress:
    epoch: int
    losses: torch.Tensor


def test_objects_that_are_only_data_need_no_trust():
    def make(n):
        return {
            "progress": Progress(n, torch.ones(1) * n),
            "deep": {"generator": torch.Generator().manual_seed(n), "seen": {n}},
            "dtype": [torch.half, torch.int8][n - 1],
        }

    for writer, path in [(Writer, "ours"), (dcp.FileSystemWriter, "stock")]:
        dcp.save(make(1), storage_writer=writer(path))
        filled, empty = make(2), {}
        dcp.load(filled, storage_reader=Reader(path))
        _load_state_dict(empty, Reader(path), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
        for state in (filled, empty):
            assert state["deep"].pop("generator").initial_seed() == 1
            assert state == make(1) | {"deep": {"seen": {1}}}


def test_a_checkpoint_is_replaced_only_on_request():
    dcp.save({"step": 1}, storage_writer=Writer("ckpt"))
    with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists.*overwrite"):
        dcp.save({"step": 2}, storage_writer=Writer("ckpt"))
    dcp.save({"step": 3}, storage_writer=Writer("ckpt", overwrite=True, thread_count=2))
    assert fsdp_ckpt.open("ckpt").step == 3


def test_extensions_compress_or_are_refused():
    extension = pytest.importorskip("torch.distributed.checkpoint._extension").ZStandard()
    dcp.save({"w": torch.zeros(2**20)}, storage_writer=Writer("ckpt", _extensions=[extension]))
    assert sum(file.stat().st_size for file in os.scandir("ckpt")) < 2**18
    extension.get_descriptor = lambda: "stream.cipher/1"
    with pytest.raises(fsdp_ckpt.UnsupportedError, match="stream.cipher/1"):
        Writer("other", _extensions=[extension])


def test_async_save_in_a_thread_has_the_values_at_the_call():
    def ranks(rank):
        writer, group = Writer(), dist.new_group()
        for n in (1, 2):
            state = sample(n)
            options = {"checkpoint_id": str(n), "storage_writer": writer, "process_group": group}
            future = dcp.async_save(state, **options)
            state["weight"].to_local().zero_(), state["mixed"][0].zero_(), state["array"].fill(0)
            future.result()
            dcp.load(state, storage_reader=Reader(str(n)))
            assert_same(state, sample(n))

    run(2, ranks)


@needs(dcp.async_save, "async_checkpointer_type")
def test_async_save_in_a_process():
    script = """
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, fsdp_ckpt.dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

dist.init_process_group("gloo", init_method="file://STORE", rank=0, world_size=1)
writer = fsdp_ckpt.dcp.Writer(group=dist.group.WORLD)
for step in (1, 2):
    dcp.async_save(
        {"step": step, "w": torch.ones(2) * step},
        checkpoint_id=f"step-{step}",
        storage_writer=writer,
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
    ).result()
""".replace("STORE", os.path.abspath("store"))
    environment = ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=240)
    with fsdp_ckpt.open("step-2") as checkpoint:
        assert (checkpoint.step, checkpoint["w"][:].tolist()) == (2, [2, 2])


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_torchao_s_optimizer_states(kind):
    optim = pytest.importorskip("torchao.optim")
    make_optimizer = getattr(optim, kind)

    def moments(seed):
        torch.manual_seed(seed)
        weight = torch.rand(1024, 2048)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        state = {"step": seed}
        for name, tensor in [
            ("whole", weight),
            ("rows", distribute_tensor(weight, mesh, [Shard(0)])),
        ]:
            state[name] = make_optimizer([torch.nn.Parameter(tensor)])._new_buffer(tensor, True)
            state[name].copy_(tensor)
        return state

    def inner(state):
        held = state["whole"], state["rows"].to_local()
        return shown([state["step"], *((tensor.codes, tensor.scale) for tensor in held)])

    def ranks(rank):
        dcp.save(moments(1), storage_writer=Writer("ours"))
        dcp.save(moments(1), checkpoint_id="stock")
        with pytest.raises(dcp.CheckpointException, match="'rows'.*trust_pickle"):
            dcp.load(moments(2), storage_reader=Reader("stock"))
        state = moments(1)
        future = dcp.async_save(state, storage_writer=Writer("async"))
        state["whole"].codes.zero_(), state["rows"].to_local().codes.zero_()
        future.result()
        for reader in (Reader("ours"), Reader("async"), Reader("stock", trust_pickle=True)):
            state = moments(2)
            dcp.load(state, storage_reader=reader)
            assert inner(state) == inner(moments(1))

    def resharded(rank):
        state = moments(2)
        dcp.load(state, storage_reader=Reader("ours"))
        assert inner(state) == inner(moments(1))

    run(2, ranks)
    run(1, resharded)
