"""The logs of a replay table.

Its rows are FIFO, so their log is their storage: a file is deleted when all its items are evicted. A file of many
small records is rewritten from memory as a few large ones, which saves their overhead and their repeated frames.
Priorities and the limiter have a log of their own, which a sweep over all the masses supersedes now and then.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorbroker.core.replay.selectors import Prioritized
from tensorbroker.core.replay.storage import Rows, Storage
from tensorbroker.core.replay.table import Table
from tensorbroker.images import codec as framing
from tensorbroker.journal.log import MOST_RECORDS, SMALLEST_FILE, File, Log, Receipts, Volume, file_size
from tensorbroker.journal.records import Draft
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import CHUNK
from tensorbroker.wire.value import Value, flat_bytes, span

_WASTEFUL = 1.25  # a file is rewritten if it is this much larger than its items are in memory
_SWEEP_STEP = 1 << 19  # masses in one turn of the loop


class TableLog:
    def __init__(
        self, volume: Volume, table: Table, rows: Sequence[File] = (), priorities: Sequence[File] = ()
    ) -> None:
        self.volume, self._table = volume, table
        self.log, self._priorities = Log(volume, ".log", rows), Log(volume, ".pri", priorities)
        self._staged: tuple[Header, list[Value]] | None = None
        self._state: Header = {}
        self._sweep: int | None = None  # the next item whose mass is to be written
        self._sweep_file = 0  # the first that the sweep wrote to
        # Updates went unlogged, for lack of room. Or the log is an old one, which may speak of items that were cut.
        self._behind = bool(priorities and table.settings["alpha"])

    @property
    def size(self) -> int:
        return self.log.size + self._priorities.size

    def insert(self, columns: list[Array], masses: Array | None) -> None:
        storage = self._storage
        start = storage.end - len(columns[0])
        if storage.framing.groups or start < storage.first:  # the message holds too little, or too much
            self._staged = self._export(max(start, storage.first), storage.end)
        else:
            self._staged = self._rows(start, Rows(columns), masses)

    def commit(self, receipts: Receipts) -> None:
        assert self._staged is not None
        (header, values), self._staged = self._staged, None
        self._append(header, values, receipts)
        if self._highest != self._state.get("highest"):  # it came with the insert, so it is as safe as the insert
            self.save_state()

    def update(self, numbers: Array, masses: Array, room: int) -> None:
        if room > numbers.nbytes + masses.nbytes:
            self._priorities.append({"type": "masses", "count": len(numbers)}, [_value([numbers, masses])])
        else:
            self._behind = True

    def tidy(self, room: int) -> bool:
        """Reclaims some disk, and says whether there is more to do."""
        table, files = self._table, self.log.files
        while len(files) > 1 and files[0].stop <= table.inserted - table.size:
            self.log.retire()
        overgrown = self._priorities.size > 16 * table.size * bool(table.settings["alpha"]) + SMALLEST_FILE
        if self._sweep is None and (overgrown or self._behind) and room > 8 * table.size + 4096:
            self._priorities.roll()
            self._sweep, self._sweep_file, self._state, self._behind = 0, self._priorities.newest.number, {}, False
        if self._sweep is not None:
            self._continue_sweep(self._sweep)
        return self._sweep is not None

    def save_state(self) -> bool:
        """Writes the limiter's count and the default priority, if they have changed, and says whether it did."""
        state: Header = {"type": "state", "sampled": self._table.sampled}
        if self._sampler is not None:
            state |= {"highest": self._highest, "turnover": self._sampler.turnover_ends}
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

    @property
    def _sampler(self) -> Prioritized | None:
        storage = self._table.storage
        return storage.sampler if storage is not None and isinstance(storage.sampler, Prioritized) else None

    @property
    def _highest(self) -> tuple[float, float] | None:
        sampler = self._sampler
        return None if sampler is None else (sampler.highest, sampler.highest_before)

    def _append(self, header: Header, values: list[Value], receipts: Receipts) -> None:
        file, storage = self.log.newest, self._storage
        self.log.append(header, values, receipts)
        file.start, file.stop = file.start if file.records else header["start"], header["start"] + header["count"]
        file.records += 1
        if file.size >= file_size(self._table.bytes) or file.records >= MOST_RECORDS:
            self.log.roll()
            needed = (file.stop - file.start) * storage.stored_bytes / len(storage)
            if file.records > 1 and file.size > _WASTEFUL * needed:
                records = self._export_all(max(file.start, storage.first), file.stop)
                self.log.replace(file, [Draft.of(*record) for record in records])

    def _continue_sweep(self, start: int) -> None:
        table = self._table
        if table.storage is not None and table.settings["alpha"]:
            start = max(start, table.storage.first)
            self._sweep = stop = min(start + _SWEEP_STEP, table.storage.end)
            if stop > start:
                header = {"type": "masses", "count": stop - start, "start": start}
                self._priorities.append(header, [_value([self._masses(start, stop)])])
            if stop < table.storage.end:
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
        rows = self._storage.rows(np.arange(start, stop) % self._storage.ring.slots)
        return self._rows(start, rows, self._masses(start, stop) if self._table.settings["alpha"] else None)

    def _masses(self, start: int, stop: int) -> Array:
        assert self._sampler is not None
        return self._sampler.tree.leaves.take(np.arange(start, stop) % self._storage.ring.slots)

    def _rows(self, start: int, rows: Rows, masses: Array | None) -> tuple[Header, list[Value]]:
        sections = [section for images in rows.groups for section in images]
        header = {"type": "rows", "start": start, "count": len(rows.columns[0]), "first": self._storage.first}
        arrays = [*rows.columns, *([] if masses is None else [masses]), *sections]
        return {**header, "sections": framing.section_sizes(rows.groups)}, [_value(arrays)]


def _value(arrays: Sequence[Array]) -> Value:
    return Value(b"", span(arrays), [flat_bytes(array) for array in arrays])
