"""Feeds a table's records back through the calls that first made them."""

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.core.replay.selectors import Prioritized
from tensorbroker.core.replay.storage import Rows, Storage
from tensorbroker.core.replay.table import Table
from tensorbroker.images import codec as framing
from tensorbroker.journal.log import File
from tensorbroker.journal.records import Record
from tensorbroker.protocol.settings import check_priorities, integer, number
from tensorbroker.wire.schema import FLOAT64, INT64, split


class TableRecovery:
    """Where a salvage has to skip items, those after the gap are numbered on from those before it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._runs: list[tuple[int, int]] = []  # where each unbroken run of items starts: on disk, and in the table

    def apply(self, file: File, record: Record, *, may_skip: bool) -> None:
        header, table = record.header, self._table
        if header["type"] == "state":
            table.sampled = integer("sampled", header["sampled"], least=0)
            if table.storage is not None and isinstance(sampler := table.storage.sampler, Prioritized):
                sampler.highest, sampler.highest_before = (number("highest", p) for p in header.get("highest", (0, 0)))
                sampler.turnover_ends = integer("turnover", header.get("turnover", 0), least=0)
        elif table.storage is not None and header["type"] == "rows":
            self._rows(table.storage, file, record, may_skip)
        elif table.storage is not None and isinstance(table.storage.sampler, Prioritized):
            self._masses(table.storage, table.storage.sampler, record)
        else:
            raise Invalid("the table's fields are unknown")

    def _rows(self, storage: Storage, file: File, record: Record, may_skip: bool) -> None:
        start, first = (integer(name, record.header[name], least=0) for name in ("start", "first"))
        count = integer("count", record.header["count"])
        form, prioritized = storage.framing, self._table.settings["alpha"]
        stored = form.columns + [FLOAT64] * bool(prioritized)
        columns, groups = form.split(record.values[0], stored, count, record.header["sections"])
        masses = columns.pop() if prioritized else None
        if masses is not None:
            check_priorities(masses)
        for images, group in zip(groups, form.groups, strict=True):
            framing.check_lengths(images, group, form.compress)
        shift = self._runs[-1][0] - self._runs[-1][1] if self._runs else 0
        if start - shift != storage.end or not self._runs:
            if start - shift < storage.end:
                raise Invalid(f"item {start:,} comes twice")
            if first >= start or not self._runs:  # all before it were evicted
                storage.evict(storage.end, storage.end)
                storage.first = storage.end = start - shift
            elif not may_skip:
                raise Invalid(f"items {storage.end:,} to {start:,} are missing")
            self._runs.append((start, storage.end))
        first -= self._runs[-1][0] - self._runs[-1][1]
        storage.evict(min(first, storage.end), storage.end)
        storage.restore(Rows(columns, groups), masses)
        storage.evict(min(first, storage.end - 1), storage.end)
        file.start, file.stop, file.records = file.start if file.records else start, start + count, file.records + 1

    def _masses(self, storage: Storage, sampler: Prioritized, record: Record) -> None:
        count, start = integer("count", record.header["count"]), record.header.get("start")
        *listed, masses = split(record.values[0], [INT64, FLOAT64] if start is None else [FLOAT64], count)
        check_priorities(masses)
        numbers = listed[0] if listed else np.arange(count) + integer("start", start, least=0)
        if self._runs:
            on_disk, in_table = np.array(self._runs).T
            run = np.maximum(on_disk.searchsorted(numbers, side="right") - 1, 0)
            numbers = numbers - on_disk[run] + in_table[run]
            live = (numbers >= storage.first) & (numbers < np.append(in_table[1:], storage.end)[run])
            sampler.update(numbers[live], masses[live])
