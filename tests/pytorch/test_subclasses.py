"""Tensor subclasses with inner tensors: torchao's optimizer states and weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import fsdp2
from ranks import run
from resuming import WRAPS, assert_same, check_resume, save_midway, train, wide
from torch import nn

import fsdp_ckpt

pytest.importorskip("torchao", reason="torchao is not installed")
import torchao.optim  # noqa: E402
from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # noqa: E402
from torchao.quantization import (  # noqa: E402
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    quantize_,
    to_nf4,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def without_a_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


def low_bit(kind, wrap=fsdp2, net=wide):
    def make(seed):
        model = wrap(net(seed))
        optimizer = getattr(torchao.optim, kind)(model.parameters(), lr=0.01 + seed)
        return {"model": model, "optim": optimizer}

    return make


def inner(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.detach().reshape(-1).view(torch.uint8).clone()
    return {field: inner(getattr(tensor, field)) for field in tensor.__tensor_flatten__()[0]}


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_moments_resume_at_any_world_size(kind):
    make, alone = low_bit(kind), low_bit(kind, lambda net: net)

    expected, paths = save_midway(alone, "whole"), ("sharded", "whole", "stock.pt")
    torch.save({k: v.state_dict() for k, v in train(alone(0), range(2)).items()}, "stock.pt")

    def two(rank):
        assert_same(save_midway(make, "sharded"), expected)
        for path in paths:
            check_resume(make, path, expected)

    run(2, two)
    for path in paths:
        check_resume(alone, path, expected)
    if kind == "AdamW8bit":
        run(4, lambda rank: check_resume(make, "sharded", expected))


def test_low_bit_moments_under_ddp_and_fsdp1():
    def ranks(rank):
        for wrap in ("ddp", "fsdp1", "fsdp1-orig"):
            make = low_bit("AdamW8bit", WRAPS[wrap])
            check_resume(make, wrap, save_midway(make, wrap))

    run(2, ranks)
    with pytest.raises(fsdp_ckpt.MismatchError, match="each of 2 ranks.*exclude='optim.state"):
        fsdp_ckpt.load("fsdp1-orig", low_bit("AdamW8bit", lambda net: net)(1))


def test_shards_of_which_only_some_are_quantised():
    """Of 15 rows, rank 0 has 4,096 elements, and rank 1 too few for torchao."""
    make = low_bit("AdamW8bit", net=lambda seed: torch.manual_seed(seed) and nn.Linear(512, 15))

    def ranks(rank):
        check_resume(make, "ckpt", save_midway(make, "ckpt"))
        state = train(make(1), [0])
        return type(state["optim"].state[state["model"].weight]["exp_avg"].to_local()).__name__

    assert run(2, ranks) == ["OptimState8bit", "Tensor"]
    alone = low_bit("AdamW8bit", lambda net: net, lambda seed: nn.Linear(512, 15))
    with pytest.raises(fsdp_ckpt.MismatchError, match="weight.exp_avg'.*other shards"):
        fsdp_ckpt.load("ckpt", alone(1))


def quantised(kind, seed):
    net = wide(seed)
    if kind == "nf4":
        for layer in net[::2]:
            layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)
    else:
        quantize_(net, {"int8": Int8WeightOnlyConfig, "float8": Float8WeightOnlyConfig}[kind]())
    return net


def contents(net):
    return [inner(param) for param in net.parameters()]


@pytest.mark.parametrize("kind", ["nf4", "int8", "float8"])
def test_quantised_weights_load_in_place(kind):
    saved = quantised(kind, 0)
    fsdp_ckpt.save("ckpt", saved)
    fsdp_ckpt.save("full.pt", saved, mode="full")
    torch.save(saved.state_dict(), "stock.pt")
    fsdp_ckpt.save("full.safetensors", saved, mode="full")
    for path in ("ckpt", "full.pt", "full.safetensors", "stock.pt"):
        net = quantised(kind, 1)
        weight = net[0].weight
        assert {found.kind for found in fsdp_ckpt.load(path, net).findings} <= {"unchecked"}
        assert net[0].weight is weight
        assert_same(contents(net), contents(saved))
    fsdp_ckpt.load("ckpt", everything := {})
    for copied in (everything, fsdp_ckpt.state_dict(saved), fsdp_ckpt.state_dict(saved, "local")):
        assert type(copied["0.weight"]) is type(saved[0].weight)
        assert_same(inner(copied["0.weight"]), inner(saved[0].weight))
    with pytest.raises(fsdp_ckpt.MismatchError, match="'0.weight'.*Tensor in the checkpoint"):
        fsdp_ckpt.load("ckpt", wide(0))

    def ranks(rank):
        sharded = fsdp2(quantised(kind, 0))
        fsdp_ckpt.save("sharded", sharded)
        for path in ("sharded", "ckpt"):
            fsdp_ckpt.load(path, fresh := fsdp2(quantised(kind, 1)))
            assert_same(contents(fresh), contents(sharded))

    if kind == "nf4":  # FSDP2 cannot shard the others
        run(2, ranks)
        fsdp_ckpt.load("sharded", net := quantised(kind, 1))
        assert_same(contents(net), contents(saved))


def test_a_filter_names_a_quantised_weight_as_a_whole():
    saved, net = quantised("int8", 0), quantised("int8", 1)
    before = contents(net)
    fsdp_ckpt.save("biases", saved, exclude="*.weight")
    assert list(fsdp_ckpt.open("biases")) == ["0.bias", "2.bias"]
    fsdp_ckpt.save("weights", saved, include="*.weight")
    fsdp_ckpt.load("weights", net, include="0.weight")
    assert_same(contents(net), [contents(saved)[0], *before[1:]])
    fsdp_ckpt.load("weights", net, exclude=["2.weight", "*.bias"])
    assert_same(contents(net), [contents(saved)[0], *before[1:]])


def test_a_float8_training_weight_loses_its_stale_scale():
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    def make(seed):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = fsdp2(convert_to_float8_training(wide(seed), config=config))
        precompute_float8_dynamic_scale_for_fsdp(model)
        return model

    def ranks(rank):
        saved, model = make(0), make(1)
        assert model[0].weight._local_tensor._precomputed_scale is not None
        fsdp_ckpt.save("ckpt", saved)
        fsdp_ckpt.load("ckpt", model)
        assert model[0].weight._local_tensor._precomputed_scale is None
        assert_same(*(each[0].weight._local_tensor._tensor for each in (model, saved)))

    run(2, ranks)
    fsdp_ckpt.load("ckpt", plain := wide(1))
    assert_same(plain.state_dict(), wide(0).state_dict())


def test_subclasses_that_stock_dcp_wrote_are_refused_before_anything_changes():
    make = low_bit("AdamW8bit", lambda net: net)
    dcp.save(train(make(0), [0]), checkpoint_id="stock")
    for state in (make(1), train(make(1), [0])):
        before = contents(state["model"])
        with pytest.raises(
            fsdp_ckpt.UnsupportedError, match="exp_avg.*subclass.*dcp.load"
        ) as caught:
            fsdp_ckpt.load("stock", state)
        assert "overwritten" not in str(caught.value)
        assert_same(contents(state["model"]), before)
