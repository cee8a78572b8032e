"""The start of a collective call: the ranks meet, check that it is the same call, and name a link.

Each rank leaves a hello under a key of its own. Once all are there, rank 0 claims and answers them.
Until then a rank may withdraw, to run a signal handler: the signal may have reached another rank
before this call, so that it waits for us in the handler's save.
"""

import json
import time
import uuid
from functools import partial
from typing import Any

from . import _signals
from ._errors import MismatchError
from ._store import Store, poll
from ._verdicts import Message, absent, accept, judge, listed

# How long a signal handler waits for the ranks to meet, and how long ranks that make different
# calls then get to run theirs.
_HANDLER_SECONDS, _DISAGREEMENT_SECONDS = 1.0, 3.0
_AGAIN = {"again": True}


def _claim(key: str, hello: bytes, store: Any) -> bool:
    """Of rank 0 and a rank that withdraws, only one gets the hello."""
    mark = uuid.uuid4().hex.encode()
    is_ours = bool(store.compare_set(key, hello, mark) == mark)
    if is_ours:
        store.delete_key(key)
    return is_ours


def _is_hello(value: bytes | None) -> bool:
    return bool(value and value.startswith(b"{"))  # and not a claim's mark


def _choose_link(hellos: list[Any]) -> str:
    calls, links = zip(*hellos, strict=True)
    others = [rank for rank, what in enumerate(calls) if what != calls[0]]
    if others:
        raise MismatchError(
            f"rank 0 calls {calls[0]}, unlike {listed(others)}; "
            f"rank {others[0]} calls {calls[others[0]]}"
        )
    return str(links[0]) if links[0] and len(set(links)) == 1 else uuid.uuid4().hex


def _may_yet_agree(hellos: list[Message]) -> bool:
    calls = {(hello["value"][0], hello["path"]) for hello in hellos}
    return len(calls) > 1 and any(hello["has_handlers"] for hello in hellos)


class Rendezvous:
    def __init__(self, store: Store, prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self._rank = store, prefix, rank
        self._keys = [f"{prefix}/{other}" for other in range(1, size)]
        self._stale: set[bytes] | None = None
        self._start = self._deadline = 0.0

    def meet(self, what: str, path: str, link: str | None, timeout: float) -> str | None:
        """The name of the link that all ranks have, or a new one. None if this rank withdrew."""
        mine = {"value": [what, link], "path": path, "has_handlers": _signals.has_handlers()}
        timeout *= 2 if self._rank else 1
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._store.try_again()
        verdict: Message | None = _AGAIN
        while verdict == _AGAIN:
            verdict = (self._attend if self._rank else self._host)(mine, timeout)
        return accept(verdict) if verdict else None

    def _must_withdraw(self) -> bool:
        is_late = time.monotonic() > self._start + _HANDLER_SECONDS
        return _signals.is_interrupted() or (is_late and _signals.is_handler_due(_HANDLER_SECONDS))

    def _read(self) -> list[bytes | None]:
        values = (self._store.peek(key, self._deadline) for key in self._keys)
        return [v if _is_hello(v) and v not in (self._stale or ()) else None for v in values]

    def _answer(self, hellos: list[bytes | None], verdict: Message) -> list[str]:
        keys = [json.loads(hello)["reply"] for hello in hellos if hello]
        for key in keys:
            self._store.set(key, json.dumps(verdict).encode(), self._deadline)
        return keys

    def _gather(self) -> list[bytes | None] | None:
        hellos: list[bytes | None] = []

        def have_all_come() -> bool:
            hellos[:] = self._read() if self._store.has(self._keys, self._deadline) else [None]
            return None not in hellos

        if not poll(lambda: have_all_come() or self._must_withdraw(), self._deadline):
            return self._read()
        return None if None in hellos else hellos

    def _host(self, mine: Message, timeout: float) -> Message | None:
        if self._stale is None:
            # torchrun keeps its store when it restarts the ranks, so a hello that was there before
            # we were may be from a process that has died. One that lives says hello again.
            early = self._read()
            self._answer(early, _AGAIN)
            self._stale = set(filter(None, early))
        hellos = self._gather()
        patience = min(time.monotonic() + _DISAGREEMENT_SECONDS, self._deadline)
        while (
            hellos
            and time.monotonic() < patience
            and _may_yet_agree([mine, *map(json.loads, filter(None, hellos))])
        ):
            time.sleep(0.05)
            hellos = None if self._must_withdraw() else self._gather()
        if hellos is None:
            return None
        claimed = [
            hello
            if hello and self._store.call(partial(_claim, key, hello), self._deadline)
            else None
            for key, hello in zip(self._keys, hellos, strict=True)
        ]
        if claimed != hellos:
            self._answer(claimed, _AGAIN)
            return _AGAIN
        heard = [json.loads(hello) if hello else None for hello in hellos]
        verdict = judge([mine, *heard], _choose_link, timeout)
        replies = self._answer(hellos, verdict)
        if "error" in verdict:  # we may host the store, and exit
            poll(lambda: not any(self._store.has([key]) for key in replies), time.monotonic() + 1)
        return verdict

    def _attend(self, mine: Message, timeout: float) -> Message | None:
        key, reply = self._keys[self._rank - 1], f"{self._prefix}/{uuid.uuid4().hex}"
        hello = json.dumps({**mine, "reply": reply}).encode()
        withdraw = partial(_claim, key, hello)
        verdict: bytes | None = None
        has_withdrawn = False

        def is_over() -> bool:
            nonlocal verdict, has_withdrawn
            verdict = self._store.pop(reply, self._deadline)
            if not verdict and self._must_withdraw():
                has_withdrawn = self._store.call(withdraw, self._deadline)
            return bool(verdict or has_withdrawn)

        try:
            self._store.set(key, hello, self._deadline)
            if not poll(is_over, self._deadline):
                self._store.call(withdraw)
                return absent([0], timeout)
        finally:
            if self._store.is_stuck():
                self._store.start(withdraw)  # in case the host goes on
        return json.loads(verdict) if verdict else None
