"""A queue's puts. A small item becomes a row of its form, and those that go in the background are joined into runs."""

import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

from tensorbroker._errors import LimitExceeded
from tensorbroker.client.batcher import ENTRY_OVERHEAD, WINDOW, Batcher, Write
from tensorbroker.client.connection import Connection
from tensorbroker.protocol import Call, Settings
from tensorbroker.protocol.operations import LARGEST_BLOCK, MOST_ITEMS
from tensorbroker.wire import CHUNK, SHARED, Header, Value
from tensorbroker.wire.form import Place

_LEAST_CREDIT = CHUNK // 2 // MOST_ITEMS
_SHARED_DISCOUNT = 4  # Rows in shared memory cost a message nothing, so this many times more of them may be under way.
_PAUSE = 0.05  # A producer that has been idle for so many seconds gives its segment back.

Item = tuple[bytes | None, int | None, bytes | Place | Value]
"""An item's form and version, and its row, the place of its row, or its value if it has no form."""


class Puts(Batcher):
    """Callers take places in the segment under `adding`. The I/O thread only ever drops it."""

    linger = 0.004  # A consumer may be waiting for these very items.

    def __init__(self, connection: Connection, keep_owner: Callable[[], None]) -> None:
        super().__init__(connection, keep_owner)
        self._segment: Value | None = None
        self._filled = 0
        self._lent = weakref.WeakSet[Value]()  # These segments were borrowed over the present connection.
        self._streak = 0  # So many bytes of mid-sized rows have come since the last pause.
        self._seen = 0  # This is what `queued` was when the last pause began.

    @property
    def message_bytes(self) -> int:
        return min(super().message_bytes, self._connection.status.limits.header_bytes)

    def put(self, header: Header, tree: Any, version: int | None, deadline: float | None) -> None:
        """Waits until the broker has admitted an item, after all the earlier ones."""
        connection = self._connection
        form, row = connection.forms.pack(tree, connection.status.limits) if self._has_runs() else (None, b"")
        if form is None:
            header, value = {**header, "version": version}, connection.encode(tree, deadline)
        else:
            header, value = {**header, "runs": [(form.data, 1, 0, version)]}, Value(b"", len(row), [row])
        self.catch_up(deadline)
        connection.run(Call(header, [value], deadline))

    def catch_up(self, deadline: float | None) -> None:
        if self.answered < self.queued or self.failure is not None:
            self._connection.flush(self, deadline)

    def put_later(
        self, header: Header, tree: Any, version: int | None, settings: Settings, deadline: float | None
    ) -> None:
        """Waits for credit, and queues a copy of an item."""
        connection = self._connection
        data: Item | Value
        if self.queued - self.answered >= WINDOW or self.failure is not None:
            connection.wait_for(self, self.has_credit, deadline)
        has_runs = not connection.lacked or self._has_runs()
        form, row = connection.forms.pack(tree, connection.status.limits, self._place) if has_runs else (None, b"")
        if form is not None:
            data, size, length = (form.data, version, row), form.layout.size, len(form.data)
        else:
            value = connection.encode(tree, deadline)
            data, size, length = (None, version, value), value.size, len(value.layout)
            if size >= SHARED or not has_runs:
                header, data = {**header, "version": version}, value
        if settings["max_bytes"] is not None and max(size, length) > settings["max_bytes"]:
            raise never_fits(max(size, length), settings["max_bytes"])
        # An item takes at least its share of the capacity, so that the window holds no more items than the queue.
        share = WINDOW // settings["capacity"] + 1 - ENTRY_OVERHEAD if settings["capacity"] else 0
        credit = (size // _SHARED_DISCOUNT if type(row) is tuple else size) + 2 * length
        self.add((Write(header, 1, data, max(credit, share, _LEAST_CREDIT)),))

    def _has_runs(self) -> bool:
        return "queue.put runs" not in self._connection.lacked

    def _place(self, size: int) -> Place | None:
        """Room for a row in shared memory. Only a busy producer borrows any, and the longer it is busy the more."""
        self._streak += size
        with self.adding:
            segment, start = self._segment, self._filled
            if segment is not None and start + size <= segment.size:
                self._filled = start + size
                return segment, start, start + size
        if self._streak <= 2 * SHARED or self.is_idle:
            return None
        lent = self._lent
        segment = self._connection.borrow(min(1 << self._streak.bit_length(), LARGEST_BLOCK))
        if segment is not None:
            lent.add(segment)
        with self.adding:
            self._segment = None
            self._filled = size
            self._segment = segment
        if segment is None:
            self._streak = -CHUNK
        return None if segment is None else (segment, 0, size)

    # Everything below runs on the I/O thread.

    def disconnected(self) -> None:
        """The segments went with the connection. Their rows now cross the socket, without what lies before them."""
        self._segment, self._lent = None, weakref.WeakSet()
        for call in self.in_flight:
            if runs := call.header.get("runs"):
                pairs = list(zip(runs, call.values, strict=True))
                call.values = [_rows(value, run[2], value.size) if value.segment else value for run, value in pairs]
                call.header = {**call.header, "runs": [[form, count, 0, version] for form, count, _, version in runs]}

    def _join(self, writes: list[Write]) -> Call:
        runs: list[list[Any]] = []
        values: list[Value] = []
        for (form, version, kind), items in itertools.groupby([write.data for write in writes], _likeness):
            bodies: list[Any] = [body for _, _, body in items]
            if kind is bytes:
                rows = b"".join(bodies)
                parts = [(len(bodies), 0, Value(b"", len(rows), [rows]))]
            else:
                parts = [(1, 0, value) for value in bodies] if form is None else self._runs_at(bodies)
            for count, start, value in parts:
                runs.append([form, count, start, version])
                values.append(value)
        return Call({**writes[0].header, "runs": runs}, values)

    def _runs_at(self, places: list[Place]) -> list[tuple[int, int, Value]]:
        """The count, the start and the value of each run. A segment can only be lent from its beginning."""
        return [
            (count, start, Value(b"", stop, [segment.frames[0][:stop]], segment.segment))
            if segment in self._lent
            else (count, 0, _rows(segment, start, stop))
            for count, (segment, start, stop) in _neighbours(places)
        ]

    def _finished(self, call: Call) -> None:
        super()._finished(call)
        if self._streak and self.is_idle:
            self._seen = self.queued
            self._connection.later(time.monotonic() + _PAUSE, self._end_streak)

    def _end_streak(self) -> None:
        if self.queued == self._seen:
            self._segment, self._streak = None, 0


def never_fits(size: int, max_bytes: int) -> LimitExceeded:
    return LimitExceeded(f"an item of {size:,} bytes can never fit this queue: max_bytes is {max_bytes:,}")


def _likeness(item: Item) -> tuple[bytes | None, int | None, type]:
    return item[0], item[1], type(item[2])


def _rows(segment: Value, start: int, stop: int) -> Value:
    return Value(b"", stop - start, [segment.frames[0][start:stop]])


def _neighbours(places: list[Place]) -> list[tuple[int, Place]]:
    """The count and the place of each run of rows that lie end to end in one segment."""
    runs: list[tuple[int, Place]] = []
    for segment, start, stop in places:
        count, last = runs[-1] if runs else (0, None)
        if last is not None and last[0] is segment and last[2] == start:
            runs[-1] = count + 1, (segment, last[1], stop)
        else:
            runs.append((1, (segment, start, stop)))
    return runs
