"""Damage that a job does not need, and --salvage for damage that it does."""

import hashlib
import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import DATA, SHOWCASE, dcp, flip, reader, showcase
from support.torch_files import find, rows, save, save_ranks

RANDOM = np.random.default_rng(0)
MODEL = {name: RANDOM.integers(0, 2**31, (640, 512), dtype="i4") for name in "ab"}
MOMENT = RANDOM.integers(0, 2**31, (640, 512), dtype="i4")
FLAT = {"model.a": MODEL["a"], "model.b": MODEL["b"], "optim.m": MOMENT}


def assert_holds(path, expected):
    found = load_file(path)
    assert set(found) == set(expected)
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def without(*names):
    return {name: array for name, array in FLAT.items() if name not in names}


def salvage(cli, source="ckpt", *options, out="out.safetensors", status=2):
    """Return the names of what was lost; None stands for a rank's file."""
    report = cli.json("merge", source, out, "--salvage", "--force", *options, status=status)
    return [finding["name"] for finding in report["lost"]]


def native(cli, compress="none", state=None):
    save(state or FLAT, "in.pt")
    cli("reshard", "in.pt", "ckpt", "--world-size", 2, "--compress", compress)
    records = json.loads(Path("ckpt/manifest.json").read_text())["shards"]
    return [(Path("ckpt", record["name"]), record) for record in records]


def indexed(write, pattern, index):
    def make(cli):
        Path("ckpt").mkdir()
        files = {name: pattern.format(name[0]) for name in FLAT}
        for file in set(files.values()):
            write({n: FLAT[n] for n in FLAT if files[n] == file}, f"ckpt/{file}")
        Path("ckpt", index).write_text(json.dumps({"weight_map": files}))

    return make


INPUTS = {
    "native": native,
    "single": lambda cli: (save(FLAT, "in.pt"), cli("merge", "in.pt", "ckpt", "--format", "hdf5")),
    "torch": lambda cli: save(FLAT, "ckpt"),
    "dcp": lambda cli: dcp.write("ckpt", {n: dcp.Sharded(a, 2) for n, a in FLAT.items()}),
    "dcp-zstd": lambda cli: dcp.write(
        "ckpt", {n: dcp.Sharded(a, 2) for n, a in FLAT.items()}, zstd=True
    ),
    "ranks": lambda cli: save_ranks(2, lambda r: {n: rows(a, r, 2) for n, a in FLAT.items()}),
    "hf-bin": indexed(save, "{}.bin", "pytorch_model.bin.index.json"),
    "safetensors": lambda cli: save_file(FLAT, "ckpt"),
    "hf": indexed(save_file, "{}.safetensors", "model.safetensors.index.json"),
}


def place_of(array):
    """The file and offset of the array's last elements but a few."""
    files = Path("ckpt").iterdir() if Path("ckpt").is_dir() else [Path("ckpt")]
    needle = array[-2, :4].tobytes()
    return next((f, f.read_bytes().find(needle)) for f in files if needle in f.read_bytes())


@pytest.mark.parametrize("kind", [kind for kind in INPUTS if kind not in ("safetensors", "hf")])
def test_a_flipped_bit_costs_one_tensor(cli, kind):
    INPUTS[kind](cli)
    assert salvage(cli, status=0) == []
    assert_holds("out.safetensors", FLAT)
    flip(*place_of(MODEL["b"]))
    assert "--salvage" in cli.refuses("merge", "ckpt", "whole.safetensors")
    assert salvage(cli) == ["model.b"]
    assert_holds("out.safetensors", without("model.b"))
    assert salvage(cli, "ckpt", "--select", "optim", status=0) == []
    assert_holds("out.safetensors", {"m": MOMENT})

    result = cli("reshard", "ckpt", "three", "--world-size", 3, "--salvage", status=2)
    assert "'model.b' is lost" in result.stderr
    assert "INCOMPLETE" in result.stdout
    cli("diff", "three", "ckpt", "--exclude", "model.b")
    assert "nothing that was selected" in cli.refuses(
        "merge", "ckpt", "none.h5", "--salvage", "--include", "model.b"
    )
    assert not Path("none.h5").exists()


@pytest.mark.parametrize("kind", [kind for kind in INPUTS if kind != "single"])
def test_a_truncated_file_costs_what_was_cut_off(cli, kind):
    INPUTS[kind](cli)
    os.truncate(*place_of(MOMENT))
    cli("verify", "ckpt", status=1)
    assert "--salvage" in cli.refuses("merge", "ckpt", "whole.safetensors")
    if kind not in ("torch", "ranks"):  # a zip has its directory at the end
        cli("merge", "ckpt", "model.safetensors", "--select", "model")
        assert_holds("model.safetensors", MODEL)
    assert salvage(cli) == ["optim.m"]
    assert_holds("out.safetensors", without("optim.m"))


