"""torch.load and dcp.load open what merge and reshard write."""

import argparse
import collections
import datetime
import hashlib
import json
import math
import os
import warnings
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support import FSDP2, SHOWCASE, raw_safetensors

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu""".split()

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:torch.distributed is")


def bytes_of(tensor):
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def plain(node):
    """Something to compare, in which 1 is not True or 1.0, a tuple no list, and order counts."""
    if isinstance(node, torch.Tensor):
        return node.dtype, tuple(node.shape), bytes_of(node) if node.numel() else b""
    if isinstance(node, dict):
        return "dict", [(plain(key), plain(value)) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [plain(item) for item in node]
    return type(node), repr(node)


def every_dtype():
    raw = (torch.arange(5 * 48) % 2).to(torch.uint8).reshape(5, 48)
    return {name: raw.clone().view(getattr(torch, name)) for name in DTYPES if hasattr(torch, name)}


@pytest.mark.parametrize("mmap", [False, True])
def test_a_pt_file_has_the_same_tree_with_weights_only(cli, mmap):
    weight = torch.arange(12.0).reshape(3, 4)
    edges = [2**n + d for n in (8, 31, 32, 63, 64, 71, 72, 128, 2038) for d in (-1, 0, 1)]
    state = {
        "model": {"embed": weight, "head": weight, "twin": weight.clone(), "t": weight.clone().T},
        "dtypes": every_dtype(),
        "shapes": [torch.tensor(7), torch.empty(0, 4), (torch.ones(2, 0, 3), torch.ones(1, 1, 2))],
        "keys": {25: 1, "25": 2, (1, "a"): 3, None: 4, 2.5: 5, False: 6, b"k": 7, "a.b": {"c": 8}},
        "ints": edges + [-n for n in edges],
        "floats": [math.inf, -math.inf, math.nan, -0.0, 0.1, 1.0],
        "text": ["", "a\0é\ud800", b"", bytes(range(256))],
        "empty": [{}, [], ()],
    }
    torch.save(state, "in.pt")
    cli("reshard", "in.pt", "shards", "--world-size", 3)
    assert cli("merge", "shards", "out.pt").stderr == ""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pickle protocol")
        loaded = torch.load("out.pt", weights_only=True, mmap=mmap)
    assert plain(loaded) == plain(state)
    places = {name: tensor.data_ptr() for name, tensor in loaded["model"].items()}
    assert places["embed"] == places["head"] != places["twin"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_opaque_objects_are_written_back(cli, protocol):
    shared = [1, 2]
    state = {
        "args": argparse.Namespace(a=shared, b=shared, weight=torch.arange(3.0)),
        "others": [
            np.array(["a"]),
            {3, 4},
            datetime.timedelta(3),
            collections.deque("ab"),
            2**3000,
        ],
        "weight": torch.ones(2),
        "blob": b"\xff",
    }
    torch.save(state, "in.pt", pickle_protocol=protocol)
    assert "weights_only=False" in cli("merge", "in.pt", "out.pt").stderr
    cli("diff", "in.pt", "out.pt")
    cli("reshard", "in.pt", "dcp", "--format", "dcp", "--world-size", 2)
    from_dcp = {"args": None, "others": None, "weight": torch.zeros(2), "blob": None}
    dcp.load(from_dcp, checkpoint_id="dcp")
    for loaded in (torch.load("out.pt", weights_only=False, mmap=True), from_dcp):
        assert plain(loaded) == plain(state)
        assert loaded["args"].a is loaded["args"].b


def test_per_rank_entries_are_lists(cli):
    cli("merge", SHOWCASE, "out.pt")
    loaded = torch.load("out.pt", weights_only=False)
    expected = [{"seed": torch.tensor(100 + r), "position": 10 * r} for r in range(3)]
    assert plain(loaded["loader"]) == plain(expected)
    assert loaded["values"]["object"] == set()


def test_dcp_has_the_names_paths_and_contents_that_torch_would_write(cli):
    weight = torch.arange(21.0).reshape(7, 3)
    state = {
        "model": {"a.b": weight, "tied": weight, "0d": torch.tensor(3), "none": torch.empty(0, 2)},
        "dtypes": every_dtype(),
        "optim": {"state": {0: {"m": weight + 1}}, "param_groups": [{"betas": (0.9, 0.99)}]},
        "lists": [[1, 2], [torch.ones(2)], "x"],
        "pair": (1, torch.arange(4)),
        "tuples": [({"a": 1},)],
    }
    torch.save(state, "in.pt")
    dcp.save(state, checkpoint_id="theirs")
    cli("reshard", "in.pt", "ours", "--format", "dcp", "--world-size", 3)
    ours, theirs = (dcp.FileSystemReader(path).read_metadata() for path in ("ours", "theirs"))
    assert ours.planner_data == theirs.planner_data
    assert [tuple(c.sizes) for c in ours.state_dict_metadata["model.a.b"].chunks] == [
        (3, 3),
        (3, 3),
        (1, 3),
    ]
    save_id = ours.storage_meta.save_id
    assert set(os.listdir("ours")) == {
        ".metadata",
        *(f"__{r}_0.{save_id}.distcp" for r in range(3)),
    }
    for path in ("ours", "theirs"):
        dcp_to_torch_save(path, f"{path}.pt")
    ours, theirs = (torch.load(f"{path}.pt") for path in ("ours", "theirs"))
    assert plain(ours) == plain(theirs)


@pytest.mark.parametrize("output", ["out.safetensors", "out.h5", "out.pt"])
def test_each_library_loads_its_format(cli, output):
    import h5py
    from safetensors.torch import load_file

    expected = json.loads((FSDP2.parent / "expected.json").read_text())["tensors"]
    cli("merge", FSDP2, output, "--select", "model", "--dtype", "fp32", "--rename", "layers=blocks")
    if output == "out.h5":
        with h5py.File(output) as file:
            loaded = {n: torch.from_numpy(file[n][...]) for n in file if not n.startswith(".")}
    else:
        loaded = load_file(output) if output == "out.safetensors" else torch.load(output)
    for name, entry in expected.items():
        if name.startswith("model."):
            tensor = loaded.pop(name.removeprefix("model.").replace("layers", "blocks"))
            assert tensor.dtype == (torch.int64 if entry["dtype"] == "int64" else torch.float32)
            data = bytes_of(tensor.to(getattr(torch, entry["dtype"])))
            assert hashlib.sha256(data).hexdigest() == entry["sha256"]
    assert loaded == {}


@pytest.mark.skipif("FSDP_TEST_HUGE" not in os.environ, reason="set FSDP_TEST_HUGE to write 4 GiB")
def test_entries_and_offsets_beyond_4_gib(cli):
    size = 2**32 + 5
    header = {"big": raw_safetensors.entry(0, size, shape=[size])}
    source = raw_safetensors.write(header | {"after": raw_safetensors.entry(size, size + 4)}, b"")
    with open(source, "r+b") as file:
        file.seek(size - 2, os.SEEK_END)
        file.write(bytes([8, 9, 1, 2, 3, 4]))
    cli("merge", source, "out.pt")
    cli("diff", source, "out.pt")
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.testzip() is None
    for mmap in (True, False):
        loaded = torch.load("out.pt", weights_only=True, mmap=mmap)
        assert loaded["big"][size - 3 :].tolist() == [0, 8, 9]
        assert loaded["after"].tolist() == [1, 2, 3, 4]
