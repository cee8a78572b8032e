"""The loops that are built twice give the same results on a CPU without AVX2.

QEMU runs the programs that we ship on an emulated CPU with no AVX, SSE4 or carry-less multiply.
"""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import BUILD, reader

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs an x86-64 machine with qemu-x86_64",
)

COUNT = 300_007  # over a window in float32, and no multiple of a vector's length


def emulate(*command, status=0):
    command = ["qemu-x86_64", "-cpu", "qemu64", *command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def tensors():
    values = np.random.default_rng(0).normal(size=COUNT)
    tensors = {dtype: values.astype(dtype) for dtype in ("float16", "float32", "float64")}
    save_file(tensors, "in.safetensors")
    return tensors


def test_the_emulated_cpu_lacks_avx2():
    Path("probe.c").write_text('int main(void) { return !!__builtin_cpu_supports("avx2"); }')
    subprocess.run(["cc", "probe.c"], check=True)
    emulate("a.out")


def test_the_c_tests_of_casts():
    assert "100%" in emulate(BUILD / "tests" / "test_cast")


def test_a_cast_rounds_as_numpy_does(cli, tensors):
    emulate(cli.path, "merge", "in.safetensors", "out.safetensors", "--dtype", "fp16")
    for name, cast in load_file("out.safetensors").items():
        assert cast.tobytes() == tensors[name].astype("float32").astype("float16").tobytes()


def test_statistics_and_fingerprints(cli, tensors):
    command = ["inspect", "in.safetensors", "--stats", "--checksums"]
    document = json.loads(emulate(cli.path, *command, "--json"))
    assert document == cli.json(*command)
    for name, values in tensors.items():
        stats = document["tensors"][name]["stats"]
        assert (stats["min"], stats["max"]) == (values.min(), values.max())
        assert stats["l2"] == pytest.approx(np.linalg.norm(values.astype("float64")), rel=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_verify_and_diff_find_the_one_bad_element(cli, tensors, dtype):
    tensors[dtype][COUNT - 100] = np.inf
    save_file(tensors, "bad.safetensors")
    for key, *command in (
        ("problems", "verify", "bad.safetensors", "--finite"),
        ("differences", "diff", "in.safetensors", "bad.safetensors", "--rtol", "0.01"),
    ):
        (found,) = json.loads(emulate(cli.path, *command, "--json", status=1))[key]
        assert (found["name"], found["count"], found["first_index"]) == (dtype, 1, [COUNT - 100])


def test_compression_shuffles_bytes_as_hdf5_does(cli, tensors):
    emulate(cli.path, "merge", "in.safetensors", "out.h5", "--compress", "zstd")
    cli("merge", "in.safetensors", "plain.h5")
    assert reader.Checkpoint("out.h5").tree == reader.Checkpoint("plain.h5").tree
    emulate(cli.path, "diff", "in.safetensors", "out.h5")
