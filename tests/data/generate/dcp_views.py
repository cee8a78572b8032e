"""A DCP directory whose ranges hold strided views, every dtype and foreign objects."""

import argparse
import collections

import torch
import torch.distributed.checkpoint as dcp

from launch import enter_case
from truth import write_expected

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu""".split()


def job() -> None:
    torch.manual_seed(0)
    base = torch.randn(6, 8)
    waves = torch.randn(3, 4, dtype=torch.complex64)
    state = {
        "transposed": base.clone().t(),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        # DCP does not enter a tuple, so these are pickled as they are, storages and all.
        "views": (
            base[1:5:2, 3:],
            base[2],
            base[:, :1].expand(6, 4),
            base.as_strided((4, 3), (2, 1), 5),
            waves.conj(),
            waves.clone().conj().imag,
            torch.nn.Parameter(base[:0]),
        ),
        "dtypes": {name: (torch.rand(2, 3) * 4).to(getattr(torch, name)) for name in DTYPES},
        "integers": [0, -1, 2**31, -(2**63), 2**63, -(2**64), 3**200],
        "floats": [0.1, -0.0, 1e16, 1e-5, 5e-324, 1.7976931348623157e308, 123456.789],
        "text": 'a "quoted"\n\\ \x1b[31m é 𝄞',
        "nested": ({"counts": collections.Counter({30: 1, 60: 2})}, torch.Size([2, 3])),
        "blob": b"\x00\xff",
        "args": argparse.Namespace(lr=0.5, scale=torch.arange(3.0), tags={"a"}),
    }
    write_expected(state, "One process; nothing is sharded.", "dcp.save")
    dcp.save(state, checkpoint_id="ckpt", no_dist=True)


if __name__ == "__main__":
    enter_case("dcp-views")
    job()
