"""Writes DCP directories without torch, for sizes and faults that the samples cannot have."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from pickle import dumps

import numpy as np
import zstandard

_STORAGES = {"float32": "Float", "int32": "Int", "int64": "Long", "uint8": "Byte"}


class Raw(bytes):
    """Pickle opcodes that leave one object on the stack."""


def _emit(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, dict):
        return b"}(" + b"".join(_emit(part) for pair in value.items() for part in pair) + b"u"
    if isinstance(value, list | tuple):
        items = b"".join(map(_emit, value))
        return b"](" + items + b"e" if isinstance(value, list) else b"(" + items + b"t"
    return dumps(value, 2)[2:-1]


def _global(name):
    return Raw("c{}\n{}\n".format(*name.rsplit(".", 1)).encode())


def call(name, *args):
    return Raw(_global(name) + _emit(args) + b"R")


def _object(name, state):
    return Raw(_global(f"torch.distributed.checkpoint.{name}") + b")\x81" + _emit(state) + b"b")


def _size(dims):
    return call("torch.Size", tuple(dims))


@dataclass
class Sharded:
    """`array` cut into `parts` along `dim`; column-major in the file if `transposed`."""

    array: np.ndarray
    parts: int = 1
    dim: int = 0
    transposed: bool = False

    def chunks(self):
        at = 0
        for chunk in np.array_split(self.array, self.parts, self.dim):
            yield [at if d == self.dim else 0 for d in range(chunk.ndim)], chunk
            at += chunk.shape[self.dim]


class _Stream:
    """Hides a file's position, so that a zip's offsets count from its own start."""

    def __init__(self, file):
        self.write, self.flush = file.write, lambda: None


def _tensor_pickle(chunk, transposed):
    dims = chunk.shape if transposed else chunk.shape[::-1]
    strides = [int(np.prod(dims[:d])) for d in range(chunk.ndim)]
    kind = _global(f"torch.{_STORAGES[chunk.dtype.name]}Storage")
    storage = Raw(_emit(("storage", kind, "0", "cpu", chunk.size)) + b"Q")
    strides = tuple(strides if transposed else strides[::-1])
    return call("torch._utils._rebuild_tensor_v2", storage, 0, chunk.shape, strides, False, {})


def _append_range(path, pickled, array, zstd):
    with open(path, "ab") as file:
        start = file.tell()
        sink = zstandard.ZstdCompressor().stream_writer(file, closefd=False) if zstd else file
        with zipfile.ZipFile(_Stream(sink), "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x02" + _emit(pickled) + b".")
            if array is not None:
                with archive.open("archive/data/0", "w", force_zip64=True) as entry:
                    for rows in np.array_split(array, 1 + array.nbytes // 2**24):
                        entry.write(rows.tobytes())
        if zstd:
            sink.close()
        info = {"relative_path": path.name, "offset": start, "length": file.tell() - start}
    return info | {"transform_descriptors": ["stream.zstd/1"] if zstd else None}


def write(directory, items, zstd=False, edit=lambda info: info):
    """Write flat `items`: Sharded tensors, plain values or Raw pickles."""
    directory = Path(directory)
    directory.mkdir()
    entries, storage = {}, {}

    def store(index, rank, pickled, array=None):
        info = _append_range(directory / f"__{rank}_0.distcp", pickled, array, zstd)
        key = _object("metadata.MetadataIndex", index)
        storage[key] = _object("filesystem._StorageInfo", edit(info))

    for name, item in items.items():
        if not isinstance(item, Sharded):
            entries[name] = _object("metadata.BytesStorageMetadata", {})
            store({"fqn": name}, 0, item)
            continue
        chunks = []
        for rank, (offsets, chunk) in enumerate(item.chunks()):
            index = {"fqn": name, "offset": _size(offsets)}
            pickled = _tensor_pickle(chunk, item.transposed)
            store(index, rank, pickled, chunk.T if item.transposed else chunk)
            place = {"offsets": _size(offsets), "sizes": _size(chunk.shape)}
            chunks.append(_object("metadata.ChunkStorageMetadata", place))
        properties = _object("metadata.TensorProperties", (_global(f"torch.{item.array.dtype}"),))
        state = {"properties": properties, "size": _size(item.array.shape), "chunks": chunks}
        entries[name] = _object("metadata.TensorStorageMetadata", state)
    metadata = {"state_dict_metadata": entries, "planner_data": None, "storage_data": storage}
    (directory / ".metadata").write_bytes(
        b"\x80\x02" + _object("metadata.Metadata", metadata) + b"."
    )
    return directory
