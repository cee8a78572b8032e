"""Loading in place, from any format and world size."""

import ctypes
import os
from typing import TYPE_CHECKING, Any

from . import _abi
from ._abi import lib
from ._background import wait_all_staged
from ._builder import State
from ._calls import Handle, Job, Path, Progress, encode_path
from ._checkpoint import Source
from ._errors import MismatchError, ReplacedError
from ._ranks import DEFAULT_TIMEOUT, session, team_of
from ._report import Report, read_report, warn_about
from ._restore import Restorer
from ._selection import Globs, Selection
from ._stored import Stored

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_LENIENT = _abi.LOAD_ALLOW_MISSING | _abi.LOAD_ALLOW_UNEXPECTED


def load(
    path: Path,
    state: Any,
    strict: bool = True,
    *,
    group: "ProcessGroup | None" = None,
    timeout: float = DEFAULT_TIMEOUT,
    select: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    clean_names: bool = False,
    flat_layout: Path | None = None,
    take_rank: int | None = None,
    cast: bool = False,
    trust_pickle: bool = False,
    progress: Progress | None = None,
    threads: int | None = None,
) -> Report:
    """Collective. Fills the tensors and objects of `state` in place, and replaces its values.

    Names, shapes and dtypes are checked on all ranks before anything changes. Unless `strict`, a
    name that only one side has is reported instead of refused. `select` makes a subtree of the
    checkpoint its root, and `include` and `exclude` are globs that narrow both sides. Where
    ranks saved copies that differ, each gets its own back, or all get that of `take_rank`.
    """
    with session(team_of(group), "load()", timeout) as ranks:
        with ranks.together():
            job = Job(progress, threads)
            selection = Selection(include, exclude, select, clean_names, flat_layout, take_rank)
            source = Source(path, selection)
            try:
                stored = Stored(source, ranks.rank, ranks.size)
                restorer = Restorer(
                    state, stored, selection, strict=strict, cast=cast, trust_pickle=trust_pickle
                )
            finally:
                source.close()
            wait_all_staged()
            target = State(selection.prune(restorer.wanted))
        options = _abi.LoadOptions(
            flags=0 if strict else _LENIENT,
            resources=job.resources,
            timeout=ranks.timeout,
            selection=ctypes.pointer(selection.options),
        )
        handle = Handle(lib.fsdp_report_free)
        arguments = (ranks.link.comm, encode_path(path), target, ctypes.byref(options))
        ranks.run(job, lib.fsdp_load, handle.out, *arguments)
        report = read_report(handle)
        report.findings += restorer.findings
        with ranks.together(any) as loaded:
            if report.fingerprint != source.fingerprint:
                raise ReplacedError(f"{os.fsdecode(path)} was replaced while being read; try again")
            loaded.mine = bool(report.tensors or report.values or not report.unexpected)
        if not loaded.decision:
            ours = f"the state has '{report.missing[0]}' and " if report.missing else ""
            raise MismatchError(
                f"nothing was loaded, since no name matches: {ours}the checkpoint has "
                f"'{report.unexpected[0]}'. To load a subtree, pass select="
            )
        with ranks.together():
            target.write_back()
            for action in restorer.actions:
                action()
    if ranks.rank == 0:
        warn_about(report)
    return report
