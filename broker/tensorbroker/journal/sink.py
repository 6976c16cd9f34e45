"""A file that is being appended to. The disk's thread owns every one, and keeps only the busiest of them open."""

import contextlib
import functools
import io
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tensorbroker import _posix
from tensorbroker.journal.records import FILE_HEADER, Draft
from tensorbroker.wire import CHUNK, Frame

_PIECES = 512  # One system call writes at most so many buffers.
_MOST_OPEN = 64

Job = Iterator[int | OSError]
"""Work in steps. Each step yields the bytes that it wrote, or an error, after which it is tried again."""

OpenFiles = OrderedDict["Sink", io.FileIO]
"""The files of one journal that are open. The one that was used longest ago is first."""


def step(action: Callable[[], object]) -> Job:
    while True:
        try:
            action()
            return
        except OSError as error:
            yield error


class Sink:
    def __init__(self, path: Path, durable: bool, open_files: OpenFiles) -> None:
        self.path, self._durable, self._open_files = path, durable, open_files
        self.unsynced = False
        self._offset = 0

    def open(self, keep: int = 0) -> Job:
        """Starts the file, or cuts it to its first `keep` bytes and goes on from there."""
        yield from step(functools.partial(self._open, keep))
        if not keep:
            yield from self._write([FILE_HEADER])

    def append(self, draft: Draft) -> Job:
        return self._write(draft.encode(self._offset))

    def sync(self) -> None:
        if self._durable and self.unsynced:
            os.fsync(self._file().fileno())
        self.unsynced = False

    def close(self) -> None:
        self.sync()
        self.drop()

    def drop(self) -> None:
        if (file := self._open_files.pop(self, None)) is not None:
            file.close()

    def _file(self, *, create: bool = False) -> io.FileIO:
        files, without = self._open_files, 0 if create else os.O_CREAT
        if self not in files:
            if len(files) >= _MOST_OPEN:
                next(iter(files)).drop()
            files[self] = io.FileIO(self.path, "a", opener=lambda path, flags: os.open(path, flags & ~without, 0o600))
        files.move_to_end(self)
        return files[self]

    def _open(self, keep: int) -> None:
        self.drop()
        is_new = not self.path.parent.exists()
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self._offset = self._file(create=True).truncate(keep)
        if self._durable:
            for folder in self.path.parents[: 1 + is_new]:
                _posix.sync_folder(folder)

    def _write(self, pieces: Iterable[Frame]) -> Job:
        views: deque[memoryview] = deque()
        size = 0
        for piece in pieces:
            if len(piece):
                views.append(memoryview(piece))
                size += len(piece)
            if size >= CHUNK or len(views) >= _PIECES:
                yield from self._drain(views)
                size = 0
        yield from self._drain(views)

    def _drain(self, views: deque[memoryview]) -> Job:
        while views:
            try:
                left = written = _posix.write_many(self._file().fileno(), views)
            except OSError as error:
                yield error
                continue
            self._offset += written
            self.unsynced = True
            while views and left >= len(views[0]):
                left -= len(views.popleft())
            if left:
                views[0] = views[0][left:]
            yield written


def rewrite(path: Path, drafts: list[Draft], durable: bool, open_files: OpenFiles) -> Job:
    """Writes a whole file in one atomic step. If that fails, any old one stays."""
    sink = Sink(path.with_suffix(".tmp"), durable, open_files)

    def write() -> Job:
        yield from sink.open()
        for draft in drafts:
            yield from sink.append(draft)
        yield from step(sink.close)
        yield from step(lambda: sink.path.replace(path))

    for outcome in write():
        if isinstance(outcome, OSError):
            sink.drop()
            with contextlib.suppress(OSError):
                sink.path.unlink()
            return
        yield outcome
