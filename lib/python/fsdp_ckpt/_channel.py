"""Ordered messages between ranks through torch.distributed's key-value store, as a C transport.

The store needs no GPU and no collective, can say who has not arrived, and survives a timeout. We
poll it, since a blocking wait would hold its connection against the trainer's other threads.
"""

import contextlib
import ctypes
import itertools
import json
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from . import _abi, _signals
from ._calls import encode
from ._errors import CancelledError, CommError, Error, RankTimeoutError, from_status
from ._store import FROZEN, Store, poll

_CHUNK = 4 << 20  # the store refuses a value of 8 MiB
_BULK = 64 << 10
_LAST, _MORE = b".", b"+"
_LONG_WAIT_SECONDS = 0.25


class Bulk(Protocol):
    """A faster way for large messages."""

    def transfer(self, sends: bool, peer: int, data: Any, timeout: float) -> None: ...


class Channel:
    """The sender sets a numbered key, and the receiver deletes it."""

    def __init__(self, store: Store, prefix: str, rank: int) -> None:
        self.store, self.prefix, self.rank = store, prefix, rank
        self.timeout = 0.0
        self.bulk: Bulk | None = None
        self.is_gathering = False
        self.further: Channel | None = None
        self._cause: Error | None = None
        self.opened = itertools.count()
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self.context = id(self)
        _CHANNELS[self.context] = self

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"{self.prefix}/{sender}>{receiver}/{number}"

    def abort(self, cause: Error) -> None:
        """Ends every rank's waits on this channel, for good. The first cause is the one given."""
        if self.further:
            self.further.abort(cause)
        key, value = f"{self.prefix}/aborted", json.dumps([cause.status, str(cause)])
        with contextlib.suppress(Error):
            first = self.store.call(lambda store: store.compare_set(key, "", value))
            self._cause = from_status(*json.loads(first))

    def _is_aborted(self, deadline: float = 0) -> bool:
        if not self._cause and (cause := self.store.peek(f"{self.prefix}/aborted", deadline)):
            self._cause = from_status(*json.loads(cause))
        return bool(self._cause)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """The C library blames whichever rank it was waiting for. We may know better."""
        try:
            yield
        except (CancelledError, CommError, RankTimeoutError) as error:
            if self.store.is_stuck():
                raise RankTimeoutError(f"{FROZEN} ({error})") from None
            with contextlib.suppress(Error):
                self._is_aborted()
            raise self._cause or error from None

    def wait_until(self, is_ready: Callable[[], bool], deadline: float) -> bool:
        """False at the deadline. It raises at Ctrl-C, or once a rank has aborted."""
        start = time.monotonic()

        def is_over() -> bool:
            is_long = time.monotonic() > start + _LONG_WAIT_SECONDS
            is_aborted = self._cause or (is_long and self._is_aborted(deadline))
            if is_ready():  # which may have come before the abort
                return True
            if _signals.is_interrupted():
                raise CancelledError(f"rank {self.rank} was interrupted")
            if is_aborted and self._cause:
                raise self._cause
            return False

        return poll(is_over, deadline)

    def _await_read(self, peer: int, number: int, deadline: float) -> bool:
        key = self._key(self.rank, peer, number)
        return self.wait_until(lambda: not self.store.has([key], deadline), deadline)

    def send(self, peer: int, data: bytes, deadline: float) -> None:
        for at in range(0, len(data), _CHUNK):
            number = self._sent[peer]
            # Or a gather would pile up in the store.
            if len(data) >= _BULK and number >= 4:
                if not self._await_read(peer, number - 4, deadline):
                    raise RankTimeoutError(f"rank {peer} did not answer in time")
            chunk = data[at : at + _CHUNK] + (_MORE if at + _CHUNK < len(data) else _LAST)
            self.store.set(self._key(self.rank, peer, number), chunk, deadline)
            self._sent[peer] += 1

    def receive(self, peer: int, deadline: float) -> bytes | None:
        """None at the deadline."""
        chunks: list[bytes] = []

        def has_come() -> bool:
            while chunk := self.store.pop(
                self._key(peer, self.rank, self._received[peer]), deadline
            ):
                self._received[peer] += 1
                chunks.append(chunk[:-1])
                if chunk.endswith(_LAST):
                    return True
            return False

        return b"".join(chunks) if self.wait_until(has_come, deadline) else None

    def transfer(self, sends: bool, peer: int, address: int, size: int, timeout: float) -> None:
        try:
            self._transfer(sends, peer, address, size, timeout)
        except RankTimeoutError:
            if self.is_gathering:  # or ranks would wait for that one in turn, and for each other
                self.abort(RankTimeoutError(f"rank {peer} did not answer within {timeout:.3g} s"))
            raise

    def _transfer(self, sends: bool, peer: int, address: int, size: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if self.bulk and size >= _BULK:
            if self._cause:
                raise self._cause
            self.bulk.transfer(sends, peer, (ctypes.c_char * size).from_address(address), timeout)
        elif sends:
            self.send(peer, ctypes.string_at(address, size), deadline)
        elif (message := self.receive(peer, deadline)) is None:
            raise RankTimeoutError("no answer")
        elif len(message) != size:
            raise CommError("its messages are out of step with ours")
        else:
            ctypes.memmove(address, message, size)

    def open_further(self) -> "Channel":
        """For a saver's thread. It lives until the next is opened."""
        prefix = f"{self.prefix}/{next(self.opened)}"
        self.further = Channel(self.store.connect_again(self.timeout), prefix, self.rank)
        return self.further

    def flush(self, timeout: float) -> None:
        """Rank 0 may host the store and be about to exit, so it waits until it has been heard."""
        deadline = time.monotonic() + timeout
        with contextlib.suppress(Error):
            for peer, count in self._sent.items() if self.rank == 0 else ():
                key = self._key(0, peer, count - 1)
                poll(lambda: not self.store.has([key], deadline), deadline)  # noqa: B023

    def abandon(self) -> None:
        """After a failure, deletes the messages that this rank will never read."""
        self.flush(1)
        with contextlib.suppress(Error):
            for peer in {*self._sent, *self._received}:
                while self.store.pop(self._key(peer, self.rank, self._received[peer])):
                    self._received[peer] += 1


_CHANNELS: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()


def _status_of(action: Callable[[], object], error_address: int) -> int:
    try:
        action()
    except BaseException as failure:
        status = failure.status if isinstance(failure, Error) else CommError.status
        message = str(failure).partition("\n")[0] or repr(failure)
        _abi.Error.from_address(error_address).message = encode(message)[:1000]
        return status
    return _abi.OK


def _transfer_fn(sends: bool) -> Any:
    def transfer(context: int, peer: int, data: int, size: int, timeout: float, error: int) -> int:
        return _status_of(
            lambda: _CHANNELS[context].transfer(sends, peer, data, size, timeout), error
        )

    return _abi.TransferFn(transfer)


def _open_channel(out: Any, context: int, error: int) -> int:
    def open_further() -> None:
        out[0] = _CHANNELS[context].open_further().context

    return _status_of(open_further, error)


COMM_OPS = _abi.CommOps(
    send=_transfer_fn(True),
    receive=_transfer_fn(False),
    open_channel=_abi.OpenChannelFn(_open_channel),
)
