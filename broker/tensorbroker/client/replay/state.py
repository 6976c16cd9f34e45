"""What a process keeps for one table of one broker, and how rows become that table's background writes."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorbroker.client.batcher import WINDOW, Write
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.replay.writes import ColumnBatcher
from tensorbroker.images.codec import ImageCodec, codec_for
from tensorbroker.images.dedup import Deduplicator
from tensorbroker.protocol import Settings
from tensorbroker.wire import ALIGN, CHUNK, SMALL, Array, Header, Limits, schema_of, span

_LIMITED_AHEAD = 8  # A writer may be this many inserts ahead of a rate limiter.
_MOST_ROWS = 1 << 18  # A message of more items, however narrow, would hold up the broker's loop.


class Description:
    """A table as its broker last described it, with what follows for a writer. It never changes."""

    def __init__(self, settings: Settings, address: Header, limits: Limits) -> None:
        self.settings, data = settings, settings["like"]
        self.schema = schema_of(data, limits) if data else None
        codec = codec_for(self.schema, settings["frames"], settings["compress"]) if self.schema else None
        self.images = codec if codec and codec.groups else None
        # The batcher joins writes that have the same header object. These are without priorities, and with them.
        self.inserts = [
            {"op": "replay.insert", **address, "schema": data, "prioritized": each} for each in (False, True)
        ]
        self.update = {"op": "replay.update", **address}


class TableState(ResourceState):
    """Callers add to the batchers, and own the deduplicators under `_numbering`. They change the rest in single steps,
    and `removed` only swaps objects."""

    kind = "replay"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self.inserts, self.updates = ColumnBatcher(connection, self.keep), ColumnBatcher(connection, self.keep)
        self.inserts.partner, self.updates.partner = self.updates, self.inserts
        self.writers += self.inserts, self.updates
        self.backends: dict[bytes | None, Any] = {}  # The keys are the settings that handles passed.
        self.sampled_ids: Array | None = None  # These are the ids of the last sample.
        self.hinted = False  # The user has had any hint at `frames=`.
        self.buffers = Buffers(keep=16)  # Samples are unpacked into these.
        self._deduplicators: dict[bool, Deduplicator] = {}  # The keys are the table's `compress`.
        self._connection, self._numbering = connection, threading.Lock()

    def removed(self) -> None:
        super().removed()
        self.buffers, self._deduplicators = Buffers(keep=16), {}

    def add_rows(self, table: Description, columns: Sequence[Array], prioritized: bool) -> None:
        """Queues columns that have been checked, without waiting for credit."""
        header = table.inserts[prioritized]
        if table.images is None:
            self._add(table, self._writes(header, columns))
        elif len(columns[0]):
            with self._numbering:  # Images must reach the broker in the order of their numbers.
                self._add(table, self._image_writes(table.images, table.settings["max_bytes"], header, columns))

    def add_updates(self, table: Description, ids: Array, priorities: Array) -> None:
        self.updates.add(self._writes(table.update, (ids, priorities)))

    def _add(self, table: Description, writes: list[Write]) -> None:
        if len(writes) > 1:  # If the table is removed halfway, the broker must refuse the rest.
            first, rest = ({**writes[0].header, "continues": each} for each in (False, True))
            writes = [writes[0]._replace(header=first), *(write._replace(header={**rest}) for write in writes[1:])]
        if table.settings["samples_per_insert"] is not None:
            # A copy of the header is never joined with another, so the limiter overshoots by one insert at most.
            share = WINDOW // _LIMITED_AHEAD
            writes = [Write({**header}, rows, data, max(credit, share)) for header, rows, data, credit in writes]
        self.inserts.add(writes)

    def _writes(self, header: Header, columns: Sequence[Array]) -> list[Write]:
        """Snapshots of the columns: small ones to be joined with their neighbours, large ones cut into chunks."""
        count, size = len(columns[0]), sum([column.nbytes for column in columns])
        if size < min(2 * SMALL, self.inserts.message_bytes // 2):
            return [Write(header, count, [column.tobytes() for column in columns], size)] if count else []
        writes = []
        for rows in _blocks(columns, self.inserts.message_bytes - ALIGN * len(columns)):
            value = self._connection.snapshot(b"", span(rows), rows)
            writes.append(Write(header, len(rows[0]), value, value.size))
        return writes

    def _image_writes(
        self, codec: ImageCodec, max_bytes: int | None, header: Header, columns: Sequence[Array]
    ) -> list[Write]:
        if (deduplicator := self._deduplicators.get(codec.compress)) is None:
            # The broker may remember an earlier deduplicator's numbers. Those rose more slowly than this clock.
            deduplicator = self._deduplicators[codec.compress] = Deduplicator(time.perf_counter_ns())
        # Even if none of its images repeats or compresses, a message must be small beside the table.
        alone = max_bytes is not None and max_bytes < 4 * CHUNK
        size = min(self.inserts.message_bytes * 7 // 8, (max_bytes or 8 * CHUNK) // 8)
        writes: list[Write] = []
        for rows in _blocks(columns, size):
            encoded = deduplicator.encode(codec, rows, continued=bool(writes))
            writes.append(Write({**header} if alone else header, len(rows[0]), encoded, encoded.bytes_held))
        return writes


def _blocks(columns: Sequence[Array], size: int) -> Iterator[Sequence[Array]]:
    """The columns in runs of rows, each of `size` bytes at most, or of one row."""
    count = len(columns[0])
    step = min(max(size * count // sum([column.nbytes for column in columns]), 1), _MOST_ROWS)
    for start in range(0, count, step):
        yield [column[start : start + step] for column in columns] if step < count else columns
