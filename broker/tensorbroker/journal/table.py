"""The logs of a replay table, and its recovery from them.

Items are evicted oldest first, so a file of rows is simply deleted once all its items are evicted. A file of many
small records is rewritten from memory as a few large ones, which saves their overhead and their repeated images.
Priorities and the limiter have a log of their own, which a sweep over all the masses supersedes now and then.
"""

from collections.abc import Iterator

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.core.chores import Chores
from tensorbroker.core.effects import Changes, EntryKey, Stored
from tensorbroker.core.replay.storage import Rows, Storage, value_of
from tensorbroker.core.replay.table import Table
from tensorbroker.images import codec
from tensorbroker.journal.log import MOST_RECORDS, SMALLEST_FILE, File, Files, Log, Receipts, Volume, file_size
from tensorbroker.journal.records import Draft, Record
from tensorbroker.protocol import check_priorities, integer
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Header, Limits, Value
from tensorbroker.wire.schema import split

_WASTEFUL = 1.25  # A file is rewritten if it is this much larger than its items are in memory.
_SWEEP_STEP = 1 << 19  # One turn of the loop writes at most so many masses.


class TableLog(Changes):
    """The two logs, the record of the insert in hand, and how far the sweep over the masses has come."""

    def __init__(self, volume: Volume, table: Table, files: Files) -> None:
        self.volume, self._table = volume, table
        self.log, self._priorities = self.logs = Log(volume, ".log", files), Log(volume, ".pri", files)
        self._staged: tuple[Header, list[Value]] | None = None
        self._state: Header = {}
        self._sweep: int | None = None  # The sweep writes this item's mass next.
        self._sweep_file = 0  # The sweep began in the file with this number.
        # A sweep is due if updates went unlogged for lack of room, or if a recovered log may name items that were cut.
        self._behind = bool(files.get(".pri") and table.settings["alpha"])

    def insert(self, columns: list[Array], masses: Array | None) -> None:
        storage = self._storage
        start = storage.end - len(columns[0])
        if storage.codec.groups or start < storage.first:  # The message lacks some images, or has evicted items.
            self._staged = self._export(max(start, storage.first), storage.end)
        else:
            self._staged = self._rows(start, Rows(columns), masses)

    def commit(self, receipts: Receipts) -> None:
        if self._staged is None:
            return
        (header, values), self._staged = self._staged, None
        self._append(header, values, receipts)
        if self._table.selector.state().get("highest") != self._state.get("highest"):
            self.save_state()  # The default priority came with the insert, so it must be as safe as the insert.

    def reprioritize(self, numbers: Array, masses: Array) -> None:
        if self.volume.writer.room > numbers.nbytes + masses.nbytes:
            self._priorities.append({"type": "masses", "count": len(numbers)}, [value_of([numbers, masses])])
        else:
            self._behind = True

    def abandon(self, chores: Chores) -> None:
        """Ends a log whose table is gone. The items were in the table alone."""

    def tidy(self) -> bool:
        """Reclaims some disk, and says whether there is more to do."""
        table, files = self._table, self.log.files
        while len(files) > 1 and files[0].stop <= table.inserted - table.size:
            self.log.retire()
        overgrown = self._priorities.size > 16 * table.size * bool(table.settings["alpha"]) + SMALLEST_FILE
        if self._sweep is None and (overgrown or self._behind) and self.volume.writer.room > 8 * table.size + 4096:
            self._priorities.roll()
            self._sweep, self._sweep_file, self._state, self._behind = 0, self._priorities.newest.number, {}, False
        if self._sweep is not None:
            self._continue_sweep(self._sweep)
        return self._sweep is not None

    def save_state(self) -> bool:
        """Writes the limiter's count and the default priority, if they have changed, and says whether it did."""
        state = {"type": "state", "sampled": self._table.sampled, **self._table.selector.state()}
        changed, self._state = state != self._state, state
        if changed:
            self._priorities.append(state)
        return changed

    def write_all(self) -> None:
        if self._table.storage is not None:
            for header, values in self._export_all(self._storage.first, self._storage.end):
                self._append(header, values, {})
        self.save_state()

    @property
    def _storage(self) -> Storage:
        assert self._table.storage is not None
        return self._table.storage

    def _append(self, header: Header, values: list[Value], receipts: Receipts) -> None:
        file, storage = self.log.newest, self._storage
        self.log.append(header, values, receipts)
        file.add_items(header["start"], header["count"])
        if file.size >= file_size(self._table.account.bytes) or file.records >= MOST_RECORDS:
            self.log.roll()
            needed = (file.stop - file.start) * storage.stored_bytes / len(storage)
            if file.records > 1 and file.size > _WASTEFUL * needed:
                records = self._export_all(max(file.start, storage.first), file.stop)
                self.log.replace(file, [Draft.of(*record) for record in records])

    def _continue_sweep(self, start: int) -> None:
        table = self._table
        start = max(start, table.inserted - table.size)
        self._sweep = stop = min(start + _SWEEP_STEP, table.inserted)
        if stop > start and (masses := table.selector.masses_of(np.arange(start, stop))) is not None:
            self._priorities.append({"type": "masses", "count": stop - start, "start": start}, [value_of([masses])])
            if stop < table.inserted:
                return
        self._sweep = None
        self.save_state()
        while self._priorities.files[0].number < self._sweep_file:
            self._priorities.retire()

    def _export_all(self, start: int, stop: int) -> Iterator[tuple[Header, list[Value]]]:
        storage = self._storage
        step = max(1, CHUNK * len(storage) // max(storage.stored_bytes, 1))
        return (self._export(at, min(at + step, stop)) for at in range(start, stop, step))

    def _export(self, start: int, stop: int) -> tuple[Header, list[Value]]:
        storage, numbers = self._storage, np.arange(start, stop)
        return self._rows(start, storage.rows(numbers % storage.slots), self._table.selector.masses_of(numbers))

    def _rows(self, start: int, rows: Rows, masses: Array | None) -> tuple[Header, list[Value]]:
        sections = [section for images in rows.groups for section in images]
        header = {"type": "rows", "start": start, "count": len(rows.columns[0]), "first": self._storage.first}
        arrays = [*rows.columns, *([] if masses is None else [masses]), *sections]
        return {**header, "sections": codec.section_sizes(rows.groups)}, [value_of(arrays)]


class TableRecovery:
    """A table that is being refilled from its records. Items after a gap in a salvage are numbered on without it."""

    SUFFIXES = ".log", ".pri"

    def __init__(self, table: Table, limits: Limits) -> None:
        self._table = table
        self._runs: list[tuple[int, int]] = []  # Each unbroken run of items starts here on disk, and here in the table.

    def begin(self, header: Header) -> None:
        if header.get("schema"):
            self._table.require_schema(header["schema"])

    def apply(self, file: File, record: Record, *, may_skip: bool) -> None:
        header, table = record.header, self._table
        if header["type"] == "state":
            table.sampled = integer("sampled", header["sampled"], least=0)
            table.selector.restore(header)
        elif table.storage is not None and header["type"] == "rows":
            self._rows(table.storage, file, record, may_skip)
        elif table.storage is not None and table.settings["alpha"]:
            self._masses(table.storage, record)
        else:
            raise Invalid("the table's fields are unknown")

    def entries(self) -> dict[EntryKey, Stored]:
        return {}  # The items are in the table already.

    def open(self, volume: Volume, files: Files) -> TableLog:
        return TableLog(volume, self._table, files)

    def _rows(self, storage: Storage, file: File, record: Record, may_skip: bool) -> None:
        start, first = (integer(name, record.header[name], least=0) for name in ("start", "first"))
        count = integer("count", record.header["count"])
        form, prioritized = storage.codec, self._table.settings["alpha"]
        stored = form.columns + [FLOAT64] * bool(prioritized)
        columns, groups = form.split(record.values[0], stored, count, record.header["sections"])
        masses = columns.pop() if prioritized else None
        if masses is not None:
            check_priorities(masses)
        for images, group in zip(groups, form.groups, strict=True):
            codec.check_lengths(images, group, form.compress)
        shift = self._runs[-1][0] - self._runs[-1][1] if self._runs else 0
        if start - shift != storage.end or not self._runs:
            if start - shift < storage.end:
                raise Invalid(f"item {start:,} comes twice")
            if first >= start or not self._runs:  # All the items before this record were evicted.
                self._table.evict(storage.end)
                storage.first = storage.end = start - shift
            elif not may_skip:
                raise Invalid(f"items {storage.end:,} to {start:,} are missing")
            self._runs.append((start, storage.end))
        first -= self._runs[-1][0] - self._runs[-1][1]
        self._table.evict(min(first, storage.end))
        self._table.append(storage.restore_images(Rows(columns, groups)), masses)
        self._table.evict(min(first, storage.end - 1))
        file.add_items(start, count)

    def _masses(self, storage: Storage, record: Record) -> None:
        count, start = integer("count", record.header["count"]), record.header.get("start")
        *listed, masses = split(record.values[0], [INT64, FLOAT64] if start is None else [FLOAT64], count)
        check_priorities(masses)
        numbers = listed[0] if listed else np.arange(count) + integer("start", start, least=0)
        if self._runs:
            on_disk, in_table = np.array(self._runs).T
            run = np.maximum(on_disk.searchsorted(numbers, side="right") - 1, 0)
            numbers = numbers - on_disk[run] + in_table[run]
            live = (numbers >= storage.first) & (numbers < np.append(in_table[1:], storage.end)[run])
            self._table.selector.update(numbers[live], masses[live])
