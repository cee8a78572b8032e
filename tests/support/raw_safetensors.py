"""Writes safetensors files by hand, to have what the reference library will not write."""

import json
import os
import struct
from pathlib import Path


def write(header, data):
    text = json.dumps(header).encode()
    Path("in.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return "in.safetensors"


def entry(begin, end, dtype="U8", shape=(4,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_zeros(size):
    """One tensor of any size, in a sparse file."""
    path = write({"zeros": entry(0, size, shape=[size])}, b"")
    os.truncate(path, os.path.getsize(path) + size)
    return path
