"""The check of layers finds what it is for."""

from pathlib import Path

from lint import layers


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_an_include_of_a_later_folder_or_of_a_format_is_a_breach():
    write(
        {
            "lib/util/a.c": '#include "util/a.h"\n#include "tree/node.h"\n',
            "lib/ops/b.c": '#include "formats/formats.h"\n#include "formats/hdf5/tree.h"\n',
            "formats/common/zip/c.h": '#include "copy/sink.h"\n#include "ops/b.h"\n',
        }
    )
    assert list(layers.check_includes(Path())) == [
        "formats/common/zip/c.h may not include ops/b.h",
        "lib/ops/b.c may not include formats/hdf5/tree.h",
        "lib/util/a.c may not include tree/node.h",
    ]


def test_a_file_call_or_a_format_outside_its_folder_is_a_breach():
    write(
        {
            "lib/storage/a.c": "unlink(path);\n",
            "lib/ops/b.c": '/* stat() */ ops->read(f("open()")); x = &fsdp_dcp_format;\n',
            "formats/dcp/c.c": "x = &fsdp_dcp_format; if (stat(path, &info)) {}\n",
        }
    )
    assert list(layers.check_subjects(Path())) == [
        "formats/dcp/c.c may not call stat(); go through lib/storage",
        "lib/ops/b.c may not name fsdp_dcp_format; ask the format table",
    ]


def test_a_cycle_through_a_late_import_is_a_breach():
    write({"p/a.py": "from .sub import b\n", "p/sub/b.py": "import os\n"})
    assert list(layers.check_imports(Path("p").resolve())) == []
    write({"p/sub/b.py": "def f():\n    from ..a import x\n"})
    (breach,) = layers.check_imports(Path("p").resolve())
    assert "a.py -> sub/b.py" in breach
