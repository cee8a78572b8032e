import numpy as np
import pytest
from safetensors.numpy import save_file

from support import SHOWCASE, dcp


def pair(a, b):
    save_file(a, "a.safetensors")
    save_file(b, "b.safetensors")
    return "a.safetensors", "b.safetensors"


def test_a_differing_tensor_gets_count_first_index_and_errors(cli):
    a = np.random.default_rng(3).normal(size=(9, 100_000)).astype("f4")
    b = a.copy()
    b[[2, 2, 8], [99_999, 17, 5]] += [0.5, 0.25, -2]
    pair({"x": a}, {"x": b})
    cli("reshard", "b.safetensors", "b", "--world-size", 4, "--compress", "zstd")
    (found,) = cli.json("diff", "a.safetensors", "b", status=1)["differences"]
    error = np.abs(a.astype("f8") - b)
    assert (found["name"], found["count"], found["first_index"]) == ("x", 3, [2, 17])
    assert found["max_abs_error"] == error.max()
    assert found["max_rel_error"] == (error / np.abs(b)).max()


@pytest.mark.parametrize("tolerance", [(), ("--rtol", 0.5)])
def test_a_tensor_that_differs_throughout_is_counted_as_numpy_counts(cli, tolerance):
    rng = np.random.default_rng(5)
    a, b = (rng.integers(-3, 4, size=8192).astype("f4") for _ in range(2))
    b[b == 0] = 0.25
    a[5000], b[5000] = 0.0, -0.0
    error = np.abs(a.astype("f8") - b)
    differs = error > 0.5 * np.abs(b) if tolerance else a.view("u4") != b.view("u4")
    (found,) = cli.json("diff", *pair({"x": a}, {"x": b}), *tolerance, status=1)["differences"]
    assert (found["count"], found["first_index"]) == (differs.sum(), [differs.argmax()])
    assert found["max_abs_error"] == error[differs].max()
    assert found["max_rel_error"] == (error[error > 0] / np.abs(b[error > 0])).max()


def test_names_shapes_and_dtypes(cli):
    one = np.ones(2, "f4")
    files = pair(
        {"a": one, "shape": one, "dtype": one, "same": one},
        {"b": one, "shape": one[None], "dtype": one.view("i4"), "same": one},
    )
    found = {d["name"]: d["type"] for d in cli.json("diff", *files, status=1)["differences"]}
    assert found == {"a": "only_in_a", "b": "only_in_b", "shape": "shape", "dtype": "dtype"}


@pytest.mark.parametrize(
    ("rtol", "atol"), [(0, 0), (1e-4, 0), (0, 1e-4), (2e-4, 1e-5), (1e-3, 1e-7)]
)
def test_a_tolerance_decides_as_numpy_does_across_float_dtypes(cli, rtol, atol):
    a = np.random.default_rng(4).normal(size=600_000).astype("f4")
    a[:3] = [np.nan, np.inf, -0.0]
    b = a.astype("f2")
    outside = np.count_nonzero(
        ~np.isclose(a.astype("f8"), b.astype("f8"), rtol, atol, equal_nan=True)
    )
    files = pair({"x": a}, {"x": b})
    report = cli.json("diff", *files, "--rtol", rtol, "--atol", atol, status=int(outside > 0))
    assert sum(d["count"] for d in report["differences"]) == outside


def test_bits_decide_without_a_tolerance(cli):
    files = pair({"x": np.array([0.0, np.nan], "f4")}, {"x": np.array([-0.0, np.nan], "f4")})
    assert "1 of 2 elements differ" in cli("diff", *files, status=1).stdout
    cli("diff", *files, "--atol", 0)


@pytest.mark.parametrize(
    ("a", "b"),
    [([np.nan], [1.0]), ([1.0], [np.inf]), ([np.inf], [-np.inf]), ([2**62], [2**62 + 2])],
)
def test_no_tolerance_hides_these(cli, a, b):
    cli(
        "diff",
        *pair({"x": np.array(a)}, {"x": np.array(b)}),
        "--atol",
        1,
        "--rtol",
        1e-30,
        status=1,
    )


def test_values_are_compared_by_name_whatever_the_containers(cli):
    dcp.write(
        "a", {"betas": (0.9, [1]), "empty": [], "by": {25: "x"}, "lr": 0.1, "n": 1, "on": True}
    )
    dcp.write("b", {"betas": [0.9, (1,)], "by.25": "x", "lr": 0.1000001, "n": 1.0, "on": 1})
    assert cli("diff", "a", "b", status=1).stdout.splitlines()[:-1] == [
        "lr: 0.1 in A, 0.1000001 in B",
        "n: 1 in A, 1.0 in B",
        "on: True in A, 1 in B",
    ]
    cli("diff", "a", "b", "--rtol", 1e-5, "--exclude", "n", "--exclude", "on")


def test_per_rank_entries_and_like_names_are_paired(cli):
    cli("merge", SHOWCASE, "whole.h5")
    cli("merge", SHOWCASE, "less.h5", "--exclude", "loader.seed")
    cli("diff", SHOWCASE, "whole.h5")
    assert "loader.seed (rank 2): only in A" in cli("diff", SHOWCASE, "less.h5", status=1).stdout


def test_quick_reads_only_what_fingerprints_cannot_decide(cli):
    same = np.ones(100, "f4")
    pair({"x": np.zeros(5, "f4"), "same": same}, {"x": np.full(5, 1e-9, "f4"), "same": same})
    cli("merge", "a.safetensors", "a.h5")
    cli("merge", "b.safetensors", "b.h5")
    report = cli.json("diff", "a.h5", "b.h5", "--quick", status=1)
    assert (report["bytes"], [d["name"] for d in report["differences"]]) == (0, ["x"])
    assert cli.json("diff", "a.h5", "b.h5", "--quick", "--atol", 1e-6)["bytes"] == 20
    assert cli.json("diff", "a.h5", "a.safetensors", "--quick")["bytes"] == 420


def test_sides_with_no_name_in_common_draw_a_hint(cli):
    one = np.ones(1)
    assert "--select-a" in cli("diff", *pair({"model.x": one}, {"x": one}), status=1).stderr
    assert cli("diff", *pair({"x": one, "y": one}, {"x": one, "z": one}), status=1).stderr == ""
