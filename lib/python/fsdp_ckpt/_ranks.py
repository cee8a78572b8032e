"""The ranks of a collective call, and blocks of work in which one rank's error is everyone's.

A process group keeps its Ranks, with their channel, from call to call. A failure drops them, and
the next rendezvous makes new ones on all ranks. So a call that only some ranks made leaves nothing
behind to confuse the next.
"""

import contextlib
import hashlib
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _signals
from ._calls import Job
from ._channel import Channel
from ._comm import Decide, hold_round, new_comm
from ._errors import ArgumentError, BusyError, Error
from ._rendezvous import Rendezvous, Withdrawn
from ._store import Store

DEFAULT_TIMEOUT = 600.0
_MAX_TIMEOUT = 1e7


class Round:
    """What this rank says, and once the round is over what rank 0 decided. Both are JSON."""

    mine: Any = None
    decision: Any = None


class Ranks:
    """The ranks of a process group, connected. `timeout` is that of the present call."""

    def __init__(self, name: str, store: Store | None, rank: int, size: int) -> None:
        self.name, self.rank, self.size, self.timeout = name, rank, size, DEFAULT_TIMEOUT
        self.channel = Channel(store, f"fsdp-ckpt/{name}", rank) if store else None
        self.comm = new_comm(self.channel, rank, size)
        self.saver: Any = None
        self.background_saves = itertools.count()

    @contextlib.contextmanager
    def in_call(self, goes_on: bool) -> Iterator[None]:
        if not self.channel:
            yield
            return
        with self.channel.in_use(self.timeout, goes_on=goes_on):
            try:
                yield
            except BaseException as error:
                if _signals.is_interrupted() or not isinstance(error, Exception):
                    self.channel.interrupt()
                raise

    @contextlib.contextmanager
    def together(self, decide: Decide = lambda said: None) -> Iterator[Round]:
        """A block of local work. If it raises on any rank, it raises on all.

        The timeout counts from the end of the block.
        """
        this = Round()
        try:
            with _signals.interruptible():
                yield this
        except Exception as error:
            with contextlib.suppress(Error):
                hold_round(self.comm, self.timeout, error, decide)
            raise
        this.decision = hold_round(self.comm, self.timeout, this.mine, decide)

    def run(self, job: Job, function: Callable[..., int], *arguments: Any) -> None:
        """A collective call of the C library."""
        _signals.raise_if_interrupted()
        job.run(function, *arguments)

    def expect_bulk(self) -> None:
        """Tensor data is about to travel, so gives it a gloo group of our own."""
        if self.channel and not self.channel.gloo:
            from ._torch import gloo

            timeout, deadline = self.timeout, time.monotonic() + self.timeout
            try:
                with self.together(all) as connected:
                    group = gloo.connect(self.channel, self.size, timeout)
                    connected.mine = group is not None
                    self.timeout = max(round(deadline - time.monotonic(), 2), timeout / 2)
            finally:
                self.timeout = timeout
            self.channel.gloo = group if connected.decision else None
        if self.channel:
            self.channel.is_gathering = True


class Group:
    """What we keep for a process group. It has one call at a time."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.ranks: Ranks | None = None
        self.pending: Any = None
        self.lock = threading.Lock()
        self._store = Store(lambda: store) if size > 1 else None
        self._rendezvous = self._store and Rendezvous(self._store, prefix, rank, size)

    def meet(self, what: str, path: str, timeout: float) -> Ranks | None:
        """None if this rank withdrew, for a signal."""
        name = known = self.ranks.name if self.ranks else ""
        if self._rendezvous:
            try:
                name = self._rendezvous.meet(what, path, known, timeout)
            except Withdrawn:
                return None
        if not self.ranks or name != known:
            self.ranks = Ranks(name, self._store, self.rank, self.size)
        self.ranks.timeout = timeout
        return self.ranks


class _Alone:
    """Stands for the group of a single process."""


ALONE: Any = _Alone()
_GROUPS: weakref.WeakKeyDictionary[Any, dict[str, Group]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_GROUPS.clear)  # their calls and saves are the parent's


def _identity(dist: Any, group: Any) -> str:
    """Torch prefixes a group's keys with its name, which the groups of one split have in common.
    A name that was made from the ranks can even be given again while its first group lives."""
    ranks, names = dist.get_process_group_ranks(group), dist.distributed_c10d._world.pg_names
    twins = [
        other
        for other, name in list(names.items())
        if name == names[group] and dist.get_process_group_ranks(other) == ranks
    ]
    return hashlib.sha256(repr((ranks, twins.index(group))).encode()).hexdigest()[:16]


def group_of(group: Any, tag: str = "main") -> Group:
    """None is the default group if there is one, and otherwise this process alone. Calls with
    different tags do not meet, and may run at once."""
    dist = sys.modules.get("torch.distributed")
    if group is None:
        group = (
            dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else ALONE
        )
    if group is not ALONE and not (dist and isinstance(group, dist.ProcessGroup)):
        raise ArgumentError(f"group must be a process group that this rank is in, not {group!r}")
    by_tag = _GROUPS.setdefault(group, {})
    if tag in by_tag:
        return by_tag[tag]
    if dist and group is not ALONE:
        store = dist.distributed_c10d._get_process_group_store(group)
        ours = Group(store, f"fsdp-ckpt/{tag}/{_identity(dist, group)}", group.rank(), group.size())
    else:
        ours = Group(None, "", 0, 1)
    return by_tag.setdefault(tag, ours)  # a signal handler may have made one meanwhile


@contextlib.contextmanager
def collective(
    group: Group, what: str, timeout: float, *, path: object = "", goes_on: bool = False
) -> Iterator[Ranks]:
    """One collective call, which defers signal handlers. `path` tells a handler's save from it."""
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    timeout = min(timeout, _MAX_TIMEOUT)
    ranks = None
    while not ranks:
        with _signals.deferred():
            if not group.lock.acquire(blocking=False):
                raise BusyError(f"cannot {what}: another call on this process group is under way")
            try:
                if group.pending:
                    group.pending._wait()
                if ranks := group.meet(what, str(path), timeout):
                    group.ranks = None  # unless the call succeeds
                    with ranks.in_call(goes_on):
                        yield ranks
                    group.ranks = ranks
            finally:
                group.lock.release()
