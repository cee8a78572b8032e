"""The example trainer, the demo, and using an installed library."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import BUILD, ROOT, reader


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_a_resumed_run_is_bit_identical_to_one_that_never_stopped(trainer):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", trainer(4, 100, "straight"))]
    assert losses[-1] < losses[0] / 4
    trainer(4, 37, "stopped")
    trainer(4, 100, "resumed", "stopped")
    straight = reader.Checkpoint("straight").tree
    assert reader.Checkpoint("resumed").tree == straight
    assert reader.Checkpoint("stopped").tree["model"] != straight["model"]


def test_another_world_size_resumes_with_exactly_the_saved_state(trainer):
    trainer(4, 10, "four")
    assert "skipped 'rng'" in trainer(3, 10, "three", "four")
    four, three = reader.Checkpoint("four").tree, reader.Checkpoint("three").tree
    assert three | {"rng": None} == four | {"rng": None}


def test_the_demo(trainer):
    text = output_of(ROOT / "docs/examples/demo", BUILD, "demo")
    assert text.count("\nequal") == 3
    assert "on 3 ranks" in text


@pytest.fixture
def installed():
    output_of("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", Path.cwd() / "root")
    return next(Path("root").resolve().rglob("fsdp-ckpt.pc")).parents[1]


def test_the_manuals_program_builds_against_an_installation(installed):
    environment = os.environ | {
        "PKG_CONFIG_PATH": str(installed / "pkgconfig"),
        "PKG_CONFIG_SYSROOT_DIR": str(Path("root").resolve()),
        "LD_LIBRARY_PATH": str(installed),
    }
    flags = output_of("pkg-config", "--cflags", "--libs", "fsdp-ckpt", env=environment).split()
    Path("main.c").write_text(
        re.search(r"```c\n(.*?)```", (ROOT / "docs/c-api.md").read_text(), re.S)[1]
    )
    output_of("cc", "-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", *flags)
    assert output_of("./a.out", env=environment) == "step 100, weight[1][2] = 6\n"
    program = next(Path("root").rglob("bin/fsdp-ckpt"))
    assert "ok" in output_of(program, "verify", "step-100", env=environment)


def test_the_headers_serve_cplusplus(installed):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    Path("main.cc").write_text("#include <fsdp/fsdp.h>\nint main() { return !fsdp_version(); }\n")
    include = next(Path("root").rglob("include"))
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{include}", f"-L{installed}"]
    output_of("c++", "main.cc", *flags, "-lfsdp-ckpt")
    assert output_of("./a.out", env=os.environ | {"LD_LIBRARY_PATH": str(installed)}) == ""


def test_the_library_exports_its_headers_and_nothing_else(installed):
    headers = "".join(
        path.read_text() for path in Path("root").rglob("fsdp/*.h") if path.name != "mpi.h"
    )
    declared = set(re.findall(r"^FSDP_API [^(]*?(\w+)\(", headers, re.M))
    library = installed / "libfsdp-ckpt.so"
    assert (
        set(output_of("nm", "-D", "--defined-only", "--format=just-symbols", library).split())
        == declared
    )
    assert "mpi" not in output_of("ldd", library)
