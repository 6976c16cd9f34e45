"""The files that a run leaves, and writing one so that a crash leaves either the old one or the new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

POLICY, STATE, SUMMARY, PLOT = "checkpoint.npz", "resume.npz", "result.json", "curve.png"
OUTPUTS = POLICY, STATE, SUMMARY, PLOT


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
