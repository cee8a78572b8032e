"""torch.distributed's key-value store, with a deadline on every call.

A TCPStore waits for its host's answer without any limit. So a thread of ours makes the calls, and
is left behind if the host is frozen.
"""

import contextlib
import queue
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from ._errors import CommError, RankTimeoutError

T = TypeVar("T")

FROZEN = "the host of torch.distributed's store, rank 0 or the launcher, did not answer in time"

_LEAST_SECONDS = 1.0  # that a call gets, even at its deadline
_ABSENT = uuid.uuid4().bytes  # which no value is


def poll(get: Callable[[], T], deadline: float) -> T | None:
    """The first true value, or None at the deadline. It asks ever less often, so that a long wait
    costs the store little."""
    start = time.monotonic()
    while not (value := get()):
        now = time.monotonic()
        if now >= deadline:
            return None
        time.sleep(min(max((now - start) / 8, 1e-4), 0.2, deadline - now))
    return value


def _peek(key: str, store: Any) -> bytes | None:
    """One request. Unlike get(), it does not wait for a key that is absent."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT else bytes(value)


def _complete(future: "futures.Future[T]", action: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error.with_traceback(None))


def _serve(calls: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while call := calls.get():
        call()
        del call  # which would keep the store, and with it the host's port


def _connect_again(store: Any, timeout: float) -> Any:
    base = store
    while hasattr(base, "underlying_store"):
        base = base.underlying_store
    tcp_store = sys.modules["torch.distributed"].TCPStore
    if not isinstance(base, tcp_store):
        return store
    return tcp_store(base.host, base.port, timeout=timedelta(seconds=timeout))


class Store:
    """Calls run in order. A deadline is a value of time.monotonic()."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect, self._connected = connect, None
        self._stuck: futures.Future[Any] | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(None, _serve, "fsdp-ckpt", (self._calls,), daemon=True)
        with contextlib.suppress(RuntimeError):  # in an exit handler, Python may start no thread
            self._thread.start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def connect_again(self, timeout: float) -> "Store":
        """A TCPStore serves one call at a time, and the trainer may be waiting in one of its own.

        The keys of the new connection may lack the group's prefix, so they must be unique.
        """
        return Store(partial(_connect_again, self._connected, max(timeout, _LEAST_SECONDS)))

    def is_stuck(self) -> bool:
        return bool(self._stuck and not self._stuck.done())

    def try_again(self) -> None:
        """While a call that missed its deadline is stuck, others fail at once; until this."""
        self._stuck = None

    def start(self, action: Callable[[Any], T]) -> "futures.Future[T]":
        """Queues action(torch's store)."""

        def run() -> T:
            if self._connected is None:
                self._connected = self._connect()
            return action(self._connected)

        future: futures.Future[T] = futures.Future()
        if self._thread.ident:
            self._calls.put(partial(_complete, future, run))
        else:
            _complete(future, run)
        return future

    def call(self, action: Callable[[Any], T], deadline: float = 0) -> T:
        if not self.is_stuck():
            future = self.start(action)
            try:
                return future.result(max(deadline - time.monotonic(), _LEAST_SECONDS))
            except futures.TimeoutError:
                self._stuck = future if not future.cancel() else self.start(lambda store: None)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise CommError(f"lost touch with torch.distributed's store: {cause}") from error
        raise RankTimeoutError(FROZEN)

    def set(self, key: str, value: bytes, deadline: float = 0) -> None:
        self.call(lambda store: store.set(key, value), deadline)

    def has(self, keys: list[str], deadline: float = 0) -> bool:
        return bool(self.call(lambda store: store.check(keys), deadline))

    def peek(self, key: str, deadline: float = 0) -> bytes | None:
        return self.call(partial(_peek, key), deadline)

    def pop(self, key: str, deadline: float = 0, wait: float = 0) -> bytes | None:
        """For a key that only this rank deletes. The store's thread polls for `wait` seconds."""

        def pop(store: Any) -> bytes | None:
            if not (value := poll(partial(_peek, key, store), time.monotonic() + wait)):
                return None
            # The rank that hosts the store may exit as soon as the key is gone.
            with contextlib.suppress(RuntimeError):
                store.delete_key(key)
            return value

        return self.call(pop, deadline)
