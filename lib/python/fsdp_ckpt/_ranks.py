"""The ranks of a collective call: a roll call, and rounds that make one rank's error everyone's.

As in the C library, rank 0 waits `timeout` for the others, and they wait twice that for it. The
ranks keep a Link from call to call. A failure drops it, and the next roll call makes a new one on
all ranks, so a call that only some ranks made leaves nothing behind to confuse the next.
"""

import contextlib
import ctypes
import json
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ._abi import lib
from ._calls import Handle, Job, call
from ._channel import COMM_OPS, Bulk, Channel, poll, pop
from ._errors import (
    ArgumentError,
    BusyError,
    CommError,
    Error,
    MismatchError,
    RankTimeoutError,
    from_status,
)

DEFAULT_TIMEOUT = 600.0
_MAX_TIMEOUT = 1e7
_RANKS_IN_A_MESSAGE = 16
_AGAIN = {"again": True}

Decide = Callable[[list[Any]], Any]


def _listed(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:_RANKS_IN_A_MESSAGE]))
    return f"rank{'s' * (len(ranks) > 1)} {shown}{', ...' * (len(ranks) > _RANKS_IN_A_MESSAGE)}"


def _absent(ranks: list[int], timeout: float) -> RankTimeoutError:
    return RankTimeoutError(
        f"{_listed(ranks)} did not answer within {timeout:g} s; every rank must make the call"
    )


def _as_message(error: Exception) -> dict[str, Any]:
    if isinstance(error, Error):
        return {"error": [error.status, str(error)]}
    return {"error": [Error.status, f"{type(error).__name__}: {error}"]}


def _judge(heard: list[dict[str, Any] | None], decide: Decide, timeout: float) -> dict[str, Any]:
    """Rank 0's verdict on what each rank said, or None for one that said nothing."""
    messages = [message or {} for message in heard]
    first = next((message["error"] for message in messages if "error" in message), None)
    if first:
        failed = [rank for rank, message in enumerate(messages) if message.get("error") == first]
        where = f"{_listed(failed)}: " if len(failed) < len(heard) else ""
        return {"error": [first[0], where + first[1]]}
    if None in heard:
        return _as_message(_absent([r for r, said in enumerate(heard) if said is None], timeout))
    try:
        return {"value": decide([message["value"] for message in messages])}
    except Exception as error:
        return _as_message(error)


def _accept(verdict: dict[str, Any]) -> Any:
    if "error" in verdict:
        raise from_status(*verdict["error"])
    return verdict["value"]


class Link:
    def __init__(self, name: str, store: Any, rank: int, size: int) -> None:
        self.name = name
        self.channel = Channel(store, f"fsdp-ckpt/{name}", rank)
        self.comm = Handle(lib.fsdp_comm_free)
        self.gloo: Bulk | None = None
        self.saver: Any = None
        if size > 1:
            ops = ctypes.byref(COMM_OPS)
            call(lib.fsdp_comm_new, self.comm.out, ops, self.channel.context, rank, size)


class Team:
    """The ranks of a process group. Each lane has one call at a time."""

    def __init__(self, store: Any, rank: int, size: int, lane: str) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.link: Link | None = None
        self.pending: Any = None
        self.lock = threading.Lock()
        self._prefix = f"fsdp-ckpt/{lane}"
        self._doubted: dict[str, bytes] | None = None

    def roll_call(self, what: str, timeout: float) -> Link:
        mine = {"value": [what, self.link and self.link.name]}
        name = _accept(self._host(mine, timeout) if self.rank == 0 else self._attend(mine, timeout))
        if not self.link or self.link.name != name:
            self.link = Link(name, self.store, self.rank, self.size)
        return self.link

    def _host(self, mine: dict[str, Any], timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout
        heard: list[dict[str, Any] | None] = [mine]
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self.size)]
        if self._doubted is None:
            self._doubted = self._ask_again(keys)
        heard += [self._take(key, deadline, self._doubted.get(key)) for key in keys]
        if None not in heard:
            self._doubted.clear()
        verdict = _judge(heard, _choose_link, timeout)
        replies = [hello["reply"] for hello in heard[1:] if hello]
        for key in replies:
            self.store.set(key, json.dumps(verdict))
        if "error" in verdict:  # we may host the store, and exit
            poll(lambda: not any(self.store.check([key]) for key in replies), time.monotonic() + 1)
        return verdict

    def _ask_again(self, keys: list[str]) -> dict[str, bytes]:
        """torchrun keeps its store when it restarts the ranks, so a hello that was there before we
        were may be from a process that has died. One that lives says hello again."""
        doubted = {key: self.store.get(key) for key in keys if self.store.check([key])}
        for hello in doubted.values():
            self.store.set(json.loads(hello)["reply"], json.dumps(_AGAIN))
        return doubted

    def _attend(self, mine: dict[str, Any], timeout: float) -> dict[str, Any]:
        hello, reply = f"{self._prefix}/{self.rank}", f"{self._prefix}/{uuid.uuid4().hex}"
        verdict = None
        self.store.set(hello, json.dumps({**mine, "reply": reply}))
        try:
            verdict = self._take(reply, time.monotonic() + 2 * timeout)
        finally:
            if not verdict:
                self.store.delete_key(hello)
        if verdict == _AGAIN:
            return self._attend(mine, timeout)
        return verdict or _as_message(_absent([0], 2 * timeout))

    def _take(self, key: str, deadline: float, old: bytes | None = None) -> dict[str, Any] | None:
        def is_new() -> bool:
            return bool(self.store.check([key]) and (not old or self.store.get(key) != old))

        return dict(json.loads(pop(self.store, key))) if poll(is_new, deadline) else None


