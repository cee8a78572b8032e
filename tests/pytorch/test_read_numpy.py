"""A NumPy learning rate and random state, as stock torch saves them."""

import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run

import fsdp_ckpt


def state_of(seed, rank):
    return {
        "lr": np.float64(seed / 7),
        "weights": np.arange(300_000.0).reshape(600, 500).T * seed,
        "rng": np.random.RandomState(seed + rank).get_state(),
        "w": torch.ones(2),
    }


def test_every_stock_format_loads_without_trust():
    def ranks(rank):
        dcp.save(state_of(1, 0), checkpoint_id="dcp")
        torch.save(state_of(1, 0), f"zip-{rank}.pt")
        torch.save(state_of(1, 0), f"legacy-{rank}.pt", _use_new_zipfile_serialization=False)
        torch.save(state_of(1, rank), f"ranks/rank_{rank}.pt")
        dist.barrier()
        for path, whose in [("dcp", 0), ("zip-0.pt", 0), ("legacy-0.pt", 0), ("ranks", rank)]:
            state, expected = state_of(5, rank), state_of(1, whose)
            assert fsdp_ckpt.load(path, state).untrusted == []
            assert torch.equal(state.pop("w"), expected.pop("w"))
            np.testing.assert_equal(state, expected)

    os.mkdir("ranks")
    run(2, ranks)
