"""The logs of a replay table, and its recovery from them.

Items are evicted oldest first, so a file of rows is simply deleted once all its items are evicted. A file of many
small records is rewritten from memory as a few large ones, which saves their overhead and their repeated images.

What changes after an insert has a log of its own: priorities, overwritten fields and the limiter. Now and then a sweep
supersedes that log, by writing the masses of all items, and every field that was ever overwritten.
"""

from collections.abc import Iterator

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.core.chores import Chores
from tensorbroker.core.effects import Changes, EntryKey, Stored
from tensorbroker.core.replay.leaps import Leaps
from tensorbroker.core.replay.storage import Rows, Storage, value_of
from tensorbroker.core.replay.table import Table
from tensorbroker.images import codec
from tensorbroker.journal.log import MOST_RECORDS, SMALLEST_FILE, File, Files, Log, Receipts, Volume, file_size
from tensorbroker.journal.records import STEPS_FORMAT, Draft, Record
from tensorbroker.protocol import check_priorities, integer, list_of
from tensorbroker.protocol.settings import check_step_priorities
from tensorbroker.wire import CHUNK, FLOAT64, INT64, Array, Column, Header, Limits, Value
from tensorbroker.wire.schema import split

_WASTEFUL = 1.25  # A file is rewritten if it is this much larger than its items are in memory.
_SWEEP_BACKLOG = 8 * CHUNK  # A sweep pauses while so many bytes wait for the disk.


