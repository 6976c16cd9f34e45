"""Keeps --out equal to the folder in which the learner writes, on a node that shares no file system with this one."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.files import OUTPUTS, POLICY, STATE, replacing

Changes = dict[str, bytes | None]
"""The new contents of files, or None for those that were removed."""


def pack(out: Path, *, resume: bool) -> dict[str, bytes]:
    """What the learner's folder starts with. Files that it won't read are empty, and there only for it to remove."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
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
