"""The thread that touches the disk.

Each resource has a lane of jobs that are done in order. Lanes take turns a chunk at a time, so that a value of
several gigabytes delays nobody else. A job that fails, on a full disk say, stays where it is and is tried again.
"""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Literal

from tensorbroker.journal.sink import Job, OpenFiles, Sink
from tensorbroker.wire import CHUNK

Fsync = Literal["never", "second", "always"]

_RETRY_SECONDS = 0.05
_LAST_RESORT = 64 << 10  # This much of the margin is only for deleting resources and files.

MARGIN = 256 << 10
"""The disk that is kept for the records which free space. A nameless file holds it, so no other program can take it."""


class Lane:
    """One volume's jobs. The loop adds them, and sets `submitted` and `abandoned`. The disk's thread owns the rest."""

    def __init__(self) -> None:
        # Each job comes with the bytes that it will add, and whether those are users' data.
        self.jobs: deque[tuple[Callable[[], Job], int, bool]] = deque()
        self.submitted = self.abandoned = 0
        self.finished = self.done = 0  # A finished job is done once it is as safe as `fsync` asks.
        self.error: OSError | None = None
        self.sinks: dict[Sink, None] = {}  # These files are being appended to.
        self.job: Job | None = None

    def drop_sinks(self) -> None:
        while self.sinks:
            self.sinks.popitem()[0].drop()


class DiskWriter:
    """The disk's thread and its counts. The loop calls the methods, and sets `owed` and `failure`."""

    def __init__(self, fsync: Fsync, progressed: Callable[[], None]) -> None:
        self.fsync, self.durable = fsync, fsync != "never"
        self.submitted_bytes = self.written_bytes = 0
        self.ceiling = 0  # The disk has room for `submitted_bytes` to reach this.
        self.owed = 0  # It would take so many bytes to record the removal of every entry, one at a time.
        self.open_files = OpenFiles()
        self._margin: IO[bytes] | None = None
        self.failure: OSError | None = None
        self._progressed = progressed
        self._arrivals: deque[Lane] = deque()
        self._wakeup = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tensorbroker-journal", daemon=True)
        self._thread.start()

    @property
    def room(self) -> int:
        """The bytes that writes may take."""
        return 0 if self.failure else self.ceiling - self.submitted_bytes - self.owed - MARGIN

    @property
    def spare(self) -> int:
        """The bytes that may be taken in order to free more."""
        return self.ceiling - self.submitted_bytes - _LAST_RESORT

    @property
    def holds_margin(self) -> bool:
        return self._margin is not None

    def measure(self, path: Path) -> None:
        counted = self.written_bytes + MARGIN * self.holds_margin
        try:
            self.ceiling = counted + shutil.disk_usage(path).free
        except OSError:
            self.ceiling = 0

    def hold_margin(self, path: Path) -> None:
        """Runs on the disk's thread. The bytes are random, since a file system may not store zeros."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            if self._margin is None:
                file = undo.enter_context(tempfile.TemporaryFile(dir=path))
                file.write(os.urandom(MARGIN))
                file.flush()
                self._margin = file
                undo.pop_all()

    def submit(self, lane: Lane, job: Callable[[], Job], size: int = 0, *, data: bool = False) -> None:
        lane.jobs.append((job, size, data))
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
        self._release_margin()
        for sink in list(self.open_files):
            sink.drop()

    def _release_margin(self) -> None:
        margin, self._margin = self._margin, None
        if margin is not None:
            margin.close()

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
                if self._margin and outcome.errno in (errno.ENOSPC, errno.EDQUOT) and not lane.jobs[0][2]:
                    self._release_margin()
                else:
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
