"""Storage for torch.distributed.checkpoint, for code that already calls it.

dcp.save(state_dict, storage_writer=fsdp_ckpt.dcp.Writer(path))
dcp.load(state_dict, storage_reader=fsdp_ckpt.dcp.Reader(path))
"""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]
