"""--dtype gives torch's bits, refuses what overflows, and leaves alone what a cast would spoil."""

from pathlib import Path

import pytest
import torch

WIDE = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
FLOAT8 += [torch.float8_e8m0fnu] if hasattr(torch, "float8_e8m0fnu") else []
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def singles():
    """Every top half, with the bottom halves at and around each narrower dtype's ties."""
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    ties = torch.tensor([0x1000, 0x2000, 0x3000, 0x4000, 0x8000], dtype=torch.int32)
    bottoms = torch.cat([ties - 1, ties, ties + 1, torch.tensor([0, 1, 0xFFFF], dtype=torch.int32)])
    return (tops | bottoms).flatten().view(torch.float32)


def inputs_of(dtype):
    if dtype == torch.float32:
        return singles()
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)
    # Just off a tie, where rounding once and rounding twice differ; and any bits at all.
    near = singles()[::5].double().view(torch.int64)
    noise = torch.randint(-(2**63), 2**63 - 1, [50_000], generator=torch.Generator().manual_seed(0))
    return torch.cat([near - 1, near + 1, near + 2**28, noise]).view(torch.float64)


def overflows(tensor, dtype):
    cast = tensor.to(dtype).double()
    if dtype == torch.float8_e4m3fn:  # torch clamps, though 464 is the last that rounds to 448
        return tensor.isfinite() & (tensor.float().abs() > 464)
    return tensor.isfinite() & ~cast.isfinite()


@pytest.mark.parametrize("dtype", WIDE + FLOAT8, ids=str)
def test_casts_are_torchs(cli, dtype):
    inputs = {str(source): inputs_of(source) for source in WIDE}
    inputs = {name: tensor[~overflows(tensor, dtype)] for name, tensor in inputs.items()}
    if dtype == torch.float8_e4m3fn and torch.tensor(torch.inf).to(dtype).float().isnan():
        inputs = {name: tensor[~tensor.isinf()] for name, tensor in inputs.items()}  # an old torch
    inputs |= {"int": torch.arange(5), "complex": torch.tensor([1 + 2j])}
    torch.save(inputs, "inputs.pt")
    cli("merge", "inputs.pt", "out.pt", "--dtype", dtype)
    outputs = torch.load("out.pt", weights_only=True)
    for name, tensor in inputs.items():
        ours, theirs = outputs[name], tensor.to(dtype) if tensor.is_floating_point() else tensor
        assert ours.dtype == theirs.dtype
        same = ours.view(BITS[ours.itemsize]) == theirs.view(BITS[ours.itemsize])
        if tensor.is_floating_point():
            same |= ours.float().isnan() & theirs.float().isnan()
        assert same.all(), f"{name}: {tensor[~same][:5]}"


@pytest.mark.parametrize("dtype", WIDE[1:] + FLOAT8, ids=str)
def test_the_least_value_that_overflows_is_refused_by_name(cli, dtype):
    refused = 0
    for source in WIDE:
        values = inputs_of(source)
        too_large = values[overflows(values, dtype)].abs()
        if len(too_large) == 0:
            continue
        weight = torch.zeros(600_000, dtype=source)
        weight[-1] = too_large.min() * (-1 if dtype.is_signed else 1)
        torch.save({"fine": torch.ones(3), "weight": weight}, "in.pt")
        said = cli.refuses("merge", "in.pt", "out.pt", "--dtype", dtype)
        assert "tensor 'weight'" in said
        assert "--keep-dtype 'weight'" in said
        assert [path.name for path in Path().iterdir()] == ["in.pt"]
        refused += 1
    assert refused > 0


def test_counters_and_quantized_weights_keep_their_dtype(cli):
    third, codes = torch.full((4,), 1 / 3), torch.arange(4, dtype=torch.uint8)
    kept = {
        "optim.state.norm.weight.step": torch.tensor(1001.0),
        "fp8.weight": third.to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": third,
        "fp8.input_scale": third[0],
        "gptq.qweight": codes.int(),
        "gptq.scales": third.half(),
        "bnb.weight": codes.view(torch.float32),
        "bnb.weight.absmax": third,
        "bnb.weight.quant_map": third,
        "bnb.weight.quant_state.bitsandbytes__nf4": codes,
        "optim.state.w.exp_avg.codes": codes,
        "optim.state.w.exp_avg.scale": third,
        "optim.state.w.exp_avg.qmap": third,
        "nf4.weight.__shape__": codes,
        "nf4.weight.inner.mean": third,
    }
    cast = dict.fromkeys(["fp8.bias", "norm.weight", "norm.scale", "time.step"], third)
    torch.save({name: tensor.clone() for name, tensor in (kept | cast).items()}, "in.pt")
    said = cli("merge", "in.pt", "out.pt", "--dtype", "bf16").stderr
    assert "step counters keep their dtype" in said
    assert "weights and their scales keep their dtype, and are not cast to bfloat16: 10" in said
    expected = kept | {name: tensor.bfloat16() for name, tensor in cast.items()}
    for name, tensor in torch.load("out.pt").items():
        assert tensor.dtype == expected[name].dtype, name
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (tensor, expected[name])))
