"""The pid file, and how one process stops another through it.

A broker locks the file for as long as it lives, so one that is not locked is stale, whatever number it holds.
`stop` leaves a request beside it, which the broker looks for. No process is ever signalled: so a reused pid cannot be
hit, and it works the same on Windows and from another container.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from tensorbroker import _posix
from tensorbroker._errors import Error

_CONTENT = re.compile(rb"[\s\0]*([0-9]{0,10})[\s\0]*")  # A power loss can leave zeros.
_POLL = 0.02


@contextlib.contextmanager
def holding(path: Path) -> Iterator[None]:
    """Makes this the process that the file names. The lock is left for its exit to release, which `stop` waits for."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _claim(path)
        _request(path).unlink(missing_ok=True)
        path.write_text(f"{os.getpid()}\n")
    except OSError as error:
        raise Error(f"cannot write the pid file {path}: {error.strerror}") from None
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            if not is_asked_to_stop(path):
                path.unlink()
        raise
    with contextlib.suppress(OSError):  # Windows removes no file that is open, and an empty one does no harm.
        os.truncate(path, 0)  # An empty file tells `stop` that all went well.
        if not is_asked_to_stop(path):
            path.unlink()


def is_asked_to_stop(path: Path) -> bool:
    return os.access(_request(path), os.F_OK)


def stop(path: Path, timeout: float) -> bool:
    """Stops the broker that holds the file, and waits for its exit. False if none was running."""
    pid, asked, deadline = _read(path), False, time.monotonic() + timeout
    while (left := _remove_unless_held(path)) is None:
        _request(path).touch()  # The request is renewed, since a broker that is starting discards an earlier one.
        asked = True
        if time.monotonic() > deadline:
            raise Error(f"the broker (pid {pid}) has not stopped after {timeout:g} s; the request to stop stands")
        time.sleep(_POLL)
    if asked and left:
        raise Error(f"the broker (pid {left}) ended before it had stopped cleanly; see its log")
    return asked


def _claim(path: Path) -> None:
    for _ in range(10):  # `stop` holds the lock for a moment, and may remove the file meanwhile.
        _read(path)
        with contextlib.suppress(FileExistsError):
            path.touch(mode=0o644, exist_ok=False)
        with contextlib.suppress(FileNotFoundError):
            if (lock := _posix.try_lock(path)) is not None:
                if os.path.samestat(os.fstat(lock), path.stat()):
                    return
                os.close(lock)
        time.sleep(_POLL)
    raise Error(f"a broker (pid {_read(path)}) already holds {path}; stop it, or give this one another --pid-file")


def _remove_unless_held(path: Path) -> str | None:
    """None while the file is locked, and after that whatever pid was left in it."""
    try:
        lock = _posix.try_lock(path)
    except FileNotFoundError:
        _request(path).unlink(missing_ok=True)
        return ""
    if lock is None:
        return None
    try:
        left = _read(path)
        _request(path).unlink(missing_ok=True)
        with contextlib.suppress(PermissionError):
            path.unlink(missing_ok=True)  # The lock ensures that the file is not a new broker's by now.
            return left
    finally:
        os.close(lock)
    with contextlib.suppress(OSError):  # Windows removes a file only once it is closed, and so never a new broker's.
        path.unlink()
    return left


def _read(path: Path) -> str:
    """The pid, if any. A file that holds anything else is not ours, and is neither overwritten nor removed."""
    found = None
    try:
        if path.is_file() or not path.exists():
            with path.open("rb") as file:
                found = _CONTENT.fullmatch(file.read(4096))
    except FileNotFoundError:
        return ""
    if found is None:
        raise Error(f"{path} is not a pid file, and is left as it is")
    return found[1].decode()


def _request(path: Path) -> Path:
    return path.with_name(f"{path.name}.stop")
