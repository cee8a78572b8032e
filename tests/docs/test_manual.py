"""The manual's links lead somewhere, and the commands of its guides work."""

import os
import re
import shutil
import subprocess

import pytest

from support import BUILD, FSDP2, ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:lib|cli|formats|tests)/[\w/.-]*)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme
    ] == []


@pytest.mark.parametrize("guide", ["convert.md", "ci.md"])
def test_a_guides_commands_work(guide):
    shutil.copytree(FSDP2, "step-1000")
    os.mkdir("base-model")
    with open("base-model/config.json", "w") as config:
        config.write('{"model_type": "llama"}')
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / guide).read_text(), re.S)
    assert len(blocks) > 3
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", "".join(blocks)],
        env=os.environ | {"PATH": f"{BUILD / 'cli'}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
