"""fsdp_ckpt.dcp, under torch.distributed.checkpoint's own calls."""

import argparse

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import assert_exact, build, reference, stored, torch_state_dict, train
from ranks import run
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict

import fsdp_ckpt
from support.torch_files import rows, save_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# torch 2.6 cannot train FSDP2 on a CPU, or get FSDP1's state dict where a rank's shard is empty.
IS_OLD = torch.__version__ < "2.7"


def read(entries, path):
    """The default planner trips over a ShardedTensor of which a rank has nothing."""
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(entries, storage_reader=fsdp_ckpt.dcp.Reader(path), planner=planner)


def test_dcp_saves_and_loads_native_checkpoints(cli):
    wraps = ["ddp"] if IS_OLD else ["fsdp1", "fsdp2-tp"]
    apart = {} if IS_OLD else {"use_collectives": False}
    lists = {"items": [torch.ones(2), 5, {}, {"a": torch.zeros(1)}], "pair": (torch.ones(1), 2)}

    def save(rank):
        expected = {}
        for wrap in wraps:
            state = train(build(wrap), [0])
            expected[wrap], entries = reference(state), torch_state_dict(state)
            dcp.save(entries, checkpoint_id=f"{wrap}.dcp")
            dcp.save(entries, storage_writer=fsdp_ckpt.dcp.Writer(wrap))
            writer = fsdp_ckpt.dcp.Writer(f"{wrap}.apart", compress="zstd")
            dcp.save(entries, storage_writer=writer, **apart)
            writer = fsdp_ckpt.dcp.Writer()
            dcp.async_save(entries, checkpoint_id=f"{wrap}.async", storage_writer=writer).result()
        dcp.save(lists, storage_writer=fsdp_ckpt.dcp.Writer("lists"))
        with pytest.raises(dcp.CheckpointException, match="ExistsError"):
            dcp.save(lists, storage_writer=fsdp_ckpt.dcp.Writer("lists"))
        if rank == 1:
            _save_state_dict(lists, fsdp_ckpt.dcp.Writer("alone"), no_dist=True)
        torch.distributed.barrier()
        return expected

    def load(rank):
        for wrap in wraps:
            for path in (wrap, f"{wrap}.dcp"):
                state = build(wrap, seed=1)
                entries = torch_state_dict(state)
                read(entries, path)
                given = {"model_state_dict": entries["model"], "optim_state_dict": entries["optim"]}
                set_state_dict(state["model"], state["optim"], **given)
                assert_exact(reference(state), expected[wrap])

    expected = run(4, save)[0]
    for wrap in wraps:
        assert cli.json("inspect", wrap)["format"] == "hdf5"
        for other in ("dcp", "apart", "async"):
            cli("diff", wrap, f"{wrap}.{other}")
    run(2, load)
    cli("diff", "lists", "alone")
    blank = {"items": [torch.zeros(2), 0, {}, {"a": torch.ones(1)}], "pair": ()}
    read(blank, "lists")
    torch.testing.assert_close(blank, lists)
    with fsdp_ckpt.open("lists") as checkpoint:
        assert checkpoint.tree["items"][1:3] == [5, {}]


def test_the_reader_neither_casts_nor_unpickles_unasked():
    saved = {"w": torch.full((2, 3), 1 / 3), "args": argparse.Namespace(lr=1), "betas": (0.9, 1)}
    dcp.save(saved, storage_writer=fsdp_ckpt.dcp.Writer("ckpt"))
    assert stored("ckpt")["betas"] == (0.9, 1)
    state = {"w": torch.zeros(3, 2, dtype=torch.bfloat16).t(), "args": None, "betas": None}
    with pytest.raises(dcp.CheckpointException, match="'w' is float32 in the checkpoint"):
        dcp.load({"w": state["w"]}, storage_reader=fsdp_ckpt.dcp.Reader("ckpt"))

    reader = fsdp_ckpt.dcp.Reader("ckpt", cast=True)
    with pytest.raises(dcp.CheckpointException, match="'args' holds a pickled.*trust_pickle"):
        dcp.load(state, storage_reader=reader)
    assert_exact(state, {"w": torch.zeros(2, 3).bfloat16(), "args": None, "betas": None})
    dcp.load(state, storage_reader=fsdp_ckpt.dcp.Reader("ckpt", cast=True, trust_pickle=True))
    assert_exact(state, saved | {"w": saved["w"].bfloat16()})

    dcp.save({"w": torch.tensor([1e6])}, storage_writer=fsdp_ckpt.dcp.Writer("large"))
    reader = fsdp_ckpt.dcp.Reader("large", cast=True)
    with pytest.raises(dcp.CheckpointException, match="MismatchError: .*'w'.*float16"):
        dcp.load({"w": torch.zeros(1).half()}, storage_reader=reader)


def test_the_reader_warns_of_a_copy_that_it_chose_among_the_ranks():
    whole = np.arange(2, dtype="f4")
    save_ranks(2, lambda rank: {"w": rows(whole, rank, 2), "running_mean": np.full(1, rank, "f4")})
    state, reader = {"running_mean": torch.ones(1)}, fsdp_ckpt.dcp.Reader("ckpt")
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="rank 0's copy is used"):
        dcp.load(state, storage_reader=reader)
    assert (reader.report.conflicts, state["running_mean"].item()) == (["running_mean"], 0)
