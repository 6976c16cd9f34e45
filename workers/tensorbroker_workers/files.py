"""The files that a run leaves, and writing one so that a crash leaves either the old one or the new one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorbroker_workers.errors import Mistake

POLICY, STATE, SUMMARY, PLOT = "checkpoint.npz", "resume.npz", "result.json", "curve.png"
OUTPUTS = POLICY, STATE, SUMMARY, PLOT


def require_writable(directory: Path) -> None:
    """Makes the directory. One that can't be written must fail before the run, not at its end."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise Mistake(f"can't write to {directory}: {error.strerror}") from None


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
