"""Objects whose state grows as they run, and those that are stored without a trusted pickle."""

import collections
import dataclasses
import enum
import io
import os
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import fsdp2
from ranks import run
from resuming import assert_same, wide
from torch import nn
from torch.distributed.tensor import DTensor

import fsdp_ckpt

pytestmark = pytest.mark.filterwarnings("ignore")


class Holder:
    def __init__(self, **entries):
        self.entries = entries

    def state_dict(self):
        return self.entries

    def load_state_dict(self, entries):
        self.entries = entries


def save_as(writer, state):
    if writer == "dcp":
        dcp.save(state, checkpoint_id="ckpt")
    elif writer == "pt":
        torch.save(
            {k: v.state_dict() if type(v) is Holder else v for k, v in state.items()}, "ckpt"
        )
    else:
        fsdp_ckpt.save("ckpt", state)


@pytest.mark.parametrize("writer", ["ours", "dcp", "pt"])
def test_an_object_gets_all_that_it_saved(writer):
    saved = Holder(
        rng=torch.ones(2),
        order=torch.randperm(300_000),
        sources={"web": {"at": 3, "mask": torch.ones(4)}, "code": {"at": 2}},
        batches=[torch.ones(1), torch.ones(2), torch.ones(3)],
        array=np.arange(5),
        late=torch.rand(600, 600),
    )
    save_as(writer, {"data": saved})
    fresh = Holder(
        rng=torch.zeros(2),
        order=torch.zeros(0),
        sources={"web": {"mask": torch.zeros(4)}},
        batches=[torch.zeros(1)],
        array=np.zeros(0),
    )
    found = fsdp_ckpt.load("ckpt", {"data": fresh}).findings
    assert [each.name for each in found] == ["data.batches"]
    assert_same(fresh.entries, saved.entries)


@pytest.mark.parametrize("writer", ["ours", "dcp"])
def test_a_stage_is_not_handed_another_s_layers(writer):
    def stage(layers, fill):
        own = {str(layer): torch.full((600, 600), float(fill + layer)) for layer in layers}
        return Holder(layers=own, **{f"flat.{key}": value + 1 for key, value in own.items()})

    def save(rank):
        (saved := stage([2 * rank, 2 * rank + 1], 0)).entries["step"] = 7
        save_as(writer, {"model": saved})

    def load(rank):
        layers = {2: [[0], [1, 2, 3]], 3: [[0, 1], [], [2, 3]]}[dist.get_world_size()][rank]
        fresh = stage(layers, 9)
        assert fsdp_ckpt.load("ckpt", {"model": fresh}).findings == []
        assert_same(fresh.entries, stage(layers, 0).entries | {"step": 7})

    run(2, save)
    run(2, load)
    run(3, load)


@pytest.mark.parametrize("writer", ["ours", "dcp"])
def test_an_object_gets_shards_where_it_had_shards(writer):
    def make(seed, started):
        model = fsdp2(wide(seed))
        shadows = {name: p.detach() * 2 for name, p in model.named_parameters() if started}
        whole = {"0.weight": wide(seed)[0].weight.detach()} if started else {}
        ema = Holder(named=shadows, listed=[*shadows.values()] or None, whole=whole)
        return {"model": model, "ema": ema}

    def load(rank):
        fsdp_ckpt.load("ckpt", fresh := make(1, False))
        found = fresh["ema"].entries
        assert type(found["listed"][0]) is type(found["named"]["2.bias"]) is DTensor
        assert type(found["whole"]["0.weight"]) is torch.Tensor
        for ours, expected in zip(
            *(leaves(e) for e in (found, make(0, True)["ema"].entries)), strict=True
        ):
            assert_same(ours, expected)

    def leaves(entries):
        named = [entries["named"][name] for name in sorted(entries["named"])]
        return [*(t.to_local() for t in named + entries["listed"]), entries["whole"]["0.weight"]]

    run(2, lambda rank: save_as(writer, make(0, True)))
    run(3, load)


