"""The folder that holds one broker's segments. The broker locks it, so an unlocked folder is a dead broker's."""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from tensorbroker import _posix

_NAME = re.compile(r"tensorbroker-[0-9a-f]{16}")


class Folder:
    """A new folder and its locks, which the loop's thread owns. Raises OSError where there is no shared memory."""

    def __init__(self) -> None:
        if not _posix.HAS_SHARED_MEMORY:
            raise OSError("it needs Linux")
        root = Path(os.environ.get("TENSORBROKER_SHM_DIR", "/dev/shm")).absolute()
        _sweep(root)
        self.path = root / f"tensorbroker-{secrets.token_hex(8)}"
        self.nonce = secrets.token_bytes(16)
        unswept = self.path.with_suffix(".new")  # Other brokers must not see the folder before it is locked.
        unswept.mkdir(mode=0o700)
        self._locks: list[int] = []
        self.hold(unswept)
        unswept.rename(self.path)
        try:
            self.create("nonce", 0).write_bytes(self.nonce)
        except OSError:
            self.remove()
            raise

    def create(self, name: str, size: int) -> Path:
        path = self.path / name
        path.touch(mode=0o600, exist_ok=False)
        try:
            os.truncate(path, size)
        except OSError:
            path.unlink()
            raise
        return path

    def hold(self, path: Path) -> None:
        """Locks a new file for as long as the broker lives."""
        if (lock := _posix.try_lock(path)) is not None:
            self._locks.append(lock)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        while self._locks:
            os.close(self._locks.pop())


def read_nonce(folder: Path) -> bytes | None:
    """The proof that this process shares a broker's memory. Having the same host name does not prove that."""
    if _posix.HAS_SHARED_MEMORY and _NAME.fullmatch(folder.name):
        with contextlib.suppress(OSError):
            return (folder / "nonce").read_bytes()
    return None


def _sweep(root: Path) -> None:
    for path in root.iterdir():
        with contextlib.suppress(OSError):  # The folder may be another user's, or already swept.
            if _NAME.fullmatch(path.name) and not path.is_symlink() and (lock := _posix.try_lock(path)) is not None:
                shutil.rmtree(path, ignore_errors=True)
                os.close(lock)
