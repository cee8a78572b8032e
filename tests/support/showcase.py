"""What showcase.c saves."""

import math

import numpy as np

from support.reader import Opaque, PerRank, Tensor


def _tensor(dtype, array):
    return Tensor(dtype, list(array.shape), array.tobytes())


_GRID = _tensor("int32", np.arange(5 * 210, dtype="<i4").reshape(5, 210))

TREE = {
    "model": {
        "grid": _GRID,
        "patterns": _tensor("bfloat16", (np.arange(900) * 73).astype("<u2").reshape(4, 225)),
        "tied": _GRID,
        "a": _tensor("float32", np.arange(6, dtype="<f4").reshape(2, 3)),
        "b": _tensor("float32", np.array([8, 9, 10], "<f4")),
        "fp8": _tensor("float8_e4m3fn", np.arange(256, dtype="u1")),
        "empty": _tensor("float16", np.empty((0, 4), "<f2")),
        "a/b\t\\#é": _tensor("bool", np.array(True)),
    },
    "model.a": _tensor("uint8", np.array([0, 1], "u1")),
    "values": {
        "list": [1.0, (), None],
        (1, "a"): True,
        25: "int key",
        "25": "str key",
        "empty": {},
        "big": -(2**128),
        "inf": -math.inf,
        "tenth": 0.1,
        "bytes": b"\0\xff",
        "odd text": "a\0\ud800",
        "long": "x" * 5000,
        "object": Opaque("set", b"\x80\x04\x8f."),
    },
    "loader": PerRank(
        [
            {"seed": _tensor("int64", np.array(100 + rank, "<i8")), "position": 10 * rank}
            for rank in range(3)
        ]
    ),
}
