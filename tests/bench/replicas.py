"""What it costs to compare the copies that several ranks hold, under DDP and HSDP.

python replicas.py DIRECTORY [MIB [RUNS]]      with whichever fsdp_ckpt is on PYTHONPATH

Each is set beside the same state with no copies, sharded over all four ranks. That writes the same
bytes from the same number of ranks, so the difference is the comparison.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "pytorch"))

import llama
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import heading, in_turn, show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from trainer import clear, together

import fsdp_ckpt

WORLD_SIZE = 4
ROWS, COLUMNS = 1024, 512  # 5 MiB for a bf16 weight and its two fp32 moments
LAYOUTS = ("FSDP", "HSDP", "DDP")


def state(layout, mib):
    """The same values in each layout."""
    generator = torch.Generator().manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2) if layout == "HSDP" else (WORLD_SIZE,))
    placements = [Replicate(), Shard(0)][-mesh.ndim :]

    def tensor(dtype):
        whole = torch.randn(ROWS, COLUMNS, generator=generator).to(dtype)
        if layout == "DDP":
            return whole
        local = whole.chunk(mesh.shape[-1])[mesh.get_coordinate()[-1]].clone()
        return DTensor.from_local(local, mesh, placements)

    names = [f"layers.{index}.weight" for index in range(max(mib // 5, 1))]
    return {
        "model": {name: tensor(torch.bfloat16) for name in names},
        "optim": {
            name: {moment: tensor(torch.float32) for moment in ("exp_avg", "exp_avg_sq")}
            for name in names
        },
    }


def stall(start, *arguments, **options):
    seconds, pending = together(start, *arguments, **options)
    pending.result()
    return seconds


def measure(place, mib, runs):
    out = place / "out"
    # Its thread's collectives would otherwise mingle with ours.
    dcp_async_save = partial(dcp.async_save, checkpoint_id=out, process_group=dist.new_group())

    def in_background(live, lazy, until_staged=False):
        def start():
            pending = fsdp_ckpt.async_save(out, live, lazy=lazy)
            if until_staged:
                pending.wait_staged()
            return pending

        stall(start)  # which makes the pool and the plan for this state
        clear(out)
        return stall(start)

    def jobs_for(tensors):
        live = llama.trainer(tensors)
        return {
            "dcp.save": lambda: together(dcp.save, tensors, checkpoint_id=out)[0],
            "save": lambda: together(fsdp_ckpt.save, out, live)[0],
            "dcp.async_save": lambda: stall(dcp_async_save, tensors),
            "stall": partial(in_background, live, False),
            "lazy stall": partial(in_background, live, True),
            "lazy, until staged": partial(in_background, live, True, True),
        }

    baselines = {
        f"{layout} {name}": baseline
        for layout in LAYOUTS
        for name, baseline in jobs_for(state(layout, mib)).items()
    }
    results = in_turn(baselines, runs, lambda: clear(out))
    for layout in LAYOUTS if dist.get_rank() == 0 else ():
        for name in ("save", "stall", "lazy stall", "lazy, until staged"):
            stock = "dcp.save" if name == "save" else "dcp.async_save"
            show(results, f"{layout} {name}", f"{layout} {stock}")
            if layout != "FSDP":
                show(results, f"{layout} {name}", f"FSDP {name}")


def compare(place, mib=320, runs=5):
    heading(f"Replicas: {mib} MiB on {WORLD_SIZE} ranks, in {place}")
    ranks.run(WORLD_SIZE, lambda rank: measure(place, mib, runs))


if __name__ == "__main__":
    torch.set_num_threads(1)  # the ranks are forked
    ranks.SECONDS = 3600
    compare(Path(sys.argv[1]), *map(int, sys.argv[2:]))
