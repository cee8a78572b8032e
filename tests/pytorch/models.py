"""A small model in each kind of wrapping, and what torch itself says that its state is."""

import functools

import torch
import torch._dynamo  # noqa: F401 (or each rank would import it, for its optimizer)
import torch.distributed as dist
import torch.distributed.checkpoint._fsspec_filesystem  # noqa: F401 (likewise)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_ckpt._torch.restorer  # noqa: F401 (once, before the ranks are forked)

FSDP1 = functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Its sizes do not divide by the world sizes, and its head is tied to its embedding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 6)
        self.blocks = nn.Sequential(Block(), Block())
        self.module = nn.Linear(6, 6)
        self.gain = nn.Parameter(torch.rand(1, 6))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(6))
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, tokens):
        hidden = self.module(self.blocks(self.embed(tokens))) * self.gain
        return self.head(hidden * self.scale.to(hidden.dtype))


def mesh_2d(names=("replicas", "shards")):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def fsdp1(net, **options):
    return FSDP1(net, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)


def fsdp2(net, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in getattr(net, "blocks", ()):
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def partly_wrapped(net):
    net.blocks[0] = FSDP1(net.blocks[0])
    return net


def checkpointed(net):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = checkpoint_wrapper(block)
    return net


def tensor_parallel(net, mesh):
    for block in net.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def fsdp2_tp(net):
    mesh = mesh_2d(("dp", "tp"))
    return fsdp2(tensor_parallel(net, mesh["tp"]), mesh["dp"])


def fsdp1_tp(net):
    mesh = mesh_2d(("dp", "tp"))
    return fsdp1(tensor_parallel(net, mesh["tp"]), device_mesh=mesh["dp"], use_orig_params=True)


def fsdp1_hybrid(net):
    return fsdp1(net, device_mesh=mesh_2d(), sharding_strategy=ShardingStrategy.HYBRID_SHARD)


WRAPS = {
    "plain": lambda net: net,
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1-orig": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1-grad-op": functools.partial(
        fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp1-no-shard": functools.partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1-hybrid": fsdp1_hybrid,
    "fsdp1-partly": partly_wrapped,
    "fsdp1-checkpointed": lambda net: fsdp1(checkpointed(net)),
    "fsdp1-tp": fsdp1_tp,
    "fsdp2": fsdp2,
    "fsdp2-hsdp": lambda net: fsdp2(net, mesh_2d()),
    "fsdp2-tp": fsdp2_tp,
}


def build(wrap, seed=0):
    model = WRAPS[wrap](Net(seed))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 + seed, foreach=False)
    return {"model": model, "optim": optimizer}


def train(state, steps, same_data=True):
    """With `same_data`, replicas that no wrapper keeps in step stay equal too."""
    for step in steps:
        generator = torch.Generator().manual_seed(
            step + 100 * (0 if same_data else dist.get_rank())
        )
        tokens = torch.randint(11, (5,), generator=generator)
        state["optim"].zero_grad()
        nn.functional.cross_entropy(state["model"](tokens).float(), tokens.roll(1)).backward()
        state["optim"].step()
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def whole(node):
    """A copy of a state dict, gathered by torch."""
    if isinstance(node, dict):
        return {key: whole(child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map(whole, node))
    if hasattr(node, "local_shards"):
        full = torch.zeros(node.size(), dtype=node.dtype)
        for shard in node.local_shards():
            first = shard.metadata.shard_offsets[0]
            full[first : first + len(shard.tensor)] = shard.tensor.detach()
        dist.all_reduce(full)
        return full
    if isinstance(node, DTensor):
        return node.full_tensor().detach().clone()
    return node.detach().clone() if isinstance(node, torch.Tensor) else node


def torch_state_dict(state):
    model, optim = get_state_dict(state["model"], state["optim"])
    return {"model": model, "optim": optim}


def reference(state):
    """The whole state by dotted name, made without fsdp-ckpt."""
    return flattened(whole(torch_state_dict(state)))


def flattened(node, name=""):
    if isinstance(node, list) and any(isinstance(child, dict | torch.Tensor) for child in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return {name: node}
    children = (flattened(child, f"{name}.{k}" if name else str(k)) for k, child in node.items())
    return {name: leaf for child in children for name, leaf in child.items()}


def stored(path):
    with fsdp_ckpt.open(path) as checkpoint:
        return {
            name: leaf.to_torch() if isinstance(leaf, fsdp_ckpt.StoredTensor) else leaf
            for name, leaf in checkpoint.items()
        }


def bits(tensor):
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return type(tensor.data), tensor.dtype, tuple(tensor.shape), data.numpy().tobytes()


def assert_exact(found, expected):
    assert sorted(found) == sorted(expected), set(found) ^ set(expected)
    for name, leaf in expected.items():
        if isinstance(leaf, torch.Tensor):
            assert bits(found[name]) == bits(leaf), (name, found[name], leaf)
        elif name.endswith(".params"):  # FSDP1 has them in the order of its units
            assert sorted(found[name]) == sorted(leaf), (name, found[name], leaf)
        else:
            assert (type(found[name]), found[name]) == (type(leaf), leaf), (name, found[name], leaf)
