"""Damage and limits in torch.save files. What torch itself writes is tested in tests/pytorch."""

import os
import shutil

import numpy as np
import pytest

from support import DATA, flip, reader
from support.pickles import Raw, call, emit, name, tensor
from support.torch_files import find, save

BASE = np.arange(100_000, dtype="i4")


def view(offset, shape, strides):
    """Of the file's first array."""
    storage = Raw(emit(("storage", name("torch.IntStorage"), "0", "cpu", BASE.size)) + b"Q")
    return call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, {})


def test_an_entry_read_only_in_part_is_checked(cli):
    save({"base": BASE, "few": view(10, (5,), (1,)), "most": view(7, (99_000,), (1,))}, "in.pt")
    assert cli.json("merge", "in.pt", "few.h5", "--include", "few")["unchecked_bytes"] == 0
    assert cli.json("merge", "in.pt", "most.h5", "--include", "most")["unchecked_bytes"] == 0
    assert cli.json("verify", "in.pt", "--include", "few")["unchecked_bytes"] == 0
    for element in (0, 50_000, 99_999):
        shutil.copy("in.pt", "bad.pt")
        flip("bad.pt", find("in.pt", BASE) + 4 * element)
        assert "checksum" in cli.refuses("merge", "bad.pt", "out.h5", "--include", "most")
        assert "checksum" in cli.refuses("merge", "bad.pt", "out.h5", "--include", "few")
        assert "checksum" in cli.refuses("inspect", "bad.pt", "--stats", "--include", "few")
        assert "checksum" in cli.refuses("diff", "in.pt", "bad.pt", "--include", "few")
        assert "tensor 'few'" in cli("verify", "bad.pt", "--include", "few", status=1).stdout


@pytest.mark.parametrize("case", ["torch-full", "torch-legacy"])
@pytest.mark.parametrize("size", [200, -1])
def test_a_truncated_file_is_damaged(cli, case, size):
    shutil.copy(DATA / case / "ckpt.pt", "in.pt")
    os.truncate("in.pt", size % os.path.getsize("in.pt"))
    assert "truncated" in cli("verify", "in.pt", status=1).stdout


def test_verify_says_that_a_legacy_file_has_no_checksums(cli):
    assert "were not checked" in cli("verify", DATA / "torch-legacy" / "ckpt.pt").stdout


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (view(0, (1,) * 17, (1,) * 17), "17 dimensions; the limit is 16"),
        (view(0, (2**20, 2**20), (0, 0)), "expands its storage over 1024 times"),
        (view(1, (100_000,), (1,)), "past the end of its storage"),
        (view(0, (2, 2), (2**63 - 1, 2**63 - 1)), "past the end of its storage"),
        (tensor(BASE, "absent"), "no entry 'data/absent'"),
        (call("builtins.id", Raw(b"N" + b"\x85" * 600)), "over 500 levels deep"),
    ],
)
def test_a_bad_entry_is_named_and_can_be_excluded(cli, item, words):
    save({"base": BASE, "bad": item}, "in.pt")
    message = cli.refuses("merge", "in.pt", "out.h5")
    assert "'bad'" in message
    assert words in message
    cli("merge", "in.pt", "out.h5", "--exclude", "bad")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (Raw(b"N" + b"\x85" * 101), "over 100 levels deep"),
        (Raw(b"]q\x00h\x00a"), "contains itself"),
        (Raw(b"N" + b"2\x86" * 60), "expands over 128 times"),
        ({"k" * 10**6: dict.fromkeys(range(1000))}, "expands over 128 times"),
        (Raw(emit(2**131_000) + b"q\x000](" + b"h\x00" * 20 + b"e"), "expands over 128 times"),
        (call("torch._utils._rebuild_" + "x" * 1024), "name is over the limit of 1 KiB"),
    ],
    ids=["deep", "cyclic", "doubling", "long names", "long integers", "long global"],
)
def test_a_pickle_beyond_the_limits_is_refused(cli, state, words):
    save(state, "in.pt")
    assert words in cli.refuses("inspect", "in.pt")


def test_integers_of_any_length_keep_their_digits(cli):
    numbers = [s * (2**n + d) for n in [*range(60, 200), 9000] for d in (-1, 0, 1) for s in (1, -1)]
    numbers += [10**36, -(10**45), 3**4000]
    save({"numbers": numbers}, "in.pt")
    cli("merge", "in.pt", "out.h5")
    assert reader.Checkpoint("out.h5").tree == {"numbers": numbers}
