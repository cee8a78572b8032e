"""Directories with one torch.save file per rank."""

import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import DATA, flip, reader
from support.pickles import call, instance
from support.torch_files import (
    REPLICATE,
    TENSOR,
    DTensor,
    chunk,
    fairscale,
    find,
    rows,
    save,
    save_ranks,
    shard,
    strided,
)


def numbers(*shape, start=1):
    return np.arange(start, start + np.prod(shape, dtype=int), dtype="i4").reshape(shape)


W = numbers(11, 6)


def merged(cli, *options):
    cli("merge", "ckpt", "out.safetensors", "--force", *options)
    return load_file("out.safetensors")


def assert_same(found, expected):
    assert {name: (a.shape, a.tolist()) for name, a in found.items()} == {
        name: (a.shape, a.tolist()) for name, a in expected.items()
    }


@pytest.mark.parametrize("world_size", [8, 1])
def test_buffers_that_every_rank_holds_come_out_once(cli, world_size):
    buffers = {"scalar": numbers(), "one": numbers(1), "vector": numbers(1152)}
    save_ranks(world_size, lambda rank: {"w": rows(W, rank, world_size)} | buffers)
    assert_same(merged(cli), {"w": W} | buffers)
    info = cli.json("inspect", "ckpt")
    assert (info["format"], info["world_size"]) == ("ranks", world_size)


