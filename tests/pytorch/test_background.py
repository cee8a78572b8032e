"""async_save()."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import assert_exact, build, reference, stored, train
from ranks import run
from torch.optim.optimizer import _global_optimizer_pre_hooks

import fsdp_ckpt
from support.package import ENVIRONMENT


class Gate:
    """A progress callback that holds the writer until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.reached.set()
        assert self.opened.wait(60)


def await_commit(path):
    while not Path(path, "manifest.json").exists():
        time.sleep(0.01)


@pytest.mark.parametrize("wrap", ["fsdp1", "fsdp2"])
def test_each_save_has_the_values_of_its_own_call(wrap, cli):
    def ranks(rank):
        state = {**train(build(wrap), [0]), "step": torch.tensor(1)}
        first, gate = {**reference(state), "step": torch.tensor(1)}, Gate()
        pending = fsdp_ckpt.async_save("first", state, progress=gate)
        train(state, [1])
        for slots in state["optim"].state.values():
            for key, old in slots.items():
                slots[key] = old.clone()
                old.fill_(-1)
        state["step"] = state["step"].add_(1).clone()
        second = {**reference(state), "step": torch.tensor(2)}
        assert not Path("first/manifest.json").exists()
        # With no call of ours, and though rank 1 is in a call on the store.
        store = dist.distributed_c10d._get_default_store()
        threading.Timer(0.1, gate.opened.set).start()
        if rank == 0:
            await_commit("first")
            store.set("committed", "")
        store.wait(["committed"])
        again = fsdp_ckpt.async_save("second", state)
        train(state, [2])
        assert not pending.result().plan_reused
        assert again.result().plan_reused
        return first, second

    first, second = run(2, ranks)[0]
    assert_exact(stored("first"), first)
    assert_exact(stored("second"), second)
    assert "optim.state.gain.exp_avg" in cli("diff", "first", "second", status=1).stdout


@pytest.mark.parametrize("wrap", ["fsdp1-orig", "fsdp2"])
def test_a_lazy_save_copies_buffers_at_once_and_holds_the_next_step(wrap):
    def ranks(rank):
        state = {**train(build(wrap), [0]), "seen": [1]}
        expected, gate = {**reference(state), "seen": [1]}, Gate()
        # With no room in the pool, staging lasts as long as the writing does.
        pending = fsdp_ckpt.async_save("ckpt", state, lazy=True, pool_size=1, progress=gate)
        state["seen"].append(2)
        state["model"](torch.arange(5)).sum().backward()  # which counts its calls in a buffer
        threading.Timer(0.2, gate.opened.set).start()
        threading.Thread(target=pending.result).start()  # as one that uploads it would
        state["optim"].step()
        assert gate.opened.is_set()
        pending.result()
        assert len(_global_optimizer_pre_hooks) == 1  # one for all saves
        return expected

    expected = run(2, ranks)[0]
    assert_exact(stored("ckpt"), expected)


def test_one_rank_s_failure_reaches_all_and_is_never_lost():
    def ranks(rank):
        def fail_on_rank_1(done, total):
            assert rank != 1

        state = build("fsdp2")
        with pytest.raises(fsdp_ckpt.CancelledError, match="rank 1"):
            fsdp_ckpt.async_save("a", state, progress=fail_on_rank_1).result()
        fsdp_ckpt.async_save("b", state, progress=fail_on_rank_1)
        with pytest.raises(fsdp_ckpt.CancelledError, match="saving b failed, so this save was not"):
            fsdp_ckpt.async_save("c", state)
        with pytest.raises(fsdp_ckpt.ArgumentError, match="sharded or local"):
            fsdp_ckpt.async_save("d.h5", state, mode="full")
        fsdp_ckpt.async_save("e", state)
        fsdp_ckpt.load("e", state)  # which waits for it

    run(2, ranks)
    assert [saved.path.name for saved in fsdp_ckpt.list_checkpoints(".")] == ["e"]


def test_a_failure_that_only_one_rank_retrieved_leaves_none_in_a_collective_state_dict():
    class Counter:
        def state_dict(self):
            count = torch.ones(1)
            dist.all_reduce(count, async_op=True).wait(timedelta(seconds=5))
            return {"ranks": count}

        def load_state_dict(self, state): ...

    def ranks(rank):
        state = {"counter": Counter()}
        pending = fsdp_ckpt.async_save("a", state, progress=lambda done, total: 1 / 0)
        if rank == 0:
            with pytest.raises(fsdp_ckpt.CancelledError):
                pending.result()
        with pytest.raises(fsdp_ckpt.CancelledError, match="so this save was not started"):
            fsdp_ckpt.async_save("b", state)

    run(2, ranks)


BESIDE_H5PY = """
import {}
import ssl, zstandard  # which need their own releases of libraries that we use too
import os, threading
import numpy as np, torch.utils.data

with h5py.File("other.h5", "w") as file:
    file["x"] = np.arange(9)
stop, reads = threading.Event(), []

def read_other():
    with h5py.File("other.h5") as file:
        reads.append(file["x"][8])

def keep_reading():
    while not stop.wait(0.001):
        read_other()

def save_in_worker(worker):
    fsdp_ckpt.save(f"worker-{{os.getpid()}}", {{"x": np.arange(3)}})

reader = threading.Thread(target=keep_reading, daemon=True)
reader.start()
state = {{str(index): torch.full((4,), index) for index in range(500)}}
for step in range(3):
    pending = fsdp_ckpt.async_save(f"step-{{step}}", state)
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, worker_init_fn=save_in_worker)
    assert [int(batch) for batch in loader] == [0, 1, 2, 3]
stop.set()
reader.join()
assert set(reads) == {{8}}
"""


def test_forks_and_h5py_do_not_disturb_a_save(cli):
    def trainer(order):
        Path(order).mkdir()
        command = [sys.executable, "-Wignore", "-c", BESIDE_H5PY.format(order)]
        return subprocess.run(command, cwd=order, env=ENVIRONMENT, capture_output=True, timeout=90)

    orders = ["h5py, fsdp_ckpt", "fsdp_ckpt, h5py"]
    with ThreadPoolExecutor() as pool:
        for order, result in zip(orders, pool.map(trainer, orders), strict=True):
            assert (result.returncode, result.stderr.decode()) == (0, "")
            cli("verify", f"{order}/step-2")  # which only the exit waited for
            assert stored(f"{order}/step-0")["499"].tolist() == [499] * 4