class TableLog(Changes):
    """The two logs, the record of the write in hand, and how far the sweep has come."""

    def __init__(self, volume: Volume, table: Table, files: Files) -> None:
        self.volume, self._table = volume, table
        self.redefine()
        self.log, self._priorities = self.logs = Log(volume, ".log", files), Log(volume, ".pri", files)
        self._staged: tuple[Header, list[Value]] | None = None
        self._state: Header = {}
        self._sweep: int | None = None  # The sweep writes this item next.
        self._sweep_file = 0  # The sweep began in the file with this number.
        # A sweep is due if updates went unlogged for lack of room, or if a recovered log may name items that were cut.
        self._behind = bool(files.get(".pri") and self._swept_bytes)

    def redefine(self) -> None:
        """Runs before the table's settings or its fields are written."""
        if self._table.wire_revision > 1:
            self.volume.require_format(STEPS_FORMAT)

    def insert(self, columns: list[Array], masses: Array | None) -> None:
        storage = self._storage
        start = storage.end - len(columns[0])
        # The message may lack some images and the steps' indices, or have items that it evicted itself.
        if storage.codec.groups or storage.episodes or start < storage.first:
            self._staged = self._export(max(start, storage.first), storage.end)
        else:
            self._staged = self._rows(start, Rows(columns), masses)

    def assign(self, numbers: Array, columns: dict[int, Array]) -> None:
        self.volume.require_format(STEPS_FORMAT)
        header = {"type": "fields", "count": len(numbers), "fields": list(columns)}
        self._staged = header, [value_of([numbers, *columns.values()])]

    def commit(self, receipts: Receipts) -> None:
        if self._staged is None:
            return
        (header, values), self._staged = self._staged, None
        if header["type"] == "fields":
            self._priorities.append(header, values, receipts)
            return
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
        writer, swept = self.volume.writer, table.size * self._swept_bytes
        overgrown = self._priorities.size > 2 * swept + SMALLEST_FILE
        if self._sweep is None and (overgrown or self._behind) and writer.room > swept + 4096:
            self._priorities.roll()
            self._sweep, self._sweep_file, self._state, self._behind = 0, self._priorities.newest.number, {}, False
        if self._sweep is not None and writer.submitted_bytes - writer.written_bytes < _SWEEP_BACKLOG:
            self._continue_sweep(self._sweep)
        return self._sweep is not None

    def save_state(self) -> bool:
        """Writes the limiter's count and the default priority, if they have changed, and says whether it did."""
        state = state_record(self._table)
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

    @property
    def _swept_bytes(self) -> int:
        """What a sweep writes of each item."""
        storage, masses = self._table.storage, 8 * bool(self._table.settings["alpha"])
        return masses + (0 if storage is None else sum(storage.columns[field].nbytes for field in storage.assigned))

    def _append(self, header: Header, values: list[Value], receipts: Receipts) -> None:
        file, storage = self.log.newest, self._storage
        if unpaced := self._table.limiter.unpaced:
            self.volume.require_format(STEPS_FORMAT)
            header["unpaced"] = unpaced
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
        self._sweep = stop = min(start + max(CHUNK // max(self._swept_bytes, 1), 1), table.inserted)
        if stop > start and self._swept_bytes:
            storage, numbers, run = self._storage, np.arange(start, stop), {"count": stop - start, "start": start}
            if (masses := table.selector.masses_of(numbers)) is not None:
                self._priorities.append({"type": "masses", **run}, [value_of([masses])])
            if fields := sorted(storage.assigned):
                columns = [storage.ring.column(field, numbers % storage.slots) for field in fields]
                self._priorities.append({"type": "fields", **run, "fields": fields}, [value_of(columns)])
            if stop < table.inserted:
                return
        self._sweep = None
        self.save_state()
        if table.storage is not None and table.storage.assigned:
            self.log.begin()  # This carries on the receipts of the records that are about to go.
        while self._priorities.files[0].number < self._sweep_file:
            self._priorities.retire()

    def _export_all(self, start: int, stop: int) -> Iterator[tuple[Header, list[Value]]]:
        storage = self._storage
        step = max(1, CHUNK * len(storage) // max(storage.stored_bytes, 1))
        return (self._export(at, min(at + step, stop)) for at in range(start, stop, step))

    def _export(self, start: int, stop: int) -> tuple[Header, list[Value]]:
        return self._rows(
            start, self._storage.export(start, stop), self._table.selector.masses_of(np.arange(start, stop))
        )

    def _rows(self, start: int, rows: Rows, masses: Array | None) -> tuple[Header, list[Value]]:
        return rows_record(start, rows, masses, self._storage.first, self._table.limiter.unpaced)


def rows_record(start: int, rows: Rows, masses: Array | None, first: int, unpaced: int) -> tuple[Header, list[Value]]:
    sections = [section for images in rows.groups for section in images]
    header = {"type": "rows", "start": start, "count": len(rows.columns[0]), "first": first}
    if unpaced:  # A file that is rewritten must keep this too.
        header["unpaced"] = unpaced
    arrays = [*rows.columns, *([] if masses is None else [masses]), *sections]
    return {**header, "sections": codec.section_sizes(rows.groups)}, [value_of(arrays)]


def state_record(table: Table) -> Header:
    return {"type": "state", "sampled": table.sampled, **table.selector.state()}


class TableRecovery:
    """A table that is being refilled from its records. Items after a gap in a salvage are numbered on without it."""

    SUFFIXES = ".log", ".pri"

    def __init__(self, table: Table, limits: Limits) -> None:
        self._table = table
        self._runs: list[tuple[int, int]] = []  # Each unbroken run of items starts here on disk, and here in the table.
        self._is_backup = False  # A backup wrote the volume, and no broker has opened it since.

    def begin(self, header: Header) -> None:
        if header.get("schema"):
            self._table.require_schema(header["schema"])
        if type(header.get("tuple_names")) is bytes:
            self._table.tuple_names = header["tuple_names"]
        self._table.leaps, self._is_backup = Leaps.of(header.get("leaps", ())), bool(header.get("backup"))
        self._table.context.skip_origins(self._table.origin + self._table.leaps.shift)

    def apply(self, file: File, record: Record, *, may_skip: bool) -> None:
        header, table = record.header, self._table
        if header["type"] == "state":
            table.sampled = integer("sampled", header["sampled"], least=0)
            table.selector.restore(header)
        elif table.storage is not None and header["type"] == "rows":
            self._rows(table.storage, file, record, may_skip)
        elif table.storage is not None and header["type"] == "fields":
            self._fields(table.storage, record)
        elif table.storage is not None and table.settings["alpha"]:
            self._masses(table.storage, record)
        else:
            raise Invalid("the table's fields are unknown")

    def entries(self) -> dict[EntryKey, Stored]:
        return {}  # The items are in the table already.

    def open(self, volume: Volume, files: Files) -> TableLog:
        table = self._table
        if not files:  # The table is new, or a salvage has given it a new origin.
            table.leaps.clear()
        elif self._is_backup:
            shift = table.context.new_origin(table.created) - table.origin
            table.leaps.add(table.inserted - table.size, table.inserted, shift)
        return TableLog(volume, table, files)

    def _rows(self, storage: Storage, file: File, record: Record, may_skip: bool) -> None:
        start, first = (integer(name, record.header[name], least=0) for name in ("start", "first"))
        count = integer("count", record.header["count"])
        form, prioritized = storage.codec, self._table.settings["alpha"]
        stored = storage.columns + [FLOAT64] * bool(prioritized)
        columns, groups = form.split(record.values[0], stored, count, record.header["sections"])
        masses = columns.pop() if prioritized else None
        if masses is not None:
            self._check(masses)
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
        limiter = self._table.limiter
        limiter.unpaced = max(limiter.unpaced, integer("unpaced", record.header.get("unpaced", 0), least=0))
        file.add_items(start, count)

    def _masses(self, storage: Storage, record: Record) -> None:
        numbers, (masses,) = self._live_rows(storage, record, [FLOAT64])
        self._check(masses)
        self._table.selector.update(numbers, masses)

    def _fields(self, storage: Storage, record: Record) -> None:
        fields = list_of(int, record.header, "fields")
        if not storage.codec.fixed.issuperset(fields):
            raise Invalid("it overwrites a field that cannot be overwritten")
        numbers, columns = self._live_rows(storage, record, [storage.columns[field] for field in fields])
        storage.assign(numbers, dict(zip(fields, columns, strict=True)))

    def _live_rows(self, storage: Storage, record: Record, form: list[Column]) -> tuple[Array, list[Array]]:
        """Of the items that a record changes, those that are still here: their numbers now, and their new values."""
        count, start = integer("count", record.header["count"]), record.header.get("start")
        columns = split(record.values[0], [INT64, *form] if start is None else form, count)
        numbers = columns.pop(0) if start is None else np.arange(count) + integer("start", start, least=0)
        on_disk, in_table = np.array(self._runs or [(0, 0)]).T
        run = np.maximum(on_disk.searchsorted(numbers, side="right") - 1, 0)
        numbers = numbers - on_disk[run] + in_table[run]
        live = (numbers >= storage.first) & (numbers < np.append(in_table[1:], storage.end)[run])
        return numbers[live], [column[live] for column in columns]

    def _check(self, masses: Array) -> None:
        if len(masses):
            (check_step_priorities if self._table.length else check_priorities)(masses)
