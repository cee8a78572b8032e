"""A last task for the process, whose failure shows in its exit status."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import NoReturn

from . import _signals

Task = Callable[[], bool]


def _run_before_exit(task: Task) -> None:
    """Python ignores what an exit handler raises, and os._exit() would skip the other handlers.
    So libc is to call exit(1) once Python has ended, which runs libc's remaining handlers too."""
    with _signals.deferred():
        if not task():
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


def _run_before_os_exit(task: Task) -> None:
    os_exit = os._exit

    def exit_after_task(status: int) -> NoReturn:
        with _signals.deferred():
            has_succeeded = False
            try:
                has_succeeded = task()
            finally:
                os_exit(status or int(not has_succeeded))

    os._exit = exit_after_task


@cache
def _register_in_worker(task: Task, process: int) -> None:
    """A worker that multiprocessing forked runs no exit handlers. It runs finalizers, joins its
    threads, and calls os._exit() with a status that neither can change."""
    util = sys.modules["multiprocessing.util"]
    if util.is_exiting():
        _run_before_os_exit(task)
    else:
        util.Finalize(None, _run_before_os_exit, (task,), exitpriority=0)


class LastTask:
    """Runs `task` when the process exits, which then has the status 1 if it returns False."""

    def __init__(self, task: Task) -> None:
        self._task = task
        atexit.register(_run_before_exit, task)

    def renew(self) -> None:
        """For when the task has new work: this may be a worker, or a later exit handler."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            _register_in_worker(self._task, os.getpid())
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():
            _run_before_exit(self._task)
