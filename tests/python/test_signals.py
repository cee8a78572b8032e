"""Ctrl-C and signal handlers during a call, in one process."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fsdp_ckpt

SIZE = 1 << 18


@pytest.fixture(autouse=True)
def handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def values(path):
    with fsdp_ckpt.open(path) as checkpoint:
        return np.unique(checkpoint["w"][...]).tolist()


def signalled_at(event, number, call):
    """Makes the call with a signal at that call or return of a function. False if it has fewer."""
    left = event

    def count(frame, kind, argument):
        nonlocal left
        if kind in ("call", "c_return") and (left := left - 1) == -1:
            sys.setprofile(None)
            signal.raise_signal(number)

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return left < 0


CALLS = {
    "save": lambda state: fsdp_ckpt.save("ckpt", state, overwrite=True),
    "async": lambda state: fsdp_ckpt.async_save("ckpt", state, overwrite=True).result(),
    "lazy": lambda state: fsdp_ckpt.async_save("ckpt", state, overwrite=True, lazy=True).result(),
    "load": lambda state: fsdp_ckpt.load("ckpt", state),
    "state_dict": fsdp_ckpt.state_dict,
}


@pytest.mark.parametrize("call", CALLS)
def test_after_ctrl_c_at_any_point_the_tensors_are_the_caller_s(call, monkeypatch):
    state, ignored = {"w": np.zeros(SIZE)}, []
    monkeypatch.setattr(sys, "unraisablehook", lambda what: ignored.append(str(what.err_msg)))
    fsdp_ckpt.save("ckpt", state)
    for event in range(0, 10**6, 29):
        try:
            if not signalled_at(event, signal.SIGINT, lambda: CALLS[call](state)):
                break
            assert ignored  # Python drops an exception in a finalizer
        except KeyboardInterrupt:
            pass
        state["w"][:] = 1
        assert "ctypes" not in "".join(ignored)
        ignored.clear()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        fsdp_ckpt.state_dict({})  # which waits for a save in flight
        assert (values("ckpt"), state["w"].min()) == ([0], 1)
        state["w"][:] = 0
    assert event > 100


def test_ctrl_c_ends_the_caller_s_own_code_at_once():
    class Slow:
        def state_dict(self):
            signal.raise_signal(signal.SIGINT)
            pytest.fail("it went on")

        def load_state_dict(self, state): ...

    with pytest.raises(KeyboardInterrupt):
        fsdp_ckpt.save("ckpt", {"slow": Slow()})
    assert os.listdir() == []


@pytest.mark.filterwarnings("ignore:.*Exception ignored (in|while)")  # an exit in a finalizer
@pytest.mark.parametrize("inner", ["save", "async_save"])
@pytest.mark.parametrize("outer", ["save", "async", "lazy", "state_dict"])
def test_a_handler_may_save_and_exit_at_any_point_of_a_call(outer, inner):
    def save_and_exit(number, frame):
        getattr(fsdp_ckpt, inner)("preempted", state, overwrite=True)
        sys.exit(0)

    state = {"w": np.zeros(SIZE)}
    signal.signal(signal.SIGUSR1, save_and_exit)
    for event in range(0, 10**6, 97):
        state["w"][:] = event
        try:
            if not signalled_at(event, signal.SIGUSR1, lambda: CALLS[outer](state)):
                break
        except SystemExit:
            pass
        fsdp_ckpt.state_dict({})  # which waits for a save in flight
        assert values("preempted") == [event]
    assert event > 100


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_a_handler_runs_once_the_call_has_ended(number):
    def progress(done, total):
        os.kill(os.getpid(), number)
        time.sleep(0.01)

    def handler(number, frame):
        seen.append((Path("ckpt/manifest.json").exists(), state["w"].min()))

    seen, state = [], {"w": np.ones(SIZE)}
    signal.signal(number, handler)
    fsdp_ckpt.save("ckpt", state, progress=progress)
    state["w"][:] = 0
    fsdp_ckpt.load("ckpt", state, progress=progress)
    assert seen == [(True, 1), (True, 1)]
    assert signal.getsignal(number) is handler
