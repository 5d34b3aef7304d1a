"""Writing files safely."""

import tempfile
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """An interrupted write leaves the old file as it was."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
