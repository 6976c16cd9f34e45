"""The thread that touches the disk.

Each resource has a lane of jobs that are done in order. Lanes take turns a chunk at a time, so that a value of
several gigabytes delays nobody else. A job that fails, on a full disk say, stays where it is and is tried again.
"""

import contextlib
import functools
import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from tensorbroker import _posix
from tensorbroker.journal.records import FILE_HEADER, Draft
from tensorbroker.wire import CHUNK, Frame

Fsync = Literal["never", "second", "always"]

Job = Iterator[int | OSError]
"""Work in steps. Each step yields the bytes that it wrote, or an error, after which it is tried again."""

_RETRY_SECONDS = 0.05
_PIECES = 512  # One system call writes at most so many buffers.


def step(action: Callable[[], object]) -> Job:
    while True:
        try:
            action()
            return
        except OSError as error:
            yield error


class Sink:
    """A file that is being appended to. The disk's thread owns it."""

    def __init__(self, path: Path, durable: bool) -> None:
        self.path, self._durable = path, durable
        self.unsynced = False
        self._file: io.FileIO | None = None
        self._offset = 0

    def open(self, keep: int = 0) -> Job:
        """Starts the file, or cuts it to its first `keep` bytes and goes on from there."""
        yield from step(functools.partial(self._open, keep))
        if not keep:
            yield from self._write([FILE_HEADER])

    def append(self, draft: Draft) -> Job:
        return self._write(draft.encode(self._offset))

    def sync(self) -> None:
        if self._durable and self.unsynced and self._file is not None:
            os.fsync(self._file.fileno())
        self.unsynced = False

    def close(self) -> None:
        self.sync()
        self.drop()

    def drop(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _open(self, keep: int) -> None:
        self.drop()
        is_new = not self.path.parent.exists()
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self._file = io.FileIO(self.path, "a", opener=lambda path, flags: os.open(path, flags, 0o600))
        self._offset = self._file.truncate(keep)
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
        assert self._file is not None
        while views:
            try:
                left = written = _posix.write_many(self._file.fileno(), views)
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


def rewrite(path: Path, drafts: list[Draft], durable: bool) -> Job:
    """Replaces a file with a smaller one that says the same. If that fails, the old one stays."""
    sink = Sink(path.with_suffix(".tmp"), durable)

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


class Lane:
    """One volume's jobs. The loop adds them, and sets `submitted` and `abandoned`. The disk's thread owns the rest."""

    def __init__(self) -> None:
        self.jobs: deque[tuple[Callable[[], Job], int]] = deque()  # Each comes with the bytes that it will add.
        self.submitted = self.abandoned = 0
        self.finished = self.done = 0  # A finished job is done once it is as safe as `fsync` asks.
        self.error: OSError | None = None
        self.sinks: dict[Sink, None] = {}  # These files are open.
        self.job: Job | None = None

    def drop_sinks(self) -> None:
        while self.sinks:
            self.sinks.popitem()[0].drop()


class DiskWriter:
    """The disk's thread and its counts. The loop calls the methods, and sets `ceiling` and `failure`."""

    def __init__(self, fsync: Fsync, progressed: Callable[[], None]) -> None:
        self.fsync, self.durable = fsync, fsync != "never"
        self.submitted_bytes = self.written_bytes = 0
        self.ceiling = 0  # The disk has room for `submitted_bytes` to reach this.
        self.failure: OSError | None = None
        self._progressed = progressed
        self._arrivals: deque[Lane] = deque()
        self._wakeup = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tensorbroker-journal", daemon=True)
        self._thread.start()

    @property
    def room(self) -> int:
        return 0 if self.failure else self.ceiling - self.submitted_bytes

    def submit(self, lane: Lane, job: Callable[[], Job], size: int = 0) -> None:
        lane.jobs.append((job, size))
        lane.submitted += 1
        self.submitted_bytes += size
        self._arrivals.append(lane)

    def wake(self) -> None:
        if self._arrivals:
            self._wakeup.set()

    def close(self) -> None:
        """Finishes every job that can be finished."""
        self._stopping = True
        self._wakeup.set()
        self._thread.join()

    def _run(self) -> None:
        active: dict[Lane, None] = {}
        unsynced: dict[Lane, None] = {}
        next_sync = 0.0
        while True:
            stopping = self._stopping
            self._wakeup.clear()
            while self._arrivals:
                active[self._arrivals.popleft()] = None
            for lane in list(active):
                self._serve(lane)
                if self.fsync == "second":
                    unsynced[lane] = None
                if not lane.jobs and lane.error is None:
                    del active[lane]
            if unsynced and time.monotonic() >= next_sync:
                next_sync = time.monotonic() + 1
                active |= {lane: None for lane in unsynced if not self._sync(lane)}
                unsynced.clear()
            if all(lane.error for lane in active):
                if stopping:
                    for lane in active:
                        lane.drop_sinks()
                    return
                until_sync = max(next_sync - time.monotonic(), 0) if unsynced else None
                self._wakeup.wait(_RETRY_SECONDS if active else until_sync)

    def _serve(self, lane: Lane) -> None:
        """Gives one lane its turn, of about a chunk."""
        budget, error = CHUNK, None
        while lane.jobs and budget > 0 and error is None:
            lane.job = lane.job or lane.jobs[0][0]()
            outcome = next(lane.job, None) if lane.finished >= lane.abandoned else None
            if outcome is None:
                self.written_bytes += lane.jobs.popleft()[1]
                lane.job, lane.finished = None, lane.finished + 1
            elif isinstance(outcome, OSError):
                error = outcome
            else:
                budget -= outcome
        must_sync = self.fsync == "always" or (lane.error is not None and error is None)
        if not must_sync or self._sync(lane):
            lane.done, lane.error = lane.finished, error
        self._progressed()

    def _sync(self, lane: Lane) -> bool:
        try:
            for sink in lane.sinks:
                sink.sync()
        except OSError as error:
            lane.error = error
            return False
        return True
