"""The ranks of a collective call, and rounds that make one rank's error everyone's.

As in the C library, rank 0 waits `timeout` for the others, and they wait twice that for it. The
ranks keep a Link from call to call. A failure drops it, and the next rendezvous makes a new one on
all ranks, so a call that only some ranks made leaves nothing behind to confuse the next.
"""

import contextlib
import ctypes
import hashlib
import itertools
import json
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _signals
from ._abi import lib
from ._calls import Handle, Job, call
from ._channel import COMM_OPS, Bulk, Channel
from ._errors import ArgumentError, BusyError, CancelledError, Error
from ._rendezvous import Rendezvous
from ._store import Store
from ._verdicts import Decide, Message, absent, accept, as_message, judge

DEFAULT_TIMEOUT = 600.0
_MAX_TIMEOUT = 1e7


class Link:
    def __init__(self, name: str, store: Store | None, rank: int, size: int) -> None:
        self.name = name
        self.comm = Handle(lib.fsdp_comm_free)
        self.channel = Channel(store, f"fsdp-ckpt/{name}", rank) if store else None
        self.gloo: Bulk | None = None
        self.saver: Any = None
        self.background_saves = itertools.count()
        if self.channel:
            ops = ctypes.byref(COMM_OPS)
            call(lib.fsdp_comm_new, self.comm.out, ops, self.channel.context, rank, size)


class Team:
    """The ranks of a process group. Each lane has one call at a time."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.link: Link | None = None
        self.pending: Any = None
        self.lock = threading.Lock()
        self._store = Store(lambda: store) if size > 1 else None
        self._rendezvous = self._store and Rendezvous(self._store, prefix, rank, size)

    def meet(self, what: str, path: str, timeout: float) -> Link | None:
        """None if this rank withdrew, for a signal."""
        known = self.link.name if self.link else None
        name: str | None = known or uuid.uuid4().hex
        if self._rendezvous:
            name = self._rendezvous.meet(what, path, known, timeout)
        if name and name != known:
            self.link = Link(name, self._store, self.rank, self.size)
        return self.link if name else None


class _Alone:
    """Stands for the group of a single process."""


ALONE: Any = _Alone()
_TEAMS: weakref.WeakKeyDictionary[Any, dict[str, Team]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_TEAMS.clear)  # their calls and saves are the parent's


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


def team_of(group: Any, lane: str = "main") -> Team:
    """None is the default group if there is one, and otherwise this process alone."""
    dist = sys.modules.get("torch.distributed")
    if group is None:
        group = (
            dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else ALONE
        )
    if group is not ALONE and not (dist and isinstance(group, dist.ProcessGroup)):
        raise ArgumentError(f"group must be a process group that this rank is in, not {group!r}")
    lanes = _TEAMS.setdefault(group, {})
    if lane in lanes:
        return lanes[lane]
    if dist and group is not ALONE:
        store = dist.distributed_c10d._get_process_group_store(group)
        team = Team(store, f"fsdp-ckpt/{lane}/{_identity(dist, group)}", group.rank(), group.size())
    else:
        team = Team(None, "", 0, 1)
    return lanes.setdefault(lane, team)  # a signal handler may have made one meanwhile


class Round:
    """What this rank says, and once the round is over what rank 0 decided. Both are JSON."""

    mine: Any = None
    decision: Any = None


class Session:
    def __init__(self, team: Team, link: Link, timeout: float) -> None:
        self.rank, self.size = team.rank, team.size
        self.link, self.timeout = link, timeout

    @contextlib.contextmanager
    def together(
        self, decide: Decide = lambda said: None, since: float | None = None
    ) -> Iterator[Round]:
        """A block of local work. If it raises on any rank, it raises on all.

        The timeout counts from the end of the block, or from the time `since`.
        """
        this = Round()
        try:
            with _signals.interruptible():
                yield this
        except Exception as error:
            with contextlib.suppress(Error):
                self._round(as_message(error), decide, time.monotonic())
            raise
        this.decision = accept(self._round({"value": this.mine}, decide, since or time.monotonic()))

    def _round(self, mine: Message, decide: Decide, since: float) -> Message:
        channel = self.link.channel
        if not channel:
            return judge([mine], decide, self.timeout)
        if self.rank > 0:
            channel.send(0, json.dumps(mine).encode(), since + 2 * self.timeout)
            return _hear(channel, 0, since + 2 * self.timeout) or absent([0], 2 * self.timeout)
        heard = [_hear(channel, rank, since + self.timeout) for rank in range(1, self.size)]
        verdict = judge([mine, *heard], decide, self.timeout)
        message = json.dumps(verdict).encode()
        for rank in range(1, self.size):
            channel.send(rank, message, time.monotonic() + self.timeout)
        return verdict

    def run(self, job: Job, function: Callable[..., int], *arguments: Any) -> None:
        """A collective call of the C library."""
        _signals.raise_if_interrupted()
        with self.link.channel.explaining() if self.link.channel else contextlib.nullcontext():
            job.run(function, *arguments)

    def expect_bulk(self) -> None:
        """Tensor data is about to travel, so gives it a gloo group of our own."""
        channel = self.link.channel
        if not channel:
            return
        if not self.link.gloo:
            from ._torch import gloo

            with self.together(all, time.monotonic()) as connected:
                group = gloo.connect(channel, self.size, self.timeout)
                connected.mine = group is not None
            self.link.gloo = group if connected.decision else None
        channel.bulk, channel.is_gathering = self.link.gloo, True


def _hear(channel: Channel, rank: int, deadline: float) -> Message | None:
    message = channel.receive(rank, deadline)
    return None if message is None else dict(json.loads(message))


@contextlib.contextmanager
def _linked(team: Team, link: Link, timeout: float, goes_on: bool) -> Iterator[Session]:
    channel = link.channel
    if channel:
        channel.timeout = timeout
    try:
        yield Session(team, link, timeout)
    except BaseException as error:
        team.link = link.gloo = None
        if channel:
            channel.bulk = None  # which closes gloo's connections
            if _signals.is_interrupted() or not isinstance(error, Exception):
                channel.abort(CancelledError(f"rank {team.rank} was interrupted"))
            channel.abandon()
        raise
    if channel:
        channel.bulk, channel.is_gathering = None, False
        if not goes_on:
            channel.flush(timeout)


@contextlib.contextmanager
def session(
    team: Team, what: str, timeout: float, *, path: object = "", goes_on: bool = False
) -> Iterator[Session]:
    """One collective call, which defers signal handlers. `path` tells a handler's save from it.

    If it `goes_on` in the background, rank 0 hears from the others again before it can exit, so it
    need not wait now until they have read its last message.
    """
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    timeout = min(timeout, _MAX_TIMEOUT)
    link = None
    while not link:
        with _signals.deferred():
            if not team.lock.acquire(blocking=False):
                raise BusyError(f"cannot {what}: another call on this process group is under way")
            try:
                if team.pending:
                    team.pending._settle()
                if link := team.meet(what, str(path), timeout):
                    with _linked(team, link, timeout, goes_on) as ranks:
                        yield ranks
            finally:
                team.lock.release()
