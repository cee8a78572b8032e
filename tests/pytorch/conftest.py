import contextlib

import torch
import torch.distributed as dist

import support.package  # noqa: F401

# Ranks are forked from this process, so it must have no pool of threads.
torch.set_num_threads(1)

if torch.__version__ < "2.7":
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    # Its FSDP2 trains only on GPUs, for want of two methods that need do nothing on a CPU.
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
    # Its get_state_dict(), our reference, fails where a rank has no part of an FSDP1 parameter.
    ShardedTensor.is_meta = False

    # On a CPU, its FSDP2 counts the gather before a backward pass as a change of the parameters.
    def copy_out(result, params, group, original=_fsdp_param_group.foreach_all_gather_copy_out):
        with contextlib.ExitStack() as stack:
            for output in (output for param in params for output in param.all_gather_outputs):
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            original(result, params, group)

    _fsdp_param_group.foreach_all_gather_copy_out = copy_out

    # Its gloo cannot average, as HSDP asks it to.
    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False, real=dist.all_reduce):
        if op != dist.ReduceOp.AVG:
            return real(tensor, op, group, async_op)
        return real(tensor.div_(dist.get_world_size(group)), dist.ReduceOp.SUM, group, async_op)

    dist.all_reduce = all_reduce
