"""The start of a collective call, where ranks that have no channel in common yet find each other.

It is a transport for a single round, in which the library checks that all ranks make the same call
and names those that do not. Each rank leaves its message in a hello, under a key of its own. Once
all are there, rank 0 claims and answers them. Until then a rank may withdraw, to run a signal
handler: the signal may have reached another rank before this call, so that it waits for us in the
handler's save.
"""

import ctypes
import io
import json
import time
import uuid
from collections import defaultdict
from functools import partial
from typing import Any

from . import _signals
from ._comm import hold_round, new_comm
from ._errors import Error, RankTimeoutError
from ._store import Store, poll

# How long a signal handler waits for the ranks to meet, and how long ranks that make different
# calls then get to run theirs.
_HANDLER_SECONDS, _DISAGREEMENT_SECONDS = 1.0, 3.0
_AGAIN = b"again"


class Withdrawn(Exception):  # noqa: N818
    """This rank has left the rendezvous, for a signal."""


def _claim(key: str, hello: bytes, store: Any) -> bool:
    """Of rank 0 and a rank that withdraws, only one gets the hello."""
    mark = uuid.uuid4().hex.encode()
    is_ours = bool(store.compare_set(key, hello, mark) == mark)
    if is_ours:
        store.delete_key(key)
    return is_ours


def _choose_name(names: list[str]) -> str:
    return names[0] if names[0] and len(set(names)) == 1 else uuid.uuid4().hex


class Rendezvous:
    def __init__(self, store: Store, prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self._rank, self._size = store, prefix, rank, size
        self._keys = {other: f"{prefix}/{other}" for other in range(1, size)}
        self._stale: set[bytes] | None = None

    def meet(self, what: str, path: str, name: str, timeout: float) -> str:
        """Returns the name of the channel that all ranks still have, or a new one."""
        self._mine = {"call": what + path, "has_handlers": _signals.has_handlers()}
        self._start = time.monotonic()
        self._deadline = self._start + timeout * (2 if self._rank else 1)
        self._outbox: defaultdict[int, bytes] = defaultdict(bytes)
        self._inbox: dict[int, io.BytesIO] | None = None
        self._claimed: dict[int, bytes] = {}
        self._failures: list[Exception] = []
        self._store.try_again()
        comm = new_comm(self, self._rank, self._size)
        try:
            chosen = str(hold_round(comm, timeout, name, _choose_name, f"call {what}"))
        except Error:
            if self._failures:
                raise self._failures.pop() from None
            keys = self._answer(self._claimed, self._outbox)
            # We may host the store, and exit.
            poll(lambda: not any(self._store.has([key]) for key in keys), time.monotonic() + 1)
            raise
        self._answer(self._claimed, self._outbox)
        return chosen

    def transfer(self, sends: bool, peer: int, address: int, size: int, timeout: float) -> None:
        """What is sent waits in the outbox. The ranks meet at the first receive."""
        if sends:
            self._outbox[peer] += ctypes.string_at(address, size)
            return
        if self._inbox is None:
            self._inbox = {}
            try:
                self._inbox = self._attend() if self._rank else self._host()
            except Exception as failure:
                self._failures.append(failure)
        if peer not in self._inbox or len(data := self._inbox[peer].read(size)) < size:
            raise RankTimeoutError("no answer")
        ctypes.memmove(address, data, size)

    def _must_withdraw(self) -> bool:
        is_late = time.monotonic() > self._start + _HANDLER_SECONDS
        return _signals.is_interrupted() or (is_late and _signals.is_handler_due(_HANDLER_SECONDS))

    def _read(self) -> dict[int, bytes]:
        found = ((rank, self._store.peek(key, self._deadline)) for rank, key in self._keys.items())
        return {
            rank: value
            for rank, value in found
            if value and value.startswith(b"{") and value not in (self._stale or ())  # no claim
        }

    def _answer(self, hellos: dict[int, bytes], answers: dict[int, bytes]) -> list[str]:
        """A rank for which there is no answer is to say hello again."""
        keys = {rank: json.loads(hello)["reply"] for rank, hello in hellos.items()}
        for rank, key in keys.items():
            self._store.set(key, answers.get(rank, _AGAIN), self._deadline)
        return list(keys.values())

    def _await_hellos(self) -> dict[int, bytes]:
        """Those of all ranks, or at the deadline those that are there."""

        def attempt() -> dict[int, bytes]:
            have_come = self._store.has(list(self._keys.values()), self._deadline)
            if have_come and len(hellos := self._read()) == len(self._keys):
                return hellos
            if self._must_withdraw():
                raise Withdrawn
            return {}

        return poll(attempt, self._deadline) or self._read()

    def _may_yet_agree(self, hellos: dict[int, bytes]) -> bool:
        said = [self._mine, *map(json.loads, hellos.values())]
        return len({s["call"] for s in said}) > 1 and any(s["has_handlers"] for s in said)

    def _host(self) -> dict[int, io.BytesIO]:
        if self._stale is None:
            # torchrun keeps its store when it restarts the ranks, so a hello that was there before
            # we were may be from a process that has died. One that lives says hello again.
            early = self._read()
            self._answer(early, {})
            self._stale = set(early.values())
        while True:
            hellos = self._await_hellos()
            limit = min(time.monotonic() + _DISAGREEMENT_SECONDS, self._deadline)
            while time.monotonic() < limit and self._may_yet_agree(hellos):
                time.sleep(0.05)
                if self._must_withdraw():
                    raise Withdrawn
                hellos = self._await_hellos()
            self._claimed = {
                rank: hello
                for rank, hello in hellos.items()
                if self._store.call(partial(_claim, self._keys[rank], hello), self._deadline)
            }
            if self._claimed == hellos:
                return {
                    rank: io.BytesIO(bytes.fromhex(json.loads(hello)["message"]))
                    for rank, hello in hellos.items()
                }
            self._answer(self._claimed, {})

    def _attend(self) -> dict[int, io.BytesIO]:
        key, reply = self._keys[self._rank], f"{self._prefix}/{uuid.uuid4().hex}"
        hello = json.dumps({**self._mine, "reply": reply, "message": self._outbox[0].hex()})
        withdraw = partial(_claim, key, hello.encode())

        def attempt() -> bytes | None:
            answer = self._store.pop(reply, self._deadline)
            if not answer and self._must_withdraw() and self._store.call(withdraw, self._deadline):
                raise Withdrawn
            return answer

        try:
            self._store.set(key, hello.encode(), self._deadline)
            if not (answer := poll(attempt, self._deadline)):
                self._store.call(withdraw)
                return {}
        finally:
            if self._store.is_stuck():
                self._store.start(withdraw)  # in case the host goes on
        return self._attend() if answer == _AGAIN else {0: io.BytesIO(answer)}
