"""What the Python tests share."""

import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
BUILD = Path(os.environ.get("FSDP_BUILD", ROOT / "build")).resolve()
FSDP2 = DATA / "dcp-fsdp2-w3" / "ckpt"
SHOWCASE = DATA / "native-v1" / "none"


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def snapshot(directory):
    """Every file under the directory, with a digest of its contents."""
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}
