"""Saving while training goes on."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _abi
from ._abi import lib
from ._calls import Handle, Job, Path, Progress, call, shielded
from ._errors import ArgumentError, CancelledError, Error, from_status
from ._ranks import DEFAULT_TIMEOUT, Link, Session, session, team_of
from ._report import Report, read_report, warn_about
from ._save import Compression, Mode, Request, Saving
from ._selection import Globs

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Saver(Handle):
    """Stays with the link, so that the next save finds its pool and its plan."""

    def __init__(self, link: Link, lazy: bool, pool_size: int | None) -> None:
        super().__init__(lib.fsdp_saver_free)
        self.settings = (lazy, pool_size)
        self._needs = (link.comm, link.channel)
        options = _abi.SaverOptions(flags=_abi.SAVER_LAZY * lazy, pool_size=pool_size or 0)
        call(lib.fsdp_saver_new, self.out, link.comm, ctypes.byref(options))


class Pending:
    """A save in flight. It commits by itself, and neither method needs the other ranks to call."""

    def __init__(self, ranks: Session, saving: Saving, lazy: bool) -> None:
        self._ranks: Session | None = ranks
        self._path, self._job = os.fsdecode(saving.path), saving.job
        self._memory: Saving | None = saving
        self._outcome: Report | Error = Report()
        self._was_heard = False
        # Two, so that a thread in result() does not hold up the trainer's next step.
        self._staging, self._ending = threading.RLock(), threading.RLock()
        self._owner = os.getpid()
        self._unhook: Callable[[], None] = lambda: None
        if lazy and "torch" in sys.modules:
            from ._torch import optimizers

            self._unhook = optimizers.before_every_step(self.wait_staged)
        _UNHEARD.append(self)

    def wait_staged(self) -> None:
        """Returns once parameters and optimizer state may change again."""
        if (memory := self._memory) and os.getpid() == self._owner:
            memory.state.follow_stream()
            self._stage()

    def _stage(self) -> None:
        """On a GPU, the stream that was last followed waits: the trainer's, on any thread."""
        with self._staging:
            if self._memory and self._ranks:
                call(lib.fsdp_saver_wait_staged, self._ranks.link.saver)
                self._memory = None

    def _settle(self) -> None:
        """Waits for the end of the save, and keeps its outcome for result()."""
        if os.getpid() != self._owner:
            raise ArgumentError("only the process that started a save can wait for it")
        self._stage()
        with self._ending:
            ranks = self._ranks
        if ranks:
            shielded(self._end, [])  # an interruption must not lose the outcome
            if isinstance(self._outcome, Report) and ranks.rank == 0:
                warn_about(self._outcome)

    def _end(self) -> None:
        with self._ending:
            ranks, self._ranks = self._ranks, None
            if not ranks:
                return
            self._unhook()
            handle, channel = Handle(lib.fsdp_report_free), ranks.link.channel.further
            try:
                call(lib.fsdp_saver_wait, handle.out, ranks.link.saver)
            except Error as error:
                self._outcome = error.with_traceback(None)
                error.__cause__ = next(iter(self._job.failures), None)
                if channel:
                    channel.abandon()
                return
            self._outcome = read_report(handle) if handle.is_set() else Report()
            self._hear()
            if channel:
                channel.flush(ranks.timeout)

    def _hear(self) -> None:
        self._was_heard = True
        if self in _UNHEARD:
            _UNHEARD.remove(self)

    def result(self) -> Report:
        """Returns once the checkpoint is durable, or raises the failure of any rank."""
        self._settle()
        self._hear()
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome

    def _raise_unheard(self, consequence: str) -> None:
        self._settle()
        if not self._was_heard and isinstance(self._outcome, Error):
            self._hear()
            raise from_status(
                self._outcome.status, f"saving {self._path} failed{consequence}: {self._outcome}"
            )


# Saves in flight, and failed ones whose error nobody has seen.
_UNHEARD: list[Pending] = []
os.register_at_fork(after_in_child=_UNHEARD.clear)


def wait_all_staged() -> None:
    """Before we change tensors that a lazy save of any group may have yet to copy."""
    for pending in list(_UNHEARD):
        pending.wait_staged()


@atexit.register
def _finish_before_exit() -> None:
    for pending in list(_UNHEARD):
        try:
            pending._raise_unheard("")
        except Error as error:
            print(f"fsdp_ckpt: {error}", file=sys.stderr)


def async_save(
    path: Path,
    state: Any,
    mode: Mode = "sharded",
    compress: Compression = None,
    overwrite: bool = False,
    group: "ProcessGroup | None" = None,
    timeout: float = DEFAULT_TIMEOUT,
    *,
    lazy: bool = False,
    pool_size: int | None = None,
    include: Globs = (),
    exclude: Globs = (),
    check_replicas: bool = False,
    progress: Progress | None = None,
    threads: int | None = None,
) -> Pending:
    """Collective. Starts a save(), and returns once the state is copied.

    With `lazy`, it returns before parameters and optimizer state are copied, and the next step of
    any optimizer waits for that. `pool_size` limits the bytes kept for copies.

    It first waits for the previous one. If that failed and its result() was never asked for, it
    raises that failure and starts nothing.
    """
    team = team_of(group)
    request = Request(
        path, mode, compress, overwrite, check_replicas, include, exclude, progress, threads
    )
    what = f"async_save(lazy={lazy}, pool_size={pool_size})"
    with session(team, what, timeout, goes_on=True) as ranks:
        link = ranks.link

        def prepare() -> None:
            previous, team.pending = team.pending, None
            if previous:
                previous._raise_unheard(", so this save was not started")
            if pool_size is not None and pool_size < 1:
                raise ArgumentError(f"pool_size must be at least 1 byte, not {pool_size}")
            if not link.saver or link.saver.settings != (bool(lazy), pool_size):
                link.saver = None  # two pools might not fit
                link.saver = _Saver(link, bool(lazy), pool_size)

        saving = Saving(ranks, request, state, prepare)
        pending = Pending(ranks, saving, lazy)
        try:
            ranks.run(Job(), lib.fsdp_saver_start, link.saver, *saving.arguments())
        except BaseException:
            # An interrupted start may have got as far as its thread.
            saving.job.failures.append(CancelledError())
            pending._settle()
            pending._hear()
            raise
        team.pending = pending
        if not lazy:
            pending.wait_staged()
    return pending
