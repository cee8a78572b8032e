"""What becomes of a background save when its process ends."""

import subprocess
import sys
from pathlib import Path

import pytest

import fsdp_ckpt
from support.package import ENVIRONMENT

PROGRAM = """
import atexit, ctypes, multiprocessing, sys, threading, time

def later_handler():
    print("exit handler")
    if ENDING == "handler":
        start()

def start():
    def progress(done, total):
        time.sleep(0.1)
        assert not FAILS

    return fsdp_ckpt.async_save("ckpt", {"w": np.arange(1 << 18)}, progress=progress)

def train():
    print("buffered")
    if ENDING == "thread":
        threading.Timer(0.2, start).start()
    elif ENDING == "retrieved":
        try:
            start().result()
        except fsdp_ckpt.CancelledError:
            pass
    elif ENDING != "handler":
        start()
    if ENDING == "exit":
        sys.exit(0)

METHOD, ENDING, FAILS = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
if __name__ == "__main__":
    atexit.register(later_handler)
import numpy as np, fsdp_ckpt

if __name__ == "__main__" and METHOD == "main":
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"buffered in C", ctypes.c_void_p(libc.fopen(b"log", b"w")))
    train()
elif __name__ == "__main__":
    worker = multiprocessing.get_context(METHOD).Process(target=train)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    ("method", "ending"),
    [
        *(("main", ending) for ending in ("return", "exit", "thread", "handler", "retrieved")),
        *(("fork", ending) for ending in ("return", "exit", "thread", "retrieved")),
        ("forkserver", "return"),
        ("spawn", "return"),
    ],
)
def test_a_save_commits_before_the_exit_or_shows_in_its_status(method, ending, fails):
    Path("program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", method, ending, str(fails)]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
    is_unretrieved = fails and ending != "retrieved"
    assert result.returncode == is_unretrieved, result.stderr
    assert result.stderr.count("saving ckpt failed") == is_unretrieved
    assert result.stdout == "buffered\nexit handler\n"
    assert method != "main" or Path("log").read_text() == "buffered in C"
    assert Path("ckpt/manifest.json").exists() != fails
    assert fails or fsdp_ckpt.open("ckpt")["w"][-1] == (1 << 18) - 1
