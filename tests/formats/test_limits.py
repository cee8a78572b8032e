"""Small files that ask for much work. Without its limit, each would take minutes or gigabytes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import SHOWCASE, dcp, reader
from support.pickles import Raw, instance
from support.torch_files import DTensor, fairscale, save, save_ranks, shard

ONE = np.zeros(1, "f4")


def doubled(times):
    return Raw(b"N" + b"2\x86" * times)


def test_the_items_of_dcp_share_one_allowance_for_expansion(cli):
    dcp.write("ckpt", {f"item{i}": doubled(16) for i in range(40)})
    cli("inspect", "ckpt", "--include", "item0")
    assert "expands over" in cli.refuses("merge", "ckpt", "out.h5", "--include", "item39")


def test_the_ranks_files_share_it_too(cli):
    save_ranks(40, lambda rank: {"value": doubled(16)})
    cli("inspect", "ckpt/rank_39.pt")
    assert "expands over" in cli.refuses("inspect", "ckpt")


def test_the_items_of_dcp_cannot_all_be_one_pickle(cli):
    dcp.write("ckpt", dict.fromkeys("abc", 1), edit=lambda info: info | {"offset": 0})
    assert "given for something else too" in cli.refuses("merge", "ckpt", "out.h5")


@pytest.mark.parametrize("alias", ["./", ".//./"])
def test_another_spelling_of_a_files_name_is_the_same_file(cli, alias):
    def write(directory, **change):
        prefixes = iter(["", alias])

        def respell(info):
            return info | change | {"relative_path": next(prefixes) + info["relative_path"]}

        return dcp.write(directory, dict.fromkeys("ab", 1), edit=respell)

    assert cli.json("inspect", write("sound"))["values"] == {"a": 1, "b": 1}
    assert "given for something else too" in cli.refuses("merge", write("bad", offset=0), "out.h5")


def test_a_mesh_that_refers_to_one_tuple_again_and_again(cli):
    ones = Raw(b"K\x01" + b"".join(b"q\x000(" + b"h\x00" * 16 + b"t" for _ in range(4)))
    mesh = {"_layout": instance("torch._MeshLayout", {"shape": (ones,)}), "_coordinate_on_dim": [0]}
    spec = {"mesh": instance("torch.DeviceMesh", mesh)}
    save({"w": DTensor(ONE, (1,), 0, (1,), (shard(0),), spec)}, "in.pt")
    assert "sharding has an unknown form" in cli.refuses("merge", "in.pt", "out.h5")


def test_a_long_path_in_fairscales_metadata(cli):
    save(fairscale({"p" * 1025: ({"flat_param_0": {"w": ONE}}, [])}, 0, 1), "in.pt")
    assert "1025 bytes; the limit is 1024" in cli.refuses("inspect", "in.pt")


def spellings(parts):
    """Every tree path whose name is `parts` times "a", joined with dots."""
    return {".".join("a" * n): spellings(parts - n) for n in range(1, parts + 1)} if parts else 0


def test_entries_of_one_name(cli):
    save(spellings(7), "64.pt")
    cli("verify", "64.pt")
    save(spellings(8), "128.pt")
    assert "over 64 entries, which is the limit, have the name 'a.a." in cli.refuses(
        "verify", "128.pt"
    )


def with_one_tensor(shape, boxes):
    shutil.copytree(SHOWCASE, "ckpt")
    manifest = json.loads(Path("ckpt/manifest.json").read_text())
    manifest["tensors"] = [manifest["tensors"][0] | {"shape": shape}]
    manifest |= {"layouts": [[[0, *box] for box in boxes]], "tree": [{"tensor": 0}]}
    Path("ckpt/manifest.json").write_bytes(reader.seal(manifest))
    return "ckpt"


def test_long_pieces_beside_many_short_ones(cli):
    n = 1000
    boxes = [([0, i], [n, 1]) for i in range(n)] + [([i, n], [1, 1]) for i in range(n)]
    assert "too irregular" in cli.refuses("inspect", with_one_tensor([n, n + 1], boxes))


def test_a_grid_of_any_size_is_regular(cli):
    boxes = [([i, k], [1, 1]) for i in range(40) for k in range(1000)]
    assert "40, 1000" in cli("inspect", with_one_tensor([40, 1000], boxes)).stdout


def test_a_tensor_that_claims_petabytes(cli):
    checkpoint = with_one_tensor([2**25, 2**25], [([0, 0], [2**25, 2**25])])
    assert "does not fit the manifest" in cli("verify", checkpoint, status=1).stdout
