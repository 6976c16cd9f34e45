"""One resource's folder, and a numbered run of files in it.

Every file opens with a `begin` record that names its resource, and closes with `end`, which is written again once
the next file exists. Files are deleted oldest first, each after a `retire` record. So recovery can tell a file that is
missing from one that was deleted, or not yet made.
"""

import functools
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorbroker import _posix
from tensorbroker.core.effects import Announce, Answer, EntryKey
from tensorbroker.journal import folder
from tensorbroker.journal.records import FILE_HEADER, FIRST_FORMAT, Draft
from tensorbroker.journal.sink import Job, Sink, rewrite, step
from tensorbroker.journal.writer import DiskWriter, Lane
from tensorbroker.protocol import Session
from tensorbroker.wire import Header, Value

SMALLEST_FILE, LARGEST_FILE = 1 << 20, 16 << 20
MOST_RECORDS = 16_384  # One file holds at most so many records.

Waiter = Answer | Announce | Callable[[], None]
Receipts = dict[tuple[Session, int], Header]  # The results of writes, by client and request.


@dataclass(eq=False)
class File:
    number: int
    size: int = 0
    records: int = 0  # This counts only the records of data.
    start: int = 0  # A table's file holds items `start` to `stop`.
    stop: int = 0
    keys: dict[EntryKey, None] = field(default_factory=dict)  # In a keyed log's file, these entries are still live.
    changes: int = 0  # The records of a keyed log's file set or drop so many keys.

    def add_items(self, start: int, count: int) -> None:
        if not self.records:
            self.start = start
        self.stop, self.records = start + count, self.records + 1


Files = dict[str, list[File]]  # A volume's files are listed by suffix.