def test_a_wrapped_model_must_have_the_stored_weights():
    class Wrapper:
        def __init__(self, model):
            self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict

    fsdp_ckpt.save("ckpt", {"model": nn.Linear(2, 3)})
    with pytest.raises(fsdp_ckpt.MismatchError, match=r"'model.weight' is .*\[3, 2\].*\[4, 2\]"):
        fsdp_ckpt.load("ckpt", {"model": Wrapper(nn.Linear(2, 4))})
    with pytest.raises(fsdp_ckpt.MismatchError, match="has 'model.bias', which your state lacks"):
        fsdp_ckpt.load("ckpt", {"model": Wrapper(nn.Linear(2, 3, bias=False))})


class Phase(enum.Enum):
    WARM, DECAY = range(2)


@dataclasses.dataclass(frozen=True, slots=True)
class Limits:
    most: float = 0.0


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARM
    limits: Limits = Limits()
    folder: pathlib.Path = pathlib.Path()
    seen: set = dataclasses.field(default_factory=set)
    recent: collections.deque = dataclasses.field(default_factory=collections.deque)
    dtype: torch.dtype = torch.float32


@pytest.mark.parametrize("writer", ["ours", "dcp", "pt"])
def test_dataclasses_generators_and_files_need_no_trust(writer):
    recent = collections.deque([1.5], 3)
    progress = Progress(7, Phase.DECAY, Limits(2), pathlib.Path("a"), {1}, recent, torch.bfloat16)
    (file := io.BytesIO(bytes(range(256)) * 5000)).seek(5)
    saved = {"progress": progress, "rng": torch.Generator().manual_seed(5), "file": file}
    torch.rand(3, generator=saved["rng"])
    save_as(writer, saved)
    own = {"progress": Progress(), "rng": torch.Generator(), "file": io.BytesIO(b"x")}
    for state in (dict(own), dict.fromkeys(own)):
        assert fsdp_ckpt.load("ckpt", state).findings == []
        for each in (state, own):
            assert (each["progress"], each["progress"].recent.maxlen) == (progress, 3)
            assert (each["file"].getvalue(), each["file"].tell()) == (file.getvalue(), 5)
            assert_same(each["rng"].get_state(), saved["rng"].get_state())


def test_each_rank_s_generator_is_its_own():
    def ranks(rank):
        if dist.get_world_size() == 2:
            fsdp_ckpt.save("ckpt", {"rng": torch.Generator().manual_seed(rank), "w": torch.ones(1)})
        state = {"rng": torch.Generator().manual_seed(9), "w": torch.ones(1)}
        return fsdp_ckpt.load("ckpt", state).skipped, state["rng"].initial_seed()

    assert run(2, ranks) == [([], 0), ([], 1)]
    assert run(1, ranks) == [(["rng.state"], 9)]


def test_a_dataclass_may_hold_a_whole_trainer():
    @dataclasses.dataclass
    class Run:
        model: nn.Module
        optim: torch.optim.Optimizer
        step: int

    def make(seed):
        model = wide(seed)
        return Run(model, torch.optim.SGD(model.parameters(), lr=1 + seed), seed)

    fsdp_ckpt.save("ckpt", {"run": make(3)})
    fsdp_ckpt.load("ckpt", {"run": (fresh := make(0))})
    assert (fresh.step, fresh.optim.param_groups[0]["lr"]) == (3, 4)
    assert_same(fresh.model.state_dict(), wide(3).state_dict())


@dataclasses.dataclass
class Acting:
    name: str

    def __post_init__(self):
        os.mkdir(self.name)


class Calling:
    def __reduce__(self):
        return Acting, ("called",)


def test_reading_a_dataclass_runs_none_of_its_code():
    fsdp_ckpt.save("ckpt", {"plain": Acting("made"), "call": Progress(step=Calling())})
    os.rmdir("made")
    state = {"plain": None, "call": None}
    assert fsdp_ckpt.load("ckpt", state, strict=False).untrusted == ["call"]
    assert (state["plain"].name, state["call"], os.listdir()) == ("made", None, ["ckpt"])


def test_filters_apply_before_refusals():
    def make(fill):
        odd = {"sparse": torch.eye(2).to_sparse(), "meta": torch.empty(2, device="meta")}
        return {"w": torch.full((2,), fill), "odd": odd, "optim": torch.optim.SGD([torch.ones(1)])}

    for index, choice in enumerate(({"include": "w"}, {"exclude": ["odd.*", "optim.*"]})):
        fsdp_ckpt.save(str(index), make(1), **choice)
        fsdp_ckpt.load(str(index), state := make(0), **choice)
        assert state["w"].tolist() == [1, 1]
    with pytest.raises(fsdp_ckpt.ArgumentError, match="'odd.meta' is on the meta"):
        fsdp_ckpt.save("refused", make(1), exclude=["odd.sparse", "optim.*"])
    with pytest.raises(fsdp_ckpt.ArgumentError, match="'optim' has 1 parameters"):
        fsdp_ckpt.save("refused", make(1), include=["w", "optim.state.*"])


