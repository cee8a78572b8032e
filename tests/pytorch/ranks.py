"""Runs a function on several ranks over gloo. They are forked, so torch is imported only once."""

import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

SECONDS = 120


def _rank_main(function, rank, count, listener, results):
    signal.alarm(SECONDS)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = timedelta(seconds=SECONDS)
    host, port = listener.getsockname()
    # Rank 0 hosts the store, as it does without torchrun.
    options = {"master_listen_fd": listener.fileno()} if rank == 0 else {}
    options["use_libuv"] = torch.__version__ >= "2.7"  # before that, its server takes no socket
    store = dist.TCPStore(host, port, count, rank == 0, timeout, **options)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
    dist.barrier()
    try:
        outcome = (True, function(rank))
    except BaseException:
        outcome = (False, traceback.format_exc())
    pickle.dump(outcome, results)
    results.flush()
    return outcome[0]


def run(count, function):
    """What function(rank) returns in each of `count` new processes. Each exits once it has."""
    files = [tempfile.TemporaryFile() for _ in range(count)]
    living = set()
    with socket.create_server(("127.0.0.1", 0)) as listener, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*use of fork.*")
        for rank in range(count):
            if pid := os.fork():
                living.add(pid)
                continue
            try:
                os._exit(0 if _rank_main(function, rank, count, listener, files[rank]) else 1)
            finally:
                traceback.print_exc(file=sys.stderr)
                os._exit(2)
    statuses = []
    while living:
        pid, status = os.wait()
        living.discard(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
        for other in living if status else ():
            os.kill(other, signal.SIGKILL)
    outcomes = []
    for file in files:
        with file:
            file.seek(0)
            data = file.read()
        outcomes.append(pickle.loads(data) if data else (True, None))
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    if failures or any(statuses):
        pytest.fail("\n".join(failures) or f"the ranks ended with {statuses}", pytrace=False)
    return [value for _, value in outcomes]
