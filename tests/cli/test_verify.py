from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import FSDP2, flip


def offset_of(shard, name):
    with h5py.File(shard) as file:
        return file[name].id.get_offset()


def test_every_problem_is_reported_with_file_tensor_and_range(cli):
    save_file({name: np.zeros((6, 100_000), "f4") for name in "ab"}, "in.safetensors")
    cli("reshard", "in.safetensors", "ckpt", "--world-size", 3)
    first, second, third = sorted(Path("ckpt").glob("shard-*"))
    for offset in (70_000, 140_000, 799_999):
        flip(first, offset_of(first, "a") + offset)
    flip(second, offset_of(second, "b"))
    third.unlink()

    report = cli.json("verify", "ckpt", status=1)
    assert (report["ok"], report["fingerprint"]) == (False, None)
    bad = "of that piece: checksum does not match"
    assert [problem["message"] for problem in report["problems"]] == [
        f"{third}: the file is missing",
        f"{first}: tensor 'a' [0:2, 0:100000], bytes 65536 to 196607 {bad}",
        f"{first}: tensor 'a' [0:2, 0:100000], bytes 786432 to 799999 {bad}",
        f"{third}: tensor 'a' [4:6, 0:100000]: the file is missing",
        f"{second}: tensor 'b' [2:4, 0:100000], bytes 0 to 65535 {bad}",
        f"{third}: tensor 'b' [4:6, 0:100000]: the file is missing",
    ]
    assert (report["problems"][4]["name"], report["problems"][4]["file"]) == ("b", str(second))


def test_what_is_undamaged_can_still_be_taken_out(cli):
    cli("reshard", FSDP2, "ckpt", "--world-size", 2)
    shard = next(Path("ckpt").glob("shard-00000-*"))
    flip(shard, offset_of(shard, "optim.state.embed.weight.exp_avg"))
    cli("verify", "ckpt", status=1)
    cli("verify", "ckpt", "--select", "model")
    cli("merge", "ckpt", "model.h5", "--select", "model")
    cli("diff", FSDP2, "model.h5", "--select-a", "model")
    assert "checksum" in cli.refuses("diff", FSDP2, "ckpt")


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: flip(path, 300), lambda path: path.write_text("")]
)
def test_a_lost_manifest_is_damage(cli, damage):
    cli("reshard", FSDP2, "ckpt", "--world-size", 2)
    damage(Path("ckpt/manifest.json"))
    assert "ckpt/manifest.json" in cli.json("verify", "ckpt", status=1)["problems"][0]["message"]


def test_finite(cli):
    array = np.zeros((3, 200_000), "f4")
    array[2, 7], array[1, 199_999] = np.nan, -np.inf
    save_file({"x": array, "fine": np.full(3, -1, "i4")}, "in.safetensors")
    cli("verify", "in.safetensors")
    (problem,) = cli.json("verify", "in.safetensors", "--finite", status=1)["problems"]
    assert (problem["name"], problem["count"], problem["first_index"]) == ("x", 2, [1, 199_999])


def test_expect_guards_a_format_without_checksums(cli):
    fingerprint = cli.json("merge", FSDP2, "model.safetensors", "--select", "model")["fingerprint"]
    cli("verify", "model.safetensors", "--expect", fingerprint.upper())
    flip("model.safetensors", Path("model.safetensors").stat().st_size - 1)
    result = cli("verify", "model.safetensors", "--expect", fingerprint, status=1)
    assert f"not the expected {fingerprint}" in result.stdout
    assert "16 hex digits" in cli.refuses("verify", "model.safetensors", "--expect", "abc")
