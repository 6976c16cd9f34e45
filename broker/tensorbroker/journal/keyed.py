"""The log of a queue, a store or some weights, which records changes to entries by key.

Once garbage outweighs half of what lives, the oldest file's entries are copied forward and the file is deleted.
The disk keeps room to drop every entry. If another program takes that, acknowledgements are recorded later, or never
if their file has been deleted by then.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorbroker._errors import Invalid
from tensorbroker.core.chained_dict import ChainedDict
from tensorbroker.core.chores import Chores
from tensorbroker.core.effects import Changes, EntryKey, Stored
from tensorbroker.core.resource import Resource
from tensorbroker.journal.log import MOST_RECORDS, SMALLEST_FILE, File, Files, Log, Receipts, Volume, file_size
from tensorbroker.journal.records import Record
from tensorbroker.wire import Header, Limits
from tensorbroker.wire.layout import parse

_OVERHEAD = 160  # A record adds at most so many bytes to one entry, its key aside.
_ID_BYTES = 9  # One more dropped item adds so many bytes to a record.
_COPY_STEP = 2048  # One turn of the loop copies at most so many entries forward.


class Index:
    """The live entries, and the file that each was last written to."""

    def __init__(self) -> None:
        self.entries: ChainedDict[EntryKey, Indexed] = ChainedDict()
        self.size = 0
        self.owed = 0  # Records that dropped the entries one by one would take at most so many bytes.

    def apply(self, file: File, stored: dict[EntryKey, Stored], dropped: Sequence[EntryKey]) -> None:
        self.forget(dropped)
        for key, entry in stored.items():
            if old := self.entries.get(key):
                del old.file.keys[key]
                self.size -= old.size
            else:
                self.owed += _drop_size(key)
            self.entries[key] = new = Indexed(entry, file, _size(key, entry))
            self.size += new.size
            file.keys[key] = None
        file.records += 1
        file.changes += len(stored) + len(dropped)

    def forget(self, keys: Iterable[EntryKey]) -> None:
        for key in keys:
            if old := self.entries.pop(key, None):
                del old.file.keys[key]
                self.size, self.owed = self.size - old.size, self.owed - _drop_size(key)


class Indexed(NamedTuple):
    stored: Stored
    file: File
    size: int


class KeyedLog(Changes):
    """A log, its index, and the changes of the request in hand, which `commit` writes."""

    def __init__(self, volume: Volume, index: Index, files: Files) -> None:
        self.volume, self.index = volume, index
        self.log = Log(volume, ".log", files)
        self.logs = (self.log,)
        self._stored: dict[EntryKey, Stored] = {}
        self._dropped: dict[EntryKey, None] = {}
        self._unrecorded: dict[EntryKey, File] = {}  # These were dropped from those files while there was no room.
        self._owed = 0
        self._count_owed()

    def store(self, key: EntryKey, stored: Stored) -> None:
        self._dropped.pop(key, None)
        self._unrecorded.pop(key, None)
        self._stored[key] = stored

    def drop(self, keys: Iterable[EntryKey]) -> None:
        for key in keys:
            self._stored.pop(key, None)
            if key in self.index.entries:
                self._dropped[key] = None

    def commit(self, receipts: Receipts) -> None:
        """Writes what one request changed as one record, so that it is recovered whole or not at all."""
        stored, dropped, self._stored, self._dropped = self._stored, list(self._dropped), {}, {}
        if stored or receipts or self._has_spare(len(dropped)):
            self._write(stored, dropped, receipts)
        else:
            self._unrecorded |= {key: self.index.entries[key].file for key in dropped}
            self.index.forget(dropped)
            self._count_owed()

    def abandon(self, chores: Chores) -> None:
        """Ends a log whose resource is gone."""
        self.volume.writer.owed -= self._owed
        for file in self.log.files:
            chores.dispose(file.keys)
        for part in self.index.entries.parts:
            chores.dispose(part, lambda entry: entry.size)

    def tidy(self) -> bool:
        """Reclaims some disk, and says whether there is more to do."""
        files, live = self.log.files, self.index.size
        while len(files) > 1 and not files[0].keys:
            self.log.retire()
        oldest, writer = files[0], self.volume.writer
        pressing = writer.room < SMALLEST_FILE and oldest.changes > len(oldest.keys)
        if self.log.size - live <= live // 2 + (SMALLEST_FILE // 16 if pressing else 2 * SMALLEST_FILE):
            return False
        if len(files) == 1:
            self.log.roll()
        elif oldest.records == 1 and oldest.changes == len(oldest.keys):
            self.log.recycle()
        else:
            entries = {key: self.index.entries[key] for key in itertools.islice(oldest.keys, _COPY_STEP)}
            # The room that is kept for drops is spent only on a copy that can finish, and so free the file.
            if sum(entry.size for entry in entries.values()) > writer.room and not (
                sum(self.index.entries[key].size for key in oldest.keys) < writer.room + writer.owed
            ):
                return False
            self._copy_forward(entries)
        return True

    def write_all(self) -> None:
        recovered, self.index = self.index, Index()
        self._copy_forward(recovered.entries)

    def _copy_forward(self, entries: Mapping[EntryKey, Indexed]) -> None:
        batch: dict[EntryKey, Stored] = {}
        size = 0
        for key, entry in entries.items():
            if batch and size + entry.size > SMALLEST_FILE:
                self._write(batch, [], {})
                batch, size = {}, 0
            batch[key] = entry.stored
            size += entry.size
        if batch:
            self._write(batch, [], {})

    def save_state(self) -> bool:
        """Records some of the drops that had no room, and says whether there were any."""
        if not (self._unrecorded and self._has_spare(_COPY_STEP)):
            return False
        some = [self._unrecorded.popitem() for _ in range(min(len(self._unrecorded), _COPY_STEP))]
        self._write({}, [key for key, file in some if file.number >= self.log.files[0].number], {})
        return True

    def _has_spare(self, drops: int) -> bool:
        return self.volume.writer.spare > drops * _ID_BYTES and self.volume.writer.failure is None

    def _count_owed(self) -> None:
        self.volume.writer.owed += self.index.owed - self._owed
        self._owed = self.index.owed

    def _write(self, stored: dict[EntryKey, Stored], dropped: list[EntryKey], receipts: Receipts) -> None:
        values = [value for entry in stored.values() for value in entry.values]
        file, target = self.log.newest, file_size(self.index.size)
        # A large record gets a file to itself, which can then be deleted or moved without copying anything.
        if file.records and (file.size + sum(value.size for value in values) > target or file.records >= MOST_RECORDS):
            self.log.roll()
        entries = [(key, entry.info, len(entry.values)) for key, entry in stored.items()]
        self.log.append({"type": "change", "set": entries, "drop": dropped}, values, receipts)
        self.index.apply(self.log.newest, stored, dropped)
        self._count_owed()


class KeyedRecovery:
    """The entries that a keyed log's records add up to, so far."""

    SUFFIXES = (".log",)

    def __init__(self, resource: Resource | None, limits: Limits) -> None:
        self._index, self._limits = Index(), limits

    def begin(self, header: Header) -> None: ...

    def apply(self, file: File, record: Record, *, may_skip: bool) -> None:
        if any(parse(value.layout, self._limits).size != value.size for value in record.values):
            raise Invalid("a value's layout disagrees with its size")
        values = iter(record.values)
        stored = {key: Stored(info, [next(values) for _ in range(count)]) for key, info, count in record.header["set"]}
        self._index.apply(file, stored, list(dict.fromkeys(key for key in record.header["drop"] if key not in stored)))

    def entries(self) -> dict[EntryKey, Stored]:
        return {key: entry.stored for key, entry in self._index.entries.items()}

    def open(self, volume: Volume, files: Files) -> KeyedLog:
        return KeyedLog(volume, self._index, files)


def _drop_size(key: EntryKey) -> int:
    """A queue's items have numbers for keys, and their acknowledgements carry no receipt."""
    return _OVERHEAD + len(key.encode()) if isinstance(key, str) else _OVERHEAD // 2


def _size(key: EntryKey, entry: Stored) -> int:
    return _OVERHEAD + len(str(key).encode()) + sum(value.size + len(value.layout) for value in entry.values)
