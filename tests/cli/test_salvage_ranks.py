"""Formats with metadata for each rank or directory, when some of that is gone."""

import shutil
from pathlib import Path

import pytest
from test_salvage import MODEL, MOMENT, assert_as_expected, assert_holds, salvage

from support import DATA, flip
from support.torch_files import REPLICATE, DTensor, chunk, find, rows, save_ranks, shard

ACCIDENTS = [Path.unlink, lambda path: path.write_bytes(bytes(100))]


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_one_set_of_files_does_not_need_another(cli, accident):
    save_ranks(2, lambda r: {n: rows(a, r, 2) for n, a in MODEL.items()}, "ckpt/model_rank_{}.pt")
    save_ranks(2, lambda r: {"m": rows(MOMENT, r, 2), "n": MOMENT[0]}, "ckpt/optim_rank_{}.pt")
    accident(Path("ckpt/optim_rank_1.pt"))
    cli("verify", "ckpt", status=1)
    cli("merge", "ckpt", "model.safetensors", "--select", "model")
    assert_holds("model.safetensors", MODEL)
    assert "--salvage" in cli.refuses("merge", "ckpt", "whole.h5", "--include", "optim.n")
    assert salvage(cli, "ckpt", "--select", "model", status=0) == []
    assert salvage(cli) == ["optim.m", None]
    expected = {"model.a": MODEL["a"], "model.b": MODEL["b"], "optim.n": MOMENT[0]}
    assert_holds("out.safetensors", expected)


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_replicas_stand_in_for_a_lost_rank(cli, accident):
    placements = (REPLICATE, shard(0))
    save_ranks(
        4, lambda r: {"m": DTensor(chunk(MOMENT, r % 2, 2), (640, 512), r, (2, 2), placements)}
    )
    accident(Path("ckpt/rank_1.pt"))
    assert "--salvage" in cli.refuses("merge", "ckpt", "whole.h5")
    assert salvage(cli) == [None]
    assert_holds("out.safetensors", {"m": MOMENT})


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize(
    ("case", "file"),
    [("dcp-rank-metadata", "__0.metadata"), ("accelerate-fsdp2-w2", "optimizer_0/.metadata")],
)
def test_dcp_without_some_of_its_metadata(cli, case, file, accident):
    shutil.copytree(DATA / case / "ckpt", "ckpt")
    accident(Path("ckpt", file))
    cli("verify", "ckpt", status=1)
    assert "--salvage" in cli.refuses("merge", "ckpt", "whole.h5")
    lost = salvage(cli, out="out.h5")
    if case.startswith("accelerate"):
        assert lost == ["optimizer"]
        cli("merge", "ckpt", "model.h5", "--select", "model")
        lost = [n for n in cli.json("inspect", DATA / case / "ckpt")["tensors"] if n[0] == "o"]
    assert_as_expected(case, "out.h5", lost)


def test_of_copies_that_differ_only_the_damaged_one_is_lost(cli):
    save_ranks(3, lambda r: {"w": rows(MOMENT, r, 3), "mean": MODEL["a"][r]})
    flip("ckpt/rank_0.pt", find("ckpt/rank_0.pt", MODEL["a"][0]))
    assert salvage(cli, "ckpt", "--take-rank", 0) == ["mean"]
    assert_holds("out.safetensors", {"w": MOMENT})
    assert salvage(cli, "ckpt", "--take-rank", 1, status=0) == []
    assert_holds("out.safetensors", {"w": MOMENT, "mean": MODEL["a"][1]})
    cli("reshard", "ckpt", "same", "--world-size", 3, "--salvage", status=2)
    cli("merge", "same", "last.safetensors", "--take-rank", 2)
    assert_holds("last.safetensors", {"w": MOMENT, "mean": MODEL["a"][2]})