@pytest.mark.parametrize("kind", ["hf", "hf-bin"])
def test_a_lost_file_of_a_model_costs_its_tensors(cli, kind):
    INPUTS[kind](cli)
    place_of(MOMENT)[0].unlink()
    assert salvage(cli) == ["optim.m"]
    assert_holds("out.safetensors", without("optim.m"))


@pytest.mark.parametrize("format", ["hdf5", "dcp"])
def test_a_lost_shard_costs_the_tensors_that_reach_into_it(cli, format):
    save({"wide": MOMENT.reshape(1, -1), "tall": MOMENT + 1}, "in.pt")
    cli("reshard", "in.pt", "ckpt", "--world-size", 2, "--format", format)
    next(Path("ckpt").glob("shard-00001-*" if format == "hdf5" else "__1_*")).unlink()
    assert salvage(cli) == ["tall"]
    assert_holds("out.safetensors", {"wide": MOMENT.reshape(1, -1)})


def test_a_shard_that_holds_nothing_may_be_lost(cli):
    [_, (empty, _)] = native(cli, state={"wide": MOMENT.reshape(1, -1)})
    empty.unlink()
    cli("verify", "ckpt", status=1)
    cli("merge", "ckpt", "out.safetensors")
    assert_holds("out.safetensors", {"wide": MOMENT.reshape(1, -1)})


def overwrite(path, offset, size):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * size)


@pytest.mark.parametrize("compress", ["none", "zstd"])
@pytest.mark.parametrize("part", ["header", "frame", "no tail", "appended", "pieces", "crc"])
def test_a_merge_needs_only_the_blocks_of_a_shard(cli, part, compress):
    [_, (shard, record)] = native(cli, compress)
    table, table_size = record["table"]
    if part == "header":
        overwrite(shard, 0, 512)
    elif part == "frame":
        overwrite(shard, 512, table - 512)
        overwrite(shard, record["data_end"], record["size"] - record["data_end"])
    elif part == "no tail":
        os.truncate(shard, record["data_end"])
    elif part == "appended":
        with h5py.File(shard, "r+") as file:
            file["note"] = np.arange(10)
    elif part == "pieces":
        overwrite(shard, table, 40 + 48 * len(FLAT))
    else:
        flip(shard, table + table_size - 1)
    assert str(shard) in cli("verify", "ckpt", status=1).stdout
    cli("merge", "ckpt", "out.safetensors")
    assert_holds("out.safetensors", FLAT)


def test_a_damaged_table_never_lets_damaged_data_pass(cli):
    [_, (shard, record)] = native(cli)
    overwrite(shard, *record["table"])
    flip(*place_of(MODEL["a"]))
    assert "fingerprint does not confirm" in cli.refuses("merge", "ckpt", "out.h5")
    assert salvage(cli) == ["model.a"]
    assert_holds("out.safetensors", without("model.a"))


@pytest.mark.parametrize("part", ["padding", "member", "tail"])
def test_a_single_file_opens_past_its_header_and_tail(cli, part):
    INPUTS["single"](cli)
    start = Path("ckpt").read_bytes()[:512]
    if part == "padding":
        overwrite("ckpt", len(start.rstrip()), 512 - len(start.rstrip()))
    elif part == "member":
        flip("ckpt", start.index(b"frame_crc64") + 16)
    else:
        os.truncate("ckpt", json.loads(start)["file"]["data_end"])
    cli("verify", "ckpt", status=1)
    cli("merge", "ckpt", "out.safetensors")
    assert_holds("out.safetensors", FLAT)


