"""Calling the C library: its errors, the lifetime of its handles, and interruption."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from . import _abi, _signals
from ._errors import ArgumentError, Error, from_status

Path = str | os.PathLike[str]
Progress = Callable[[int, int], object]


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("utf-8", "surrogateescape")


def encode_path(path: Path) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"the first argument must be a path, not a {type(path).__name__}")
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ArgumentError(f"{path!r} is not a path in a mounted filesystem")
    return encoded


def numbers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * len(values))(*values)


def call(function: Callable[..., int], *arguments: Any) -> None:
    """Calls a function whose last parameter is an fsdp_error, and raises its failure."""
    error = _abi.Error()
    status = function(*arguments, ctypes.byref(error))
    if status != _abi.OK:
        raise from_status(status, error.message.decode("utf-8", "replace"))


def _release(free: Callable[[Any], None], pointer: ctypes.c_void_p, owner: int) -> None:
    # A forked child has the handle, but not the threads that freeing it would wait for.
    if os.getpid() == owner:
        free(pointer)


class Handle:
    """Owns a C object, and stands for it in calls. `out` is where a function puts it."""

    def __init__(self, free: Callable[[Any], None], address: int | None = None) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self.out = ctypes.byref(self._as_parameter_)
        self.close = weakref.finalize(self, _release, free, self._as_parameter_, os.getpid())
        self.close.atexit = False  # a background save may still use it

    def is_set(self) -> bool:
        return bool(self._as_parameter_)


def _progress_fn(progress: Progress | None, failures: list[BaseException]) -> Any:
    def report(context: int, done: int, total: int) -> bool:
        try:
            if progress and not failures and not _signals.is_interrupted():
                progress(done, total)
        except BaseException as error:
            failures.append(error)
        return not failures and not _signals.is_interrupted()

    return _abi.ProgressFn(report)


class Job:
    """A long call. It reports its progress, and stops at an exception there or at Ctrl-C."""

    def __init__(self, progress: Progress | None = None, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ArgumentError(f"threads must be at least 1, not {threads}")
        self.failures: list[BaseException] = []
        self.resources = ctypes.pointer(
            _abi.Resources(threads=threads or 0, progress=_progress_fn(progress, self.failures))
        )

    def run(self, function: Callable[..., int], *arguments: Any) -> None:
        # A handler's exception in a callback from C would be lost, and the result undefined.
        with _signals.deferred():
            try:
                call(function, *arguments)
            except Error:
                if not self.failures:
                    raise
            if self.failures:
                raise self.failures.pop()  # or its traceback would keep the tensors in a cycle
