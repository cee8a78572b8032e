"""One exception for each status of the C library."""


class Error(Exception):
    """The base of every error that this package raises."""

    status = 0


class ArgumentError(Error, ValueError):
    """The call itself is wrong."""

    status = 1


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""

    status = 2


class StorageError(Error, OSError):
    """The operating system refused: a full disk, no permission."""

    status = 3


class NotFoundError(Error, FileNotFoundError):
    """There is no such path, or a filter matches nothing."""

    status = 4


class ExistsError(Error, FileExistsError):
    """The destination is taken."""

    status = 5


class UnsupportedError(Error):
    """Sound, perhaps, but not something that this release handles."""

    status = 6


class DamagedError(Error):
    """The checkpoint is corrupt or incomplete."""

    status = 7


class MismatchError(Error):
    """The ranks disagree, or the state does not fit the checkpoint."""

    status = 8


class ReplacedError(Error):
    """Another job replaced the checkpoint meanwhile. Try again."""

    status = 9


class RankTimeoutError(Error, TimeoutError):
    """A rank did not answer in time."""

    status = 10


class CommError(Error):
    """The transport between ranks failed."""

    status = 11


class CancelledError(Error):
    """A rank was interrupted, or its progress callback raised."""

    status = 12


class BusyError(Error):
    """A module is summoned or in a pass, or another call is under way."""

    status = 13


class DeviceError(Error):
    """The GPU or its driver failed."""

    status = 15


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}


def reword(message: str) -> str:
    """The library's advice names its own functions."""
    return message.replace("use fsdp_save", "use save()")


def from_status(status: int, message: str) -> Error:
    if status == ExistsError.status and message.endswith(" already exists"):
        message += "; to replace it, pass overwrite=True"
    return _BY_STATUS.get(status, Error)(reword(message))


def mismatch(name: str, why: str) -> MismatchError:
    return MismatchError(f"cannot load '{name}': {why}. To leave it out, pass exclude={name!r}")
