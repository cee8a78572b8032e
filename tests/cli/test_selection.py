import pytest

from support import DATA, FSDP2, SHOWCASE, dcp, flip, reader


def names(cli, *args):
    info = cli.json("inspect", *args)
    return sorted([*info["tensors"], *info["values"]])


@pytest.mark.parametrize("source", [FSDP2, DATA / "dcp-old-torch" / "ckpt"], ids=["nested", "flat"])
def test_select_takes_nesting_and_dotted_names_alike(cli, source):
    assert names(cli, source, "--select", "model.layers") == [
        "0.down.weight",
        "0.up.bias",
        "0.up.weight",
        "1.weight",
    ]
    assert names(cli, source, "--select", "optim.state.norm.bias") == [
        "exp_avg",
        "exp_avg_sq",
        "step",
    ]
    assert "nothing under 'mod'" in cli.refuses("inspect", source, "--select", "mod")


def test_globs_apply_after_select_and_match_dots(cli):
    options = [
        "--select=model",
        "--include",
        "l*.weight",
        "--include",
        "frozen",
        "--exclude",
        "*.up.*",
    ]
    assert names(cli, FSDP2, *options) == [
        "frozen",
        "layers.0.down.weight",
        "layers.1.weight",
        "lm_head.weight",
    ]


def test_a_pruned_list_keeps_its_names(cli):
    cli("merge", FSDP2, "one.h5", "--include", "optim.param_groups.1.lr")
    assert reader.Checkpoint("one.h5").tree == {"optim": {"param_groups": {1: {"lr": 0.005}}}}
    cli("merge", FSDP2, "list.h5", "--select", "optim.param_groups", "--include", "*.lr")
    assert reader.Checkpoint("list.h5").tree == [{"lr": 0.0025}, {"lr": 0.005}]


def test_a_tie_outlives_its_first_name(cli):
    cli("merge", SHOWCASE, "one.h5", "--include", "model.tied")
    assert [name for name, _ in reader.Checkpoint("one.h5").named_tensors()] == ["model.tied"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--select", "weights"], "the top level has model, optim"),
        (["--select", "step"], "not a subtree"),
        (["--include", "embed*"], "select nothing"),
        (["--exclude", "*"], "select nothing"),
    ],
)
def test_selecting_nothing_is_an_error(cli, options, words):
    assert words in cli.refuses("merge", FSDP2, "out.h5", *options)


def test_no_pattern_hides_a_damaged_subtree_that_it_might_match(cli):
    dcp.write("ckpt", {"scheduler": {"inner": {"gamma": 0.5}}, "step": 2})
    flip("ckpt/__0_0.distcp", 60)
    for options in (
        ["--include", "scheduler.*"],
        ["--include", "*gamma"],
        ["--select", "scheduler.inner"],
    ):
        assert "'scheduler'" in cli.refuses("merge", "ckpt", "out.h5", *options, "--include", "s*p")
    assert names(cli, "ckpt", "--include", "st*") == ["step"]
    assert names(cli, "ckpt", "--exclude", "scheduler.*") == ["step"]


def test_excluding_renames_nothing(cli):
    dcp.write("ckpt", {"list": [5, {"a": 1}]})
    assert names(cli, "ckpt", "--exclude", "list.1.a") == ["list.0"]