def _choose_link(hellos: list[Any]) -> str:
    calls, links = zip(*hellos, strict=True)
    others = [rank for rank, what in enumerate(calls) if what != calls[0]]
    if others:
        raise MismatchError(
            f"rank 0 calls {calls[0]}, unlike {_listed(others)}; "
            f"rank {others[0]} calls {calls[others[0]]}"
        )
    return str(links[0]) if links[0] and len(set(links)) == 1 else uuid.uuid4().hex


class _Alone:
    """Stands for the group of a single process."""


ALONE: Any = _Alone()
_TEAMS: weakref.WeakKeyDictionary[Any, dict[str, Team]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_TEAMS.clear)  # their calls and saves are the parent's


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
    if lane not in lanes:
        if dist and group is not ALONE:
            store = dist.distributed_c10d._get_process_group_store(group)
            lanes[lane] = Team(store, group.rank(), group.size(), lane)
        else:
            lanes[lane] = Team(None, 0, 1, lane)
    return lanes[lane]


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CommError(f"lost touch with torch.distributed's store: {error}") from error


class Round:
    """What this rank says, and once the round is over what rank 0 decided. Both are JSON."""

    mine: Any = None
    decision: Any = None


class Session:
    def __init__(self, team: Team, link: Link, timeout: float) -> None:
        self.rank, self.size = team.rank, team.size
        self.link, self.timeout = link, timeout

    @contextlib.contextmanager
    def together(self, decide: Decide = lambda said: None) -> Iterator[Round]:
        """A block of local work. If it raises on any rank, it raises on all."""
        this = Round()
        try:
            yield this
        except Exception as error:
            with contextlib.suppress(Error):
                self._round(_as_message(error), decide)
            raise
        this.decision = _accept(self._round({"value": this.mine}, decide))

    def _round(self, mine: dict[str, Any], decide: Decide) -> dict[str, Any]:
        channel = self.link.channel
        with _store_errors():
            if self.rank > 0:
                channel.send(0, json.dumps(mine).encode(), 2 * self.timeout)
                return self._hear(0, 2 * self.timeout) or _as_message(
                    _absent([0], 2 * self.timeout)
                )
            deadline = time.monotonic() + self.timeout
            heard = [self._hear(rank, deadline - time.monotonic()) for rank in range(1, self.size)]
            verdict = _judge([mine, *heard], decide, self.timeout)
            message = json.dumps(verdict).encode()
            for rank in range(1, self.size):
                channel.send(rank, message, self.timeout)
            return verdict

    def _hear(self, rank: int, timeout: float) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self.link.channel.receive(rank, timeout)))
        except RankTimeoutError:
            return None

    def run(self, job: Job, function: Callable[..., int], *arguments: Any) -> None:
        """A collective call of the C library."""
        self.link.channel.interruptions = job.failures
        try:
            job.run(function, *arguments)
        finally:
            self.link.channel.interruptions = []

    def expect_bulk(self) -> None:
        """Tensor data is about to travel, so gives it a gloo group of our own."""
        if self.size > 1 and not self.link.gloo:
            from ._torch import gloo

            with self.together(all) as connected:
                group = gloo.connect(self.link.channel, self.size, self.timeout)
                connected.mine = group is not None
            self.link.gloo = group if connected.decision else None
        self.link.channel.bulk = self.link.gloo


@contextlib.contextmanager
def session(team: Team, what: str, timeout: float, *, goes_on: bool = False) -> Iterator[Session]:
    """One collective call. If it `goes_on` in the background, rank 0 hears from the others again
    before it can exit, so it need not wait now until they have read its last message."""
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    timeout = min(timeout, _MAX_TIMEOUT)
    if not team.lock.acquire(blocking=False):
        raise BusyError(f"cannot {what}: another call on this process group is under way")
    try:
        if team.pending:
            team.pending._settle()
        with _store_errors():
            link = team.roll_call(what, timeout)
        try:
            yield Session(team, link, timeout)
        except BaseException:
            team.link = None
            link.channel.abandon()
            raise
        link.channel.bulk = None
        if not goes_on:
            link.channel.flush(timeout)
    finally:
        team.lock.release()
