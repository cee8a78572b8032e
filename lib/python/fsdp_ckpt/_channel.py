"""The transport: ordered messages between ranks, through torch.distributed's key-value store.

The store needs no GPU and no collective, can say who has not arrived, and survives a timeout. We
poll it, since a blocking wait would hold its connection against the trainer's other threads.
"""

import contextlib
import ctypes
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from . import _signals
from ._errors import CancelledError, CommError, Error, RankTimeoutError, from_status
from ._store import FROZEN, Store, T, poll

_CHUNK = 4 << 20  # the store refuses a value of 8 MiB
_LARGE = 64 << 10
_UNREAD = 4  # large messages in the store, from one rank to another
_SHORT_WAIT_SECONDS = 0.01  # in which most messages come, with no switch of threads for each poll
_LONG_WAIT_SECONDS = 0.25


class Channel:
    """The sender sets a numbered key, and the receiver deletes it."""

    def __init__(self, store: Store, prefix: str, rank: int) -> None:
        self.store, self.prefix, self.rank = store, prefix, rank
        self.timeout = 0.0
        self.gloo: Any = None  # carries the large messages of a gather
        self.is_gathering = False
        self.background: Channel | None = None
        self._cause: Error | None = None
        self.opened = itertools.count()
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"{self.prefix}/{sender}>{receiver}/{number}"

    def abort(self, cause: Error) -> None:
        """Ends every rank's waits on this channel, for good. The first cause is the one given."""
        if self.background:
            self.background.abort(cause)
        key, value = f"{self.prefix}/aborted", json.dumps([cause.status, str(cause)])
        with contextlib.suppress(Error):
            first = self.store.call(lambda store: store.compare_set(key, "", value))
            self._cause = from_status(*json.loads(first))

    def interrupt(self) -> Error:
        """Tells the other ranks of Ctrl-C here."""
        self.abort(cause := CancelledError(f"rank {self.rank} was interrupted"))
        return cause

    def _read_cause(self, deadline: float = 0) -> Error | None:
        if not self._cause and (cause := self.store.peek(f"{self.prefix}/aborted", deadline)):
            self._cause = from_status(*json.loads(cause))
        return self._cause

    def wait_until(self, get: Callable[[], T], deadline: float) -> T | None:
        """Like poll(), but it raises at Ctrl-C, or once a rank has aborted."""
        start = time.monotonic()

        def attempt() -> T:
            is_long = time.monotonic() > start + _LONG_WAIT_SECONDS
            cause = self._cause or (self._read_cause(deadline) if is_long else None)
            value = get()  # which may have come before the abort
            if not value and _signals.is_interrupted():
                raise self.interrupt()
            if not value and cause:
                raise cause
            return value

        return poll(attempt, deadline)

    def _is_read(self, peer: int, number: int, deadline: float) -> bool:
        return not self.store.has([self._key(self.rank, peer, number)], deadline)

    def _send(self, peer: int, data: bytes, deadline: float) -> None:
        number = self._sent[peer]
        if len(data) >= _LARGE and number >= _UNREAD:  # or a gather would pile up in the store
            if not self.wait_until(
                lambda: self._is_read(peer, number - _UNREAD, deadline), deadline
            ):
                raise RankTimeoutError("no answer")
        self.store.set(self._key(self.rank, peer, number), data, deadline)
        self._sent[peer] += 1

    def _pop(self, peer: int, deadline: float = 0, wait: float = 0) -> bytes | None:
        data = self.store.pop(self._key(peer, self.rank, self._received[peer]), deadline, wait)
        self._received[peer] += data is not None
        return data

    def _receive(self, peer: int, size: int, deadline: float) -> bytes:
        data = self._pop(peer, deadline, _SHORT_WAIT_SECONDS)
        data = data or self.wait_until(lambda: self._pop(peer, deadline), deadline)
        if data is None:
            raise RankTimeoutError("no answer")
        if len(data) != size:
            raise CommError("its messages are out of step with ours")
        return data

    def transfer(self, sends: bool, peer: int, address: int, size: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            if self.gloo and self.is_gathering and size >= _LARGE:
                if self._cause:
                    raise self._cause
                self.gloo.transfer(sends, peer, address, size, timeout)
                return
            for at in range(address, address + size, _CHUNK):
                count = min(_CHUNK, address + size - at)
                if sends:
                    self._send(peer, ctypes.string_at(at, count), deadline)
                else:
                    ctypes.memmove(at, self._receive(peer, count, deadline), count)
        except RankTimeoutError:
            if self.is_gathering:  # or ranks would wait for that one in turn, and for each other
                self.abort(RankTimeoutError(f"rank {peer} did not answer within {timeout:.3g} s"))
            raise

    def open_channel(self) -> "Channel":
        """For a saver's thread. It lives until the next is opened."""
        prefix = f"{self.prefix}/{next(self.opened)}"
        self.background = Channel(self.store.connect_again(self.timeout), prefix, self.rank)
        return self.background

    def _flush(self, timeout: float) -> None:
        """Rank 0 may host the store and be about to exit, so it waits until all has been read."""
        deadline = time.monotonic() + timeout
        with contextlib.suppress(Error):
            for peer, count in self._sent.items() if self.rank == 0 else ():
                poll(partial(self._is_read, peer, count - 1, deadline), deadline)

    def _abandon(self) -> None:
        """After a failure, deletes the messages that this rank will never read."""
        self.gloo = None  # which closes its connections
        self._flush(1)
        with contextlib.suppress(Error):
            for peer in {*self._sent, *self._received}:
                while self._pop(peer):
                    pass

    @contextlib.contextmanager
    def in_use(self, timeout: float, *, goes_on: bool = False) -> Iterator[None]:
        """Around a call. If it `goes_on` in the background, rank 0 hears from the others again
        before it can exit, so it need not wait now until they have read its last message."""
        self.timeout, self.is_gathering = timeout, False
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._abandon)
            try:
                yield
            except (CancelledError, CommError, RankTimeoutError) as error:
                # The library blames whichever rank it was waiting for. We may know better.
                if self.store.is_stuck():
                    raise RankTimeoutError(f"{FROZEN} ({error})") from None
                with contextlib.suppress(Error):
                    self._read_cause()
                if self._cause and self._cause is not error:
                    raise self._cause from error
                raise
            on_failure.pop_all()
        if not goes_on:
            self._flush(timeout)
