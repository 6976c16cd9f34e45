"""The data folder: its format marker, its lock, and the names of what is in it. No user's text is ever a file name."""

import os
import re
from pathlib import Path

import psutil

from tensorbroker import _posix
from tensorbroker._errors import Error
from tensorbroker.journal.records import FIRST_FORMAT, FORMAT, too_new

MARKER = "FORMAT"
UNFINISHED, SHARDED = "unfinished backup\n", "backup of shards\n"  # No broker opens a folder with such a marker.
DAMAGED = "damaged"
OWN = "broker"  # This stands for the kind in the name of the broker's own volume.

VOLUME = re.compile(r"(broker|replay|queue|store|weights)-([0-9a-f]{16})")
_FILE = re.compile(r"[0-9]{8,}")


def claim(path: Path) -> int:
    """Creates the folder if need be, and locks it. The lock lasts until the descriptor is closed."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if volumes(path):
            require_format(path)
        if not (path / MARKER).exists():
            (path / MARKER).touch(mode=0o600)
        lock = _posix.try_lock(path / MARKER)
        if lock is None:
            raise Error(f"another broker ({_holder(path / MARKER)}) is using {path}")
        try:
            if not (path / MARKER).stat().st_size:
                mark(path, FIRST_FORMAT)
            require_format(path)
        except BaseException:
            os.close(lock)
            raise
    except OSError as error:
        raise Error(f"cannot keep data in {path}: {error.strerror}") from None
    return lock


def _holder(marker: Path) -> str:
    """Who has the marker open. Asking the system also finds a broker of the first release, and is never stale."""
    wanted = os.path.realpath(marker)
    for process in psutil.process_iter(["open_files"]):
        if any(file.path == wanted for file in process.info["open_files"] or ()):
            return f"pid {process.pid}"
    return "of another user, container or host"


def mark(path: Path, version: int) -> None:
    """Raises the format, in place, since the marker is also the lock. One digit changes, so no crash can tear it."""
    with (path / MARKER).open("r+b") as marker:
        text = max(marker.read(), marker_of(version).encode())
        marker.seek(0)
        marker.write(text)
        marker.flush()
        os.fsync(marker.fileno())


def marker_of(version: int) -> str:
    return f"tensorbroker {version}\n"


def is_unfinished(path: Path) -> bool:
    return (path / MARKER).is_file() and (path / MARKER).read_bytes() == UNFINISHED.encode()


def is_claimed(path: Path) -> bool:
    lock = _posix.try_lock(path / MARKER)
    if lock is not None:
        os.close(lock)
    return lock is None


def require_format(path: Path) -> None:
    try:
        marker = (path / MARKER).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        marker = b""
    except OSError as error:
        raise Error(f"cannot read {path / MARKER}: {error.strerror}") from None
    if marker == UNFINISHED.encode():
        raise Error(f"{path} is a backup that is still being written, or was cut short, so it lacks some data")
    if marker == SHARDED.encode():
        raise Error(f"{path} is a backup of several shards; give each its own folder, such as {path / 'shard-0'}")
    if (found := re.fullmatch(rb"tensorbroker ([0-9]{1,9})\s*", marker)) is None:
        raise Error(f"{path} is not a data folder: its {MARKER} file should read 'tensorbroker {FIRST_FORMAT}'")
    if int(found[1]) > FORMAT:
        raise too_new(path, int(found[1]))


def volume_name(kind: str, origin: int) -> str:
    return f"{kind}-{origin:016x}"


def kind_and_origin(volume: Path) -> tuple[str, int]:
    kind, origin = volume.name.split("-")
    return kind, int(origin, 16)


def volumes(path: Path) -> list[Path]:
    """The broker's own volume, then the resources', the newest first."""
    found = [child for child in path.iterdir() if VOLUME.fullmatch(child.name) and child.is_dir()]
    return sorted(found, key=lambda child: (child.name.startswith(OWN), kind_and_origin(child)[1]), reverse=True)


def log_files(volume: Path, suffix: str) -> dict[int, Path]:
    found = {int(path.stem): path for path in volume.glob(f"*{suffix}") if _FILE.fullmatch(path.stem)}
    return dict(sorted(found.items()))
