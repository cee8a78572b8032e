"""A gloo group that only we use, for the tensor data of gathers."""

import ctypes
import os
import time
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _signals
from .._channel import Channel
from .._errors import CommError, RankTimeoutError
from .._report import warn

_CONNECT_SECONDS = 60


class Gloo:
    def __init__(self, group: Any) -> None:
        self._group, self._owner = group, os.getpid()

    def __del__(self) -> None:
        # In a forked child, such as a data loader's, freeing it waits for threads that are gone.
        if os.getpid() != self._owner:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))

    def transfer(self, sends: bool, peer: int, address: int, size: int, timeout: float) -> None:
        """At a timeout gloo closes its connections, so it does not touch the memory afterwards."""
        deadline = time.monotonic() + timeout
        data = (ctypes.c_char * size).from_address(address)
        start = self._group.send if sends else self._group.recv
        try:
            work = start([torch.frombuffer(data, dtype=torch.uint8)], peer, 0)
            work.wait(timedelta(seconds=max(timeout, 0.001)))
        except RuntimeError as error:
            if time.monotonic() >= deadline - 0.001:
                raise RankTimeoutError("no answer") from error
            raise CommError(str(error).partition("\n")[0]) from error


def connect(channel: Channel, size: int, timeout: float) -> Gloo | None:
    """Collective, but unknown to torch.distributed, so no other rank has to take part.

    Gloo waits for a peer several times as long as it is told to, and for the store without a limit.
    So it connects on a store's thread, which we can leave behind.
    """
    seconds = min(timeout / 2, _CONNECT_SECONDS)
    prefix, rank = f"{channel.prefix}/gloo/{next(channel.opened)}", channel.rank

    def make(store: Any) -> Gloo:
        limit = timedelta(seconds=seconds)
        return Gloo(dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, limit))

    with _signals.deferred():
        made = channel.store.connect_again(seconds).start(make)
        channel.wait_until(made.done, time.monotonic() + seconds)
    try:
        return made.result(0)
    except (AttributeError, RuntimeError, futures.TimeoutError) as error:
        warn(
            "gathering through the key-value store, which is slow, since gloo cannot connect; "
            f"GLOO_SOCKET_IFNAME may have to name the network ({str(error) or 'no answer'})"
        )
        return None
