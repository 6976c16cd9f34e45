"""Feeds a table's records back through the calls that first made them."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.core.change_log import EntryKey, Stored
from tensorbroker.core.replay.storage import Rows, Storage
from tensorbroker.core.replay.table import Table
from tensorbroker.images import codec
from tensorbroker.journal.log import File, Volume
from tensorbroker.journal.records import Record
from tensorbroker.journal.table import TableLog
from tensorbroker.protocol.settings import check_priorities, integer
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.schema import FLOAT64, INT64, split


class TableRecovery:
    """A table that is being refilled. Where a salvage skips items, those after the gap are numbered on without it."""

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

    def open(self, volume: Volume, files: Mapping[str, Sequence[File]]) -> TableLog:
        return TableLog(volume, self._table, files.get(".log", ()), files.get(".pri", ()))

    def rewrite(self, volume: Volume) -> TableLog:
        fresh = TableLog(volume, self._table)
        fresh.write_all()
        return fresh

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
