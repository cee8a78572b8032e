"""Native checkpoints that are crafted, with all their checksums made valid, or merely huge."""

import json
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import SHOWCASE, reader

HEADER_SIZE = 512


def with_manifest(**members):
    shutil.copytree(SHOWCASE, "ckpt")
    manifest = json.loads(Path("ckpt/manifest.json").read_text())
    for name, change in members.items():
        manifest[name] = change(manifest[name])
    Path("ckpt/manifest.json").write_bytes(reader.seal(manifest))
    return "ckpt"


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"tree": lambda _: nested(101)}, "over 100 levels"),
        ({"tensors": lambda t: [t[0] | {"shape": [1] * 17}]}, "17 dimensions; the limit is 16"),
        ({"world_size": lambda _: 2**20 + 1}, "1048577 shards; the limit is 1048576"),
        (
            {"tree": lambda _: {"dict": [["k" * 10**6, [{"dict": [[0, 0]]}] * 20_000]]}},
            "names are over the limit",
        ),
        ({"shards": lambda s: [s[0] | {"size": 2**40}, *s[1:]]}, "of HDF5 metadata; the limit"),
    ],
)
def test_a_limit_is_refused_by_name(cli, members, words):
    assert words in cli.refuses("verify", with_manifest(**members))


def test_json_that_nests_without_end_is_damage(cli):
    text = (
        (SHOWCASE / "manifest.json").read_bytes()[28:].replace(b'"tree":', b'"t":' + b"[" * 10**5)
    )
    Path("ckpt").mkdir()
    Path("ckpt/manifest.json").write_bytes(
        b'{"crc64":"%s",%s' % (reader.crc64(text).encode(), text)
    )
    assert "maximum parsing depth" in cli("verify", "ckpt", status=1).stdout


@pytest.mark.parametrize("member", [b'"step":', b'"commit_time_ns":'])
def test_a_repeated_step_or_time_is_not_taken_for_none(cli, member):
    path = Path(with_manifest(), "manifest.json")
    text = path.read_bytes()[28:].replace(member, member + b"7," + member, 1)
    path.write_bytes(b'{"crc64":"%s",%s' % (reader.crc64(text).encode(), text))
    assert "malformed" in cli("verify", "ckpt", status=1).stdout


@pytest.fixture
def one_file(cli):
    def merge(compress):
        save_file({"w": np.arange(256, dtype="f4")}, "in.safetensors")
        cli("merge", "in.safetensors", "one.h5", "--compress", compress)
        return Path("one.h5")

    return merge


@contextmanager
def header_of(path):
    with open(path, "r+b") as file:
        header = json.loads(file.read(HEADER_SIZE))
        yield header
        body = reader.seal(header)[28:].rstrip().ljust(HEADER_SIZE - 28)
        file.seek(0)
        file.write(b'{"crc64":"%s",%s' % (reader.crc64(body).encode(), body))


def test_a_huge_manifest_is_refused_unread(cli, one_file):
    path = one_file("none")
    with header_of(path) as header:
        header["file"].update(data_end=2**32, size=2**32)
    shutil.copytree(SHOWCASE, "ckpt")
    for huge, checkpoint in [(path, path), ("ckpt/manifest.json", "ckpt")]:
        os.truncate(huge, 2**32)
        assert "the limit is 2147483648" in cli.refuses("inspect", checkpoint)


def test_a_newer_single_file_is_refused_by_number(cli, one_file):
    with header_of(one_file("none")) as header:
        header["version"] = 7
    assert "format version 7" in cli.refuses("verify", "one.h5")
    assert cli.json("list", ".")["checkpoints"][-1]["condition"] == "unreadable"


@pytest.mark.parametrize("way_out", ["../{}", "{cwd}/{}"])
def test_a_shard_name_cannot_leave_the_directory(cli, way_out):
    def moved_out(shards):
        name = shards[1]["name"]
        Path("ckpt", name).rename(name)
        shards[1]["name"] = way_out.format(name, cwd=Path.cwd())
        return shards

    assert "the file is missing" in cli("verify", with_manifest(shards=moved_out), status=1).stdout


def test_shards_may_be_links_as_in_a_download_cache(cli):
    shutil.copytree(SHOWCASE, "snapshot", copy_function=os.symlink)
    cli("verify", "snapshot")


class Tripwire:
    """A named pipe that notices being opened for reading."""

    def __init__(self, path):
        self.path = Path(path).resolve()
        os.mkfifo(self.path)
        self.thread = threading.Thread(target=lambda: open(path, "wb").close(), daemon=True)
        self.thread.start()

    def was_opened(self):
        self.thread.join(0.2)
        opened = not self.thread.is_alive()
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self.thread.join()
        os.close(descriptor)
        return opened


def test_the_tripwire_trips():
    wire = Tripwire("wire")
    assert Path("wire").read_bytes() == b""
    assert wire.was_opened()


def leave_alone(file, target):
    file.attrs["note"] = 1


def link_out(file, target):
    file["w"] = h5py.ExternalLink(target, "w")


def store_outside(file, target):
    file.create_dataset("w", (256,), "f4", external=[(target, 0, 1024)])


def map_outside(file, target):
    space = h5py.h5s.create_simple((256,), (h5py.h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (1,), (1,))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, target.encode(), b"w", space)
    h5py.h5d.create(file.id, b"w", h5py.h5t.IEEE_F32LE, space, creation)


def need_a_plugin(file, target):
    options = {"chunks": (256,), "shuffle": True, "allow_unknown_filter": True}
    file.create_dataset("w", (256,), "f4", compression=32999, **options)


@pytest.mark.parametrize("compress", ["none", "zstd"])
@pytest.mark.parametrize(
    "forge", [leave_alone, link_out, store_outside, map_outside, need_a_plugin]
)
def test_verify_follows_nothing_out_of_the_file(cli, one_file, forge, compress):
    path = one_file(compress)
    with h5py.File(path, "r+", libver=("v110", "v110")) as file:
        if forge != leave_alone:
            file.move("w", "original")
        forge(file, str(Path("libwire.so").resolve()))
    with header_of(path) as header:
        record, data = header["file"], path.read_bytes()
        frame = data[HEADER_SIZE : record["table"][0]] + data[record["data_end"] :]
        record.update(size=len(data), frame_crc64=reader.crc64(frame))
    wire = Tripwire("libwire.so")
    environment = os.environ | {"HDF5_PLUGIN_PATH": str(Path.cwd())}
    output = cli("verify", path, status=int(forge != leave_alone), env=environment).stdout
    assert ("libhdf5 does not see the dataset 'w'" in output) == (forge != leave_alone)
    assert not wire.was_opened()


def test_names_in_a_manifest_are_escaped(cli):
    name = '\x1b]0;title\x07\x9b"\\'
    checkpoint = with_manifest(tree=lambda _: {"dict": [[name, {"tensor": 0}], ["v", name]]})
    next(Path(checkpoint).glob("shard-00001*")).unlink()
    assert list(cli.json("inspect", checkpoint)["tensors"]) == [name]
    assert cli.json("verify", checkpoint, status=1)["problems"]
    texts = [
        cli("inspect", checkpoint, "--shards").stdout,
        cli("verify", checkpoint, status=1).stdout,
        cli("diff", checkpoint, SHOWCASE, "--quick", status=1).stdout,
        cli.refuses("merge", checkpoint, "out.h5"),
    ]
    assert all("title" in text and not {"\x1b", "\x07", "\x9b"} & set(text) for text in texts)