def edit_manifest(old, new):
    path = Path("ckpt/manifest.json")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_damaged_manifest_gives_only_what_fingerprints_confirm(cli):
    shutil.copytree(SHOWCASE, "ckpt")
    edit_manifest('"step":7', '"step":6')
    assert "--salvage" in cli.refuses("merge", "ckpt", "out.h5", "--include", "model.*")
    assert salvage(cli, "ckpt", "--include", "model.*", out="model.h5", status=0) == []
    expected = {key: showcase.TREE[key] for key in ("model", "model.a")}
    assert repr(reader.Checkpoint("model.h5").tree) == repr(expected)

    lost = salvage(cli, out="all.h5")
    saved = reader.Checkpoint("all.h5")
    assert saved.manifest["step"] is None
    assert dict(saved.named_tensors()) == dict(reader.Checkpoint(SHOWCASE).named_tensors())
    assert all(isinstance(leaf, reader.Tensor) for _, leaf in reader.leaves(saved.tree))
    assert {name.split(".")[0] for name in lost} >= set(showcase.TREE) - set(saved.tree)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('["model.a",', '["model.c",'),
        ('"int32"', '"uint32"'),
        ('"shape":[640,512]', '"shape":[640,513]'),
        ('{"tensor":0}', '{"tensor":1}'),
        ('{"tensor":3}', '{"tensor":2}'),
        ("[[0,[0,0],[320,512]],[1,[320,0]", "[[0,[320,0],[320,512]],[1,[0,0]"),
        ("[[0,[0,0],[320,512]],[1,", "[[1,[0,0],[320,512]],[0,"),
    ],
)
def test_a_wrong_name_shape_dtype_tie_or_layout_never_passes(cli, old, new):
    native(cli, state=FLAT | {"equal": MOMENT.copy()})
    edit_manifest(old, new)
    assert "can be salvaged" in cli.refuses("merge", "ckpt", "out.h5", "--salvage")
    assert not Path("out.h5").exists()


def test_losses_keep_the_names_of_the_rest(cli):
    tied, log = MODEL["a"], "x" * 5000
    state = {"layers": [tied, MODEL["b"]], "head": tied, "log": log, "pair": [MOMENT], "lr": 0.5}
    [(shard, record), _] = native(cli, state=state)
    flip(*place_of(tied))
    flip(shard, record["values"][0])
    assert salvage(cli, out="out.h5") == ["layers.0", "head", "log"]
    tree = reader.Checkpoint("out.h5").tree
    assert (list(tree), list(tree["layers"]), tree["lr"]) == (["layers", "pair", "lr"], [1], 0.5)
    assert [tree["layers"][1].data, tree["pair"][0].data] == [
        MODEL["b"].tobytes(),
        MOMENT.tobytes(),
    ]


def test_one_ranks_entry_is_lost_alone(cli):
    save_ranks(2, lambda r: {"model": {"w": rows(MOMENT, r, 2)}, "rng": MODEL["ab"[r]][: 9 + r]})
    flip("ckpt/rank_0.pt", find("ckpt/rank_0.pt", MODEL["a"][:9]))
    result = cli("merge", "ckpt", "out.h5", "--salvage", status=2)
    assert "rank 0's 'rng' is lost" in result.stderr
    assert cli.json("verify", "out.h5")["tensors"] == 2


def test_an_unselected_safetensors_entry_may_be_misplaced(cli):
    INPUTS["safetensors"](cli)
    data = Path("ckpt").read_bytes()
    Path("ckpt").write_bytes(data.replace(b"3932160]", b"3932161]", 1))
    assert "optim.m" in cli("verify", "ckpt", status=1).stdout
    cli("merge", "ckpt", "out.safetensors", "--select", "model")
    assert_holds("out.safetensors", MODEL)


def test_safetensors_whose_tensors_may_have_moved_never_give_status_0(cli):
    INPUTS["safetensors"](cli)
    data = Path("ckpt").read_bytes()
    Path("ckpt").write_bytes(data[:1000] + b"\r" + data[1000:])
    assert "too long" in cli.refuses("merge", "ckpt", "out.h5", "--select", "model")
    assert salvage(cli) == [None]


def assert_as_expected(case, path, lost):
    expected = json.loads((DATA / case / "expected.json").read_text())["tensors"]
    tensors = reader.Checkpoint(path).named_tensors()
    found = {name: hashlib.sha256(tensor.data).hexdigest() for name, tensor in tensors}
    assert found == {name: t["sha256"] for name, t in expected.items() if name not in lost}
    return found


@pytest.mark.parametrize("case", ["torch-full", "torch-views", "torch-legacy"])
def test_what_torch_wrote_is_read_up_to_a_cut(cli, case):
    shutil.copy(DATA / case / "ckpt.pt", "in.pt")
    if case == "torch-legacy":
        cut = os.path.getsize("in.pt") - 1
    else:
        with zipfile.ZipFile("in.pt") as archive:
            cut = max(i.header_offset for i in archive.infolist() if "/data/" in i.filename)
            os.truncate("in.pt", archive.start_dir)
        assert salvage(cli, "in.pt", out="out.h5", status=0) == []
        assert_as_expected(case, "out.h5", [])
    os.truncate("in.pt", cut)
    assert "--salvage" in cli.refuses("merge", "in.pt", "whole.h5")
    lost = salvage(cli, "in.pt", out="out.h5")
    assert 0 < len(lost) < len(assert_as_expected(case, "out.h5", lost))
