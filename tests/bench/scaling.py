"""How time and memory grow with bytes, tensors and ranks."""

import json
import os
import resource
import shutil
import struct
from functools import partial

import numpy as np
from commands import emptied, files, ours, size_of
from timing import command, heading, in_turn, show, timed

import fsdp_ckpt

MIB = 1 << 20

# Of the cases that take minutes.
MOST_RUNS = 3


def write_input(path, shapes):
    """A safetensors file of float32 tensors, which repeat 1 MiB of random bytes."""
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, end]}
        size = end
    text, noise = json.dumps(header).encode(), np.random.default_rng(0).bytes(MIB)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for at in range(0, size, MIB):
            file.write(noise[: size - at])
    return path


def time_to_open(path):
    return timed(lambda: fsdp_ckpt.open(path).close())


def time_to_read_one(path):
    """The first read of a shard also checks its table and its HDF5 metadata."""
    with fsdp_ckpt.open(path) as checkpoint:
        return timed(checkpoint[list(checkpoint)[-1]].raw)


def jobs(place, size, shapes, world_size):
    source = write_input(place / f"{size}.safetensors", shapes)
    shards, merged = place / f"{size}", place / f"{size}.h5"

    def anew(output, *words):
        """Each job reuses the memory of its own last output, since fresh pages can be slow."""
        if output.is_dir():
            shutil.rmtree(output)
        output.unlink(missing_ok=True)
        return ours(*words, output)

    return {
        f"reshard, {size}": lambda: anew(shards, "reshard", "--world-size", world_size, source),
        f"inspect, {size}": lambda: ours("inspect", shards),
        f"verify, {size}": lambda: ours("verify", shards),
        f"merge, {size}": lambda: anew(merged, "merge", shards),
    }


def grow(place, runs, cases):
    """Each case is (its name, how many times the first it is, shapes, a world size)."""
    baselines = {}
    for size, _, shapes, world_size in cases:
        baselines |= jobs(place, size, shapes, world_size)
    results = in_turn(baselines, runs)
    for job in ("reshard", "inspect", "verify", "merge"):
        first = f"{job}, {cases[0][0]}"
        show(results, first)
        for size, factor, _, _ in cases[1:]:
            show(results, f"{job}, {size}", first, 1.2 * factor)
    for size, *_ in cases:
        manifest, shards = place / size / "manifest.json", size_of(place / size)
        print(
            f"  {size}: a manifest of {size_of(manifest) >> 10} KiB, of {shards >> 20} MiB in all"
        )


def tiny(count):
    return {f"{i:07}.{'x' * 232}": [4] for i in range(count)}


def saves(place, runs):
    """Of tiny tensors from one process, and the reading of one of them."""

    def save(count):
        state = {name: np.zeros(shape, "f4") for name, shape in tiny(count).items()}
        return lambda: timed(fsdp_ckpt.save, place / f"saved {count}", state, overwrite=True)

    baselines = {}
    for count in (20_000, 200_000):
        baselines[f"save, {count} tensors"] = save(count)
        baselines[f"open, {count} tensors"] = partial(time_to_open, place / f"saved {count}")
        baselines[f"read one of {count}"] = partial(time_to_read_one, place / f"saved {count}")
    results = in_turn(baselines, runs)
    for job in ("save, {} tensors", "open, {} tensors", "read one of {}"):
        show(results, job.format(20_000))
        show(results, job.format(200_000), job.format(20_000), 12)


def tenfold(place, runs):
    heading("Ten times the bytes, on tmpfs")
    sized = {rows: {f"w{i}": [rows, 1024] for i in range(100)} for rows in (512, 5120)}
    grow(emptied(place), runs, [("200 MiB", 1, sized[512], 4), ("2000 MiB", 10, sized[5120], 4)])

    runs = min(runs, MOST_RUNS)
    heading("Ten times the tensors, with names of 240 characters")
    cases = [(f"{count} tensors", count // 20_000, tiny(count), 2) for count in (20_000, 200_000)]
    grow(emptied(place), runs, cases)
    saves(emptied(place), runs)

    heading("More ranks: 1,024 tensors, a piece on each rank, 256 descriptors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    cases = [
        (f"{ranks} ranks", ranks / 205, {f"w{i}": [ranks, 4] for i in range(1024)}, ranks)
        for ranks in (205, 256, 1024, 2048)
    ]
    grow(emptied(place), runs, cases)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def huge(place, runs):
    """It needs free disk for a little over twice the machine's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shapes = {"big": [5 << 18, 1024]}
    shapes |= {f"w{i}": [1 << 18, 1024] for i in range(max(memory >> 30, 4) - 3)}
    heading(f"{len(shapes) + 4} GiB with a tensor of 5 GiB, on disk, in {memory >> 30} GiB")
    source, shards = write_input(place / "in.safetensors", shapes), place / "shards"

    def copy():
        shutil.rmtree(shards, ignore_errors=True)
        os.sync()
        script = 'cp --reflink=never "$0" "$1" && sync "$1"'
        outcome = command("sh", "-c", script, source, place / "copy")
        (place / "copy").unlink()
        return outcome

    results = in_turn(
        {
            "cp + sync": copy,
            "reshard to 3": lambda: ours("reshard", source, shards, "--world-size", 3),
            "cat": lambda: command("cat", *files(shards)),
            "verify": lambda: ours("verify", shards),
            "diff with the input": lambda: ours("diff", source, shards),
        },
        min(runs, MOST_RUNS),
    )
    show(results, "cp + sync")
    show(results, "reshard to 3", "cp + sync", 1.0)
    show(results, "cat")
    show(results, "verify", "cat", 1.5)
    show(results, "diff with the input")
