"""What killed saves leave is reclaimed, and a running save is left alone until it is overtaken."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fsdp_ckpt
from support import snapshot
from support.package import ENVIRONMENT

STATE = {"w": np.ones(2**20)}  # 8 MiB
NAMES = ["step-{}", "step-{}.h5", "step-{}.pt", "step-{}.safetensors"]

# Stops with its data written, until it reads a line.
SAVE = """
import sys, numpy, fsdp_ckpt
def pause(done, total):
    if done == total:
        print(flush=True)
        sys.stdin.readline()
mode = "full" if "." in sys.argv[1] else "sharded"
fsdp_ckpt.save(sys.argv[1], {"w": numpy.ones(2**20)}, mode=mode, overwrite=True, progress=pause)
"""


def start(name):
    process = subprocess.Popen(
        [sys.executable, "-c", SAVE, f"run/{name}"],
        env=ENVIRONMENT,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert process.stdout.readline() == "\n"
    time.sleep(0.02)  # for the filesystem's clock to tick
    return process


def kill(name):
    process = start(name)
    process.send_signal(signal.SIGKILL)
    process.communicate()


def save(name):
    fsdp_ckpt.save(f"run/{name}", STATE, mode="full" if "." in name else "sharded")


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_save_goes_once_a_later_one_has_committed(name):
    save(name.format(1))
    kill(name.format(2))
    before = snapshot("run")
    assert fsdp_ckpt.prune("run", 5) == []
    assert snapshot("run") == before
    save(name.format(3))
    before = snapshot("run")
    assert len(fsdp_ckpt.prune("run", 5, dry_run=True)) == 1
    assert snapshot("run") == before
    (removed,) = fsdp_ckpt.prune("run", 5)
    assert removed.condition == "incomplete"
    assert removed.bytes >= STATE["w"].nbytes
    assert sorted(os.listdir("run")) == [name.format(1), name.format(3)]


def test_a_killed_overwrite_goes_and_the_old_checkpoint_stays():
    save("step-1")
    before = snapshot("run/step-1")
    kill("step-1")
    save("step-2")
    assert fsdp_ckpt.prune("run", 2) == []
    assert snapshot("run/step-1") == before


def test_a_killed_first_save_is_no_checkpoint_but_a_lost_manifest_is_not_reclaimed():
    kill("step-1")
    assert fsdp_ckpt.latest("run") is None
    save("step-2")
    Path("run/step-2/manifest.json").unlink()
    save("step-3")
    fsdp_ckpt.prune("run", 1)
    assert sorted(os.listdir("run")) == ["step-2", "step-3"]


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("overtaken", [False, True])
def test_a_running_save_commits_whole_or_is_told_that_it_cannot(cli, name, overtaken):
    save(name.format(1))
    process = start(name.format(2))
    if overtaken:
        save(name.format(3))
    fsdp_ckpt.prune("run", 5)
    _, errors = process.communicate("\n")
    assert ("ReplacedError" in errors, process.returncode) == (overtaken, overtaken)
    assert sorted(os.listdir("run")) == [name.format(1), name.format(2 + overtaken)]
    cli("verify", fsdp_ckpt.latest("run"))


@pytest.fixture
def small_disk():
    """With room for two checkpoints."""
    Path("run").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=20m", "none", "run"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("may not mount a tmpfs")
    yield
    subprocess.run(["umount", "run"], check=True)


@pytest.mark.usefixtures("small_disk")
@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("step", [2, 3])
def test_a_save_takes_the_room_of_a_dead_one(name, step):
    save(name.format(1))
    kill(name.format(2))
    save(name.format(step))
    assert sorted(os.listdir("run")) == [name.format(1), name.format(step)]
