"""Saving and loading arrays, values and objects in one process, without torch."""

import argparse
import collections
import math
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import fsdp_ckpt

VALUES = {
    "keys": {25: "int", "25": "text", (1, "a"): "tuple", None: 0, b"k": 1, 2.5: 2, "\0\ud800": 3},
    "a.b": 1,
    "a": {"b": 2},
    "tuples": (1, (2.0, [3, ()])),
    "empty": {"dict": {}, "list": [], "tuple": (), "text": "", "bytes": b""},
    "nested": [{"x": 1}, ({}, 2)],
    "none": None,
    "bytes": b"\0\xff",
    "floats": [math.inf, -math.inf, math.nan, -0.0, 5e-324, 1.0],
    "ints": [2**127, -(2**63), 2**63, True, 0],
}


def blanked(node):
    return {key: blanked(child) for key, child in node.items()} if type(node) is dict else "blank"


@pytest.mark.parametrize("mode", ["sharded", "full"])
@pytest.mark.parametrize("template", [dict, lambda: dict.fromkeys(VALUES), lambda: blanked(VALUES)])
def test_values_keep_their_types_and_nesting(mode, template):
    first, second = (f"{name}.h5" if mode == "full" else name for name in ("first", "second"))
    state = template()
    fsdp_ckpt.save(first, VALUES, mode)
    assert fsdp_ckpt.load(first, state).findings == []
    assert repr(state) == repr(VALUES)
    fsdp_ckpt.save(second, state, mode)
    assert repr(fsdp_ckpt.open(second).tree) == repr(VALUES)


def test_arrays_load_in_place_whatever_their_strides():
    grid = np.arange(12.0).reshape(3, 4)
    point = collections.namedtuple("point", "array scale")
    saved = {"t": grid.T, "big": grid.astype(">i4"), "pair": point(grid[:, ::2], np.float32(0.1))}
    fsdp_ckpt.save("ckpt", {**saved, "frozen": grid, "huge": 10**5000}, compress="zstd")
    blank = {"t": np.zeros((3, 4)).T, "big": np.zeros((3, 4), ">i4")}
    state = {**blank, "pair": point(np.zeros((3, 2)), np.float32(0)), "huge": 0}
    state["frozen"] = np.broadcast_to(0.0, (3, 4))
    fsdp_ckpt.load("ckpt", state)
    for name, array in blank.items():
        assert state[name] is array
        np.testing.assert_array_equal(array, saved[name])
    assert repr(state["pair"]) == repr(saved["pair"])
    np.testing.assert_array_equal(state["frozen"], grid)
    assert state["huge"] == 10**5000
    assert isinstance(fsdp_ckpt.state_dict(state)["t"], np.ndarray)


def test_names_are_checked_before_anything_changes():
    fsdp_ckpt.save("ckpt", {"w": np.ones(2), "meta": {"a": 1, "b": 2}})
    state = {"w": np.zeros(2), "meta": {"a": 0}}
    with pytest.raises(fsdp_ckpt.MismatchError, match=r"has 'meta.b'.*exclude=\['meta.b'\]"):
        fsdp_ckpt.load("ckpt", state)
    state["meta"]["c"] = 3
    with pytest.raises(fsdp_ckpt.MismatchError, match="lacks 'meta.c'"):
        fsdp_ckpt.load("ckpt", state)
    assert (state["w"].tolist(), state["meta"]) == ([0, 0], {"a": 0, "c": 3})
    report = fsdp_ckpt.load("ckpt", state, strict=False)
    assert (report.missing, report.unexpected) == (["meta.c"], ["meta.b"])
    assert (state["w"].tolist(), state["meta"]) == ([1, 1], {"a": 1, "c": 3})
    with pytest.raises(fsdp_ckpt.MismatchError, match="nothing was loaded.*'model.w'"):
        fsdp_ckpt.load("ckpt", {"model": state}, strict=False)


