"""latest() and prune(), on what trainers save: rollbacks, damage and snapshots of the weights."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsdp_ckpt
from support import DATA, FSDP2, flip, reader, snapshot

pytestmark = pytest.mark.filterwarnings("error")

LARGE = 2**18 + 1  # float64s: over 2 MiB


def state_at(step, size=4):
    return {"model": {"w": np.full(size, float(step))}, "optim": {"m": np.ones(4)}, "step": step}


def save(*steps, name="step-{}", size=4, **options):
    mode = "full" if "." in name else "sharded"
    for step in steps:
        fsdp_ckpt.save(f"run/{name.format(step)}", state_at(step, size), mode=mode, **options)


def names():
    return sorted(name for name in os.listdir("run") if not name.startswith("."))


def prune(keep):
    return [saved.path.name for saved in fsdp_ckpt.prune("run", keep)]


def data_file(path):
    return next(path.glob("shard-*")) if path.is_dir() else path


def edit_manifest(name, **members):
    path = Path("run", name, "manifest.json")
    manifest = reader.open_envelope(path.read_bytes()) | members
    path.write_bytes(reader.seal({k: v for k, v in manifest.items() if v is not None}))


DAMAGE = {
    "lost shard": lambda path: data_file(path).unlink(),
    "short file": lambda path: os.truncate(data_file(path), 3000),
    "empty file": lambda path: os.truncate(data_file(path), 0),
    "flipped data": lambda path: flip(data_file(path), 1_500_000),
    "flipped manifest": lambda path: flip(path / "manifest.json", 200),
    "zeroed manifest": lambda path: (path / "manifest.json").write_bytes(bytes(500)),
    "lost manifest": lambda path: (path / "manifest.json").unlink(),
}
SHOWS_UNREAD = [kind for kind in DAMAGE if kind != "flipped data"]


def job(until, name):
    """The manual's loop. Returns the step that it started from."""
    state = state_at(0, LARGE)
    if path := fsdp_ckpt.latest("run"):
        fsdp_ckpt.load(path, state)
    first = state["step"]
    np.testing.assert_array_equal(state["model"]["w"], first)
    save(*range(first + 100, until + 1, 100), name=name, size=LARGE)
    return first


def test_none_means_that_there_is_no_checkpoint():
    assert fsdp_ckpt.latest("run/deeper") is None
    Path("run/logs").mkdir(parents=True)
    Path("run/train-1.log").write_text("loss")
    assert fsdp_ckpt.latest("run") is None
    save(7, name="last.safetensors", exclude=["optim.*", "step"])
    assert fsdp_ckpt.latest("run") == Path("run/last.safetensors")


def test_a_link_to_storage_that_is_gone_is_no_new_run():
    Path("mount").symlink_to("unmounted")
    for root in ("mount", "mount/run"):
        with pytest.raises(fsdp_ckpt.StorageError, match="leads nowhere"):
            fsdp_ckpt.latest(root)
    Path("run").mkdir()
    Path("run/step-1").symlink_to("../unmounted/step-1")
    with pytest.raises(fsdp_ckpt.DamagedError, match="leads nowhere"):
        fsdp_ckpt.latest("run")


@pytest.mark.parametrize("kind", SHOWS_UNREAD)
def test_latest_warns_of_damage_and_raises_if_all_have_it(cli, kind):
    save(100, 200)
    DAMAGE[kind](Path("run/step-200"))
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="passing over step-200, which is damaged"):
        assert fsdp_ckpt.latest("run") == Path("run/step-100")
    DAMAGE[kind](Path("run/step-100"))
    with pytest.raises(fsdp_ckpt.DamagedError, match="every checkpoint in run is damaged"):
        fsdp_ckpt.latest("run")
    assert "is damaged" in cli.refuses("list", "run", "--latest")
    assert "is damaged" in cli.json("list", "run")["latest_error"]


def test_latest_raises_only_if_an_unreadable_one_may_be_the_latest(cli):
    save(100)
    edit_manifest("step-100", version=99)
    save(200, 300)
    assert fsdp_ckpt.latest("run") == Path("run/step-300")
    edit_manifest("step-300", version=99)
    with pytest.raises(fsdp_ckpt.UnsupportedError, match=r"cannot tell.*step-300"):
        fsdp_ckpt.latest("run")
    assert "cannot tell" in cli.refuses("list", "run", "--latest")


@pytest.mark.parametrize("name", ["step-{}", "step-{}.h5"])
def test_the_latest_follows_each_rollback(cli, name):
    for step, abandoned in [
        (100, []),
        (500, []),
        (200, [500]),
        (300, [500]),
        (150, [200, 300, 500]),
        (400, [200, 300, 500]),
    ]:
        save(step, name=name)
        assert fsdp_ckpt.latest("run").name == name.format(step)
        assert [s.step for s in fsdp_ckpt.list_checkpoints("run") if s.abandoned] == abandoned
    result = cli("list", "run", "--latest")
    assert (result.stdout, result.stderr) == (f"run/{name.format(400)}\n", "")


