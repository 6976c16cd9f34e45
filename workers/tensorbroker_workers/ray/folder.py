"""A private folder that does not outlive its process, and the run's keys, which are kept in such folders."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorbroker_workers.errors import Failure, Mistake

CLIENT_KEY = "client.key"

# Ray ends a worker with no chance to clean up, and kills its children. The sweeper forks so as not to be one.
_SWEEPER = "import os, shutil, sys; os.fork() and os._exit(0); sys.stdin.read(); shutil.rmtree(sys.argv[1], True)"


def require_posix() -> None:
    """The sweeper needs fork, the keys need file modes, and the driver and the slots need signals."""
    if sys.platform == "win32" or not hasattr(os, "fork"):
        raise Mistake("--ray needs a POSIX system, such as Linux or macOS, here and on every node; Windows is not one")


class PrivateFolder:
    """A folder that is removed at `close`, or by a small sweeper process as soon as its owner has died."""

    def __init__(self) -> None:
        require_posix()
        self.path = Path(tempfile.mkdtemp(prefix="tensorbroker-run-"))
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SWEEPER, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._sweeper.wait()

    def write(self, name: str, files: dict[str, bytes]) -> Path:
        """Makes a folder in this one, whose files only this user can read."""
        (self.path / name).mkdir(0o700)
        for relative, contents in files.items():
            path = self.path / name / relative
            path.parent.mkdir(0o700, exist_ok=True)
            with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(contents)
        return self.path / name

    def close(self) -> None:
        assert self._sweeper.stdin
        shutil.rmtree(self.path, ignore_errors=True)
        self._sweeper.stdin.close()


def make_keys() -> dict[str, bytes]:
    """The files of a new key folder."""
    with contextlib.closing(PrivateFolder()) as folder:
        keygen = [sys.executable, "-P", "-m", "tensorbroker", "keygen", str(folder.path)]
        if (done := subprocess.run(keygen, capture_output=True, text=True)).returncode:
            raise Failure(f"can't make the run's keys: {done.stderr.strip()}")
        files = (path for path in folder.path.rglob("*") if path.is_file())
        return {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in files}
