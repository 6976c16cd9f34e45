"""What a process keeps for one table of one broker, and how rows become that table's background writes."""

import itertools
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorbroker.client.batcher import WINDOW, Batcher, Write
from tensorbroker.client.buffers import Buffers
from tensorbroker.client.connection import Connection
from tensorbroker.client.registry import ResourceState
from tensorbroker.client.replay.description import APART, PACED, SMALL_TABLE, Description, Pace
from tensorbroker.client.replay.writes import ColumnBatcher
from tensorbroker.images.codec import ImageCodec
from tensorbroker.images.dedup import Deduplicator
from tensorbroker.protocol import NEW, Call
from tensorbroker.wire import ALIGN, CHUNK, FLOAT64, SMALL, Array, Header, span

_LIMITED_AHEAD = 8  # A writer may be this many inserts ahead of a rate limiter.
_MOST_ROWS = 1 << 18  # A message of more items, however narrow, would hold up the broker's loop.
_STEP_BYTES = 128  # A step of a table with a `length` costs the broker as much as so many bytes more would.
_BYTES = np.ndarray.tobytes
_VALUE_BYTES = 64  # Beside its own bytes, a ragged value takes at most so many in a message.


class TableState(ResourceState):
    """Callers add to the batchers, and own the deduplicators under `_numbering`. They change the rest in single steps,
    and `removed` only swaps objects."""

    kind = "replay"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection.registry, name)
        self.inserts, self.updates = ColumnBatcher(connection, self.keep), ColumnBatcher(connection, self.keep)
        self.inserts.partner, self.updates.partner = self.updates, self.inserts
        self.writers += self.inserts, self.updates  # The second also takes the inserts that go apart.
        self.flushes = 0  # This counts the user's calls of `flush`.
        self.paced_until = 0  # A limiter may hold the inserts up to this point of their queue.
        self.last_request: Call | None = None  # If the table has a seed, this is the last request for a sample.
        self.backends: dict[bytes | None, Any] = {}  # The keys are the settings that handles passed.
        self.sampled_ids: Array | None = None  # These are the ids of the last sample.
        self.tuple_names: bytes | None = None  # These go with `settings`, should the table have to be made again.
        self.hinted = False  # The user has had any hint at `frames=`.
        self.buffers = Buffers(keep=16)  # Samples are unpacked into these.
        self._deduplicators: dict[bool, Deduplicator] = {}  # The keys are the table's `compress`.
        self._episodes = secrets.randbits(62)
        self._connection, self._numbering = connection, threading.Lock()

    def removed(self) -> None:
        super().removed()
        self.buffers, self._deduplicators, self.tuple_names = Buffers(keep=16), {}, None

    def opening(self, address: Header, deadline: float | None = None, **fields: Any) -> Call:
        return super().opening({"tuple_names": self.tuple_names, **address}, deadline, **fields)

    def _opened(self, call: Call) -> None:
        if call.error is None:
            self.tuple_names = call.result.get("tuple_names")
        super()._opened(call)

    def new_episodes(self, count: int) -> int:
        """The first of so many consecutive numbers that no other episode has."""
        with self._numbering:
            first, self._episodes = self._episodes, self._episodes + count
        return first

    def batcher(self, pace: Pace) -> Batcher:
        return self.updates if pace is APART else self.inserts

    def add_rows(self, table: Description, columns: Sequence[Array], prioritized: bool, pace: Pace) -> None:
        """Queues columns that have been checked, without waiting for credit."""
        header = table.insert(prioritized, pace)
        if table.is_seeded:
            self._keep_order(self.updates)
        if table.images is None:
            self._add(table, pace, self._writes(header, columns))
        elif len(columns[0]):
            with self._numbering:  # Images must reach the broker in the order of their numbers.
                self._add(table, pace, self._image_writes(table.images, table.settings["max_bytes"], header, columns))

    def add_joined(self, table: Description, columns: list[Array], rows: int, prioritized: bool) -> bool:
        """The short way of `add_rows`, for up to `table.joined_rows`. It declines if anything else needs doing.

        The columns of a single row need no first axis.
        """
        inserts, header = self.inserts, table.paced_headers[prioritized]
        if table.settings is not self.settings or inserts.failure or self.updates.failure or not inserts.has_credit():
            return False
        if table.images is None:
            size = rows * (table.row_bytes + FLOAT64.nbytes * prioritized)
            inserts.add((Write(header, rows, tuple(map(_BYTES, columns)), size),))
            return True
        with self._numbering:
            encoded = self._deduplicator(table.images).encode(table.images, columns)
            inserts.add((Write(header, rows, encoded, encoded.bytes_held),))
        return True

    def add_updates(self, table: Description, fields: tuple[int, ...] | None, columns: Sequence[Array]) -> None:
        """Queues ids, and their new values of these fields, or with None their priorities."""
        if table.is_seeded:
            self._keep_order(self.inserts)
        self.updates.add(self._writes(table.update(fields), columns))

    def _keep_order(self, other: Batcher) -> None:
        """Waits until the last request and the other batcher's writes are sent, lest the next write pass them."""
        request, self.last_request = self.last_request, None
        if other.has_unsent or (request is not None and request.state is NEW):
            sent = threading.Event()
            self._connection.post(self._connection.send_backlog)
            self._connection.post(sent.set)
            self._connection.wait(sent.wait, lambda: None, None)

    def _add(self, table: Description, pace: Pace, writes: list[Write]) -> None:
        if len(writes) > 1:  # If the table is removed halfway, the broker must refuse the rest.
            first, rest = ({**writes[0].header, "continues": each} for each in (False, True))
            writes = [writes[0]._replace(header=first), *(write._replace(header={**rest}) for write in writes[1:])]
        if not (table.is_limited and pace is PACED):
            self.batcher(pace).add(writes)
            return
        # A copy of the header is never joined with another, so the limiter overshoots by one insert at most.
        share = WINDOW // _LIMITED_AHEAD
        self.inserts.add([Write({**header}, rows, data, max(credit, share)) for header, rows, data, credit in writes])
        self.paced_until = self.inserts.queued

    def _writes(self, header: Header, columns: Sequence[Array]) -> list[Write]:
        """Snapshots of the columns: small ones to be joined with their neighbours, large ones cut into chunks."""
        count, size = len(columns[0]), sum([column.nbytes for column in columns])
        if size < min(2 * SMALL, self.inserts.message_bytes // 2):
            return [Write(header, count, tuple(map(_BYTES, columns)), size)] if count else []
        writes = []
        for rows in _blocks(columns, self.inserts.message_bytes - ALIGN * len(columns), "steps" in header):
            value = self._connection.snapshot(b"", span(rows), rows)
            writes.append(Write(header, len(rows[0]), value, value.size))
        return writes

    def _deduplicator(self, codec: ImageCodec) -> Deduplicator:
        if (found := self._deduplicators.get(codec.compress)) is None:
            # The broker may remember an earlier deduplicator's numbers. Those rose more slowly than this clock.
            found = self._deduplicators[codec.compress] = Deduplicator(time.perf_counter_ns())
        return found

    def _image_writes(
        self, codec: ImageCodec, max_bytes: int | None, header: Header, columns: Sequence[Array]
    ) -> list[Write]:
        deduplicator = self._deduplicator(codec)
        # Even if none of its images repeats or compresses, a message must be small beside the table.
        alone = max_bytes is not None and max_bytes < SMALL_TABLE
        size = min(self.inserts.message_bytes * 7 // 8, (max_bytes or 8 * CHUNK) // 8)
        writes: list[Write] = []
        for rows in _blocks(columns, size, "steps" in header):
            # What goes apart is mostly a file of many writers' items, whose repeats lie far from each other.
            encoded = deduplicator.encode(codec, rows, continued=bool(writes) or "apart" in header)
            writes.append(Write({**header} if alone else header, len(rows[0]), encoded, encoded.bytes_held))
        return writes


def _blocks(columns: Sequence[Array], size: int, are_steps: bool) -> Iterator[Sequence[Array]]:
    """The columns in runs of rows, each of `size` bytes at most, or of one row."""
    if (count := len(columns[0])) == 1:
        yield columns
        return
    row = max(sum([column.nbytes for column in columns]) // count + _STEP_BYTES * are_steps, size // _MOST_ROWS, 1)
    bounds = [*range(0, count, max(size // row, 1)), count]
    if ragged := [column for column in columns if column.dtype.hasobject]:
        sizes = np.sum([list(map(len, column)) for column in ragged], axis=0) + row + _VALUE_BYTES * len(ragged)
        ends, bounds = np.append(0, sizes.cumsum()), [0]
        while bounds[-1] < count:
            bounds.append(max(int(ends.searchsorted(ends[bounds[-1]] + size, side="right")) - 1, bounds[-1] + 1))
    for start, stop in itertools.pairwise(bounds):
        yield [column[start:stop] for column in columns] if stop - start < count else columns
