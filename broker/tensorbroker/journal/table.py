"""The logs of a replay table.

Items are evicted oldest first, so a file of rows is simply deleted once all its items are evicted. A file of many
small records is rewritten from memory as a few large ones, which saves their overhead and their repeated images.
Priorities and the limiter have a log of their own, which a sweep over all the masses supersedes now and then.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorbroker.core.change_log import Changes
from tensorbroker.core.replay.storage import Rows, Storage, value_of
from tensorbroker.core.replay.table import Table
from tensorbroker.images.codec import section_sizes
from tensorbroker.journal.log import MOST_RECORDS, SMALLEST_FILE, File, Log, Receipts, Volume, file_size
from tensorbroker.journal.records import Draft
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Value

_WASTEFUL = 1.25  # A file is rewritten if it is this much larger than its items are in memory.
_SWEEP_STEP = 1 << 19  # One turn of the loop writes at most so many masses.


class TableLog(Changes):
    """The two logs, the record of the insert in hand, and how far the sweep over the masses has come."""

    def __init__(
        self, volume: Volume, table: Table, rows: Sequence[File] = (), priorities: Sequence[File] = ()
    ) -> None:
        self.volume, self._table = volume, table
        self.log, self._priorities = Log(volume, ".log", rows), Log(volume, ".pri", priorities)
        self._staged: tuple[Header, list[Value]] | None = None
        self._state: Header = {}
        self._sweep: int | None = None  # The sweep writes this item's mass next.
        self._sweep_file = 0  # The sweep began in the file with this number.
        # A sweep is due if updates went unlogged for lack of room, or if a recovered log may name items that were cut.
        self._behind = bool(priorities and table.settings["alpha"])

    @property
    def size(self) -> int:
        return self.log.size + self._priorities.size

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

    def close(self) -> None:
        self.save_state()
        self.log.close()
        self._priorities.close()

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
        return {**header, "sections": section_sizes(rows.groups)}, [value_of(arrays)]
