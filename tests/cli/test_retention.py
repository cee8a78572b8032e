"""List finds the newest complete checkpoint, and prune removes only old ones of ours."""

import os
import shutil
from pathlib import Path

import pytest

from support import DATA, FSDP2, SHOWCASE, reader, snapshot

WEIGHTS = DATA / "safetensors-single" / "ckpt.safetensors"
RUNNING = "manifest.0123456789abcdef.tmp"


@pytest.fixture
def save(cli):
    def save_all(*names):
        for name in names:
            if name.endswith(".h5"):
                cli("merge", WEIGHTS, f"run/{name}")
            else:
                cli("reshard", WEIGHTS, f"run/{name}", "--world-size", 2)

    return save_all


def save_at(cli, name, step):
    """As a trainer saves: with the step in the manifest, unless it is None."""
    cli("reshard", WEIGHTS, f"run/{name}", "--world-size", 1)
    if step is not None:
        path = Path("run", name, "manifest.json")
        path.write_bytes(reader.seal(reader.open_envelope(path.read_bytes()) | {"step": step}))


def listed(cli, key):
    return [entry[key] for entry in cli.json("list", "run")["checkpoints"]]


def names():
    return sorted(os.listdir("run"))


def test_the_order_is_by_step_and_not_by_name_or_time(cli, save):
    save("step-1000-w8", "final", "ckpt_90.h5", "200", "2026-01-02")
    assert listed(cli, "name") == ["final", "2026-01-02", "ckpt_90.h5", "200", "step-1000-w8"]
    assert listed(cli, "step") == [None, None, 90, 200, 1000]
    assert listed(cli, "world_size") == [2, 2, 1, 2, 2]
    assert listed(cli, "bytes")[3] == sum(f.stat().st_size for f in Path("run/200").iterdir())
    assert cli("list", "run/", "--latest").stdout == "run/step-1000-w8\n"


def test_a_recorded_step_beats_the_name(cli):
    shutil.copytree(SHOWCASE, "run/step-1")
    assert listed(cli, "step") == [cli.json("inspect", SHOWCASE)["step"]] != [1]


def test_only_a_complete_checkpoint_is_latest_or_counts_as_kept(cli, save):
    save("step-1", "step-2", "step-3", "step-4", "step-5", "step-6.h5")
    Path("run/step-3/manifest.json").rename(f"run/step-3/{RUNNING}")
    next(Path("run/step-4").glob("shard-00001*")).unlink()
    os.truncate(next(Path("run/step-5").glob("shard-00001*")), 3000)
    os.truncate("run/step-6.h5", 3000)
    assert listed(cli, "condition") == ["complete"] * 2 + ["incomplete"] + ["damaged"] * 3
    result = cli("list", "run", "--latest")
    assert result.stdout == "run/step-2\n"
    assert result.stderr.count("passing over") == 4
    cli("prune", "run", "--keep", 1)
    assert names() == ["step-2", "step-3", "step-4", "step-5", "step-6.h5"]


def test_prune_keeps_the_highest_steps(cli, save):
    save("step-20", "step-9", "step-30.h5", "step-100", "step-100.h5", "step-40")
    before = snapshot("run")
    assert "would remove run/step-9 (" in cli("prune", "run", "--keep", 2, "--dry-run").stdout
    assert snapshot("run") == before
    entries = cli.json("prune", "run", "--keep", 2)["checkpoints"]
    assert [e["name"] for e in entries if e["removed"]] == ["step-9", "step-20", "step-30.h5"]
    assert names() == ["step-100", "step-100.h5", "step-40"]
    assert snapshot("run").items() <= before.items()
    assert cli("list", "run", "--latest").stdout == "run/step-100\n"


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_that_went_back_keeps_its_last_saves(cli, recorded):
    for step in (800, 900, 1000, 500, 600, 700):
        save_at(cli, f"step-{step}", step if recorded else None)
        cli("prune", "run", "--keep", 2)
    assert names() == ["step-1000", "step-600", "step-700", "step-900"]
    result = cli("list", "run", "--latest")
    assert result.stdout == "run/step-1000\n"
    assert "step-700 was saved after step-1000" in result.stderr
    for step in (1100, 1200):
        save_at(cli, f"step-{step}", step if recorded else None)
    cli("prune", "run", "--keep", 2)
    assert names() == ["step-1100", "step-1200"]
    assert cli("list", "run", "--latest").stderr == ""


