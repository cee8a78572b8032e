import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import DATA, FSDP2, SHOWCASE, flip
from support.raw_safetensors import entry, write


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_table_folds_repeated_layers(cli):
    tensors = {
        f"layers.{i}.experts.{j}.w": np.zeros((4, 2), "f2") for i in range(12) for j in range(2)
    }
    tensors |= {f"layers.{i}.norm": np.zeros(3 if i == 5 else 4, "f4") for i in range(12)}
    tensors |= {f"odd.{i}.{i}": np.zeros(1, "u1") for i in range(2)}
    save_file(tensors, "in.safetensors")
    shown = rows(cli("inspect", "in.safetensors").stdout)
    assert "contents 38 tensors (241 elements, 574 B) and 0 values" in shown
    assert sorted(shown[shown.index("TENSOR DTYPE SHAPE SIZE EACH STORED AS") + 1 :]) == [
        "layers.5.norm float32 [3] 12 B whole",
        "layers.{0..11}.experts.{0,1}.w float16 [4, 2] 16 B whole",
        "layers.{0..4,6..11}.norm float32 [4] 16 B whole",
        "odd.{0,1}.{0,1} (2 of these) uint8 [1] 1 B whole",
    ]
    assert cli("inspect", "in.safetensors", "--all").stdout.count("whole") == 38


def test_the_text_shows_ties_placements_and_pieces(cli):
    shown = rows(cli("inspect", SHOWCASE, "--shards").stdout)
    assert {
        "format hdf5, local, world size 3",
        "step 7",
        "model.grid int32 [5, 210] 4.10 KiB 3 pieces, dim 1",
        "model.tied int32 [5, 210] 4.10 KiB tied to model.grid",
        "model.a/b\\x09\\#é bool [] 1 B replicated",
        "loader.seed@{0..2} int64 [] 8 B per rank",
        "values.inf -inf",
        "model.grid [0:5, 70:140] 1",
    } <= set(shown)


def test_json_keeps_numbers_and_text_exact(cli):
    info = cli.json("inspect", SHOWCASE, "--shards")
    assert (info["format"], info["kind"], info["world_size"], info["step"]) == (
        "hdf5",
        "local",
        3,
        7,
    )
    assert repr(info["values"]["values.list"]) == "[1.0, [], None]"
    assert info["values"]["values.big"] == -(2**128)
    assert info["values"]["values.odd text"] == "a\0\ud800"
    assert (info["values"]["values.25"], info["values"]["values.25~12"]) == ("int key", "str key")
    assert info["other_values"]["values.inf"] == "-inf"
    assert info["tensors"]["model.tied"]["tied_to"] == "model.grid"
    assert info["tensors"]["model.b"]["flat"] == {"unit": "unit", "size": 12, "offset": 8}
    assert info["tensors"]["model.grid"]["pieces"][2] == {
        "file": 2,
        "offset": [0, 140],
        "shape": [5, 70],
    }
    assert {
        "name": "loader.position",
        "rank": 2,
        "world_size": 3,
        "role": "per_rank",
        "value": 20,
    } in info["per_rank"]


def test_what_a_format_does_not_store_is_null(cli):
    info = cli.json("inspect", FSDP2)
    assert (info["format"], info["world_size"], info["fingerprint"]) == ("dcp", None, None)
    assert info["tensors"]["model.frozen"]["crc64"] is None
    assert info["tensors"]["model.frozen"]["placement"] is None


def test_only_metadata_is_read_unless_asked(cli):
    shutil.copytree(SHOWCASE, "ckpt")
    flip(next(Path("ckpt").glob("shard-00001-*")), 2500)
    next(Path("ckpt").glob("shard-00002-*")).unlink()
    assert "shard-00002" in cli("inspect", "ckpt", "--checksums").stderr
    assert "ckpt/shard-0000" in cli.refuses("inspect", "ckpt", "--stats")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i8", "c8", "?"])
def test_stats_agree_with_numpy(cli, dtype):
    array = (np.random.default_rng(2).normal(size=700_001) * 30).clip(
        0 if dtype == "u2" else -99, 99
    )
    array = array.astype(dtype) * (1 + 1j if dtype == "c8" else True)
    is_float = array.dtype.kind in "fc"
    if is_float:
        array[[5, 600_000, 700_000]] = [np.nan, np.inf, -np.inf]
    save_file({"x": array}, "in.safetensors")
    finite = array[np.isfinite(array)]
    finite = np.abs(finite.astype("c16")) if dtype == "c8" else finite.astype("f8")
    expected = {"min": finite.min(), "max": finite.max(), "mean": finite.mean()}
    expected |= {"l2": np.linalg.norm(finite), "nan": int(is_float), "inf": 2 * is_float}
    stats = cli.json("inspect", "in.safetensors", "--stats")["tensors"]["x"]["stats"]
    assert stats == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(
    ("dtype", "largest", "smallest", "nans", "infs"),
    [
        ("F8_E4M3", 448, 2**-9, 2, 0),
        ("F8_E4M3FNUZ", 240, 2**-10, 1, 0),
        ("F8_E5M2", 57344, 2**-16, 6, 2),
        ("F8_E5M2FNUZ", 57344, 2**-17, 1, 0),
        ("F8_E8M0", 2.0**127, 2.0**-126, 1, 0),
        ("BF16", (2 - 2**-7) * 2.0**127, 2.0**-133, 254, 2),
    ],
)
def test_small_floats_have_their_published_ranges(cli, dtype, largest, smallest, nans, infs):
    patterns = np.arange(65536, dtype="<u2") if dtype == "BF16" else np.arange(256, dtype="u1")
    size = patterns.nbytes
    header = {
        "all": entry(0, size, dtype, [patterns.size]),
        "one": entry(size, size + patterns.itemsize, dtype, []),
    }
    tensors = cli.json(
        "inspect", write(header, patterns.tobytes() + patterns[1].tobytes()), "--stats"
    )["tensors"]
    stats = tensors["all"]["stats"]
    assert (stats["max"], stats["nan"], stats["inf"]) == (largest, nans, infs)
    assert tensors["one"]["stats"]["min"] == smallest


def test_an_empty_tensor_has_no_extremes(cli):
    stats = cli.json("inspect", SHOWCASE, "--stats")["tensors"]["model.empty"]["stats"]
    assert stats == {"min": None, "max": None, "mean": None, "l2": 0.0, "nan": 0, "inf": 0}


def test_names_and_values_cannot_drive_the_terminal(cli):
    save_file({"\x1b[2J\x9b": np.array([math.nan], "f4")}, "in.safetensors")
    texts = [
        cli("inspect", "in.safetensors").stdout,
        cli("inspect", "in.safetensors", "--json").stdout,
        cli("verify", "in.safetensors", "--finite", status=1).stdout,
        cli("inspect", DATA / "dcp-views" / "ckpt").stdout,
    ]
    assert not {"\x1b", "\x9b"} & set("".join(texts))