def test_conversions_older_saves_and_late_snapshots_are_no_rollback(cli):
    save(100, 500, 200)
    edit_manifest("step-200", origin=None)
    cli("reshard", "run/step-100", "run/step-100-w2", "--world-size", 2)
    save(300, name="weights-{}.h5", exclude="optim.*")
    assert fsdp_ckpt.latest("run") == Path("run/step-500")


def test_a_rollback_counts_in_a_copy_and_against_older_saves():
    save(100, 500)
    edit_manifest("step-500", origin=None)
    save(200)
    for name in ("step-200", "step-500", "step-100"):
        shutil.copytree(f"run/{name}", f"copy/{name}", copy_function=shutil.copy)
    assert fsdp_ckpt.latest("copy") == Path("copy/step-200")


def test_a_damaged_rollback_does_not_bring_back_the_abandoned_step():
    save(100, 500, 200)
    DAMAGE["lost shard"](Path("run/step-200"))
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="step-200"):
        assert fsdp_ckpt.latest("run") == Path("run/step-100")
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="step-200"):
        assert prune(1) == []


def test_an_abandoned_step_stays_uncounted_until_the_run_has_passed_it():
    save(100, 500)
    for step, left in [(200, [100, 200, 500]), (300, [200, 300, 500]), (600, [300, 600])]:
        save(step)
        prune(2)
        assert names() == [f"step-{n}" for n in left]
        assert fsdp_ckpt.latest("run") == Path(f"run/step-{step}")


@pytest.mark.parametrize("name", ["step-{}", "step-{}.h5"])
def test_a_run_that_reaches_an_abandoned_step_sets_it_aside(name):
    save(100, 300, name=name, size=LARGE)
    Path("run/best").symlink_to(name.format(300))
    before = sorted(snapshot("run").values())
    save(200, name=name, size=LARGE)
    assert job(400, name) == 200
    assert Path("run/best").resolve() == Path("run/set-aside", name.format(300)).resolve()
    prune(1)
    assert names() == ["best", "set-aside", name.format(400)]
    assert set(snapshot("run/set-aside").values()) < set(before)
    np.testing.assert_array_equal(fsdp_ckpt.open("run/best")["model.w"][:], 300)


def test_a_sound_checkpoint_that_is_not_abandoned_still_refuses_a_save():
    save(100, 200)
    save(900, name="teacher-7b")
    save(300)
    before = snapshot("run")
    for name in ("step-200", "teacher-7b"):
        with pytest.raises(fsdp_ckpt.ExistsError):
            save(1, name=name)
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, "step-{}") for kind in DAMAGE]
    + [(kind, "step-{}.h5") for kind in ("short file", "empty file", "flipped data")],
)
def test_the_loop_gets_past_a_damaged_step_and_keeps_its_files(kind, name):
    job(200, name)
    damaged = Path("run", name.format(200))
    for places in (1, 2):
        DAMAGE[kind](damaged)
        files = set(snapshot("run").values())
        if kind == "flipped data":
            with pytest.raises(fsdp_ckpt.DamagedError):
                job(200, name)
        with pytest.warns(fsdp_ckpt.CheckpointWarning, match="passing over"):
            assert job(200, name) == 100
        assert files <= set(snapshot("run").values())
        assert len(os.listdir("run/set-aside")) == places
    aside = snapshot("run/set-aside")
    assert job(300, name) == 200
    assert prune(1) == [name.format(100), name.format(200)]
    assert snapshot("run/set-aside") == aside
    assert sorted(os.listdir("run")) == ["set-aside", name.format(300)]


def test_what_the_trainer_has_put_beside_a_save_stays_there():
    save(1)
    DAMAGE["lost manifest"](Path("run/step-1"))
    Path("run/step-1/config.json").write_text("{}")
    report = fsdp_ckpt.async_save("run/step-1/", state_at(1)).result()
    assert any("is now at" in found.message for found in report.findings)
    assert Path("run/step-1/config.json").exists()
    assert len(os.listdir("run/set-aside/step-1")) == 1


def test_an_unfinished_dcp_save_is_set_aside_too():
    shutil.copytree(FSDP2, "run/step-1", ignore=shutil.ignore_patterns(".metadata"))
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="step-1, which is incomplete"):
        assert fsdp_ckpt.latest("run") is None
    save(1)
    assert len(os.listdir("run/set-aside/step-1")) == 3


def test_a_restored_file_voids_the_record_of_its_damage():
    job(200, "step-{}")
    DAMAGE["flipped data"](Path("run/step-200"))
    with pytest.raises(fsdp_ckpt.DamagedError):
        job(200, "step-{}")
    record = Path("run/step-200/manifest.damaged")
    os.utime(record, ns=(0, record.stat().st_mtime_ns - 10**8))  # beyond the clock's tick
    DAMAGE["flipped data"](Path("run/step-200"))
    assert job(300, "step-{}") == 200
    prune(1)
    assert names() == ["step-300"]