def test_a_failure_after_the_tensors_says_that_they_are_overwritten():
    class Failing(Holder):
        def load_state_dict(self, entries):
            raise KeyError("epoch")

    fsdp_ckpt.save("ckpt", {"data": Holder(w=torch.ones(1))})
    with pytest.raises(KeyError, match="epoch.*partly overwritten"):
        fsdp_ckpt.load("ckpt", {"data": Failing(w=torch.zeros(1))})


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [
        (torch.float16, 65519.0, 65520.0),
        (torch.float8_e4m3fn, 448.0, -500.0),
        (torch.int8, 127.5, 128.0),
        (torch.int32, -5.0, float("nan")),
        (np.float16, float("inf"), 7e4),
        (np.uint8, 255.0, -1.0),
    ],
)
def test_a_cast_may_not_overflow(dtype, fitting, too_large):
    zeros = torch.zeros if isinstance(dtype, torch.dtype) else np.zeros
    for index, last in enumerate((fitting, too_large)):
        (saved := torch.ones(1_200_000))[-1] = last
        fsdp_ckpt.save(str(index), {"w": saved})
    fsdp_ckpt.load("0", state := {"w": zeros(1_200_000, dtype=dtype)}, cast=True)
    assert float(state["w"][0]) == 1
    with pytest.raises(fsdp_ckpt.MismatchError, match="'w' has values that .* cannot hold"):
        fsdp_ckpt.load("1", state, cast=True)


def test_a_per_rank_entry_takes_no_part_of_another_rank_s_copy():
    def save(rank):
        fsdp_ckpt.save("ckpt", {"data": Holder(epoch=torch.ones(1), at=rank), "w": torch.ones(1)})

    run(2, save)
    data = Holder(epoch=torch.zeros(1), at=9)
    report = fsdp_ckpt.load("ckpt", {"data": fsdp_ckpt.PerRank(data), "w": torch.ones(1)})
    assert (report.skipped, data.entries) == (["data.at"], {"epoch": 0, "at": 9})


def test_a_tensor_of_another_configuration_is_not_resized_in_silence():
    def make(size):
        model = nn.Module()
        model.register_buffer("mask", torch.ones(size, size).tril())
        return {"model": model, "ema": Holder(shadow=torch.ones(size), empty=torch.ones(size - 4))}

    fsdp_ckpt.save("ckpt", make(600))
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match=r"'model.mask' is \[600, 600\].*\[4, 4\]"):
        assert fsdp_ckpt.load("ckpt", make(4)).names("resized") == ["model.mask", "ema.shadow"]
    assert (
        fsdp_ckpt.load("ckpt", state := make(4), exclude=["model.mask", "ema.shadow"]).findings
        == []
    )
    assert state["model"].mask.shape == (4, 4)


@pytest.mark.parametrize("writer", ["ours", "dcp", "pt"])
def test_tensors_that_only_a_fresh_object_ties_get_their_own_values(writer):
    best = torch.rand(600, 600)
    save_as(writer, {"data": (saved := Holder(best=best, kept=best, last=best + 1))})
    fresh = Holder(**dict.fromkeys(saved.entries, torch.zeros(600, 600)))
    assert fsdp_ckpt.load("ckpt", {"data": fresh}).findings == []
    assert_same(fresh.entries, saved.entries)
    assert fresh.entries["best"] is fresh.entries["kept"]


def test_a_list_of_arrays_grows_by_arrays():
    fsdp_ckpt.save("ckpt", {"data": (saved := Holder(seen=[np.arange(n) for n in (1, 2, 3)]))})
    fsdp_ckpt.load("ckpt", {"data": (fresh := Holder(seen=[np.zeros(1, int)]))})
    assert [type(array) for array in fresh.entries["seen"]] == [np.ndarray] * 3
    assert_same(fresh.entries, saved.entries)