def file_size(live_bytes: int) -> int:
    return min(max(live_bytes // 8, SMALLEST_FILE), LARGEST_FILE)


class Volume:
    """A resource's folder, with the lane that writes to it and the replies that wait for that lane."""

    def __init__(self, path: Path, writer: DiskWriter, identity: Callable[[], Header]) -> None:
        self.path, self.writer, self.identity = path, writer, identity
        self.lane = Lane()
        self.needed = 0  # No reply may overtake the job with this number.
        self.waiting: list[tuple[int, Waiter]] = []  # Each comes with the job that it waits for.
        self.receipts: Receipts = {}  # A client may yet retry these writes of the log.
        self._format = FIRST_FORMAT  # The folder is known to be marked with at least this one.

    def submit(self, job: Callable[[], Job], size: int = 0, *, data: bool = False) -> None:
        self.writer.submit(self.lane, job, size, data=data)

    def do(self, action: Callable[[], object]) -> None:
        self.submit(functools.partial(step, action))

    def require_format(self, version: int) -> None:
        """Until a folder needs a later format it keeps its own, so that the release before can still open it."""
        if version > self._format:
            self.do(functools.partial(folder.mark, self.path.parent, version))
            self._format = version

    def open_receipts(self) -> Receipts:
        self.receipts = {key: result for key, result in self.receipts.items() if key[1] in key[0].replies}
        return self.receipts

    def sync_folder(self, path: Path) -> None:
        """Makes what was renamed or deleted in a folder as safe as what is written."""
        if self.writer.durable:
            self.do(functools.partial(_posix.sync_folder, path))

    def erase(self, volume: Path) -> None:
        self.do(lambda: shutil.rmtree(volume) if volume.exists() else None)
        self.sync_folder(volume.parent)

    def destroy(self) -> None:
        """Deletes the folder. Its pending jobs are given up, since they may be waiting for the room that this frees."""
        self.lane.abandoned = self.lane.submitted
        self.do(self.lane.drop_sinks)
        self.erase(self.path)


class Log:
    """The files with one suffix in a volume, as they will be once all submitted jobs are done. The loop owns it."""

    def __init__(self, volume: Volume, suffix: str, files: Files) -> None:
        """Goes on from the files that recovery found, cutting the last to its size, or else starts the first."""
        self.volume, self._suffix = volume, suffix
        self.files = deque(files.get(suffix) or [File(1)])
        self.size = sum(file.size for file in self.files)
        self._open()
        self.begin()

    @property
    def newest(self) -> File:
        return self.files[-1]

    def append(self, header: Header, values: Sequence[Value] = (), receipts: Receipts | None = None) -> None:
        if receipts:  # If they were noted earlier, a `begin` could vouch for a write that has no record yet.
            self.volume.receipts |= receipts
            listed = [(session.id, number, session.patience, result) for (session, number), result in receipts.items()]
            header = {**header, "receipts": listed}
        self.add(Draft.of(header, values))

    def add(self, record: Draft) -> None:
        self._append(self.newest, self._sink, record)

    def begin(self) -> None:
        self.append(self._begin(self.newest), receipts=self.volume.open_receipts() if self._suffix == ".log" else {})

    def roll(self) -> None:
        self._go_on(self._end())

    def retire(self) -> None:
        """Deletes the oldest file, once all that supersedes it is safe."""
        path = self._path(self.files[0])
        self.size -= self._forget_oldest().size
        self.sync()
        self.volume.do(functools.partial(path.unlink, missing_ok=True))
        self.volume.sync_folder(self.volume.path)

    def recycle(self) -> None:
        """Makes the oldest file the newest but one, which moves all its records forward without a copy."""
        old_path, file = self._path(self.files[0]), self._forget_oldest()
        ended = self._end()
        file.number = ended.number + 1
        self.volume.do(functools.partial(old_path.rename, self._path(file)))
        self.volume.sync_folder(self.volume.path)
        self.files.append(file)
        self._go_on(ended)

    def replace(self, file: File, records: list[Draft]) -> None:
        """Puts these records in the place of a closed file's."""
        drafts = [Draft.of(self._begin(file)), *records, self._successor()]
        size = len(FILE_HEADER) + sum(draft.size for draft in drafts)
        self.sync()
        writer = self.volume.writer
        self.volume.submit(
            functools.partial(rewrite, self._path(file), drafts, writer.durable, writer.open_files), size
        )
        self.size, file.size = self.size - file.size + size, size

    def sync(self) -> None:
        self.volume.do(self._sink.sync)

    def close(self) -> tuple[Path, int]:
        """Ends with a `stop` record, so that damage to an earlier one is not taken for a torn tail.

        Returns the newest file, and its size without that record.
        """
        end = self._path(self.newest), self.newest.size
        self.append({"type": "stop"})
        self._close(self._sink)
        return end

    def _append(self, file: File, sink: Sink, draft: Draft) -> None:
        self.volume.submit(functools.partial(sink.append, draft), draft.size, data=bool(draft.pieces))
        file.size += draft.size
        self.size += draft.size

    def _end(self) -> File:
        self.append({"type": "end"})
        self.sync()
        return self.newest

    def _go_on(self, ended: File) -> None:
        sink = self._sink
        self.files.append(File(self.newest.number + 1))
        self._open()
        self._append(ended, sink, self._successor())
        self._close(sink)
        self.begin()

    def _successor(self) -> Draft:
        return Draft.of({"type": "end", "newest": self.newest.number})

    def _close(self, sink: Sink) -> None:
        self.volume.do(sink.close)
        self.volume.do(functools.partial(self.volume.lane.sinks.pop, sink))

    def _open(self) -> None:
        self._sink = sink = Sink(self._path(self.newest), self.volume.writer.durable, self.volume.writer.open_files)
        self.volume.do(functools.partial(self.volume.lane.sinks.setdefault, sink))
        self.volume.submit(functools.partial(sink.open, self.newest.size))
        if not self.newest.size:
            self.newest.size = len(FILE_HEADER)
            self.size += len(FILE_HEADER)

    def _begin(self, file: File) -> Header:
        return {"type": "begin", **self.volume.identity(), "file": file.number, "oldest": self.files[0].number}

    def _forget_oldest(self) -> File:
        file = self.files.popleft()
        self.append({"type": "retire", "oldest": file.number + 1})
        return file

    def _path(self, file: File) -> Path:
        return self.volume.path / f"{file.number:08}{self._suffix}"
