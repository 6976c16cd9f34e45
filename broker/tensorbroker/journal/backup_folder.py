"""The client's end of a backup: a new data folder, written with the journal's own logs and thread.

Until the folder is whole and synced, its marker says that it is unfinished, so no broker of any release opens it.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

from tensorbroker import _posix
from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.journal import clean_stop, folder
from tensorbroker.journal.log import MOST_RECORDS, File, Log, Volume, file_size
from tensorbroker.journal.records import FIRST_FORMAT, FORMAT, Draft
from tensorbroker.journal.recovery import CONTENTS
from tensorbroker.journal.writer import DiskWriter
from tensorbroker.wire import CHUNK, Header, Value

_BACKLOG = 4 * CHUNK  # The next part is asked for once fewer bytes than this wait for the disk.
_SLICE = 0.5  # No wait is longer, because Windows delivers Ctrl-C only between waits.


class Destination:
    """A folder that was empty or absent. It is left so again, unless `finish` is called within the block."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_new, self._is_finished = path, not path.exists(), False

    def __enter__(self) -> "Destination":
        path = self.path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(child.name != "lost+found" for child in path.iterdir()):  # A new file system has that folder.
            what = "holds an unfinished backup; delete it, or" if folder.is_unfinished(path) else "is not empty, so"
            raise Invalid(f"{path} {what} name a new folder. A backup never overwrites anything")
        try:
            _create(path / folder.MARKER, folder.UNFINISHED)
            _posix.sync_folder(path)
        except FileExistsError:  # Another backup, or a broker, has just taken the folder.
            raise
        except BaseException:
            self.__exit__()
            raise
        return self

    def finish(self, marker: str) -> None:
        _posix.sync_folder(self.path)
        _create(draft := (self.path / folder.MARKER).with_suffix(".tmp"), marker)
        draft.replace(self.path / folder.MARKER)
        self._is_finished = True
        _posix.sync_folder(self.path)
        with contextlib.suppress(OSError):  # The user may not be allowed to read it.
            _posix.sync_folder(self.path.absolute().parent)

    def __exit__(self, *_: object) -> None:
        if self._is_finished:
            return
        with contextlib.suppress(OSError):  # The marker goes last, so whatever stays is still marked as unfinished.
            for volume in *folder.volumes(self.path), *self.path.glob("shard-*"):
                shutil.rmtree(volume)
            for name in clean_stop.NAME, f"{folder.MARKER}.tmp", folder.MARKER:
                (self.path / name).unlink(missing_ok=True)
            if self._is_new:
                self.path.rmdir()


class FolderWriter:
    """Writes the parts of one broker's backup. It keeps one volume open, and the caller's thread owns it."""

    def __init__(self, path: Path) -> None:
        self.path, self.resources, self.format = path, 0, FIRST_FORMAT
        self._progressed = threading.Event()
        self._writer = DiskWriter("second", self._progressed.set)
        self._volumes: list[Volume] = []  # These may have jobs left.
        self._logs: dict[str, Log] = {}
        self._file_size = 0
        self._ends: list[tuple[Path, int]] = []

    @property
    def size(self) -> int:
        return self._writer.submitted_bytes

    def add(self, part: Header, values: Sequence[Value]) -> None:
        """Returns once the disk is ready for the next part."""
        if (version := part.get("format", FIRST_FORMAT)) > FORMAT:
            raise Invalid(f"the broker's data is of format {version}; upgrade tensorbroker where the backup runs")
        self.format = max(self.format, version)
        if "volume" in part:
            self._begin(part)
        for suffix, meta, payload in zip(part["logs"], values[::2], values[1::2], strict=True):
            log, record = self._logs[suffix], Draft.around(bytes(meta.view(0, meta.size)), [payload])
            if self._is_full(log.newest, record):
                log.roll()
            log.add(record)
            log.newest.records += 1
        if part.get("whole"):
            self.resources += not self._volumes[-1].path.name.startswith(folder.OWN)
            self._ends += [log.close() for log in self._logs.values()]
            self._logs = {}
        self._wait(_BACKLOG, 64)

    def finish(self) -> None:
        """Returns once all is on the disk."""
        self._drop_incomplete()
        self._wait(0, 0)
        clean_stop.write(self.path, self._ends, durable=True)
        if not (self.path / clean_stop.NAME).exists():
            raise Error(f"cannot write {self.path / clean_stop.NAME}")

    def close(self) -> None:
        for volume in self._volumes:
            volume.lane.abandoned = volume.lane.submitted
        self._writer.close()

    def _begin(self, part: Header) -> None:
        self._drop_incomplete()
        name, identity = part["volume"], part["begin"]
        if not folder.VOLUME.fullmatch(name) or (self.path / name).exists():
            raise Invalid(f"the broker has sent a volume named {quote(name)}")
        self._volumes.append(volume := Volume(self.path / name, self._writer, lambda: identity))
        suffixes = CONTENTS[folder.kind_and_origin(volume.path)[0]].SUFFIXES
        self._logs, self._file_size = {suffix: Log(volume, suffix, {}) for suffix in suffixes}, file_size(part["size"])

    def _drop_incomplete(self) -> None:
        """The broker leaves a volume incomplete if its resource is removed."""
        if self._logs:
            self._volumes[-1].destroy()
            self._logs = {}

    def _is_full(self, file: File, record: Draft) -> bool:
        return file.records > 0 and (file.size + record.size > self._file_size or file.records >= MOST_RECORDS)

    def _wait(self, most_bytes: int, most_volumes: int) -> None:
        writer = self._writer
        writer.wake()
        while True:
            self._progressed.clear()
            busy = [volume for volume in self._volumes if volume.lane.done < volume.lane.submitted]
            if error := next(filter(None, (volume.lane.error for volume in self._volumes)), None):
                raise Error(f"cannot write to {self.path}: {error.strerror}")
            self._volumes = list(dict.fromkeys([*busy, *self._volumes[-1:]]))
            if writer.submitted_bytes - writer.written_bytes <= most_bytes and len(busy) <= most_volumes:
                return
            self._progressed.wait(_SLICE)


def _create(path: Path, text: str) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