@pytest.mark.parametrize("name", ["step-{}", "step-{}.h5"])
def test_prune_verifies_the_single_one_that_it_leaves(cli, name):
    save(1, 2, 3, 4, name=name, size=LARGE)
    for step in (3, 4):
        DAMAGE["flipped data"](Path("run", name.format(step)))
    before = snapshot("run")
    assert "would remove 1 of 4" in cli("prune", "run", "--keep", 1, "--dry-run").stdout
    assert snapshot("run") == before
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="is damaged"):
        assert prune(1) == [name.format(1)]
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="passing over"):
        assert fsdp_ckpt.latest("run").name == name.format(2)


def test_snapshots_of_the_weights_are_counted_apart(cli):
    save(800, 900, 1000)
    save(1000, 1100, 1200, 1300, name="weights-{}.h5", exclude="optim.*")
    assert prune(2) == ["step-800", "weights-1000.h5", "weights-1100.h5"]
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="no optimizer state") as heard:
        assert fsdp_ckpt.latest("run") == Path("run/step-1000")
    assert len(heard) == 2
    assert "weights-1300.h5, which has no optimizer" in cli("list", "run", "--latest").stderr


ONES = np.ones(2)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"solver": {"state": {}, "param_groups": [{"lr": 0.1, "params": [0]}]}}, True),
        ({"optimizer.param_groups.w.lr": 0.1}, True),
        ({"app": {"state.w.exp_avg": ONES}}, True),
        ({"optimizer_states": [{"m": ONES}]}, True),
        ({"opt": {"m": ONES}}, True),
        ({"args": {"optimizer": "adamw", "optim": {"lr": 0.1}}}, False),
        ({"head": {"optimal_transport": ONES, "opt": {"weight": ONES}}}, False),
    ],
)
def test_optimizer_state_is_known_in_its_usual_forms(cli, extra, expected):
    fsdp_ckpt.save("run/a", {"w": ONES} | extra)
    cli("merge", "run/a", "run/b.pt")
    cli("reshard", "run/a", "run/c", "--world-size", 2, "--format", "dcp")
    assert [saved.has_optimizer for saved in fsdp_ckpt.list_checkpoints("run")] == [expected] * 3


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("accelerate-fsdp2-w2", True),
        ("dcp-fsdp1-w4", True),
        ("torch-mmengine", True),
        ("ranks-dtensor-w2", False),
        ("safetensors-indexed", False),
    ],
)
def test_and_in_what_others_wrote(sample, expected):
    (saved,) = fsdp_ckpt.list_checkpoints(DATA / sample)
    assert saved.has_optimizer == expected


@pytest.mark.parametrize("name", ["step-{}.h5", "step-{}.pt"])
def test_a_file_that_has_lost_its_beginning_is_damaged_and_no_new_run(name):
    save(100, name=name, size=LARGE)
    with open(Path("run", name.format(100)), "r+b") as file:
        file.write(bytes(4096))
    with pytest.raises(fsdp_ckpt.DamagedError, match="in no known format"):
        fsdp_ckpt.latest("run")
    save(100, name=name)
    assert os.listdir("run/set-aside") == [name.format(100)]


def test_numbers_of_another_series_and_a_late_best_are_no_rollback():
    for name in ("step-1000", "step-2000", "epoch-1", "step-3000", "epoch-2", "step-4000"):
        fsdp_ckpt.save(f"run/{name}", state_at(0) | {"step": None})
    fsdp_ckpt.save("run/best", state_at(1000))
    assert fsdp_ckpt.latest("run").name == "step-4000"
    prune(3)
    assert {"step-2000", "step-3000", "step-4000"} <= set(names())


def test_a_shard_that_was_out_of_reach_leaves_no_record():
    save(100)
    shard = data_file(Path("run/step-100"))
    Path("disk").mkdir()
    shard.symlink_to(shard.rename("disk/shard").absolute())
    os.rename("disk", "away")
    with pytest.raises(fsdp_ckpt.DamagedError):
        fsdp_ckpt.load("run/step-100", state_at(0))
    os.rename("away", "disk")
    assert fsdp_ckpt.latest("run").name == "step-100"


def test_the_loop_gets_past_a_snapshot_of_the_weights():
    save(500)
    save(600, exclude="optim.*")
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="which has no optimizer state$"):
        assert fsdp_ckpt.latest("run").name == "step-500"
    save(600, exclude="optim.*")
    assert os.listdir("run/set-aside") == ["step-600"]


@pytest.mark.parametrize("kind", ["link", "dcp"])
def test_the_loop_gets_past_damage_behind_a_link_and_in_dcp(cli, kind):
    save(100, size=LARGE)
    fsdp_ckpt.save("slow", state_at(200, LARGE))
    if kind == "link":
        os.symlink("../slow", "run/step-200")
    else:
        cli("reshard", "slow", "run/step-200", "--world-size", 1, "--format", "dcp")
    flip(max(Path("run/step-200").iterdir(), key=os.path.getsize), 1_500_000)
    with pytest.raises(fsdp_ckpt.DamagedError):
        job(300, "step-{}")
    with pytest.warns(fsdp_ckpt.CheckpointWarning, match="step-200, which is damaged"):
        assert job(300, "step-{}") == 100
    assert os.listdir("run/set-aside/step-200")
