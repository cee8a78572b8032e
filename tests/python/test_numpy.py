"""NumPy's scalars and arrays in torch.save pickles, against the objects that were pickled."""

import pickle
import zipfile

import numpy as np
import pytest

import fsdp_ckpt
from support.pickles import Raw, call, emit, name

DTYPES = "b1 u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8 c16".split()


def write(data, path="ckpt.pt"):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return path


def same(stored, array):
    little = array.astype(array.dtype.newbyteorder("<"))
    found = stored[...]
    return (found.dtype, found.shape, found.tobytes()) == (
        little.dtype,
        little.shape,
        little.tobytes(),
    )


def arrays():
    random = np.random.default_rng(0)
    cube = random.normal(size=(2, 3, 4))
    made = {
        f"{order}{code}": (random.normal(size=(3, 5)) * 50 % 100 * (1j + 2 if "c" in code else 1))
        .round(1)
        .astype(order + code)
        for code in DTYPES
        for order in "<>"
    }
    return made | {
        "fortran": np.asfortranarray(cube.astype(">f4")),
        "permuted": cube.transpose(1, 2, 0),
        "stepped": cube[:, ::2, 1:],
        "read_only": np.frombuffer(b"\x00\xff\x80\x7f", "i2"),
        "no_dimensions": np.array(2.5),
        "empty": np.zeros((2, 0, 3), "i4"),
        "large": np.asfortranarray(random.normal(size=(600, 300))),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_become_tensors(cli, protocol):
    saved = arrays()
    write(pickle.dumps(saved | {"tied": saved["fortran"]}, protocol))
    cli("verify", "ckpt.pt")
    cli("reshard", "ckpt.pt", "native", "--world-size", 2)
    for path in ("ckpt.pt", "native"):
        with fsdp_ckpt.open(path) as checkpoint:
            assert [key for key in saved if not same(checkpoint[key], saved[key])] == []
            assert checkpoint["tied"] is checkpoint["fortran"]
            np.testing.assert_array_equal(checkpoint["large"][7:9, 5:], saved["large"][7:9, 5:])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_scalars_become_plain_values(protocol):
    limits = [np.iinfo(code) for code in DTYPES if code[0] in "iu"]
    scalars = [i.dtype.type(end) for i in limits for end in (i.min, i.max)]
    scalars += [kind(-0.1) for kind in (np.float16, np.float32, np.float64)]
    scalars += [np.True_, np.False_, np.float32("inf"), np.bytes_(b"\xff\0a")]
    scalars += [np.str_(""), np.str_("a\xe9\u20ac\U0001f600")]
    write(pickle.dumps({"all": scalars, "keys": {np.int64(3): 1, np.str_("k"): 2}}, protocol))
    with fsdp_ckpt.open("ckpt.pt") as checkpoint:
        assert repr(checkpoint["all"]) == repr([scalar.item() for scalar in scalars])
        assert repr(checkpoint.tree["keys"]) == "{3: 1, 'k': 2}"


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_a_random_state_is_read_as_a_native_save_has_it(cli, module):
    saved = {"rng": np.random.RandomState(5).get_state(), "lrs": [np.float64(0.1), np.ones(2)]}
    write(pickle.dumps(saved, 2).replace(b"numpy._core.", module))
    fsdp_ckpt.save("native", saved)
    cli("diff", "ckpt.pt", "native")
    state = {"rng": np.random.RandomState(6).get_state(), "lrs": [0.0, np.zeros(2)]}
    fsdp_ckpt.load("ckpt.pt", state)
    np.testing.assert_equal(state, saved)


def test_what_is_no_tensor_or_plain_value_stays_opaque():
    saved = {
        "objects": np.array([{}, 1], object),
        "records": np.zeros(2, [("a", "f4"), ("b", "i4")]),
        "fields": np.zeros(2, ("i4", [("low", "i2"), ("high", "i2")])),
        "strings": np.array(["a", "bc"]),
        "dates": np.array(["2020-01-01"], "M8[D]"),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "long": np.ones(2, np.longdouble),
        "complex": np.complex64(1j),
        "deep": np.zeros((1,) * 20),
    }
    write(pickle.dumps(saved, 2))
    with fsdp_ckpt.open("ckpt.pt") as checkpoint:
        for key, value in saved.items():
            assert repr(checkpoint[key].unpickle()) == repr(value)


def test_records_that_do_not_add_up_stay_opaque():
    def dtype(code, order="<"):
        state = (3, order, None, None, None, -1, -1, 0)
        return Raw(call("numpy.dtype", code, False, True) + emit(state) + b"b")

    def array(shape, data):
        made = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), b"b")
        return Raw(made + emit((1, shape, dtype("i2"), False, data)) + b"b")

    def buffer(*rest):
        return call("numpy.core.numeric._frombuffer", b"abcd", dtype("i2"), *rest)

    def scalar(*arguments):
        return call("numpy.core.multiarray.scalar", *arguments)

    bad = [array(shape, b"abcd") for shape in [(3,), (1,), (-2,), (2**62, 4, 2), (2, 0), None]]
    bad += [array((1,), b"abc"), array((2,), [1, 2]), buffer((2,), "X"), buffer((2,), "K")]
    bad += [buffer((2, 1), "K", axes) for axes in [(0, 0), (0, 2), (0,)]]
    bad += [scalar(dtype("f8"), b"abcd"), scalar(dtype("i1"), b""), scalar(dtype("i1")), scalar()]
    bad += [scalar(dtype("U1"), b"\xff" * 4), scalar(dtype(""), b"a")]
    good = [array((2,), b"abcd"), buffer((2, 1), "K", (1, 0)), scalar(dtype("i2", ">"), b"\xff\1")]
    write(b"\x80\2" + emit({"bad": bad, "good": good}) + b".")
    with fsdp_ckpt.open("ckpt.pt") as checkpoint:
        assert [type(entry) for entry in checkpoint["bad"]] == [fsdp_ckpt.Opaque] * len(bad)
        assert same(checkpoint["good.0"], np.frombuffer(b"abcd", "i2"))
        assert same(checkpoint["good.1"], np.frombuffer(b"abcd", "i2").reshape(1, 2))
        assert checkpoint["good.2"] == -255
