"""Reading and writing files safely."""

import os
import tempfile
from pathlib import Path


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: it must name a file in a folder that exists and is writable")


def read_bounded(path: Path, most_bytes: int) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    if path.stat().st_size > most_bytes:
        raise ValueError(f"{path} is past the limit of {most_bytes:,} bytes")
    return path.read_bytes()


def write_whole(path: Path, content: bytes) -> None:
    """An interrupted write leaves the old file as it was."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
