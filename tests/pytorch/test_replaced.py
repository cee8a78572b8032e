"""Another job replaces a checkpoint during a load. It gives one save whole, or else an error."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run

import fsdp_ckpt
from fsdp_ckpt._channel import Channel

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OLD, NEW, UNLOADED = 1, 2, 0
SIZE = 5 << 16  # over one window
FORMATS = ["native", "native.h5", "torch.pt", "dcp", "ranks", "one.safetensors", "hf"]
HAS_NO_VALUES = ("one.safetensors", "hf")
# Where files are usually overwritten in place, that is tried too.
EACH_WAY = pytest.mark.parametrize(
    ("name", "in_place"),
    [(name, False) for name in FORMATS] + [("torch.pt", True), ("dcp", True), ("hf", True)],
    indirect=["name"],
)


def state_of(save, name):
    """Every save ends in the same bytes, as one with a frozen last layer does."""
    state = {key: torch.full((SIZE,), float(save)) for key in "ab"} | {"z": torch.ones(1024)}
    return state if name in HAS_NO_VALUES else state | {"step": save}


def write(save, name):
    path, state = Path(f"{save}") / name, state_of(save, name)
    path.parent.mkdir(exist_ok=True)
    if name == "torch.pt":
        torch.save(state, path)
    elif name == "dcp":
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, single_file_per_rank=False))
    elif name == "ranks":
        path.mkdir()
        for rank in range(2):
            torch.save(state, path / f"rank_{rank}.pt")
    elif name == "hf":
        path.mkdir()
        files = {key: f"model-0000{at + 1}-of-00003.safetensors" for at, key in enumerate(state)}
        for key, file in files.items():
            fsdp_ckpt.save(path / file, {key: state[key]}, "full")
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        fsdp_ckpt.save(path, state, "sharded" if name == "native" else "full")


def put(save, name, in_place=False):
    """Each file is renamed over the old one, or overwrites it as torch.save and DCP do."""
    source = Path(f"{save}") / name
    if source.is_dir():
        os.makedirs(name, exist_ok=True)
    files = sorted(source.iterdir(), reverse=True) if source.is_dir() else [source]
    for file in files:
        target = file.relative_to(f"{save}")
        shutil.copyfile(file, target if in_place else "next")
        if not in_place:
            os.replace("next", target)
    for file in Path(name).iterdir() if source.is_dir() else ():
        if not (source / file.name).exists():
            file.unlink()


@pytest.fixture
def name(request):
    for save in (OLD, NEW):
        write(save, request.param)
    return request.param


def loaded(name, load):
    """The saves that this rank's state then has anything of; None after an error."""
    state = state_of(UNLOADED, name)
    try:
        load(state)
    except (fsdp_ckpt.Error, dcp.CheckpointException):
        return None
    saves = {*state["a"].unique().tolist(), *state["b"].unique().tolist()}
    return saves | {state["step"]} if "step" in state else saves


class Replacing:
    """A load asks for its state_dict() after the open, and before it reads any tensor."""

    def __init__(self, replace):
        self.replace = replace

    def state_dict(self):
        self.replace()
        return {}

    def load_state_dict(self, state):
        pass


def in_the_middle(replace):
    """A progress callback. It pauses, so that the next call comes after one window."""
    done_then = []

    def progress(done, total):
        if done == 0:
            time.sleep(0.15)
        elif not done_then:
            assert done < total
            done_then.append(done)
            replace()

    return progress


@EACH_WAY
def test_one_process_gets_the_save_that_it_opened(name, in_place):
    def replace():
        put(NEW, name, in_place)

    def after_the_open(state):
        state["hook"] = Replacing(replace)
        fsdp_ckpt.load(name, state)

    def while_reading(state):
        fsdp_ckpt.load(name, state, progress=in_the_middle(replace), threads=1)

    def after_open_and_by_name(state):
        with fsdp_ckpt.open(name) as checkpoint:
            replace()
            for key in state:
                value = checkpoint[key]
                state[key] = value if key == "step" else value.to_torch()

    for load in (after_the_open, while_reading, after_open_and_by_name):
        put(OLD, name)
        assert loaded(name, load) in (None, {OLD}), load.__name__
        assert loaded(name, lambda state: fsdp_ckpt.load(name, state)) == {NEW}


@EACH_WAY
def test_ranks_get_one_save_after_whichever_message_it_is_replaced(name, in_place):
    def work(rank):
        receive, outcomes = Channel._receive, []
        for point in itertools.count():
            count = itertools.count()

            def replacing(*arguments, point=point, count=count):
                message = receive(*arguments)
                if rank == 1 and next(count) == point:
                    put(NEW, name, in_place)
                return message

            if rank == 1:
                put(OLD, name)
            dist.barrier()
            Channel._receive = replacing
            outcomes.append(loaded(name, lambda state: fsdp_ckpt.load(name, state)))
            is_past_the_last = [next(count) <= point]
            dist.broadcast_object_list(is_past_the_last, src=1)
            if is_past_the_last[0]:
                return outcomes

    first, second = run(2, work)
    assert first == second
    assert all(outcome in (None, {OLD}, {NEW}) for outcome in first), first
    assert len(first) > 8
    assert first[-1] == {OLD}


@EACH_WAY
def test_the_dcp_reader_s_ranks_get_one_save(name, in_place):
    def work(rank):
        def replace():
            dist.barrier()
            if rank == 0:
                put(NEW, name, in_place)
            dist.barrier()

        def between_opens(early):
            class Reader(fsdp_ckpt.dcp.Reader):
                def read_metadata(self):
                    if rank != early:
                        replace()
                    metadata = super().read_metadata()
                    if rank == early:
                        replace()
                    return metadata

            return {"storage_reader": Reader(name)}

        class BeforeReading(fsdp_ckpt.dcp.Reader):
            def read_data(self, *arguments):
                replace()
                return super().read_data(*arguments)

        class AfterOneTensor(dcp.DefaultLoadPlanner):
            def commit_tensor(self, item, tensor):
                if item.dest_index.fqn == "a" and rank == 0:
                    put(NEW, name, in_place)

        outcomes = []
        for options in (
            between_opens(0),
            between_opens(1),
            {"storage_reader": BeforeReading(name)},
            {"storage_reader": fsdp_ckpt.dcp.Reader(name), "planner": AfterOneTensor()},
            {"storage_reader": fsdp_ckpt.dcp.Reader(name)},
        ):
            dist.barrier()
            if rank == 0:
                put(OLD, name)
            dist.barrier()
            outcomes.append(loaded(name, lambda state, how=options: dcp.load(state, **how)))
        return outcomes

    first, second = run(2, work)
    assert first == second
    assert first[:3] == [None] * 3
    assert first[3] in (None, {OLD})
    assert first[4] == {OLD}
