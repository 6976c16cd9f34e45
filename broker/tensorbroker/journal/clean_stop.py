"""How long each log was when the broker stopped. Without this, a copy that was cut short would pass for a crash."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tensorbroker import _posix
from tensorbroker.journal.records import Draft, Record, scan
from tensorbroker.journal.sink import OpenFiles, rewrite

NAME = "STOPPED"

Ends = dict[tuple[str, str], tuple[int, int]]
"""The number and the size of each log's newest file, by its volume's name and its suffix."""


def write(folder: Path, files: Iterable[tuple[Path, int]], durable: bool) -> None:
    logs = [(path.parent.name, path.suffix, int(path.stem), size) for path, size in files]
    for _ in rewrite(folder / NAME, [Draft.of({"type": "stopped", "logs": logs})], durable, OpenFiles()):
        pass


def read(folder: Path) -> Ends:
    """The file holds no data, so one that is absent or damaged only leaves the logs unchecked."""
    with contextlib.suppress(FileNotFoundError, KeyError, OverflowError, TypeError, ValueError):
        for record in scan(folder / NAME):
            if isinstance(record, Record):
                return {
                    (name, suffix): (int(number), int(size)) for name, suffix, number, size in record.header["logs"]
                }
    return {}


def forget(folder: Path) -> None:
    """Must come before any log changes."""
    with contextlib.suppress(OSError):
        (folder / NAME).unlink()
        _posix.sync_folder(folder)