class Marker:
    """Unpickling it leaves a trace."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_objects_are_unpickled_only_on_trust():
    fsdp_ckpt.save("ckpt", {"args": argparse.Namespace(lr=1), "list": [1, Marker()], "n": 1})
    state = {"args": "mine", "list": [], "n": 0}
    advice = r"'args'.*argparse.Namespace.*trust_pickle=True.*exclude=\['args', 'list'\]"
    with pytest.raises(fsdp_ckpt.MismatchError, match=advice):
        fsdp_ckpt.load("ckpt", state)
    assert state == {"args": "mine", "list": [], "n": 0}
    assert fsdp_ckpt.load("ckpt", dict(state), exclude=["args", "list"]).findings == []
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="'args'.*argparse.Namespace") as warned:
        assert fsdp_ckpt.load("ckpt", state, strict=False).untrusted == ["args", "list"]
    assert warned[0].filename == __file__
    assert state == {"args": "mine", "list": [], "n": 1}
    assert fsdp_ckpt.open("ckpt")["args"].class_name == "argparse.Namespace"
    fsdp_ckpt.save("copy", fsdp_ckpt.open("ckpt").tree)
    assert not Path("unpickled").exists()
    fsdp_ckpt.load("copy", state, trust_pickle=True)
    assert state["args"] == argparse.Namespace(lr=1)
    assert Path("unpickled").exists()


def test_a_failing_progress_callback_cancels_a_save():
    fsdp_ckpt.save("ckpt", {"w": np.ones(3)})

    def progress(done, total):
        with pytest.raises(fsdp_ckpt.BusyError):
            fsdp_ckpt.save("inner", {})
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fsdp_ckpt.save("ckpt", {"w": np.zeros(3)}, overwrite=True, progress=progress)
    assert fsdp_ckpt.open("ckpt")["w"][:].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ([1], {}, "must be a dict"),
        ({}, {"mode": "whole"}, "mode must be"),
        ({}, {"compress": "gzip"}, "compress must be"),
        ({}, {"timeout": 0}, "timeout must be"),
        ({}, {"threads": -1}, "threads must be"),
        ({}, {"group": 1}, "group must be"),
        ({"a": {frozenset(): 1}}, {}, "'a' has the key frozenset"),
        ({"lock": threading.Lock()}, {}, "'lock' is a _thread.lock"),
    ],
)
def test_bad_calls_are_refused_and_leave_nothing(state, options, message):
    with pytest.raises(fsdp_ckpt.Error, match=message):
        fsdp_ckpt.save("ckpt", state, **options)
    assert os.listdir() == []


def test_a_directory_that_is_named_as_a_file_gets_a_warning():
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="w.safetensors is a dir.*mode='full'"):
        fsdp_ckpt.save("w.safetensors", {"w": np.ones(3)})


def test_a_cycle_and_swapped_arguments_are_refused():
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(fsdp_ckpt.ArgumentError, match="contains itself"):
        fsdp_ckpt.save("ckpt", cycle)
    with pytest.raises(fsdp_ckpt.ArgumentError, match="first argument must be a path"):
        fsdp_ckpt.save({"w": 1}, "ckpt")


def test_a_full_save_may_have_a_note_that_names_no_entry():
    report = fsdp_ckpt.save("all.pt", {"w": np.ones(2), "seen": {1, 2}}, mode="full")
    assert [(found.kind, found.name) for found in report.findings] == [("remark", None)]
    assert "weights_only=False" in report.findings[0].message


def test_first_mistakes_get_advice_in_the_package_s_words():
    fsdp_ckpt.save("step", {"optim": {"w": np.ones(2)}})
    with pytest.raises(fsdp_ckpt.ExistsError, match="step already exists; .* overwrite=True"):
        fsdp_ckpt.save("step", {"w": np.ones(2)})
    with pytest.raises(fsdp_ckpt.MismatchError, match="'optimizer.w', and has 'optim.w'"):
        fsdp_ckpt.load("step", {"optimizer": {"w": np.ones(2)}})


@pytest.mark.parametrize("glob", ["w[^0]", "w[!0]", "w[[:alpha:]1]", r"\w1"])
def test_a_glob_means_the_same_to_a_save_a_load_and_open(glob):
    saved, state = ({f"w{n}": np.full(2, fill + n) for n in range(2)} for fill in (1, 7))
    fsdp_ckpt.save("all", saved)
    fsdp_ckpt.save("some", saved, include=glob)
    assert list(fsdp_ckpt.open("some")) == list(fsdp_ckpt.open("all", include=glob)) == ["w1"]
    assert fsdp_ckpt.load("all", state, include=glob).findings == []
    assert [array[0] for array in state.values()] == [7, 2]