def test_steps_that_restart_with_each_epoch_do_not_cost_the_last_save(cli, save):
    save("epoch1-step900", "epoch2-step100", "epoch2-step200")
    cli("prune", "run", "--keep", 1)
    assert names() == ["epoch1-step900", "epoch2-step200"]


def test_a_name_among_numbers_stays_and_takes_no_others_place(cli):
    for name, step in (("step-1", 1), ("best", 1), ("step-2", 2), ("step-3", 3), ("final", 4)):
        save_at(cli, name, step)
    cli("merge", "run/step-1", "run/export-7b.h5")
    cli("prune", "run", "--keep", 2)
    assert names() == ["best", "export-7b.h5", "final", "step-2", "step-3"]


def test_without_steps_the_time_of_the_commit_decides(cli, save):
    save("b", "c", "a")
    os.utime("run/a/manifest.json", (0, 0))
    cli("prune", "run", "--keep", 1)
    assert names() == ["a"]


def test_prune_spares_what_is_not_an_old_checkpoint_of_ours(cli, save):
    save("final", "step-1", "step-2", "step-8", ".step-3", "../elsewhere", "logs/step-1")
    Path("run/step-1", RUNNING).touch()
    Path("run/best").symlink_to("step-2")
    Path("run/step-4").symlink_to("../elsewhere")
    Path("run/step-5").mkdir()
    Path("run/step-5/manifest.json").write_text('{"name": "a web app"}')
    shutil.copytree(FSDP2, "run/step-9")
    shutil.copy(WEIGHTS, "run/step-6.safetensors")
    os.mkfifo("run/step-7")
    before = snapshot("."), names()
    output = cli("prune", "run", "--keep", 1).stdout
    assert (snapshot("."), names()) == before
    assert output.count("spared") == 6
    assert cli("list", "run", "--latest").stdout == "run/step-9\n"


def test_a_stranger_in_a_pruned_directory_stays(cli, save):
    save("step-1", "step-2")
    Path("run/step-1/config.json").write_text("{}")
    cli("prune", "run", "--keep", 1)
    assert os.listdir("run/step-1") == ["config.json"]
    assert listed(cli, "name") == ["step-2"]


def test_odd_names_are_escaped_except_for_a_script(cli, save):
    name = '\x1b[2J"é-1'
    save(name)
    assert "\x1b" not in cli("list", "run").stdout
    assert listed(cli, "name") == [name]
    assert cli("list", "run", "--latest").stdout == f"run/{name}\n"


def test_mistakes_are_refused(cli, save):
    assert "does not exist" in cli.refuses("list", "run")
    Path("run").mkdir()
    assert cli.json("list", "run") == {"latest": None, "checkpoints": []}
    assert "no complete checkpoint" in cli.refuses("list", "run", "--latest")
    save("step-1")
    assert "--keep" in cli.refuses("prune", "run")
    assert "--keep" in cli.refuses("prune", "run", "--keep", 0)
    assert "is a checkpoint itself" in cli.refuses("prune", "run/step-1", "--keep", 1)
    cli("verify", "run/step-1")
    for checkpoint in (FSDP2, DATA / "accelerate-fsdp2-w2" / "ckpt"):
        assert "is a checkpoint itself" in cli.refuses("list", checkpoint, "--latest")


def test_a_final_save_in_the_root_does_not_hide_the_steps(cli):
    shutil.copytree(DATA / "accelerate-fsdp2-w2" / "ckpt", "run")
    shutil.copytree(FSDP2, "run/checkpoint-5")
    assert cli("list", "run", "--latest").stdout == "run/checkpoint-5\n"


def test_files_beside_a_save_do_not_make_it_the_latest(cli, save):
    shutil.copytree(DATA / "ranks-dtensor-w2" / "ckpt", "run/step-2")
    assert cli("list", "run", "--latest").stdout == "run/step-2\n"
    save("step-1")
    result = cli("list", "run", "--latest")
    assert (result.stdout, "passing over step-2" in result.stderr) == ("run/step-1\n", True)
