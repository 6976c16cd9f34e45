"""Keeps --out and --tensorboard equal to the learner's folders, on a node that shares no file system with this one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.files import OUTPUTS, POLICY, STATE, replacing, require_writable

Changes = dict[str, bytes | None]
"""The new contents of files, or None for those that were removed."""


def pack(out: Path, *, resume: bool) -> dict[str, bytes]:
    """What the learner's folder starts with. Files that it won't read are empty, and there only for it to remove."""
    require_writable(out)
    try:
        present = [name for name in OUTPUTS if (out / name).exists()]
        return {name: (out / name).read_bytes() if resume and name in (POLICY, STATE) else b"" for name in present}
    except OSError as error:
        raise Mistake(f"can't write to {out}: {error.strerror}") from None


def apply(out: Path, changes: Changes) -> None:
    try:
        for name in [name for name in OUTPUTS if name in changes]:
            if contents := changes[name]:
                with replacing(out / name) as file:
                    file.write(contents)
            else:
                (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise Failure(f"can't write to {out}: {error.strerror}") from None


def append(directory: Path, additions: dict[str, bytes]) -> None:
    try:
        for name, addition in additions.items():
            with (directory / Path(name).name).open("ab") as file:
                file.write(addition)
    except OSError as error:
        raise Failure(f"can't write to {directory}: {error.strerror}") from None


class GrowingFolder:
    """A folder of files that only grow, as TensorBoard's do, and how much of each has been passed on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read: dict[str, int] = {}

    def additions(self) -> dict[str, bytes]:
        """The bytes that each event file has gained since the last call."""
        additions = {}
        for path in self.path.glob("*tfevents*"):
            with path.open("rb") as file:
                file.seek(self._read.get(path.name, 0))
                if addition := file.read():
                    additions[path.name], self._read[path.name] = addition, file.tell()
        return additions


class WatchedFolder:
    """The learner's folder, and the version of each output that was last seen in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = dict(self._stamps())

    def changes(self) -> Changes:
        """The outputs that were written or removed since the last call."""
        before, self._seen = self._seen, dict(self._stamps())
        changes: Changes = {name: None for name in OUTPUTS if before.get(name) != self._seen.get(name)}
        for name in changes:
            with contextlib.suppress(FileNotFoundError):
                changes[name] = (self.path / name).read_bytes()
        return changes

    def _stamps(self) -> Iterator[tuple[str, tuple[int, int]]]:
        for name in OUTPUTS:
            with contextlib.suppress(FileNotFoundError):
                status = (self.path / name).stat()
                yield name, (status.st_ino, status.st_mtime_ns)
