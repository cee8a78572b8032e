"""A program built against the last release still compiles, links and means the same.

released.txt has what its headers declared, which the manual gives as the reference for C. The
compiler holds each fact against today's headers, and the linker looks for each function in today's
shared libraries.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import BUILD, ROOT

INCLUDE = ROOT / "lib" / "include"
LIBRARIES = {"fsdp-ckpt": "cc", "fsdp-ckpt-mpi": "mpicc"}
# The caller allocates these, and they have no size field.
FIXED_SIZE = {"fsdp_error"}


def check_struct(name, fields):
    yield f"struct old_{name} {{ {fields} }};"
    declarators = re.sub(r"\(\*(\w+)\)\([^)]*\)|\[\w*\]", r"\1", fields)
    for field in re.findall(r"(\w+)[,;]", declarators):
        old, new = f"((struct old_{name} *)0)->{field}", f"(({name} *)0)->{field}"
        yield (
            f"_Static_assert(offsetof(struct old_{name}, {field}) == offsetof({name}, {field}) && "
            f"__builtin_types_compatible_p(__typeof__({old}), __typeof__({new})), "
            f'"{name}.{field} has changed");'
        )
    if name in FIXED_SIZE:
        yield f'_Static_assert(sizeof(struct old_{name}) == sizeof({name}), "{name} has grown");'


def program(library):
    for line in Path(__file__).with_name("released.txt").read_text().splitlines():
        kind, fact = line.split(" ", 1)
        if kind == "header":
            is_wanted = (fact == "mpi.h") == (library == "fsdp-ckpt-mpi")
        if not is_wanted:
            continue
        if kind == "header":
            yield f"#include <fsdp/{fact}>"
        elif kind == "constant":
            name, value = fact.split(" ", 1)
            yield f'_Static_assert({name} == {value}, "{name} has changed");'
        elif kind == "struct":
            yield from check_struct(*fact.split(" ", 1))
        elif kind == "function":
            name = re.search(r"(\w+)\(", fact)[1]
            yield f"__typeof__({name}) *const uses_{name} = {name};"
        if kind in ("function", "callback"):
            yield fact  # to declare it again in another way is an error
    yield "int main(void) { return 0; }"


def complaints(library, include=INCLUDE, libraries=BUILD / "lib"):
    Path("old.c").write_text("\n".join(program(library)))
    command = [LIBRARIES[library], "-std=c11", f"-I{include}", "old.c"]
    command += [libraries / f"lib{library}.so.0", "-Wl,--allow-shlib-undefined"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stderr if result.returncode != 0 else None


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_released_interface_is_intact(library):
    if library == "fsdp-ckpt-mpi" and not list(BUILD.glob("lib/libfsdp-ckpt-mpi.so*")):
        pytest.skip("built without MPI")
    assert complaints(library) is None


@pytest.mark.parametrize(
    ("header", "old", "new", "named"),
    [
        ("state.h", "} fsdp_save_options;", "uint64_t more; } fsdp_save_options;", None),
        ("base.h", "} fsdp_status;", ", FSDP_ERR_MORE = 999 } fsdp_status;", None),
        ("state.h", "const int64_t *step;", "int more; const int64_t *step;", "options.step"),
        ("jobs.h", "double rtol, atol;", "double atol, rtol;", "fsdp_diff_options.rtol"),
        ("base.h", "uint64_t memory;", "double memory;", "fsdp_resources.memory"),
        ("base.h", "} fsdp_error;", "int more; } fsdp_error;", "fsdp_error has grown"),
        ("base.h", "FSDP_ERR_IO = 3", "FSDP_ERR_IO = 33", "FSDP_ERR_IO"),
        ("jobs.h", "FSDP_DIFF_QUICK UINT64_C(1)", "FSDP_DIFF_QUICK 4", "FSDP_DIFF_QUICK"),
        ("base.h", "uint64_t done_bytes", "uint32_t done_bytes", "fsdp_progress_fn"),
        ("comm.h", "(*release)(void *context)", "(*release)(void)", "fsdp_comm_ops.release"),
        ("base.h", "size_t fsdp_dtype_size", "int fsdp_dtype_size", "fsdp_dtype_size"),
        ("base.h", "fsdp_version(void)", "fsdp_release(void)", "fsdp_version"),
    ],
)
def test_growth_passes_and_a_break_is_named(header, old, new, named):
    path = shutil.copytree(INCLUDE, Path("include")) / "fsdp" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    found = complaints("fsdp-ckpt", include="include")
    assert named in found if named else found is None


def test_a_symbol_that_is_no_longer_exported_is_named():
    library = (BUILD / "lib" / "libfsdp-ckpt.so.0").read_bytes()
    Path("libfsdp-ckpt.so.0").write_bytes(library.replace(b"fsdp_reshard\0", b"fsdp_reshart\0"))
    assert "fsdp_reshard" in complaints("fsdp-ckpt", libraries=Path.cwd())