def test_a_buffer_that_differs_is_reported_and_rank_0s_is_exported(cli):
    save_ranks(3, lambda r: {"w": rows(W, r, 3), "running_mean": numbers(4, start=r // 2)})
    words = "'running_mean' differs between"
    assert words in cli("inspect", "ckpt").stderr
    assert words in cli("verify", "ckpt").stdout
    assert "rank 0's copy is used" in cli("merge", "ckpt", "out.safetensors").stderr
    assert load_file("out.safetensors")["running_mean"].tolist() == [0, 1, 2, 3]
    assert (
        "rank 0's copy is used"
        in cli.json("diff", "ckpt", "out.safetensors")["notes"][-1]["message"]
    )
    cli("diff", "ckpt", "out.safetensors", "--take-rank", 2, status=1)
    assert cli("inspect", "ckpt", "--exclude", "running_mean").stderr == ""
    assert [item["role"] for item in cli.json("inspect", "ckpt")["per_rank"]] == ["buffer"] * 3


def test_the_second_reader_and_the_fingerprint_have_the_copies_that_differ(cli):
    def state_of(rank):
        return {"w": rows(W, rank, 2), "expert": W + rank, "running_var": W - rank, "rng": W * rank}

    save_ranks(2, state_of)
    cli("reshard", "ckpt", "native", "--world-size", 2)
    native = reader.Checkpoint("native")
    native.check_sums()
    assert native.manifest["version"] == 2
    assert [name for name, _ in native.named_tensors()] == ["w", "expert", "expert", "running_var"]
    assert [t.data for t in native.tree["expert"].ranks] == [W.tobytes(), (W + 1).tobytes()]
    cli("verify", "ckpt", "--expect", native.manifest["fingerprint"])


def test_families_become_subtrees_and_each_ranks_own_state_is_kept(cli):
    families = {
        "model": lambda rank: {"w": rows(W, rank, 2)},
        "optim": lambda rank: {"state": {0: {"step": numbers(), "exp_avg": rows(-W, rank, 2)}}},
        "extra_state": lambda rank: {"rng": numbers(3, start=rank), "seed": rank, "lr": 0.5},
    }
    for family, state_of in families.items():
        save_ranks(2, state_of, f"ckpt/{family}_world_size_2_rank_{{}}.pt")
    Path("ckpt/huggingface").mkdir()
    Path("ckpt/rank_0.log").write_text("unrelated")
    assert "'extra_state.rng' differs between ranks" in cli("merge", "ckpt", "one.h5").stderr
    tree = reader.Checkpoint("one.h5").tree
    assert tree["optim"]["state"][0]["exp_avg"].data == (-W).tobytes()
    extra = tree["extra_state"]
    assert [t.data for t in extra["rng"].ranks] == [numbers(3, start=r).tobytes() for r in (0, 1)]
    assert (extra["seed"], extra["lr"]) == (0, 0.5)
    assert_same(merged(cli, "--select", "model"), {"w": W})
    os.remove("ckpt/extra_state_world_size_2_rank_1.pt")
    assert "rank 1 is missing among the files like extra_state_" in cli.refuses(
        "diff", "ckpt", "ckpt"
    )


def test_plain_shards_are_not_guessed_at(cli):
    save_ranks(2, lambda rank: {"flat": numbers(5, start=5 * rank), "same": W})
    message = cli.refuses("merge", "ckpt", "out.h5")
    assert "copies of 'flat' differ" in message
    assert (
        "no file records any sharding, so each copy may be a shard" in cli("inspect", "ckpt").stderr
    )
    assert_same(merged(cli, "--exclude", "flat"), {"same": W})


@pytest.mark.parametrize(
    "pattern",
    ["rank_{}.pt", "rank{}.bin", "shard_{}.pth", "last-shard{}.pt", "R.Rank-{:03}.pt", "part{}.pt"],
)
def test_ranks_come_from_names_in_numeric_order(cli, pattern):
    units = {"": ({"flat_param_0": {"w": W}}, [])}
    save_ranks(11, lambda rank: fairscale(units, rank, 11), f"ckpt/{pattern}")
    assert_same(merged(cli), {"w": W})


@pytest.mark.parametrize("names", [["rank_2", "rank_0", "rank_1"], ["c", "a", "b"]])
def test_ranks_in_the_contents_count_before_names(cli, names):
    for rank, name in enumerate(names):
        save({"w": rows(W, rank, 3)}, f"ckpt/{name}.pt")
    assert_same(merged(cli), {"w": W})


def test_missing_ranks_are_listed(cli):
    save_ranks(12, lambda rank: {"w": rows(W, rank, 12)})
    for rank in (0, 3, 4, 5, 11):
        os.remove(f"ckpt/rank_{rank}.pt")
    words = "of 12 ranks, ranks 0, 3-5, 11 are missing"
    assert words in cli.refuses("merge", "ckpt", "out.h5")
    assert words in cli("verify", "ckpt", status=1).stdout


@pytest.mark.parametrize(
    "case", sorted(path.name for path in DATA.glob("ranks-*")) + ["dcp-rank-metadata"]
)
def test_the_last_rank_is_missed_though_no_name_tells_of_it(cli, case):
    shutil.copytree(DATA / case / "ckpt", "ckpt")
    files = sorted(Path("ckpt").glob("*.metadata" if case.startswith("dcp") else "*"))
    files.pop().unlink()
    for rank, file in enumerate(files if case.startswith("ranks") else []):
        file.rename(f"ckpt/rank_{rank}.pt")
    assert f"rank {len(files)} is missing" in cli.refuses("inspect", "ckpt")


@pytest.mark.parametrize("case", ["ranks-dtensor-w2", "ranks-fairscale-w3", "dcp-hf-safetensors"])
def test_one_ranks_file_is_not_taken_for_the_whole(cli, case):
    for file in (DATA / case / "ckpt").iterdir():
        message = cli.refuses("merge", file, "out.h5")
        assert "shard" in message
        assert "directory" in message


def test_files_of_two_saves_are_refused(cli):
    save_ranks(2, lambda rank: {"w": rows(W, rank, 2)}, "ckpt/model_world_size_2_rank_{}.pt")
    save_ranks(3, lambda rank: {"w": rows(W, rank, 3)}, "ckpt/model_world_size_3_rank_{}.pt")
    assert "two files of rank 0" in cli.refuses("inspect", "ckpt")
    save_ranks(2, lambda rank: {"w": rows(W[rank:], rank, 2)}, "other/rank_{}.pt")
    assert "int32 [10, 6] on rank 1" in cli.refuses("merge", "other", "out.h5")


def on_2x2(array, rank, placements, cuts, **options):
    """`cuts` are pairs of a mesh dimension and a tensor's, in the order in which they apply."""
    local = array
    for mesh_dim, dim in cuts:
        local = chunk(local, divmod(rank, 2)[mesh_dim], 2, dim)
    return DTensor(local, array.shape, rank, (2, 2), placements, **options)


@pytest.mark.parametrize("length", [16, 5])
def test_placements_on_a_2d_mesh(cli, length):
    w = numbers(length, 3)
    order = {"shard_order": (call("torch.ShardOrderEntry", 0, (1, 0)),)}
    save_ranks(
        4,
        lambda rank: {
            "twice": on_2x2(w, rank, (shard(0), shard(0)), [(0, 0), (1, 0)]),
            "strided": on_2x2(w, rank, (strided(0, 2), shard(0)), [(1, 0), (0, 0)]),
            "ordered": on_2x2(w, rank, (shard(0), shard(0)), [(1, 0), (0, 0)], spec=order),
            "grid": on_2x2(w, rank, (shard(-1), shard(0)), [(0, 1), (1, 0)]),
            "hybrid": on_2x2(w, rank, (REPLICATE, shard(0)), [(1, 0)]),
            "whole": on_2x2(w, rank, (REPLICATE, REPLICATE), []),
        },
    )
    assert cli("inspect", "ckpt").stderr == ""
    assert_same(
        merged(cli), dict.fromkeys(["twice", "strided", "ordered", "grid", "hybrid", "whole"], w)
    )


@pytest.mark.parametrize(
    ("placements", "module", "words"),
    [
        ((instance("torch.Partial", {}), shard(0)), TENSOR, "placement, Partial"),
        ((strided(0, 3), shard(0)), TENSOR, "split factor, 3"),
        ((REPLICATE, shard(0)), TENSOR, "but that has int32 [4, 3]"),
        ((shard(0), shard(0)), "torch.distributed._tensor.api", "sharded twice"),
    ],
)
def test_what_cannot_be_placed_exactly_is_refused_by_name(cli, placements, module, words):
    w, cuts = numbers(16, 3), [(1, 0), (0, 0)]
    save_ranks(4, lambda r: {"bad": on_2x2(w, r, placements, cuts, module=module), "good": W})
    message = cli.refuses("merge", "ckpt", "out.h5")
    assert "'bad'" in message
    assert words in message
    assert_same(merged(cli, "--exclude", "bad"), {"good": W})


def test_replicas_are_compared_and_verified_though_only_one_is_used(cli):
    def state_of(rank):
        return {"w": on_2x2(W + (rank == odd), rank, (REPLICATE, shard(0)), [(1, 0)])}

    odd = 3
    save_ranks(4, state_of)
    assert "'w' differs between ranks" in cli("verify", "ckpt").stdout
    assert_same(merged(cli, "--take-rank", 2), {"w": np.concatenate([W[:6], W[6:] + 1])})
    odd = None
    save_ranks(4, state_of)
    flip("ckpt/rank_2.pt", find("ckpt/rank_2.pt", W[:6]))
    assert_same(merged(cli), {"w": W})
    assert "ckpt/rank_2.pt: the spare copy" in cli("verify", "ckpt", status=1).stdout


def test_a_pipeline_stage_has_names_of_its_own(cli):
    save_ranks(
        2, lambda r: {"w": rows(W, r, 2), f"stage{r}": W + r, "only": {"a": 1} if r else None}
    )
    assert_same(merged(cli), {"w": W, "stage0": W, "stage1": W + 1})
    values = [(item["name"], item["value"]) for item in cli.json("inspect", "ckpt")["per_rank"]]
    assert values == [("only", None), ("only.a", 1)]


@pytest.mark.parametrize("case", ["dtensor-w2", "dtensor-tp-2x2", "fairscale-w3"])
def test_ties_are_found(cli, case):
    tensors = cli.json("inspect", DATA / f"ranks-{case}" / "ckpt")["tensors"]
    ties = {name: t["tied_to"] for name, t in tensors.items() if "tied_to" in t}
    assert ties == {"lm_head.weight": "embed.weight"}


EMBED, BIAS, CONV = numbers(7, 3), numbers(2, start=50), numbers(2, 3, 5, start=100)
UNITS = {
    "": (
        {"flat_param_0": {"encoder.embed": EMBED}, "flat_param_1": {"bias": BIAS, "conv": CONV}},
        [("encoder.embed", "decoder.embed"), ("encoder.embed", "head")],
    ),
    "block": ({"flat_param_0": {"a": W, "gain": numbers()}}, [("a", "b")]),
    "block.inner": ({"weight": {"weight": BIAS}}, []),
}


@pytest.mark.parametrize("world_size", [1, 4])
def test_fairscale_with_nesting_padding_and_aliases(cli, world_size):
    save_ranks(world_size, lambda rank: fairscale(UNITS, rank, world_size, {"mean": BIAS + 1}))
    expected = dict.fromkeys(["encoder.embed", "decoder.embed", "head"], EMBED)
    expected |= {"bias": BIAS, "conv": CONV, "block.a": W, "block.b": W, "block.gain": numbers()}
    assert_same(merged(cli), expected | {"block.inner.weight": BIAS, "mean": BIAS + 1})
    assert cli.json("verify", "ckpt")["unchecked_bytes"] == 0
    flip("ckpt/rank_0.pt", find("ckpt/rank_0.pt", CONV[0, 0]))
    assert "rank_0.pt: tensor 'conv'" in cli("verify", "ckpt", status=1).stdout
    assert "checksum does not match" in cli.refuses("merge", "ckpt", "out.h5")


def test_a_fairscale_alias_with_no_source_is_named(cli):
    units = {"": ({"flat_param_0": {"w": W}}, [("lost", "head")])}
    save_ranks(2, lambda rank: fairscale(units, rank, 2))
    assert "'head': it is an alias of 'lost'" in cli.refuses("merge", "ckpt", "out.h5")


def test_fairscale_files_under_the_wrong_numbers_are_refused_where_padding_tells(cli):
    save_ranks(4, lambda rank: fairscale(UNITS, 3 - rank, 4))
    assert "may not be its rank" in cli.refuses("merge", "ckpt", "out.h5")


def test_2048_ranks_with_256_descriptors(cli):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    w = numbers(4096, 2)
    save_ranks(2048, lambda rank: {"w": rows(w, rank, 2048), "buffer": BIAS})
    cli("verify", "ckpt", preexec_fn=limit_descriptors)
    cli("merge", "ckpt", "out.safetensors", preexec_fn=limit_descriptors)
    assert_same(load_file("out.safetensors"), {"w": w, "buffer": BIAS})


def test_the_file_of_fairscales_only_rank_has_no_per_rank_entries(cli):
    vector = np.arange(6, dtype="f4")
    state = fairscale({"": ({"flat_param_0": {"w": vector}}, [])}, 0, 1)
    state["weights"]["unlisted"] = vector + 1
    save(state, "in.pt")
    cli("merge", "in.pt", "out.h5")
    cli("diff", "in.pt", "out.h5")
    assert reader.Checkpoint("out.h5").tree["unlisted"].data == (vector + 1).tobytes()
