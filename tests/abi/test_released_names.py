"""The Python names and command options that the last release's manual shows are still there."""

import importlib
from pathlib import Path

import support.package  # noqa: F401


def test_no_name_argument_or_option_has_gone(cli):
    released = Path(__file__).with_name("released_names.txt").read_text().splitlines()
    present = {fact for _, fact in importlib.import_module("record_names").facts(cli.path)}
    assert len(released) > 100
    assert [fact for fact in released if fact not in present] == []
