"""Storage for torch.distributed.checkpoint, for code that already calls it.

dcp.save(state_dict, storage_writer=fsdp_ckpt.dcp.Writer(path))
dcp.load(state_dict, storage_reader=fsdp_ckpt.dcp.Reader(path))
"""

import dataclasses
import io
import os
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from ._calls import Path
from ._checkpoint import Source, StoredTensor
from ._errors import ArgumentError, MismatchError, UnsupportedError
from ._ranks import ALONE, DEFAULT_TIMEOUT, session, team_of
from ._report import Finding, Report, warn_about
from ._restore import objects_in, untrusted
from ._save import Compression, Request, Saving, write
from ._selection import Selection
from ._stored import Elsewhere, Stored, unwrap
from ._torch import memory, tensors
from ._tree import Box, Held, Opaque, is_value, items

__all__ = ["Reader", "Writer"]


def _done(value: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def _needed(path: Path | None) -> Path:
    if path is None:
        raise ArgumentError("give a path, here or as checkpoint_id")
    return path


def _place(tree: Any, path: tuple[Any, ...]) -> Any:
    """Makes the containers on the way to a leaf, and gives the last. An integer is a list's index.

    DCP does not list empty dicts, so a gap in a list was one.
    """
    for at, key in enumerate(path):
        if isinstance(tree, list):
            tree.extend({} for _ in range(len(tree), key + 1))
        if at + 1 < len(path):
            if not (tree[key] if isinstance(tree, list) else tree.get(key)):
                tree[key] = [] if isinstance(path[at + 1], int) else {}
            tree = tree[key]
    return tree


class Writer(StorageWriter):
    """Writes a native checkpoint, whose values are not pickled. `group` is dcp.save()'s."""

    def __init__(
        self,
        path: Path | None = None,
        *,
        compress: Compression = None,
        overwrite: bool = False,
        group: ProcessGroup | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.path, self.group, self.timeout = path, group, timeout
        self.compress, self.overwrite = compress, overwrite
        self.report: Report | None = None
        self._plans_alone = False

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = checkpoint_id or self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return "://" not in os.fsdecode(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._plans_alone = not kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "Future[list[WriteResult]]":
        """The ranks write and commit here, together."""
        alone = plan.storage_data == 1 and not self._plans_alone
        team = team_of(ALONE if alone else self.group, lane="dcp")
        if not self._plans_alone and plan.storage_data != team.size:
            raise ArgumentError(
                f"{plan.storage_data} ranks are saving, but the Writer's group has {team.size}; "
                "give it the process group that dcp.save() has"
            )
        with session(team, "dcp.save()", self.timeout) as ranks:
            with ranks.together():
                request = Request(_needed(self.path), "sharded", self.compress, self.overwrite)
                tree = self._nest(self._resolve(plan, planner), plan, planner)
            self.report = write(ranks, Saving(ranks, request, tree))
        if ranks.rank == 0:
            warn_about(self.report)
        sizes = (item.tensor_storage_size() or 0 for item in plan.items)
        return _done(
            [WriteResult(i.index, n, None) for i, n in zip(plan.items, sizes, strict=True)]
        )

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        pass

    def _resolve(self, plan: SavePlan, planner: SavePlanner) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for item in plan.items:
            name, data = item.index.fqn, planner.resolve_data(item)
            if item.tensor_data is None:
                entries[name] = self._unpack(item, data)
                continue
            held = Held(None, memory.name_of(data.dtype), tuple(item.tensor_data.size), [])
            held.whole = item.type == WriteItemType.TENSOR
            box = Box(tensors.plain(data, name), tuple(item.tensor_data.chunk.offsets))
            entries.setdefault(name, held).parts.append(box)
        return entries

    def _unpack(self, item: WriteItem, data: Any) -> Any:
        """The planner has pickled this a moment ago, in this process."""
        if bytes(data.getbuffer()[:2]) != b"PK":
            raise UnsupportedError(
                f"the planner gave bytes for '{item.index.fqn}' that torch.save did not write"
            )
        data.seek(0)
        return torch.load(data, weights_only=False)

    def _nest(self, entries: dict[str, Any], plan: SavePlan, planner: Any) -> dict[str, Any]:
        """A list is as long on every rank, so it also gets the items that others are to write."""
        tree: dict[str, Any] = {}
        paths = plan.planner_data if isinstance(plan.planner_data, dict) else {}
        for name, path in paths.items():
            if not isinstance(path, tuple) or ".".join(map(str, path)) != name:
                continue
            container = _place(tree, path)
            if name in entries:
                container[path[-1]] = entries.pop(name)
            elif isinstance(container, list):
                container[path[-1]] = planner.state_dict[name]
        return tree | entries


class Reader(StorageReader):
    """Reads a checkpoint of any format. Afterwards, `report` names what was left unloaded."""

    def __init__(
        self,
        path: Path | None = None,
        *,
        select: str | None = None,
        cast: bool = False,
        trust_pickle: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        self.path, self.select, self.group = path, select, group
        self.cast, self.trust_pickle = cast, trust_pickle
        self.report = Report()
        self._source: Source | None = None
        self._entries: dict[str, Any] = {}

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = checkpoint_id or self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return Writer.validate_checkpoint_id(checkpoint_id)

    def read_metadata(self) -> meta.Metadata:
        team = team_of(self.group, lane="dcp")
        self._source = Source(_needed(self.path), Selection(select=self.select))
        self._entries = {}
        self.report = Report(fingerprint=self._source.fingerprint, findings=self._source.notes)
        metadata = meta.Metadata({}, planner_data={})
        self._list(Stored(self._source, team.rank, team.size).root, (), metadata)
        return metadata

    def _list(self, node: Any, path: tuple[Any, ...], metadata: meta.Metadata) -> None:
        """As DCP flattens: through dicts and lists, but not through tuples."""
        node = unwrap(node)
        if isinstance(node, dict | list) and not is_value(node, StoredTensor):
            for key, child in items(node):
                self._list(child, (*path, key if isinstance(node, list) else str(key)), metadata)
            return
        name = ".".join(map(str, path))
        if isinstance(node, Elsewhere):
            message = f"skipped '{name}', which was saved per rank by {node.ranks} ranks"
            self.report.findings.append(Finding("skipped", name, message))
            return
        self._entries[name], metadata.planner_data[name] = node, path
        metadata.state_dict_metadata[name] = meta.BytesStorageMetadata()
        if isinstance(node, StoredTensor):
            size = torch.Size(node.shape)
            whole = meta.ChunkStorageMetadata(torch.Size([0] * node.ndim), size)
            properties = meta.TensorProperties(memory.dtype_named(node.dtype))
            metadata.state_dict_metadata[name] = meta.TensorStorageMetadata(
                properties, size, [whole]
            )

    def set_up_storage_reader(
        self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "Future[None]":
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        boxes = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        try:
            targets = [self._checked(item, planner.resolve_tensor(item)) for item in boxes]
            for item, target in zip(boxes, targets, strict=True):
                self._read_box(item, target.detach())
                planner.commit_tensor(item, target)
            for item in values:
                self._read_value(item, planner)
        finally:
            if self._source:
                self._source.close()
        warn_about(self.report)
        return _done(None)

    def _checked(self, item: ReadItem, target: torch.Tensor) -> torch.Tensor:
        name = item.storage_index.fqn
        stored, ours = self._entries[name].dtype, memory.name_of(target.dtype)
        if stored != ours and not self.cast:
            raise MismatchError(
                f"'{name}' is {stored} in the checkpoint, but {ours} in the state; to convert it, "
                "pass cast=True"
            )
        if target.shape != item.lengths:
            raise MismatchError(f"the planner gave '{name}' room of another shape than it asks for")
        return target

    def _read_box(self, item: ReadItem, target: torch.Tensor) -> None:
        stored = self._entries[item.storage_index.fqn]
        dtype = memory.dtype_named(stored.dtype)
        is_direct = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
        is_direct = (
            is_direct and target.dtype == dtype and not (target.is_conj() or target.is_neg())
        )
        box = target if is_direct else torch.empty(item.lengths, dtype=dtype, device="cpu")
        if box.numel():
            stored._read_into(box.data_ptr(), item.storage_offsets, item.lengths)
        if not is_direct:
            target.copy_(box)
        self.report.tensors += 1
        self.report.bytes += box.nbytes

    def _read_value(self, item: ReadItem, planner: LoadPlanner) -> None:
        """The planner unpickles what it gets, so it gets only a pickle that we have made."""
        name = item.storage_index.fqn
        stored = self._entries[name]
        if (objects := objects_in(stored)) and not self.trust_pickle:
            self.report.findings.append(untrusted(name, objects[0]))
            return
        packed = io.BytesIO()
        torch.save(self._live(stored), packed)
        packed.seek(0)
        planner.load_bytes(item, packed)
        self.report.values += 1

    def _live(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._live(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(self._live, node))
        if isinstance(node, StoredTensor):
            return node.to_torch()
        return node.unpickle() if isinstance(node, Opaque) else node
